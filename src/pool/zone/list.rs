//! Every zone there has ever been.
//!
//! A pin may outlive the arena whose memory it is on, and a grain's zone is looked up with no lock. So a
//! zone is never freed. One whose owner has gone is emptied by upkeep, and then serves the next.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::policy::Policy;
use super::release::Urgency;
use super::state::{State, Zone};
use crate::os::fork::Phase;
use crate::os::{Links, Listed, Roster, memory};
use crate::pool::tables::Tables;
use crate::space::Failure;

pub(crate) struct Zones {
    tables: &'static Tables,
    roster: Roster<Zone>,
    /// The zones that have no owner. Relaxed: it is a hint, and `reuse` checks under each zone's lock.
    abandoned: AtomicUsize,
}

impl Listed for Zone {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl Zones {
    pub(crate) fn new(tables: &'static Tables) -> Self {
        Self { tables, roster: Roster::new(), abandoned: 0.into() }
    }

    /// Every zone, newest first. It takes no lock.
    pub(crate) fn all(&self) -> impl Iterator<Item = &'static Zone> + use<> {
        self.roster.all()
    }

    /// Gives back the free memory of every zone.
    pub(crate) fn release_all(&self) {
        self.all().for_each(|zone| zone.release(Urgency::All));
    }

    /// An empty zone, new or reused.
    pub(crate) fn create(&self, policy: Policy) -> Result<&'static Zone, Failure> {
        let make =
            |_| memory::keep_unhooked(Zone::new(self.tables, policy)).inspect(|it| it.lock().zone = Some(it));
        self.reuse(policy).map_or_else(|| self.roster.add(make).map_err(Failure::SideTables), Ok)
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

    /// Holds, across a fork, the locks under which a thread may map memory. They come before any pool's.
    pub(crate) fn hold_outer_locks(&self, phase: Phase) {
        self.roster.around_fork(phase);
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
