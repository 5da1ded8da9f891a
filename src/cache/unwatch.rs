//! Following watched mappings as they are cut and moved, and ending the watches that no lease needs.
//!
//! A watch ends on a whole mapping, as the kernel has it now, and never on a page under a lease.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::journal::LOST;
use super::monitor::{Monitor, Watches};
use super::ranges::{ADDRESS_LIMIT, Ranges};
use crate::os::mappings;
use crate::os::userfaultfd::Change;

/// Ending a watch walks the mapping's page tables, so a mapping whose entries come and go keeps it meanwhile.
const SWEEP_DELAY: Duration = Duration::from_millis(100);

impl Monitor {
    /// Ends the watches that no lease needs, now.
    pub(super) fn sweep(&self) {
        // In a forked child, the lock may belong to a thread that is gone.
        if !self.process.is_current() {
            return;
        }
        let mut watches = self.watches.lock();
        self.apply_events(&mut watches);
        if watches.splits.is_rationed() {
            self.sweep_and_count(&mut watches);
        } else {
            self.end_unneeded(&mut watches);
        }
    }

    /// Has the reaper sweep after the delay.
    pub(super) fn sweep_soon(&self, watches: &mut Watches) {
        if watches.unneeded_since.is_none() {
            watches.unneeded_since = Some(Instant::now());
            self.wake_reaper();
        }
    }

    /// The reaper's sweep, once the delay has passed. Gives the time until the next, if one is wanted.
    pub(super) fn sweep_if_due(&self) -> Option<Duration> {
        let mut watches = self.watches.lock();
        self.apply_events(&mut watches);
        if watches.splits.is_due_for_a_count() {
            self.sweep_and_count(&mut watches);
        }
        let left = SWEEP_DELAY.checked_sub(watches.unneeded_since?.elapsed());
        if left.is_none() {
            self.end_unneeded(&mut watches);
        }
        left
    }

    /// Whether the splits are at their cap while some watch could cause more. That takes no call of ours:
    /// each hole that the program makes in a watched mapping, and fills again, is two.
    pub(super) fn must_stop_watching(&self) -> bool {
        let watches = self.watches.lock();
        watches.splits.is_full() && !watches.leases.is_empty()
    }

    /// Ends the watches that no lease needs, and counts the splits afresh.
    pub(super) fn sweep_and_count(&self, watches: &mut Watches) {
        self.end_unneeded(watches);
        let was_full = watches.splits.is_full();
        watches.splits.count(&watches.watched);
        if watches.splits.is_full() && !was_full {
            self.wake_reaper();
        }
    }

    /// Brings `watched` up to date with the journal.
    pub(super) fn apply_events(&self, watches: &mut Watches) {
        let head = self.journal.head();
        for event in self.journal.events(watches.applied..head) {
            match event.change {
                Change::Discarded => watches.lost_events |= event == LOST,
                Change::Unmapped => {
                    for edge in [event.range.start, event.range.end] {
                        if watches.watched.straddles(edge) {
                            watches.splits.add_edge(edge);
                            self.sweep_soon(watches);
                        }
                    }
                    watches.watched.remove(&event.range);
                }
                Change::MovedTo(start) => {
                    watches.watched.insert(start..start + event.range.len());
                    self.sweep_soon(watches);
                }
            }
        }
        watches.applied = head;
    }

    fn end_unneeded(&self, watches: &mut Watches) {
        // Once the program has closed the descriptor, its number may be another file's.
        if watches.unneeded_since.take().is_none() || self.check().is_err() {
            return;
        }
        let leased = Ranges::union(watches.leases.keys().map(|&(start, end)| start..end));
        let unneeded: Vec<_> = watches.watched.iter().filter(|range| !leased.overlaps(range)).collect();
        for range in unneeded {
            self.unwatch(watches, range, &leased);
        }
        watches.lost_events &= !watches.watched.is_empty();
    }

    /// Ends the watch on each mapping in `range` that has nothing `leased`. The others stay in `watched`.
    fn unwatch(&self, watches: &mut Watches, range: Range<usize>, leased: &Ranges) {
        let mut start = range.start;
        while start < range.end {
            let Some(mapping) = mappings::at_or_above(start) else { return };
            let whole = mapping.range;
            if whole.start >= range.end {
                watches.watched.remove(&(start..range.end));
                return;
            }
            // With the free addresses above it. Its owner may be growing it into them with `mremap`, and
            // would be left with two pieces, on which the next `mremap` fails.
            let above = mappings::at_or_above(whole.end).filter(|above| above.range.start < ADDRESS_LIMIT);
            let with_room = whole.start..above.map_or(whole.end, |above| above.range.start.max(whole.end));
            if !leased.overlaps(&with_room) {
                watches.forget(&with_room);
                let is_ours = mapping.anonymous
                    && !mapping.shared
                    && (!watches.lost_events || self.kernel.watch(whole.clone()).is_ok());
                if is_ours && self.kernel.unwatch(with_room).is_err() {
                    // A file may have been mapped in that room since. If the mapping itself is changing
                    // instead, there will be an event.
                    _ = self.kernel.unwatch(whole.clone());
                }
                watches.watched.remove(&(start..whole.end));
            }
            start = whole.end;
        }
    }
}
