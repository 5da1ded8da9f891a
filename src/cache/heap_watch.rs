//! Noticing when a program drops or replaces pages of its own block, under a registration made for another library.
//!
//! That library would register the new pages, and must not be given our key to the old ones. Its own hooks would not
//! do: they differ for each library, and miss raw system calls on pages that it has never been asked to send.
//!
//! Pages count as changed until no registration has them. The kernel reports a loss before it happens, so a newer
//! registration may still have got the old pages.
//!
//! Nothing tells of `MADV_GUARD_INSTALL` (Linux 6.13), which those libraries' own caches miss too.

use std::ops::Range;
use std::sync::OnceLock;

use super::monitor::Monitor;
use super::ranges::Ranges;
use super::stats::Unwatchable;
use crate::os::{Errno, Lock};

static MONITOR: OnceLock<&'static Monitor> = OnceLock::new();

/// The heap drops only pages that are not watched, so it never waits for the monitor while this is held.
static WATCHED: Lock<Option<Watched>> = Lock::new(None);

#[derive(Default)]
struct Watched {
    /// One for each [`HeapWatch`]. Those of different devices overlap.
    spans: Vec<Range<usize>>,
    changed: Ranges,
    /// The journal's events before this one are in `changed`.
    applied: u64,
}

fn common(one: &Range<usize>, other: &Range<usize>) -> Range<usize> {
    one.start.max(other.start)..one.end.min(other.end)
}

/// Runs `work` with every change so far applied.
fn with_watched<T>(monitor: &Monitor, work: impl FnOnce(&mut Watched) -> T) -> Result<T, Unwatchable> {
    // In a forked child nothing is watched, and the lock may belong to a thread that is gone.
    monitor.check()?;
    let mut watched = WATCHED.lock();
    let watched = watched.get_or_insert_default();
    let head = monitor.journal.settled_head();
    for gone in monitor.journal.ranges(watched.applied..head) {
        for span in &watched.spans {
            let shared = common(span, &gone);
            if !shared.is_empty() {
                watched.changed.insert(shared);
            }
        }
    }
    watched.applied = head;
    Ok(work(watched))
}

/// Keeps whole pages of the heap watched. Make it before they are pinned, and drop it before the heap may drop them.
pub struct HeapWatch(Range<usize>);

impl HeapWatch {
    /// Starts the process's monitor, if it has none.
    ///
    /// # Errors
    /// Why this process cannot watch its memory.
    pub fn prepare() -> Result<(), Unwatchable> {
        let monitor = Monitor::get(true)?;
        MONITOR.get_or_init(|| monitor).check().map(drop)
    }

    /// Watches these pages.
    ///
    /// # Errors
    /// If the kernel will not, or [`prepare`](Self::prepare) has not succeeded.
    pub fn begin(pages: Range<usize>) -> Result<Self, Unwatchable> {
        let monitor = MONITOR.get().ok_or(Unwatchable::Closed)?;
        with_watched(monitor, |watched| {
            // Watching again would hide that an older watch had been replaced.
            for shared in watched.spans.iter().map(|span| common(span, &pages)) {
                if !shared.is_empty() && !monitor.witness.finds_watched(&shared) {
                    watched.changed.insert(shared);
                }
            }
            monitor.kernel.watch(pages.clone()).map_err(|errno| match errno {
                Errno(libc::EBUSY) => Unwatchable::WatchedByAnother,
                Errno(libc::ENOMEM) => Unwatchable::NoResources,
                _ => Unwatchable::Unsupported,
            })?;
            watched.spans.push(pages.clone());
            Ok(Self(pages))
        })?
    }

    /// Whether a range that some watch covers still has the pages that it had when that began.
    pub fn is_unchanged(range: &Range<usize>) -> bool {
        MONITOR.get().is_some_and(|monitor| {
            with_watched(monitor, |watched| !watched.changed.overlaps(range)) == Ok(true)
                // `shmat` replaces a mapping with no event.
                && monitor.witness.finds_watched(range)
        })
    }
}

impl Drop for HeapWatch {
    fn drop(&mut self) {
        let Some(monitor) = MONITOR.get() else { return };
        _ = with_watched(monitor, |watched| {
            if let Some(place) = watched.spans.iter().position(|span| *span == self.0) {
                watched.spans.swap_remove(place);
            }
            let mut unneeded = Ranges::default();
            unneeded.insert(self.0.clone());
            watched.spans.iter().for_each(|span| unneeded.remove(span));
            for pages in unneeded.iter() {
                watched.changed.remove(&pages);
                // A watch that stays only makes events that no span takes.
                _ = monitor.kernel.unwatch(pages);
            }
        });
    }
}
