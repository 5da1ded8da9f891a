//! Turns grains into blocks: small ones in slabs, large ones as extents that coalesce.
//!
//! A pool knows no thread and no device, and reads and writes nothing in the memory that it manages,
//! except to zero a block on request. It never grows by itself: its owner grows its [`Zone`].
//!
//! Locks nest in this order: a zone's `reshaping`, a class's slabs, an arena's shares, a zone's state.

mod bins;
mod class;
mod contents;
mod extent_cache;
#[cfg(test)]
mod model;
mod page_map;
mod shares;
mod slab;
pub(crate) mod slab_map;
mod tables;
mod thrift;
mod tree;
mod zone;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) use class::{CLASSES, Class, Fit, LARGE_SLAB, UNIT};
pub(crate) use extent_cache::ExtentCache;
pub use page_map::Misuse;
pub(crate) use page_map::{Owner, Shape};
pub(crate) use shares::Shares;
pub(crate) use tables::Tables;
pub(crate) use thrift::{Thrift, cache_allowance};
pub(crate) use zone::{
    Claim, Growth, Pin, Policy, Purpose, Reshaping, State, Urgency, Want, Zone, detour_for_good, may_cache,
    may_cache_after_detour, tag_for,
};

use crate::os::fork::Phase;
use crate::os::{Guard, Lock, RelaxedUsize, notice};
use crate::size::{KIB, MIB};
use class::{SMALL_SLAB, UNITS_PER_GRAIN};
use slab::Slabs;

/// See [`Pool::count_loosely`].
const LOOSE_COUNT_SLACK: usize = 4 * MIB;
use zone::Dirty;

/// The zone is told how full the slabs are each time that a class has had this much given back.
const REPORT_BYTES: usize = 128 * KIB;

pub(crate) struct Pool {
    pub(crate) tables: &'static Tables,
    owner: Owner,
    supply: Supply,
    classes: [PerClass; CLASSES],
    has_report: AtomicBool,
    /// The bytes in slabs and large blocks, and the most that they have been. Written under the supply's lock.
    taken: RelaxedUsize,
    peak: RelaxedUsize,
    /// Its part of the count over all pools. See [`count_loosely`](Self::count_loosely).
    counted: RelaxedUsize,
    counts_loosely: AtomicBool,
}

/// Where a pool's extents come from.
enum Supply {
    Zone(&'static Zone),
    Shares(Lock<Shares>),
}

/// A supply, while its lock is held.
enum Locked<'a> {
    Zone(Guard<'a, State>),
    Shares(Guard<'a, Shares>),
}

#[repr(align(64))]
struct PerClass {
    slabs: Lock<Slabs>,
    /// The bytes in this class's slabs that are not handed out.
    spare: RelaxedUsize,
}

impl Pool {
    /// A pool of the global allocator's.
    pub(crate) fn in_zone(zone: &'static Zone) -> Self {
        Self::new(zone.tables, Owner::Global, Supply::Zone(zone))
    }

    /// An arena's pool.
    pub(crate) fn with_shares(tables: &'static Tables, owner: Owner, shares: Shares) -> Self {
        Self::new(tables, owner, Supply::Shares(Lock::new(shares)))
    }

    fn new(tables: &'static Tables, owner: Owner, supply: Supply) -> Self {
        let class = |_| PerClass { slabs: Lock::new(Slabs::new(tables)), spare: <_>::default() };
        Self {
            tables,
            owner,
            supply,
            classes: std::array::from_fn(class),
            has_report: false.into(),
            taken: <_>::default(),
            peak: <_>::default(),
            counted: <_>::default(),
            counts_loosely: false.into(),
        }
    }

    #[inline(always)]
    fn lock(&self) -> Locked<'_> {
        match &self.supply {
            Supply::Zone(zone) => Locked::Zone(zone.lock()),
            Supply::Shares(shares) => Locked::Shares(shares.lock()),
        }
    }

    /// For an arena's pool.
    pub(crate) fn shares(&self) -> Guard<'_, Shares> {
        match self.lock() {
            Locked::Shares(shares) => shares,
            Locked::Zone(_) => notice::corrupt("the global pool was taken for an arena's"),
        }
    }

    /// `change` is in units, and wraps if it is negative.
    #[inline]
    fn count(&self, supply: &Locked<'_>, change: usize) {
        let taken = self.taken.get().wrapping_add(change.wrapping_mul(UNIT));
        self.taken.set(taken);
        self.peak.set(self.peak.get().max(taken));
        let tolerated = taken..=taken + taken / 8 + LOOSE_COUNT_SLACK;
        if !self.counts_loosely.load(Relaxed) || !tolerated.contains(&self.counted.get()) {
            self.correct_the_total(supply);
        }
    }

    #[inline]
    fn correct_the_total(&self, _: &Locked<'_>) {
        self.tables.taken.add(self.taken.get().wrapping_sub(self.counted.get()));
        self.counted.set(self.taken.get());
    }

    /// Corrects the count over all pools. With `true`, this pool's part of that may then be too high by an eighth and
    /// [`LOOSE_COUNT_SLACK`], so that busy pools seldom write to one counter.
    pub(crate) fn count_loosely(&self, is_loose: bool) {
        let supply = self.lock();
        self.counts_loosely.store(is_loose, Relaxed);
        self.correct_the_total(&supply);
    }

    /// The units that have an entry in the page map, for an extent of this shape on `unit`.
    fn mapped_units(unit: usize, shape: Shape) -> impl Iterator<Item = usize> {
        let entries = if let Shape::Small(class) = shape { class.slab_size() / SMALL_SLAB } else { 1 };
        (0..entries).map(move |entry| unit + entry * (SMALL_SLAB / UNIT))
    }

    /// Takes a slab or a large block, and returns its first unit.
    #[inline]
    fn take(&self, want: &Want, shape: Shape, dirty: Option<&mut Dirty>) -> Option<usize> {
        let mut supply = self.lock();
        let extent = match &mut supply {
            Locked::Zone(zone) => zone.take(want, dirty),
            Locked::Shares(shares) => shares.take(want, dirty),
        }?;
        for unit in Self::mapped_units(extent.start, shape) {
            debug_assert!(self.tables.page(unit).shape().is_none());
            self.tables.page(unit).set(shape, extent.len(), self.owner);
            if let (Shape::Small(class), Owner::Global) = (shape, self.owner) {
                slab_map::set(self.tables.address(unit), Some(class));
            }
        }
        self.count(&supply, want.fit.units);
        Some(extent.start)
    }

    /// Gives back the slab of this class on `unit`, or with none the large block. Returns whether it was there.
    #[inline]
    fn give(&self, unit: usize, class: Option<Class>) -> bool {
        let mut supply = self.lock();
        let page = self.tables.page(unit);
        let (shape, units) = match (page.shape(), class) {
            (Some(shape @ Shape::Large(units)), None) => (shape, units as usize),
            (Some(shape @ Shape::Small(class)), Some(_)) => (shape, class.slab_size() / UNIT),
            _ => return false,
        };
        let extent = unit..unit + page.footprint();
        Self::mapped_units(unit, shape).for_each(|unit| self.tables.page(unit).clear());
        if class.is_some() {
            Self::mapped_units(unit, shape).for_each(|unit| slab_map::set(self.tables.address(unit), None));
        }
        match &mut supply {
            Locked::Zone(zone) => zone.give(extent),
            Locked::Shares(shares) => shares.give(self.zone_of(unit), extent, units),
        }
        self.count(&supply, units.wrapping_neg());
        true
    }

    fn zone_of(&self, unit: usize) -> &'static Zone {
        let zone = self.tables.grain(unit / UNITS_PER_GRAIN).zone();
        zone.unwrap_or_else(|| notice::corrupt("a block is in no zone"))
    }

    /// Fills as much of `out` as it can, from the end and lowest address last, so that a stack of them pops
    /// in rising order. It takes on a slab only if it would otherwise have no block to give. Returns the
    /// filled part.
    pub(crate) fn take_blocks<'a>(&self, class: Class, out: &'a mut [usize], tidy: bool) -> &'a [usize] {
        let PerClass { slabs, spare } = &self.classes[class.index()];
        let mut slabs = slabs.lock();
        let mut left = slabs.take(class, out, false).len();
        if left == out.len() && left != 0 && self.find_slab(&mut slabs, class, tidy) {
            left = slabs.take(class, out, true).len();
        }
        let filled = out.get(left..).unwrap_or_default();
        spare.set(spare.get() - filled.len() * class.size());
        filled
    }

    /// Puts a slab with free blocks first on its list: in an open grain if it can, and else in the lowest.
    fn find_slab(&self, slabs: &mut Slabs, class: Class, tidy: bool) -> bool {
        let want = Want { is_rare: slabs.count == 0, ..Want::new(Fit::slab(class), tidy) };
        let open_new = |slabs: &mut Slabs, want: Want| {
            let Some(unit) = self.take(&want, Shape::Small(class), None) else { return false };
            slabs.open(class, unit);
            let spare = &self.classes[class.index()].spare;
            spare.set(spare.get() + class.slab_size());
            true
        };
        let Some(parked) = slabs.lowest_parked() else { return open_new(slabs, want) };
        let is_open = self.tables.grain(parked / UNITS_PER_GRAIN).is_open();
        if !is_open && open_new(slabs, Want { opens_below: parked, ..want }) {
            return true;
        }
        // A loan stays whatever is in it.
        let is_in_loan = || matches!(self.lock(), Locked::Shares(shares) if shares.is_in_loan(parked));
        if is_open || is_in_loan() || self.zone_of(parked).lock().reopen(parked, &want) {
            slabs.unpark(parked);
            return true;
        }
        open_new(slabs, want)
    }

    /// # Safety
    /// The blocks came from this pool in this class, and nothing uses them any more.
    pub(crate) unsafe fn give_blocks(&self, class: Class, mut blocks: &[usize]) {
        let PerClass { slabs, spare } = &self.classes[class.index()];
        let (mut slabs, mut given, mut emptied) = (slabs.lock(), blocks.len(), 0);
        while let Some(&first) = blocks.first() {
            let run = slabs.give(class, first, blocks);
            if run.ends_in_misuse {
                report_double_free(blocks[run.count - 1]);
                given -= 1;
            }
            if let Some(unit) = run.emptied {
                emptied += usize::from(self.give(unit, Some(class)));
            }
            blocks = &blocks[run.count..];
        }
        spare.set(spare.get() + given * class.size() - emptied * class.slab_size());
        slabs.given += given * class.size();
        if slabs.given >= REPORT_BYTES {
            slabs.given = 0;
            self.has_report.store(true, Relaxed);
            if matches!(self.supply, Supply::Zone(zone) if zone.has_grown()) {
                self.tables.zones.announce_work();
            }
        }
    }

    /// Returns a large block's address.
    #[inline]
    pub(crate) fn take_extent(&self, want: &Want) -> Option<usize> {
        let shape = Shape::Large(want.fit.units.try_into().ok()?);
        self.take(want, shape, None).map(|unit| self.tables.address(unit))
    }

    /// As `take_extent`, with the first `len` bytes zero. Pages that are still fresh are not touched, so
    /// this is only for memory that nothing writes while it is free.
    pub(crate) fn take_zeroed_extent(&self, want: &Want, len: usize) -> Option<usize> {
        let (shape, mut dirty) = (Shape::Large(want.fit.units.try_into().ok()?), Dirty::default());
        let address = self.tables.address(self.take(want, shape, Some(&mut dirty))?);
        for Range { start, end } in dirty.runs().map(|run| self.tables.addresses(run)) {
            // SAFETY: the run lies in the block that was just taken.
            unsafe { self.tables.zero(start..end.min(address + len).max(start), len) };
        }
        Some(address)
    }

    /// # Safety
    /// The block came from this pool as an extent, and nothing uses it any more.
    #[inline]
    pub(crate) unsafe fn give_extent(&self, address: usize) {
        if !self.give(self.tables.unit(address), None) {
            report_double_free(address);
        }
    }

    /// Makes a large block of the global allocator's `units` long without moving it, if it can.
    ///
    /// # Safety
    /// The block came from this pool as an extent, and nothing uses what would be cut off.
    pub(crate) unsafe fn resize_extent(&self, address: usize, units: usize) -> bool {
        let (mut supply, unit) = (self.lock(), self.tables.unit(address));
        let page = self.tables.page(unit);
        let (Locked::Zone(zone), Some(Shape::Large(old)), Ok(new)) =
            (&mut supply, page.shape(), u32::try_from(units))
        else {
            return false;
        };
        // A very large block has the rest of its last grain too, if it can.
        let is_very_large = Fit { units, align: 1 }.window().is_none();
        let tidy =
            if is_very_large { (unit + units).next_multiple_of(UNITS_PER_GRAIN) - unit } else { units };
        let extent = unit..unit + page.footprint();
        let Some(footprint) = [tidy, units].into_iter().find(|&len| zone.resize(extent.clone(), len)) else {
            return false;
        };
        page.set(Shape::Large(new), footprint, self.owner);
        self.count(&supply, units.wrapping_sub(old as usize));
        true
    }

    /// Lets the pool's own zone drain and shed what it should. Call it after giving memory back, with no
    /// lock held.
    #[inline]
    pub(crate) fn settle(&self, zone: &Zone) {
        if self.has_report.load(Relaxed) && zone.has_grown() || zone.is_unsettled() {
            self.settle_now(zone);
        }
    }

    #[cold]
    pub(crate) fn settle_now(&self, zone: &Zone) {
        self.has_report.store(false, Relaxed);
        zone.note_spare(self.spare());
        if zone.is_unsettled() {
            zone.settle();
        }
    }

    /// See [`Zone::has_alarm`].
    #[cold]
    pub(crate) fn tick(&self, zone: &Zone) {
        zone.tick(|| self.spare());
    }

    /// The bytes in slabs and large blocks.
    pub(crate) fn taken(&self) -> usize {
        self.taken.get()
    }

    /// The most that `taken` has been.
    pub(crate) fn peak(&self) -> usize {
        self.peak.get()
    }

    fn spare(&self) -> usize {
        self.classes.iter().map(|class| class.spare.get()).sum()
    }

    /// The bytes in blocks that are handed out.
    pub(crate) fn handed_out(&self) -> usize {
        self.taken().saturating_sub(self.spare())
    }

    pub(crate) fn around_fork(&self, phase: Phase) {
        self.classes.iter().for_each(|class| phase.hold(&class.slabs));
        if let Supply::Shares(shares) = &self.supply {
            phase.hold(shares);
        }
    }
}

#[cold]
fn report_double_free(address: usize) {
    notice::once!(
        Other,
        "the block at {address:#x} was freed twice, or with the wrong size. The free is ignored, but the \
         program has a memory bug; RDMA_HEAP_CHECK=1 will find it."
    );
}
