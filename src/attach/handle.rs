//! The life of an attachment: from the first `attach` of its device to the drop of its last clone.

use std::any::TypeId;
use std::sync::Arc;

use super::Terms;
use super::cover::Asker;
use super::registry::{self, Entry, REGISTRY};
use super::table::{self, KeyTable};
use super::withdraw::Cause;
use crate::device::Device;
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::fork::NoFork;
use crate::os::{Essential, back_off, notice};
use crate::pool::{Purpose, Zone};

/// Only users hold this, so the last of them deregisters then and there. The registry holds the table.
pub(super) struct Handle<D: Device> {
    pub(super) table: Arc<KeyTable<D>>,
    pub(super) serial: u64,
}

impl<D: Device> Handle<D> {
    pub(super) fn find_or_make(global: &'static Global, device: D, terms: Terms) -> Result<Arc<Self>, Error> {
        table::refuse_if_in_device()?;
        let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
        let identity = device.identity().map(|identity| (TypeId::of::<D>(), identity));
        let table = Arc::new(KeyTable::new(global, device, terms)?);

        let mut registry = REGISTRY.lock();
        let is_same =
            |entry: &&Entry| identity.is_some() && (entry.identity, entry.terms) == (identity, terms);
        let existing = registry.entries.iter().filter(is_same).find_map(|entry| entry.handle.upgrade());
        let handle = match existing.and_then(|handle| handle.downcast().ok()) {
            Some(handle) => handle,
            None => {
                let (serial, registrar) = (registry.next_serial, &table.registrar);
                let handle = Arc::new(Self { table: table.clone(), serial });
                registry.next_serial += 1;
                registry.entries.push(Entry {
                    serial,
                    identity,
                    terms,
                    name: registrar.name.clone(),
                    counters: registrar.counters.clone(),
                    handle: Arc::<Self>::downgrade(&handle),
                    member: table.clone(),
                });
                handle
            }
        };
        drop(registry);
        drop(table);

        // Also for an existing handle, since the thread that made it may still be at this.
        if !terms.lazy {
            handle.register_ahead(global.first_region()?.range.clone())?;
            global.tables.zones.all().try_for_each(|zone| handle.register_for_arenas(zone))?;
        }
        Ok(handle)
    }

    /// Returns the grain after the registration's last, or `None` if the range has just been given back.
    fn register_ahead(&self, range: std::ops::Range<usize>) -> Result<Option<usize>, Error> {
        match self.table.cover(&range, Asker::Attach) {
            Err(error) if matches!(error.kind(), ErrorKind::NotInHeap | ErrorKind::NotRegistered) => Ok(None),
            covered => Ok(covered?.map(|covered| covered.grains.end)),
        }
    }

    /// Registers the grains of a zone that local arenas take from.
    fn register_for_arenas(&self, zone: &Zone) -> Result<(), Error> {
        let mut from = 0;
        loop {
            let state = zone.lock();
            let is_local = matches!(state.profile.purpose, Purpose::Local | Purpose::Placed);
            let Some(grain) = state.next_ready(from).filter(|_| is_local) else { return Ok(()) };
            let range = state.blocks_of(grain);
            drop(state);
            // A block that straddles the end of that registration needs one more.
            from = self.register_ahead(range)?.map_or(0, |end| end - 1).max(grain + 1);
        }
    }

    pub(super) fn close(&self) -> Result<(), Error> {
        let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
        if self.table.registrar.check_process().is_err() {
            return Ok(());
        }
        // It stays listed meanwhile, so that an arena that closes or is revoked waits for these registrations too.
        let listing = Listing(self.serial);
        let (_, result) = self.table.withdraw(Cause::Detach);
        drop(listing);
        // The device is dropped by the thread that detaches it, unless that thread would wait for itself.
        let mut attempt = 0;
        while Arc::strong_count(&self.table) > 1 && !registry::is_visiting() && !table::is_in_device() {
            back_off(&mut attempt);
        }
        result
    }
}

/// Takes an attachment off the list when it is dropped, even if the device has panicked.
struct Listing(u64);

impl Drop for Listing {
    fn drop(&mut self) {
        let mut registry = REGISTRY.lock();
        let position = registry.entries.iter().position(|entry| entry.serial == self.0);
        let entry = position.map(|position| registry.entries.remove(position));
        drop(registry);
        drop(entry);
    }
}

impl<D: Device> Drop for Handle<D> {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            notice::once!(Other, "{error}");
        }
    }
}
