//! Kernels on which a fork can move the parent off its pinned pages: those before Linux 5.12, but for RHEL 8's.
//!
//! There, an MPI hides what it registers from children, and relies on that. In an exposed heap a whole registration
//! would hide the child's own `malloc` blocks too, so there it gets no views, and only MPI's own pages are hidden.

use rdma_heap::internal::views;

/// Warns, once, that children may not see memory that MPI will get. That holds whether MPI then registers it through
/// us, some other way, or not at all.
pub(crate) fn warn_if_kernel_is_old() {
    if !views::forks_keep_pins() {
        say_once!(
            "this kernel does not copy pinned pages on fork, as Linux 5.12 does, so MPI may hide the memory that it \
             registers from children, with the blocks around it, and a child that touches them faults. Start \
             children with posix_spawn, or upgrade."
        );
    }
}

/// Whether the exposed heap may have views.
pub(crate) fn allows_local_views() -> bool {
    if !views::forks_keep_pins() {
        say_once!(
            "this kernel does not copy pinned pages on fork, as Linux 5.12 does, so MPI registers malloc's buffers \
             one by one, which keeps them safe. MPI_Alloc_mem's are still registered once."
        );
    }
    views::forks_keep_pins()
}
