//! Finding an arena more memory, and having it registered before any buffer is put there.
//!
//! No lock is held meanwhile. A thread *claims* the place where its block would go, has that made ready, and
//! then takes as usual. So threads that need different memory do not wait for each other.

use std::alloc::Layout;
use std::sync::Arc;

use super::block::Block;
use super::list;
use super::store::Store;
use crate::attach::{self, Asker, Cause, prefault};
use crate::error::Error;
use crate::os::fork::{NoFork, Process};
use crate::os::{Essential, UPKEEP};
use crate::pool::{Claim, Fit, Growth, Kind, LARGE_SLAB, Placing, Policy, UNIT, Urgency, Want, Zone};
use crate::size::MIB;
use crate::space::{Failure, GRAIN, SharedFile};

/// An arena doubles until its steps are this large.
const LEAST_STEP: usize = 32 * MIB;

/// How much a thread may do to get memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effort {
    /// It calls no device. Where it would have to, it fails with `NotRegistered`.
    NoDevice,
    /// It registers, but fails the same way where it would wait for another thread's registration.
    NoWaiting,
    Register,
    /// It also faults the pages in, for a task that must not.
    FaultIn,
}

/// How much to grow by: a twelfth of what is held, in whole grains, and for very large blocks in whole blocks.
fn step(held: usize, fit: Fit, largest: usize) -> usize {
    let step = (held / 12).max(held.min(LEAST_STEP)).min(largest);
    if fit.window().is_some() {
        return (step / GRAIN).max(1) * GRAIN;
    }
    let block = fit.bytes().div_ceil(GRAIN).saturating_mul(GRAIN);
    step.div_ceil(block).min(largest / block).max(1) * block
}

impl Store {
    /// Whether the limit lets the arena grow for `fit`, once it has released `releasable` bytes.
    fn may_grow(&self, fit: Fit, releasable: usize) -> bool {
        let shares = self.pool().shares();
        if shares.host.is_some() {
            return shares.host_for(fit).is_some();
        }
        // What a file grows by joins its free end.
        let needed = if self.file.is_some() { UNIT } else { fit.bytes() };
        self.plan.fixed.is_none()
            && needed <= self.plan.limit.saturating_sub(shares.held().saturating_sub(releasable))
    }

    /// The bytes in empty grains of the arena's own, other than its reserve.
    fn releasable(&self) -> usize {
        self.own.get().map_or(0, |own| own.lock().empty_beyond_permanent())
    }

    /// Whether [`grow`](Self::grow) has anything to try.
    pub(super) fn could_grow(&self, layout: Layout) -> bool {
        let Some(want) = self.want_for(layout, Placing::Anywhere) else { return false };
        let has_unready_room = self.pool().shares().zones_have_room_for(&want);
        has_unready_room || self.may_grow(want.fit, self.releasable())
    }

    /// Grows the arena until it can take a block. `None` means that the limit is in the way.
    pub(super) fn grow_and_take(
        self: &Arc<Self>,
        layout: Layout,
        effort: Effort,
    ) -> Result<Option<Block>, Error> {
        self.grow(layout, effort, |placing| self.take(layout, placing))
    }

    /// Makes memory ready until `take` succeeds. It tries these in turn: a
    /// tidy place; one after giving up what is idle; any place at all.
    pub(super) fn grow<T>(
        &self,
        layout: Layout,
        effort: Effort,
        take: impl Fn(Placing) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let _essential = Essential::begin();
        UPKEEP.restart_after_fork();
        let mut placing = Placing::Tidy;
        let mut has_released = false;
        let mut failure = None;
        loop {
            if let Some(taken) = take(placing) {
                return Ok(Some(taken));
            }
            self.check_usable()?;
            match self.want_for(layout, placing).map_or(Ok(false), |want| self.prepare(&want, effort)) {
                Ok(true) => continue,
                Ok(false) => {}
                Err(error) if error.is_shortage() => failure = Some(error),
                Err(error) => return Err(error),
            }
            if !has_released {
                has_released = true;
                if self.release_idle(layout, failure.is_some(), effort) {
                    failure = None;
                    continue;
                }
            }
            if std::mem::replace(&mut placing, Placing::Anywhere) == Placing::Anywhere {
                break;
            }
        }
        // Upkeep may have had free memory out of the zone, so look once more while it cannot.
        let reshaping = self.own.get().map(|own| own.reshape());
        let taken = take(Placing::Anywhere);
        drop(reshaping);
        match (taken, failure) {
            (None, Some(error)) => {
                if let Some(own) = self.own.get() {
                    own.release(Urgency::All);
                }
                Err(error)
            }
            (taken, _) => Ok(taken),
        }
    }

    /// Gives up idle memory: the arena's own if its limit is in the way, and everyone's after a shortage.
    /// Returns whether there was a point to it.
    fn release_idle(&self, layout: Layout, is_shortage: bool, effort: Effort) -> bool {
        let may_deregister = effort != Effort::NoDevice && !attach::is_in_device();
        if is_shortage {
            list::give_up_freed_blocks();
            self.global.give_up_freed_blocks();
            if may_deregister {
                attach::withdraw(Cause::Trim);
            }
            self.global.zones.release_all();
            return true;
        }
        let helps = |want: Want| self.may_grow(want.fit, self.releasable());
        let Some(own) = self.own.get().filter(|_| self.want_for(layout, Placing::Tidy).is_some_and(helps))
        else {
            return false;
        };
        if may_deregister {
            attach::withdraw(Cause::TrimZone(own));
        }
        own.release(Urgency::All);
        true
    }

    /// Makes one place ready. Returns `false` if there is none within the limit.
    fn prepare(&self, want: &Want, effort: Effort) -> Result<bool, Error> {
        let _no_fork = NoFork::new();
        let Some(claim) = self.claim(want).map_err(|it| self.global.explain(it, want.fit.bytes()))? else {
            return Ok(false);
        };
        let result = self.make_ready(&claim, effort);
        drop(claim);
        self.held.set(self.pool().shares().held());
        result.map(|()| true)
    }

    /// Has claimed memory registered on the arena's attachments, so that blocks may be put there.
    fn make_ready(&self, claim: &Claim, effort: Effort) -> Result<(), Error> {
        let (space, zone) = (self.global.space(), claim.pin().zone());
        let claimed = space.grains_of(&claim.range);
        let state = zone.lock();
        let ahead = if state.permanent_grains().contains(&claimed.start) {
            state.permanent_grains()
        } else if std::ptr::eq(zone, self.global.main.zone) {
            claimed.clone()
        } else {
            claimed.start..claimed.end.max(claimed.start + LEAST_STEP / GRAIN)
        };
        let range = state.addresses(claimed);
        drop(state);
        let asker = |access| match effort {
            Effort::NoDevice => Asker::TryLocate,
            _ => Asker::Arena { access, may_wait: effort != Effort::NoWaiting },
        };
        attach::make_ready(claim, &self.plan.audience, ahead, asker)?;
        if effort == Effort::FaultIn {
            prefault::populate(range);
        }
        Ok(())
    }

    /// Claims a place for `want`, after growing a zone if the limit allows. `None` means that there is no such place.
    fn claim(&self, want: &Want) -> Result<Option<Claim>, Failure> {
        let shares = self.pool().shares();
        if shares.host.is_some() {
            let may_be_guest = shares.host_for(want.fit).is_some();
            drop(shares);
            return if may_be_guest { self.claim_as_guest(want) } else { Ok(None) };
        }
        drop(shares);
        let own = self.own_zone()?;
        let reshaping = own.reshape();
        loop {
            let claim = own.lock().claim(want, Process::current());
            if claim.is_some() || !want.is_tidy() || !self.may_grow(want.fit, 0) {
                return Ok(claim);
            }
            let held = self.pool().shares().held();
            let wanted = step(held, want.fit, self.global.settings.largest_region);
            let wanted = wanted.min(self.plan.limit.saturating_sub(held) / GRAIN * GRAIN);
            let fit = if self.file.is_some() { Fit { units: 1, align: 1 } } else { want.fit };
            match own.grow(&reshaping, Growth { fit, wanted, offset: None }) {
                Err(Failure::Addresses { .. }) if self.file.is_some() => return Ok(None),
                grown => grown?,
            }
        }
    }

    /// Claims a place in the global zone, which it grows for a tidy one that need not be permanent.
    fn claim_as_guest(&self, want: &Want) -> Result<Option<Claim>, Failure> {
        let host = &self.global.main;
        self.global.first_region()?;
        let claim = || host.zone.lock().claim(want, Process::current());
        if want.permanent || !want.is_tidy() {
            return Ok(claim());
        }
        self.global.grow_and_take(host, want.fit, |_| claim()).map(Some)
    }

    /// The arena's own zone, which is made at the first call. If two threads make one, the loser's is dropped.
    pub(super) fn own_zone(&self) -> Result<&'static Zone, Failure> {
        if let Some(own) = self.own.get() {
            return Ok(own);
        }
        let file = self.file.as_ref().map(SharedFile::backing);
        let made = self.global.zones.create(Policy { file, ..self.plan.policy(&self.global.settings) })?;
        let mut shares = self.pool().shares();
        let own = *shares.own.get_or_insert(made);
        self.own.get_or_init(|| own);
        drop(shares);
        if !std::ptr::eq(own, made) {
            made.close();
            self.global.zones.abandon(made);
        }
        Ok(own)
    }

    /// Takes and registers the reserve. It is a loan from the global zone if it can share a registration there, and
    /// else the permanent grains of the arena's own.
    pub(super) fn take_reserve(&self) -> Result<(), Error> {
        let fit = Fit { units: self.plan.reserve.div_ceil(UNIT), align: 1 };
        if fit.units == 0 {
            return Ok(());
        }
        let _no_fork = NoFork::new();
        let for_slabs = Fit { align: (LARGE_SLAB / UNIT).min(1 << fit.units.ilog2()), ..fit };
        if !(self.borrow(for_slabs)? || self.borrow(fit)?) {
            let own = self.own_zone()?;
            let growth =
                Growth { fit, wanted: fit.bytes(), offset: self.plan.fixed.map(|fixed| fixed.offset) };
            let mut mapped = own.grow_permanent(growth).map_err(Error::from);
            if mapped.as_ref().is_err_and(Error::is_shortage) {
                self.release_idle(Layout::new::<u8>(), true, Effort::Register);
                mapped = own.grow_permanent(growth).map_err(Error::from);
            }
            mapped?;
            // A device that is attached meanwhile leaves it unready.
            while own.lock().next_ready(0).is_none() {
                let Some(claim) = own.lock().claim(&Want::new(fit, Placing::Anywhere), Process::current())
                else {
                    break;
                };
                self.make_ready(&claim, Effort::Register)?;
            }
        }
        self.reserved.set(self.pool().shares().held());
        self.held.set(self.reserved.get());
        Ok(())
    }

    /// Tries to borrow the reserve from the global zone, and returns whether it could.
    fn borrow(&self, fit: Fit) -> Result<bool, Error> {
        // Outside the first region, a large one would keep a registration that the heap's blocks have left.
        let want = Want { kind: Kind::Loan, permanent: fit.bytes() > GRAIN, ..Want::new(fit, Placing::Tidy) };
        if self.pool().shares().host.is_none() {
            return Ok(false);
        }
        while !self.pool().borrow(&want) {
            let Ok(Some(claim)) = self.claim_as_guest(&want) else { return Ok(false) };
            self.make_ready(&claim, Effort::Register)?;
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::GIB;

    #[test]
    fn a_step_is_a_twelfth_and_suits_the_block() {
        let step = |held, block: usize| step(held, Fit { units: block / UNIT, align: 1 }, GIB);
        assert_eq!([0, 4 * MIB, 100 * MIB].map(|held| step(held, UNIT)), [GRAIN, 4 * MIB, 32 * MIB]);
        assert_eq!(step(768 * MIB, UNIT), 64 * MIB);
        assert_eq!(step(384 * MIB, 9 * MIB), 40 * MIB);
        assert_eq!(step(64 * GIB, UNIT), GIB);
        assert_eq!(step(0, 3 * GIB), 3 * GIB);
    }
}
