//! Cutting a region that is mostly holes, just before it is pinned.
//!
//! A region that grew in place through a burst may be left with a few blocks in a gigabyte. Pinning
//! it whole would make all of that resident again, for as long as any of them lives.

use super::Pool;
use super::class::UNIT;
use super::extents::{Extents, Loosened};
use super::grains::UNITS_PER_GRAIN;
use super::span::{Span, Tenure};
use crate::size::MIB;

/// The free memory that is worth pinning beside a block, unless the pool is large.
const LEAST_SLACK: usize = 16 * MIB / UNIT;

impl Pool {
    /// Gives the block at `address` a region without the large holes on either side of it, if its
    /// region is not pinned. Failing to is harmless.
    pub(crate) fn isolate(&self, address: usize) {
        let _reshaping = self.reshaping.lock();
        let unit = self.tables.unit(address);
        for is_above in [true, false] {
            let Some((span, at)) = self.find_cut(&self.extents.lock(), unit, is_above) else { continue };
            let Ok(upper) = self.tables.claim_span(span.owner.get()) else { return };
            // Blocks may have come and gone since, so look again.
            let cut = self.with_extents(|extents| {
                let (_, at) = self
                    .find_cut(extents, unit, is_above)
                    .filter(|found| found.1 == at && extents.can_add())?;
                let region = self.tables.space.split(self.region_of(span)?, self.tables.address(at))?;
                upper.region.set(region.number() as u16);
                extents.split(span, upper, at);
                Some(())
            });
            if cut.is_none() {
                self.tables.vacate_span(upper);
            }
        }
    }

    /// The span of `unit`, and a grain boundary in its nearest large hole on one side.
    fn find_cut(&self, extents: &Extents, unit: usize, is_above: bool) -> Option<(&'static Span, usize)> {
        let span = extents
            .spans()
            .find(|span| span.units().contains(&unit) && span.tenure() == Tenure::Transient)?;
        self.region_of(span).filter(|region| !region.pins.is_pinned())?;
        // A region that growth has just added has less than this free, and is left whole.
        let slack = LEAST_SLACK.max(extents.taken / 4);
        let holes = span
            .free_extents(&self.tables.tags, 2 * slack, usize::MAX)
            .filter(|hole| hole.len() >= 2 * slack);
        let hole = holes
            .filter(|hole| (hole.start > unit) == is_above)
            .min_by_key(|hole| hole.start.abs_diff(unit))?;
        let at = if is_above { hole.start + slack } else { hole.end - 1 };
        Some((span, at / UNITS_PER_GRAIN * UNITS_PER_GRAIN))
    }
}

impl Extents {
    /// Moves what `lower` has from unit `at` on, which is inside a free extent, to the new span `upper`.
    fn split(&mut self, lower: &Span, upper: &Span, at: usize) {
        let (tags, units) = (&self.tables.tags, lower.units());
        let Some(hole) = lower.free_extents(tags, 1, usize::MAX).find(|free| free.contains(&at)) else {
            return;
        };
        upper.set_tenure(Tenure::Transient);
        self.enlist(upper, at..units.end);
        lower.set_units(units.start..at);
        lower.carve(tags, hole.clone(), at..hole.end);
        upper.link(tags, at..hole.end);
        let mut start = hole.end;
        while start < units.end {
            let extent = start..start + tags[start].len();
            start = extent.end;
            upper.take_over(lower, tags, extent);
        }
        let idle = (at / UNITS_PER_GRAIN..units.end / UNITS_PER_GRAIN)
            .filter(|&grain| self.tables.grains[grain].is_idle());
        upper.idle_grains.set(idle.count() as u32);
        lower.idle_grains.set(lower.idle_grains.get() - upper.idle_grains.get());
        self.index(lower);
        self.index(upper);
        self.loosened = Loosened::Span;
    }
}
