//! Finding the global pool more memory, and saying why when there is none.

use std::alloc::Layout;
use std::mem::discriminant;
use std::time::Duration;

use super::home::Home;
use super::{FirstRegion, Global};
use crate::os::fork::{self, NoFork};
use crate::os::{UPKEEP, limits, notice, thread};
use crate::pool::{Class, Fit, Growth, Large, Placing, UNIT, Want};
use crate::size::{MIB, Size};
use crate::space::{Failure, GRAIN};

const DEFAULT_INITIAL: usize = 64 * MIB;

/// A heap doubles until its steps are this large.
const LEAST_STEP: usize = 16 * MIB;

impl Global {
    /// Calls `take` until it succeeds, making room for `fit` in between.
    #[cold]
    pub(crate) fn grow_for<T>(
        &'static self,
        home: &Home,
        fit: Fit,
        take: impl Fn(Placing) -> Option<T>,
    ) -> Result<T, Failure> {
        self.first_region()?;
        let mut result = self.grow_and_take(home, fit, &take);
        if result.is_err() && fit.bytes() <= self.space().size() {
            self.give_up_freed_blocks();
            self.zones.release_all();
            result = self.grow_and_take(home, fit, &take);
        }
        // Empty registrations count against the limit too, and only upkeep may call a
        // device. It cannot while this thread is forking, and may be waiting for a device that this one is in.
        let may_help = matches!(result, Err(Failure::Limit { wanted, limit, .. }) if wanted <= limit);
        if may_help && !NoFork::is_held() && !fork::is_under_way() && !thread::is_ours() {
            UPKEEP.trim_and_wait(Duration::from_secs(1));
            result = self.grow_and_take(home, fit, &take);
        }
        result.map_err(|failure| self.explain(failure, fit.bytes()))
    }

    /// Says so if it is fragmentation that has the heap at its limit.
    pub(crate) fn explain(&self, failure: Failure, asked: usize) -> Failure {
        let in_arenas = self
            .tables
            .budget
            .taken
            .now()
            .saturating_sub(self.homes().map(|home| home.shards.pool.taken()).sum());
        failure.given_use(self.in_use() + in_arenas, asked)
    }

    /// As [`grow_for`](Self::grow_for), but it fails without looking for idle memory elsewhere.
    pub(crate) fn grow_and_take<T>(
        &self,
        home: &Home,
        fit: Fit,
        take: impl Fn(Placing) -> Option<T>,
    ) -> Result<T, Failure> {
        let reshaping = home.zone.reshape();
        loop {
            if let Some(taken) = take(Placing::Tidy) {
                return Ok(taken);
            }
            // A block that takes a whole step still leaves room beside it, which its registration may take in.
            let wanted = self.step(home).max(if fit.bytes() < 2 * LEAST_STEP { 2 * fit.bytes() } else { 0 });
            if let Err(failure) = home.zone.grow(&reshaping, Growth { fit, wanted, offset: None }) {
                home.shards.give_back_pieces();
                return take(Placing::Tidy).or_else(|| take(Placing::Anywhere)).ok_or(failure);
            }
        }
    }

    pub(super) fn step(&self, home: &Home) -> usize {
        let held = home.zone.held();
        (held / 4).max(held.min(LEAST_STEP)).min(self.settings.largest_region / GRAIN * GRAIN)
    }

    /// Serves one of this crate's own allocations, which the limit has refused.
    #[cold]
    pub(super) fn take_essential(&self, layout: Layout) -> Result<usize, Failure> {
        let class = Class::of(layout.size(), layout.align());
        let fit = class.map_or(Fit::block(layout), Fit::slab);
        let reshaping = self.essential_zone.reshape();
        loop {
            let taken = match class {
                Some(class) => self.essentials.take_block(class, Some(Placing::Anywhere)),
                None => self.essentials.take_extent(&Want::new(fit, Placing::Anywhere)).map(|extent| {
                    // SAFETY: the extent has just been taken from this pool, for these units.
                    unsafe { self.essentials.hand_out(&Large { extent, units: fit.units, lead: 0 }, 0) }
                }),
            };
            match taken {
                Some(address) => return Ok(address),
                None => self.essential_zone.grow(&reshaping, Growth { fit, wanted: GRAIN, offset: None })?,
            }
        }
    }

    /// The memory that is never released, mapped now if need be.
    pub(crate) fn first_region(&self) -> Result<&FirstRegion, Failure> {
        if let Some(first) = self.first.get() {
            return Ok(first);
        }
        let _reshaping = self.main.zone.reshape();
        match self.first.get() {
            Some(first) => Ok(first),
            None => self.map_first_region().map(|first| {
                self.first.get_or_init(|| {
                    self.tables.budget.allow_for_first_region(first.range.len());
                    first
                })
            }),
        }
    }

    fn map_first_region(&self) -> Result<FirstRegion, Failure> {
        let map = |least: usize, wanted| {
            let fit = Fit { units: least.div_ceil(UNIT), align: 1 };
            let pages = self.main.zone.grow_permanent(Growth { fit, wanted, offset: None })?;
            let range = self.space().addresses(self.main.zone.lock().permanent_grains());
            Ok(FirstRegion { range, pages })
        };
        let page = self.settings.pages.hugetlb_size().unwrap_or(GRAIN);
        if let Some(initial) = self.settings.initial {
            // Rounding up to whole pages must not take it past the limit.
            let least = initial.min(self.settings.limit.unwrap_or(usize::MAX) / page * page);
            match map(least, least) {
                Err(failure) => {
                    notice::once!(Setting, "RDMA_HEAP_INITIAL={} is ignored: {failure}", Size(initial))
                }
                first => return first,
            }
        }
        map(0, Self::default_initial())
    }

    pub(crate) fn default_initial() -> usize {
        let memlock = limits::memlock().map_or(usize::MAX, |limit| limit.soft);
        (memlock / 4).min(limits::addresses() / 16).min(DEFAULT_INITIAL) / GRAIN * GRAIN
    }

    /// Says why an allocation fails, since a null pointer cannot. A run of one cause is told once.
    #[cold]
    pub(crate) fn report(&self, bytes: usize, failure: Failure) {
        let last = self.last_failure.lock().replace(failure);
        if last.is_none_or(|last| discriminant(&last) != discriminant(&failure)) {
            let or = match failure {
                Failure::NoHugetlb { .. } | Failure::HugetlbPool { .. } | Failure::HugetlbDenied { .. } => {
                    " Or choose RDMA_HEAP_PAGES=auto."
                }
                _ => "",
            };
            notice::post(
                notice::Topic::Other,
                format_args!("cannot allocate {}: {failure}{or}", Size(bytes)),
            );
        }
    }
}
