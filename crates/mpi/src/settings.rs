//! What the user has asked of this library. The heap's own variables are read by the heap.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdma_heap::internal::switch_variable;

/// Relaxed: it guards no data, and a thread that sees it late only gives no view.
static HEAP_IS_EXPOSED: AtomicBool = AtomicBool::new(false);

/// Gives views to the global pool and the local arenas too.
pub(crate) fn expose_heap() {
    HEAP_IS_EXPOSED.store(true, Relaxed);
}

pub(crate) fn is_heap_exposed() -> bool {
    HEAP_IS_EXPOSED.load(Relaxed)
}

pub(crate) fn views_are_on() -> bool {
    static ON: OnceLock<bool> = OnceLock::new();
    *ON.get_or_init(|| switch_variable(c"RDMA_HEAP_VIEWS", "Views are off.").unwrap_or(true))
}

pub(crate) fn windows_are_on() -> bool {
    static ON: OnceLock<bool> = OnceLock::new();
    *ON.get_or_init(|| switch_variable(c"RDMA_HEAP_WINDOWS", "Windows are left to MPI.").unwrap_or(false))
}
