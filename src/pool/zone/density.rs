//! Huge pages for dense memory only, which is what `malloc` needs: C programs take far more than they touch.
//!
//! Such a zone is mapped on base pages, and a grain is *promoted* to a huge page when:
//!
//! - **It is dense.** The kernel says that three quarters of it have pages. It is then collapsed.
//! - **It is likely to be.** When a grain comes into use, the last one is probed. Each dense probe doubles
//!   the number of new grains that are promoted unseen, up to 16, and a sparse one takes it back to none.
//! - **It is deep inside one block.** A barely used buffer is touched at its ends, and those stay as they are. This
//!   is only a guess. If a later block ends in the grain while it is still sparse, it goes back to base pages.
//! - **It is being registered,** which gives it pages anyway.
//!
//! A grain that loses its pages starts again. Advice changes no byte, so it is given outside the lock, and a
//! race costs at worst a page of the wrong size.

use std::ops::Range;

use super::{Grain, State, Zone};
use crate::os::memory::{self, Advice};
use crate::os::{clock, pages};
use crate::pool::class::UNITS_PER_GRAIN;
use crate::pool::tables::Tables;
use crate::settings::Pages;
use crate::space::GRAIN;

/// The values of a grain's `density`. In other zones it stays `UNSEEN`.
const UNSEEN: u8 = 0;
const WATCHED: u8 = 1;
const PROMOTED: u8 = 2;
/// Promoted only for being deep inside a block.
const GUESSED: u8 = 3;
/// Watched, after such a guess was wrong. It is not made again, or each new block would cost system calls.
const MISJUDGED: u8 = 4;

/// The most new grains that one dense probe gets promoted without a look.
const MOST_CREDIT: usize = 16;

/// The bytes at each end of a block that its size alone does not promote.
const END: usize = GRAIN / 2;

/// Each run of promoted grains costs two of the process's mappings, of which it usually has 65,530.
const MOST_RUNS: usize = 8192;

/// Memory may be filled long after it was taken. So this often, this many grains are looked at again.
const REVIEW_MS: u64 = 50;
const REVIEW_GRAINS: usize = 16;

#[derive(Default)]
pub(super) struct Density {
    /// The last grain that came into use on base pages.
    probe: Option<usize>,
    /// How many grains the last probe earned, and how many of those are left.
    earned: usize,
    credit: usize,
    /// At least the number of runs of promoted grains.
    runs: usize,
    next_to_review: usize,
}

impl Zone {
    /// Chooses the pages for a block that was just taken, before it is touched. Call it with no lock held.
    #[inline]
    pub(crate) fn choose_pages(&self, block: Range<usize>) {
        let grains = self.tables.space.grains_of(&block);
        let inner = self.tables.space.grain_of(block.start + END + GRAIN - 1)
            ..self.tables.space.grain_of(block.end - END);
        let is_chosen = |number| match self.tables.grain(number).density.get() {
            UNSEEN => false,
            WATCHED => !inner.contains(&number),
            GUESSED => inner.contains(&number),
            _ => true,
        };
        if !grains.clone().all(is_chosen) {
            self.choose_new_pages(grains, inner);
        }
        let due = self.next_density_review.get();
        if due != 0 && clock::millis() >= due {
            self.review_density();
        }
    }

    /// Chooses pages for those of a block's grains that have no choice yet. `inner` are the ones deep inside it.
    #[cold]
    fn choose_new_pages(&self, grains: Range<usize>, inner: Range<usize>) {
        let mut state = self.lock();
        if !state.policy.is_huge_when_dense || state.own(grains.start).is_none() {
            for number in grains {
                self.tables.grain(number).density.set(WATCHED);
            }
            return;
        }
        let probe = state.density.probe.take();
        drop(state);
        if let Some(probe) = probe {
            let is_dense = self.promote_if_dense(probe);
            let mut state = self.lock();
            let density = &mut state.density;
            density.earned = if is_dense { (2 * density.earned).clamp(1, MOST_CREDIT) } else { 0 };
            density.credit = density.earned;
            if self.next_density_review.get() == 0 {
                self.next_density_review.set(clock::millis() + REVIEW_MS);
            }
        }
        let is_misjudged = |&number: &usize| self.tables.grain(number).density.get() == MISJUDGED;
        let mut start = inner.start;
        for end in inner.clone().filter(is_misjudged).chain([inner.end]) {
            if start < end {
                self.promote_as(start..end, GUESSED);
            }
            start = end + 1;
        }
        for number in grains.filter(|number| !inner.contains(number)) {
            self.choose_for_an_end(number);
        }
    }

    /// Chooses the pages of a grain that is at one end of a new block.
    fn choose_for_an_end(&self, number: usize) {
        let density = &self.tables.grain(number).density;
        let was_right = density.get() == GUESSED && self.is_dense(number);
        let mut state = self.lock();
        let before = density.get();
        if before != UNSEEN && before != GUESSED {
            return;
        }
        if before == GUESSED && (was_right || state.density.runs >= MOST_RUNS) {
            return density.set(PROMOTED);
        }
        if let Some(left) = state.density.credit.checked_sub(1) {
            state.density.credit = left;
            density.set(if before == GUESSED { PROMOTED } else { WATCHED });
            drop(state);
            self.promote(number..number + 1);
            return;
        }
        state.density.probe.get_or_insert(number);
        if before == UNSEEN {
            return density.set(WATCHED);
        }
        density.set(MISJUDGED);
        state.grain(number).set_pages(Pages::Base);
        // It may cut a run in two.
        state.density.runs += 1;
        drop(state);
        _ = memory::advise(self.tables.space.addresses(number..number + 1), Advice::BasePages);
    }

    /// Looks again at the next few grains that are nearly all taken, and promotes those that have become dense.
    #[cold]
    fn review_density(&self) {
        let mut state = self.lock();
        self.next_density_review.set(clock::millis() + REVIEW_MS);
        if state.density.runs >= MOST_RUNS {
            let begins_a_run = |&number: &usize| state.is_promoted(number) && !state.is_promoted(number - 1);
            state.density.runs = (state.bounds.start.max(1)..state.bounds.end).filter(begins_a_run).count();
        }
        let from = Some(state.density.next_to_review).filter(|next| state.bounds.contains(next));
        let mut watched = (from.unwrap_or(state.bounds.start)..state.bounds.end)
            .filter(|&number| state.own(number).is_some_and(could_be_dense));
        let chosen = [(); REVIEW_GRAINS].map(|()| watched.next());
        state.density.next_to_review = chosen[REVIEW_GRAINS - 1].map_or(0, |last| last + 1);
        drop(state);
        for number in chosen.into_iter().flatten() {
            self.promote_if_dense(number);
        }
    }

    /// Whether the kernel says that three quarters of a grain have pages.
    fn is_dense(&self, number: usize) -> bool {
        pages::present_bytes(self.tables.space.addresses(number..number + 1)) >= GRAIN / 4 * 3
    }

    /// Puts a grain on a huge page if it is dense. Returns whether it is.
    fn promote_if_dense(&self, number: usize) -> bool {
        let is_dense = self.is_dense(number);
        if is_dense && self.promote(number..number + 1) {
            // Before Linux 6.1 this is refused, and left to khugepaged.
            _ = memory::advise(self.tables.space.addresses(number..number + 1), Advice::Collapse);
        }
        is_dense
    }

    /// Asks for huge pages on these grains, if the zone has them only where it is dense. Returns whether that
    /// changed anything.
    pub(super) fn promote(&self, grains: Range<usize>) -> bool {
        self.promote_as(grains, PROMOTED)
    }

    /// As [`promote`](Self::promote). Grains that were not promoted yet get this `density`.
    fn promote_as(&self, grains: Range<usize>, density: u8) -> bool {
        let mut state = self.lock();
        if !state.policy.is_huge_when_dense
            || grains.clone().any(|number| state.own(number).is_none())
            || grains.clone().all(|number| state.is_promoted(number))
        {
            return false;
        }
        let is_new_run = !state.is_promoted(grains.start.wrapping_sub(1)) && !state.is_promoted(grains.end);
        if is_new_run && state.density.runs >= MOST_RUNS {
            return false;
        }
        state.density.runs += usize::from(is_new_run);
        for grain in grains.clone().map(|number| state.grain(number)).filter(|grain| !is_promoted(grain)) {
            grain.density.set(density);
            grain.set_pages(Pages::Transparent);
        }
        drop(state);
        memory::advise(self.tables.space.addresses(grains), Advice::HugePages).is_ok()
    }
}

fn is_promoted(grain: &Grain) -> bool {
    matches!(grain.density.get(), PROMOTED | GUESSED)
}

fn could_be_dense(grain: &Grain) -> bool {
    matches!(grain.density.get(), WATCHED | MISJUDGED)
        && usize::from(grain.taken.get()) >= UNITS_PER_GRAIN / 4 * 3
}

impl State {
    /// The grains that hold blocks, or are idle and still have their pages.
    pub(crate) fn grains_with_pages(&self) -> usize {
        self.counts.used + self.counts.idle
    }

    fn is_promoted(&self, number: usize) -> bool {
        self.own(number).is_some_and(is_promoted)
    }

    /// Whether registering a grain that nobody asked about would choose the NUMA node of some of its pages,
    /// in a zone that leaves that to the thread which touches them first.
    pub(super) fn awaits_first_touch(&self, number: usize) -> bool {
        self.policy.keeps_first_touch
            && pages::present_bytes(self.tables.space.addresses(number..number + 1)) < GRAIN
    }
}

impl Tables {
    /// Forgets what was known of grains that have just lost their pages, and are still marked as `Dropping`.
    pub(super) fn forget_density(&self, grains: Range<usize>) {
        let mut was_promoted = false;
        for grain in grains.clone().map(|number| self.grain(number)) {
            if is_promoted(grain) {
                grain.set_pages(Pages::Base);
                was_promoted = true;
            }
            grain.density.set(UNSEEN);
        }
        if was_promoted {
            _ = memory::advise(self.space.addresses(grains), Advice::BasePages);
        }
    }
}
