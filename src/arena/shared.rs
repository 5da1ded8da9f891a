//! Buffers with several holders, which are freed with the last.

use std::borrow::Borrow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, Range, RangeBounds};
use std::sync::Arc;

use super::buffer::{Buffer, wr_id_conversions};
use super::exposed::ExposedBuffer;
use crate::device::within;

/// Part of a [`Buffer`] that others may hold too, as for one message to many peers, or many messages
/// in one receive. The buffer is freed with its last view.
///
/// ```
/// let arena = rdma_heap::Arena::builder().build()?;
/// let (header, body) = arena.alloc_copy(b"GET /index")?.share().split_at(4).unwrap();
/// assert_eq!((&header[..], &body[..]), (&b"GET "[..], &b"/index"[..]));
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedBuffer {
    buffer: Arc<Buffer>,
    range: Range<usize>,
}

impl Buffer {
    /// Makes it read-only, so that it can be cloned and split with no copy. With the feature `bytes`, the result
    /// is a `Buf`.
    pub fn share(self) -> SharedBuffer {
        SharedBuffer { range: 0..self.len(), buffer: Arc::new(self) }
    }
}

impl SharedBuffer {
    /// A view of part of this one, or `None` if `range` is not inside it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<Self> {
        let Range { start, end } = within(range, self.range.len())?;
        Some(Self { buffer: self.buffer.clone(), range: self.range.start + start..self.range.start + end })
    }

    /// The views before and from `middle`, or `None` if that is past the end.
    pub fn split_at(&self, middle: usize) -> Option<(Self, Self)> {
        self.slice(..middle).zip(self.slice(middle..))
    }

    /// The whole buffer, for use again, if this is its last view.
    ///
    /// ```
    /// # let arena = rdma_heap::Arena::builder().build()?;
    /// let message = arena.alloc_copy(b"to every peer")?.share();
    /// let in_flight = message.clone();
    /// let message = message.into_buffer().unwrap_err();
    /// drop(in_flight);
    /// assert_eq!(message.into_buffer().unwrap(), b"to every peer");
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// This view, if there are others.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        Arc::try_unwrap(self.buffer).map_err(|buffer| Self { buffer, range: self.range })
    }

    wr_id_conversions!();
}

impl Deref for SharedBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl AsRef<[u8]> for SharedBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for SharedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("at", &self.as_ptr()).field("len", &self.len()).finish()
    }
}

/// Reading moves the start of this view, and of no other.
#[cfg(feature = "bytes")]
impl bytes::Buf for SharedBuffer {
    fn remaining(&self) -> usize {
        self.range.len()
    }

    fn chunk(&self) -> &[u8] {
        self
    }

    fn advance(&mut self, count: usize) {
        assert!(count <= self.range.len(), "cannot advance by {count} in a view of {}", self.range.len());
        self.range.start += count;
    }

    /// With no copy.
    fn copy_to_bytes(&mut self, len: usize) -> bytes::Bytes {
        let (buffer, start) = (self.buffer.clone(), self.range.start);
        self.advance(len);
        Self { buffer, range: start..start + len }.into()
    }
}

/// With no copy.
#[cfg(feature = "bytes")]
impl From<SharedBuffer> for bytes::Bytes {
    fn from(view: SharedBuffer) -> Self {
        Self::from_owner(view)
    }
}

/// Buffers compare and hash as their bytes do, so that a map of them can be searched with a slice.
macro_rules! like_its_bytes {
    ($($buffer:ident),*) => {$(
        impl<T: AsRef<[u8]> + ?Sized> PartialEq<T> for $buffer {
            fn eq(&self, other: &T) -> bool {
                **self == *other.as_ref()
            }
        }

        impl Eq for $buffer {}

        impl Hash for $buffer {
            fn hash<H: Hasher>(&self, state: &mut H) {
                (**self).hash(state);
            }
        }

        impl Borrow<[u8]> for $buffer {
            fn borrow(&self) -> &[u8] {
                self
            }
        }
    )*};
}

like_its_bytes!(Buffer, SharedBuffer);

/// A hold on an [`ExposedBuffer`] that others may have too. Its block is not used again until the last has gone, so a
/// cache can evict an entry while peers are still reading it.
///
/// It has the buffer's methods that take `&self`, and a [grant](crate::Attachment::grant) for reading can own it.
///
/// ```
/// let tier = rdma_heap::Arena::builder().limit(2 << 20).shared().build()?;
/// let entry = tier.alloc(2 << 20)?.share();
/// let reader = entry.clone();
/// drop(entry); // Evicted.
/// assert!(tier.alloc(2 << 20).is_err());
/// drop(reader);
/// assert!(tier.alloc(2 << 20).is_ok());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lease(Arc<ExposedBuffer>);

impl ExposedBuffer {
    /// Makes it a [`Lease`], which can be cloned with no copy.
    pub fn share(self) -> Lease {
        Lease(Arc::new(self))
    }
}

impl Lease {
    /// How many leases there are on the buffer, with this one.
    pub fn holders(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    /// The buffer, to write again, if this is its last lease.
    ///
    /// # Errors
    /// This lease, if there are others.
    pub fn into_buffer(self) -> Result<ExposedBuffer, Self> {
        Arc::try_unwrap(self.0).map_err(Self)
    }

    wr_id_conversions!();
}

impl Deref for Lease {
    type Target = ExposedBuffer;

    fn deref(&self) -> &ExposedBuffer {
        &self.0
    }
}
