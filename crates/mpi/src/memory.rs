//! `MPI_Alloc_mem` and `MPI_Free_mem`, from one arena that is registered only when MPI asks.
//!
//! Each returns `None` for a call that the real MPI should have.

use std::alloc::Layout;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Mutex, OnceLock};

use rdma_heap::Size;
use rdma_heap::internal::blocks;
use rdma_heap::internal::views::{self, Owner};
use rdma_heap::raw::{self, Misuse};
use rdma_heap::{Arena, Error, ErrorKind, ExposedArena};
use rdma_heap_c::boundary::guarded;
use rdma_heap_c::{RDMA_HEAP_MAX_ALIGN, RDMA_HEAP_MIN_ALIGN};

use crate::counters::{LEFT_TO_MPI, SERVED};
use crate::ledger::{self, Origin};
use crate::mpi::{ErrorClass, FAILED, Mpi, MpiHandle, SUCCESS};
use crate::{fabric, fork, settings};

/// Under a small memlock limit, the heap's own default would hold few messages.
const LEAST_RESERVE: usize = 4 << 20;

/// No process has this many addresses, so MPI need not try. MPICH would fail with the wrong class.
const BEYOND_ANY_PROCESS: usize = 1 << 56;

/// The arena, which the first call builds. A failure is not remembered.
#[inline]
fn arena() -> Result<&'static ExposedArena, Error> {
    static ARENA: OnceLock<ExposedArena> = OnceLock::new();
    static BUILDING: Mutex<()> = Mutex::new(());
    if let Some(arena) = ARENA.get() {
        return Ok(arena);
    }
    let _building = BUILDING.lock();
    if let Some(arena) = ARENA.get() {
        return Ok(arena);
    }
    let arena = build()?;
    Ok(ARENA.get_or_init(|| arena))
}

#[cold]
fn build() -> Result<ExposedArena, Error> {
    fork::warn_if_kernel_is_old();
    let (initial, limit) = views::initial_and_limit()?;
    let limit = limit.unwrap_or(usize::MAX);
    let builder = Arena::builder().name("MPI_Alloc_mem").limit(limit);
    blocks::exposed_lazily(builder.reserve(initial.max(LEAST_RESERVE).min(limit))).build()
}

/// Whether a value of `mpi_memory_alloc_kinds` asks for nothing but host memory.
fn is_host_memory(kinds: &str) -> bool {
    kinds.split(',').all(|kind| ["", "system", "mpi", "mpi:alloc_mem"].contains(&kind.trim()))
}

/// An info key that says where memory is to be, and whether a value of it asks for nothing special.
type PlacementKey = (&'static CStr, fn(&str) -> bool);

const PLACEMENT_KEYS: [PlacementKey; 5] = [
    (c"mpi_memory_alloc_kinds", is_host_memory),
    (c"mpi_assert_memory_alloc_kinds", is_host_memory),
    // Open MPI's special pools.
    (c"mpool_hints", |_| false),
    // MPICH's kinds of memory, such as `hbm`, and its windows at one address on every rank.
    (c"mpich_buf_type", |_| false),
    (c"symheap_required", |value| value.trim().eq_ignore_ascii_case("false")),
];

/// Reads a value of `mpi_minimum_memory_alignment`. One below the default is ignored, as the standard says.
fn alignment(text: &str) -> Option<usize> {
    let align = Size::parse(text).ok()?.0.max(RDMA_HEAP_MIN_ALIGN);
    (align.is_power_of_two() && align <= RDMA_HEAP_MAX_ALIGN).then_some(align)
}

/// Why the heap gives no block.
pub(crate) enum Refusal {
    /// MPI should serve the call itself.
    LeftToMpi,
    /// This error is to be raised. Its cause has been printed.
    Raise(ErrorClass),
    /// The call fails with this code, for which no handler is to be called any more.
    Failed(c_int),
}

/// The alignment that `info` asks for.
///
/// # Safety
/// `info` is what the program passed as an `MPI_Info`.
unsafe fn read_info(mpi: &Mpi, call: &str, info: MpiHandle) -> Result<usize, Refusal> {
    // SAFETY: `info` is the handle that the program passed, which MPI checks as it would have for the program.
    let value = |key| unsafe { mpi.info_value(info, key) }.map_err(Refusal::Failed);
    for (key, is_ordinary) in PLACEMENT_KEYS {
        if value(key)?.is_some_and(|value| !is_ordinary(&value)) {
            return Err(Refusal::LeftToMpi);
        }
    }
    let Some(text) = value(c"mpi_minimum_memory_alignment")? else { return Ok(RDMA_HEAP_MIN_ALIGN) };
    alignment(&text).ok_or_else(|| {
        say_once!("{call}: mpi_minimum_memory_alignment is {text:?}, not a power of two up to 4294967296.");
        Refusal::Raise(ErrorClass::InfoValue)
    })
}

/// A block for the MPI function `call`.
///
/// # Safety
/// `info` is what the program passed as an `MPI_Info`.
pub(crate) unsafe fn take(
    mpi: &Mpi,
    call: &str,
    size: usize,
    info: MpiHandle,
) -> Result<NonNull<u8>, Refusal> {
    if fabric::leaves_allocation_to_mpi() {
        fabric::explain();
        return Err(Refusal::LeftToMpi);
    }
    // SAFETY: `info` is the handle that the program passed, which is all that `read_info` needs.
    let align = unsafe { read_info(mpi, call, info) }?;
    let no_memory = |cause: &dyn std::fmt::Display| {
        say_once!("{call} of {} failed: {cause}", Size(size));
        Refusal::Raise(ErrorClass::NoMem)
    };
    let layout = Layout::from_size_align(size, align).ok().filter(|_| size < BEYOND_ANY_PROCESS);
    let layout = layout.ok_or_else(|| no_memory(&"no block is that large."))?;
    let served = guarded(|| Ok(arena().and_then(|arena| raw::alloc_in(arena, layout, None))));
    served.map_err(|_| Refusal::Failed(FAILED))?.map_err(|error| {
        if !views::initial_and_limit().is_ok_and(|(_, limit)| limit.is_some()) {
            say_once!("{call} of {} is left to MPI, since {error}", Size(size));
            Refusal::LeftToMpi
        } else if matches!(error.kind(), ErrorKind::ArenaFull | ErrorKind::InvalidInput) {
            no_memory(&format_args!(
                "{error} RDMA_HEAP_LIMIT sets its limit and RDMA_HEAP_INITIAL its reserve, as do --limit and \
                 --initial of `rdma-heap run`."
            ))
        } else {
            no_memory(&error)
        }
    })
}

/// Serves `MPI_Alloc_mem`, and returns its error code.
///
/// # Safety
/// `info` is what the program passed as an `MPI_Info`, and `base` is null or has room for a pointer.
pub(crate) unsafe fn alloc(size: isize, info: MpiHandle, base: *mut *mut c_void) -> Option<c_int> {
    let Some(mpi) = Mpi::get().filter(|_| !settings::is_observing()) else {
        LEFT_TO_MPI.count();
        return None;
    };
    // Not left to MPI, which may have been built without its checks.
    let (Ok(size), Some(base)) = (usize::try_from(size), NonNull::new(base)) else {
        say_once!("MPI_Alloc_mem: the size ({size}) is negative, or baseptr ({base:p}) is null.");
        return Some(mpi.raise(ErrorClass::Arg));
    };
    // SAFETY: `info` is the program's.
    match unsafe { take(mpi, "MPI_Alloc_mem", size, info) } {
        Ok(block) => {
            SERVED.count();
            // SAFETY: the program gave room for a pointer. A Fortran integer need not be aligned.
            unsafe { base.write_unaligned(block.as_ptr().cast()) };
            Some(SUCCESS)
        }
        Err(Refusal::LeftToMpi) => {
            LEFT_TO_MPI.count();
            None
        }
        Err(Refusal::Raise(class)) => Some(mpi.raise(class)),
        Err(Refusal::Failed(code)) => Some(code),
    }
}

/// Whether MPI served this block itself, from a `malloc` that is the heap's. It is then in the heap, but is still
/// MPI's to free.
fn is_from_mpis_malloc(base: *mut c_void) -> bool {
    LEFT_TO_MPI.get() != 0
        && settings::is_heap_exposed()
        && matches!(views::owner(&(base.addr()..base.addr())), Some(Owner::Local))
}

/// Serves `MPI_Free_mem`. It needs nothing of MPI unless it fails, so a block may outlive `MPI_Finalize`.
///
/// # Safety
/// Nothing uses the block at `base` again.
pub(crate) unsafe fn free(base: *mut c_void) -> Option<c_int> {
    if settings::is_observing() {
        ledger::forget_block(Origin::AllocMem, base.addr());
        return None;
    }
    let free = || {
        if is_from_mpis_malloc(base) {
            return Err(Misuse::Foreign);
        }
        // SAFETY: the program gives the block up.
        unsafe { raw::free(base.cast()) }
    };
    let Ok(freed) = guarded(|| Ok(free())) else { return Some(FAILED) };
    match freed {
        Ok(()) => Some(SUCCESS),
        Err(Misuse::Foreign) => None,
        Err(misuse) => {
            views::notice(format_args!("MPI_Free_mem: {base:p} {misuse}. Nothing was freed."));
            Mpi::get().map(|mpi| mpi.raise(ErrorClass::Base))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_host_memory_is_ours() {
        for kinds in ["system", "mpi", "mpi:alloc_mem", "mpi, system", ""] {
            assert!(is_host_memory(kinds), "{kinds}");
        }
        for kinds in ["cuda:device", "system,rocm", "mpi:win_allocate_shared", "level_zero:host"] {
            assert!(!is_host_memory(kinds), "{kinds}");
        }
    }

    #[test]
    fn an_alignment_is_honoured_or_refused_and_never_rounded() {
        for (text, align) in [("0", 16), ("3", 16), ("64", 64), (" 4096 ", 4096), ("4294967296", 1 << 32)] {
            assert_eq!(alignment(text), Some(align), "{text}");
        }
        for text in ["24", "-64", "", "lots", "8589934592", "99999999999999999999999"] {
            assert_eq!(alignment(text), None, "{text}");
        }
    }
}
