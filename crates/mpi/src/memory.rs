//! `MPI_Alloc_mem` and `MPI_Free_mem`, from one arena that is registered only when MPI asks.
//!
//! Each returns `None` for a call that the real MPI should have.

use std::alloc::Layout;
use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Mutex, OnceLock};

use rdma_heap::internal::raw::{self, Misuse};
use rdma_heap::internal::{Size, views};
use rdma_heap::{Arena, Error, ErrorKind, ExposedArena};
use rdma_heap_c::boundary::guarded;
use rdma_heap_c::{RDMA_HEAP_MAX_ALIGN, RDMA_HEAP_MIN_ALIGN};

use crate::counters::{LEFT_TO_MPI, SERVED};
use crate::mpi::{Class, FAILED, Handle, Mpi, SUCCESS};

/// Under a small memlock limit, the heap's own default would hold few messages.
const LEAST_RESERVE: usize = 4 << 20;

#[inline]
fn arena() -> Result<&'static ExposedArena, Error> {
    static ARENA: OnceLock<ExposedArena> = OnceLock::new();
    static BUILDING: Mutex<()> = Mutex::new(());
    ARENA.get().map(Ok).unwrap_or_else(|| {
        let _alone = BUILDING.lock();
        match ARENA.get() {
            Some(arena) => Ok(arena),
            None => build().map(|arena| ARENA.get_or_init(|| arena)),
        }
    })
}

#[cold]
fn build() -> Result<ExposedArena, Error> {
    let (initial, limit) = views::initial_and_limit()?;
    let limit = limit.unwrap_or(usize::MAX);
    let builder = Arena::builder().name("MPI_Alloc_mem").limit(limit);
    raw::exposed_lazily(builder.reserve(initial.max(LEAST_RESERVE).min(limit))).build()
}

/// Whether a value of `mpi_memory_alloc_kinds` asks for nothing but host memory.
fn is_host_memory(kinds: &str) -> bool {
    kinds.split(',').all(|kind| ["", "system", "mpi", "mpi:alloc_mem"].contains(&kind.trim()))
}

/// Reads a value of `mpi_minimum_memory_alignment`. One below the default is ignored, as the standard says.
fn alignment(text: &str) -> Option<usize> {
    let align = Size::parse(text).ok()?.0.max(RDMA_HEAP_MIN_ALIGN);
    (align.is_power_of_two() && align <= RDMA_HEAP_MAX_ALIGN).then_some(align)
}

/// The alignment that `info` asks for, or `None` if it asks for memory that we do not have.
///
/// # Safety
/// `info` is what the program passed as an `MPI_Info`.
unsafe fn read_info(mpi: &Mpi, info: Handle) -> Result<Option<usize>, c_int> {
    // SAFETY: the caller's promise.
    let value = |key| unsafe { mpi.info_value(info, key) };
    // The second is how Open MPI is asked for memory of a special kind.
    if value(c"mpi_memory_alloc_kinds")?.is_some_and(|kinds| !is_host_memory(&kinds))
        || value(c"mpool_hints")?.is_some()
    {
        return Ok(None);
    }
    let Some(text) = value(c"mpi_minimum_memory_alignment")? else { return Ok(Some(RDMA_HEAP_MIN_ALIGN)) };
    alignment(&text).map(Some).ok_or_else(|| {
        say_once!(
            "MPI_Alloc_mem: mpi_minimum_memory_alignment is {text:?}, not a power of two up to 4294967296."
        );
        mpi.raise(Class::InfoValue)
    })
}

/// # Safety
/// The arguments are those of `MPI_Alloc_mem`.
pub(crate) unsafe fn alloc(size: isize, info: Handle, base: *mut *mut c_void) -> Option<c_int> {
    let mpi = Mpi::get()?;
    // Not left to MPI, which may have been built without its checks.
    let (Ok(size), Some(base)) = (usize::try_from(size), NonNull::new(base)) else {
        say_once!("MPI_Alloc_mem: the size ({size}) is negative, or baseptr ({base:p}) is null.");
        return Some(mpi.raise(Class::Arg));
    };
    // SAFETY: the caller's promise.
    let align = match unsafe { read_info(mpi, info) } {
        Ok(Some(align)) => align,
        Ok(None) => {
            LEFT_TO_MPI.count();
            return None;
        }
        Err(code) => return Some(code),
    };
    let no_memory = |cause: &dyn std::fmt::Display| {
        say_once!("MPI_Alloc_mem of {} failed: {cause}", Size(size));
        Some(mpi.raise(Class::NoMem))
    };
    let Ok(layout) = Layout::from_size_align(size, align) else {
        return no_memory(&"no block is that large.");
    };
    let Ok(served) = guarded(|| Ok(arena().and_then(|arena| raw::alloc_in(arena, layout, None)))) else {
        return Some(FAILED);
    };
    match served {
        Ok(block) => {
            SERVED.count();
            // SAFETY: the caller's promise. A Fortran integer need not be aligned.
            unsafe { base.write_unaligned(block.as_ptr().cast()) };
            Some(SUCCESS)
        }
        Err(error) if matches!(error.kind(), ErrorKind::ArenaFull | ErrorKind::InvalidInput) => {
            no_memory(&format_args!(
                "{error} RDMA_HEAP_LIMIT sets its limit and RDMA_HEAP_INITIAL its reserve, as do --limit and --initial \
             of `rdma-heap run`."
            ))
        }
        Err(error) => no_memory(&error),
    }
}

/// Needs nothing of MPI unless it fails, so a block may outlive `MPI_Finalize`.
///
/// # Safety
/// The argument is that of `MPI_Free_mem`.
pub(crate) unsafe fn free(base: *mut c_void) -> Option<c_int> {
    // SAFETY: the caller's promise.
    let Ok(freed) = guarded(|| Ok(unsafe { raw::free(base.cast()) })) else { return Some(FAILED) };
    match freed {
        Ok(()) => Some(SUCCESS),
        Err(Misuse::Foreign) => None,
        Err(misuse) => {
            views::notice(format_args!("MPI_Free_mem: {base:p} {misuse}. Nothing was freed."));
            Mpi::get().map(|mpi| mpi.raise(Class::Base))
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
