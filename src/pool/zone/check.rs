//! The one checker of a zone's invariants, which the model tests call after every step.

use std::collections::BTreeMap;
use std::ops::Range;

use super::free::Set;
use super::state::{Counts, State};
use crate::pool::class::{SMALL_SLAB, UNIT, UNITS_PER_GRAIN, grains_of, units_of};
use crate::pool::grain::Flag;

impl State {
    /// Works out afresh all that the zone keeps count of. `registered` is the grains of each fenced pin, `blocks` the
    /// extent of each large block, and `pieces` what shards have. Returns the extents of blocks and slabs.
    pub(in crate::pool) fn check(
        &self,
        registered: &[Range<usize>],
        blocks: &[Range<usize>],
        pieces: &[Range<usize>],
    ) -> Vec<Range<usize>> {
        let grains: Vec<_> = self.bounds.clone().filter(|&number| self.own(number).is_some()).collect();
        let mut counts = Counts { held: grains.len(), ..Counts::default() };
        let slabs = self.checked_slabs(&grains, &mut counts);
        let in_blocks = [blocks, &slabs].concat();
        let taken = [&in_blocks, pieces].concat();
        assert_eq!(self.taken, taken.iter().map(Range::len).sum());
        self.check_tiling(&grains, &taken);

        for &number in &grains {
            let (grain, units) = (self.grain(number), units_of(&(number..number + 1)));
            let inside = taken.iter().map(|it| (it.start.max(units.start)..it.end.min(units.end)).len());
            assert_eq!(usize::from(grain.taken.get()), inside.sum());
            assert_eq!(
                usize::from(grain.slabs.get()),
                slabs.iter().filter(|it| units.contains(&it.start)).count()
            );
            let straddler = blocks.iter().find(|it| it.start < units.start && units.start < it.end);
            assert_eq!(grain.edge.straddler().as_ref(), straddler);

            let count = |is_counted: &dyn Fn(&Range<usize>) -> bool| {
                registered.iter().filter(|it| is_counted(it)).count() as u32
            };
            let is_permanent = self.permanent.contains(&number);
            let is_end = |grains: &Range<usize>| {
                !grains.is_empty() && (grains.start == number || grains.end == number)
            };
            assert_eq!(grain.pins.get(), count(&|grains| grains.contains(&number)));
            assert_eq!(grain.joins.get(), count(&|grains| grains.start < number && number < grains.end));
            if self.own(number - 1).is_some() {
                assert_eq!(grain.edge.fences(), count(&is_end) + u32::from(is_end(&self.permanent)));
            }
            assert!(grain.has(Flag::Permanent) == is_permanent && (grain.is_open() || !is_permanent));
            assert!(!grain.has(Flag::Dropping) && (grain.taken.get() != 0 || !grain.has(Flag::ForSlabs)));

            counts.used += usize::from(grain.taken.get() != 0);
            counts.idle += usize::from(grain.is_idle());
            counts.open += usize::from(grain.is_open() && !is_permanent);
            counts.in_open += if grain.is_open() { grain.taken.get().into() } else { 0 };
            counts.huge_runs += usize::from(self.is_promoted(number) && !self.is_promoted(number - 1));
        }
        assert_eq!((self.counts, self.registrations), (counts, registered.len()));
        in_blocks
    }

    /// The slabs, as the page map has them. The class map has just those, if their grains are open.
    fn checked_slabs(&self, grains: &[usize], counts: &mut Counts) -> Vec<Range<usize>> {
        let mut slabs = Vec::new();
        for unit in
            grains.iter().flat_map(|&number| units_of(&(number..number + 1)).step_by(SMALL_SLAB / UNIT))
        {
            let (class, is_open) =
                (self.tables.page(unit).class(), self.grain(unit / UNITS_PER_GRAIN).is_open());
            assert_eq!(self.class_map.class_at(self.tables.address(unit)), class.filter(|_| is_open));
            if let Some(size) =
                class.map(|class| class.slab_size()).filter(|size| (unit * UNIT).is_multiple_of(*size))
            {
                slabs.push(unit..unit + size / UNIT);
                counts.in_slabs[usize::from(size > SMALL_SLAB)] += size / UNIT;
            }
        }
        slabs
    }

    /// Every unit is in exactly one extent, and free ones are in the right set and merged as far as they may be.
    fn check_tiling(&self, grains: &[usize], taken: &[Range<usize>]) {
        let mut all: BTreeMap<_, _> = taken.iter().map(|extent| (extent.start, extent.end)).collect();
        assert_eq!(all.len(), taken.len(), "two extents begin on one unit");
        for set in [Set::General, Set::ForSlabs] {
            let free = self.free[set as usize].checked_extents();
            for extent in &free {
                assert!(
                    grains_of(extent).all(|it| self.grain(it).has(Flag::ForSlabs) == (set == Set::ForSlabs))
                );
                assert!(
                    all.insert(extent.start, extent.end).is_none(),
                    "a free extent begins where a taken one does"
                );
            }
            let permanent = units_of(&self.permanent);
            let may_touch = |unit: usize| match set {
                Set::General => unit == permanent.start || unit == permanent.end,
                Set::ForSlabs => unit.is_multiple_of(UNITS_PER_GRAIN),
            };
            assert!(
                free.windows(2).all(|two| two[0].end < two[1].start || may_touch(two[0].end)),
                "free extents touch"
            );
        }
        let mut unit = 0;
        for &number in grains {
            unit = unit.max(number * UNITS_PER_GRAIN);
            while unit < (number + 1) * UNITS_PER_GRAIN {
                let end = all.remove(&unit).unwrap_or_else(|| panic!("unit {unit} is in no extent"));
                assert!(
                    grains_of(&(unit..end)).all(|it| self.own(it).is_some()),
                    "an extent leaves the zone"
                );
                unit = end;
            }
        }
        assert!(all.is_empty(), "extents overlap others, or are outside the zone");
    }
}
