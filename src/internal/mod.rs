//! For the C library, the MPI library and the command line, which are released in step with this
//! crate. Nothing here is covered by its compatibility promise.

pub mod blocks;
pub mod malloc;
pub mod system;
pub mod views;

pub use crate::settings::{Report, VARIABLES, Variable, switch, switch_variable};
pub use crate::watch::nvml::{Gpu, GpuMemory, gpu_memory};

/// What `RDMA_HEAP_REPORT` asks for. The caller will print it, so the heap no longer does at exit.
pub fn take_over_report() -> Report {
    crate::stats::REPORT_IS_DUE.store(false, std::sync::atomic::Ordering::Relaxed);
    crate::settings().map_or(Report::Off, |settings| settings.report)
}
