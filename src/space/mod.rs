//! The heap's addresses: which grains are mapped, and the limit on how many may be.
//!
//! A grain is claimed under the lock and mapped outside it, since another library's `mmap` hook may call
//! back into the heap. So a grain is claimed for as long as it is mapped, and a little longer.

mod backing;
mod failure;
mod holds;
mod shared;
mod window;

use std::ops::Range;

pub(crate) use backing::prefer_nodes;
pub(crate) use failure::Failure;
pub use holds::Hold;
pub(crate) use shared::{FileBacking, SharedFile};

use crate::gauge::Gauge;
use crate::os::fork::Phase;
use crate::os::sync::AtomicU32;
use crate::os::{Errno, Lock, Relaxed8, Sparse, Zeroable, memory, notice};
use crate::settings::Pages;
use crate::size::{KIB, MIB};
use backing::Mapper;

/// Memory is mapped, pinned and given back by the grain. It is the usual huge page, and stays this size
/// on kernels whose huge pages are larger.
pub(crate) const GRAIN: usize = 2 * MIB;

/// The room that each grain has for its side tables, which follow the heap.
pub(crate) const TABLE_BYTES: usize = 64 * KIB;

/// What a new mapping should be like.
#[derive(Clone, Copy)]
pub(crate) struct MapRequest {
    /// The bytes without which it is of no use.
    pub(crate) least: usize,
    /// The bytes to take if they can be had.
    pub(crate) wanted: usize,
    pub(crate) align: usize,
    /// Its first `least` bytes cross no multiple of this, if it is set.
    pub(crate) within: Option<usize>,
    /// Where in the heap it must be, if that matters.
    pub(crate) offset: Option<usize>,
    pub(crate) source: PageSource,
    /// The file that it must be part of, if it is not anonymous.
    pub(crate) file: Option<FileBacking>,
    /// Its owner finds out whether there is memory for it, and faults it in.
    pub(crate) is_stable: bool,
}

/// Where memory comes from.
#[derive(Clone, Copy)]
pub(crate) struct PageSource {
    pub(crate) pages: Pages,
    pub(crate) numa_node: Option<u32>,
    /// Whether it counts against the heap's limit.
    pub(crate) is_limited: bool,
}

/// What is known of one grain of addresses.
struct Entry {
    /// Non-zero while a mapping has the grain, and for good once something foreign is found there.
    claimed: Relaxed8,
    /// Non-zero once its side tables are mapped, which they then stay.
    has_tables: Relaxed8,
    /// Non-zero while it is set aside for a [`SharedFile`].
    is_for_file: Relaxed8,
    /// See [`Hold`].
    holds: AtomicU32,
}

// SAFETY: every field is an atomic integer.
unsafe impl Zeroable for Entry {}

/// The heap's window of addresses, and which parts of it are in use.
pub(crate) struct Space {
    base: usize,
    size: usize,
    entries: Sparse<Entry>,
    limit: usize,
    mapper: Mapper,
    claims: Lock<Claims>,
    pub(crate) committed: Gauge,
}

struct Claims {
    /// The bytes that count against the limit.
    limited: usize,
    /// Every grain from the middle of the heap up to this one is claimed, or set aside for a file.
    first_vacant: usize,
}

impl Space {
    /// Chooses the window. `size` is a power of two, and the default is well above the machine's RAM.
    pub(crate) fn new(
        size: Option<usize>,
        base: Option<usize>,
        limit: Option<usize>,
    ) -> Result<Self, Failure> {
        let window = window::choose(size, base)?;
        let grains = window.len() / GRAIN;
        Ok(Self {
            base: window.start,
            size: window.len(),
            entries: Sparse::new(grains).map_err(Failure::SideTables)?,
            limit: limit.unwrap_or(usize::MAX),
            mapper: Mapper::new(),
            claims: Lock::new(Claims { limited: 0, first_vacant: grains / 2 }),
            committed: Gauge::new(),
        })
    }

    #[inline(always)]
    pub(crate) fn base(&self) -> usize {
        self.base
    }

    #[inline(always)]
    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// The number of the grain that holds `address`, counted from the heap's base. For an address outside the heap,
    /// it is past the last grain.
    #[inline(always)]
    pub(crate) fn grain_of(&self, address: usize) -> usize {
        address.wrapping_sub(self.base) / GRAIN
    }

    /// The grains that a range of addresses touches. The range must not be empty.
    pub(crate) fn grains_of(&self, range: &Range<usize>) -> Range<usize> {
        self.grain_of(range.start)..self.grain_of(range.end - 1) + 1
    }

    pub(crate) fn addresses(&self, grains: Range<usize>) -> Range<usize> {
        self.base + grains.start * GRAIN..self.base + grains.end * GRAIN
    }

    /// Where a grain's side tables are, if it has ever been mapped.
    #[inline(always)]
    pub(crate) fn tables_of(&self, grain: usize) -> usize {
        self.base + self.size + grain * TABLE_BYTES
    }

    fn entries(&self, grains: Range<usize>) -> impl Iterator<Item = &Entry> {
        grains.filter_map(|grain| self.entries.get(grain))
    }

    /// Maps as near to `wanted` as the limit and the kernel allow. Returns the grains, and their pages.
    pub(crate) fn map(&self, request: MapRequest) -> Result<(Range<usize>, Pages), Failure> {
        if request.least > self.size || request.align > self.size {
            return Err(Failure::Addresses { wanted: request.least, heap: self.size });
        }
        let step = request.source.pages.hugetlb_size().unwrap_or(GRAIN);
        let least = request.least.max(1).next_multiple_of(step);
        let mut len = request.wanted.min(self.size).next_multiple_of(step);
        if request.source.is_limited {
            len = len.min((self.limit - self.claims.lock().limited) / step * step);
        }
        loop {
            match self.map_exactly(len.max(least), step, &request) {
                // What was in the way is marked now, and the next try goes round it.
                Err(Failure::Foreign) => {}
                Err(_) if len > least => len = len / 2 / step * step,
                result => return result,
            }
        }
    }

    /// Claims and maps `len` bytes, and their side tables. `step` is the size of a page, or of a grain if that is
    /// more.
    fn map_exactly(
        &self,
        len: usize,
        step: usize,
        request: &MapRequest,
    ) -> Result<(Range<usize>, Pages), Failure> {
        let align = request.align.max(step).max(self.mapper.alignment(len));
        let pages =
            request.file.map_or_else(|| self.mapper.choose(request.source.pages), |file| Ok(file.pages))?;
        let (grains, is_limited) = (self.claim(len, align, request)?, request.source.is_limited);
        let mut is_still_mapped = false;
        // Tables stay for good, so they come last: a huge request that is refused must leave none.
        let mut mapped = backing::map(self.addresses(grains.clone()), pages, request);
        if mapped.is_ok()
            && let Err(failure) = self.map_tables(grains.clone())
        {
            // SAFETY: nobody has been given their addresses.
            is_still_mapped = unsafe { memory::unmap(self.addresses(grains.clone())) }.is_err();
            mapped = Err(failure);
        }
        match mapped {
            Ok(()) => self.committed.add(len),
            Err(Failure::Foreign) => self.release_claim(grains.clone(), is_limited, false),
            Err(_) => self.release_claim(grains.clone(), is_limited, !is_still_mapped),
        }
        mapped.map(|()| (grains, pages))
    }

    /// Finds vacant grains, marks them as taken, and counts them against the limit.
    fn claim(&self, len: usize, align: usize, request: &MapRequest) -> Result<Range<usize>, Failure> {
        loop {
            let mut claims = self.claims.lock();
            if request.source.is_limited && len > self.limit - claims.limited {
                return Err(Failure::Limit { wanted: len, held: claims.limited, limit: self.limit });
            }
            let grains = self.choose(&mut claims, len, align, request)?;
            if self.entries(grains.clone()).count() == grains.len() {
                claims.limited += if request.source.is_limited { len } else { 0 };
                self.entries(grains.clone()).for_each(|entry| entry.claimed.set(1));
                return Ok(grains);
            }
            // Some of the entries do not exist yet. Making them maps memory, which must not be done under the lock.
            drop(claims);
            self.entries.cover(grains).map_err(Failure::SideTables)?;
        }
    }

    /// Finds the first run of vacant grains that fits.
    ///
    /// The lower half is kept for last, so that the offsets at which programs put fixed arenas are free whatever else
    /// they have allocated.
    fn choose(
        &self,
        claims: &mut Claims,
        len: usize,
        align: usize,
        request: &MapRequest,
    ) -> Result<Range<usize>, Failure> {
        let (count, all) = (len / GRAIN, self.size / GRAIN);
        if let Some(file) = request.file {
            return self.choose_in_file(file, len);
        }
        if let Some(offset) = request.offset {
            let grains = offset / GRAIN..offset / GRAIN + count;
            let is_vacant = grains.end <= all && self.obstacle(grains.clone()).is_none();
            return is_vacant.then_some(grains).ok_or(Failure::Occupied { offset, len, heap: self.size });
        }
        while self.entries.get(claims.first_vacant).is_some_and(Entry::is_claimed_or_set_aside) {
            claims.first_vacant += 1;
        }
        for mut start in [claims.first_vacant, 0] {
            loop {
                if let Some(within) = request.within
                    && start * GRAIN % within + request.least > within
                {
                    start = start.next_multiple_of(within / GRAIN);
                }
                start = start.next_multiple_of(align / GRAIN);
                if start + count > all {
                    break;
                }
                match self.obstacle(start..start + count) {
                    Some(grain) => start = grain + 1,
                    None => return Ok(start..start + count),
                }
            }
        }
        Err(Failure::Addresses { wanted: len, heap: self.size })
    }

    /// The last of these grains that cannot be had.
    fn obstacle(&self, grains: Range<usize>) -> Option<usize> {
        let is_taken = |entry: &Entry| entry.is_claimed_or_set_aside() || entry.is_held();
        grains.rev().find(|&grain| self.entries.get(grain).is_some_and(is_taken))
    }

    /// Maps the side tables of those of the grains that have none yet.
    fn map_tables(&self, mut grains: Range<usize>) -> Result<(), Failure> {
        let lacks = |&grain: &usize| self.entries.get(grain).is_some_and(|entry| entry.has_tables.get() == 0);
        while let Some(start) = grains.clone().find(lacks) {
            let end = start + (start..grains.end).take_while(lacks).count();
            backing::map_tables(self.tables_of(start)..self.tables_of(end))?;
            self.entries(start..end).for_each(|entry| entry.has_tables.set(1));
            grains.start = end;
        }
        Ok(())
    }

    /// Gives grains back to the kernel.
    ///
    /// # Safety
    /// They came from [`map`](Self::map) with this `is_limited`, and nothing uses or pins them.
    pub(crate) unsafe fn unmap(&self, grains: Range<usize>, is_limited: bool) {
        let range = self.addresses(grains.clone());
        // SAFETY: the caller has no more use for them.
        let unmapped = unsafe { memory::unmap(range.clone()) };
        if let Err(errno) = unmapped {
            // SAFETY: the caller has no more use for their contents, and nothing pins them.
            _ = unsafe { memory::discard(range.clone()) };
            report_failed_unmap(errno);
        }
        self.committed.sub(range.len());
        self.release_claim(grains, is_limited, unmapped.is_ok());
    }

    /// Takes grains off the count against the limit. Unless `is_vacant`, something is still mapped there, and they
    /// stay claimed for good.
    fn release_claim(&self, grains: Range<usize>, is_limited: bool, is_vacant: bool) {
        let mut claims = self.claims.lock();
        claims.limited -= if is_limited { grains.len() * GRAIN } else { 0 };
        if is_vacant {
            self.entries(grains.clone()).for_each(|entry| entry.claimed.set(0));
            claims.first_vacant = claims.first_vacant.min(grains.start).max(self.size / GRAIN / 2);
        }
    }

    pub(crate) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.claims);
    }
}

fn report_failed_unmap(errno: Errno) {
    notice::once!(
        Other,
        "memory could not be unmapped ({errno}); its addresses stay out of use. Check vm.max_map_count."
    );
}
