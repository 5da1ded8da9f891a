//! The keys of a libfabric domain.

use std::ffi::{c_int, c_uint, c_void};

use rdma_heap::RemoteKey;
use rdma_heap::libfabric::Domain;

use crate::boundary::{output, required, status};
use crate::nic::{AnyNic, Nic, rdma_heap_nic};

/// From `<rdma/fi_domain.h>`.
pub enum fid_domain {}

/// From `<rdma/fi_endpoint.h>`.
pub enum fid_ep {}

/// From `<rdma/fabric.h>`.
pub enum fi_info {}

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
        let any = unsafe { required(nic, "nic") }?;
        let AnyNic::Fabric(nic) = &any.0 else { return Err(any.other_kind()) };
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
