//! What is known of each grain, and the rule for how long an empty one is kept.
//!
//! A grain is kept for a second after it falls empty. If it is wanted again after a longer gap, of up to about half a
//! minute, it is kept a little longer than that gap from then on. So a load that repeats finds its memory still there
//! and still registered, and what was needed only once goes at once.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::edge::Edge;
use crate::os::{Relaxed8, Relaxed16, Relaxed32, Relaxed64, Zeroable};
use crate::settings::Pages;

/// See [`Grain::fresh_from`]. A grain that has been used has more than this.
pub(super) const ALL_FRESH: u16 = 1;

const LEAST_PATIENCE_MS: u64 = 1000;

/// Gaps up to this long are taken for a load that repeats.
const LONGEST_GAP_MS: u64 = 32_000;

/// How much a gap varies because caches pass frees on late.
const JITTER_MS: u64 = 500;

/// The record of one grain. It is written under its zone's lock, but for `edge`, `fresh_from` and `shard`.
pub(super) struct Grain {
    /// Null while it is in no zone.
    zone: AtomicPtr<()>,
    /// The boundary between it and the grain before.
    pub(super) edge: Edge,
    /// When it was mapped, or last fell empty, in milliseconds.
    pub(super) emptied_at: Relaxed64,
    /// While there are any, its pages stay.
    pub(super) pins: Relaxed32,
    /// The registrations that have both it and the grain before.
    pub(super) joins: Relaxed32,
    /// The threads that are registering it for blocks to come. It does not count as empty meanwhile.
    pub(super) claims: Relaxed32,
    /// The empty registrations of it that are ending, or that failed to. It gets no new block meanwhile.
    pub(super) withdrawals: Relaxed32,
    /// The registrations of it that must cover no small block.
    pub(super) slab_bars: Relaxed32,
    /// The units in extents.
    pub(super) taken: Relaxed16,
    /// The units from this one on have not been handed out since the kernel zeroed them. It is 0 while the grain has
    /// no pages, and [`ALL_FRESH`] if it may have some although nothing was handed out.
    pub(super) fresh_from: Relaxed16,
    /// For how many milliseconds it has learnt to stay once it is empty, or 0.
    patience: Relaxed16,
    /// The slabs in it, and the loans, which may have slabs.
    pub(super) slabs: Relaxed16,
    /// The number of the shard that last took memory here. It is a hint, which any thread may write.
    pub(super) shard: Relaxed8,
    pages: Relaxed8,
    was_ever_mapped: AtomicBool,
    flags: Relaxed8,
}

const _: () = assert!(size_of::<Grain>() == 128);

// SAFETY: every field is an atomic, or made of them.
unsafe impl Zeroable for Grain {}

#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Flag {
    /// Its free blocks are in circulation. A grain without this is draining.
    Open = 1,
    /// It stays for its zone's owner's life, and is always open.
    Permanent = 2,
    /// It is registered with every device that an arena's buffers must be.
    Ready = 4,
    /// Its pages are being dropped, so it must not be pinned.
    Dropping = 8,
    /// It is being registered for one large block, which smaller ones should not wait for.
    ForLargeBlock = 16,
    /// Its free units are kept for slabs.
    ForSlabs = 32,
    /// `emptied_at` is when its last block went.
    WasUsed = 64,
}

impl Grain {
    /// The zone that it is in, or null. Without the zone's lock, that holds only for as long as a block there lives.
    #[inline(always)]
    pub(super) fn zone(&self) -> *const () {
        // Acquire: pairs with `enter`, so the zone is whole.
        self.zone.load(Acquire)
    }

    #[inline(always)]
    pub(super) fn was_ever_mapped(&self) -> bool {
        self.was_ever_mapped.load(Relaxed)
    }

    /// Makes a grain that has just been mapped part of `zone`.
    pub(super) fn enter(&self, zone: *const (), pages: Pages, now: u64) {
        debug_assert!(self.zone().is_null() && self.taken.get() == 0 && self.pins.get() == 0);
        debug_assert!(self.edge.straddler().is_none() && self.slabs.get() == 0);
        self.note_wanted(|| now);
        self.flags.set(0);
        // The pages of hugetlb are there from the start.
        self.fresh_from.set(if pages.hugetlb_size().is_some() { ALL_FRESH } else { 0 });
        self.emptied_at.set(now);
        self.set_pages(pages);
        self.was_ever_mapped.store(true, Relaxed);
        // Release: whoever finds the zone here sees it whole, and the fields above.
        self.zone.store(zone.cast_mut(), Release);
    }

    /// Takes an empty grain out of its zone, before it is unmapped.
    pub(super) fn leave(&self) {
        debug_assert!(self.taken.get() == 0 && self.pins.get() == 0 && !self.is_open());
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
    pub(super) fn is_open(&self) -> bool {
        self.has(Flag::Open)
    }

    /// The pages that it really got: never `Auto`.
    pub(super) fn pages(&self) -> Pages {
        Pages::ALL.get(usize::from(self.pages.get())).copied().unwrap_or(Pages::Base)
    }

    pub(super) fn set_pages(&self, pages: Pages) {
        self.pages.set(pages as u8);
    }

    /// Whether it has pages that no extent and no pin needs.
    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        // No branches, since each of these is hard to predict.
        (self.taken.get() == 0) & (self.fresh_from.get() != 0) & (self.pins.get() == 0)
    }

    /// Records that its last block has gone.
    pub(super) fn note_emptied(&self, now: u64) {
        self.emptied_at.set(now);
        self.set(Flag::WasUsed, true);
    }

    /// Learns from the gap that ends now, as an empty grain is wanted again.
    pub(super) fn note_wanted(&self, now: impl FnOnce() -> u64) {
        if !self.has(Flag::WasUsed) {
            return;
        }
        self.set(Flag::WasUsed, false);
        let gap = now().saturating_sub(self.emptied_at.get());
        let was_given_up = self.fresh_from.get() == 0 || !self.is_open();
        if gap <= LONGEST_GAP_MS && (was_given_up || gap + JITTER_MS > LEAST_PATIENCE_MS) {
            self.patience.raise((gap + gap / 4 + JITTER_MS) as u16);
        }
    }

    /// Whether it has been wanted again after a gap.
    pub(super) fn is_expected_back(&self) -> bool {
        self.patience.get() != 0
    }

    /// The time from which an empty grain, and a registration of it, may go.
    pub(super) fn kept_until(&self) -> u64 {
        self.emptied_at.get() + u64::from(self.patience.get()).max(LEAST_PATIENCE_MS)
    }

    /// Forgets what it has learnt, as it is given back.
    pub(super) fn lose_patience(&self) {
        self.patience.set(0);
    }
}
