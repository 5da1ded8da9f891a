//! Buffers that are handed over, so that their pages cannot go while they are registered.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::guard::RawGuard;
use super::handle::RegistrationCache;
use super::obtain::KeptBy;
use crate::device::verbs::Verbs;
use crate::device::{Access, Device};
use crate::error::Error;

/// A buffer whose pages stay put for as long as it lives.
///
/// # Safety
/// `deref`, and `deref_mut` if there is one, always give the same slice, even after the value is moved.
/// Until the value is dropped or reached in some other way, nothing unmaps, moves or discards its pages.
pub unsafe trait Adoptable: Deref<Target = [Self::Element]> + 'static {
    /// What the buffer holds.
    type Element: Copy;
}

// SAFETY: it unmaps only when dropped. Whoever mapped a file has promised that it will not change.
unsafe impl Adoptable for memmap2::Mmap {
    type Element = u8;
}

// SAFETY: its address and length are fixed, and it unmaps only when dropped.
unsafe impl Adoptable for memmap2::MmapMut {
    type Element = u8;
}

// SAFETY: a slice cannot resize it, and an allocator leaves the pages of a live block alone.
unsafe impl<T: Copy + 'static> Adoptable for Vec<T> {
    type Element = T;
}

// SAFETY: its block stays put when the `Box` moves, and an allocator leaves the pages of a live block alone.
unsafe impl<T: Copy + 'static> Adoptable for Box<[T]> {
    type Element = T;
}

// SAFETY: no holder can resize or free it while this one lives.
unsafe impl<T: Copy + 'static> Adoptable for std::sync::Arc<[T]> {
    type Element = T;
}

// SAFETY: its block is its own and never moves, and a slice cannot change its length.
unsafe impl Adoptable for crate::arena::Buffer {
    type Element = u8;
}

// SAFETY: it keeps a `Buffer`, and its range never changes.
unsafe impl Adoptable for crate::arena::SharedBuffer {
    type Element = u8;
}

// SAFETY: it shows all the bytes of a `Buffer` that it owns, whose block never moves.
#[cfg(feature = "bytemuck")]
unsafe impl<T: bytemuck::Pod> Adoptable for crate::arena::TypedBuffer<T> {
    type Element = T;
}

// SAFETY: it is a pointer and a length, and keeps whatever owns those bytes.
#[cfg(feature = "bytes")]
unsafe impl Adoptable for bytes::Bytes {
    type Element = u8;
}

// SAFETY: its bytes lie outside it and are kept while it lives, and a slice cannot make it reallocate.
#[cfg(feature = "bytes")]
unsafe impl Adoptable for bytes::BytesMut {
    type Element = u8;
}

/// A buffer that stays registered until it is dropped or given back. From [`RegistrationCache::adopt`].
///
/// It reads as a slice. Registering any part of that slice with the same cache is a hit, with no lock and
/// no system call.
pub struct Adopted<B, D: Device = Verbs> {
    /// First, so that the entry is closed before the buffer is dropped.
    guard: RawGuard<'static, D>,
    buffer: B,
}

impl<D: Device> RegistrationCache<D> {
    /// Takes over a buffer, and registers it for sending.
    ///
    /// ```
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// # let cache = rdma_heap::RegistrationCache::new(&nic)?;
    /// let mapping = memmap2::MmapMut::map_anon(1 << 20)?; // Or a mapped file.
    /// let table = cache.adopt(mapping)?;
    /// let row = cache.register(&table[4096..8192])?;
    /// assert_eq!((cache.stats().hits, cache.stats().misses), (1, 0));
    ///
    /// drop(row);
    /// let mapping = table.give_back();
    /// assert_eq!(cache.stats().entries, 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`register`](Self::register). The error has the buffer.
    pub fn adopt<B: Adoptable>(&self, buffer: B) -> Result<Adopted<B, D>, AdoptError<B>> {
        self.take_over(buffer, Access::LOCAL_READ)
    }

    /// Takes over a buffer, and registers it for sending and receiving.
    ///
    /// ```
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// # let cache = rdma_heap::RegistrationCache::new(&nic)?;
    /// let mut ring = cache.adopt_mut(memmap2::MmapMut::map_anon(1 << 20)?)?;
    /// let mut held = cache.register_mut(&mut ring[..4096])?;
    /// assert!(nic.device().check_sink(&held.sink()).is_ok());
    /// assert_eq!(cache.stats().hits, 1);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// As for [`register`](Self::register). The error has the buffer.
    pub fn adopt_mut<B: Adoptable + DerefMut>(&self, buffer: B) -> Result<Adopted<B, D>, AdoptError<B>> {
        self.take_over(buffer, Access::LOCAL_WRITE)
    }

    fn take_over<B: Adoptable>(&self, buffer: B, access: Access) -> Result<Adopted<B, D>, AdoptError<B>> {
        let (address, len) = (buffer.as_ptr().expose_provenance(), size_of_val(&*buffer));
        // SAFETY: the rights are local, and the buffer keeps its pages for as long as the guard lives.
        match unsafe { self.0.find_or_make(address..address + len, access, KeptBy::Ownership) } {
            Ok(found) => Ok(Adopted { guard: self.guard(address, len, found).into_owned(), buffer }),
            Err(error) => Err(AdoptError { error, buffer }),
        }
    }
}

impl<B, D: Device> Adopted<B, D> {
    /// Deregisters the buffer and returns it.
    pub fn give_back(self) -> B {
        drop(self.guard);
        self.buffer
    }
}

impl<B: Adoptable, D: Device> Deref for Adopted<B, D> {
    type Target = [B::Element];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.buffer
    }
}

impl<B: Adoptable + DerefMut, D: Device> DerefMut for Adopted<B, D> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.buffer
    }
}

impl<B, D: Device> fmt::Debug for Adopted<B, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Adopted").field(&self.guard).finish()
    }
}

/// Why a buffer was not taken over, and the buffer. `?` turns it into an [`Error`].
///
/// ```
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// # let cache = rdma_heap::RegistrationCache::new(&nic)?;
/// nic.device().fail_registrations(1, libc::EIO);
/// let refused = cache.adopt(memmap2::MmapMut::map_anon(4096)?).unwrap_err();
/// assert_eq!(refused.error.raw_os_error(), Some(libc::EIO));
/// assert_eq!(refused.buffer.len(), 4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[non_exhaustive]
pub struct AdoptError<B> {
    /// The cause.
    pub error: Error,
    /// The buffer, unchanged.
    pub buffer: B,
}

impl<B> From<AdoptError<B>> for Error {
    fn from(refused: AdoptError<B>) -> Self {
        refused.error
    }
}

impl<B> fmt::Display for AdoptError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for AdoptError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for AdoptError<B> {}
