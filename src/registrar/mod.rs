//! One device, and every call to it: pinning first, counting, and explaining a refusal.
//!
//! The heap's grains are pinned from before the device registers them until it has let go. If it never does,
//! they stay pinned. Attachments, the cache, grants and views all register through this.

mod counters;
pub(crate) mod exact;
pub(crate) mod hiding;
mod quarantine;
pub(crate) mod reentry;
pub(crate) mod refusal;

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use crate::device::ranges::{self, Kind};
use crate::device::verbs::library::Library;
use crate::device::{Access, Device, Limits};
use crate::error::{Error, ErrorKind};
use crate::os::fork::{NoFork, Process};
use crate::os::{Essential, back_off, memory, notice};
use crate::pool::{Pin, Tables};
pub(crate) use counters::{Counters, TOTALS};
use quarantine::Quarantine;

pub(crate) struct Registrar<D: Device> {
    /// A forked child must not drop it: that would destroy the parent's objects in the kernel.
    device: ManuallyDrop<D>,
    pub(crate) name: Arc<str>,
    pub(crate) limits: Limits,
    pub(crate) counters: Arc<Counters>,
    /// The registrations and windows that give peers any right. Relaxed: it is exact only for the last
    /// handle, which the count of handles orders after all the others.
    pub(crate) open_to_peers: AtomicUsize,
    /// Why the device first refused to end one of those.
    pub(crate) left_open: OnceLock<Error>,
    quarantine: Quarantine<D>,
    tables: &'static Tables,
    /// The threads that are in the device's `register`.
    registering: AtomicUsize,
    /// Whether its registrations may go through libibverbs, which may hide them from children.
    may_hide: bool,
    process: Process,
}

impl<D: Device> Registrar<D> {
    pub(crate) fn new(device: D, tables: &'static Tables) -> Arc<Self> {
        let limits = device.limits();
        Arc::new(Self {
            name: device.name().into(),
            limits,
            may_hide: limits.may_use_libibverbs && Library::is_loaded(),
            quarantine: Quarantine::of(&device),
            device: ManuallyDrop::new(device),
            counters: Arc::default(),
            open_to_peers: AtomicUsize::new(0),
            left_open: OnceLock::new(),
            tables,
            registering: AtomicUsize::new(0),
            process: Process::current(),
        })
    }

    pub(crate) fn device(&self) -> &D {
        &self.device
    }

    /// Whether any thread is in the device's `register`.
    pub(crate) fn is_busy(&self) -> bool {
        self.registering.load(Relaxed) != 0
    }

    fn call_device<T>(&self, range: &Range<usize>, call: impl FnOnce() -> T) -> T {
        if self.may_hide { hiding::keeping_visible(range, call) } else { call() }
    }

    fn count_failure(&self) {
        self.counters.failed.fetch_add(1, Relaxed);
        TOTALS.failed.fetch_add(1, Relaxed);
    }

    /// Fails in a forked child.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<(), Error> {
        const FORKED: &str =
            "this attachment belongs to the parent of this forked process. Open the device and attach again.";
        if self.process.is_current() { Ok(()) } else { Err(Error::fixed(ErrorKind::Forked, FORKED)) }
    }

    /// Registers any memory. If it is the heap's, its grains stay pinned meanwhile.
    ///
    /// # Safety
    /// The range is mapped and not empty, and the caller may grant `access` to it. The key is used
    /// only while the same pages are there.
    pub(crate) unsafe fn register(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
    ) -> Result<Registration<D>, Error> {
        let _no_fork = NoFork::new();
        self.check_process()?;
        let space = &self.tables.space;
        let is_in_heap = range.start < space.base() + space.size() && space.base() < range.end;
        let pin = if is_in_heap { Some(self.pin(&range)?) } else { None };
        // SAFETY: the caller gives a mapped range on which it may grant `access`, and heap memory now has its pin.
        unsafe { self.register_pinned(range, access, pin) }
    }

    /// Pins the grains of a range of the heap, waiting while they cannot be pinned.
    fn pin(&self, range: &Range<usize>) -> Result<Pin, Error> {
        let mut attempt = 0;
        loop {
            let outside = |begins_inside| Error::not_in_heap(range.start, range.len(), begins_inside);
            let mut zone = self.tables.lock_zone_at(range.start).ok_or(outside(false))?;
            zone.block_grains(range).ok_or(outside(true))?;
            if let Some(pin) = zone.pin(self.tables.space.grains_of(range), false, self.process) {
                return Ok(pin);
            }
            drop(zone);
            back_off(&mut attempt);
        }
    }

    /// Registers memory that is pinned already, if it is the heap's.
    ///
    /// # Safety
    /// As for `register`. If the range is the heap's, `pin` is on its grains.
    pub(crate) unsafe fn register_pinned(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
        pin: Option<Pin>,
    ) -> Result<Registration<D>, Error> {
        refusal::check_rights(&self.name, self.limits, access)?;
        let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
        if access.is_remote() && self.limits.ends_keys {
            // SAFETY: the caller's promises are passed on.
            unsafe { self.register_for_peers(range, access, pin) }
        } else {
            // SAFETY: likewise.
            unsafe { self.register_once(range, access, pin) }
        }
    }

    /// Calls the device, and counts the outcome.
    ///
    /// # Safety
    /// As for `register_pinned`, except that a key which is never used needs no pin. The caller holds a `NoFork`.
    pub(crate) unsafe fn register_once(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
        pin: Option<Pin>,
    ) -> Result<Registration<D>, Error> {
        if let Err(error) =
            refusal::check_limits(&self.name, self.limits, &self.counters, range.len(), pin.is_some())
        {
            self.count_failure();
            return Err(error);
        }
        let start = NonNull::new(memory::pointer(range.start));
        let start =
            start.ok_or(Error::fixed(ErrorKind::InvalidInput, "a null pointer cannot be registered."))?;
        let memory = NonNull::slice_from_raw_parts(start, range.len());
        let kind = if pin.is_some() { Kind::Host } else { ranges::export(&range)? };
        let host_bytes = if matches!(kind, Kind::Host) { range.len() } else { 0 };
        let registering = Registering::begin(&self.registering);
        // SAFETY: the range is mapped, or is a device's with this dma-buf, and the caller may grant `access` to it. The
        // heap's pages are kept in place by the pin, and any others by the caller for as long as the key is used.
        let register = || unsafe { kind.register(self.device(), memory, access) };
        let registered = self.call_device(&range, register);
        drop(registering);
        let (key, raw) = match registered {
            Ok(registered) => registered,
            Err(error) => {
                let error = refusal::explain(&self.name, self.limits, &self.counters, range.len(), &error);
                self.count_failure();
                return Err(error);
            }
        };
        for counters in [&*self.counters, &TOTALS] {
            counters.bytes.add(host_bytes);
            counters.live.fetch_add(1, Relaxed);
            counters.made.fetch_add(1, Relaxed);
        }
        self.open_to_peers.fetch_add(access.is_remote().into(), Relaxed);
        Ok(Registration {
            registrar: self.clone(),
            key,
            range,
            host_bytes,
            access,
            undo: Some((raw, pin)),
            reusable_rkey: None,
            refusal: None,
        })
    }
}

impl<D: Device> Drop for Registrar<D> {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: the device is dropped nowhere else, and nothing uses it after this.
            unsafe { ManuallyDrop::drop(&mut self.device) };
        }
    }
}

/// A live registration. Dropping it calls the device, so never do that under a lock.
pub(crate) struct Registration<D: Device> {
    registrar: Arc<Registrar<D>>,
    pub(crate) key: D::Key,
    pub(crate) range: Range<usize>,
    /// What it counts for. A GPU's memory must not look like pinned memory of the host's.
    host_bytes: usize,
    access: Access,
    undo: Option<(D::Registration, Option<Pin>)>,
    /// What goes into quarantine when it ends.
    pub(crate) reusable_rkey: Option<u64>,
    /// The device has refused to end it, and its owner has yet to be told.
    pub(crate) refusal: Option<Box<Error>>,
}

// SAFETY: `undo`, the only part that may not be `Sync`, is reached only through `&mut self`.
unsafe impl<D: Device> Sync for Registration<D> {}

impl<D: Device> Registration<D> {
    /// Deregisters now. If that fails, or panics, the pin is never released.
    pub(crate) fn end(&mut self) -> Result<(), Error> {
        self.end_and(drop)
    }

    /// Like [`end`](Self::end), and gives the pin to `unpin` if that succeeds.
    pub(crate) fn end_and(&mut self, unpin: impl FnOnce(Pin)) -> Result<(), Error> {
        let Some((raw, pin)) = self.undo.take() else {
            return self.refusal.take().map_or(Ok(()), |refusal| Err(*refusal));
        };
        let pin = ManuallyDrop::new(pin);
        let _essential = Essential::begin();
        let _no_fork = NoFork::new();
        if !self.registrar.process.is_current() {
            std::mem::forget(raw);
            return Ok(());
        }
        if let Some(rkey) = self.reusable_rkey {
            self.registrar.quarantine.admit(rkey);
        }
        // SAFETY: `raw` came from this device, and taking it out of `undo` means that it is ended only once.
        let deregister = || unsafe { self.registrar.device.deregister(raw) };
        let ended = self.registrar.call_device(&self.range, deregister);
        if let Err(error) = ended {
            let error = refusal::cannot_deregister(&self.registrar.name, self.range.len(), &error);
            if self.access.is_remote() {
                _ = self.registrar.left_open.set(error.clone());
            }
            return Err(error);
        }
        if let Some(pin) = ManuallyDrop::into_inner(pin) {
            unpin(pin);
        }
        self.registrar.open_to_peers.fetch_sub(self.access.is_remote().into(), Relaxed);
        for counters in [&*self.registrar.counters, &TOTALS] {
            counters.bytes.sub(self.host_bytes);
            counters.live.fetch_sub(1, Relaxed);
            counters.ended.fetch_add(1, Relaxed);
        }
        Ok(())
    }
}

impl<D: Device> Drop for Registration<D> {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            notice::once!(Other, "{error}");
        }
    }
}

/// Counts this thread as inside a device's `register` until it is dropped, even if the device panics.
///
/// The count is relaxed: it only tells a caller with a timeout whether to leave the device to another thread.
struct Registering<'a>(&'a AtomicUsize);

impl<'a> Registering<'a> {
    fn begin(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Registering<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
