//! [`rdma_heap`] behind `MPI_Alloc_mem`, registered once inside MPI too.
//!
//! As `librdma_heap_mpi.so` this is preloaded into an unchanged MPI program, and holds the C library
//! too, so that the process has one heap. A Rust program links it instead, and may then call
//! [`expose_heap`] to send plain `Vec`s with no registration.
//!
//! It is built with no MPI and no libibverbs. Until a program asks it for memory or a report, it has no
//! heap and no thread.

/// Prints a line on standard error the first time that this line of code is reached.
macro_rules! say_once {
    ($($text:tt)*) => {{
        static SAID: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        if !SAID.swap(true, std::sync::atomic::Ordering::Relaxed) {
            rdma_heap::internal::views::notice(format_args!($($text)*));
        }
    }};
}

// The layers, from the bottom. Each group uses only those before it.
mod counters;
mod loader;
mod settings;

mod exact;
mod fabric;
mod fork;
mod mpi;

mod ledger;
mod node;

mod verbs;

mod memory;

mod windows;

mod report;

mod entries;
#[doc(hidden)]
pub mod for_malloc;

use std::io;

/// Lets MPI use the one registration of a region for every `Vec`, `Box` and local arena buffer in
/// it, as it does for `MPI_Alloc_mem`. It works where MPI runs on UCX, or on libfabric's `verbs`
/// provider if `fi_fabric*` is exported too. Call it before sending.
///
/// The program must export its `ibv_` functions, with this in its `build.rs`:
///
/// ```
/// println!("cargo::rustc-link-arg=-Wl,--export-dynamic-symbol=ibv_*");
/// ```
///
/// ```no_run
/// #[global_allocator]
/// static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
///
/// fn main() -> std::io::Result<()> {
///     // SAFETY: every rank runs this program, and only MPI uses the keys.
///     unsafe { rdma_heap_mpi::expose_heap() }
/// }
/// ```
///
/// # Errors
/// If `RdmaHeap` is not the global allocator, or the functions are not exported.
///
/// # Safety
/// The key that MPI gives another rank for one message lets it read and write that message's whole
/// region, and with it most of this process's data, until the region is released. The job's other
/// ranks must touch only what MPI tells them to.
pub unsafe fn expose_heap() -> io::Result<()> {
    if rdma_heap::offset_of(&raw const **std::hint::black_box(&Box::new(0u8))).is_none() {
        return Err(io::Error::other("`Vec`s are not in the heap. Make `RdmaHeap` the #[global_allocator]."));
    }
    if !verbs::is_interposed() {
        return Err(io::Error::other(
            "MPI cannot see this program's `ibv_reg_mr`. Add this to `main` in its build.rs: \
             println!(\"cargo::rustc-link-arg=-Wl,--export-dynamic-symbol=ibv_*\");",
        ));
    }
    settings::expose_heap();
    Ok(())
}
