//! The side tables: everything that the pools know of their memory, kept outside it.
//!
//! Tags, slabs and grains are indexed by offset in the heap, so all pools share one set. An entry
//! is written only under a lock of the pool that has that memory.

use std::ops::Range;

use super::class::{SMALL_SLAB, UNIT};
use super::grains::Grain;
use super::slab::Slab;
use super::span::{Span, Tag};
use crate::gauge::Gauge;
use crate::os::fork::Phase;
use crate::os::{Errno, Lock, Table};
use crate::space::{Failure, GRAIN, REGIONS, Region, Request, Space};

/// Span numbers are below this. Number 0 stands for none.
const SPANS: usize = 2 * REGIONS;

pub(crate) struct Tables {
    pub(crate) space: Space,
    pub(super) tags: Table<Tag>,
    pub(super) slabs: Table<Slab>,
    pub(super) grains: Table<Grain>,
    pub(super) spans: Table<Span>,
    numbering: Lock<()>,
    /// The bytes in slabs and large blocks, over all pools.
    pub(crate) taken: Gauge,
}

impl Tables {
    pub(crate) fn new(
        size: Option<usize>,
        base: Option<usize>,
        limit: Option<usize>,
    ) -> Result<Self, Failure> {
        let space = Space::new(size, base, limit)?;
        let size = space.size();
        let map = || {
            Ok((Table::sparse(size / UNIT)?, Table::sparse(size / SMALL_SLAB)?, Table::new(size / GRAIN)?))
        };
        let (tags, slabs, grains) = map().map_err(Failure::SideTables)?;
        let spans = Table::sparse(SPANS).map_err(Failure::SideTables)?;
        Ok(Self { space, tags, slabs, grains, spans, numbering: Lock::new(()), taken: Gauge::new() })
    }

    #[inline(always)]
    pub(super) fn unit(&self, address: usize) -> usize {
        address.wrapping_sub(self.space.base()) / UNIT
    }

    #[inline(always)]
    pub(super) fn address(&self, unit: usize) -> usize {
        self.space.base() + unit * UNIT
    }

    pub(super) fn units(&self, range: Range<usize>) -> Range<usize> {
        self.unit(range.start)..self.unit(range.end)
    }

    pub(super) fn addresses(&self, units: Range<usize>) -> Range<usize> {
        self.address(units.start)..self.address(units.end)
    }

    fn entries(&self, range: &Range<usize>, bytes_each: usize) -> Range<usize> {
        (range.start - self.space.base()) / bytes_each..(range.end - self.space.base()) / bytes_each
    }

    pub(super) fn cover(&self, range: Range<usize>) -> Result<(), Errno> {
        self.entries(&range, GRAIN).for_each(|grain| self.grains[grain].reset());
        self.tags.commit(self.entries(&range, UNIT))?;
        self.slabs.commit(self.entries(&range, SMALL_SLAB))
    }

    /// Gives back the table pages of a range with no block, slab or boundary in it.
    pub(super) fn uncover(&self, range: Range<usize>) {
        // SAFETY: tags and slabs are made of atomics only.
        unsafe {
            self.tags.discard(self.entries(&range, UNIT));
            self.slabs.discard(self.entries(&range, SMALL_SLAB));
        }
    }

    /// Makes a region that a pool can take.
    pub(crate) fn create_region(&self, request: Request) -> Result<&'static Region, Failure> {
        let region = self.space.create(request)?;
        self.cover(region.range()).map(|()| region).map_err(|errno| {
            // SAFETY: no pool has had it.
            unsafe { self.release_unpinned(region) };
            Failure::SideTables(errno)
        })
    }

    /// Gives a region back to the kernel, unless it is pinned.
    ///
    /// # Safety
    /// It holds no block, and is in no pool.
    pub(crate) unsafe fn release_unpinned(&self, region: &'static Region) -> bool {
        // SAFETY: the caller's promise, and the pins are closed.
        region.pins.close().then(|| unsafe { self.release_closed(region) }).is_some()
    }

    /// # Safety
    /// The region holds no block, is in no pool, and the caller has closed its pins.
    pub(crate) unsafe fn release_closed(&self, region: &'static Region) {
        self.uncover(region.range());
        // SAFETY: the caller's promise.
        unsafe { self.space.release(region) };
    }

    /// Finds an unused span, which is the caller's until it clears the owner.
    pub(super) fn claim_span(&self, owner: usize) -> Result<&Span, Failure> {
        let _numbering = self.numbering.lock();
        let number = (1..SPANS).find(|&number| self.spans[number].is_vacant()).ok_or(Failure::Regions)?;
        self.spans.commit(number..number + 1).map_err(Failure::SideTables)?;
        self.spans[number].claim(number, owner);
        Ok(&self.spans[number])
    }

    pub(super) fn vacate_span(&self, span: &Span) {
        let _numbering = self.numbering.lock();
        span.claim(0, 0);
    }

    pub(crate) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.numbering);
        self.space.around_fork(phase);
    }
}
