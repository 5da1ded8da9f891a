//! Guards that own their bytes, so that a transfer can outlive whoever started it.
//!
//! Forgetting one leaks its buffer too, so the pages stay for as long as the entry is held.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::adopt::{AdoptError, Adoptable};
use super::guard::RawGuard;
use super::handle::RegistrationCache;
use super::obtain::KeptBy;
use crate::device::verbs::Verbs;
use crate::device::{Access, Device, Sink, Source};

/// A buffer, and a key for sending it. From [`RegistrationCache::register_owned`].
#[must_use = "the key is valid only while the guard lives"]
pub struct OwnedSourceGuard<B, D: Device = Verbs> {
    /// First, so that the hold ends before the buffer is dropped.
    guard: RawGuard<'static, D>,
    buffer: B,
}

/// A buffer, and a key for receiving into it. From [`RegistrationCache::register_owned_mut`].
#[must_use = "the key is valid only while the guard lives"]
pub struct OwnedSinkGuard<B, D: Device = Verbs> {
    /// First, so that the hold ends before the buffer is dropped.
    guard: RawGuard<'static, D>,
    buffer: B,
}

impl<D: Device> RegistrationCache<D> {
    /// Like [`register`](Self::register), but the guard owns the buffer and keeps the cache. So it can move to
    /// another task, or wait in a table for its completion.
    ///
    /// Unlike [`adopt`](Self::adopt), it uses an entry that is there already, and leaves one behind where
    /// `register` would.
    ///
    /// ```
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// let cache = rdma_heap::RegistrationCache::new(&nic)?;
    /// let held = cache.register_owned(bytes::Bytes::from_static(b"a reply"))?;
    /// let sender = std::thread::spawn(move || {
    ///     let source = held.source(); // Post it, and wait for the completion.
    ///     held.into_inner()
    /// });
    /// assert_eq!(sender.join().unwrap(), "a reply");
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for `register`. The error has the buffer.
    pub fn register_owned<B: Adoptable>(&self, buffer: B) -> Result<OwnedSourceGuard<B, D>, AdoptError<B>> {
        let (address, len) = (buffer.as_ptr().expose_provenance(), size_of_val(&*buffer));
        // SAFETY: the rights are local, and the buffer keeps its pages and stays with the guard.
        match unsafe { self.look_up(address, len, Access::LOCAL_READ, KeptBy::Contract) } {
            Ok(guard) => Ok(OwnedSourceGuard { guard: guard.into_owned(), buffer }),
            Err(error) => Err(AdoptError { error, buffer }),
        }
    }

    /// Like [`register_mut`](Self::register_mut), in the manner of [`register_owned`](Self::register_owned). The
    /// key covers the buffer's length, not its capacity.
    ///
    /// ```
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// # let cache = rdma_heap::RegistrationCache::new(&nic)?;
    /// let mut held = cache.register_owned_mut(vec![0u8; 4096])?;
    /// assert_eq!(held.sink().len(), 4096); // Post it, and wait for the completion.
    /// let received: Vec<u8> = held.into_inner();
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`register`](Self::register). The error has the buffer.
    pub fn register_owned_mut<B: Adoptable + DerefMut>(
        &self,
        mut buffer: B,
    ) -> Result<OwnedSinkGuard<B, D>, AdoptError<B>> {
        let (address, len) = (buffer.as_mut_ptr().expose_provenance(), size_of_val(&*buffer));
        // SAFETY: the rights are local, and the buffer is writable, keeps its pages and stays with the guard.
        match unsafe { self.look_up(address, len, Access::LOCAL_WRITE, KeptBy::Contract) } {
            Ok(guard) => Ok(OwnedSinkGuard { guard: guard.into_owned(), buffer }),
            Err(error) => Err(AdoptError { error, buffer }),
        }
    }
}

impl<B, D: Device> OwnedSinkGuard<B, D> {
    /// The segment for receiving into the bytes. Keep the guard until the transfer completes.
    #[inline]
    pub fn sink(&mut self) -> Sink<'_, D::Key> {
        self.guard.sink()
    }
}

impl<B: Adoptable + DerefMut, D: Device> DerefMut for OwnedSinkGuard<B, D> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.buffer
    }
}

macro_rules! owned_guard {
    ($($guard:ident),*) => {$(
        impl<B, D: Device> $guard<B, D> {
            /// The segment for sending the bytes. Keep the guard until the transfer completes.
            #[inline]
            pub fn source(&self) -> Source<'_, D::Key> {
                self.guard.source()
            }

            /// Gives up the key, and returns the buffer.
            pub fn into_inner(self) -> B {
                drop(self.guard);
                self.buffer
            }
        }

        impl<B: Adoptable, D: Device> Deref for $guard<B, D> {
            type Target = [B::Element];

            #[inline]
            fn deref(&self) -> &Self::Target {
                &self.buffer
            }
        }

        impl<B, D: Device> fmt::Debug for $guard<B, D> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.guard.fmt(f)
            }
        }
    )*};
}

owned_guard!(OwnedSourceGuard, OwnedSinkGuard);
