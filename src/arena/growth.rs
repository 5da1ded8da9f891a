//! Finding an arena more memory, and having it registered before any buffer is put there.
//!
//! No lock is held meanwhile. A thread *claims* the place where its block would go, has that made ready, and
//! then takes as usual. So threads that need different memory do not wait for each other.

use std::alloc::Layout;

use super::list;
use super::store::Store;
use crate::attach::{self, Asker, Cause};
use crate::error::Error;
use crate::os::fork::{NoFork, Process};
use crate::os::{Essential, UPKEEP};
use crate::pool::{Claim, Class, Fit, Growth, Placing, Policy, UNIT, Urgency, Want, Zone};
use crate::prefault;
use crate::registrar::reentry;
use crate::size::MIB;
use crate::space::{Failure, GRAIN};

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
    /// The class whose slabs serve a layout. Blocks of a page or more lose little as extents, and a slab of
    /// them could fill a small arena.
    #[inline]
    pub(super) fn class_for(&self, layout: Layout) -> Option<Class> {
        let suits_slab = |class: &Class| class.size() < UNIT || class.slab_size() <= self.plan.limit / 16;
        Class::of(layout.size(), layout.align())
            .filter(|class| suits_slab(class) && self.plan.block_size.is_none())
    }

    /// The extent that a layout needs next: a slab, or else one of its own. `None` if the limit allows neither.
    pub(super) fn want_for(&self, layout: Layout, placing: Placing) -> Option<Want> {
        let slab = self.class_for(layout).map(|class| Want::slab(class, placing));
        let shares = self.pool().shares();
        slab.into_iter()
            .chain([Want::new(self.plan.fit(layout), placing)])
            .find(|want| shares.allows(want.fit))
    }

    /// Whether the limit lets the arena grow for `fit`, once it has released `releasable` bytes.
    fn may_grow(&self, fit: Fit, releasable: usize) -> bool {
        let shares = self.pool().shares();
        if self.host.is_some() {
            return shares.host_for(fit).is_some();
        }
        // What a file grows by joins its free end.
        let needed = if self.file.is_some() { UNIT } else { fit.bytes() };
        !self.plan.is_stable()
            && needed <= self.plan.limit.saturating_sub(shares.held().saturating_sub(releasable))
    }

    /// The bytes in empty grains of the arena's own, other than its reserve.
    fn releasable(&self) -> usize {
        self.own.get().filter(|own| own.has_grown()).map_or(0, |own| own.lock().empty_beyond_permanent())
    }

    /// Whether [`grow`](Self::grow) has anything to try.
    pub(super) fn could_grow(&self, layout: Layout) -> bool {
        let Some(want) = self.want_for(layout, Placing::Anywhere) else { return false };
        let has_unready_room = self.pool().shares().zones_have_room_for(&want);
        has_unready_room || self.may_grow(want.fit, self.releasable())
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
            if !std::mem::replace(&mut has_released, true) {
                self.shards.give_back_pieces();
                self.release_idle(layout, failure.take().is_some(), effort);
                continue;
            }
            if std::mem::replace(&mut placing, Placing::Anywhere) == Placing::Anywhere {
                break;
            }
        }
        // Upkeep may have had free memory out of the zone, so look once more when it has put that back.
        self.zones().for_each(|zone| drop(zone.reshape()));
        match (take(Placing::Anywhere), failure) {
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
    pub(super) fn release_idle(&self, layout: Layout, is_shortage: bool, effort: Effort) {
        let may_deregister = effort != Effort::NoDevice && !reentry::is_in_device();
        if is_shortage {
            return list::release_all_idle(self.global, may_deregister);
        }
        let helps = |want: Want| self.may_grow(want.fit, self.releasable());
        let Some(own) = self.own.get().filter(|_| self.want_for(layout, Placing::Tidy).is_some_and(helps))
        else {
            return;
        };
        if may_deregister {
            attach::withdraw(Cause::TrimZone(own));
        }
        own.release(Urgency::All);
    }

    /// Has one place registered on the arena's attachments, so that blocks may be put there.
    /// Returns `false` if there is none within the limit.
    pub(super) fn prepare(&self, want: &Want, effort: Effort) -> Result<bool, Error> {
        let _no_fork = NoFork::new();
        let Some(claim) = self.claim(want).map_err(|it| self.global.explain(it, want.fit.bytes()))? else {
            return Ok(false);
        };
        let (zone, claimed) = (claim.pin().zone(), self.global.space().grains_of(&claim.range));
        let state = zone.lock();
        let ahead = if state.permanent_grains().contains(&claimed.start) {
            state.permanent_grains()
        } else if self.host.is_some() {
            claimed.clone()
        } else {
            claimed.start..claimed.end.max(claimed.start + LEAST_STEP / GRAIN)
        };
        let range = state.addresses(claimed);
        drop(state);
        self.held.set(self.pool().shares().held());
        attach::make_ready(&claim, &self.plan.audience, ahead, |access| match effort {
            Effort::NoDevice => Asker::TryLocate,
            _ => Asker::Arena { access, may_wait: effort != Effort::NoWaiting },
        })?;
        if effort == Effort::FaultIn {
            prefault::prepare(range, claim.pin().pages());
        }
        Ok(true)
    }

    /// Claims a place for `want`, after growing a zone if the limit allows. `None` means that there is no such place.
    /// A zone grows only for a tidy place that need not be permanent.
    fn claim(&self, want: &Want) -> Result<Option<Claim>, Failure> {
        let zone = match self.host {
            Some(_) if !self.may_grow(want.fit, 0) => return Ok(None),
            Some(host) => host,
            None => self.own_zone()?,
        };
        let (claim, grows) =
            (|| zone.lock().claim(want, Process::current()), want.is_tidy() && !want.permanent);
        if std::ptr::eq(zone, self.global.main.zone) {
            self.global.first_region()?;
            return if grows {
                self.global.grow_and_take(&self.global.main, want.fit, |_| claim()).map(Some)
            } else {
                Ok(claim())
            };
        }
        let reshaping = zone.reshape();
        loop {
            let claim = claim();
            if claim.is_some() || !grows || !self.may_grow(want.fit, 0) {
                return Ok(claim);
            }
            let wanted = step(zone.held(), want.fit, self.global.settings.largest_region);
            let held = self.pool().shares().held();
            let wanted = wanted.min(self.plan.limit.saturating_sub(held) / GRAIN * GRAIN);
            // A file keeps its pages, so it takes at once all that is surely missing, and none if they cannot be had.
            let missing = want.fit.units.saturating_sub(held.saturating_sub(self.pool().taken()) / UNIT);
            let fit = if self.file.is_some() { Fit { units: missing.max(1), align: 1 } } else { want.fit };
            match zone.grow(&reshaping, Growth { fit, wanted, offset: None }) {
                Err(Failure::Addresses { .. }) if self.file.is_some() => return Ok(None),
                grown => grown?,
            }
        }
    }

    /// The arena's own zone, which is made at the first call. If two threads make one, the loser's is dropped.
    pub(super) fn own_zone(&self) -> Result<&'static Zone, Failure> {
        if let Some(own) = self.own.get() {
            return Ok(own);
        }
        let file = self.file.as_ref().map(|file| file.backing);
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
