//! Huge pages only where they cannot waste memory, which is what `malloc` needs: C programs take far more than they
//! touch.
//!
//! Such a zone is mapped on base pages. A grain gets a huge page when it is registered, which gives it pages anyway,
//! or when it is taken for slabs in a heap whose slabs are nearly all of blocks up to a page. Those are touched
//! throughout. A grain that loses its pages starts again.

use std::ops::Range;

use super::state::State;
use crate::os::memory::{self, Advice};
use crate::os::pages;
use crate::pool::class::UNITS_PER_GRAIN;
use crate::settings::Pages;
use crate::space::GRAIN;

/// Each run of huge grains costs two of the process's mappings, of which it usually has 65,530.
const MOST_RUNS: usize = 8192;

impl State {
    pub(super) fn is_promoted(&self, number: usize) -> bool {
        self.policy.is_sparing_of_pages && self.own(number).is_some_and(|it| it.pages() == Pages::Transparent)
    }

    /// Records that these grains get huge pages, or no longer do. Returns whether the kernel must be told.
    pub(super) fn set_promoted(&mut self, grains: Range<usize>, is_promoted: bool) -> bool {
        if !self.policy.is_sparing_of_pages || is_promoted && self.counts.huge_runs >= MOST_RUNS {
            return false;
        }
        let mut has_changed = false;
        for number in grains {
            if self.is_promoted(number) != is_promoted {
                let neighbours =
                    [number.wrapping_sub(1), number + 1].into_iter().filter(|&it| self.is_promoted(it));
                let added = 1 - neighbours.count() as isize;
                self.counts.huge_runs =
                    self.counts.huge_runs.wrapping_add_signed(if is_promoted { added } else { -added });
                self.grain(number).set_pages(if is_promoted { Pages::Transparent } else { Pages::Base });
                has_changed = true;
            }
        }
        has_changed
    }

    /// Chooses the pages of a grain that has just been taken for slabs. The first two stay small, for small programs.
    pub(super) fn choose_pages_for_slabs(&mut self, number: usize) {
        let [touched, others] = self.counts.in_slabs;
        if touched >= (2 * UNITS_PER_GRAIN).max(4 * others) && self.set_promoted(number..number + 1, true) {
            _ = memory::advise_unhooked(self.tables.space.addresses(number..number + 1), Advice::HugePages);
        }
    }

    /// Whether registering a grain that nobody asked about would choose the NUMA node of some of its pages,
    /// in a zone that leaves that to the thread which touches them first.
    pub(super) fn awaits_first_touch(&self, number: usize) -> bool {
        self.policy.keeps_first_touch
            && pages::present_bytes(self.tables.space.addresses(number..number + 1)) < GRAIN
    }
}
