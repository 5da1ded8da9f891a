//! Arenas: a pool with a limit, an access level and owned buffers.
//!
//! An arena has memory registered before it puts a buffer there, so locating a buffer never makes a system call,
//! unless the attachment is lazy.

#[cfg(feature = "allocator-api2")]
mod allocator;
mod block;
mod buffer;
mod builder;
mod equality;
mod exposed;
mod growth;
mod list;
mod memfd;
mod plan;
mod revoke;
mod shards;
mod shared;
mod stats;
mod store;
#[cfg(feature = "bytemuck")]
mod typed;
mod view;
mod waiters;
mod waiting;
mod watched;
mod words;

use std::alloc::Layout;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

pub(crate) use block::Block;
pub use buffer::Buffer;
pub use builder::ArenaBuilder;
pub use exposed::ExposedBuffer;
pub(crate) use list::{all_stats, empty_all_caches, give_up_freed_blocks};
pub use shared::SharedBuffer;
pub use stats::ArenaStats;
#[cfg(feature = "bytemuck")]
pub use typed::TypedBuffer;
pub use view::ArenaView;

use crate::device::within;
use crate::error::Error;
use crate::pool::Owner;
use block::layout;
use store::Handle;

/// A pool of message buffers, with a limit, whose memory goes back after a burst.
///
/// It is a cheap handle: clone it to share it. Dropping the last one while buffers live is safe, and
/// the memory goes when they do. It works whichever allocator is the global one.
///
/// ```
/// use rdma_heap::{Arena, ErrorKind};
///
/// let sends = Arena::builder().name("sends").limit(1 << 20).build()?;
/// let mut message = sends.alloc(4096)?;
/// message.extend_from_slice(b"hello")?;
/// assert_eq!((message.len(), message.capacity()), (5, 4096));
///
/// assert_eq!(sends.alloc(1 << 20).unwrap_err().kind(), ErrorKind::ArenaFull);
/// drop(message);
/// assert!(sends.alloc(1 << 20).is_ok());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct Arena<B = Buffer> {
    handle: Handle,
    buffers: PhantomData<fn() -> B>,
}

/// An arena that peers or other processes can reach. See [`ArenaBuilder::expose`] and [`ArenaBuilder::shared`].
pub type ExposedArena = Arena<ExposedBuffer>;

mod sealed {
    pub trait FromBlock {
        /// The block has at least `len` bytes.
        fn from_block(block: super::Block, len: usize) -> Self;
        /// Sets every byte asked for, to `data` or else to zero. `data` has exactly that length.
        fn fill(&mut self, data: Option<&[u8]>);
    }
}

/// What an [`Arena`] hands out: a [`Buffer`] or an [`ExposedBuffer`].
pub trait BufferKind: sealed::FromBlock + Send + Sync + 'static {}

impl BufferKind for Buffer {}
impl BufferKind for ExposedBuffer {}

impl Arena {
    /// Starts describing an arena.
    pub fn builder() -> ArenaBuilder {
        ArenaBuilder::new()
    }
}

impl<B: BufferKind> Arena<B> {
    /// An empty [`Buffer`] of this capacity, or an [`ExposedBuffer`] of this length. Its address is
    /// a multiple of 16.
    ///
    /// # Errors
    /// [`ArenaFull`](crate::ErrorKind::ArenaFull) at once if the limit is reached, after taking back
    /// what other threads have cached. [`InvalidInput`](crate::ErrorKind::InvalidInput) if it could
    /// never fit. Otherwise whatever stopped the arena from growing or registering.
    #[inline]
    pub fn alloc(&self, bytes: usize) -> Result<B, Error> {
        self.alloc_aligned(bytes, 1)
    }

    /// Like [`alloc`](Self::alloc), at a multiple of `align`, which is a power of two.
    ///
    /// # Errors
    /// As for `alloc`.
    #[inline]
    pub fn alloc_aligned(&self, bytes: usize, align: usize) -> Result<B, Error> {
        Ok(B::from_block(self.handle.alloc(layout(bytes, align)?)?, bytes))
    }

    /// A buffer of `len` zeros.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    #[inline]
    pub fn alloc_zeroed(&self, len: usize) -> Result<B, Error> {
        let mut buffer = self.alloc(len)?;
        buffer.fill(None);
        Ok(buffer)
    }

    /// A buffer that holds a copy of `data`.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    #[inline]
    pub fn alloc_copy(&self, data: &[u8]) -> Result<B, Error> {
        let mut buffer = self.alloc(data.len())?;
        buffer.fill(Some(data));
        Ok(buffer)
    }

    /// Like [`alloc`](Self::alloc), but at the limit it waits for a buffer to be freed.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) in place of `ArenaFull`.
    pub fn alloc_timeout(&self, bytes: usize, timeout: Duration) -> Result<B, Error> {
        self.alloc_aligned_timeout(bytes, 1, timeout)
    }

    /// Like [`alloc_timeout`](Self::alloc_timeout), at a multiple of `align`, which is a power of two.
    ///
    /// # Errors
    /// As for `alloc_timeout`.
    pub fn alloc_aligned_timeout(&self, bytes: usize, align: usize, timeout: Duration) -> Result<B, Error> {
        Ok(B::from_block(self.handle.alloc_timeout(layout(bytes, align)?, timeout)?, bytes))
    }

    /// Like [`alloc`](Self::alloc), but at the limit it waits for a buffer to be freed. It works on
    /// any runtime, and may be cancelled. When the arena must grow, another thread faults the memory
    /// in and registers it.
    ///
    /// # Errors
    /// As for `alloc`, but never `ArenaFull`.
    pub async fn alloc_async(&self, bytes: usize) -> Result<B, Error> {
        self.alloc_aligned_async(bytes, 1).await
    }

    /// Like [`alloc_async`](Self::alloc_async), at a multiple of `align`, which is a power of two.
    ///
    /// # Errors
    /// As for `alloc_async`.
    pub async fn alloc_aligned_async(&self, bytes: usize, align: usize) -> Result<B, Error> {
        Ok(B::from_block(self.handle.alloc_async(layout(bytes, align)?).await?, bytes))
    }
}

impl<B> Arena<B> {
    /// The name that it was built with.
    pub fn name(&self) -> &str {
        &self.handle.plan.name
    }

    /// Its figures now.
    pub fn stats(&self) -> ArenaStats {
        self.handle.stats()
    }

    /// The size is not zero.
    pub(crate) fn alloc_block(&self, layout: Layout, timeout: Option<Duration>) -> Result<Block, Error> {
        timeout
            .map_or_else(|| self.handle.alloc(layout), |timeout| self.handle.alloc_timeout(layout, timeout))
    }

    /// Where an address is in the file of a shared arena.
    pub(crate) fn offset_in_file(&self, address: usize) -> Result<usize, Error> {
        self.handle.offset_in_file(address)
    }

    /// Whether the page map's owner of a block is this arena.
    pub(crate) fn is_owner(&self, owner: Owner) -> bool {
        matches!(owner, Owner::Arena(store) if store.as_ptr().cast_const() == std::sync::Arc::as_ptr(&self.handle).cast())
    }
}

impl<B> Clone for Arena<B> {
    fn clone(&self) -> Self {
        Self { handle: self.handle.clone(), buffers: PhantomData }
    }
}

impl<B> fmt::Debug for Arena<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena").field("name", &self.name()).finish_non_exhaustive()
    }
}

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
            // SAFETY: the caller's promise.
            *unsafe { Box::from_raw(std::ptr::with_exposed_provenance_mut(wr_id as usize)) }
        }
    };
}
use wr_id_conversions;
