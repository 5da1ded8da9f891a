//! Grants: keys for exactly some bytes, which end when the caller says.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rdma_heap::libfabric::Domain;
use rdma_heap::{Device, Error, Grant, Grantable, RemoteKey, Verbs};

use crate::boundary::{Failure, output, required, status};
use crate::device::Other;
use crate::nic::{AnyNic, Nic, checked_rights, rdma_heap_nic};

/// Peers' access to some bytes. Send them the first three fields.
#[derive(Default)]
#[repr(C)]
pub struct rdma_heap_grant {
    /// The address that a peer puts in its request. On libfabric it may be an offset.
    pub remote_addr: u64,
    /// The bytes granted.
    pub length: u64,
    /// The remote key. On verbs it fits 32 bits. On a device of callbacks it is the key that they chose.
    pub rkey: u64,
    /// For `rdma_heap_grant_revoke`.
    pub hold: *mut c_void,
}

/// Memory that a C caller has promised to keep.
struct CallersMemory(NonNull<[u8]>);

// SAFETY: it is only an address and a length.
unsafe impl Send for CallersMemory {}

// SAFETY: the caller of `rdma_heap_grant_create` keeps the bytes, and answers for what peers write there.
unsafe impl Grantable for CallersMemory {
    fn memory(&self) -> NonNull<[u8]> {
        self.0
    }

    fn memory_mut(&mut self) -> Option<NonNull<[u8]>> {
        Some(self.0)
    }
}

/// What the `hold` of a grant points to, with its device's count of holds.
struct GrantHold(AnyGrant, &'static AtomicUsize);

enum AnyGrant {
    Verbs(Grant<CallersMemory, Verbs>),
    Fabric(Grant<CallersMemory, Domain>),
    Other(Grant<CallersMemory, Other>),
}

/// Gives peers `access` to exactly `len` bytes of any memory. `access` is made of
/// the `RDMA_HEAP_REMOTE_` flags, and has one at least.
///
/// The key is not tied to a peer: it works from every connection in the domain.
///
/// # Safety
/// The memory is not freed or unmapped until `rdma_heap_grant_revoke` has returned 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_grant_create(
    nic: *mut rdma_heap_nic,
    addr: *const c_void,
    len: usize,
    access: c_uint,
    grant: *mut rdma_heap_grant,
) -> c_int {
    status(|| {
        // SAFETY: `grant` is null, which is refused, or has room for the struct.
        let grant = unsafe { output(grant, "grant") }?;
        // SAFETY: `nic` is null, which is refused, or is attached, and it cannot be detached while it has a hold.
        let nic = unsafe { required(nic, "nic") }?;
        nic.check_has_peers(access)?;
        let memory = checked_memory(addr, len)?;
        *grant = match &nic.0 {
            AnyNic::Verbs(nic) => create(nic, memory, access, AnyGrant::Verbs)?,
            AnyNic::Fabric(nic) => create(nic, memory, access, AnyGrant::Fabric)?,
            AnyNic::Other(nic) => create(nic, memory, access, AnyGrant::Other)?,
        };
        Ok(())
    })
}

/// Fails for a pointer and a length that could not be memory.
fn checked_memory(addr: *const c_void, len: usize) -> Result<CallersMemory, Failure> {
    // No address is this high, which leaves room to round a range up to whole pages.
    let is_possible = addr.addr().saturating_add(len) <= 1 << 62;
    match NonNull::new(addr.cast::<u8>().cast_mut()) {
        Some(start) if is_possible => Ok(CallersMemory(NonNull::slice_from_raw_parts(start, len))),
        _ if len == 0 => Ok(CallersMemory(NonNull::slice_from_raw_parts(NonNull::dangling(), 0))),
        _ => Err(Failure::invalid(format_args!(
            "{len} bytes at {addr:p} cannot be memory. Check the pointer and the length."
        ))),
    }
}

/// Makes a grant on one kind of device, and the hold that keeps it. `erase` hides that kind.
fn create<D: Device<Key: RemoteKey<Rkey: Into<u64>>>>(
    nic: &'static Nic<D>,
    memory: CallersMemory,
    access: c_uint,
    erase: fn(Grant<CallersMemory, D>) -> AnyGrant,
) -> Result<rdma_heap_grant, Failure> {
    let grant = nic.attachment.grant(memory, checked_rights(access)?).map_err(Error::from)?;
    let remote = grant.descriptor();
    nic.holds.fetch_add(1, Relaxed);
    let hold = Box::into_raw(Box::new(GrantHold(erase(grant), &nic.holds))).cast();
    Ok(rdma_heap_grant { remote_addr: remote.address, length: remote.length, rkey: remote.rkey.into(), hold })
}

/// Ends peers' access and clears `grant`, so that a second call does nothing. NULL is ignored.
///
/// If it fails, `grant` is cleared all the same, and peers may still have access: never free or reuse
/// that memory.
///
/// # Safety
/// No copy of `grant` is revoked too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_grant_revoke(grant: *mut rdma_heap_grant) -> c_int {
    status(|| {
        // SAFETY: it is null, or points to a grant that `rdma_heap_grant_create` filled or cleared.
        let Some(grant) = (unsafe { grant.as_mut() }) else { return Ok(()) };
        let hold = std::mem::take(grant).hold;
        if hold.is_null() {
            return Ok(());
        }
        // SAFETY: it came from `create`, and no other copy of it is used.
        let GrantHold(grant, holds) = *unsafe { Box::from_raw(hold.cast::<GrantHold>()) };
        let revoked = match grant {
            AnyGrant::Verbs(grant) => grant.revoke(),
            AnyGrant::Fabric(grant) => grant.revoke(),
            AnyGrant::Other(grant) => grant.revoke(),
        };
        // Release: the grant has gone before a detach can see no hold.
        holds.fetch_sub(1, Release);
        revoked?;
        Ok(())
    })
}
