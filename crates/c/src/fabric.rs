//! Attaching a libfabric domain, and getting its keys.

use std::ffi::{c_int, c_uint, c_void};

use rdma_heap::RemoteKey;
use rdma_heap::libfabric::Domain;

use crate::boundary::{Failure, output, required, status};
use crate::nic::{Kind, Nic, rdma_heap_nic};

/// From `<rdma/fi_domain.h>`.
pub enum fid_domain {}

/// From `<rdma/fi_endpoint.h>`.
pub enum fid_ep {}

/// From `<rdma/fabric.h>`.
pub enum fi_info {}

/// For `rdma_heap_fabric_attach`: accepts the remote rights that some providers add unasked. A peer
/// that has a key can then reach a whole region of the heap, or the pages of a cached foreign buffer.
pub const RDMA_HEAP_FABRIC_IMPLIED_RIGHTS: c_uint = 1;

/// For `rdma_heap_fabric_attach`: registers nothing until it is asked, like `rdma_heap_attach_lazily`.
pub const RDMA_HEAP_FABRIC_LAZILY: c_uint = 2;

/// The keys of some memory on a libfabric domain.
#[derive(Default)]
#[repr(C)]
pub struct rdma_heap_fabric_keys {
    /// The `desc` argument of `fi_send`, `fi_write` and the rest.
    pub desc: *mut c_void,
    /// The `key` argument of a peer's `fi_read` or `fi_write`.
    pub rkey: u64,
    /// The `addr` argument that goes with it: an address or an offset, as the domain's `mr_mode` has it.
    pub remote_addr: u64,
    /// For `rdma_heap_fabric_release`.
    pub hold: *mut c_void,
}

/// Like `rdma_heap_attach`, for a libfabric domain. `info` is what was given to `fi_domain`, and is
/// read during this call only. `flags` is 0, or made of `RDMA_HEAP_FABRIC_` flags.
///
/// Fails with `EOPNOTSUPP`, and names it, for a mode that cannot be served.
///
/// # Safety
/// `domain` stays open until `rdma_heap_detach`, and is never bound with `FI_REG_MR`. On `lnx`, which
/// registers with no lock, the program opens and closes no region of its own in that time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_fabric_attach(
    domain: *mut fid_domain,
    info: *const fi_info,
    flags: c_uint,
    nic: *mut *mut rdma_heap_nic,
) -> c_int {
    status(|| {
        // SAFETY: `nic` is null or has room for a pointer, and the domain outlasts the attachment.
        let (nic, device) =
            unsafe { (output(nic, "nic")?, Domain::from_raw(domain.cast(), info.cast(), ())?) };
        *nic = attach(device, flags)?;
        Ok(())
    })
}

/// Like `rdma_heap_fabric_attach`, and also takes the endpoint through which peers will reach memory.
/// A provider that asks for `FI_MR_ENDPOINT`, as Slingshot's `cxi` does, gives remote rights only this
/// way, and only under `FI_THREAD_SAFE`. Other providers have no use for the endpoint.
///
/// # Safety
/// As for `rdma_heap_fabric_attach`. `endpoint` is the domain's, and stays open as long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_fabric_attach_endpoint(
    domain: *mut fid_domain,
    info: *const fi_info,
    endpoint: *mut fid_ep,
    flags: c_uint,
    nic: *mut *mut rdma_heap_nic,
) -> c_int {
    status(|| {
        // SAFETY: `nic` is null or has room for a pointer, and the domain outlasts the attachment.
        let (nic, device) =
            unsafe { (output(nic, "nic")?, Domain::from_raw(domain.cast(), info.cast(), ())?) };
        // SAFETY: so does the endpoint, which is that domain's.
        *nic = attach(unsafe { device.with_endpoint(endpoint.cast(), ()) }?, flags)?;
        Ok(())
    })
}

fn attach(device: Domain, flags: c_uint) -> Result<*mut rdma_heap_nic, Failure> {
    let device = match flags & !RDMA_HEAP_FABRIC_LAZILY {
        0 => device,
        // SAFETY: the flag is how a C caller takes on that call's conditions.
        RDMA_HEAP_FABRIC_IMPLIED_RIGHTS => unsafe { device.with_implied_rights() },
        _ => {
            let message =
                format_args!("flags {flags:#x} are not made of RDMA_HEAP_FABRIC_IMPLIED_RIGHTS and _LAZILY.");
            return Err(Failure::invalid(message));
        }
    };
    let attach =
        if flags & RDMA_HEAP_FABRIC_LAZILY == 0 { rdma_heap::attach } else { rdma_heap::attach_lazily };
    Ok(rdma_heap_nic::boxed(Kind::Fabric(Nic::new(attach(device)?))))
}

/// Like `rdma_heap_register`, for a libfabric domain. `access` is made of `RDMA_HEAP_LOCAL_WRITE` and
/// the `RDMA_HEAP_REMOTE_` flags, not of libfabric's.
///
/// # Safety
/// The memory is not freed or unmapped before `rdma_heap_fabric_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_fabric_register(
    nic: *mut rdma_heap_nic,
    addr: *const c_void,
    len: usize,
    access: c_uint,
    keys: *mut rdma_heap_fabric_keys,
) -> c_int {
    status(|| {
        // SAFETY: the caller's promise.
        let (keys, nic) = unsafe { (output(keys, "keys")?, required(nic, "nic")?) };
        let Kind::Fabric(nic) = &nic.0 else {
            return Err(Failure::invalid("this is a verbs protection domain. Call `rdma_heap_register`."));
        };
        // SAFETY: the caller's promise.
        let (key, hold) = unsafe { nic.register(addr, len, access) }?;
        let remote = key.describe(addr.addr() as u64, len as u64);
        *keys =
            rdma_heap_fabric_keys { desc: key.desc(), rkey: remote.rkey, remote_addr: remote.address, hold };
        Ok(())
    })
}

/// Like `rdma_heap_release`, for the keys of a libfabric domain.
///
/// # Safety
/// No transfer is using the keys, and no copy of them is released too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_fabric_release(keys: *mut rdma_heap_fabric_keys) {
    // SAFETY: the caller's promise.
    unsafe { Nic::<Domain>::release(keys.as_mut().map(std::mem::take).unwrap_or_default().hold) }
}
