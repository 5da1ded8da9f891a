//! The side tables: everything that the pools know of their memory, kept outside it.
//!
//! They are indexed by place in the heap, so all pools share one set. An entry is written only by
//! whoever has that memory.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::bitmap::Slab;
use super::budget::Budget;
use super::class::{SMALL_SLAB, UNIT, UNITS_PER_GRAIN};
use super::grain::Grain;
use super::page::Page;
use crate::os::{Relaxed32, Sparse, memory, notice};
use crate::space::{Failure, GRAIN, Space, TABLE_BYTES};

const SLABS_PER_GRAIN: usize = GRAIN / SMALL_SLAB;

/// The node of the [`Tree`](super::tree::Tree) extent that ends on a unit.
#[repr(C)]
pub(crate) struct Node {
    pub(super) len: Relaxed32,
    /// The most that `len` is in this node and those under it.
    pub(super) longest: Relaxed32,
    pub(super) lower: Relaxed32,
    pub(super) higher: Relaxed32,
}

/// One grain's share of the large tables. It is all atomic integers, and begins as zeros.
#[repr(C)]
struct Sheet {
    pages: [Page; UNITS_PER_GRAIN],
    nodes: [Node; UNITS_PER_GRAIN],
    slabs: [Slab; SLABS_PER_GRAIN],
}

const _: () = assert!(size_of::<Sheet>() <= TABLE_BYTES);

/// Where a unit's entries are in its grain's sheet. Each grain's are rotated a little further. Large extents mostly
/// begin and end where grains do, and their entries would otherwise all compete for one set of the CPU's cache.
#[inline(always)]
fn place_in_sheet(unit: usize) -> usize {
    (unit + 4 * (unit / UNITS_PER_GRAIN)) % UNITS_PER_GRAIN
}

pub(crate) struct Tables {
    pub(crate) space: Space,
    pub(super) grains: Sparse<Grain>,
    /// Some zone may need settling. With this, a slow path need not look at each of them.
    has_work: AtomicBool,
    /// The process may pin only a few grains, and has begun to. Relaxed, as is the next: it only stops shards from
    /// keeping extents.
    pub(super) is_cramped: AtomicBool,
    /// Memory has been registered for blocks to come, which should therefore not go where none is.
    pub(super) has_reservation: AtomicBool,
    pub(crate) budget: Budget,
}

impl Tables {
    pub(crate) fn new(
        size: Option<usize>,
        base: Option<usize>,
        limit: Option<usize>,
    ) -> Result<Self, Failure> {
        let space = Space::new(size, base, limit)?;
        let grains = Sparse::new(space.size() / GRAIN).map_err(Failure::SideTables)?;
        Ok(Self {
            space,
            grains,
            has_work: false.into(),
            is_cramped: false.into(),
            has_reservation: false.into(),
            budget: Budget::default(),
        })
    }

    /// Call it after raising the hint that says what the work is.
    #[inline]
    pub(super) fn announce_work(&self) {
        // Release: whoever takes the announcement sees the hint.
        self.has_work.store(true, Release);
    }

    /// Whether work has been announced since this was last true.
    #[inline]
    pub(crate) fn take_announced_work(&self) -> bool {
        self.has_work.load(Relaxed) && self.has_work.swap(false, Acquire)
    }

    /// Whether `address` is in memory that the heap is trying to empty.
    #[inline]
    pub(crate) fn is_draining(&self, address: usize) -> bool {
        self.grains.get(self.space.grain_of(address)).is_some_and(|it| !it.is_open() && !it.zone().is_null())
    }

    #[inline(always)]
    pub(super) fn unit(&self, address: usize) -> usize {
        address.wrapping_sub(self.space.base()) / UNIT
    }

    #[inline(always)]
    pub(super) fn address(&self, unit: usize) -> usize {
        self.space.base() + unit * UNIT
    }

    pub(super) fn addresses(&self, units: Range<usize>) -> Range<usize> {
        self.address(units.start)..self.address(units.end)
    }

    /// For a grain that a zone has, or has had.
    #[inline(always)]
    pub(super) fn grain(&self, grain: usize) -> &Grain {
        self.grains.get(grain).unwrap_or_else(|| notice::corrupt("a block is in no grain"))
    }

    /// Whether [`page`](Self::page) and the others may be asked about this grain's units.
    #[inline(always)]
    pub(super) fn has_sheet(&self, grain: usize) -> bool {
        self.grains.get(grain).is_some_and(Grain::was_ever_mapped)
    }

    #[inline(always)]
    fn sheet(&self, unit: usize) -> &Sheet {
        debug_assert!(self.has_sheet(unit / UNITS_PER_GRAIN));
        // SAFETY: pools ask only about units that they have had, whose sheets were mapped with them and
        // stay mapped. Any bytes are a valid sheet.
        unsafe { &*memory::pointer(self.space.tables_of(unit / UNITS_PER_GRAIN)).cast() }
    }

    #[inline(always)]
    pub(super) fn page(&self, unit: usize) -> &Page {
        &self.sheet(unit).pages[place_in_sheet(unit)]
    }

    #[inline(always)]
    pub(super) fn node(&self, unit: usize) -> &Node {
        &self.sheet(unit).nodes[place_in_sheet(unit)]
    }

    /// The entry for a slab that begins on `unit`.
    #[inline(always)]
    pub(super) fn slab(&self, unit: usize) -> &Slab {
        &self.sheet(unit).slabs[unit % UNITS_PER_GRAIN / (SMALL_SLAB / UNIT)]
    }

    /// The bytes of a zone's grain that are in blocks, those in caches and a loan included. It may be out of date.
    pub(crate) fn live_in(&self, number: usize) -> usize {
        let grain = self.grain(number);
        let slabs =
            if grain.slabs.get() == 0 { &[][..] } else { &self.sheet(number * UNITS_PER_GRAIN).slabs };
        (usize::from(grain.taken.get()) * UNIT).saturating_sub(slabs.iter().map(Slab::spare).sum())
    }

    /// Gives back the table pages of grains that hold no block and no free extent.
    pub(super) fn discard_sheets(&self, grains: Range<usize>) {
        let sheets = self.space.tables_of(grains.start)..self.space.tables_of(grains.end);
        // SAFETY: a sheet is atomics, for which a change to zero is an ordinary write. A refusal costs
        // only memory, since all that is read before it is written is zero already.
        _ = unsafe { memory::discard(sheets) };
    }
}
