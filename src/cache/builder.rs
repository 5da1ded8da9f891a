//! A cache's settings.

use std::sync::Arc;

use super::entries::Entries;
use super::handle::RegistrationCache;
use super::monitor::Monitor;
use super::obtain::Shared;
use super::stats::Unwatchable;
use super::table::Caps;
use crate::attach::Attachment;
use crate::device::Device;
use crate::error::Error;
use crate::global::Global;
use crate::os::limits;
use crate::size::GIB;

/// Settings for a [`RegistrationCache`], from [`RegistrationCache::builder`].
///
/// The caps bound the entries that outlive their guards. They never make a call fail: with no room, a
/// registration simply goes with its guard. Adopted buffers do not count.
///
/// ```
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// let cache = rdma_heap::RegistrationCache::builder().max_entries(100).max_bytes(1 << 20).build(&nic)?;
/// assert_eq!((cache.stats().max_entries, cache.stats().max_bytes), (100, 1 << 20));
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheBuilder {
    max_entries: Option<usize>,
    max_bytes: Option<usize>,
    watch: Option<bool>,
    keep_remote: bool,
}

impl RegistrationCache {
    /// For caps other than the defaults. It builds a cache for any device.
    pub fn builder() -> CacheBuilder {
        CacheBuilder::new()
    }
}

impl<D: Device> RegistrationCache<D> {
    /// A cache with the default settings. See [`CacheBuilder::build`].
    ///
    /// # Errors
    /// [`Forked`](crate::ErrorKind::Forked), if the attachment is a parent process's.
    pub fn new(nic: &Attachment<D>) -> Result<Self, Error> {
        CacheBuilder::new().build(nic)
    }
}

impl CacheBuilder {
    fn new() -> Self {
        Self { max_entries: None, max_bytes: None, watch: None, keep_remote: false }
    }

    /// The default is 1,024, or a quarter of the device's most registrations if that is less.
    pub fn max_entries(self, entries: usize) -> Self {
        Self { max_entries: Some(entries), ..self }
    }

    /// The default is 1 GiB, or a quarter of the memlock limit if that is less.
    pub fn max_bytes(self, bytes: usize) -> Self {
        Self { max_bytes: Some(bytes), ..self }
    }

    /// Whether entries for private anonymous memory outlive their guards. By default they do only on a kernel where the
    /// cache sees every loss of pages, which rules out Linux from 6.13: `madvise(MADV_GUARD_INSTALL)` goes unseen there.
    ///
    /// With `true`, you promise that nothing makes that call on memory that has been registered, or that you
    /// [`invalidate`](RegistrationCache::invalidate) afterwards. With `false`, the cache uses no userfaultfd and starts
    /// no thread.
    pub fn watch(self, watch: bool) -> Self {
        Self { watch: Some(watch), ..self }
    }

    /// Keeps registrations with remote rights after their guards, as a rendezvous protocol may want. They
    /// are reused for exactly the same bytes and rights. The heap's memory is never kept.
    ///
    /// # Safety
    /// Peers keep their access until the entry is evicted or invalidated, even after the memory is freed
    /// and used for something else. They must use a key only while a guard for it is held.
    pub unsafe fn keep_remote(self) -> Self {
        Self { keep_remote: true, ..self }
    }

    /// Makes a cache that registers on `nic`, and keeps it attached.
    ///
    /// Being unable to watch is no error: [`CacheStats::mode`](super::CacheStats::mode) reports it.
    ///
    /// # Errors
    /// [`Forked`](crate::ErrorKind::Forked), if the attachment is a parent process's.
    pub fn build<D: Device>(self, nic: &Attachment<D>) -> Result<RegistrationCache<D>, Error> {
        let _essential = crate::os::Essential::begin();
        nic.registrar().check_process()?;
        let (device, space) = (nic.registrar().limits, Global::get().expect("it is attached").space());
        let memlock = limits::memlock().filter(|_| device.pins).map_or(usize::MAX, |limit| limit.soft);
        let caps = Caps {
            entries: self.max_entries.unwrap_or(device.max_registrations.div_ceil(4).min(1024)),
            bytes: self.max_bytes.unwrap_or((memlock / 4).min(GIB)),
        };
        let wanted = self.watch != Some(false) && caps.entries != 0 && caps.bytes != 0;
        let monitor = match (wanted, device.keyed) {
            (false, _) => Err(Unwatchable::Disabled),
            (_, false) => Err(Unwatchable::UnkeyedDevice),
            _ => Monitor::get(self.watch == Some(true)),
        };
        let entries = Arc::new(Entries::new(monitor.ok(), caps));
        Ok(RegistrationCache(Arc::new(Shared {
            subscription: monitor.ok().map(|monitor| monitor.subscribe(entries.clone())),
            entries,
            nic: nic.clone(),
            heap: space.base()..space.base() + space.size(),
            monitor,
            keeps_remote: self.keep_remote,
        })))
    }
}
