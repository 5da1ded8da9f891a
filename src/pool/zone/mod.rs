//! A zone: grains that have one source and one owner, and the free extents in them.
//!
//! The global pool has one, and so has each arena that outgrows its share of that. A zone knows no size
//! class, no thread and no device. It knows which of its grains are pinned, and keeps these rules:
//!
//! - Every unit of its grains is in exactly one extent, free or taken.
//! - A new extent straddles no fence, so it is wholly inside any registration that it touches.
//! - Pages are dropped only from a grain that is not pinned, and no grain is pinned while they are.
//! - Every grain that has had an extent taken from it since the last review is open.

mod budget;
#[cfg(test)]
mod check;
mod density;
mod drain;
mod free;
mod grain;
mod growth;
mod list;
mod pins;
mod place;
mod release;
mod remote;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Ordering::Relaxed};

pub(crate) use grain::{Dirty, Grain, detour_for_good, may_cache, may_cache_after_detour, tag_for};
pub(crate) use growth::{Growth, Reshaping};
pub(crate) use list::Zones;
pub(crate) use pins::{Claim, Pin};
pub(crate) use place::Want;
pub(crate) use release::Urgency;

use self::grain::ALL_FRESH;
use super::class::{UNIT, UNITS_PER_GRAIN};
use super::tables::Tables;
use crate::os::{Guard, Lock, Relaxed8, Relaxed64, RelaxedUsize, UPKEEP, clock};
use crate::space::{FileBacking, GRAIN, PageSource};

/// Whose a zone is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The global pool's, or an arena's for which any memory would do.
    Local,
    /// An arena's, with pages, a node, an offset or a file of its choice.
    Placed,
    /// An arena's that peers can reach through the attachments that it names.
    Exposed,
    /// An arena's that only lazy attachments register.
    ExposedLazily,
}

/// What a zone is like. It does not change while the zone has an owner.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    pub(crate) purpose: Purpose,
    pub(crate) source: PageSource,
    /// The file that its grains are mapped from, for as long as it has an owner.
    pub(crate) file: Option<FileBacking>,
    /// Only this much of each grain is used. Less than all is for an arena that is far smaller than one.
    pub(crate) usable: usize,
    /// The pages of its permanent grains stay even when they are idle.
    pub(crate) keeps_pages: bool,
    /// Its permanent grains are to be one registration, even on a lazy attachment.
    pub(crate) registers_whole: bool,
    /// Its last permanent grain is kept for the first slab of each class. A program's few long-lived
    /// odds and ends would otherwise land wherever a burst had got to, and keep that memory pinned.
    pub(crate) sets_aside: bool,
    /// The process may pin only a few grains. Once any is registered, a block of half a grain or more
    /// shares none, so that nothing keeps its registration when it has gone.
    pub(crate) keeps_large_apart: bool,
    /// Its grains are never opened, so no cache gets its blocks.
    pub(crate) is_uncached: bool,
    /// It is mapped on base pages, and gets huge ones where it is dense. See [`density`].
    pub(crate) is_huge_when_dense: bool,
    /// A registration is widened only over grains that have all their pages, so that it places no others.
    pub(crate) keeps_first_touch: bool,
    /// It may keep 16 MiB open however little is live, and some memory idle. The promise has room for few such zones.
    pub(crate) has_slack: bool,
    /// Threads cache its blocks only if they have the same. See [`may_cache`].
    pub(crate) tag: u8,
}

impl Policy {
    pub(crate) fn new(purpose: Purpose, source: PageSource) -> Self {
        Self {
            purpose,
            source,
            file: None,
            usable: GRAIN,
            keeps_pages: false,
            registers_whole: false,
            sets_aside: false,
            keeps_large_apart: false,
            is_uncached: false,
            is_huge_when_dense: false,
            keeps_first_touch: false,
            has_slack: true,
            tag: 0,
        }
    }
}

#[repr(align(64))]
struct CacheLine;

/// A zone's lock, and the hints that may be read without it. It lives for ever, and serves another owner once it is
/// empty. See [`Zones`].
///
/// The hints are Relaxed: whoever acts on one takes the lock, and looks again.
#[repr(C, align(64))]
pub(crate) struct Zone {
    /// First, and so apart from what other threads read.
    state: Lock<State>,
    apart: [CacheLine; 0],
    pub(crate) tables: &'static Tables,
    /// A number that its owner knows it by.
    pub(crate) label: Relaxed8,
    /// Held to map and to unmap. Memory is out of the zone meanwhile, so whoever finds the zone full takes
    /// this and looks again.
    reshaping: Lock<()>,
    /// In bytes, copied out from under the lock, as is the next.
    held: RelaxedUsize,
    permanent: RelaxedUsize,
    /// A review is due, or idle memory has passed its budget. See [`Zone::settle`].
    is_unsettled: AtomicBool,
    /// Upkeep has been told that there is something to look at.
    wants_upkeep: AtomicBool,
    /// When a zone that has no upkeep next looks after itself, or 0. See [`Zone::tick`].
    alarm: AtomicU64,
    /// The alarm is set for its own sake, and not for another zone's.
    is_behind: AtomicBool,
    /// Goes up when grains with blocks in them begin to drain. The caches should then be emptied.
    drains: AtomicUsize,
    /// When its base pages are next looked at for dense grains, or 0 for never.
    next_density_review: Relaxed64,
    /// The next in [`Zones`].
    older: AtomicPtr<Zone>,
}

/// All that is under a zone's lock. Ranges and sizes are of units, unless they say that they are of grains.
pub(crate) struct State {
    tables: &'static Tables,
    zone: Option<&'static Zone>,
    pub(crate) policy: Policy,
    has_owner: bool,
    /// Its owner is going, and nothing more may be registered.
    is_closed: bool,
    remote: remote::Rights,
    free: free::FreeExtents,
    /// Grains. Every one of the zone's is in here, among other zones'.
    bounds: Range<usize>,
    /// Grains that stay for the owner's life, and are always open.
    permanent: Range<usize>,
    reservation: Option<place::Reservation>,
    /// The pins that have fences.
    registrations: usize,
    density: density::Density,
    /// The units in taken extents.
    taken: usize,
    counts: Counts,
    drain: drain::History,
    budget: budget::Budget,
}

/// Numbers of grains.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Counts {
    held: usize,
    /// With an extent taken from them.
    used: usize,
    idle: usize,
    /// Open, and not permanent.
    open: usize,
    /// Not grains, but runs of them, which the statistics call regions.
    runs: usize,
}

pub(super) fn units_of(grains: &Range<usize>) -> Range<usize> {
    grains.start * UNITS_PER_GRAIN..grains.end * UNITS_PER_GRAIN
}

/// The grains that an extent touches.
#[inline(always)]
fn grains_of(units: &Range<usize>) -> Range<usize> {
    units.start / UNITS_PER_GRAIN..units.end.div_ceil(UNITS_PER_GRAIN)
}

impl Zone {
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

    /// A count that goes up whenever grains with blocks in them begin to drain.
    pub(crate) fn drains(&self) -> usize {
        self.drains.load(Relaxed)
    }

    /// Has upkeep look at the zone in its next round.
    pub(crate) fn call_upkeep(&self) {
        if !self.wants_upkeep.load(Relaxed) {
            self.wants_upkeep.store(true, Relaxed);
            UPKEEP.raise();
        }
    }
}

impl Tables {
    /// The zone that has `address`. That holds only for as long as a block there lives.
    #[inline]
    pub(crate) fn zone_at(&self, address: usize) -> Option<&'static Zone> {
        self.grains.get(self.space.grain_of(address))?.zone()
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

    /// Whether `address` is in memory that the heap is trying to empty.
    #[inline]
    pub(crate) fn is_draining(&self, address: usize) -> bool {
        self.grains.get(self.space.grain_of(address)).is_some_and(|it| !it.is_open() && it.zone().is_some())
    }
}

impl State {
    fn new(tables: &'static Tables, zone: Option<&'static Zone>, policy: Policy) -> Self {
        Self {
            tables,
            zone,
            policy,
            has_owner: true,
            is_closed: false,
            remote: remote::Rights::default(),
            free: free::FreeExtents::new(tables),
            bounds: 0..0,
            permanent: 0..0,
            reservation: None,
            registrations: 0,
            density: density::Density::default(),
            taken: 0,
            counts: Counts::default(),
            drain: drain::History::default(),
            budget: budget::Budget::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn zone(&self) -> &'static Zone {
        self.zone.unwrap_or_else(|| crate::os::notice::corrupt("a zone was used before it was made"))
    }

    /// A grain that is known to be this zone's.
    #[inline(always)]
    fn grain(&self, number: usize) -> &'static Grain {
        debug_assert!(self.own(number).is_some());
        self.tables.grain(number)
    }

    /// The grain with this number, if it is this zone's.
    #[inline]
    fn own(&self, number: usize) -> Option<&'static Grain> {
        let grain = self.tables.grains.get(number)?;
        grain.zone().is_some_and(|zone| std::ptr::eq(zone, self.zone())).then_some(grain)
    }

    /// Whether any device has registered any of it.
    pub(crate) fn is_registered(&self) -> bool {
        self.registrations != 0
    }

    /// How many grains take new blocks.
    pub(crate) fn open_grains(&self) -> usize {
        self.counts.open + self.permanent.len()
    }

    pub(crate) fn permanent_grains(&self) -> Range<usize> {
        self.permanent.clone()
    }

    /// The bytes in extents beyond those that the permanent grains could hold.
    pub(crate) fn taken_beyond_permanent(&self) -> usize {
        let inside: usize = self.permanent.clone().map(|it| usize::from(self.grain(it).taken.get())).sum();
        (self.taken - inside) * UNIT
    }

    /// The bytes in grains that hold nothing, and are not permanent.
    pub(crate) fn empty_beyond_permanent(&self) -> usize {
        let used = self.permanent.clone().filter(|&number| self.grain(number).taken.get() != 0).count();
        (self.counts.held - self.permanent.len() - (self.counts.used - used)) * self.policy.usable
    }

    /// Makes a change to a grain, and keeps the count of idle grains right.
    #[inline(always)]
    fn edit(&mut self, grain: &Grain, change: impl FnOnce(&Grain)) {
        let was_idle = grain.is_idle();
        change(grain);
        self.counts.idle = self.counts.idle + usize::from(grain.is_idle()) - usize::from(was_idle);
    }

    /// Takes `part` out of the free extent `free`, as the end of the extent that begins on `start`.
    #[inline]
    fn occupy(
        &mut self,
        free: Range<usize>,
        start: usize,
        part: Range<usize>,
        mut dirty: Option<&mut Dirty>,
    ) {
        self.free.carve(free, part.clone());
        self.taken += part.len();
        let extent = start..part.end;
        // The grains before the part's first are all in the extent already.
        let touched = grains_of(&part);
        for number in start / UNITS_PER_GRAIN + 1..touched.start {
            self.grain(number).set_straddler(&extent);
        }
        let (mut used, mut woken, mut fresh) = (0, 0, 0);
        for number in touched {
            let (grain, first) = (self.grain(number), number * UNITS_PER_GRAIN);
            if first > start {
                grain.set_straddler(&extent);
            }
            let inside = part.start.max(first)..part.end.min(first + UNITS_PER_GRAIN);
            let (taken, fresh_from) = (grain.taken.get(), grain.fresh_from.get());
            if let Some(dirty) = dirty.as_mut().filter(|_| fresh_from > ALL_FRESH) {
                dirty.note(inside.start..inside.end.min(first + usize::from(fresh_from)));
            }
            used += usize::from(taken == 0);
            woken += usize::from(grain.is_idle());
            fresh += usize::from(fresh_from == 0);
            grain.taken.set(taken + (inside.end - inside.start) as u16);
            grain.fresh_from.set(fresh_from.max((inside.end - first) as u16).max(ALL_FRESH + 1));
            if !grain.is_open() {
                self.open(number);
            }
        }
        self.counts.used += used;
        self.counts.idle -= woken;
        self.budget.note_fresh(fresh);
        self.note_growth_in_use();
    }

    /// Adds an extent to the free ones, merged with its neighbours.
    #[inline]
    fn add_free(&mut self, extent: Range<usize>) {
        let (tables, zone) = (self.tables, self.zone());
        let is_ours =
            |number| tables.grains.get(number).and_then(Grain::zone).is_some_and(|it| std::ptr::eq(it, zone));
        self.free.merge(extent, is_ours);
    }

    /// The free extent that begins where a taken one ends.
    fn free_after(&self, end: usize) -> Option<Range<usize>> {
        self.own(end / UNITS_PER_GRAIN).and_then(|_| self.free.beginning_on(end))
    }

    /// Frees an extent that [`take`](Self::take) gave.
    #[inline]
    pub(in crate::pool) fn give(&mut self, extent: Range<usize>) {
        self.vacate(extent.start, extent);
    }

    /// Frees `part`, the end of the extent that begins on `start`.
    #[inline]
    fn vacate(&mut self, start: usize, part: Range<usize>) {
        self.add_free(part.clone());
        self.taken -= part.len();
        let (touched, kept) = (grains_of(&part), start..part.start);
        for number in start / UNITS_PER_GRAIN + 1..touched.start {
            self.grain(number).set_straddler(&kept);
        }
        let (mut emptied, mut idle, mut now) = (0, 0, 0);
        for number in touched {
            let (grain, first) = (self.grain(number), number * UNITS_PER_GRAIN);
            if first > start {
                grain.set_straddler(if first < part.start { &kept } else { &(0..0) });
            }
            let inside = part.end.min(first + UNITS_PER_GRAIN) - part.start.max(first);
            let taken = grain.taken.get() - inside as u16;
            grain.taken.set(taken);
            if taken == 0 {
                if emptied == 0 {
                    now = clock::millis();
                }
                grain.emptied_at.set(now);
                emptied += 1;
                idle += usize::from(grain.is_idle());
            }
        }
        if emptied != 0 {
            self.budget.note_emptying();
            self.counts.used -= emptied;
            self.counts.idle += idle;
            self.zone().call_upkeep();
        }
        self.check_if_unsettled();
    }

    /// Makes a taken extent `len` long where it is. Returns `false` if the units after it cannot be had.
    pub(in crate::pool) fn resize(&mut self, extent: Range<usize>, len: usize) -> bool {
        let end = extent.start + len;
        if end < extent.end {
            self.vacate(extent.start, end..extent.end);
        } else if end > extent.end {
            let Some(free) = self.free_after(extent.end).filter(|free| free.end >= end) else { return false };
            let is_barred = |number: usize| self.grain(number).fences.get() != 0 || self.is_barred(number);
            if (grains_of(&extent).end..end.div_ceil(UNITS_PER_GRAIN)).any(is_barred) {
                return false;
            }
            self.occupy(free, extent.start, extent.end..end, None);
        }
        true
    }

    /// Whether no block may be put in a grain.
    #[inline]
    fn is_barred(&self, number: usize) -> bool {
        self.grain(number).withdrawals.get() != 0 || self.tables.space.is_expired(number)
    }
}
