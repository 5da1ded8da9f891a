//! For the C library, the MPI library and the command line, which are released in step with this
//! crate. Nothing here is covered by its compatibility promise.

pub mod blocks;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod loaded;
pub mod malloc;
#[cfg(feature = "testing")]
pub mod simulation;
pub mod system;
#[cfg(feature = "cuda")]
pub mod torch;
pub mod views;

pub use crate::settings::{Report, VARIABLES, Variable, switch, switch_variable, value_of};
pub use crate::watch::nvml::{Gpu, GpuMemory, gpu_memory};

/// The caller will print what `RDMA_HEAP_REPORT` asks for, so the heap no longer does at exit.
pub fn take_over_report() {
    crate::stats::REPORT_IS_DUE.store(false, std::sync::atomic::Ordering::Relaxed);
}

/// From now on the heap never unmaps or drops a page, for a library whose keys rely on that. It may come before the
/// heap has started.
pub fn keep_pages() {
    crate::os::memory::KEEPS_PAGES.store(true, std::sync::atomic::Ordering::Relaxed);
}

/// Starts a detached thread as the heap starts its own, so that it takes none of the program's signals.
///
/// # Errors
/// If the system has no thread to give.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    crate::os::thread::spawn(name, work)
}

/// Runs `work`, whose small allocations the heap's limit does not refuse.
pub fn past_the_limit<T>(work: impl FnOnce() -> T) -> T {
    let _essential = crate::os::Essential::begin();
    work()
}
