//! One attachment's registrations of whole regions, and the table of their keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::registrar::{Registrar, Registration};
use super::registry::{Member, Session};
use super::slot::Slot;
use super::{prefault, refusal};
use crate::device::{Access, Device};
use crate::error::Error;
use crate::os::{Lock, Table, Zeroable};
use crate::space::{Failure, Pin, REGIONS};

// SAFETY: an empty range, and a key that need not be valid.
unsafe impl<K> Zeroable for Slot<K> {}

pub(super) struct Ledger<D: Device> {
    pub(super) registrar: Arc<Registrar<D>>,
    /// By region number.
    pub(super) slots: Table<Slot<D::Key>>,
    /// By region number. Locked only in a session, and never across a device call.
    registrations: Lock<BTreeMap<usize, Registration<D>>>,
}

impl<D: Device> Ledger<D> {
    pub(super) fn new(registrar: Arc<Registrar<D>>) -> Result<Self, Error> {
        let slots = Table::new(REGIONS).map_err(Failure::SideTables)?;
        Ok(Self { registrar, slots, registrations: Lock::default() })
    }

    /// Deregisters every region, and returns the first failure.
    pub(super) fn withdraw_all(&self, _: &Session) -> Result<(), Error> {
        let all = std::mem::take(&mut *self.registrations.lock());
        all.keys().for_each(|&number| self.slots[number].clear());
        all.into_values().map(|mut registration| registration.end()).fold(Ok(()), Result::and)
    }
}

impl<D: Device> Member for Ledger<D> {
    fn admit(&self, _: &Session, pin: Pin, access: Access) -> Result<(), Error> {
        let region = pin.region();
        let (slot, range) = (&self.slots[region.number()], region.range());
        if !slot.is_clear() {
            return Ok(());
        }
        let limits = self.registrar.limits;
        // A registration that is going to fail should not first make the whole region resident.
        if limits.pins && range.len() <= limits.max_len && refusal::over_memlock(range.len()).is_none() {
            prefault::prepare(region);
        }
        // SAFETY: the pin keeps the pages there. Remote access comes only from an exposed arena, whose
        // buffers are never plain slices, or from an `unsafe` attach.
        let registration = unsafe { self.registrar.register_pinned(range.clone(), access, Some(pin)) }?;
        let key = registration.key;
        self.registrations.lock().insert(region.number(), registration);
        // SAFETY: the slot was clear, and only one thread at a time has a session.
        unsafe { slot.publish(key, self.registrar.space.map().grains(range)) };
        Ok(())
    }

    fn withdraw(&self, _: &Session, region: usize) {
        let registration = self.registrations.lock().remove(&region);
        registration.inspect(|_| self.slots[region].clear());
    }

    fn disown(&self) {
        self.slots.as_slice().iter().filter(|slot| !slot.is_clear()).for_each(Slot::clear);
    }
}
