//! One device, and every call to it: pinning first, counting, and explaining a refusal.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::own_request::OwnRequests;
use super::refusal;
use crate::device::{Access, Device, Limits};
use crate::error::{Error, ErrorKind};
use crate::gauge::Gauge;
use crate::os::fork::{NoFork, Process};
use crate::os::memory::{self, Advice};
use crate::os::{Essential, back_off, mappings, notice, pages};
use crate::pool::{Pin, Tables};

/// Counts of registrations, of heap and foreign memory alike.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) bytes: Gauge,
    pub(crate) live: AtomicUsize,
    pub(crate) made: AtomicU64,
    pub(crate) ended: AtomicU64,
    pub(crate) failed: AtomicU64,
}

/// Over all devices, past and present.
pub(crate) static TOTALS: Counters = Counters {
    bytes: Gauge::new(),
    live: AtomicUsize::new(0),
    made: AtomicU64::new(0),
    ended: AtomicU64::new(0),
    failed: AtomicU64::new(0),
};

pub(crate) struct Registrar<D: Device> {
    /// A forked child must not drop it: that would destroy the parent's objects in the kernel.
    device: ManuallyDrop<D>,
    pub(crate) name: Arc<str>,
    pub(crate) limits: Limits,
    pub(crate) counters: Arc<Counters>,
    /// The registrations and windows that give peers any right.
    pub(crate) open_to_peers: AtomicUsize,
    tables: &'static Tables,
    /// The threads that are in the device's `register`.
    registering: AtomicUsize,
    own_requests: OwnRequests,
    process: Process,
}

impl<D: Device> Registrar<D> {
    pub(super) fn new(device: D, tables: &'static Tables) -> Arc<Self> {
        let (name, limits) = (device.name().into(), device.limits());
        let (device, counters, process) = (ManuallyDrop::new(device), Arc::default(), Process::current());
        let (open_to_peers, registering) = (0.into(), 0.into());
        Arc::new(Self {
            device,
            name,
            limits,
            counters,
            open_to_peers,
            tables,
            registering,
            own_requests: OwnRequests::find(),
            process,
        })
    }

    pub(crate) fn device(&self) -> &D {
        &self.device
    }

    pub(super) fn is_busy(&self) -> bool {
        self.registering.load(Relaxed) != 0
    }

    fn count_failure(&self, error: Error) -> Error {
        self.counters.failed.fetch_add(1, Relaxed);
        TOTALS.failed.fetch_add(1, Relaxed);
        error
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
        // SAFETY: the caller answers for the range and the rights, and heap memory has its pin.
        unsafe { self.register_pinned(range, access, pin) }
    }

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

    /// # Safety
    /// As for `register`. If the range is the heap's, `pin` is on its grains.
    pub(super) unsafe fn register_pinned(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
        pin: Option<Pin>,
    ) -> Result<Registration<D>, Error> {
        refusal::check_limits(self, range.len(), pin.is_some()).map_err(|error| self.count_failure(error))?;
        let start = NonNull::new(memory::pointer(range.start));
        let start =
            start.ok_or(Error::fixed(ErrorKind::InvalidInput, "a null pointer cannot be registered."))?;
        let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
        let shows_children = pin.as_ref().is_none_or(|pin| pin.zone().lock().shows_children_its_pages());
        let unwritten = mappings::Unwritten::around(&range);
        let registering = Registering::begin(&self.registering, self.own_requests);
        // SAFETY: the caller answers for the range and the rights, and the pin keeps heap pages in place.
        let registered =
            unsafe { self.device.register(NonNull::slice_from_raw_parts(start, range.len()), access) };
        drop(registering);
        let (key, raw) =
            registered.map_err(|error| self.count_failure(refusal::explain(self, range.len(), &error)))?;
        // After `ibv_fork_init`, libibverbs hides what it registers from children, who would then fault
        // on a `Box`, their stack or `malloc`'s books. It may have hidden the whole of a hugetlb page.
        let show = |page| {
            memory::advise(range.start / page * page..range.end.next_multiple_of(page), Advice::KeepInChild)
        };
        if shows_children {
            unwritten.rejoin();
            _ = show(pages::base_size())
                .or_else(|errno| mappings::page_size(range.start).map_or(Err(errno), show));
        }
        for counters in [&*self.counters, &TOTALS] {
            counters.bytes.add(range.len());
            counters.live.fetch_add(1, Relaxed);
            counters.made.fetch_add(1, Relaxed);
        }
        self.open_to_peers.fetch_add(access.is_remote().into(), Relaxed);
        Ok(Registration { registrar: self.clone(), key, range, access, undo: Some((raw, pin)) })
    }
}

/// Counts a thread for as long as it lives, even if the device panics.
struct Registering<'a>(&'a AtomicUsize, OwnRequests);

impl<'a> Registering<'a> {
    fn begin(count: &'a AtomicUsize, own_requests: OwnRequests) -> Self {
        count.fetch_add(1, Relaxed);
        own_requests.nest(1);
        Self(count, own_requests)
    }
}

impl Drop for Registering<'_> {
    fn drop(&mut self) {
        self.1.nest(-1);
        self.0.fetch_sub(1, Relaxed);
    }
}

impl<D: Device> Drop for Registrar<D> {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: dropped here only.
            unsafe { ManuallyDrop::drop(&mut self.device) };
        }
    }
}

/// A live registration. Dropping it calls the device, so never do that under a lock.
pub(crate) struct Registration<D: Device> {
    registrar: Arc<Registrar<D>>,
    pub(crate) key: D::Key,
    pub(crate) range: Range<usize>,
    access: Access,
    undo: Option<(D::Registration, Option<Pin>)>,
}

// SAFETY: `undo`, the only part that may not be `Sync`, is reached only through `&mut self`.
unsafe impl<D: Device> Sync for Registration<D> {}

impl<D: Device> Registration<D> {
    /// Deregisters now. If that fails, or panics, the pin is never released.
    pub(crate) fn end(&mut self) -> Result<(), Error> {
        self.end_and(drop)
    }

    /// Like [`end`](Self::end), and gives the pin to `unpin` if that succeeds.
    pub(super) fn end_and(&mut self, unpin: impl FnOnce(Pin)) -> Result<(), Error> {
        let Some((raw, pin)) = self.undo.take() else { return Ok(()) };
        let pin = ManuallyDrop::new(pin);
        let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
        if !self.registrar.process.is_current() {
            std::mem::forget(raw);
            return Ok(());
        }
        // SAFETY: it came from this device.
        let ended = unsafe { self.registrar.device.deregister(raw) };
        ended.map_err(|error| refusal::cannot_deregister(&self.registrar.name, self.range.len(), &error))?;
        if let Some(pin) = ManuallyDrop::into_inner(pin) {
            unpin(pin);
        }
        self.registrar.open_to_peers.fetch_sub(self.access.is_remote().into(), Relaxed);
        for counters in [&*self.registrar.counters, &TOTALS] {
            counters.bytes.sub(self.range.len());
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
