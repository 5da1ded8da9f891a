//! A pool: one owner's slabs, and the supply from which it takes those and large blocks. It caches nothing.

use std::ops::Range;

use super::blocks::Large;
use super::class::{CLASSES, Class, Fit, SMALL_SLAB, UNIT, UNITS_PER_GRAIN, grains_of};
use super::page::Owner;
use super::shares::{Shares, Taken};
use super::slab::Slabs;
use super::tables::Tables;
use super::want::{Kind, Placing, Want};
use super::zone::{State, Zone};
use crate::os::fork::Phase;
use crate::os::{Guard, Lock, RelaxedUsize, notice};
use crate::size::KIB;

/// The zone is told how full a class's slabs are each time that this has changed by so much.
const REPORT_BYTES: usize = 128 * KIB;

pub(crate) struct Pool {
    pub(crate) tables: &'static Tables,
    owner: Owner,
    /// The first unit and the end of an arena's loan, copied out from under the lock.
    loan: [RelaxedUsize; 2],
    supply: Supply,
    classes: [PerClass; CLASSES],
    /// The bytes in slabs, large blocks and shards' pieces, and the most that they have been. Written under the
    /// supply's lock.
    taken: RelaxedUsize,
    peak: RelaxedUsize,
}

/// Where a pool's extents come from. Its lock has a cache line of its own, away from what shards read.
#[repr(align(64))]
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
        let classes =
            std::array::from_fn(|_| PerClass { slabs: Lock::new(Slabs::new(tables)), spare: <_>::default() });
        Self {
            tables,
            owner,
            loan: <_>::default(),
            supply,
            classes,
            taken: <_>::default(),
            peak: <_>::default(),
        }
    }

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

    /// Cuts an arena's reserve from the global zone. Returns whether that had room.
    pub(crate) fn borrow(&self, want: &Want) -> bool {
        let Some(loan) = self.shares().borrow(want) else { return false };
        self.loan[0].set(loan.start);
        self.loan[1].set(loan.end);
        true
    }

    /// To its zone, a loan is one block, whatever is in it.
    #[inline(always)]
    pub(super) fn loan(&self) -> Range<usize> {
        self.loan[0].get()..self.loan[1].get()
    }

    /// Counts `added` units in, and `removed` units out.
    fn count(&self, _: &Locked<'_>, added: usize, removed: usize) {
        self.taken.set(self.taken.get() + added * UNIT - removed * UNIT);
        self.peak.set(self.peak.get().max(self.taken.get()));
        self.tables.budget.taken.add((added * UNIT).wrapping_sub(removed * UNIT));
    }

    /// Takes an extent, and up to `most_lent` units after it for a shard.
    pub(super) fn take(&self, want: &Want, most_lent: usize) -> Option<Taken> {
        let mut supply = self.lock();
        let taken = match &mut supply {
            Locked::Zone(zone) => Taken::from(zone, want, most_lent),
            Locked::Shares(shares) => shares.take(want, most_lent),
        }?;
        if let (Locked::Zone(zone), Kind::Slab { class, .. }) = (&supply, want.kind) {
            zone.map_class(self.tables.addresses(taken.extent.clone()), Some(class));
        }
        self.count(&supply, want.fit.units + taken.lent.len(), 0);
        Some(taken)
    }

    /// Whether its zone has so much free in open grains that a block which fits in none of it shows fragmentation.
    pub(super) fn is_in_scraps(&self) -> bool {
        match self.lock() {
            Locked::Zone(zone) => zone.is_in_scraps(),
            Locked::Shares(shares) => shares.zone().is_some_and(|zone| zone.lock().is_in_scraps()),
        }
    }

    /// Gives back a shard's pieces, which nothing in the page map names any more.
    pub(super) fn give_pieces(&self, pieces: impl Iterator<Item = Range<usize>>) {
        let mut supply = None;
        for piece in pieces {
            self.give_to(supply.get_or_insert_with(|| self.lock()), piece.clone(), Kind::Large, piece.len());
        }
    }

    /// Gives back units that counted for `units`, and that nothing in the page map names any more.
    fn give_to(&self, supply: &mut Locked<'_>, extent: Range<usize>, kind: Kind, units: usize) {
        match supply {
            Locked::Zone(zone) => {
                if kind != Kind::Large {
                    zone.map_class(self.tables.addresses(extent.clone()), None);
                }
                zone.give(extent, kind);
            }
            Locked::Shares(shares) => shares.give(self.zone_of(extent.start), extent, kind, units),
        }
        self.count(supply, 0, units);
    }

    fn zone_of(&self, unit: usize) -> &'static Zone {
        self.tables
            .zone_at(self.tables.address(unit))
            .unwrap_or_else(|| notice::corrupt("a block is in no zone"))
    }

    /// The units of a slab that have an entry in the page map.
    fn mapped_units(extent: &Range<usize>) -> impl Iterator<Item = usize> + use<> {
        extent.clone().step_by(SMALL_SLAB / UNIT)
    }

    /// Fills as much of `out` as it can, lowest address first, and returns how far. It takes on a slab only if it would
    /// otherwise have no block to give, and with no `placing`, never.
    pub(crate) fn take_blocks(&self, class: Class, out: &mut [usize], placing: Option<Placing>) -> usize {
        let mut slabs = self.classes[class.index()].slabs.lock();
        let mut filled = slabs.take(class, out);
        let mut added = 0;
        if filled == 0
            && let Some(placing) = placing
        {
            let count = slabs.count;
            if self.find_slab(&mut slabs, class, placing) {
                filled = slabs.take_from_first(class, out);
            }
            added = (slabs.count - count) * class.slab_size();
        }
        self.count_spare(&mut slabs, class, added, filled * class.size());
        filled
    }

    pub(crate) fn take_block(&self, class: Class, placing: Option<Placing>) -> Option<usize> {
        let mut one = [0];
        (self.take_blocks(class, &mut one, placing) != 0).then_some(one[0])
    }

    /// Puts a slab with free blocks first on its list: in an open grain if it can, and else in the lowest.
    fn find_slab(&self, slabs: &mut Slabs, class: Class, placing: Placing) -> bool {
        let want =
            Want { kind: Kind::Slab { class, is_first: slabs.count == 0 }, ..Want::slab(class, placing) };
        let open_new = |slabs: &mut Slabs, want: Want| {
            let Some(Taken { extent, .. }) = self.take(&want, 0) else { return false };
            Self::mapped_units(&extent)
                .for_each(|unit| self.tables.page(unit).set_slab(class, extent.len(), self.owner));
            slabs.open(class, extent.start);
            self.tables.note_handed_out(extent);
            true
        };
        let Some(parked) = slabs.lowest_parked() else { return open_new(slabs, want) };
        // A loan stays whatever is in it.
        let is_open = self.tables.grain(parked / UNITS_PER_GRAIN).is_open() || self.loan().contains(&parked);
        if !is_open && open_new(slabs, Want { opens_below: parked.min(want.opens_below), ..want }) {
            return true;
        }
        if is_open || self.zone_of(parked).lock().reopen(parked, &want) {
            slabs.unpark(parked);
            return true;
        }
        open_new(slabs, want)
    }

    /// # Safety
    /// The blocks came from this pool in this class, and nothing uses them any more.
    pub(crate) unsafe fn give_blocks(&self, class: Class, mut blocks: &[usize]) {
        let mut slabs = self.classes[class.index()].slabs.lock();
        while let Some(&first) = blocks.first() {
            let run = slabs.give(class, first, blocks);
            if run.ends_in_misuse {
                report_double_free(blocks[run.count - 1]);
            }
            let given = (run.count - usize::from(run.ends_in_misuse)) * class.size();
            // Before the slab goes, since its zone may go with it.
            self.count_spare(&mut slabs, class, given, run.emptied.map_or(0, |_| class.slab_size()));
            if let Some(unit) = run.emptied {
                let want = Want::slab(class, Placing::Anywhere);
                let extent = unit..unit + want.fit.units;
                Self::mapped_units(&extent).for_each(|unit| self.tables.page(unit).clear());
                self.give_to(&mut self.lock(), extent, want.kind, want.fit.units);
            }
            blocks = &blocks[run.count..];
        }
    }

    /// Keeps count of a class's spare bytes, and tells the zone now and then, and when the class has no slab left.
    #[inline]
    fn count_spare(&self, slabs: &mut Slabs, class: Class, added: usize, removed: usize) {
        let spare = &self.classes[class.index()].spare;
        spare.set(spare.get() + added - removed);
        debug_assert!(spare.get() <= slabs.count * class.slab_size());
        let change = spare.get().abs_diff(slabs.reported);
        if change >= REPORT_BYTES || change != 0 && slabs.count == 0 {
            self.report_spare(std::mem::replace(&mut slabs.reported, spare.get()), spare.get());
        }
    }

    fn report_spare(&self, old: usize, new: usize) {
        match &mut self.lock() {
            Locked::Zone(zone) => zone.note_spare(old, new),
            Locked::Shares(shares) => shares.zone().iter().for_each(|zone| zone.lock().note_spare(old, new)),
        }
    }

    /// Makes a large block of an extent that was just taken, with its first `zeros` bytes zero. Returns its address.
    ///
    /// # Safety
    /// The extent came from this pool or its shards, for `block.units`, and is not a block yet.
    #[inline(always)]
    pub(crate) unsafe fn hand_out(&self, block: &Large, zeros: usize) -> usize {
        if zeros != 0 {
            // SAFETY: the extent is the caller's, and is recorded only below.
            unsafe { self.tables.zero_what_was_used(block, zeros) };
        }
        self.tables.record(block, self.owner)
    }

    /// Takes an extent past the shards.
    pub(crate) fn take_extent(&self, want: &Want) -> Option<Range<usize>> {
        self.take(want, 0).map(|taken| taken.extent)
    }

    /// Gives a large block back past the shards.
    ///
    /// # Safety
    /// If it is a live block, it came from this pool, and nothing uses it any more.
    pub(crate) unsafe fn give_large(&self, address: usize) {
        let Some(block) = self.tables.large_at(address) else { return report_double_free(address) };
        self.tables.page(self.tables.unit(address)).clear();
        self.give_to(&mut self.lock(), block.extent, Kind::Large, block.units);
    }

    /// Gives back a block of either kind, past any cache.
    ///
    /// # Safety
    /// The block came from this pool, in this class if it is small, and nothing uses it any more.
    pub(crate) unsafe fn give_block(&self, address: usize, class: Option<Class>) {
        match class {
            // SAFETY: the caller gives up this block of this class.
            Some(class) => unsafe { self.give_blocks(class, &[address]) },
            // SAFETY: the caller gives up this large block.
            None => unsafe { self.give_large(address) },
        }
    }

    /// Gives a large block of the global allocator's `units`, its lead included, without moving it, if it can.
    ///
    /// # Safety
    /// The block came from this pool, and nothing uses what would be cut off.
    pub(crate) unsafe fn resize_large(&self, old: &Large, units: usize) -> bool {
        let mut supply = self.lock();
        let Locked::Zone(zone) = &mut supply else { return false };
        let start = old.extent.start;
        // A very large block has the rest of its last grain too, if it can.
        let is_very_large = Fit { units, align: 1 }.window().is_none();
        let tidy = if is_very_large {
            grains_of(&(start..start + units)).end * UNITS_PER_GRAIN - start
        } else {
            units
        };
        let Some(len) = [tidy, units].into_iter().find(|&len| zone.resize(old.extent.clone(), len)) else {
            return false;
        };
        self.count(&supply, units, old.units);
        self.tables.page(start + old.lead / UNIT).clear();
        self.tables.record(&Large { extent: start..start + len, units, lead: old.lead }, self.owner);
        true
    }

    /// The bytes in slabs, large blocks and shards' pieces.
    pub(crate) fn taken(&self) -> usize {
        self.taken.get()
    }

    /// The most that `taken` has been.
    pub(crate) fn peak(&self) -> usize {
        self.peak.get()
    }

    /// The bytes that are in blocks or in caches.
    pub(crate) fn handed_out(&self) -> usize {
        self.taken().saturating_sub(self.classes.iter().map(|class| class.spare.get()).sum())
    }

    pub(crate) fn around_fork(&self, phase: Phase) {
        self.classes.iter().for_each(|class| phase.hold(&class.slabs));
        if let Supply::Shares(shares) = &self.supply {
            phase.hold(shares);
        }
    }

    /// Checks each class's slabs against its count.
    #[cfg(test)]
    pub(super) fn check(&self) {
        for (class, PerClass { slabs, spare }) in Class::all().zip(&self.classes) {
            assert_eq!(slabs.lock().checked_spare(class), spare.get());
        }
    }
}

#[cold]
pub(crate) fn report_double_free(address: usize) {
    notice::once!(
        Other,
        "the block at {address:#x} was freed twice, or with the wrong size. The free is ignored, but the \
         program has a memory bug; RDMA_HEAP_CHECK=1 will find it."
    );
}
