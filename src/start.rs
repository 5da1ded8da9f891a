//! Bringing the heap up, from whichever entry point is called first.
//!
//! The hooks for exit are installed once, by the first call that finds the heap started.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::global::Global;
use crate::os::thread;
use crate::settings::{Report, Settings};
use crate::space::Failure;
use crate::{attach, stats, upkeep, watch};

/// The heap, which is started with `settings` if this is its first use. It does not allocate, so the allocator may
/// call it.
#[inline]
pub(crate) fn with(settings: &Settings) -> Result<&'static Global, Failure> {
    Global::get().map_or_else(|| first_use(settings), Ok)
}

#[cold]
fn first_use(settings: &Settings) -> Result<&'static Global, Failure> {
    static DONE: AtomicBool = AtomicBool::new(false);
    attach::watch_forks();
    let global = Global::start(settings, |_, _| ())?;
    // Relaxed: the flag only picks one thread, and nobody waits for its work.
    // No lock is held here: the loader's lock is taken inside, and its holder may be allocating.
    if !DONE.swap(true, Relaxed) {
        thread::stay_loaded();
        watch::finish_at_exit(stats::in_use);
        if global.settings.report != Report::Off {
            stats::report_at_exit();
        }
    }
    Ok(global)
}

/// The heap, for callers that do not know the program's settings.
#[inline]
pub(crate) fn heap() -> Result<&'static Global, Failure> {
    if Global::get().is_none() {
        // If an `RdmaHeap` is the global allocator, this starts the heap with its settings.
        drop(std::hint::black_box(Box::new(0u8)));
    }
    with(&Settings::new())
}

/// The heap, with its upkeep thread started, for callers that leave registered or arena memory to be released later.
pub(crate) fn heap_with_upkeep() -> Result<&'static Global, Failure> {
    let global = heap()?;
    upkeep::start();
    Ok(global)
}
