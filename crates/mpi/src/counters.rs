//! What this library has done, for the report.
//!
//! Relaxed throughout: they are statistics, and guard no other data.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) struct Counter(AtomicU64);

impl Counter {
    const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(crate) fn count(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Calls of `MPI_Alloc_mem` that got a block of ours.
pub(crate) static SERVED: Counter = Counter::new();
/// Those that we left to MPI.
pub(crate) static LEFT_TO_MPI: Counter = Counter::new();
/// Calls of `MPI_Win_allocate` whose window is on the heap, and the others.
pub(crate) static WINDOWS_SERVED: Counter = Counter::new();
pub(crate) static WINDOWS_LEFT: Counter = Counter::new();
/// Calls of `ibv_reg_mr` whose view took a registration of its region.
pub(crate) static MADE: Counter = Counter::new();
/// Those whose view took none.
pub(crate) static SAVED: Counter = Counter::new();
/// Those that passed through.
pub(crate) static PASSED: Counter = Counter::new();
/// Those among them that were for the heap's memory, and asked for on-demand paging.
pub(crate) static PASSED_ON_DEMAND: Counter = Counter::new();
/// The blocks of `malloc` that are large enough to get views.
pub(crate) static MALLOC_BLOCKS: Counter = Counter::new();
