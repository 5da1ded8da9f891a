//! A stable arena's ranges and block numbers, and leases on blocks.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use rdma_heap::raw;

use crate::arena::{AnyArena, rdma_heap_arena};
use crate::blocks::rdma_heap_free;
use crate::boundary::{Failure, output, required, status};

const NO_BLOCKS: &str = "this arena has no numbered blocks. Create it with a `block_size`.";

/// Runs the same code on an arena of either kind.
macro_rules! with_arena {
    ($any:expr, $arena:ident => $body:expr) => {
        match &$any.0 {
            AnyArena::Local($arena) => $body,
            AnyArena::Exposed($arena) => $body,
        }
    };
}

/// A part of a stable arena that no block straddles.
#[repr(C)]
pub struct rdma_heap_range {
    /// Its first byte.
    pub addr: *mut c_void,
    /// Its length in bytes.
    pub length: usize,
    /// How far it is from the start of the arena, and of its file if it is shared.
    pub offset: usize,
}

/// Lists all of a stable arena, in order, and sets `*count`. Its pages, addresses and keys never change.
/// It is one range, unless an attached device takes less than that at once, as io_uring does.
/// For a range's keys, give it to `rdma_heap_register`.
///
/// Fails with `ERANGE`, but sets `*count`, if there are more than `capacity`.
///
/// # Safety
/// `arena` has not been destroyed, and `ranges` has room for `capacity`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_arena_ranges(
    arena: *const rdma_heap_arena,
    ranges: *mut rdma_heap_range,
    capacity: usize,
    count: *mut usize,
) -> c_int {
    status(|| {
        // SAFETY: `count` is null, which is refused, or has room for a `size_t`.
        let count = unsafe { output(count, "count") }?;
        // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
        let all = with_arena!(unsafe { required(arena, "arena") }?, arena => arena.ranges())?;
        *count = all.len();
        let room = if ranges.is_null() { 0 } else { capacity };
        if all.len() > room {
            let message = format_args!("the arena has {count} ranges, and `ranges` has room for {room}.");
            return Err(Failure::new(libc::ERANGE, message));
        }
        for (index, range) in all.iter().enumerate() {
            let range =
                rdma_heap_range { addr: range.as_ptr().cast(), length: range.len(), offset: range.offset() };
            // SAFETY: `ranges` is not null, and the index is below its capacity.
            unsafe { ranges.add(index).write(range) };
        }
        Ok(())
    })
}

/// For an arena with a `block_size`, gives the bytes from one block to the next, and the number that every
/// block's is below. A block that would straddle two ranges is never handed out.
///
/// # Safety
/// `arena` has not been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_arena_blocks(
    arena: *const rdma_heap_arena,
    stride: *mut usize,
    count: *mut usize,
) -> c_int {
    status(|| {
        // SAFETY: each is null, which is refused, or has room for a `size_t`.
        let (stride, count) = unsafe { (output(stride, "stride")?, output(count, "count")?) };
        // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
        let arena = unsafe { required(arena, "arena") }?;
        let blocks = with_arena!(arena, arena => arena.block_stride().zip(arena.block_count()));
        (*stride, *count) = blocks.ok_or_else(|| Failure::invalid(NO_BLOCKS))?;
        Ok(())
    })
}

/// Gives the number of the block that `addr` is in: its offset in the arena over the stride.
///
/// # Safety
/// `arena` has not been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_arena_block_number(
    arena: *const rdma_heap_arena,
    addr: *const c_void,
    number: *mut usize,
) -> c_int {
    status(|| {
        // SAFETY: `number` is null, which is refused, or has room for a `size_t`.
        let number = unsafe { output(number, "number") }?;
        // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
        let arena = unsafe { required(arena, "arena") }?;
        with_arena!(arena, arena => arena.block_stride()).ok_or_else(|| Failure::invalid(NO_BLOCKS))?;
        *number = with_arena!(arena, arena => arena.block_number(addr))
            .ok_or_else(|| Failure::invalid(format_args!("{addr:p} is in none of this arena's blocks.")))?;
        Ok(())
    })
}

/// Owns a block for several holders, and frees it when the last has let go.
pub struct rdma_heap_lease(*mut c_void);

// SAFETY: it only frees its block, which any thread may do.
unsafe impl Send for rdma_heap_lease {}
// SAFETY: nothing is done through a shared reference.
unsafe impl Sync for rdma_heap_lease {}

impl Drop for rdma_heap_lease {
    fn drop(&mut self) {
        // SAFETY: the lease took the block over, and its last holder has gone.
        unsafe { rdma_heap_free(self.0) };
    }
}

/// Takes over a block, with the caller as its one holder. A cache gives each reader a hold, and can then
/// evict the block at any time: it is not used again until they have all let go.
///
/// # Safety
/// Nothing else frees or moves the block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_lease_create(
    block: *mut c_void,
    lease: *mut *const rdma_heap_lease,
) -> c_int {
    status(|| {
        // SAFETY: `lease` is null, which is refused, or has room for a pointer.
        let lease = unsafe { output(lease, "lease") }?;
        raw::usable_size(block.cast())
            .map_err(|misuse| Failure::invalid(format_args!("{block:p} {misuse}.")))?;
        *lease = Arc::into_raw(Arc::new(rdma_heap_lease(block)));
        Ok(())
    })
}

/// Adds a holder, and returns `lease`. NULL is ignored.
///
/// # Safety
/// The caller holds `lease`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_lease_hold(lease: *const rdma_heap_lease) -> *const rdma_heap_lease {
    if !lease.is_null() {
        // SAFETY: it came from the `Arc` in `rdma_heap_lease_create`, which the caller's hold keeps.
        unsafe { Arc::increment_strong_count(lease) };
    }
    lease
}

/// How many holders `lease` has, or 0 if it is NULL.
///
/// # Safety
/// The caller holds `lease`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_lease_holders(lease: *const rdma_heap_lease) -> usize {
    // SAFETY: it came from the `Arc` in `rdma_heap_lease_create`, and the caller's hold is only borrowed.
    let borrow = || std::mem::ManuallyDrop::new(unsafe { Arc::from_raw(lease) });
    if lease.is_null() { 0 } else { Arc::strong_count(&borrow()) }
}

/// Lets go of one hold. The last frees the block. NULL is ignored.
///
/// # Safety
/// The caller holds `lease`, and has no more use for the block through that hold.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_lease_release(lease: *const rdma_heap_lease) {
    if !lease.is_null() {
        // SAFETY: it came from the `Arc` in `rdma_heap_lease_create`, and the caller gives up its hold.
        unsafe { Arc::decrement_strong_count(lease) };
    }
}
