//! The heap's one reservation, and the regions in it.
//!
//! A region is a run of whole grains with pages behind it, and is the unit of registration and of
//! release. The map from a grain to its region is read without a lock.

mod backing;
mod failure;
mod pins;
mod region;
mod reservation;

use std::ops::Range;

pub(crate) use failure::Failure;
pub(crate) use region::{Pin, Purpose, Region};

use crate::gauge::Gauge;
use crate::os::fork::Phase;
use crate::os::memory::{self, Advice};
use crate::os::{Lock, Relaxed16, Table};
use crate::settings::Pages;
use crate::size::MIB;
use backing::Backer;

/// Regions begin and end on grains, and idle memory goes back by the grain. It is the usual huge
/// page, and stays this size on kernels whose huge pages are larger.
pub(crate) const GRAIN: usize = 2 * MIB;

/// Region numbers are below this. Number 0 stands for none.
pub(crate) const REGIONS: usize = 8192;

/// What a new region should be like.
#[derive(Clone, Copy)]
pub(crate) struct Request {
    /// The bytes without which it is of no use.
    pub(crate) least: usize,
    /// The bytes to take if they can be had.
    pub(crate) wanted: usize,
    pub(crate) align: usize,
    /// Where in the heap it must be, if that matters.
    pub(crate) offset: Option<usize>,
    pub(crate) pages: Pages,
    pub(crate) numa_node: Option<u32>,
    pub(crate) purpose: Purpose,
}

/// Finds an address's region number. Small enough to copy to where it is needed.
#[derive(Clone, Copy)]
pub(crate) struct RegionMap {
    base: usize,
    numbers: &'static [Relaxed16],
}

impl RegionMap {
    /// Counts from the heap's base, and is past its last grain for any address outside it.
    #[inline(always)]
    pub(crate) fn grain(&self, address: usize) -> usize {
        address.wrapping_sub(self.base) / GRAIN
    }

    pub(crate) fn grains(&self, range: Range<usize>) -> Range<usize> {
        self.grain(range.start)..self.grain(range.end)
    }

    /// Below [`REGIONS`], and 0 for an address in no region.
    #[inline(always)]
    pub(crate) fn number_at(&self, address: usize) -> usize {
        self.numbers.get(self.grain(address)).map_or(0, |number| number.get().into())
    }

    fn fill(&self, range: Range<usize>, number: usize) {
        let grains = self.grains(range);
        self.numbers.get(grains).into_iter().flatten().for_each(|entry| entry.set(number as u16));
    }
}

pub(crate) struct Space {
    map: RegionMap,
    regions: &'static [Region],
    limit: usize,
    backer: Backer,
    /// Never held across a system call: another library's `madvise` hook may call back into us.
    claims: Lock<Claims>,
    pub(crate) committed: Gauge,
}

#[derive(Default)]
struct Claims {
    /// The bytes that count against the limit.
    local: usize,
}

impl Space {
    /// Reserves the heap. `size` is a power of two, and the default is well above the machine's RAM.
    pub(crate) fn new(
        size: Option<usize>,
        base: Option<usize>,
        limit: Option<usize>,
    ) -> Result<Self, Failure> {
        let range = reservation::reserve(size, base)?;
        let tables = Table::new(range.len() / GRAIN).and_then(|numbers| Ok((numbers, Table::new(REGIONS)?)));
        let (numbers, regions) = tables.map_err(|errno| {
            // SAFETY: just reserved, and shown to nobody.
            unsafe { memory::unmap(range.clone()) };
            Failure::SideTables(errno)
        })?;
        Ok(Self {
            map: RegionMap { base: range.start, numbers: numbers.leak() },
            regions: regions.leak(),
            limit: limit.unwrap_or(usize::MAX),
            backer: Backer::new(),
            claims: Lock::default(),
            committed: Gauge::new(),
        })
    }

    #[inline(always)]
    pub(crate) fn base(&self) -> usize {
        self.map.base
    }

    #[inline(always)]
    pub(crate) fn size(&self) -> usize {
        self.map.numbers.len() * GRAIN
    }

    pub(crate) fn map(&self) -> RegionMap {
        self.map
    }

    pub(crate) fn region(&self, number: usize) -> &'static Region {
        &self.regions[number % REGIONS]
    }

    /// The region that holds `address`. It stays only while the caller keeps a block or a pin in it.
    pub(crate) fn region_at(&self, address: usize) -> Option<&'static Region> {
        Some(self.region(self.map.number_at(address))).filter(|region| region.pins.is_open())
    }

    /// The region that holds all of `range`.
    pub(crate) fn region_holding(&self, range: &Range<usize>) -> Option<&'static Region> {
        let look = || self.region_at(range.start).filter(|region| region.holds_all(range));
        // A split may have been half done, and is done under the lock.
        look().or_else(|| (self.map.number_at(range.start) != 0).then(|| (self.claims.lock(), look()).1)?)
    }

    /// Pins the region that holds all of `range`.
    pub(crate) fn pin(&self, range: &Range<usize>) -> Option<Pin> {
        // Until it is pinned, a region may be split.
        std::iter::from_fn(|| self.region_holding(range)?.pin()).find(|pin| pin.region().holds_all(range))
    }

    /// The regions of this moment.
    pub(crate) fn regions(&self) -> impl Iterator<Item = &'static Region> {
        self.regions
            .iter()
            .skip(1)
            .take_while(|region| region.was_ever_used())
            .filter(|region| region.pins.is_open())
    }

    /// Makes a region as near to `wanted` as the limit and the kernel allow.
    pub(crate) fn create(&self, request: Request) -> Result<&'static Region, Failure> {
        if request.align > self.size() {
            return Err(Failure::Addresses { wanted: request.least, heap: self.size() });
        }
        let step = request.pages.hugetlb_size().unwrap_or(GRAIN);
        self.with_fallback_sizes(request.least, request.wanted, step, request.purpose, |len| {
            let align = request.align.max(step).max(self.backer.alignment(len));
            let region = self.claim(len, align, &request)?;
            match self.backer.back(region.range(), request.pages, request.numa_node) {
                Ok(pages) => {
                    self.committed.add(len);
                    region.open(pages);
                    Ok(region)
                }
                Err(refusal) => {
                    self.disclaim(region, refusal.range_is_clean);
                    Err(refusal.failure)
                }
            }
        })
    }

    /// Tries `wanted` bytes, then half as many, and so on down to `least`.
    fn with_fallback_sizes<T>(
        &self,
        least: usize,
        wanted: usize,
        step: usize,
        purpose: Purpose,
        attempt: impl Fn(usize) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        if least > self.size() {
            return Err(Failure::Addresses { wanted: least, heap: self.size() });
        }
        let room = if purpose.is_local() { self.limit - self.claims.lock().local } else { usize::MAX };
        let mut len = wanted.min(self.size()).next_multiple_of(step).min(room / step * step);
        let least = least.max(1).next_multiple_of(step);
        loop {
            match attempt(len.max(least)) {
                Err(_) if len > least => len = len / 2 / step * step,
                result => return result,
            }
        }
    }

    fn claim(&self, len: usize, align: usize, request: &Request) -> Result<&'static Region, Failure> {
        let mut claims = self.claims.lock();
        let start = match request.offset {
            Some(offset) => {
                self.exactly(offset, len).ok_or(Failure::Occupied { offset, len, heap: self.size() })
            }
            None => self.anywhere(len, align).ok_or(Failure::Addresses { wanted: len, heap: self.size() }),
        }?;
        let (number, region) = self.vacancy(&claims).ok_or(Failure::Regions)?;
        self.charge(&mut claims, request.purpose, len)?;
        region.claim(number, start..start + len, request.purpose);
        self.map.fill(region.range(), number);
        Ok(region)
    }

    fn vacancy(&self, _: &Claims) -> Option<(usize, &'static Region)> {
        self.regions.iter().enumerate().skip(1).find(|(_, region)| region.is_vacant())
    }

    fn charge(&self, claims: &mut Claims, purpose: Purpose, len: usize) -> Result<(), Failure> {
        if purpose.is_local() {
            if len > self.limit - claims.local {
                return Err(Failure::Limit { wanted: len, held: claims.local, limit: self.limit });
            }
            claims.local += len;
        }
        Ok(())
    }

    /// The end of the first region in the way, if one is.
    fn obstacle(&self, start: usize, len: usize) -> Option<usize> {
        let number =
            (start..start + len).step_by(GRAIN).map(|grain| self.map.number_at(grain)).find(|&n| n != 0)?;
        Some(self.region(number).range().end)
    }

    fn exactly(&self, offset: usize, len: usize) -> Option<usize> {
        let inside = offset.checked_add(len)? <= self.size();
        (inside && self.obstacle(self.base() + offset, len).is_none()).then(|| self.base() + offset)
    }

    /// First fit. A heap of full size keeps its lower half for last, so that the offsets at which
    /// programs put fixed arenas are free whatever else they have allocated.
    fn anywhere(&self, len: usize, align: usize) -> Option<usize> {
        let first_fit = |from: usize| {
            let mut start = from.checked_next_multiple_of(align)?;
            while start.checked_add(len)? <= self.base() + self.size() {
                match self.obstacle(start, len) {
                    Some(end) => start = end.next_multiple_of(align),
                    None => return Some(start),
                }
            }
            None
        };
        let upper_half = (self.size() >= reservation::FULL_SIZE).then(|| self.base() + self.size() / 2);
        upper_half.and_then(first_fit).or_else(|| first_fit(self.base()))
    }

    /// Adds pages to the end of a region that is not pinned, and returns their range. `prepare`
    /// sees the range first, and may refuse it.
    pub(crate) fn extend(
        &self,
        region: &Region,
        Request { least, wanted, numa_node, .. }: Request,
        prepare: impl Fn(Range<usize>) -> bool,
    ) -> Option<Range<usize>> {
        let _alone = region.exclude_if_malleable()?;
        let Range { start, end } = region.range();
        let unavailable = Failure::Addresses { wanted: least, heap: self.size() };
        let attempt = |len| {
            let mut claims = self.claims.lock();
            self.exactly(end - self.base(), len).ok_or(unavailable)?;
            self.charge(&mut claims, region.purpose(), len)?;
            self.map.fill(end..end + len, region.number());
            region.set_range(start..end + len);
            drop(claims);
            if prepare(end..end + len) && self.backer.back(end..end + len, region.pages(), numa_node).is_ok()
            {
                self.committed.add(len);
                return Ok(end..end + len);
            }
            let mut claims = self.claims.lock();
            claims.local -= if region.purpose().is_local() { len } else { 0 };
            self.map.fill(end..end + len, 0);
            region.set_range(start..end);
            Err(unavailable)
        };
        self.with_fallback_sizes(least, wanted, GRAIN, region.purpose(), attempt).ok()
    }

    /// Makes a new region of what a region that is not pinned has from the grain boundary `at` on.
    pub(crate) fn split(&self, region: &Region, at: usize) -> Option<&'static Region> {
        let _alone = region.exclude_if_malleable()?;
        let (claims, Range { start, end }) = (self.claims.lock(), region.range());
        let (number, upper) = self.vacancy(&claims)?;
        upper.claim(number, at..end, region.purpose());
        upper.prefaulted.set(region.prefaulted.get());
        upper.open(region.pages());
        self.map.fill(at..end, number);
        region.set_range(start..at);
        Some(upper)
    }

    /// Gives a region's pages back to the kernel.
    ///
    /// # Safety
    /// It holds no block, is in no pool, and the caller has closed its pins.
    pub(crate) unsafe fn release(&self, region: &'static Region) {
        // SAFETY: the caller's promise.
        let decommitted = unsafe { memory::decommit(region.range()) };
        if let Err(errno) = decommitted {
            crate::os::notice::once!(
                Other,
                "a region could not be unmapped ({errno}); its addresses stay out of use."
            );
        }
        self.committed.sub(region.range().len());
        self.disclaim(region, decommitted.is_ok());
    }

    fn disclaim(&self, region: &'static Region, range_is_clean: bool) {
        self.claims.lock().local -= if region.purpose().is_local() { region.range().len() } else { 0 };
        if range_is_clean {
            self.drop_hold(region);
        }
    }

    /// Keeps a region's addresses out of use, even after its release, until [`Self::drop_hold`].
    pub(crate) fn hold(&self, region: &Region) {
        let _claims = self.claims.lock();
        region.holds.set(region.holds.get() + 1);
    }

    pub(crate) fn drop_hold(&self, region: &Region) {
        let _claims = self.claims.lock();
        region.holds.set(region.holds.get() - 1);
        if region.is_vacant() {
            self.map.fill(region.range(), 0);
        }
    }

    pub(crate) fn around_fork(&self, phase: Phase) {
        if phase.is_before() {
            // Another library may have registered our pages after `ibv_fork_init`.
            self.regions().for_each(|region| _ = memory::advise(region.range(), Advice::KeepInChild));
        }
        if phase.is_child() {
            self.regions().for_each(|region| region.pins.forget_all());
        }
        phase.hold(&self.claims);
    }
}

/// Only a heap that failed to start is ever dropped.
impl Drop for Space {
    fn drop(&mut self) {
        // SAFETY: blocks come from pools, which need a space that lives for ever.
        unsafe { memory::unmap(self.base()..self.base() + self.size()) };
    }
}
