//! One device, and every call to it: pinning first, counting, and explaining a refusal.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::refusal;
use crate::device::{Access, Device, Limits};
use crate::error::{Error, ErrorKind};
use crate::gauge::Gauge;
use crate::os::fork::{Delay, Process};
use crate::os::memory::{self, Advice};
use crate::os::{mappings, notice, pages};
use crate::space::{Pin, Space};

/// Counts of registrations, of heap and foreign memory alike.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) bytes: Gauge,
    pub(crate) live: AtomicUsize,
    pub(crate) made: AtomicU64,
}

/// Over all devices, past and present.
pub(crate) static TOTALS: Counters =
    Counters { bytes: Gauge::new(), live: AtomicUsize::new(0), made: AtomicU64::new(0) };

pub(crate) struct Registrar<D: Device> {
    /// A forked child must not drop it: that would destroy the parent's objects in the kernel.
    device: ManuallyDrop<D>,
    pub(crate) name: Arc<str>,
    pub(crate) limits: Limits,
    pub(crate) counters: Arc<Counters>,
    pub(super) space: &'static Space,
    process: Process,
}

impl<D: Device> Registrar<D> {
    pub(super) fn new(device: D, space: &'static Space) -> Arc<Self> {
        let (name, limits) = (device.name().into(), device.limits());
        let (device, counters, process) = (ManuallyDrop::new(device), Arc::default(), Process::current());
        Arc::new(Self { device, name, limits, counters, space, process })
    }

    pub(crate) fn device(&self) -> &D {
        &self.device
    }

    /// Fails in a forked child.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<(), Error> {
        const FORKED: &str =
            "this attachment belongs to the parent of this forked process. Open the device and attach again.";
        if self.process.is_current() { Ok(()) } else { Err(Error::fixed(ErrorKind::Forked, FORKED)) }
    }

    /// Registers any memory. If it is the heap's, its region stays pinned meanwhile.
    ///
    /// # Safety
    /// The range is mapped and not empty, and the caller may grant `access` to it. The key is used
    /// only while the same pages are there.
    pub(crate) unsafe fn register(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
    ) -> Result<Registration<D>, Error> {
        self.check_process()?;
        let heap = self.space.base()..self.space.base() + self.space.size();
        let pin =
            || self.space.pin(&range).ok_or_else(|| refusal::not_in_a_region(range.clone(), self.space));
        let pin = (range.start < heap.end && heap.start < range.end).then(pin).transpose()?;
        // SAFETY: the caller's promise.
        unsafe { self.register_pinned(range, access, pin) }
    }

    /// # Safety
    /// As for `register`. If the range is the heap's, `pin` is its region's.
    pub(super) unsafe fn register_pinned(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
        pin: Option<Pin>,
    ) -> Result<Registration<D>, Error> {
        refusal::check_limits(self, range.len(), pin.is_some())?;
        let start = NonNull::new(memory::pointer(range.start));
        let start =
            start.ok_or(Error::fixed(ErrorKind::InvalidInput, "a null pointer cannot be registered."))?;
        let _no_fork = Delay::new();
        let unwritten = mappings::Unwritten::around(&range);
        // SAFETY: the caller's promise, and the pin keeps heap pages in place.
        let registered =
            unsafe { self.device.register(NonNull::slice_from_raw_parts(start, range.len()), access) };
        let (key, raw) = registered.map_err(|error| refusal::explain(self, range.len(), &error))?;
        unwritten.rejoin();
        // After `ibv_fork_init`, libibverbs hides what it registers from children, who would then fault
        // on a `Box`, their stack or `malloc`'s books. It may have hidden the whole of a hugetlb page.
        let show = |page| {
            memory::advise(range.start / page * page..range.end.next_multiple_of(page), Advice::KeepInChild)
        };
        _ = show(pages::base_size())
            .or_else(|errno| mappings::page_size(range.start).map_or(Err(errno), show));
        for counters in [&*self.counters, &TOTALS] {
            counters.bytes.add(range.len());
            counters.live.fetch_add(1, Relaxed);
            counters.made.fetch_add(1, Relaxed);
        }
        Ok(Registration { registrar: self.clone(), key, range, undo: Some((raw, pin)) })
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
    undo: Option<(D::Registration, Option<Pin>)>,
}

// SAFETY: `undo`, the only part that may not be `Sync`, is reached only through `&mut self`.
unsafe impl<D: Device> Sync for Registration<D> {}

impl<D: Device> Registration<D> {
    /// Deregisters now. If that fails, or panics, the pin is never released.
    pub(crate) fn end(&mut self) -> Result<(), Error> {
        let Some((raw, pin)) = self.undo.take() else { return Ok(()) };
        let pin = ManuallyDrop::new(pin);
        if !self.registrar.process.is_current() {
            std::mem::forget(raw);
            return Ok(());
        }
        let _no_fork = Delay::new();
        // SAFETY: it came from this device.
        let ended = unsafe { self.registrar.device.deregister(raw) };
        ended.map_err(|error| refusal::cannot_deregister(&self.registrar.name, self.range.len(), &error))?;
        drop(ManuallyDrop::into_inner(pin));
        for counters in [&*self.registrar.counters, &TOTALS] {
            counters.bytes.sub(self.range.len());
            counters.live.fetch_sub(1, Relaxed);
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
