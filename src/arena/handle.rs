//! [`Arena`], the handle that users hold, and its calls that allocate.
//!
//! Each call gets a block from the store and wraps it in the arena's kind of buffer.

use std::alloc::Layout;
use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use super::block::{Block, layout};
use super::buffer::{Buffer, BufferKind};
use super::open::OpenStore;
use super::store::ArenaStats;
use crate::error::Error;
use crate::pool::Owner;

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
    pub(super) store: OpenStore,
    pub(super) buffers: PhantomData<fn() -> B>,
}

impl<B: BufferKind> Arena<B> {
    /// An empty [`Buffer`] of this capacity, or an [`ExposedBuffer`](crate::ExposedBuffer) of this length.
    /// Its address is a multiple of 16.
    ///
    /// ```
    /// # let arena = rdma_heap::Arena::builder().build()?;
    /// let buffer = arena.alloc(1500)?;
    /// assert_eq!((buffer.len(), buffer.capacity()), (0, 1500));
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ArenaFull`](crate::ErrorKind::ArenaFull) at once if the limit is reached, after taking back
    /// what other threads have cached. [`InvalidInput`](crate::ErrorKind::InvalidInput) if it could
    /// never fit. Otherwise whatever stopped the arena from growing or registering.
    #[inline(always)]
    pub fn alloc(&self, bytes: usize) -> Result<B, Error> {
        self.alloc_aligned(bytes, 1)
    }

    /// Like [`alloc`](Self::alloc), at a multiple of `align`, which is a power of two.
    ///
    /// ```
    /// # let arena = rdma_heap::Arena::builder().build()?;
    /// let sector = arena.alloc_aligned(512, 4096)?;
    /// assert_eq!(sector.as_ptr().addr() % 4096, 0);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for `alloc`.
    #[inline(always)]
    pub fn alloc_aligned(&self, bytes: usize, align: usize) -> Result<B, Error> {
        Ok(B::from_block(self.store.alloc(layout(bytes, align)?)?, bytes))
    }

    /// A buffer of `len` zeros.
    ///
    /// ```
    /// # let arena = rdma_heap::Arena::builder().build()?;
    /// assert_eq!(arena.alloc_zeroed(3)?, [0, 0, 0]);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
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
    /// ```
    /// # let arena = rdma_heap::Arena::builder().build()?;
    /// assert_eq!(arena.alloc_copy(b"hello")?, b"hello");
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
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
    /// ```
    /// use std::time::Duration;
    ///
    /// let arena = rdma_heap::Arena::builder().limit(1 << 20).build()?;
    /// let all = arena.alloc(1 << 20)?;
    /// let refused = arena.alloc_timeout(4096, Duration::from_millis(1)).unwrap_err();
    /// assert_eq!(refused.kind(), rdma_heap::ErrorKind::TimedOut);
    ///
    /// std::thread::spawn(move || drop(all));
    /// assert!(arena.alloc_timeout(4096, Duration::from_secs(60)).is_ok());
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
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
        Ok(B::from_block(self.store.alloc_timeout(layout(bytes, align)?, timeout)?, bytes))
    }

    /// Like [`alloc`](Self::alloc), but at the limit it waits for a buffer to be freed. It works on
    /// any runtime, and may be cancelled. When the arena must grow, another thread faults the memory
    /// in and registers it.
    ///
    /// ```
    /// # let arena = rdma_heap::Arena::builder().build()?;
    /// let reply = async {
    ///     let buffer = arena.alloc_async(4096).await?;
    ///     assert_eq!(buffer.capacity(), 4096);
    ///     Ok::<(), rdma_heap::Error>(())
    /// };
    /// # let mut task = std::pin::pin!(reply);
    /// # let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    /// # while task.as_mut().poll(&mut context)?.is_pending() { std::thread::yield_now() }
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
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
        Ok(B::from_block(self.store.alloc_async(layout(bytes, align)?).await?, bytes))
    }
}

impl<B> Arena<B> {
    /// The name that it was built with.
    pub fn name(&self) -> &str {
        &self.store.plan.name
    }

    /// Its figures now.
    ///
    /// ```
    /// # let arena = rdma_heap::Arena::builder().build()?;
    /// let buffer = arena.alloc(4096)?;
    /// assert_eq!(arena.stats().in_use.current, 4096);
    /// drop(buffer);
    /// assert_eq!(arena.stats().in_use.current, 0);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    pub fn stats(&self) -> ArenaStats {
        self.store.stats()
    }

    /// A bare block, after waiting up to `timeout` for room. The layout's size is not zero.
    pub(crate) fn alloc_block(&self, layout: Layout, timeout: Option<Duration>) -> Result<Block, Error> {
        match timeout {
            None => self.store.alloc(layout),
            Some(timeout) => self.store.alloc_timeout(layout, timeout),
        }
    }

    /// Whether the page map's owner of a block is this arena.
    pub(crate) fn is_owner(&self, owner: Owner) -> bool {
        let ours = std::sync::Arc::as_ptr(&self.store).cast();
        matches!(owner, Owner::Arena(store) if store.as_ptr().cast_const() == ours)
    }
}

impl<B> Clone for Arena<B> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), buffers: PhantomData }
    }
}

impl<B> fmt::Debug for Arena<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena").field("name", &self.name()).finish_non_exhaustive()
    }
}
