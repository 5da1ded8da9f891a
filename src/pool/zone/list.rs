//! Every zone there has ever been.
//!
//! A pin may outlive the arena whose memory it is on, and a grain's zone is looked up with no lock. So a
//! zone is never freed. One whose owner has gone is emptied by upkeep, and then serves the next.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::policy::Policy;
use super::release::Urgency;
use super::state::{State, Zone};
use crate::os::fork::Phase;
use crate::os::{Errno, Lock, memory};
use crate::pool::tables::Tables;
use crate::space::Failure;

const ZONES_PER_MAPPING: usize = 16;

pub(crate) struct Zones {
    tables: &'static Tables,
    newest: AtomicPtr<Zone>,
    /// Room for those to come. It is held to add a zone to the list.
    room: Lock<&'static mut [MaybeUninit<Zone>]>,
    /// The zones that have no owner. Relaxed: it is a hint, and `reuse` checks under each zone's lock.
    abandoned: AtomicUsize,
}

impl Zones {
    pub(crate) fn new(tables: &'static Tables) -> Self {
        Self { tables, newest: AtomicPtr::default(), room: Lock::new(&mut []), abandoned: 0.into() }
    }

    /// Every zone, newest first. It takes no lock.
    pub(crate) fn all(&self) -> impl Iterator<Item = &'static Zone> + use<> {
        // SAFETY: the links hold only null and zones, which are never freed. Acquire: pairs with `add`.
        let follow = |link: &AtomicPtr<Zone>| unsafe { link.load(Acquire).as_ref() };
        std::iter::successors(follow(&self.newest), move |zone: &&'static Zone| follow(&zone.older))
    }

    /// Gives back the free memory of every zone.
    pub(crate) fn release_all(&self) {
        self.all().for_each(|zone| zone.release(Urgency::All));
    }

    /// An empty zone, new or reused.
    pub(crate) fn create(&self, policy: Policy) -> Result<&'static Zone, Failure> {
        self.reuse(policy).map_or_else(|| self.add(policy), Ok)
    }

    /// Leaves a closed zone for another owner. This one has no extent left in it, and does not use it again.
    pub(crate) fn abandon(&self, zone: &Zone) {
        let mut state = zone.lock();
        debug_assert!(state.has_owner && state.is_closed && state.taken == 0 && state.spare == 0);
        state.has_owner = false;
        self.abandoned.fetch_add(1, Relaxed);
    }

    /// Gives an empty zone that has no owner a new one, if there is such a zone.
    fn reuse(&self, policy: Policy) -> Option<&'static Zone> {
        if self.abandoned.load(Relaxed) == 0 {
            return None;
        }
        for zone in self.all().filter(|zone| zone.held() == 0) {
            let mut state = zone.lock();
            if !state.has_owner && state.counts.held == 0 {
                *state = State::new(self.tables, Some(zone), policy);
                zone.label.set(0);
                zone.class_map_end.set(0);
                self.abandoned.fetch_sub(1, Relaxed);
                return Some(zone);
            }
        }
        None
    }

    /// Makes a zone, and puts it on the list.
    fn add(&self, policy: Policy) -> Result<&'static Zone, Failure> {
        let mut room = self.room.lock();
        if room.is_empty() {
            // Not under the lock, since another library's `mmap` hook may allocate.
            drop(room);
            let fresh = memory::map_for_ever(ZONES_PER_MAPPING).map_err(Failure::SideTables)?;
            room = self.room.lock();
            *room = fresh;
        }
        let place = room.split_off_first_mut().ok_or(Failure::SideTables(Errno(libc::ENOMEM)))?;
        // Relaxed: `room` orders those who add.
        let zone: &'static Zone = place.write(Zone::new(self.tables, policy, self.newest.load(Relaxed)));
        zone.lock().zone = Some(zone);
        // Release: `all` sees the zone whole.
        self.newest.store(ptr::from_ref(zone).cast_mut(), Release);
        Ok(zone)
    }

    /// Holds, across a fork, the locks under which a thread may map memory. They come before any pool's.
    pub(crate) fn hold_outer_locks(&self, phase: Phase) {
        phase.hold(&self.room);
        self.all().for_each(|zone| phase.hold(&zone.reshaping));
    }

    /// Holds, across a fork, the locks that come after every pool's. A child forgets its parent's pins.
    pub(crate) fn hold_inner_locks(&self, phase: Phase) {
        if phase.is_child() {
            // Two zones may have a fence on one grain, so all are cleared before any puts its own back.
            let fenced = self.tables.grains.entries().filter(|(_, grain)| grain.edge.is_fenced());
            fenced.for_each(|(_, grain)| grain.edge.forget_fences());
        }
        let forget_pins = |state: &mut State| {
            if phase.is_child() {
                state.forget_pins();
            }
        };
        self.all().for_each(|zone| phase.hold_and(&zone.state, forget_pins));
        self.tables.space.around_fork(phase);
    }
}
