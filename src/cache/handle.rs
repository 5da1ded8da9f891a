//! [`RegistrationCache`], the handle that users hold, and the look-up that is inlined into its callers.
//!
//! That look-up serves the heap's memory and anchored entries, with no lock and no system call. All else is
//! `obtain`'s.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::entry::Scope;
use super::guard::{RawGuard, SinkGuard, SourceGuard};
use super::monitor::Monitor;
use super::obtain::{Found, KeptBy, Shared};
use super::ranges::ADDRESS_LIMIT;
use super::stats::{CacheMode, CacheStats, Unwatchable};
use crate::attach::Attachment;
use crate::device::verbs::Verbs;
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};

/// Keys for any memory, the heap's or not, that are never stale.
///
/// The heap's memory costs a look-up, and so does an [adopted](Self::adopt) buffer. Anything else is
/// registered while its guard lives. Private anonymous memory (`malloc`, stacks) then stays registered
/// if the cache [watches](super::CacheBuilder::watch) it, and a hit on it costs one system call. Nothing is hooked.
///
/// Clones are the same cache. In a forked child, its calls fail with [`ErrorKind::Forked`].
///
/// ```
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// let cache = rdma_heap::RegistrationCache::new(&nic)?;
///
/// let header = [7u8; 64]; // On the stack, where `locate` would fail.
/// let held = cache.register(&header)?;
/// let source = held.source(); // Post it, and keep `held` until the completion.
/// assert!(nic.device().check_source(&source).is_ok());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct RegistrationCache<D: Device = Verbs>(pub(super) Arc<Shared<D>>);

impl<D: Device> RegistrationCache<D> {
    /// Makes `data` ready to send.
    ///
    /// # Errors
    /// Whatever stopped the registration, such as [`Memlock`](ErrorKind::Memlock) once no idle entry is
    /// left to evict.
    #[inline]
    pub fn register<'a, T: Copy>(&'a self, data: &'a [T]) -> Result<SourceGuard<'a, D>, Error> {
        // SAFETY: the guard borrows the memory, and nothing may write it.
        unsafe { self.register_borrowed(data, Access::LOCAL_READ) }.map(SourceGuard)
    }

    /// Makes `data`, which may be uninitialised, ready to receive into.
    ///
    /// # Errors
    /// As for [`register`](Self::register).
    #[inline]
    pub fn register_mut<'a, T: Copy>(&'a self, data: &'a mut [T]) -> Result<SinkGuard<'a, D>, Error> {
        // SAFETY: the guard borrows the memory uniquely, and only a posted request writes it.
        unsafe { self.register_borrowed(std::ptr::from_mut(data), Access::LOCAL_WRITE) }.map(SinkGuard)
    }

    /// Makes `len` bytes at `start` ready for `access`, local or remote.
    ///
    /// While a guard with local rights lives, any part of its bytes is a hit, even where they cannot be
    /// watched. That is adoption, for callers who have only a pointer.
    ///
    /// With the feature `cuda`, the bytes may be a GPU's. They stay registered, and a hit asks the driver whether
    /// they are still the same memory. Managed memory is refused.
    ///
    /// With remote rights, each call registers exactly these bytes, even in the heap, and peers reach them until the
    /// guard is dropped. Give them its [`descriptor`](RawGuard::descriptor). For a buffer that you own, a
    /// [grant](Attachment::grant) does the same with no `unsafe`.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a null or impossible range, or for writing to
    /// read-only memory. Otherwise as for [`register`](Self::register).
    ///
    /// # Safety
    /// The bytes keep their pages, and if they are the heap's their block, until the guard is dropped: for
    /// ever, if it is forgotten. With remote rights, the caller answers for what peers do.
    #[inline]
    pub unsafe fn register_raw(
        &self,
        start: *const u8,
        len: usize,
        access: Access,
    ) -> Result<RawGuard<'_, D>, Error> {
        let address = start.expose_provenance();
        if len != 0 && (address == 0 || address.saturating_add(len) > ADDRESS_LIMIT) {
            return Err(impossible(address, len));
        }
        // SAFETY: the range does not wrap, as was just checked. The caller keeps its pages until the guard is
        // dropped, which is what `Contract` says, and answers for the rights.
        unsafe { self.look_up(address, len, access, KeptBy::Contract) }
    }

    /// Makes a borrowed slice ready for `access`.
    ///
    /// # Safety
    /// `data` is borrowed for as long as the guard, and uniquely if `access`, which is local, allows writing.
    #[inline(always)]
    unsafe fn register_borrowed<T>(
        &self,
        data: *const [T],
        access: Access,
    ) -> Result<RawGuard<'_, D>, Error> {
        let (address, len) = (data.expose_provenance(), data.len() * size_of::<T>());
        // SAFETY: a slice does not wrap, the borrow keeps its pages, and the caller may grant `access`.
        unsafe { self.look_up(address, len, access, KeptBy::Borrow) }
    }

    /// Finds or makes a key for some bytes.
    ///
    /// A hit on adopted memory, with its release, is two atomic updates of the entry's one cache line.
    ///
    /// # Safety
    /// As for [`register_raw`](Self::register_raw), for as long as `kept_by` says.
    #[inline(always)]
    pub(super) unsafe fn look_up(
        &self,
        address: usize,
        len: usize,
        access: Access,
        kept_by: KeptBy,
    ) -> Result<RawGuard<'_, D>, Error> {
        let shared = &*self.0;
        if !access.is_remote()
            // SAFETY: the range does not wrap, and the caller keeps live any block that it is in.
            && let Some(key) = unsafe { shared.nic.known_key(address, len) }
        {
            return Ok(self.guard(address, len, (key, None)));
        }
        let wanted = Scope::new(address..address + len, access);
        if len != 0
            && shared.may_hold(kept_by)
            && shared.entries.process.is_current()
            && let Some(hold) = shared.entries.table.find_anchored(&wanted)
        {
            return Ok(self.guard(address, len, (hold.key(), Some(hold))));
        }
        // SAFETY: the range does not wrap, and the caller keeps its pages as `kept_by` says and may grant `access`.
        let found = unsafe { shared.find_or_make(wanted.range, access, kept_by) }?;
        Ok(self.guard(address, len, found))
    }

    #[inline(always)]
    pub(super) fn guard(&self, address: usize, len: usize, (key, hold): Found<D::Key>) -> RawGuard<'_, D> {
        RawGuard { cache: Cow::Borrowed(&self.0), hold, address, len, key }
    }

    /// Has no entry that touches these bytes serve another call. Idle ones are deregistered now, and
    /// held ones with their last guard.
    ///
    /// The cache sees unmapping for itself. This is for a guard region under [`watch(true)`](super::CacheBuilder::watch),
    /// or a hole punched under an adopted file. The memory is not touched, and need not be mapped.
    pub fn invalidate(&self, start: *const u8, len: usize) {
        let range = start.addr()..start.addr().saturating_add(len);
        self.0.entries.edit(|editor| editor.invalidate(&range, true));
    }

    /// Deregisters every idle entry, and stops watching the mappings that have no entry left.
    ///
    /// ```
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// # let cache = rdma_heap::RegistrationCache::new(&nic)?;
    /// let header = [7u8; 64];
    /// drop(cache.register(&header)?); // Its entry may stay, for the next call.
    /// cache.flush();
    /// assert_eq!(cache.stats().entries, 0);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    pub fn flush(&self) {
        self.0.entries.evict_and_wait(usize::MAX, 0);
        if let Ok(monitor) = self.0.monitor {
            monitor.sweep();
        }
    }

    /// The counts so far, and the mode in force. Takes time in proportion to the entries.
    pub fn stats(&self) -> CacheStats {
        let Shared { entries, monitor, .. } = &*self.0;
        let (stats, watching) = match entries.edit(|editor| editor.stats()) {
            Some(stats) => (stats, monitor.and_then(Monitor::check)),
            None => (CacheStats::default(), Err(Unwatchable::Forked)),
        };
        let mode = watching.map_or_else(CacheMode::Unwatched, |_| CacheMode::Watching);
        CacheStats {
            mode,
            max_entries: entries.table.caps.entries,
            max_bytes: entries.table.caps.bytes,
            ..stats
        }
    }

    /// The attachment that it registers on.
    pub fn attachment(&self) -> &Attachment<D> {
        &self.0.nic
    }
}

#[cold]
fn impossible(address: usize, len: usize) -> Error {
    let text =
        format_args!("{len} bytes at {address:#x} cannot be memory. Check the pointer and the length.");
    Error::new(ErrorKind::InvalidInput, text)
}

impl<D: Device> Clone for RegistrationCache<D> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<D: Device> fmt::Debug for RegistrationCache<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistrationCache").field("attachment", &self.0.nic).finish_non_exhaustive()
    }
}
