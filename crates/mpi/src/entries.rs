//! The MPI functions that we stand in front of.
//!
//! Each has both its names, since Fortran bindings call either. What is not ours goes to the next
//! function of the same name, so a profiler that is loaded after us still sees it.
//!
//! A C++ program's error handler may throw, and the exception must pass through us as it does through MPI.
//! So `guarded`, which stops our own panics, is never around a call that raises one of the program's errors.

#![allow(non_snake_case, reason = "these are MPI's names")]

use std::ffi::{c_char, c_int, c_void};
use std::sync::LazyLock;

use rdma_heap_c::boundary::guarded;

use crate::exact::WindowMemory::{Allocated, Given};
use crate::exact::making_window;
use crate::ledger::{self, Origin};
use crate::loader::{Library, next};
use crate::mpi::{FAILED, MpiHandle, SUCCESS, Unit};
use crate::{memory, report, settings, windows};

/// Defines a function under two names. In its body, `$real()` makes the same call to the real MPI.
///
/// One that begins with `allocator` is left out of the stacks that the heap takes, with all that it calls.
macro_rules! entry {
    (allocator [$($name:ident $text:literal),+] $parameters:tt, $real:ident => $body:expr) => {
        $(entry!(@one #[unsafe(link_section = "rdma_heap_calls")] $name $text $parameters $real $body);)+
    };
    ([$($name:ident $text:literal),+] $parameters:tt, $real:ident => $body:expr) => {
        $(entry!(@one $name $text $parameters $real $body);)+
    };
    (@one $(#[$place:meta])? $name:ident $text:literal ($($parameter:ident: $type:ty),*) $real:ident $body:expr) => {
        $(#[$place])?
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> c_int {
            let $real = || match next!($text, unsafe extern "C-unwind" fn($($type),*) -> c_int) {
                // SAFETY: `real` has this function's type, and gets the arguments that the program meant for it.
                Some(real) => unsafe { real($($parameter),*) },
                None => {
                    say_once!("{} was called, but no shared library has it. Link MPI dynamically.", stringify!($name));
                    FAILED
                }
            };
            $body
        }
    };
}

entry!(
    allocator [MPI_Alloc_mem c"MPI_Alloc_mem", PMPI_Alloc_mem c"PMPI_Alloc_mem"]
    (size: isize, info: MpiHandle, base: *mut *mut c_void),
    // SAFETY: MPI requires that `info` is a handle, and that `base` has room for a pointer.
    real => unsafe { memory::alloc(size, info, base) }.unwrap_or_else(|| {
        let code = real();
        if code == SUCCESS && settings::is_observing() {
            // SAFETY: MPI has just written a pointer there.
            ledger::note_block(Origin::AllocMem, unsafe { base.read_unaligned() }.addr(), size as usize);
        }
        code
    })
);

entry!(
    allocator [MPI_Free_mem c"MPI_Free_mem", PMPI_Free_mem c"PMPI_Free_mem"] (base: *mut c_void),
    // SAFETY: MPI requires that the program does not use the block again.
    real => unsafe { memory::free(base) }.unwrap_or_else(real)
);

entry!(
    [MPI_Win_allocate c"MPI_Win_allocate", PMPI_Win_allocate c"PMPI_Win_allocate"]
    (size: isize, unit: c_int, info: MpiHandle, comm: MpiHandle, base: *mut *mut c_void, win: *mut c_void),
    // SAFETY: MPI requires that `info` and `comm` are handles, that `base` and `win` have room, and that every rank
    // calls.
    real => unsafe { windows::allocate(size, Unit::Int(unit), info, comm, base, win) }
        .unwrap_or_else(|| making_window(Allocated, real))
);

entry!(
    [MPI_Win_allocate_c c"MPI_Win_allocate_c", PMPI_Win_allocate_c c"PMPI_Win_allocate_c"]
    (size: isize, unit: isize, info: MpiHandle, comm: MpiHandle, base: *mut *mut c_void, win: *mut c_void),
    real => if *HAS_LARGE_CALLS {
        // SAFETY: MPI requires that `info` and `comm` are handles, that `base` and `win` have room, and that every
        // rank calls.
        unsafe { windows::allocate(size, Unit::Large(unit), info, comm, base, win) }
            .unwrap_or_else(|| making_window(Allocated, real))
    } else {
        // SAFETY: they are still the program's, but for a unit that is too large, which MPI now refuses.
        unsafe { MPI_Win_allocate(size, unit.try_into().unwrap_or(-1), info, comm, base, win) }
    }
);

entry!(
    [MPI_Win_create c"MPI_Win_create", PMPI_Win_create c"PMPI_Win_create"]
    (base: *mut c_void, size: isize, unit: c_int, info: MpiHandle, comm: MpiHandle, win: *mut c_void),
    real => making_window(Given(base.addr(), size.max(0) as usize), real)
);

entry!(
    [MPI_Win_create_c c"MPI_Win_create_c", PMPI_Win_create_c c"PMPI_Win_create_c"]
    (base: *mut c_void, size: isize, unit: isize, info: MpiHandle, comm: MpiHandle, win: *mut c_void),
    real => if *HAS_LARGE_CALLS {
        making_window(Given(base.addr(), size.max(0) as usize), real)
    } else {
        // SAFETY: they are still the program's, but for a unit that is too large, which MPI now refuses.
        unsafe { MPI_Win_create(base, size, unit.try_into().unwrap_or(-1), info, comm, win) }
    }
);

entry!(
    [MPI_Win_attach c"MPI_Win_attach", PMPI_Win_attach c"PMPI_Win_attach"]
    (win: MpiHandle, base: *mut c_void, size: isize),
    real => making_window(Given(base.addr(), size.max(0) as usize), real)
);

/// A program that looks for MPI 4's call at run time, as mpi4py does, finds ours even under an older MPI.
static HAS_LARGE_CALLS: LazyLock<bool> =
    LazyLock::new(|| Library::next_with(c"PMPI_Win_allocate_c").is_some());

entry!(
    [MPI_Win_free c"MPI_Win_free", PMPI_Win_free c"PMPI_Win_free"] (win: *mut c_void),
    // SAFETY: MPI requires that `win` points to a window's handle.
    real => unsafe { windows::free(win, real) }
);

entry!(
    [MPI_Win_get_attr c"MPI_Win_get_attr", PMPI_Win_get_attr c"PMPI_Win_get_attr"]
    (win: MpiHandle, key: c_int, value: *mut *const c_int, found: *mut c_int),
    real => {
        let code = real();
        if code == SUCCESS && let Some(flavor) = windows::flavor_in_c(win, key) {
            // SAFETY: MPI has just written a pointer there.
            unsafe { value.write_unaligned(flavor) };
        }
        code
    }
);

/// Fortran's `MPI_Win_get_attr` calls no C function that we could stand in front of. So it is defined under each
/// name that compilers and bindings give it. `mpi_f08` passes a handle in the same way, and may omit `error`.
macro_rules! fortran_get_attr {
    ($($name:ident $text:literal),+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(
            win: *const c_int, key: *const c_int, value: *mut isize, found: *mut c_int, error: *mut c_int,
        ) {
            type Real = unsafe extern "C-unwind" fn(*const c_int, *const c_int, *mut isize, *mut c_int, *mut c_int);
            let Some(real) = next!($text, Real) else {
                say_once!("{} was called, but no shared library has it. Link MPI dynamically.", stringify!($name));
                // SAFETY: it is null, or the program's integer.
                if let Some(error) = unsafe { error.as_mut() } {
                    *error = FAILED;
                }
                return;
            };
            // SAFETY: the program made this very call, and Fortran passes each argument by its address.
            unsafe {
                real(win, key, value, found, error);
                if let Some(flavor) = windows::flavor_in_fortran(*win, *key) {
                    value.write_unaligned(flavor as isize);
                }
            }
        }
    )+};
}

fortran_get_attr!(
    mpi_win_get_attr c"mpi_win_get_attr", pmpi_win_get_attr c"pmpi_win_get_attr",
    mpi_win_get_attr_ c"mpi_win_get_attr_", pmpi_win_get_attr_ c"pmpi_win_get_attr_",
    mpi_win_get_attr__ c"mpi_win_get_attr__", pmpi_win_get_attr__ c"pmpi_win_get_attr__",
    MPI_WIN_GET_ATTR c"MPI_WIN_GET_ATTR", PMPI_WIN_GET_ATTR c"PMPI_WIN_GET_ATTR",
    mpi_win_get_attr_f08_ c"mpi_win_get_attr_f08_", pmpi_win_get_attr_f08_ c"pmpi_win_get_attr_f08_",
    pmpir_win_get_attr_f08_ c"pmpir_win_get_attr_f08_"
);

entry!(
    [MPI_Init c"MPI_Init", PMPI_Init c"PMPI_Init"] (argc: *mut c_int, argv: *mut *mut *mut c_char),
    real => starting(real)
);

entry!(
    [MPI_Init_thread c"MPI_Init_thread", PMPI_Init_thread c"PMPI_Init_thread"]
    (argc: *mut c_int, argv: *mut *mut *mut c_char, required: c_int, provided: *mut c_int),
    real => starting(real)
);

entry!(
    [MPI_Finalize c"MPI_Finalize", PMPI_Finalize c"PMPI_Finalize"] (),
    real => finishing(real)
);

// Open MPI's OpenSHMEM starts and ends its MPI by calls of its own.
entry!(
    [shmem_init_thread c"shmem_init_thread", pshmem_init_thread c"pshmem_init_thread"]
    (requested: c_int, provided: *mut c_int),
    real => starting(real)
);

/// Defines an OpenSHMEM function that returns nothing, which `$around` makes the real call for.
macro_rules! shmem_entry {
    ($($name:ident $text:literal ($($parameter:ident: $type:ty),*) => $around:ident;)+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) {
            let Some(real) = next!($text, unsafe extern "C-unwind" fn($($type),*)) else {
                say_once!("{} was called, but no shared library has it. Link it dynamically.", stringify!($name));
                std::process::abort()
            };
            $around(|| {
                // SAFETY: `real` has this function's type, and gets the arguments that the program meant for it.
                unsafe { real($($parameter),*) };
                SUCCESS
            });
        }
    )+};
}

shmem_entry! {
    shmem_init c"shmem_init" () => starting;
    pshmem_init c"pshmem_init" () => starting;
    start_pes c"start_pes" (count: c_int) => starting;
    shmem_finalize c"shmem_finalize" () => finishing;
    pshmem_finalize c"pshmem_finalize" () => finishing;
}

/// Has `real` start MPI, and does our own setting up if it succeeds.
fn starting(real: impl FnOnce() -> c_int) -> c_int {
    ledger::begin_start_up();
    let code = real();
    if code == SUCCESS {
        _ = guarded(|| {
            report::after_init();
            Ok(())
        });
    }
    code
}

/// Reports, and then has `real` end MPI.
fn finishing(real: impl FnOnce() -> c_int) -> c_int {
    _ = guarded(|| {
        report::before_finalize();
        Ok(())
    });
    real()
}
