//! Deciding whether memory can be watched, and watching it.
//!
//! Only private anonymous memory loses its pages in ways that all have an event. Whole mappings are
//! watched, because a part would be split off, which fails its owner's `mremap`.

use std::collections::VecDeque;
use std::ops::Range;

use super::Unwatchable;
use super::monitor::Monitor;
use crate::os::{Errno, mappings};

const REMEMBERED: usize = 32;
/// Going through more events than this is no quicker than asking the kernel.
const EVENTS_TO_CHECK: u64 = 1024;

/// Mappings that were watched as of some event of the journal, newest first. Before Linux 6.11, asking the
/// kernel about one mapping means reading about all those below it.
pub(super) type Recent = VecDeque<(Range<usize>, u64)>;

impl Monitor {
    /// Gives an event from which on the journal tells of every loss of the pages of `range`. The caller
    /// keeps them mapped meanwhile. Nothing in `heap` is watched, even if it is in the same mapping.
    pub(super) fn watch(&self, range: &Range<usize>, heap: &Range<usize>) -> Result<u64, Unwatchable> {
        self.check()?;
        if let Some(head) = self.complete_head().filter(|&head| self.remembers(range, head)) {
            return Ok(head);
        }
        // Settled, or the event of the caller's own last `munmap` could count against its new mapping.
        let since = self.journal.settled_head();
        let mut whole = range.start..range.start;
        while whole.end < range.end {
            // A second try, because the mapping's other pages may have been replaced under the first.
            whole = self.watch_mapping(whole.end, heap).or_else(|reason| match reason {
                Unwatchable::Unsupported => self.watch_mapping(whole.end, heap),
                _ => Err(reason),
            })?;
        }
        // For the same reason, only a second look shows what is watched besides the caller's pages.
        if whole.len() / 2 > range.len()
            && let Ok(watched) = watchable_at(range.end - 1, heap)
        {
            let mut recent = self.recent.lock();
            recent.retain(|(older, _)| !super::overlap(older, &watched));
            recent.truncate(REMEMBERED - 1);
            recent.push_front((watched, since));
        }
        Ok(since)
    }

    /// Has the next `watch` of these addresses ask the kernel again.
    pub(super) fn forget(&self, range: &Range<usize>) {
        self.recent.lock().retain(|(mapping, _)| !super::overlap(mapping, range));
    }

    fn remembers(&self, range: &Range<usize>, head: u64) -> bool {
        let contains =
            |(mapping, _): &&(Range<usize>, u64)| mapping.start <= range.start && range.end <= mapping.end;
        let since = self.recent.lock().iter().find(contains).map(|found| found.1);
        since.is_some_and(|since| head < since + EVENTS_TO_CHECK && !self.journal.touches(since..head, range))
    }

    fn watch_mapping(&self, address: usize, heap: &Range<usize>) -> Result<Range<usize>, Unwatchable> {
        let whole = watchable_at(address, heap)?;
        self.kernel.watch(whole.clone()).map(|()| whole).map_err(|errno| match errno {
            Errno(libc::EBUSY) => Unwatchable::WatchedByAnother,
            Errno(libc::ENOMEM) => Unwatchable::NoResources,
            Errno(libc::EBADF | libc::ENOTTY) => Unwatchable::Closed,
            _ => Unwatchable::Unsupported,
        })
    }
}

/// The mapping at `address`, less any part of the heap that the kernel has merged with it.
fn watchable_at(address: usize, heap: &Range<usize>) -> Result<Range<usize>, Unwatchable> {
    let mapping = mappings::at(address).ok_or(Unwatchable::UnknownMapping)?;
    let Range { start, end } = mapping.range;
    if mapping.shared {
        Err(Unwatchable::SharedMapping)
    } else if !mapping.anonymous {
        Err(Unwatchable::FileMapping)
    } else if !mapping.readable {
        Err(Unwatchable::DeviceMemory)
    } else if address < heap.start {
        Ok(start..end.min(heap.start))
    } else {
        Ok(start.max(heap.end)..end)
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
        assert_eq!(watchable_at(start, &heap).unwrap().end, heap.start);
        assert_eq!(watchable_at(heap.end, &heap).unwrap().start, heap.end);
    }
}
