//! How much may be registered for another library, which could register for itself.
//!
//! A job that fits its limits without us must fit them with us. The library would pin only the bytes that it
//! asks about, so all that we pin beyond those is our *surplus*, and it is kept small in three ways:
//!
//! - Under a memlock limit, it is at most a sixteenth of the limit.
//! - It may be any amount of memory that is resident anyway, but only a little that is not.
//! - Little of it is the rest of large blocks. That stays pinned for a while after they are freed, and their larger
//!   successors cannot use it.
//!
//! A request that cannot be served within these gets no key, and the library registers it itself.

use std::ops::Range;

use super::sizing::LARGEST_SHARING_BLOCK;
use crate::os::limits;
use crate::os::pagemap::PageMap;
use crate::pool::State;
use crate::size::MIB;
use crate::space::{GRAIN, Space};

/// Untouched memory is registered while the surplus is within this, plus the bytes that were asked about.
const UNTOUCHED_SURPLUS: usize = 32 * MIB;

/// The rest of a large block is registered while the surplus is within this, plus an eighth of the bytes asked about.
const SURPLUS_IN_BLOCKS: usize = 24 * MIB;

/// The parts of a memlock limit that the surplus may take in all, and that one registration is widened to.
const SURPLUS_SHARE: usize = 16;
const WIDENING_SHARE: usize = 64;

/// What one request may have registered. Making it takes system calls, and using it takes none.
pub(super) struct Budget {
    /// The most grains that memlock allows: at all, and by widening.
    longest: usize,
    widest: usize,
    /// The most bytes, other than the request's, that registering may make resident.
    most_untouched: usize,
    /// How many such bytes each grain has, from the grain `first` on.
    untouched: Vec<usize>,
    first: usize,
}

impl Budget {
    /// `reach` is how many grains the block may be widened to. The device has `registered` bytes, of which the
    /// library is using `keyed`.
    pub(super) fn new(
        space: &Space,
        request: &Range<usize>,
        block: &Range<usize>,
        reach: usize,
        registered: usize,
        keyed: usize,
    ) -> Self {
        let asked = keyed + request.len();
        let limit = limits::memlock().map_or(usize::MAX, |limit| limit.soft);
        let widest = reach.min(limit / WIDENING_SHARE / GRAIN);
        let margin = widest.saturating_sub(block.len());
        let first = block.start.saturating_sub(margin);
        let is_mostly_unasked = block.len() > 2 && block.len() > 2 * space.grains_of(request).len();
        let surplus = if is_mostly_unasked { SURPLUS_IN_BLOCKS + asked / 8 } else { usize::MAX };
        let room = surplus.min(limit / SURPLUS_SHARE) + asked;
        let mut budget = Self {
            longest: room.saturating_sub(registered) / GRAIN,
            widest,
            most_untouched: (UNTOUCHED_SURPLUS + 2 * asked)
                .saturating_sub(registered + request.len())
                .max(request.len()),
            untouched: vec![GRAIN; block.end + margin - first],
            first,
        };
        if block.len() <= budget.longest {
            budget.measure_untouched(space, request, block);
        }
        budget
    }

    /// Asks the kernel how much of each grain is untouched. It stops early if the block alone has too much.
    fn measure_untouched(&mut self, space: &Space, request: &Range<usize>, block: &Range<usize>) {
        let (map, page) = (PageMap::open(), crate::os::pages::base_size());
        let asked = request.start / page * page..request.end.next_multiple_of(page);
        let neighbours = (self.first..block.start).chain(block.end..self.first + self.untouched.len());
        let mut in_block = 0;
        // Blocks are mostly filled from the front, so a large one that will not do shows it soonest at its end.
        for number in block.clone().rev().chain(neighbours) {
            let Range { start, end } = space.addresses(number..number + 1);
            let others = [start..asked.start.clamp(start, end), asked.end.clamp(start, end)..end];
            let untouched = others.into_iter().map(|part| map.untouched_bytes(part)).sum();
            self.untouched[number - self.first] = untouched;
            in_block += if block.contains(&number) { untouched } else { 0 };
            if in_block > self.most_untouched {
                return;
            }
        }
    }

    fn untouched_in(&self, grain: usize) -> usize {
        self.untouched.get(grain.wrapping_sub(self.first)).copied().unwrap_or(GRAIN)
    }

    fn allows(&self, grains: &Range<usize>) -> bool {
        grains.len() <= self.longest
            && grains.clone().map(|grain| self.untouched_in(grain)).sum::<usize>() <= self.most_untouched
    }

    /// The grains of `wide` around `core`, as far as one of a block that nobody has touched. Its owner may never do
    /// so, or be about to from the NUMA node where it should be.
    pub(super) fn up_to_untouched(
        &self,
        zone: &State,
        core: &Range<usize>,
        wide: Range<usize>,
    ) -> Range<usize> {
        let is_untouched = |&grain: &usize| self.untouched_in(grain) == GRAIN && zone.has_block(grain);
        let start = (wide.start..core.start).rev().find(is_untouched).map_or(wide.start, |it| it + 1);
        start..(core.end..wide.end).find(is_untouched).unwrap_or(wide.end)
    }

    /// As much of `wide` as may be registered, if that is at least the block's grains.
    pub(super) fn narrow(
        &self,
        zone: &State,
        block: &Range<usize>,
        wide: Range<usize>,
    ) -> Option<Range<usize>> {
        let bounds = self.up_to_untouched(zone, block, wide);
        let mut most = bounds.len().min(self.widest);
        while most > block.len() {
            let grains = zone.widen(&with_older(zone, block, most, &bounds), most, &bounds);
            if self.allows(&grains) {
                return Some(grains);
            }
            most = block.len() + (most - block.len()) / 2;
        }
        self.allows(block).then(|| block.clone())
    }
}

/// A block of a few grains is widened downwards first, over older memory that is resident already. A smaller one is
/// followed by more like it, so it is left to be widened upwards. So is a larger one, since if it were freed, the older
/// blocks would keep all of it pinned.
pub(super) fn with_older(
    zone: &State,
    block: &Range<usize>,
    most: usize,
    bounds: &Range<usize>,
) -> Range<usize> {
    if (3..=LARGEST_SHARING_BLOCK).contains(&block.len()) {
        zone.widen(block, most, &(bounds.start..block.end))
    } else {
        block.clone()
    }
}
