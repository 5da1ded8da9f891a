//! Finding the global pool more memory.

use std::mem::discriminant;
use std::time::Duration;

use super::{Global, OWNER, Threads};
use crate::os::fork::Delay;
use crate::os::{UPKEEP, limits, notice};
use crate::pool::{Fit, Memory, Patience, Tenure};
use crate::size::{MIB, Size};
use crate::space::{Failure, GRAIN, Purpose, Region, Request};

const DEFAULT_INITIAL: usize = 64 * MIB;

impl Global {
    /// Calls `take` until it succeeds, making room for `fit` in between.
    #[cold]
    pub(super) fn grow_for<T>(&'static self, fit: Fit, take: impl Fn() -> Option<T>) -> Result<T, Failure> {
        let attempt = || {
            let _reshaping = self.pool.reshaping.lock();
            self.first_region_locked()?;
            loop {
                match take() {
                    Some(taken) => return Ok(taken),
                    None => self.grow(fit)?,
                }
            }
        };
        attempt().or_else(|_| (self.reclaim(), attempt()).1).or_else(|failure| {
            // Empty regions that are registered, and arenas' idle memory, count against the limit, and
            // only upkeep may call a device. It cannot while this thread is inside a device's call.
            let may_help = matches!(failure, Failure::Limit { wanted, limit, .. } if wanted <= limit);
            if !may_help || Delay::is_held() {
                return Err(failure);
            }
            UPKEEP.urge(Duration::from_secs(1));
            attempt()
        })
    }

    fn grow(&self, fit: Fit) -> Result<(), Failure> {
        let request = self.request(fit.bytes(), fit.align_bytes());
        if self.pool.extend_for(fit, request, self.settings.largest_region) {
            return Ok(());
        }
        self.add_region(request, Tenure::Transient).map(drop)
    }

    /// Gathers what can be had without a device call, before allocation fails.
    fn reclaim(&'static self) {
        self.flush_caches();
        let _reshaping = self.pool.reshaping.lock();
        while self.pool.release_one_unpinned(Patience::None) {}
    }

    /// Empties the depot and this thread's cache. Other threads empty theirs on their next slow path.
    pub(crate) fn flush_caches(&'static self) {
        self.flushes.set(self.flushes.get().wrapping_add(1));
        Threads::existing(self).inspect(|cache| cache.flush());
        self.drain_depot();
    }

    /// Grows the region behind a large block, so that the block can be `units` long where it is.
    #[cold]
    pub(super) fn grow_behind(&self, address: usize, units: usize) -> bool {
        let _reshaping = self.pool.reshaping.lock();
        self.pool.extend_behind(address, units, self.request(0, GRAIN), self.settings.largest_region)
    }

    /// Sees to it that a block of `bytes` could be had without growing.
    pub(crate) fn reserve(&'static self, fit: Fit) -> Result<(), Failure> {
        self.grow_for(fit, || self.pool.await_extent(fit).then_some(()))
    }

    fn request(&self, least: usize, align: usize) -> Request {
        let wanted = (self.pool.held() / 4).min(self.settings.largest_region / GRAIN * GRAIN);
        let (pages, numa_node) = (self.settings.pages, self.settings.numa_node);
        Request { least, wanted, align, offset: None, pages, numa_node, purpose: Purpose::Global }
    }

    fn add_region(&self, request: Request, tenure: Tenure) -> Result<&'static Region, Failure> {
        let region = self.pool.tables.create_region(request)?;
        // SAFETY: the region is new.
        unsafe { self.pool.add(&Memory::Region(region), tenure, OWNER) }.inspect_err(|_| {
            // SAFETY: the pool did not take it.
            unsafe { self.pool.tables.release_unpinned(region) };
        })?;
        Ok(region)
    }

    /// The region that is never released, made now if need be.
    pub(crate) fn first_region(&self) -> Result<&'static Region, Failure> {
        let _reshaping = self.pool.reshaping.lock();
        self.first_region_locked()
    }

    fn first_region_locked(&self) -> Result<&'static Region, Failure> {
        match self.first.get() {
            Some(region) => Ok(region),
            None => self.make_first_region().map(|region| *self.first.get_or_init(|| region)),
        }
    }

    fn make_first_region(&self) -> Result<&'static Region, Failure> {
        let request = |least, wanted| Request { wanted, ..self.request(least, GRAIN) };
        let page = self.settings.pages.hugetlb_size().unwrap_or(GRAIN);
        if let Some(initial) = self.settings.initial {
            // Rounding up to whole pages must not take it past the limit.
            let least = initial.min(self.settings.limit.unwrap_or(usize::MAX) / page * page);
            match self.add_region(request(least, least), Tenure::Permanent) {
                Err(failure) => {
                    notice::once!(Setting, "RDMA_HEAP_INITIAL={} is ignored: {failure}", Size(initial))
                }
                region => return region,
            }
        }
        self.add_region(request(0, Self::default_initial()), Tenure::Permanent)
    }

    pub(crate) fn default_initial() -> usize {
        limits::memlock().map_or(usize::MAX, |limit| limit.soft / 4 / GRAIN * GRAIN).min(DEFAULT_INITIAL)
    }

    /// Says why an allocation fails, since a null pointer cannot. A run of one cause is told once.
    #[cold]
    pub(super) fn report(&self, bytes: usize, failure: Failure) {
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
