//! The address ranges that have lost their pages, in order: written mostly by the monitor, read by anyone.
//!
//! A writer allocates nothing, and waits only for another writer's few stores. So a thread that waits for the monitor
//! inside `munmap` can hold any lock at all. A reader that falls a whole ring behind is told that everything has
//! changed.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::ranges::overlap;
use crate::os::back_off;
use crate::os::userfaultfd::{Change, Event};

const RING: u64 = 4096;

pub(super) const EVERYTHING: Range<usize> = 0..usize::MAX;

/// Stands for events that nobody can know any more.
pub(super) const LOST: Event = Event { range: EVERYTHING, change: Change::Discarded };

/// The changes that have no address, as words that no page starts at.
const DISCARDED: usize = 1;
const UNMAPPED: usize = 2;

pub(super) struct Journal {
    /// The start, the end and the change.
    ring: Box<[[AtomicUsize; 3]]>,
    /// The events so far.
    head: AtomicU64,
    /// Odd while a writer may have an event that is not in the ring yet, which keeps other writers out.
    fetches: AtomicU64,
}

impl Journal {
    pub(super) fn new() -> Self {
        Self { ring: (0..RING).map(|_| Default::default()).collect(), head: 0.into(), fetches: 0.into() }
    }

    /// Adds the event that `fetch` gives, if any. It must not block.
    pub(super) fn record(&self, fetch: impl FnOnce() -> Option<Event>) {
        // SeqCst: whoever learns from the kernel that the event was taken sees this.
        let mut attempt = 0;
        while self.fetches.fetch_or(1, SeqCst) % 2 == 1 {
            back_off(&mut attempt);
        }
        if let Some(Event { range, change }) = fetch() {
            // Relaxed: only the one writer changes it.
            let head = self.head.load(Relaxed);
            let [start, end, how] = &self.ring[(head % RING) as usize];
            let change = match change {
                Change::Discarded => DISCARDED,
                Change::Unmapped => UNMAPPED,
                Change::MovedTo(address) => address,
            };
            // Release: a reader that sees these in place of an older event also sees that it is late.
            start.store(range.start, Release);
            end.store(range.end, Release);
            how.store(change, Release);
            // Release: a reader that sees the new head sees the event.
            self.head.store(head + 1, Release);
        }
        // Release: a reader that sees the fetch over sees its head.
        self.fetches.fetch_add(1, Release);
    }

    /// The number of events so far. Acquire: those events are in the ring.
    #[inline]
    pub(super) fn head(&self) -> u64 {
        self.head.load(Acquire)
    }

    /// A head that counts every event which the kernel has handed over.
    #[inline]
    pub(super) fn settled_head(&self) -> u64 {
        // SeqCst and Acquire: they pair with the start and the end of `record`.
        let fetch = self.fetches.load(SeqCst);
        let mut attempt = 0;
        while fetch % 2 == 1 && self.fetches.load(Acquire) == fetch {
            back_off(&mut attempt);
        }
        self.head()
    }

    /// These events. [`LOST`] takes the place of the first that has been overwritten, and of the rest.
    pub(super) fn events(&self, events: Range<u64>) -> impl Iterator<Item = Event> {
        let mut lost = false;
        events.map_while(move |event| {
            if lost {
                return None;
            }
            let [start, end, how] = &self.ring[(event % RING) as usize];
            // Acquire: if any of these is from a newer event, the head that is read next shows it.
            let range = start.load(Acquire)..end.load(Acquire);
            let change = match how.load(Acquire) {
                DISCARDED => Change::Discarded,
                UNMAPPED => Change::Unmapped,
                address => Change::MovedTo(address),
            };
            lost = self.head() - event >= RING;
            Some(if lost { LOST } else { Event { range, change } })
        })
    }

    /// Ranges that cover these events. A move has two: what was at its target may have gone with no event.
    pub(super) fn ranges(&self, events: Range<u64>) -> impl Iterator<Item = Range<usize>> {
        self.events(events).flat_map(|Event { range, change }| {
            let target =
                if let Change::MovedTo(start) = change { Some(start..start + range.len()) } else { None };
            std::iter::once(range).chain(target)
        })
    }

    /// Whether any of these events may have touched `range`.
    #[inline]
    pub(super) fn touches(&self, events: Range<u64>, range: &Range<usize>) -> bool {
        self.ranges(events).any(|gone| overlap(&gone, range))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_falls_behind_is_told_that_everything_changed() {
        let journal = Journal::new();
        for event in 0..RING as usize + 9 {
            journal.record(|| Some(Event { range: event..event + 1, change: Change::Unmapped }));
        }
        let head = journal.settled_head();
        assert!(journal.ranges(9..head).eq([EVERYTHING]));
        assert!(journal.ranges(10..head).eq((10..head as usize).map(|event| event..event + 1)));
        assert!(!journal.touches(10..head, &(0..10)));
    }
}
