//! Arenas over memory that the CPU cannot touch, and frees that wait for a CUDA stream.
//!
//! Nothing here reads or writes that memory, and its addresses are plain numbers. Its keys are in
//! `device/ranges.rs`.
//!
//! Each module uses only those before it in this list:
//!
//! 1. For any vendor: `memory`, `store`, `buffer`, `arena`.
//! 2. For CUDA: `streams`, `cuda`. An arena also asks `streams` for the frees that are due.

mod arena;
mod buffer;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod memory;
mod store;
#[cfg(feature = "cuda")]
mod streams;

pub use arena::GpuArena;
pub use buffer::GpuBuffer;
pub use memory::DeviceMemory;

/// Does the frees whose streams have got that far.
fn finish_due_frees() {
    #[cfg(feature = "cuda")]
    streams::finish_due_frees();
}

/// Gives back what has waited for a call of the program's.
pub(crate) fn trim() {
    finish_due_frees();
    #[cfg(feature = "cuda")]
    cuda::free_retired();
}
