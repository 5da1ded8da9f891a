//! Marking the allocations that this crate makes for itself.
//!
//! A `String` or a `Box` that cannot be had aborts the process. A program that fills the heap to its
//! limit, fallibly, must not die of an error message of ours. So those allocations may pass the limit.

use std::cell::Cell;
use std::marker::PhantomData;

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// While it lives, the heap's limit does not refuse this thread. It nests.
pub(crate) struct Essential(PhantomData<*const ()>);

impl Essential {
    pub(crate) fn begin() -> Self {
        DEPTH.set(DEPTH.get() + 1);
        Self(PhantomData)
    }

    /// Whether this thread may pass the limit now.
    pub(crate) fn is_active() -> bool {
        DEPTH.get() != 0
    }
}

impl Drop for Essential {
    fn drop(&mut self) {
        DEPTH.set(DEPTH.get() - 1);
    }
}
