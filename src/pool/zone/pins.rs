//! Keeping the pages of registrations in place, and their ends clear of new blocks.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::drain::SLACK_GRAINS;
use super::state::{State, Zone};
use crate::os::fork::Process;
use crate::os::memory::{self, Advice};
use crate::os::{Relaxed32, clock};
use crate::pool::class::grains_of;
use crate::pool::grain::{ALL_FRESH, Flag};
use crate::pool::want::Want;
use crate::settings::Pages;

/// Keeps grains' pages where they are. Every registration of heap memory holds one. Dropping it takes the
/// zone's lock.
pub(crate) struct Pin {
    zone: &'static Zone,
    grains: Range<usize>,
    /// It is for a registration that serves every block in it, so it has a fence at each end.
    is_fenced: bool,
    /// Peers can reach the grains. See [`State::count_as_remote`].
    pub(super) is_remote: bool,
    /// No slab may come to the grains.
    bars_slabs: bool,
    process: Process,
}

/// Free memory that is being registered for blocks to come. Meanwhile it is not unmapped, and no
/// registration of it counts as empty. Dropping it takes the zone's lock.
pub(crate) struct Claim {
    pin: Pin,
    pub(crate) range: Range<usize>,
}

/// Adds to a count that only the holder of the zone's lock writes.
fn adjust(count: &Relaxed32, change: i32) {
    debug_assert!(count.get().checked_add_signed(change).is_some());
    count.set(count.get().wrapping_add_signed(change));
}

impl State {
    /// Keeps these grains' pages in place. `None` while the pages of one of them are being dropped, which soon ends.
    pub(crate) fn pin(&mut self, grains: Range<usize>, is_fenced: bool, process: Process) -> Option<Pin> {
        if grains.clone().any(|number| self.grain(number).has(Flag::Dropping)) {
            return None;
        }
        self.count_pin(&grains, is_fenced, 1);
        let is_permanent = self.permanent.contains(&grains.start);
        if is_fenced && !is_permanent && grains.clone().any(|number| self.grain(number).is_open()) {
            self.open(grains.start);
        }
        Some(Pin { zone: self.zone(), grains, is_fenced, is_remote: false, bars_slabs: false, process })
    }

    /// Keeps slabs out of a pin's grains, which have none, until it is dropped.
    pub(crate) fn bar_slabs(&mut self, pin: &mut Pin) {
        debug_assert!(
            !pin.bars_slabs && pin.grains.clone().all(|number| self.grain(number).slabs.get() == 0)
        );
        pin.bars_slabs = true;
        pin.grains.clone().for_each(|number| adjust(&self.grain(number).slab_bars, 1));
    }

    /// Adds a pin to the counts of its grains, or with a `change` of -1 takes it off.
    fn count_pin(&mut self, grains: &Range<usize>, is_fenced: bool, change: i32) {
        for number in grains.clone() {
            let grain = self.grain(number);
            self.edit(grain, |grain| {
                adjust(&grain.pins, change);
                if is_fenced {
                    // Most registrations fault the pages in.
                    grain.fresh_from.raise(ALL_FRESH);
                }
            });
            if is_fenced && number > grains.start {
                adjust(&grain.joins, change);
            }
        }
        if is_fenced {
            self.fence(grains, change);
            self.registrations = self.registrations.wrapping_add_signed(change as isize);
            if self.policy.is_cramped {
                self.tables.is_cramped.store(self.is_registered(), Relaxed);
            }
        }
    }

    /// Adds or removes a fence at each end. The grain after the last may be another zone's.
    pub(super) fn fence(&self, grains: &Range<usize>, change: i32) {
        for grain in [grains.start, grains.end].into_iter().filter_map(|it| self.tables.grains.get(it)) {
            grain.edge.add_fence(change);
        }
    }

    /// Until when these pinned grains are kept, if they hold nothing and nothing waits for them.
    pub(crate) fn empty_until(&self, grains: &Range<usize>) -> Option<u64> {
        let mut until = 0;
        for grain in grains.clone().map(|number| self.grain(number)) {
            if grain.taken.get() != 0 || grain.claims.get() != 0 {
                return None;
            }
            until = until.max(grain.kept_until());
        }
        Some(until)
    }

    /// Whether `reserve` registered these grains, and no block has used them yet.
    pub(crate) fn is_awaited(&self, grains: &Range<usize>) -> bool {
        self.is_reserved(grains) && self.reservation.as_ref().is_some_and(|it| !it.is_used)
    }

    /// Keeps new blocks out of the grains of an empty registration that is about to end. If the device fails
    /// to let go, it may still reach them, and that is for good. Returns whether another library must be told,
    /// because it has their key.
    pub(crate) fn begin_withdrawal(&mut self, grains: &Range<usize>) -> bool {
        for grain in grains.clone().map(|number| self.grain(number)) {
            grain.set(Flag::Ready, false);
            adjust(&grain.withdrawals, 1);
        }
        if self.is_reserved(grains) {
            self.set_reservation(None);
        }
        self.tables.space.expire(grains.clone())
    }

    /// Finds the place where an extent would go, and keeps it while it is registered.
    pub(crate) fn claim(&mut self, want: &Want, process: Process) -> Option<Claim> {
        let extent = self.find(want)?.extent;
        let pin = self.pin(grains_of(&extent), false, process)?;
        for number in pin.grains.clone() {
            let grain = self.grain(number);
            grain.note_wanted(clock::millis);
            adjust(&grain.claims, 1);
            grain.set(Flag::ForLargeBlock, pin.grains.len() > SLACK_GRAINS);
            if !grain.is_open() {
                self.open(number);
            }
        }
        Some(Claim { pin, range: self.tables.addresses(extent.start..extent.start + want.fit.units) })
    }

    /// Lets arenas take from those of these grains that are this zone's.
    pub(crate) fn set_ready(&mut self, grains: Range<usize>) {
        grains.filter_map(|number| self.own(number)).for_each(|grain| grain.set(Flag::Ready, true));
    }

    /// Clears every count of pins in a forked child, whose pages are copies that no device has pinned.
    pub(super) fn forget_pins(&mut self) {
        self.remote.pins = 0;
        self.registrations = 0;
        for number in self.bounds.clone() {
            if let Some(grain) = self.own(number) {
                self.edit(grain, |grain| grain.pins.set(0));
                grain.joins.set(0);
                grain.claims.set(0);
                grain.withdrawals.set(0);
                grain.slab_bars.set(0);
                grain.set(Flag::Dropping, false);
                grain.set(Flag::ForLargeBlock, false);
            }
        }
        if !self.permanent.is_empty() {
            self.fence(&self.permanent, 1);
        }
        self.zone().ask_for_round();
    }
}

impl Pin {
    pub(crate) fn zone(&self) -> &'static Zone {
        self.zone
    }

    /// Lets blocks into the grains again, once the device has let go. See [`State::begin_withdrawal`].
    pub(crate) fn end_withdrawal(self) {
        if self.process.is_current() {
            let state = self.zone.lock();
            for number in self.grains.clone() {
                adjust(&state.grain(number).withdrawals, -1);
            }
        }
    }

    /// Asks for huge pages, if the zone has held them back. Call it with no lock held.
    pub(crate) fn promote(&self) {
        if self.zone.lock().set_promoted(self.grains.clone(), true) {
            _ = memory::advise(self.zone.tables.space.addresses(self.grains.clone()), Advice::HugePages);
        }
    }

    /// The pages that the grains really got. A zone's are all alike.
    pub(crate) fn pages(&self) -> Pages {
        self.zone.tables.grain(self.grains.start).pages()
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.process.is_current() {
            let mut state = self.zone.lock();
            state.count_pin(&self.grains, self.is_fenced, -1);
            state.remote.pins -= usize::from(self.is_remote);
            if self.bars_slabs {
                self.grains.clone().for_each(|number| adjust(&state.grain(number).slab_bars, -1));
            }
            // Its idle pages may go now.
            self.zone.ask_for_round();
        }
    }
}

impl Claim {
    pub(crate) fn pin(&self) -> &Pin {
        &self.pin
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.pin.process.is_current() {
            let state = self.pin.zone.lock();
            let now = clock::millis();
            for grain in self.pin.grains.clone().map(|number| state.grain(number)) {
                adjust(&grain.claims, -1);
                grain.set(Flag::ForLargeBlock, false);
                grain.emptied_at.set(now);
            }
        }
    }
}
