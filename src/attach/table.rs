//! One attachment's registrations of the heap, and the table of their keys.
//!
//! A registration is a run of grains. It is on the list from before the device is asked for it until after
//! the device has let go, and the lock is never held across either call. So a slow registration holds up
//! only the threads that need those very grains.
//!
//! ```text
//! (none) -> Registering -> Live -> Deregistering -> (none)
//! ```

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::slot::Slot;
use super::terms::Terms;
use crate::device::{Access, Device};
use crate::error::Error;
use crate::global::Global;
use crate::os::{List, Lock, Sparse, Zeroable};
use crate::pool::{State, Zone};
use crate::registrar::{Registrar, Registration, reentry};
use crate::space::{Failure, GRAIN};

// SAFETY: all zeros is a clear slot: its end is 0, and its key is a `MaybeUninit`.
unsafe impl<K> Zeroable for Slot<K> {}

pub(super) struct KeyTable<D: Device> {
    pub(super) global: &'static Global,
    pub(super) registrar: Arc<Registrar<D>>,
    pub(super) terms: Terms,
    /// Whether `reserve` has ever been called. Relaxed: it only delays the end of an idle registration.
    pub(super) has_reserved: AtomicBool,
    /// By grain. Written under the lock on `records`.
    pub(super) slots: Sparse<Slot<D::Key>>,
    /// A zone's lock may be taken inside this one.
    pub(super) records: Lock<Records<D>>,
}

pub(super) struct Records<D: Device> {
    /// In order of their ids.
    pub(super) list: List<Record<D>>,
    pub(super) next_id: u64,
    /// The attachment has lost its last handle.
    pub(super) is_closed: bool,
}

/// One registration of the heap, at any stage.
pub(super) struct Record<D: Device> {
    pub(super) id: u64,
    pub(super) zone: &'static Zone,
    pub(super) grains: Range<usize>,
    /// If it is for part of a block that is too large to register whole, that block's grains.
    pub(super) part_of: Option<Range<usize>>,
    pub(super) access: Access,
    pub(super) stage: Stage<D>,
}

pub(super) enum Stage<D: Device> {
    Registering,
    /// Since this time, in milliseconds.
    Live(Registration<D>, u64),
    Deregistering,
}

impl<D: Device> Record<D> {
    /// Whether a revocation is about to end it.
    pub(super) fn is_revoked(&self, zone: &State) -> bool {
        zone.is_revoked() && self.access.is_remote()
    }
}

impl<D: Device> Records<D> {
    /// The place of the first record whose id is `id` or more.
    pub(super) fn position(&self, id: u64) -> usize {
        self.list.partition_point(|record| record.id < id)
    }
}

impl<D: Device> KeyTable<D> {
    pub(super) fn new(global: &'static Global, device: D, terms: Terms) -> Result<Self, Error> {
        let slots = Sparse::new(global.space().size() / GRAIN).map_err(Failure::SideTables)?;
        let records = Lock::new(Records { list: List::new(), next_id: 0, is_closed: false });
        Ok(Self {
            global,
            registrar: Registrar::new(device, global.tables),
            terms,
            has_reserved: false.into(),
            slots,
            records,
        })
    }

    pub(super) fn clear_slots(&self, grains: Range<usize>) {
        for slot in grains.filter_map(|grain| self.slots.get(grain)) {
            slot.clear();
        }
    }
}

/// A device call for one record. Unless it is [kept](Self::keep), the record goes when this does, even if the
/// device has panicked.
pub(super) struct DeviceCall<'a, D: Device> {
    table: &'a KeyTable<D>,
    id: Option<u64>,
    was_in_device: bool,
}

impl<'a, D: Device> DeviceCall<'a, D> {
    pub(super) fn begin(table: &'a KeyTable<D>, id: u64) -> Self {
        Self { table, id: Some(id), was_in_device: reentry::replace_in_device(true) }
    }

    pub(super) fn keep(mut self) {
        self.id = None;
    }
}

impl<D: Device> Drop for DeviceCall<'_, D> {
    fn drop(&mut self) {
        reentry::replace_in_device(self.was_in_device);
        // If the device has forked and this is the child, the lock may be another thread's.
        if let Some(id) = self.id
            && self.table.registrar.check_process().is_ok()
        {
            let mut records = self.table.records.lock();
            let position = records.position(id);
            let record = records.list.remove(position);
            debug_assert!(record.id == id && !matches!(record.stage, Stage::Live(..)));
        }
    }
}
