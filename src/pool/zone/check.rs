//! The one checker of a zone's invariants, which the model tests call after every step.

use std::collections::BTreeMap;
use std::ops::Range;

use super::grain::Flag;
use super::{Counts, State, grains_of, units_of};
use crate::pool::class::UNITS_PER_GRAIN;

impl State {
    /// Works out afresh all that the zone keeps count of. `registered` is the grains of each fenced pin.
    /// Returns the taken extents, as the page map has them.
    pub(in crate::pool) fn check(&self, registered: &[Range<usize>]) -> Vec<Range<usize>> {
        let free = self.free.checked_extents();
        let mut free: BTreeMap<_, _> = free.into_iter().map(|extent| (extent.start, extent.end)).collect();
        let grains: Vec<_> = self.bounds.clone().filter(|&number| self.own(number).is_some()).collect();

        let (mut taken, mut unit) = (Vec::new(), 0);
        for &number in &grains {
            unit = unit.max(number * UNITS_PER_GRAIN);
            while unit < (number + 1) * UNITS_PER_GRAIN {
                let page = self.tables.page(unit);
                let free_end = free.remove(&unit);
                assert_ne!(
                    free_end.is_some(),
                    page.shape().is_some(),
                    "unit {unit} begins no extent, or two"
                );
                let extent = unit..free_end.unwrap_or(unit + page.footprint());
                assert!(
                    grains_of(&extent).all(|number| self.own(number).is_some()),
                    "an extent leaves the zone"
                );
                unit = extent.end;
                taken.extend(free_end.is_none().then_some(extent));
            }
        }
        assert!(free.is_empty(), "free extents overlap others, or are outside the zone");
        assert_eq!(self.taken, taken.iter().map(Range::len).sum());

        let mut counts = Counts { held: grains.len(), ..Counts::default() };
        for &number in &grains {
            let (grain, units) = (self.grain(number), units_of(&(number..number + 1)));
            let inside = taken.iter().map(|it| (it.start.max(units.start)..it.end.min(units.end)).len());
            assert_eq!(usize::from(grain.taken.get()), inside.sum());
            assert_eq!(
                grain.straddler().as_ref(),
                taken.iter().find(|it| it.start < units.start && units.start < it.end)
            );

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
                assert_eq!(grain.fences.get(), count(&is_end) + u32::from(is_end(&self.permanent)));
            }
            assert!(grain.is_open() || grain.has(Flag::Detoured) && !is_permanent);
            assert!(!grain.has(Flag::Dropping));

            counts.used += usize::from(grain.taken.get() != 0);
            counts.idle += usize::from(grain.is_idle());
            counts.open += usize::from(grain.is_open() && !is_permanent);
            let continues =
                self.own(number - 1).is_some() && self.permanent.contains(&(number - 1)) == is_permanent;
            counts.runs += usize::from(!continues);
        }
        assert_eq!((self.counts, self.registrations), (counts, registered.len()));
        taken
    }
}
