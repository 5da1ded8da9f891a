//! [`GpuBuffer`], which has an address and keys, but no bytes for the CPU.

use std::fmt;
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::Arc;

use super::store::Store;
use crate::attach::Attachment;
use crate::device::{Descriptor, Device, RemoteKey, Sink, Source, within};
use crate::error::{Error, ErrorKind};

/// A buffer of a [`GpuArena`](super::GpuArena). Give its [`address`](Self::address) to kernels and copies, and its
/// segments to a NIC, or [grant](Attachment::grant) it.
///
/// Dropping it frees it at once. If a stream may still use it, hand it to `Gpu::free_after`.
///
/// ```compile_fail,E0608
/// fn first(buffer: &rdma_heap::GpuBuffer) -> u8 {
///     buffer[0] // The CPU cannot read it.
/// }
/// ```
pub struct GpuBuffer {
    pub(super) store: Arc<Store>,
    pub(super) address: usize,
    pub(super) len: usize,
}

impl GpuBuffer {
    /// The address of its first byte, as a `CUdeviceptr` has it.
    pub fn address(&self) -> u64 {
        self.address as u64
    }

    /// Its length in bytes: exactly what was asked for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The segment for sending part of it (`..` for all).
    ///
    /// # Errors
    /// If `range` is not inside the buffer. On an attachment that the builder did not name, the first call registers
    /// the arena, which may fail.
    pub fn source<'a, D: Device>(
        &'a self,
        on: &'a Attachment<D>,
        range: impl RangeBounds<usize>,
    ) -> Result<Source<'a, D::Key>, Error> {
        self.locate(on, range).map(|(address, len, key)| Source::new(address, len, key))
    }

    /// The segment for receiving into part of it (`..` for all).
    ///
    /// # Errors
    /// As for [`source`](Self::source).
    pub fn sink<'a, D: Device>(
        &'a mut self,
        on: &'a Attachment<D>,
        range: impl RangeBounds<usize>,
    ) -> Result<Sink<'a, D::Key>, Error> {
        self.locate(on, range).map(|(address, len, key)| Sink::new(address, len, key))
    }

    /// What a peer of this attachment needs to reach it. **The rkey also reaches the arena's other buffers**, for as
    /// long as the arena lasts.
    ///
    /// # Errors
    /// If the arena gives the peers of this attachment no right.
    pub fn descriptor<D>(&self, on: &Attachment<D>) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D: Device<Key: RemoteKey>,
    {
        self.store.describe(on, self.address..self.address + self.len)
    }

    /// The address, length and key of a part.
    fn locate<D: Device>(
        &self,
        on: &Attachment<D>,
        range: impl RangeBounds<usize>,
    ) -> Result<(usize, usize, D::Key), Error> {
        let Some(part) = within(range, self.len) else {
            let text = format_args!("that range is not inside this buffer of {} bytes.", self.len);
            return Err(Error::new(ErrorKind::InvalidInput, text));
        };
        Ok((self.address + part.start, part.len(), on.key_of(&self.store.keyed)?))
    }
}

// SAFETY: the buffer alone owns its part of the arena, which stays while it does. Any bytes are valid there, and a
// grant only hands their address to a device.
unsafe impl crate::grant::Grantable for GpuBuffer {
    fn memory(&self) -> NonNull<[u8]> {
        let start = self.address.try_into().expect("a device's memory is not at address 0");
        NonNull::slice_from_raw_parts(NonNull::without_provenance(start), self.len)
    }

    fn memory_mut(&mut self) -> Option<NonNull<[u8]>> {
        Some(self.memory())
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        self.store.give(self.address, self.len);
    }
}

impl fmt::Debug for GpuBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of a GPU at {:#x}", self.len, self.address)
    }
}
