//! What every kind of buffer has in common, and the buffer of a local arena.
//!
//! Its length is at most its capacity, which is at most its block's size. The bytes up to its length are
//! initialised.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::{fmt, io, slice};

use super::block::Block;
use crate::error::{Error, ErrorKind};

pub(super) mod sealed {
    use crate::arena::block::Block;

    pub trait FromBlock {
        /// Wraps a block that has at least `len` bytes.
        fn from_block(block: Block, len: usize) -> Self;
        /// Sets every byte asked for, to `data` or else to zero. `data` has exactly that length.
        fn fill(&mut self, data: Option<&[u8]>);
    }
}

/// What an [`Arena`](crate::Arena) hands out: a [`Buffer`](crate::Buffer) or an
/// [`ExposedBuffer`](crate::ExposedBuffer).
pub trait BufferKind: sealed::FromBlock + Send + Sync + 'static {}

/// Lets a transfer own a buffer: the same two methods on each kind.
macro_rules! wr_id_conversions {
    () => {
        /// Turns it into a number for a work request's `wr_id`, so that the transfer owns it until
        /// its completion, whatever becomes of the task that posted it. Its bytes do not move.
        ///
        /// The number is never 0. If it is never turned back, the buffer leaks.
        #[must_use = "the buffer leaks unless this is given to `from_wr_id`"]
        pub fn into_wr_id(self) -> u64 {
            Box::into_raw(Box::new(self)).expose_provenance() as u64
        }

        /// Takes back what [`into_wr_id`](Self::into_wr_id) gave away, as it was.
        ///
        /// # Safety
        /// `wr_id` came from this type's `into_wr_id`, and is taken back only once, when no
        /// transfer uses it any more.
        pub unsafe fn from_wr_id(wr_id: u64) -> Self {
            // SAFETY: the number is the exposed address of the `Box` that `into_wr_id` leaked, and the caller
            // takes it back only once.
            *unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut(wr_id as usize)) }
        }
    };
}
pub(super) use wr_id_conversions;

/// Bytes in an [`Arena`](super::Arena): a `Vec<u8>` whose capacity and address never change.
///
/// It is owned and `'static`, and may be dropped on any thread. To receive into it without zeroing
/// it first, locate its [`spare_capacity_mut`](Self::spare_capacity_mut), and call
/// [`set_len`](Self::set_len) on completion.
///
/// ```
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// # let arena = rdma_heap::Arena::builder().build()?;
/// let mut message = arena.alloc(8)?;
/// message.extend_from_slice(b"hello")?;
/// assert_eq!(nic.locate(&message)?.len(), 5);
/// assert_eq!(nic.locate_mut(message.spare_capacity_mut())?.len(), 3);
/// assert!(message.extend_from_slice(b", world").is_err()); // It never grows.
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct Buffer {
    block: Block,
    len: usize,
    capacity: usize,
}

impl BufferKind for Buffer {}

impl sealed::FromBlock for Buffer {
    #[inline]
    fn from_block(block: Block, capacity: usize) -> Self {
        Self { block, len: 0, capacity }
    }

    #[inline]
    fn fill(&mut self, data: Option<&[u8]>) {
        match data {
            Some(data) => _ = self.extend_from_slice(data),
            None => {
                self.block.zero(self.capacity);
                self.len = self.capacity;
            }
        }
    }
}

impl Buffer {
    /// The bytes that it holds.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes that it can hold: exactly what was asked for.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Its first byte, valid for its whole capacity.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.block.start.as_ptr()
    }

    /// Its first byte, valid for its whole capacity.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.block.start.as_ptr()
    }

    /// The room after its last byte.
    #[inline]
    pub fn spare_capacity_mut(&mut self) -> &mut [MaybeUninit<u8>] {
        // SAFETY: the block is ours, up to the capacity.
        unsafe { slice::from_raw_parts_mut(self.as_mut_ptr().add(self.len).cast(), self.capacity - self.len) }
    }

    /// Says how many bytes it holds, as after a receive.
    ///
    /// # Safety
    /// The first `len` bytes have been written.
    ///
    /// # Panics
    /// If `len` is above the capacity.
    #[inline]
    pub unsafe fn set_len(&mut self, len: usize) {
        assert!(
            len <= self.capacity,
            "a length of {len} is above the buffer's capacity of {}",
            self.capacity
        );
        self.len = len;
    }

    /// Keeps at most the first `len` bytes.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Empties it, for use again.
    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Appends all of `data`.
    ///
    /// # Errors
    /// If it does not fit. Nothing is appended then.
    #[inline]
    pub fn extend_from_slice(&mut self, data: &[u8]) -> Result<(), Error> {
        self.room(data.len())?.write_copy_of_slice(data);
        self.len += data.len();
        Ok(())
    }

    /// Cuts it to `len` bytes, or fills it up to that with `value`.
    ///
    /// # Errors
    /// If `len` is above the capacity. Nothing changes then.
    #[inline]
    pub fn resize(&mut self, len: usize, value: u8) -> Result<(), Error> {
        self.room(len.saturating_sub(self.len))?.fill(MaybeUninit::new(value));
        self.len = len;
        Ok(())
    }

    /// The next `more` bytes of the spare capacity, if there are that many.
    #[inline]
    fn room(&mut self, more: usize) -> Result<&mut [MaybeUninit<u8>], Error> {
        #[cold]
        fn too_long(more: usize, len: usize, capacity: usize) -> Error {
            let text = format_args!(
                "{more} more bytes do not fit a buffer that holds {len} of {capacity}. Allocate a larger one."
            );
            Error::new(ErrorKind::InvalidInput, text)
        }
        let (len, capacity) = (self.len, self.capacity);
        self.spare_capacity_mut().get_mut(..more).ok_or_else(|| too_long(more, len, capacity))
    }

    wr_id_conversions!();
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block is ours, and written up to the length.
        unsafe { slice::from_raw_parts(self.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the block is ours, and written up to the length.
        unsafe { slice::from_raw_parts_mut(self.as_mut_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

/// Appends as much as fits, as writing to a `&mut [u8]` does.
impl io::Write for Buffer {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let len = data.len().min(self.capacity - self.len);
        self.extend_from_slice(&data[..len])?;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("at", &self.as_ptr())
            .field("len", &self.len)
            .field("capacity", &self.capacity)
            .finish()
    }
}

// SAFETY: the chunk is the spare capacity, and `advance_mut` moves the length over it.
#[cfg(feature = "bytes")]
unsafe impl bytes::BufMut for Buffer {
    fn remaining_mut(&self) -> usize {
        self.capacity - self.len
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the bytes up to the old length were written already, and the caller has written `count` more.
        unsafe { self.set_len(self.len.saturating_add(count)) }
    }

    fn chunk_mut(&mut self) -> &mut bytes::buf::UninitSlice {
        self.spare_capacity_mut().into()
    }
}

/// With no copy. The buffer goes back to its arena when the last `Bytes` is dropped.
#[cfg(feature = "bytes")]
impl From<Buffer> for bytes::Bytes {
    fn from(buffer: Buffer) -> Self {
        Self::from_owner(buffer)
    }
}
