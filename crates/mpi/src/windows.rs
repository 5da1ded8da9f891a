//! `MPI_Win_allocate`, as a block of `MPI_Alloc_mem`'s arena under `MPI_Win_create`.
//!
//! The two calls are collective and do not match each other. So the ranks first agree on one of them: if any rank
//! has no block, all leave the call to MPI. We keep a list of the windows that are ours, to give each the flavour
//! of an allocated window, and to free its block after it.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rdma_heap::raw;
use rdma_heap_c::boundary::guarded;

use crate::counters::{WINDOWS_LEFT, WINDOWS_SERVED};
use crate::memory::{self, Refusal};
use crate::mpi::{ErrorClass, Mpi, MpiHandle, SUCCESS, Unit, Window, WindowCalls};
use crate::{node, settings};

/// A window's memory, which is freed with this. A window of no size has none.
struct Block(Option<NonNull<u8>>);

// SAFETY: any thread may free a block of the heap.
unsafe impl Send for Block {}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(block) = self.0 {
            // SAFETY: the block is this value's, and its window has been freed or was never made.
            _ = guarded(|| Ok(unsafe { raw::free(block.as_ptr()) }));
        }
    }
}

struct Served {
    window: Window,
    /// Taken while `MPI_Win_free` runs. Its callbacks may still ask for the flavour.
    block: Option<Block>,
}

/// Locks the list of the windows that are ours. The lock is never held across a call to MPI.
fn served() -> MutexGuard<'static, Vec<Served>> {
    static SERVED: Mutex<Vec<Served>> = Mutex::new(Vec::new());
    SERVED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The MPI, if windows are asked for and it has what they take.
fn mpi() -> Option<(&'static Mpi, &'static WindowCalls)> {
    if !settings::windows_are_on() {
        return None;
    }
    let mpi = Mpi::get()?;
    if mpi.windows.is_none() {
        say_once!("this MPI lacks a call that serving windows needs, so MPI_Win_allocate is left to it.");
    }
    Some((mpi, mpi.windows.as_ref()?))
}

/// What every rank tells the others, as bits that stay set only if all have them.
const HAS_BLOCK: u64 = 1;
const IS_WITHIN_LIMIT: u64 = 2;
const HAS_VALID_ALIGNMENT: u64 = 4;
const SHARES_NO_MEMORY: u64 = 8;

/// Serves `MPI_Win_allocate`, and counts the outcome. `None` means that the real MPI should have the call, as it then
/// does on every rank.
///
/// # Safety
/// `info` and `comm` are the program's handles, and every rank of `comm` makes this call. `base` and `win` are null,
/// or have room for a pointer and a handle.
pub(crate) unsafe fn allocate(
    size: isize,
    unit: Unit,
    info: MpiHandle,
    comm: MpiHandle,
    base: *mut *mut c_void,
    win: *mut c_void,
) -> Option<c_int> {
    // SAFETY: `serve` needs valid handles, room for its results, and every rank to call it, which the caller has
    // promised.
    let code = unsafe { serve(size, unit, info, comm, base, win) };
    match code {
        Some(SUCCESS) => WINDOWS_SERVED.count(),
        None => WINDOWS_LEFT.count(),
        Some(_) => {}
    }
    code
}

/// Takes a block, agrees with the other ranks, and creates the window.
///
/// # Safety
/// `info` and `comm` are the program's handles, and every rank of `comm` makes this call. `base` and `win` are null,
/// or have room for a pointer and a handle.
unsafe fn serve(
    size: isize,
    unit: Unit,
    info: MpiHandle,
    comm: MpiHandle,
    base: *mut *mut c_void,
    win: *mut c_void,
) -> Option<c_int> {
    let (mpi, calls) = mpi()?;
    // MPI has its own classes and words for a bad argument.
    let block = match usize::try_from(size) {
        Ok(_) if base.is_null() || win.is_null() || !calls.accepts(unit) => Err(Refusal::LeftToMpi),
        Ok(0) => Ok(Block(None)),
        // SAFETY: `info` is the program's.
        Ok(size) => unsafe { memory::take(mpi, "MPI_Win_allocate", size, info) }.map(|it| Block(Some(it))),
        Err(_) => Err(Refusal::LeftToMpi),
    };
    let mut lacks = match block {
        Ok(_) => 0,
        Err(Refusal::Raise(ErrorClass::NoMem)) => HAS_BLOCK | IS_WITHIN_LIMIT,
        Err(Refusal::Raise(_)) => HAS_BLOCK | HAS_VALID_ALIGNMENT,
        Err(Refusal::LeftToMpi | Refusal::Failed(_)) => HAS_BLOCK,
    };
    if node::shares_memory(mpi) {
        lacks |= SHARES_NO_MEMORY;
    }
    // SAFETY: `comm` is the program's, and each of its ranks is in this call.
    let [all_have, ones, zeros] =
        match unsafe { calls.common_bits(mpi, comm, [!lacks, node::id(), !node::id()]) } {
            Ok(bits) => bits,
            Err(code) => return Some(code),
        };
    for (bit, class) in [(IS_WITHIN_LIMIT, ErrorClass::NoMem), (HAS_VALID_ALIGNMENT, ErrorClass::InfoValue)] {
        if all_have & bit == 0 {
            drop(block);
            // SAFETY: a collective has just succeeded on the communicator.
            return Some(unsafe { mpi.raise_on(comm, class) });
        }
    }
    let is_on_one_node = ones | zeros == u64::MAX;
    if all_have & HAS_BLOCK == 0 || is_on_one_node && all_have & SHARES_NO_MEMORY == 0 {
        return None;
    }
    let block = block.ok()?;
    let start = block.0.map_or(ptr::null_mut(), |block| block.as_ptr().cast());
    // SAFETY: the block has `size` bytes and outlives the window, and the rest is the program's.
    let code = unsafe { calls.create((start, size, unit), info, comm, win) };
    if code != SUCCESS {
        return Some(code);
    }
    // SAFETY: MPI has just put a window's handle in `win`, and the program gave room for a pointer in `base`.
    let window = unsafe {
        base.write_unaligned(start);
        calls.window(mpi, mpi.read_handle(win))
    };
    served().push(Served { window, block: Some(block) });
    Some(SUCCESS)
}

/// Has `real` free a window, and then frees its block if it is ours.
///
/// # Safety
/// `win` is the argument of `MPI_Win_free`.
pub(crate) unsafe fn free(win: *mut c_void, real: impl FnOnce() -> c_int) -> c_int {
    /// Puts the block back unless the window has gone, since an error handler may throw.
    struct Freeing {
        handle: usize,
        block: Option<Block>,
        has_gone: bool,
    }
    impl Drop for Freeing {
        fn drop(&mut self) {
            let mut list = served();
            // By now another thread's new window may have the same handle, but that one has its block.
            let place = list.iter().position(|it| it.window.c == self.handle && it.block.is_none());
            match place {
                Some(place) if self.has_gone => drop(list.remove(place)),
                Some(place) => list[place].block = self.block.take(),
                None => {}
            }
        }
    }
    let Some((mpi, _)) = mpi().filter(|_| !win.is_null()) else { return real() };
    // SAFETY: it points to the program's handle.
    let handle = mpi.bits(unsafe { mpi.read_handle(win) });
    let block = served().iter_mut().filter(|it| it.window.c == handle).find_map(|it| it.block.take());
    if block.is_none() {
        return real();
    }
    let mut freeing = Freeing { handle, block, has_gone: false };
    let code = real();
    freeing.has_gone = code == SUCCESS;
    code
}

/// The value to give C in place of MPI's, if it asks for the flavour of a window of ours.
pub(crate) fn flavor_in_c(win: MpiHandle, key: c_int) -> Option<&'static c_int> {
    let (mpi, _) = mpi()?;
    let ([flavor_key, _], flavor) = mpi.flavor_constants();
    (key == flavor_key && served().iter().any(|it| it.window.c == mpi.bits(win))).then_some(flavor)
}

/// The value to give Fortran in place of MPI's, if it asks for the flavour of a window of ours.
pub(crate) fn flavor_in_fortran(win: c_int, key: c_int) -> Option<c_int> {
    let ([_, flavor_key], flavor) = mpi()?.0.flavor_constants();
    (key == flavor_key && served().iter().any(|it| it.window.fortran == win)).then_some(*flavor)
}
