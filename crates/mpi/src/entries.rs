//! The MPI functions that we stand in front of.
//!
//! Each has both its names, since Fortran bindings call either. What is not ours goes to the next
//! function of the same name, so a profiler that is loaded after us still sees it.
//!
//! A C++ program's error handler may throw, and the exception must pass through us as it does through MPI.
//! So `guarded`, which stops our own panics, is never around a call that raises one of the program's errors.

#![allow(non_snake_case, reason = "these are MPI's names")]

use std::ffi::{c_char, c_int, c_void};

use rdma_heap_c::boundary::guarded;

use crate::loader::next;
use crate::mpi::{FAILED, Handle, SUCCESS};
use crate::{memory, report};

/// Defines a function under two names. In its body, `$real()` makes the same call to the real MPI.
macro_rules! entry {
    ([$($name:ident $text:literal),+] $parameters:tt, $real:ident => $body:expr) => {
        $(entry!(@one $name $text $parameters $real $body);)+
    };
    (@one $name:ident $text:literal ($($parameter:ident: $type:ty),*) $real:ident $body:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),*) -> c_int {
            let $real = || match next!($text, unsafe extern "C-unwind" fn($($type),*) -> c_int) {
                // SAFETY: the program made this very call.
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
    [MPI_Alloc_mem c"MPI_Alloc_mem", PMPI_Alloc_mem c"PMPI_Alloc_mem"]
    (size: isize, info: Handle, base: *mut *mut c_void),
    // SAFETY: these are the program's arguments.
    real => unsafe { memory::alloc(size, info, base) }.unwrap_or_else(real)
);

entry!(
    [MPI_Free_mem c"MPI_Free_mem", PMPI_Free_mem c"PMPI_Free_mem"] (base: *mut c_void),
    // SAFETY: this is the program's argument.
    real => unsafe { memory::free(base) }.unwrap_or_else(real)
);

entry!(
    [MPI_Init c"MPI_Init", PMPI_Init c"PMPI_Init"] (argc: *mut c_int, argv: *mut *mut *mut c_char),
    real => after_init(real())
);

entry!(
    [MPI_Init_thread c"MPI_Init_thread", PMPI_Init_thread c"PMPI_Init_thread"]
    (argc: *mut c_int, argv: *mut *mut *mut c_char, required: c_int, provided: *mut c_int),
    real => after_init(real())
);

entry!(
    [MPI_Finalize c"MPI_Finalize", PMPI_Finalize c"PMPI_Finalize"] (),
    real => {
        _ = guarded(|| { report::before_finalize(); Ok(()) });
        real()
    }
);

fn after_init(code: c_int) -> c_int {
    if code == SUCCESS {
        _ = guarded(|| {
            report::after_init();
            Ok(())
        });
    }
    code
}
