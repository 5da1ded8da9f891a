//! Finding an arena more memory: a loan from the first region, or a region of its own, registered.

use std::alloc::Layout;
use std::sync::Arc;

use super::block::Block;
use super::roster;
use super::store::Store;
use crate::attach::{self, Audience, Session};
use crate::error::Error;
use crate::os::UPKEEP;
use crate::pool::{Fit, LARGE_SLAB, Memory, Patience, Tenure, UNIT};
use crate::settings::Pages;
use crate::space::{GRAIN, Purpose, Request};

/// What the builder settled on.
#[derive(Clone)]
pub(super) struct Plan {
    pub(super) name: Arc<str>,
    pub(super) reserve: usize,
    pub(super) limit: usize,
    pub(super) pages: Option<Pages>,
    pub(super) numa_node: Option<u32>,
    pub(super) fixed: Option<Fixed>,
    pub(super) audience: Audience,
}

#[derive(Clone, Copy)]
pub(super) struct Fixed {
    pub(super) offset: usize,
    pub(super) size: usize,
}

/// Growth on behalf of `async` callers, one thread at a time.
#[derive(Default)]
pub(super) struct Background {
    pub(super) is_running: bool,
    /// How many times it has finished.
    pub(super) rounds: u64,
    /// The last failure: its round, the units that it sought, and why.
    pub(super) failure: Option<(u64, usize, Error)>,
}

impl Plan {
    /// Whether any memory of the heap's would do.
    fn is_local(&self) -> bool {
        matches!(self.audience, Audience::Everyone)
            && self.pages.is_none()
            && self.numa_node.is_none()
            && self.fixed.is_none()
    }

    /// What it grows in multiples of. A small arena takes small steps, since a block that is
    /// large beside its limit must fit in what is left.
    fn quantum(&self) -> usize {
        1 << (self.limit / 8).clamp(LARGE_SLAB / 4, GRAIN).ilog2()
    }
}

/// A sixteenth of what is held, stretched until blocks of `block` bytes waste little of it.
fn step(held: usize, block: usize, quantum: usize, largest: usize) -> usize {
    let least = (held / 16).min(largest).max(block).next_multiple_of(quantum);
    (least..=largest).step_by(quantum).find(|step| step % block <= step / 16).unwrap_or(least)
}

impl Store {
    /// No block straddles the reserve and what the arena grows by.
    pub(super) fn largest_block(&self) -> usize {
        let (reserved, limit) = (self.reserved.get(), self.plan.limit);
        reserved.max(limit.saturating_sub(reserved)).min(limit) / UNIT * UNIT
    }

    /// Whether the limit lets the arena grow by `fit`, once it has released `releasable` bytes.
    pub(super) fn has_room(&self, fit: Fit, releasable: usize) -> bool {
        let within = |bytes: usize| fit.bytes() <= self.plan.limit.saturating_sub(bytes);
        self.plan.fixed.is_none()
            && within(self.pool.taken())
            && within(self.pool.held().saturating_sub(releasable))
    }

    /// `None` means that the limit is in the way.
    pub(super) fn grow_and_take(self: &Arc<Self>, layout: Layout) -> Result<Option<Block>, Error> {
        let session = Session::enter()?;
        loop {
            if let Some(block) = self.take(layout) {
                return Ok(Some(block));
            }
            if !self.grow(&session, Fit::block(layout), false)? {
                let _no_purge = self.pool.reshaping.lock();
                return Ok(self.take(layout));
            }
        }
    }

    /// Adds a span that `fit` fits in, giving up empty ones if that is what it takes. Returns
    /// `false` if the limit is in the way.
    pub(super) fn grow(self: &Arc<Self>, session: &Session, fit: Fit, fault_in: bool) -> Result<bool, Error> {
        let attempt = || {
            let (held, largest) = (self.pool.held(), self.global.settings.largest_region);
            let wanted =
                step(held, fit.bytes().min(self.global.space().size()), self.plan.quantum(), largest)
                    .min(self.plan.limit.saturating_sub(held));
            self.has_room(fit, 0)
                .then(|| self.add(session, fit, wanted, Tenure::Transient, fault_in))
                .transpose()
        };
        let mut added = attempt();
        if matches!(added, Ok(None)) && self.pool.releasable() != 0 {
            session.release_empty(self.global, &self.pool, Patience::None);
            added = attempt();
        }
        // Any pool's idle memory may be what has the heap, the memlock limit or the device full.
        if added.as_ref().is_err_and(Error::is_shortage) {
            roster::tend_all(Patience::None);
            session.release_empty(self.global, &self.global.pool, Patience::None);
            added = attempt();
        }
        added.map(|added| added.is_some())
    }

    pub(super) fn take_reserve(self: &Arc<Self>) -> Result<(), Error> {
        let fit = Fit { units: self.plan.reserve.div_ceil(UNIT), align: 1 };
        if fit.units != 0 {
            self.add(&Session::enter()?, fit, fit.bytes(), Tenure::Reserved, false)?;
            self.reserved.set(self.pool.held());
        }
        Ok(())
    }

    fn add(
        self: &Arc<Self>,
        session: &Session,
        fit: Fit,
        wanted: usize,
        tenure: Tenure,
        fault_in: bool,
    ) -> Result<(), Error> {
        // Scraps of the first region would make many small spans, so they are the last resort.
        let memory = match self.borrow(fit, wanted, wanted / 4) {
            Some(loan) => loan,
            None => self
                .open_region(session, fit, wanted)
                .or_else(|error| self.borrow(fit, wanted / 8, 0).ok_or(error))?,
        };
        if fault_in {
            attach::populate(memory.range());
        }
        // SAFETY: the memory is new to us, and no other pool hands it out.
        let added = unsafe { self.pool.add(&memory, tenure, Arc::as_ptr(self).expose_provenance()) };
        // SAFETY: the pool did not take it.
        added.inspect_err(|_| unsafe { session.release(self.global, memory) })?;
        self.held.set(self.pool.held());
        // Whoever asked for it may no longer want it.
        UPKEEP.raise();
        Ok(())
    }

    /// Shares the first region, and so its registration: `most` bytes, or else half, down to `least`.
    fn borrow(&self, fit: Fit, most: usize, least: usize) -> Option<Memory> {
        self.plan.is_local().then(|| self.global.first_region().ok())??;
        let _no_purge = self.global.pool.reshaping.lock();
        let least = least.max(fit.bytes());
        let halves =
            std::iter::successors(Some(most), |bytes| Some(bytes / 2)).take_while(|&bytes| bytes > least);
        let lend = |bytes: usize| {
            // Aligned for slabs if it can be.
            let aligns = [LARGE_SLAB.min(1 << bytes.ilog2()), 0].map(|align| align.max(fit.align_bytes()));
            aligns.into_iter().find_map(|align| self.global.pool.lend(bytes, align))
        };
        halves.chain([least]).find_map(lend).map(Memory::Loan)
    }

    fn open_region(&self, session: &Session, fit: Fit, wanted: usize) -> Result<Memory, Error> {
        let (plan, settings) = (&self.plan, &self.global.settings);
        let mut request = Request {
            least: fit.bytes(),
            wanted: wanted / GRAIN * GRAIN,
            align: fit.align_bytes(),
            offset: plan.fixed.map(|fixed| fixed.offset),
            pages: plan.pages.unwrap_or(settings.pages),
            numa_node: plan.numa_node.or(settings.numa_node),
            purpose: if plan.is_local() { Purpose::LocalArena } else { Purpose::ApartArena },
        };
        loop {
            let region = self.pool.tables.create_region(request)?;
            let Err(error) = session.admit(region, &plan.audience) else { return Ok(Memory::Region(region)) };
            let tried = region.range().len();
            // SAFETY: no pool has had it.
            unsafe { session.release(self.global, Memory::Region(region)) };
            // A device that is near a limit may take a smaller one.
            if request.wanted <= request.least.next_multiple_of(GRAIN) {
                return Err(error);
            }
            request.wanted = request.wanted.min(tried) / 2;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::{GIB, MIB};

    #[test]
    fn a_step_is_a_sixteenth_and_suits_the_block() {
        assert_eq!(step(0, UNIT, GRAIN, GIB), GRAIN);
        assert_eq!(step(320 * MIB, UNIT, GRAIN, GIB), 20 * MIB);
        assert_eq!(step(0, 3 * MIB, GRAIN, GIB), 6 * MIB);
        assert_eq!(step(64 * GIB, UNIT, GRAIN, GIB), GIB);
        assert_eq!(step(0, 3 * GIB, GRAIN, GIB), 3 * GIB);
    }
}
