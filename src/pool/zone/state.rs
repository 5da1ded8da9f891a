//! A zone's lock, and all that is under it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::free::{FreeExtents, Set};
use super::policy::Policy;
use crate::os::{Guard, Links, Lock, Relaxed8, RelaxedUsize, UPKEEP, notice};
use crate::pool::class::UNITS_PER_GRAIN;
use crate::pool::class_map::ClassMap;
use crate::pool::grain::Grain;
use crate::pool::tables::Tables;

#[repr(align(64))]
struct CacheLine;

/// A zone's lock, and the hints that may be read without it. It lives for ever, and serves another owner once it is
/// empty.
///
/// The hints are Relaxed: whoever acts on one takes the lock, and looks again.
#[repr(C, align(64))]
pub(crate) struct Zone {
    /// First, and so apart from what other threads read.
    pub(super) state: Lock<State>,
    apart: [CacheLine; 0],
    pub(crate) tables: &'static Tables,
    /// A number that its owner knows it by.
    pub(crate) label: Relaxed8,
    /// Held to map and to unmap. Memory is out of the zone meanwhile, so whoever finds the zone full takes
    /// this and looks again.
    pub(super) reshaping: Lock<()>,
    /// In bytes, copied out from under the lock, as are the next two.
    pub(super) held: RelaxedUsize,
    pub(super) permanent: RelaxedUsize,
    pub(super) class_map_end: RelaxedUsize,
    /// A review is due, or too much is idle. See [`Zone::settle`].
    pub(super) is_unsettled: AtomicBool,
    /// The next round of maintenance has something to look at.
    pub(super) wants_round: AtomicBool,
    /// Goes up when a review finds too many grains with blocks in them. The caches should then be emptied.
    pub(super) drains: AtomicUsize,
    pub(super) links: Links<Self>,
}

/// All that is under a zone's lock. Ranges and sizes are of units, unless they say that they are of grains.
pub(crate) struct State {
    pub(super) tables: &'static Tables,
    pub(super) zone: Option<&'static Zone>,
    pub(crate) policy: Policy,
    pub(super) has_owner: bool,
    /// Its owner is going, and nothing more may be registered.
    pub(super) is_closed: bool,
    pub(super) remote: Rights,
    pub(super) free: [FreeExtents; 2],
    pub(super) class_map: ClassMap,
    /// Grains. Every one of the zone's is in here, among other zones'.
    pub(super) bounds: Range<usize>,
    /// Grains that stay for the owner's life, and are always open.
    pub(super) permanent: Range<usize>,
    /// Grains. No more than this lie between two seams.
    pub(crate) longest_piece: usize,
    pub(super) reservation: Option<Reservation>,
    /// The pins that have fences.
    pub(super) registrations: usize,
    /// The units in taken extents.
    pub(super) taken: usize,
    /// The bytes of those that are free blocks in slabs, as the pools last said.
    pub(super) spare: usize,
    pub(super) counts: Counts,
    pub(super) history: History,
}

/// Numbers of grains, unless they say otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Counts {
    pub(super) held: usize,
    /// With an extent taken from them.
    pub(super) used: usize,
    pub(super) idle: usize,
    /// Open, and not permanent.
    pub(super) open: usize,
    /// The units taken from grains that are open, the permanent ones included.
    pub(super) in_open: usize,
    /// The units in slabs of blocks up to a page, and in the others.
    pub(super) in_slabs: [usize; 2],
    /// The runs of grains that were mapped on base pages and now have huge ones.
    pub(super) huge_runs: usize,
}

/// What a zone remembers, to decide when to review, what to reopen and when to look for idle grains.
#[derive(Default)]
pub(super) struct History {
    /// The most units that have been live since the last review, or since too few grains were open.
    pub(super) peak_live: usize,
    /// The grains too many that the last review had to leave open, and that should not set off the next.
    pub(super) excess_left: usize,
    /// Limits the rate: each review moves this an interval further ahead, and none is made while it is too far.
    pub(super) review_clock: u64,
    /// The largest request of this period and of the one before, and this period's number.
    pub(super) largest: [usize; 2],
    pub(super) period: u64,
    /// The idle grains that the last release had to leave, and that should not set off the next.
    pub(super) idle_left: usize,
    /// The grains that were unmapped and have not been replaced, and when the last of them fell empty.
    pub(super) unmapped: usize,
    pub(super) unmapped_emptied_at: u64,
}

/// Memory that the user has had registered for blocks to come. It does not drain.
pub(super) struct Reservation {
    pub(super) grains: Range<usize>,
    /// Until its first use, it stays however long it is empty.
    pub(super) is_used: bool,
    /// There is unregistered memory below it, which would otherwise be used first.
    pub(super) is_preferred: bool,
    /// It has served its purpose when the zone has this much taken.
    pub(super) goal: usize,
}

/// What a zone knows of peers' access to it.
#[derive(Default)]
pub(super) struct Rights {
    pub(super) pins: usize,
    pub(super) is_revoked: bool,
    /// A device that does not end its keys has given one out.
    pub(super) has_lingering_keys: bool,
}

impl Zone {
    pub(super) fn new(tables: &'static Tables, policy: Policy) -> Self {
        Self {
            state: Lock::new(State::new(tables, None, policy)),
            apart: [],
            tables,
            label: <_>::default(),
            reshaping: Lock::new(()),
            held: <_>::default(),
            permanent: <_>::default(),
            class_map_end: <_>::default(),
            is_unsettled: false.into(),
            wants_round: false.into(),
            drains: 0.into(),
            links: Links::default(),
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, State> {
        self.state.lock()
    }

    /// The bytes that it has mapped.
    pub(crate) fn held(&self) -> usize {
        self.held.get()
    }

    /// Whether it has any memory that could go.
    #[inline]
    pub(crate) fn has_grown(&self) -> bool {
        self.held.get() > self.permanent.get()
    }

    /// A count that goes up whenever the caches should be emptied, so that grains can drain.
    pub(crate) fn drains(&self) -> usize {
        self.drains.load(Relaxed)
    }

    /// Its class map, if that is no longer `known`.
    #[inline]
    pub(crate) fn class_map_after(&self, known: ClassMap) -> Option<ClassMap> {
        (self.class_map_end.get() != known.end()).then(|| self.lock().class_map)
    }

    /// Has the next round of maintenance look at the zone.
    pub(super) fn ask_for_round(&self) {
        if !self.wants_round.load(Relaxed) {
            self.wants_round.store(true, Relaxed);
            UPKEEP.raise();
        }
    }
}

impl Tables {
    /// The zone that has `address`. That holds only for as long as a block there lives.
    #[inline]
    pub(crate) fn zone_at(&self, address: usize) -> Option<&'static Zone> {
        // SAFETY: only a zone enters a grain, and zones are never freed.
        unsafe { self.grains.get(self.space.grain_of(address))?.zone().cast::<Zone>().as_ref() }
    }

    /// The state of the zone that has `address`, locked, so that it goes on having it.
    pub(crate) fn lock_zone_at(&self, address: usize) -> Option<Guard<'static, State>> {
        loop {
            let state = self.zone_at(address)?.lock();
            if state.own(self.space.grain_of(address)).is_some() {
                return Some(state);
            }
        }
    }
}

impl State {
    pub(super) fn new(tables: &'static Tables, zone: Option<&'static Zone>, policy: Policy) -> Self {
        Self {
            tables,
            zone,
            policy,
            has_owner: true,
            is_closed: false,
            remote: Rights::default(),
            free: [Set::General, Set::ForSlabs].map(|set| FreeExtents::new(tables, set)),
            class_map: ClassMap::EMPTY,
            bounds: 0..0,
            permanent: 0..0,
            longest_piece: usize::MAX,
            reservation: None,
            registrations: 0,
            taken: 0,
            spare: 0,
            counts: Counts::default(),
            history: History::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn zone(&self) -> &'static Zone {
        self.zone.unwrap_or_else(|| notice::corrupt("a zone was used before it was made"))
    }

    /// A grain that is known to be this zone's.
    #[inline(always)]
    pub(super) fn grain(&self, number: usize) -> &'static Grain {
        debug_assert!(self.own(number).is_some(), "grain {number} is not this zone's");
        self.tables.grain(number)
    }

    /// The grain with this number, if it is this zone's.
    #[inline]
    pub(super) fn own(&self, number: usize) -> Option<&'static Grain> {
        self.tables.grains.get(number).filter(|grain| std::ptr::addr_eq(grain.zone(), self.zone()))
    }

    /// Whether any device has registered any of it.
    pub(crate) fn is_registered(&self) -> bool {
        self.registrations != 0
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// How many grains take new blocks.
    pub(crate) fn open_grains(&self) -> usize {
        self.counts.open + self.permanent.len()
    }

    pub(crate) fn permanent_grains(&self) -> Range<usize> {
        self.permanent.clone()
    }

    /// The grains that hold blocks, or are idle and still have their pages.
    pub(crate) fn grains_with_pages(&self) -> usize {
        self.counts.used + self.counts.idle
    }

    /// The bytes in grains that hold nothing, and are not permanent.
    pub(crate) fn empty_beyond_permanent(&self) -> usize {
        if !self.zone().has_grown() {
            return 0;
        }
        let used = self.permanent.clone().filter(|&number| self.grain(number).taken.get() != 0).count();
        (self.counts.held - self.permanent.len() - (self.counts.used - used)) * self.policy.usable
    }

    /// Sets the count of grains, and its copy outside the lock.
    pub(super) fn set_held(&mut self, grains: usize) {
        self.counts.held = grains;
        self.zone().held.set(grains * self.policy.usable);
    }

    /// Makes a change to a grain, and keeps the count of idle grains right.
    #[inline(always)]
    pub(super) fn edit(&mut self, grain: &Grain, change: impl FnOnce(&Grain)) {
        let was_idle = grain.is_idle();
        change(grain);
        self.counts.idle = self.counts.idle + usize::from(grain.is_idle()) - usize::from(was_idle);
    }

    /// Adds an extent to the general free ones, merged with its neighbours.
    pub(super) fn add_free(&mut self, extent: Range<usize>) {
        let (tables, zone) = (self.tables, self.zone());
        let is_ours = |number| tables.grains.get(number).is_some_and(|it| std::ptr::addr_eq(it.zone(), zone));
        self.free[Set::General as usize].merge(extent, is_ours);
    }

    /// The general free extent that begins where a taken one ends.
    pub(super) fn free_after(&self, end: usize) -> Option<Range<usize>> {
        self.own(end / UNITS_PER_GRAIN)?;
        self.free[Set::General as usize].beginning_on(end)
    }

    /// Whether no block may be put in a grain.
    #[inline]
    pub(super) fn is_barred(&self, number: usize) -> bool {
        self.grain(number).withdrawals.get() != 0 || self.tables.space.is_expired(number)
    }

    pub(super) fn set_reservation(&mut self, reservation: Option<Reservation>) {
        self.tables.has_reservation.store(reservation.is_some(), Relaxed);
        self.reservation = reservation;
    }

    /// Whether any of these grains is in the reservation.
    pub(super) fn is_reserved(&self, grains: &Range<usize>) -> bool {
        self.reservation
            .as_ref()
            .is_some_and(|it| it.grains.start < grains.end && grains.start < it.grains.end)
    }
}
