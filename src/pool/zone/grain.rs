//! What a zone knows of each of its grains.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};

use super::Zone;
use crate::os::{Relaxed8, Relaxed16, Relaxed32, Relaxed64, Zeroable};
use crate::pool::class::{UNIT, UNITS_PER_GRAIN};
use crate::settings::Pages;
use crate::space::GRAIN;

/// See [`Grain::fresh_from`]. A grain that has been used has more than this.
pub(super) const ALL_FRESH: u16 = 1;

/// The record of one grain. It is written under its zone's lock.
///
/// "Its start" is the boundary between it and the grain before.
#[repr(align(64))]
pub(crate) struct Grain {
    /// Null while it is in no zone.
    zone: AtomicPtr<Zone>,
    /// When it was mapped, or last fell empty, in milliseconds.
    pub(super) emptied_at: Relaxed64,
    /// The units of the extent that straddles its start, if one does.
    straddler_start: Relaxed32,
    straddler_end: Relaxed32,
    /// While there are any, its pages stay.
    pub(super) pins: Relaxed32,
    /// The registrations that begin or end at its start. No new extent straddles that.
    pub(super) fences: Relaxed32,
    /// The registrations that have both it and the grain before.
    pub(super) joins: Relaxed32,
    /// The threads that are registering it for blocks to come. It does not count as empty meanwhile.
    pub(super) claims: Relaxed32,
    /// The empty registrations of it that are ending, or that failed to. It gets no new block meanwhile.
    pub(super) withdrawals: Relaxed32,
    /// The units in extents.
    pub(super) taken: Relaxed16,
    /// The units from this one on have not been handed out since the kernel zeroed them. It is 0 while the grain has
    /// no pages, and [`ALL_FRESH`] if it may have some although nothing was handed out.
    pub(super) fresh_from: Relaxed16,
    pages: Relaxed8,
    /// See [`density`](super::density).
    pub(super) density: Relaxed8,
    was_ever_mapped: AtomicBool,
    flags: Relaxed8,
}

// SAFETY: every field is an atomic.
unsafe impl Zeroable for Grain {}

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Flag {
    /// Its free blocks are in circulation. A grain without this is draining.
    Open = 1,
    /// It counts in [`DETOURS`].
    Detoured = 2,
    /// It is registered with every device that an arena's buffers must be.
    Ready = 4,
    /// Its pages are being dropped, so it must not be pinned.
    Dropping = 8,
    /// It is being registered for one large block, which smaller ones should not wait for.
    ForLargeBlock = 16,
}

/// For each grain, by the low bits of its address, a byte that a free compares with its thread's tag. If they differ
/// it takes the slow path. The byte has a count of detours, the tag of the grain's zone, and [`SAMPLED`].
///
/// Relaxed throughout: the byte guards no data, and a free that sees it late only leaves a block in a cache.
///
/// Grains that are 128 GiB apart share a byte. That can send a free the slow way, but never past a detour.
static DETOURS: [AtomicU8; 1 << 16] = [const { AtomicU8::new(0) }; _];

#[inline(always)]
fn detours_at(address: usize) -> &'static AtomicU8 {
    &DETOURS[usize::from((address / GRAIN) as u16)]
}

/// The bits that count the grains which are detoured. Only a heap of about 2 TiB can fill them.
const COUNT: u8 = 0b1111;
const TAG: u8 = 0b111 << 4;
/// Set for good once a heap profile has sampled a block in the grain.
const SAMPLED: u8 = 1 << 7;

/// A count that is full stays so, since it no longer knows how many detours there are.
fn count_detour(byte: &AtomicU8, is_added: bool) {
    let change = if is_added { 1 } else { u8::MAX };
    _ = byte.fetch_update(Relaxed, Relaxed, |now| (now & COUNT != COUNT).then_some(now.wrapping_add(change)));
}

/// The tag for a number. Only 0 gets the tag 0, and the other numbers share the other seven in turn.
pub(crate) fn tag_for(number: u8) -> u8 {
    number.checked_sub(1).map_or(0, |others| (others % 7 + 1) << 4)
}

/// Whether a freed block may go straight into a cache with this tag. One load, from a table that seldom changes.
#[inline(always)]
pub(crate) fn may_cache(block: usize, tag: u8) -> bool {
    detours_at(block).load(Relaxed) == tag
}

/// Gives the grain at `address` the tag of its zone.
pub(super) fn set_tag(address: usize, tag: u8) {
    let retag = |byte| (byte & TAG != tag).then_some(byte & !TAG | tag);
    _ = detours_at(address).fetch_update(Relaxed, Relaxed, retag);
}

/// Sends every later free in this block's grain the slow way, for a profile to see.
pub(crate) fn detour_for_good(block: usize) {
    detours_at(block).fetch_or(SAMPLED, Relaxed);
}

/// Like [`may_cache`], for a block that is in a sampled grain but is known not to be a sample.
#[inline(always)]
pub(crate) fn may_cache_after_detour(block: usize, tag: u8) -> bool {
    detours_at(block).load(Relaxed) == SAMPLED | tag
}

impl Grain {
    /// The zone that it is in. Without the zone's lock, the answer holds only for as long as a block there lives.
    #[inline(always)]
    pub(in crate::pool) fn zone(&self) -> Option<&'static Zone> {
        // SAFETY: zones are never freed. Acquire: pairs with `enter`, so the zone is whole.
        unsafe { self.zone.load(Acquire).as_ref() }
    }

    #[inline(always)]
    pub(in crate::pool) fn was_ever_mapped(&self) -> bool {
        self.was_ever_mapped.load(Relaxed)
    }

    /// Makes a grain that has just been mapped part of `zone`.
    pub(super) fn enter(&self, zone: &'static Zone, pages: Pages, now: u64) {
        debug_assert!(self.zone().is_none() && self.taken.get() == 0 && self.pins.get() == 0);
        self.flags.set(0);
        // The pages of hugetlb are there from the start.
        self.fresh_from.set(if pages.hugetlb_size().is_some() { ALL_FRESH } else { 0 });
        self.emptied_at.set(now);
        self.set_pages(pages);
        self.density.set(0);
        self.was_ever_mapped.store(true, Relaxed);
        // Release: whoever finds the zone here sees it whole, and the fields above.
        self.zone.store(std::ptr::from_ref(zone).cast_mut(), Release);
    }

    /// Takes an empty grain out of its zone, before it is unmapped.
    pub(super) fn leave(&self) {
        debug_assert!(self.taken.get() == 0 && self.pins.get() == 0 && !self.has(Flag::Detoured));
        self.zone.store(std::ptr::null_mut(), Release);
    }

    #[inline(always)]
    pub(super) fn has(&self, flag: Flag) -> bool {
        self.flags.get() & flag as u8 != 0
    }

    pub(super) fn set(&self, flag: Flag, on: bool) {
        self.flags.set(if on { self.flags.get() | flag as u8 } else { self.flags.get() & !(flag as u8) });
    }

    #[inline(always)]
    pub(in crate::pool) fn is_open(&self) -> bool {
        self.has(Flag::Open)
    }

    /// Sends frees in this grain the slow way, or stops that. `address` is in the grain.
    pub(super) fn set_detoured(&self, address: usize, on: bool) {
        if self.has(Flag::Detoured) != on {
            self.set(Flag::Detoured, on);
            count_detour(detours_at(address), on);
        }
    }

    /// The pages that it really got: never `Auto`.
    pub(super) fn pages(&self) -> Pages {
        Pages::ALL.get(usize::from(self.pages.get())).copied().unwrap_or(Pages::Base)
    }

    pub(super) fn set_pages(&self, pages: Pages) {
        self.pages.set(pages as u8);
    }

    /// Whether its pages may be dropped while it stays mapped. A hugetlb page may not be there to fault in again,
    /// which would be `SIGBUS`.
    pub(super) fn is_purgeable(&self) -> bool {
        self.pages().hugetlb_size().is_none()
    }

    /// The bytes in its extents, less the `spare` of its slabs. `number` is its own.
    pub(in crate::pool) fn live(&self, number: usize, spare: impl FnOnce() -> usize) -> usize {
        let taken = usize::from(self.taken.get()) * UNIT;
        // A grain that is all in one large block has no slabs to look at.
        let is_covered = self.straddler().is_some_and(|extent| extent.end >= (number + 1) * UNITS_PER_GRAIN);
        if taken == 0 || is_covered { taken } else { taken.saturating_sub(spare()) }
    }

    /// Whether it has pages that no extent and no pin needs.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        // No branches, since each of these is hard to predict.
        (self.taken.get() == 0) & (self.fresh_from.get() != 0) & (self.pins.get() == 0)
    }

    /// The units of the extent that begins before this grain and reaches into it, if there is one.
    #[inline(always)]
    pub(super) fn straddler(&self) -> Option<Range<usize>> {
        let end = self.straddler_end.get() as usize;
        (end != 0).then(|| self.straddler_start.get() as usize..end)
    }

    /// Records the extent that straddles its start. `0..0` stands for none.
    #[inline(always)]
    pub(super) fn set_straddler(&self, units: &Range<usize>) {
        self.straddler_start.set(units.start as u32);
        self.straddler_end.set(units.end as u32);
    }
}

/// The parts of an extent, in units, that may not be zero.
#[derive(Default)]
pub(crate) struct Dirty {
    runs: [Range<usize>; 8],
    count: usize,
}

impl Dirty {
    /// Adds a run, which lies after all the others. When there are too many, the last one takes in the rest.
    pub(in crate::pool) fn note(&mut self, run: Range<usize>) {
        if run.is_empty() {
            return;
        }
        let is_full = self.count == self.runs.len();
        if let Some(last) = self.runs.get_mut(self.count.wrapping_sub(1))
            && (is_full || last.end == run.start)
        {
            last.end = run.end;
        } else if let Some(next) = self.runs.get_mut(self.count) {
            *next = run;
            self.count += 1;
        }
    }

    pub(in crate::pool) fn runs(self) -> impl Iterator<Item = Range<usize>> {
        self.runs.into_iter().take(self.count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_of_detours_on_one_byte_passes_for_a_tag() {
        for grains in 1..=64 {
            let byte = AtomicU8::new(tag_for(1));
            (0..grains).for_each(|_| count_detour(&byte, true));
            for _ in 0..grains {
                assert!(byte.load(Relaxed) & COUNT != 0 && byte.load(Relaxed) & !COUNT == tag_for(1));
                count_detour(&byte, false);
            }
            assert_eq!(byte.load(Relaxed) == tag_for(1), grains < COUNT);
        }
    }
}
