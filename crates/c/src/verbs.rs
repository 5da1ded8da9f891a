//! Choosing a NIC, and getting its keys.

use std::ffi::{c_char, c_int, c_uint, c_void};

use rdma_heap::survey;
use rdma_heap::{Keys, Verbs};

use crate::boundary::{Failure, output, required, status};
use crate::nic::{AnyNic, Nic, rdma_heap_nic};

/// From `<infiniband/verbs.h>`.
pub enum ibv_pd {}

/// The keys of some memory on a protection domain.
#[derive(Default)]
#[repr(C)]
pub struct rdma_heap_keys {
    /// For an `ibv_sge`.
    pub lkey: u32,
    /// For peers, who use it with the memory's own address. It opens only memory that has remote rights.
    pub rkey: u32,
    /// For `rdma_heap_release`.
    pub hold: *mut c_void,
}

/// Writes the name of the best device for this thread, as `ibv_get_device_name` has it. 64 bytes are
/// always enough.
///
/// That is the device that `RDMA_HEAP_DEVICE` names. Otherwise, of those with a port up, hardware comes
/// first, then the nearest NUMA node, then the fastest link. Fails with `ENODEV` or `ENETDOWN` if there is
/// none, and with `ERANGE` if the name does not fit.
///
/// # Safety
/// `name` has room for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_best_device(name: *mut c_char, size: usize) -> c_int {
    status(|| {
        if size != 0 {
            // SAFETY: it is null or has room for a byte. A failure then leaves an empty string.
            unsafe { output(name, "name") }?;
        }
        let best = survey::best()?.name + "\0";
        if best.len() > size {
            let message = format_args!("the name takes {} bytes, and `size` is {size}. Pass 64.", best.len());
            return Err(Failure::new(libc::ERANGE, message));
        }
        // SAFETY: `size` is not zero, so `name` was found not to be null, and it has room for that many bytes.
        unsafe { name.copy_from_nonoverlapping(best.as_ptr().cast(), best.len()) };
        Ok(())
    })
}

/// The protection domain of `nic`, in which to make queue pairs, or NULL if it is not of `RDMA_HEAP_VERBS`.
/// If the library opened the NIC, destroy those and their completion queues before `rdma_heap_detach`.
///
/// # Safety
/// `nic` is NULL or attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_pd(nic: *const rdma_heap_nic) -> *mut ibv_pd {
    // SAFETY: `nic` is null, or is attached, so it lasts for this call.
    match unsafe { nic.as_ref() } {
        Some(rdma_heap_nic(AnyNic::Verbs(nic))) => nic.attachment.device().raw_pd().cast(),
        _ => std::ptr::null_mut(),
    }
}

/// Gets the keys for `len` bytes of any memory. `ibv_access` is 0 to send, `IBV_ACCESS_LOCAL_WRITE`
/// to receive, and has `IBV_ACCESS_REMOTE_` flags to let peers in.
///
/// Local access to the heap is a table look-up, and to other memory goes through a cache. Remote
/// rights cost a registration of exactly these bytes, and end with `rdma_heap_release`.
/// For a block of an exposed arena ask for local access only: its `rkey` has the arena's rights.
///
/// # Safety
/// The memory is not freed or unmapped before `rdma_heap_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_register(
    nic: *mut rdma_heap_nic,
    addr: *const c_void,
    len: usize,
    ibv_access: c_uint,
    keys: *mut rdma_heap_keys,
) -> c_int {
    status(|| {
        // SAFETY: `keys` is null, which is refused, or has room for the struct.
        let keys = unsafe { output(keys, "keys") }?;
        // SAFETY: `nic` is null, which is refused, or is attached, and it cannot be detached while it has a hold.
        let any = unsafe { required(nic, "nic") }?;
        let AnyNic::Verbs(nic) = &any.0 else { return Err(any.other_kind()) };
        // SAFETY: the caller keeps the memory until `rdma_heap_release`, and has chosen these rights.
        let (Keys { lkey, rkey }, hold) = unsafe { nic.register(addr, len, ibv_access) }?;
        *keys = rdma_heap_keys { lkey, rkey, hold };
        Ok(())
    })
}

/// Gives keys up and clears them, so that a second call does nothing. NULL is ignored.
///
/// # Safety
/// No transfer is using the keys, and no copy of them is released too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_release(keys: *mut rdma_heap_keys) {
    // SAFETY: `keys` is null, or points to a struct that registering has filled or cleared.
    let Some(keys) = (unsafe { keys.as_mut() }) else { return };
    let hold = std::mem::take(keys).hold;
    // SAFETY: the hold is null or came from `register`. It has just been cleared, and no copy is released too.
    unsafe { Nic::<Verbs>::release(hold) }
}
