//! Kernels before Linux 5.12, on which a fork can move the parent off its pinned pages.
//!
//! There, an MPI hides what it registers from children, and relies on that. The heap would show it to them again,
//! and must not. `MPI_Alloc_mem`'s arena sees to that itself. In an exposed heap a whole registration would hide
//! the child's own `malloc` blocks too, so there it gets no views, and only MPI's own pages are hidden.

use std::sync::LazyLock;

use rdma_heap::internal::views;

use crate::settings;

static KERNEL_IS_OLD: LazyLock<bool> = LazyLock::new(|| !views::forks_keep_pins());

/// Warns, once, that children may not see memory that MPI will get. That holds whether MPI then registers it through
/// us, some other way, or not at all.
pub(crate) fn warn_if_kernel_is_old() {
    if *KERNEL_IS_OLD {
        say_once!(
            "this kernel is older than Linux 5.12, so MPI may hide the memory that it registers from forked \
             children, with the blocks around it, and a child that touches them faults. Start children with \
             posix_spawn, or upgrade."
        );
    }
}

/// Whether the exposed heap may have views. If not, this keeps MPI's protection on it.
pub(crate) fn allows_local_views() -> bool {
    if *KERNEL_IS_OLD {
        say_once!(
            "this kernel is older than Linux 5.12, so MPI registers malloc's buffers one by one, which keeps them \
             safe across a fork. MPI_Alloc_mem's are still registered once."
        );
    }
    !*KERNEL_IS_OLD
}

/// Keeps MPI's protection on an exposed heap, if the kernel needs it. That is not done sooner, since every shell that
/// inherits the preload exposes its heap.
pub(crate) fn after_init() {
    if settings::is_heap_exposed() {
        allows_local_views();
    }
}
