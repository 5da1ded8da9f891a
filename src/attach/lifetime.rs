//! The life of an attachment: from the first `attach` of its device to the drop of its last clone.
//!
//! It is in the registry for as long as it has any registration of the heap, so nothing that visits them all can
//! miss one.

use std::any::TypeId;
use std::ops::Range;
use std::sync::Arc;

use super::registry::{self, AnyTable, Listing, REGISTRY};
use super::slack::Slack;
use super::table::{KeyTable, Stage};
use super::terms::{Asker, Terms};
use super::withdraw::{Cause, Withdrawn};
use crate::device::Device;
use crate::device::ranges::{self, DeviceRange};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::fork::NoFork;
use crate::os::{Essential, back_off, notice};
use crate::pool::{Policy, Purpose, State};
use crate::registrar::{reentry, refusal};

const OTHER_TERMS: &str = "this device is attached already with other options, and it registers a byte only once. \
                           Attach it the same way each time, or detach it first.";

/// What the clones of an attachment share. Only they hold it, so the last of them deregisters then and there.
/// The registry holds just the table.
pub(super) struct Attached<D: Device> {
    pub(super) table: Arc<KeyTable<D>>,
    pub(super) serial: u64,
}

impl<D: Device> Attached<D> {
    /// Joins the attachment of the same device on the same terms, or else lists a new one. Unless it is lazy, the
    /// arenas are registered when this returns, and so is the first region if the program uses the heap itself.
    pub(super) fn find_or_make(global: &'static Global, device: D, terms: Terms) -> Result<Arc<Self>, Error> {
        reentry::refuse_if_in_device()?;
        let _essential = Essential::begin();
        let _no_fork = NoFork::new();
        let identity = device.identity().map(|identity| (TypeId::of::<D>(), identity));
        let numa_node = device.numa_node();
        let table = Arc::new(KeyTable::new(global, device, terms)?);
        let limits = table.registrar.limits;
        if !terms.lazy {
            refusal::check_rights(&table.registrar.name, limits, terms.access)?;
        }

        let mut registry = REGISTRY.lock();
        let same_device =
            registry.listings.iter().filter(|listing| identity.is_some() && listing.identity == identity);
        let has_our_terms =
            |listing: &&Listing| (listing.terms, listing.limits.arenas_only) == (terms, limits.arenas_only);
        if !limits.keyed && same_device.clone().any(|listing| !has_our_terms(&listing)) {
            return Err(Error::fixed(ErrorKind::InvalidInput, OTHER_TERMS));
        }
        let existing = same_device.filter(has_our_terms).find_map(|listing| listing.attached.upgrade());
        let attached = match existing.and_then(|attached| attached.downcast().ok()) {
            Some(attached) => attached,
            None => {
                let (serial, registrar) = (registry.next_serial, &table.registrar);
                let attached = Arc::new(Self { table: table.clone(), serial });
                registry.next_serial += 1;
                registry.listings.push(Listing {
                    serial,
                    identity,
                    terms,
                    limits,
                    numa_node,
                    name: registrar.name.clone(),
                    counters: registrar.counters.clone(),
                    attached: Arc::<Self>::downgrade(&attached),
                    table: table.clone(),
                });
                attached
            }
        };
        drop(registry);
        drop(table);

        // Also for an existing attachment, since the thread that made it may still be at this.
        registry::visit(|listing| {
            if listing.serial == attached.serial { register_ahead(global, listing) } else { Ok(()) }
        })?;
        Ok(attached)
    }

    /// Ends every registration of the heap, and leaves the registry. A second call finds nothing to do.
    pub(super) fn close(&self) -> Result<(), Error> {
        let _essential = Essential::begin();
        let _no_fork = NoFork::new();
        if self.table.registrar.check_process().is_err() {
            return Ok(());
        }
        // It stays listed meanwhile, so that an arena that closes or is revoked waits for these registrations too.
        let unlist = UnlistOnDrop(self.serial);
        let result = self.table.withdraw(Cause::Detach).result.and(ranges::detach(self.serial));
        drop(unlist);
        // The device is dropped by the thread that detaches it, unless that thread would wait for itself.
        let mut attempt = 0;
        while Arc::strong_count(&self.table) > 1 && !registry::is_visiting() && !reentry::is_in_device() {
            back_off(&mut attempt);
        }
        result
    }
}

/// Registers what a new attachment should have before anyone asks for it.
fn register_ahead(global: &'static Global, listing: &Listing) -> Result<(), Error> {
    if listing.registers_ahead(Purpose::Local) && global.is_wanted() {
        global.first_region()?;
        listing.register(global.main.zone, Asker::Attach, State::next_permanent)?;
    }
    for zone in global.zones.all() {
        let Policy { purpose, stable, .. } = zone.lock().policy;
        if listing.registers_ahead(purpose) && stable.is_none_or(|stable| stable.process.is_current()) {
            listing.register(zone, Asker::Attach, State::next_ready)?;
        }
    }
    Ok(())
}

/// Takes an attachment off the list when it is dropped, even if the device has panicked.
struct UnlistOnDrop(u64);

impl Drop for UnlistOnDrop {
    fn drop(&mut self) {
        let mut registry = REGISTRY.lock();
        let position = registry.listings.iter().position(|listing| listing.serial == self.0);
        let listing = position.map(|position| registry.listings.remove(position));
        drop(registry);
        drop(listing);
    }
}

impl<D: Device> Drop for Attached<D> {
    fn drop(&mut self) {
        if let Err(error) = self.close() {
            notice::once!(Other, "{error}");
        }
    }
}

impl<D: Device> AnyTable for KeyTable<D> {
    fn cover_range(&self, range: &Range<usize>, asker: Asker) -> Result<Option<Range<usize>>, Error> {
        Ok(self.cover(range, asker)?.map(|covered| covered.grains))
    }

    fn withdraw_for(&self, cause: Cause) -> Withdrawn {
        self.withdraw(cause)
    }

    fn register_range(&self, memory: &DeviceRange, serial: u64) -> Result<(), Error> {
        memory.register_once(serial, |range, access| {
            // SAFETY: a `DeviceRange` keeps its memory until its keys have ended, and may be given these rights.
            Ok(Box::new(unsafe { self.registrar.register(range, access) }?))
        })
    }

    fn is_busy(&self) -> bool {
        self.registrar.is_busy()
            || self.records.lock().list.iter().any(|it| !matches!(it.stage, Stage::Live(..)))
    }

    fn slack(&self) -> Slack {
        Slack::of(self)
    }

    fn disown(&self) {
        for (_, slot) in self.slots.entries() {
            slot.clear();
        }
    }
}
