//! Deciding whether memory can be watched, and watching it.
//!
//! Only private anonymous memory loses its pages in ways that an event or a probe shows. Whole mappings are
//! watched, because a part would be split off, which fails its owner's `mremap`.
//!
//! Pages under a [`Lease`] stay watched. Watches begin and end only under the lock of [`Watches`].

use std::ops::Range;

use super::monitor::{Monitor, Watches};
use super::stats::Unwatchable;
use crate::os::Errno;
use crate::os::mappings::{self, Mapping};

const REMEMBERED: usize = 32;
/// Going through more events than this is no quicker than asking the kernel.
const EVENTS_TO_CHECK: u64 = 1024;

/// Keeps some pages watched. An entry is closed before its lease is dropped.
pub(super) struct Lease {
    monitor: &'static Monitor,
    range: Range<usize>,
    /// From this event on, the journal tells of every loss of the pages.
    pub(super) since: u64,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // In a forked child, the lock may belong to a thread that is gone.
        if !self.monitor.process.is_current() {
            return;
        }
        let key = (self.range.start, self.range.end);
        let mut watches = self.monitor.watches.lock();
        let count = watches.leases.get_mut(&key).expect("every lease is counted");
        *count -= 1;
        if *count == 0 {
            watches.leases.remove(&key);
            self.monitor.sweep_soon(&mut watches);
        }
    }
}

impl Monitor {
    /// Watches the pages of `range`, which the caller keeps mapped meanwhile. Nothing in `heap` is watched,
    /// even if it is in the same mapping.
    pub(super) fn watch(
        &'static self,
        range: &Range<usize>,
        heap: &Range<usize>,
    ) -> Result<Lease, Unwatchable> {
        self.check()?;
        let head = self.complete_head_for_a_miss(range);
        let mut watches = self.watches.lock();
        let since = match head {
            Some(head) if self.remembers(&watches, range, head) => head,
            _ => self.watch_mappings(&mut watches, range, heap)?,
        };
        *watches.leases.entry((range.start, range.end)).or_default() += 1;
        Ok(Lease { monitor: self, range: range.clone(), since })
    }

    /// Whether `range` is in a mapping that was watched lately, and has lost no page up to the event `head`.
    fn remembers(&self, watches: &Watches, range: &Range<usize>, head: u64) -> bool {
        let contains =
            |(mapping, _): &&(Range<usize>, u64)| mapping.start <= range.start && range.end <= mapping.end;
        let since = watches.recent.iter().find(contains).map(|found| found.1);
        since.is_some_and(|since| head < since + EVENTS_TO_CHECK && !self.journal.touches(since..head, range))
    }

    /// Watches every mapping in `range`. Gives an event from which on the journal tells of every loss of its pages.
    fn watch_mappings(
        &self,
        watches: &mut Watches,
        range: &Range<usize>,
        heap: &Range<usize>,
    ) -> Result<u64, Unwatchable> {
        // Settled, or the event of the caller's own last `munmap` could count against its new mapping.
        let mut since = self.journal.settled_head();
        self.apply_events(watches);
        if watches.splits.is_due_for_a_count() {
            self.sweep_and_count(watches);
        }
        let mut whole = range.start..range.start;
        while whole.end < range.end {
            let mut watched = self.watch_mapping(watches, whole.end, heap, &mut since);
            if watched == Err(Unwatchable::Unsupported) {
                // A second try, because the mapping's other pages may have been replaced under the first.
                watched = self.watch_mapping(watches, whole.end, heap, &mut since);
            }
            if watched.is_err() && !whole.is_empty() {
                // The mappings before this one were watched for nothing.
                self.sweep_soon(watches);
            }
            whole = watched?;
        }
        // For the same reason, only a second look shows what is watched besides the caller's pages.
        if whole.len() / 2 > range.len()
            && let Ok(watched) = watchable_at(range.end - 1, heap)
        {
            watches.forget(&watched.range);
            watches.recent.truncate(REMEMBERED - 1);
            watches.recent.push_front((watched.range, since));
        }
        Ok(since)
    }

    /// Watches the whole mapping at `address`, and gives its range. Moves `since` past any event that it adds.
    fn watch_mapping(
        &self,
        watches: &mut Watches,
        address: usize,
        heap: &Range<usize>,
        since: &mut u64,
    ) -> Result<Range<usize>, Unwatchable> {
        let mapping = watchable_at(address, heap)?;
        let is_new = !watches.watched.overlaps(&mapping.range);
        if is_new && !watches.splits.allows_a_watch_for(address) {
            return Err(Unwatchable::TooManyMappings);
        }
        // A lease on a mapping that is not watched was for one that has gone. A new watch must not revive its entry.
        let mut leases_below = watches.leases.range(..(mapping.range.end, 0)).rev();
        if !self.witness.finds_watched(&(address..address + 1))
            && leases_below.any(|(&(_, end), _)| end > mapping.range.start)
        {
            self.report_loss(mapping.range.clone());
            *since = self.journal.settled_head();
        }
        self.kernel.watch(mapping.range.clone()).map_err(|errno| match errno {
            Errno(libc::EBUSY) => Unwatchable::WatchedByAnother,
            Errno(libc::ENOMEM) => Unwatchable::NoResources,
            Errno(libc::EBADF | libc::ENOTTY) => Unwatchable::Closed,
            _ => Unwatchable::Unsupported,
        })?;
        if is_new {
            watches.splits.add_edges_of(&mapping);
        }
        watches.watched.insert(mapping.range.clone());
        Ok(mapping.range)
    }
}

/// The mapping at `address`, less any part of the heap that the kernel has merged with it.
fn watchable_at(address: usize, heap: &Range<usize>) -> Result<Mapping, Unwatchable> {
    let mapping = mappings::at(address).ok_or(Unwatchable::UnknownMapping)?;
    let Range { start, end } = mapping.range;
    if mapping.shared {
        Err(Unwatchable::SharedMapping)
    } else if !mapping.anonymous {
        Err(Unwatchable::FileMapping)
    } else if !mapping.readable {
        Err(Unwatchable::DeviceMemory)
    } else if address < heap.start {
        Ok(Mapping { range: start..end.min(heap.start), ..mapping })
    } else {
        Ok(Mapping { range: start.max(heap.end)..end, ..mapping })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mapping_that_has_merged_with_the_heap_is_watched_only_up_to_it() {
        let merged = memmap2::MmapMut::map_anon(3 << 20).unwrap();
        let start = merged.as_ptr().addr();
        let heap = start + (1 << 20)..start + (2 << 20);
        assert_eq!(watchable_at(start, &heap).unwrap().range.end, heap.start);
        assert_eq!(watchable_at(heap.end, &heap).unwrap().range.start, heap.end);
    }
}
