//! The life of an attachment: from the first `attach` of its device to the drop of its last clone.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::ledger::Ledger;
use super::registrar::Registrar;
use super::registry::{Entry, Member, Session, Terms};
use crate::device::Device;
use crate::error::Error;
use crate::global::Global;
use crate::os::notice;

/// Only users hold this, so the last of them deregisters then and there. The registry holds the ledger.
pub(super) struct Handle<D: Device> {
    pub(super) global: &'static Global,
    pub(super) ledger: Arc<Ledger<D>>,
    pub(super) terms: Terms,
    pub(super) serial: u64,
}

impl<D: Device> Handle<D> {
    pub(super) fn find_or_make(global: &'static Global, device: D, terms: Terms) -> Result<Arc<Self>, Error> {
        static SERIALS: AtomicU64 = AtomicU64::new(0);
        let identity = device.identity();
        let session = Session::enter()?;
        let same = |entry: &Entry| identity.is_some() && (entry.identity, entry.terms) == (identity, terms);
        let existing = session
            .entries()
            .into_iter()
            .filter(same)
            .find_map(|entry| entry.handle.upgrade()?.downcast().ok());
        if let Some(handle) = existing {
            return Ok(handle);
        }

        let ledger = Arc::new(Ledger::new(Registrar::new(device, global.space()))?);
        let handle =
            Arc::new(Self { global, ledger: ledger.clone(), terms, serial: SERIALS.fetch_add(1, Relaxed) });
        if !terms.lazy
            && let Some(pin) = global.first_region()?.pin()
        {
            ledger.admit(&session, pin, terms.access)?;
        }
        session.enrol(Entry {
            serial: handle.serial,
            identity,
            terms,
            name: ledger.registrar.name.clone(),
            counters: ledger.registrar.counters.clone(),
            handle: Arc::<Self>::downgrade(&handle),
            member: ledger,
        })?;
        Ok(handle)
    }

    pub(super) fn close(&self) -> Result<(), Error> {
        let session = Session::join();
        session.strike(self.serial);
        self.ledger.withdraw_all(&session)
    }
}

impl<D: Device> Drop for Handle<D> {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            notice::once!(Other, "{error}");
        }
    }
}
