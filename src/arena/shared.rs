//! Read-only views that share one buffer.

use std::fmt;
use std::ops::{Deref, Range, RangeBounds};
use std::sync::Arc;

use super::buffer::Buffer;
use super::kind::wr_id_conversions;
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
