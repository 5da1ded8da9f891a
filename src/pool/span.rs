//! A span: contiguous memory that a pool cuts into extents, with the lists of the free ones.
//!
//! A free extent has a tag on its first and last unit, and a taken one on its first. Every other
//! tag is blank. A tag names its span, so extents never merge across spans, even adjacent ones.

use std::ops::Range;

use super::bins::{Bins, bin_of};
use super::class::Fit;
use crate::os::{Relaxed8, Relaxed16, Relaxed32, RelaxedUsize, Table, Zeroable};

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Free = 1,
    /// One large block.
    Block = 2,
    /// A slab, a loan, or pages being purged.
    Internal = 3,
}

pub(super) struct Tag {
    /// The span's number and a `State`, or 0 when blank.
    mark: Relaxed32,
    len: Relaxed32,
    previous: Relaxed32,
    next: Relaxed32,
}

// SAFETY: every field is an atomic integer.
unsafe impl Zeroable for Tag {}

impl Tag {
    pub(super) fn span(&self) -> usize {
        self.mark.get() as usize >> 2
    }

    pub(super) fn is(&self, state: State) -> bool {
        self.mark.get() & 3 == state as u32
    }

    pub(super) fn len(&self) -> usize {
        self.len.get() as usize
    }

    pub(super) fn blank(&self) {
        self.mark.set(0);
    }
}

/// When a span leaves its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tenure {
    /// Once it has been empty for a while.
    Transient,
    /// As `Transient`, but the wait begins only after its first use.
    Awaited,
    /// Never, though its idle pages may go.
    Permanent,
    /// Never, and its pages stay.
    Reserved,
}

pub(super) struct Span {
    /// Which pool has it, in the words of that pool's owner. 0 when vacant.
    pub(super) owner: RelaxedUsize,
    pub(super) number: Relaxed16,
    /// Its place in its pool, oldest first.
    pub(super) rank: Relaxed16,
    /// Its region's number, or 0 if it is a loan from another pool.
    pub(super) region: Relaxed16,
    tenure: Relaxed8,
    /// The rounds of upkeep for which it has been empty.
    pub(super) age: Relaxed8,
    start: Relaxed32,
    end: Relaxed32,
    pub(super) taken: Relaxed32,
    pub(super) idle_grains: Relaxed32,
    bins: Bins,
}

// SAFETY: every field is an atomic integer, or an array of them.
unsafe impl Zeroable for Span {}

impl Span {
    pub(super) fn claim(&self, number: usize, owner: usize) {
        self.number.set(number as u16);
        self.owner.set(owner);
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.owner.get() == 0
    }

    pub(super) fn units(&self) -> Range<usize> {
        self.start.get() as usize..self.end.get() as usize
    }

    pub(super) fn set_units(&self, units: Range<usize>) {
        self.start.set(units.start as u32);
        self.end.set(units.end as u32);
    }

    pub(super) fn tenure(&self) -> Tenure {
        [Tenure::Transient, Tenure::Awaited, Tenure::Permanent, Tenure::Reserved]
            [usize::from(self.tenure.get()) % 4]
    }

    pub(super) fn set_tenure(&self, tenure: Tenure) {
        self.tenure.set(tenure as u8);
    }

    pub(super) fn largest_bin(&self) -> usize {
        self.bins.last_in_use()
    }

    fn mark(&self, state: State) -> u32 {
        u32::from(self.number.get()) << 2 | state as u32
    }

    pub(super) fn tag(&self, tag: &Tag, state: State, len: usize) {
        tag.mark.set(self.mark(state));
        tag.len.set(len as u32);
    }

    /// The length of the free extent of this span that begins or ends on `unit`, or 0.
    pub(super) fn free_at(&self, tags: &Table<Tag>, unit: usize) -> usize {
        if tags[unit].mark.get() == self.mark(State::Free) { tags[unit].len() } else { 0 }
    }

    /// The free extents from the bin of `least` units up, at most `patience` from each bin.
    pub(super) fn free_extents<'a>(
        &'a self,
        tags: &'a Table<Tag>,
        least: usize,
        patience: usize,
    ) -> impl Iterator<Item = Range<usize>> + 'a {
        let (mut bin, mut next, mut left) = (bin_of(least), NONE, 0);
        std::iter::from_fn(move || {
            if next == NONE || left == 0 {
                let (found, head) = self.bins.next_in_use(bin)?;
                (bin, next, left) = (found + 1, head, patience);
            }
            let start = next as usize;
            (next, left) = (tags[start].next.get(), left - 1);
            Some(start..start + tags[start].len())
        })
    }

    /// The free extent that fits best, and where in it the aligned part begins.
    #[inline(always)]
    pub(super) fn find(&self, tags: &Table<Tag>, fit: Fit, patience: usize) -> Option<(Range<usize>, usize)> {
        self.free_extents(tags, fit.units, patience).find_map(|free| {
            let start = (free.start + fit.align - 1) & !(fit.align - 1);
            (start + fit.units <= free.end).then_some((free, start))
        })
    }

    /// Takes `part` out of the free extent `free`. The caller tags it.
    #[inline(always)]
    pub(super) fn carve(&self, tags: &Table<Tag>, free: Range<usize>, part: Range<usize>) {
        self.unlink(tags, free.clone());
        self.link(tags, free.start..part.start);
        self.link(tags, part.end..free.end);
    }

    /// Makes `units` free, as one extent with any free neighbours.
    #[inline(always)]
    pub(super) fn merge(&self, tags: &Table<Tag>, units: Range<usize>) {
        tags[units.start].blank();
        let start = units.start - self.free_at(tags, units.start.wrapping_sub(1)).min(units.start);
        let end = (units.end + self.free_at(tags, units.end)).min(self.units().end);
        self.unlink(tags, start..units.start);
        self.unlink(tags, units.end..end);
        self.link(tags, start..end);
    }

    /// Makes an extent of `other`'s this span's, free or taken as it is.
    pub(super) fn take_over(&self, other: &Self, tags: &Table<Tag>, extent: Range<usize>) {
        let first = &tags[extent.start];
        if first.is(State::Free) {
            other.unlink(tags, extent.clone());
            self.link(tags, extent);
        } else {
            self.tag(
                first,
                if first.is(State::Block) { State::Block } else { State::Internal },
                extent.len(),
            );
            other.taken.set(other.taken.get() - extent.len() as u32);
            self.taken.set(self.taken.get() + extent.len() as u32);
        }
    }

    #[inline(always)]
    pub(super) fn link(&self, tags: &Table<Tag>, units: Range<usize>) {
        if units.is_empty() {
            return;
        }
        let (first, bin) = (&tags[units.start], bin_of(units.len()));
        self.tag(first, State::Free, units.len());
        self.tag(&tags[units.end - 1], State::Free, units.len());
        let head = self.bins.head(bin);
        first.previous.set(NONE);
        first.next.set(head.unwrap_or(NONE));
        if let Some(head) = head {
            tags[head as usize].previous.set(units.start as u32);
        }
        self.bins.set_head(bin, Some(units.start as u32));
    }

    #[inline(always)]
    pub(super) fn unlink(&self, tags: &Table<Tag>, units: Range<usize>) {
        if units.is_empty() {
            return;
        }
        let first = &tags[units.start];
        let (previous, next) = (first.previous.get(), first.next.get());
        first.blank();
        tags[units.end - 1].blank();
        if next != NONE {
            tags[next as usize].previous.set(previous);
        }
        if previous == NONE {
            self.bins.set_head(bin_of(units.len()), (next != NONE).then_some(next));
        } else {
            tags[previous as usize].next.set(next);
        }
    }
}
