//! Keeping views away from windows, so that the NIC refuses an access beyond a window as it does without us.
//!
//! MPI registers a window's memory while it makes the window, or finds a registration in its cache. So the caches are
//! first made to forget the views of that memory, and the thread gets no new ones until the call returns.

use std::cell::Cell;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rangemap::RangeSet;
use rdma_heap::internal::views;

use crate::settings;

/// The memory of a window that MPI is making.
#[derive(Clone, Copy)]
pub(crate) enum WindowMemory {
    /// The program's, at this address and of this length.
    Given(usize, usize),
    /// MPI allocates it, perhaps with `malloc`.
    Allocated,
}

impl WindowMemory {
    fn range(self) -> Range<usize> {
        match self {
            Self::Given(start, len) => start..start.saturating_add(len),
            Self::Allocated => 0..usize::MAX,
        }
    }
}

thread_local! {
    static MAKING: Cell<Option<WindowMemory>> = const { Cell::new(None) };
}

/// The addresses of which a cache may have a view.
fn viewed() -> MutexGuard<'static, RangeSet<usize>> {
    static VIEWED: std::sync::LazyLock<Mutex<RangeSet<usize>>> = std::sync::LazyLock::new(Mutex::default);
    VIEWED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn note_view(range: Range<usize>) {
    viewed().insert(range);
}

/// The window that this thread is making, if `range` may be its memory.
pub(crate) fn window_in(range: &Range<usize>) -> Option<WindowMemory> {
    MAKING.get().filter(|memory| memory.range().start < range.end && range.start < memory.range().end)
}

/// Whether `range` must be registered by itself.
pub(crate) fn is_needed(range: &Range<usize>) -> bool {
    window_in(range).is_some() && !settings::windows_are_on()
}

/// Has `call` make a window, or attach memory to one.
pub(crate) fn making_window<T>(memory: WindowMemory, call: impl FnOnce() -> T) -> T {
    /// An error handler may throw.
    struct Restore(Option<WindowMemory>);
    impl Drop for Restore {
        fn drop(&mut self) {
            MAKING.set(self.0);
        }
    }
    let may_be_ours = matches!(memory, WindowMemory::Given(_, 1..)) || settings::is_heap_exposed();
    if may_be_ours && !memory.range().is_empty() && !settings::windows_are_on() {
        let mut viewed = viewed();
        let stale: Vec<_> = viewed.overlapping(memory.range()).cloned().collect();
        stale.iter().for_each(|range| viewed.remove(range.clone()));
        // The hooks take their caches' locks, under which views are made.
        drop(viewed);
        stale.iter().for_each(views::make_caches_forget);
    }
    let _restore = Restore(MAKING.replace(Some(memory)));
    call()
}
