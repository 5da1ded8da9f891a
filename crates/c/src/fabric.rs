//! Attaching a libfabric domain, and getting its keys.

use std::ffi::{c_int, c_uint, c_void};

use rdma_heap::RemoteKey;
use rdma_heap::libfabric::Domain;

use crate::boundary::{Failure, output, required, status};
use crate::nic::{AnyNic, Nic, rdma_heap_nic};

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
        // SAFETY: `nic` is null, which is refused, or has room for a pointer.
        let nic = unsafe { output(nic, "nic") }?;
        // SAFETY: `info` is what opened the domain, which stays open until `rdma_heap_detach` has dropped the device.
        let device = unsafe { Domain::from_raw(domain.cast(), info.cast(), ()) }?;
        *nic = attach(device, flags)?;
        Ok(())
    })
}

/// Like `rdma_heap_fabric_attach`, and also takes the endpoint through which peers will reach memory.
/// A provider that asks for `FI_MR_ENDPOINT`, as Slingshot's `cxi` does, gives remote rights only this
/// way, and only under `FI_THREAD_SAFE`. Other providers have no use for the endpoint.
///
/// # Safety
/// `domain` meets the conditions of `rdma_heap_fabric_attach`. `endpoint` is the domain's, and stays open
/// until `rdma_heap_detach`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_fabric_attach_endpoint(
    domain: *mut fid_domain,
    info: *const fi_info,
    endpoint: *mut fid_ep,
    flags: c_uint,
    nic: *mut *mut rdma_heap_nic,
) -> c_int {
    status(|| {
        // SAFETY: `nic` is null, which is refused, or has room for a pointer.
        let nic = unsafe { output(nic, "nic") }?;
        // SAFETY: `info` is what opened the domain, which stays open until `rdma_heap_detach` has dropped the device.
        let device = unsafe { Domain::from_raw(domain.cast(), info.cast(), ()) }?;
        // SAFETY: the endpoint is null, which is refused, or is the domain's and stays open as long.
        *nic = attach(unsafe { device.with_endpoint(endpoint.cast(), ()) }?, flags)?;
        Ok(())
    })
}

/// Attaches a domain as the `RDMA_HEAP_FABRIC_` flags say.
fn attach(device: Domain, flags: c_uint) -> Result<*mut rdma_heap_nic, Failure> {
    let device = match flags & !RDMA_HEAP_FABRIC_LAZILY {
        0 => device,
        // SAFETY: with this flag, the header has the caller accept that a peer's key may reach a whole region.
        RDMA_HEAP_FABRIC_IMPLIED_RIGHTS => unsafe { device.with_implied_rights() },
        _ => {
            let message =
                format_args!("flags {flags:#x} are not made of RDMA_HEAP_FABRIC_IMPLIED_RIGHTS and _LAZILY.");
            return Err(Failure::invalid(message));
        }
    };
    let attach =
        if flags & RDMA_HEAP_FABRIC_LAZILY == 0 { rdma_heap::attach } else { rdma_heap::attach_lazily };
    Ok(rdma_heap_nic::boxed(AnyNic::Fabric(Nic::new(attach(device)?))))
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
        // SAFETY: `keys` is null, which is refused, or has room for the struct.
        let keys = unsafe { output(keys, "keys") }?;
        // SAFETY: `nic` is null, which is refused, or is attached, and it cannot be detached while it has a hold.
        let nic = unsafe { required(nic, "nic") }?;
        let AnyNic::Fabric(nic) = &nic.0 else {
            return Err(Failure::invalid("this is a verbs protection domain. Call `rdma_heap_register`."));
        };
        // SAFETY: the caller keeps the memory until `rdma_heap_fabric_release`, and has chosen these rights.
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
    // SAFETY: `keys` is null, or points to a struct that registering has filled or cleared.
    let Some(keys) = (unsafe { keys.as_mut() }) else { return };
    let hold = std::mem::take(keys).hold;
    // SAFETY: the hold is null or came from `register`. It has just been cleared, and no copy is released too.
    unsafe { Nic::<Domain>::release(hold) }
}
