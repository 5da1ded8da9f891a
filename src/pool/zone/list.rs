//! Every zone there has ever been.
//!
//! A pin may outlive the arena whose memory it is on, and a grain's zone is looked up with no lock. So a
//! zone is never freed. One whose owner has gone is emptied by upkeep, and then serves the next.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use super::{Policy, State, Zone};
use crate::os::fork::Phase;
use crate::os::{Lock, memory};
use crate::pool::tables::Tables;
use crate::space::Failure;

const ZONES_PER_MAPPING: usize = 16;

pub(crate) struct Zones {
    newest: AtomicPtr<Zone>,
    /// Room for those to come. It is held to add a zone to the list.
    room: Lock<&'static mut [MaybeUninit<Zone>]>,
    /// The zones that have no owner. Relaxed: it is a hint, and `reuse` checks under each zone's lock.
    abandoned: AtomicUsize,
    /// Runs of grains, over all zones. Relaxed: it is only a statistic.
    pub(super) runs: AtomicUsize,
    /// Some zone or pool may need settling. With it, a slow path need not look at each of them.
    has_work: AtomicBool,
    /// The zones whose alarms are set. Relaxed: it is a hint, like the alarms.
    pub(super) alarms: AtomicUsize,
}

impl Zones {
    pub(in crate::pool) fn new() -> Self {
        Self {
            newest: AtomicPtr::default(),
            room: Lock::new(&mut []),
            abandoned: 0.into(),
            runs: 0.into(),
            has_work: false.into(),
            alarms: 0.into(),
        }
    }

    /// Call it after raising the hint that says what the work is.
    #[inline]
    pub(crate) fn announce_work(&self) {
        // Release: whoever takes the announcement sees the hint.
        self.has_work.store(true, Release);
    }

    /// Whether work has been announced since this was last true.
    #[inline]
    pub(crate) fn take_announced_work(&self) -> bool {
        self.has_work.load(Relaxed) && self.has_work.swap(false, Acquire)
    }

    /// Whether [`Zone::has_alarm`] is true of any.
    #[inline]
    pub(crate) fn have_alarms(&self) -> bool {
        self.alarms.load(Relaxed) != 0
    }

    /// Every zone, newest first. It takes no lock.
    pub(crate) fn all(&self) -> impl Iterator<Item = &'static Zone> + use<> {
        // SAFETY: the links hold only null and zones, which are never freed. Acquire: pairs with `add`.
        let follow = |link: &AtomicPtr<Zone>| unsafe { link.load(Acquire).as_ref() };
        std::iter::successors(follow(&self.newest), move |zone: &&'static Zone| follow(&zone.older))
    }

    /// How many separate runs of memory the heap has.
    pub(crate) fn regions(&self) -> usize {
        self.runs.load(Relaxed)
    }

    /// Gives an empty zone that has no owner a new one, if there is such a zone.
    fn reuse(&self, policy: Policy) -> Option<&'static Zone> {
        if self.abandoned.load(Relaxed) == 0 {
            return None;
        }
        for zone in self.all().filter(|zone| zone.held() == 0) {
            let mut state = zone.lock();
            if !state.has_owner && state.counts.held == 0 {
                *state = State::new(zone.tables, Some(zone), policy);
                zone.label.set(0);
                self.abandoned.fetch_sub(1, Relaxed);
                return Some(zone);
            }
        }
        None
    }

    /// Makes a zone, and puts it on the list.
    fn add(&self, tables: &'static Tables, policy: Policy) -> Result<&'static Zone, Failure> {
        let mut room = self.room.lock();
        if room.is_empty() {
            // Not under the lock, since another library's `mmap` hook may allocate.
            drop(room);
            let fresh = memory::map_for_ever(ZONES_PER_MAPPING).map_err(Failure::SideTables)?;
            room = self.room.lock();
            *room = fresh;
        }
        let place = room.split_off_first_mut().ok_or(Failure::SideTables(crate::os::Errno(libc::ENOMEM)))?;
        let zone: &'static Zone = place.write(Zone {
            tables,
            apart: [],
            label: <_>::default(),
            state: Lock::new(State::new(tables, None, policy)),
            reshaping: Lock::new(()),
            held: <_>::default(),
            permanent: <_>::default(),
            is_unsettled: false.into(),
            wants_upkeep: false.into(),
            alarm: 0.into(),
            is_behind: false.into(),
            drains: 0.into(),
            next_density_review: <_>::default(),
            older: self.newest.load(Relaxed).into(),
        });
        zone.lock().zone = Some(zone);
        // Release: `all` sees the zone whole. The load above is Relaxed, since `room` orders those who add.
        self.newest.store(ptr::from_ref(zone).cast_mut(), Release);
        Ok(zone)
    }

    /// Holds, across a fork, the locks under which a thread may map memory.
    pub(in crate::pool) fn hold_outer_locks(&self, phase: Phase) {
        phase.hold(&self.room);
        self.all().for_each(|zone| phase.hold(&zone.reshaping));
    }

    /// Holds each zone's state across a fork.
    pub(in crate::pool) fn hold_inner_locks(&self, tables: &Tables, phase: Phase) {
        if phase.is_child() {
            // Two zones may have a fence on one grain, so all are cleared before any puts its own back.
            let fenced = tables.grains.entries().filter(|(_, grain)| grain.fences.get() != 0);
            fenced.for_each(|(_, grain)| grain.fences.set(0));
        }
        self.all().for_each(|zone| phase.hold_and(&zone.state, |state| state.around_fork(phase)));
    }
}

impl Zone {
    /// An empty zone, new or reused.
    pub(crate) fn create(tables: &'static Tables, policy: Policy) -> Result<&'static Self, Failure> {
        match tables.zones.reuse(policy) {
            Some(zone) => Ok(zone),
            None => tables.zones.add(tables, policy),
        }
    }

    /// Leaves the zone for another owner. This one has no extent left in it, and does not use it again.
    pub(crate) fn abandon(&self) {
        let mut state = self.lock();
        debug_assert!(state.has_owner && state.is_closed);
        state.has_owner = false;
        self.tables.zones.abandoned.fetch_add(1, Relaxed);
    }
}
