//! Guards: each keeps one key valid for some bytes, until it is dropped.
//!
//! A guard borrows or owns a share of its cache, so the entry that it holds is always there.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use super::entry::EntryHold;
use super::obtain::Shared;
use crate::device::verbs::Verbs;
use crate::device::{Descriptor, Device, RemoteKey, Sink, Source};
use crate::error::{Error, ErrorKind};

/// Keeps a key valid for memory that the caller answers for.
/// From [`RegistrationCache::register_raw`](crate::RegistrationCache::register_raw).
///
/// ```
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// # let cache = rdma_heap::RegistrationCache::new(&nic)?;
/// static TABLE: [u8; 4096] = [7; 4096];
///
/// // SAFETY: a static keeps its pages for ever, and the rights are local.
/// let whole = unsafe { cache.register_raw(TABLE.as_ptr(), TABLE.len(), rdma_heap::Access::LOCAL_READ) }?;
/// let row = cache.register(&TABLE[64..128])?;
/// assert_eq!(row.source().lkey(), whole.key().lkey);
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[must_use = "the key is valid only while the guard lives"]
pub struct RawGuard<'a, D: Device = Verbs> {
    pub(super) cache: Cow<'a, Arc<Shared<D>>>,
    pub(super) hold: Option<EntryHold<D::Key>>,
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) key: D::Key,
}

impl<D: Device> RawGuard<'_, D> {
    /// The device's key.
    #[inline]
    pub fn key(&self) -> D::Key {
        self.key
    }

    /// The segment for sending the bytes.
    #[inline]
    pub fn source(&self) -> Source<'_, D::Key> {
        Source::new(self.address, self.len, self.key)
    }

    /// The segment for receiving into the bytes. The device refuses it unless they were registered with
    /// [`LOCAL_WRITE`](crate::Access::LOCAL_WRITE).
    #[inline]
    pub fn sink(&mut self) -> Sink<'_, D::Key> {
        Sink::new(self.address, self.len, self.key)
    }

    /// What a peer needs to reach the bytes.
    ///
    /// ```
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// # let cache = rdma_heap::RegistrationCache::new(&nic)?;
    /// use rdma_heap::Access;
    ///
    /// let text = b"for a peer to read";
    /// // SAFETY: a literal keeps its pages for ever, and peers may only read it.
    /// let held = unsafe { cache.register_raw(text.as_ptr(), text.len(), Access::REMOTE_READ) }?;
    /// let descriptor = held.descriptor()?;
    /// assert!(nic.device().check_remote(&descriptor, Access::REMOTE_READ).is_ok());
    /// held.release()?;
    /// assert!(nic.device().check_remote(&descriptor, Access::REMOTE_READ).is_err());
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if there are bytes, and they were registered with no remote right.
    pub fn descriptor(&self) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D::Key: RemoteKey,
    {
        const LOCAL: &str = "peers have no right to this guard's bytes. Give `register_raw` a remote right, or make \
                             a grant of the buffer.";
        let is_remote = self.hold.as_ref().is_some_and(|hold| hold.entry().scope().is_remote());
        if !is_remote && self.len != 0 {
            return Err(Error::fixed(ErrorKind::InvalidInput, LOCAL));
        }
        Ok(self.key.describe(self.address as u64, self.len as u64))
    }

    /// A guard that keeps the cache alive instead of borrowing it.
    pub fn into_owned(mut self) -> RawGuard<'static, D> {
        let cache = Cow::Owned(Arc::clone(&self.cache));
        RawGuard { cache, hold: self.hold.take(), address: self.address, len: self.len, key: self.key }
    }

    /// Drops the guard, and reports what a drop can only print.
    ///
    /// # Errors
    /// If the registration was to end now and the device refused. Peers then keep any remote rights.
    pub fn release(mut self) -> Result<(), Error> {
        match self.hold.take() {
            Some(hold) => self.cache.entries.release(hold),
            None => Ok(()),
        }
    }
}

impl<D: Device> Drop for RawGuard<'_, D> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(hold) = self.hold.take() {
            self.cache.entries.release_or_report(hold);
        }
    }
}

impl<D: Device> fmt::Debug for RawGuard<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "guard of {} bytes at {:#x}", self.len, self.address)
    }
}

/// Keeps a key valid for sending some borrowed bytes.
/// From [`RegistrationCache::register`](crate::RegistrationCache::register).
///
/// ```
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// # let cache = rdma_heap::RegistrationCache::new(&nic)?;
/// let held = cache.register(b"a literal")?;
/// assert_eq!(held.source().len(), 9);
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[must_use = "the key is valid only while the guard lives"]
pub struct SourceGuard<'a, D: Device = Verbs>(pub(super) RawGuard<'a, D>);

impl<D: Device> SourceGuard<'_, D> {
    /// The segment for sending the bytes. Keep the guard until the transfer completes.
    #[inline]
    pub fn source(&self) -> Source<'_, D::Key> {
        self.0.source()
    }
}

/// Keeps a key valid for receiving into some borrowed bytes.
/// From [`RegistrationCache::register_mut`](crate::RegistrationCache::register_mut).
///
/// ```
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// # let cache = rdma_heap::RegistrationCache::new(&nic)?;
/// let mut inbox = [0u8; 256];
/// let mut held = cache.register_mut(&mut inbox)?;
/// assert!(nic.device().check_sink(&held.sink()).is_ok()); // Post it, and wait for the completion.
/// drop(held); // `inbox` can be read again.
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[must_use = "the key is valid only while the guard lives"]
pub struct SinkGuard<'a, D: Device = Verbs>(pub(super) RawGuard<'a, D>);

impl<D: Device> SinkGuard<'_, D> {
    /// The segment for receiving into the bytes. Keep the guard until the transfer completes.
    #[inline]
    pub fn sink(&mut self) -> Sink<'_, D::Key> {
        self.0.sink()
    }

    /// The segment for sending the same bytes on.
    #[inline]
    pub fn source(&self) -> Source<'_, D::Key> {
        self.0.source()
    }
}

macro_rules! borrowing_guard {
    ($($guard:ident),*) => {$(
        impl<D: Device> $guard<'_, D> {
            /// Drops the guard, and reports what a drop can only print.
            ///
            /// # Errors
            /// As for [`RawGuard::release`].
            pub fn release(self) -> Result<(), Error> {
                self.0.release()
            }
        }

        impl<D: Device> fmt::Debug for $guard<'_, D> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

borrowing_guard!(SourceGuard, SinkGuard);
