//! The buffer of an exposed arena, whose bytes may change at any moment.
//!
//! Its bytes are always initialised, and safe code reaches them only through `words`.

use std::fmt;
use std::ops::RangeBounds;
use std::sync::atomic::AtomicU64;

use super::block::Block;
use super::handle::Arena;
use super::kind::{BufferKind, sealed, wr_id_conversions};
use super::store::Store;
use super::words::Words;
use crate::attach::{Asker, Attachment, Audience};
use crate::device::{Descriptor, Device, RemoteKey, Sink, Source};
use crate::error::{Error, ErrorKind};

/// An arena that peers or other processes can reach. See [`expose`](crate::ArenaBuilder::expose) and
/// [`shared`](crate::ArenaBuilder::shared).
///
/// ```
/// use rdma_heap::{Access, Arena, ExposedArena};
///
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// let table: ExposedArena = Arena::builder().expose(&nic, Access::REMOTE_READ).build()?;
/// let row = table.alloc_copy(b"for any peer to read")?;
/// let descriptor = row.descriptor(&nic)?;
/// assert!(nic.device().check_remote(&descriptor, Access::REMOTE_READ).is_ok());
/// assert!(nic.device().check_remote(&descriptor, Access::REMOTE_WRITE).is_err());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub type ExposedArena = Arena<ExposedBuffer>;

/// Memory that peers or other processes can reach, from an [`ExposedArena`].
///
/// A peer may write it at any time, so it is never a safe `&[u8]`: copy in, copy out, or use atomics.
/// A new one holds zeros, or whatever its last owner or a peer left there.
///
/// **The rkey in its [`descriptor`](Self::descriptor) also reaches the arena's other buffers, and goes on
/// working after this buffer is freed**, until the arena is [revoked](ExposedArena::revoke) or has gone.
///
/// ```
/// use rdma_heap::{Access, Arena};
///
/// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
/// let mailboxes = Arena::builder().expose(&nic, Access::REMOTE_WRITE).build()?;
/// let mailbox = mailboxes.alloc_zeroed(4096)?;
/// let descriptor = mailbox.descriptor(&nic)?; // Send this to the peer, and hear that it has written.
/// # let mut mailbox = mailbox;
/// # mailbox.copy_in(0, b"ping")?;
/// let mut header = [0; 4];
/// mailbox.copy_out(0, &mut header)?;
/// assert_eq!(&header, b"ping");
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct ExposedBuffer {
    pub(super) block: Block,
    len: usize,
}

impl BufferKind for ExposedBuffer {}

impl sealed::FromBlock for ExposedBuffer {
    #[inline]
    fn from_block(block: Block, len: usize) -> Self {
        Self { block, len }
    }

    fn fill(&mut self, data: Option<&[u8]>) {
        match data {
            Some(data) => _ = self.copy_in(0, data),
            None => self.words().clear(),
        }
    }
}

impl ExposedBuffer {
    /// Its length in bytes: exactly what was asked for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its first byte. Whoever writes through it writes only initialised bytes.
    pub fn as_ptr(&self) -> *mut u8 {
        self.block.start.as_ptr()
    }

    fn words(&self) -> Words<'_> {
        // SAFETY: blocks are aligned to 16 and a multiple of it long, so every word is in the block. An exposed
        // arena's memory is initialised from birth, and our safe methods reach it only through `Words`.
        unsafe { Words::new(self.as_ptr(), self.len) }
    }

    /// Writes `data` from `offset` on, and no other byte.
    ///
    /// # Errors
    /// If that would pass the end. Nothing is written then.
    pub fn copy_in(&mut self, offset: usize, data: &[u8]) -> Result<(), Error> {
        // SAFETY: the block is writable, and `&mut self` keeps our own word accesses away.
        unsafe { self.words().copy_in(offset, data) }
    }

    /// Fills `out` from `offset` on. Bytes that a peer is writing meanwhile may be old or new.
    ///
    /// # Errors
    /// If that would pass the end.
    pub fn copy_out(&self, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        self.words().copy_out(offset, out)
    }

    /// The word at `offset`: a flag that a peer writes, or the target of its atomic operations.
    ///
    /// Most NICs' atomics are atomic only against that NIC's own. While peers use them on a word,
    /// only load it here.
    ///
    /// ```
    /// # use rdma_heap::{Access, Arena};
    /// use std::sync::atomic::Ordering::Acquire;
    ///
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// let counters = Arena::builder().expose(&nic, Access::REMOTE_ATOMIC).build()?;
    /// let pair = counters.alloc_zeroed(16)?;
    /// assert_eq!(pair.atomic_u64(8)?.load(Acquire), 0);
    /// assert!(pair.atomic_u64(4).is_err());
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `offset` is not a multiple of 8, or the word would pass the end.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64, Error> {
        self.words().atomic_u64(offset)
    }

    /// Its bytes, with no copy.
    ///
    /// # Safety
    /// Nothing writes them while the slice lives: no peer, no other process, and no atomic of ours.
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the block has `len` initialised bytes while it is borrowed, and the caller keeps writers away.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    /// Its bytes, with no copy.
    ///
    /// # Safety
    /// No peer or other process reads or writes them while the slice lives.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the block has `len` initialised bytes. `&mut self` keeps this process away from them, and the
        // caller keeps peers and other processes away.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }

    /// The address, length and key of a part.
    fn locate<D: Device>(
        &self,
        on: &Attachment<D>,
        range: impl RangeBounds<usize>,
    ) -> Result<(usize, usize, D::Key), Error> {
        let (range, start) = (self.words().checked(range)?, self.as_ptr().addr());
        // SAFETY: `self` keeps the block alive, and no block is empty.
        let key = unsafe { on.key(start, self.len.max(1), Asker::Locate) }?;
        Ok((start + range.start, range.len(), key))
    }

    /// What a peer of this attachment needs to reach the buffer.
    ///
    /// # Errors
    /// If the arena is not exposed on this attachment, or has been revoked.
    pub fn descriptor<D>(&self, on: &Attachment<D>) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D: Device<Key: RemoteKey>,
    {
        self.block.store().check_reachable(on)?;
        let (address, len, key) = self.locate(on, ..)?;
        Ok(key.describe(address as u64, len as u64))
    }

    /// The segment for sending part of it (`..` for all).
    ///
    /// # Errors
    /// If the arena is exposed on other attachments only, or `range` is not inside the buffer.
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

    wr_id_conversions!();
}

impl fmt::Debug for ExposedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExposedBuffer").field("at", &self.as_ptr()).field("len", &self.len).finish()
    }
}

impl ExposedArena {
    /// What a peer of this attachment needs to reach the whole of a
    /// [`fixed`](super::ArenaBuilder::fixed) arena. It holds for as long as both live.
    ///
    /// # Errors
    /// If the arena is not fixed, is not exposed on this attachment, or has been revoked.
    pub fn descriptor<D>(&self, on: &Attachment<D>) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D: Device<Key: RemoteKey>,
    {
        const NOT_FIXED: &str =
            "only a fixed arena is one range with one key. Ask each buffer for its descriptor.";
        let fixed = self.store.plan.fixed.ok_or(Error::fixed(ErrorKind::InvalidInput, NOT_FIXED))?;
        self.store.check_reachable(on)?;
        let start = self.store.global.space().base() + fixed.offset;
        // SAFETY: the arena keeps its grains for as long as a block would.
        let key = unsafe { on.key(start, fixed.size, Asker::Locate) }?;
        Ok(key.describe(start as u64, fixed.size as u64))
    }
}

impl Store {
    /// Refuses an rkey that would open nothing. An attachment that is not named refuses for itself.
    fn check_reachable<D: Device>(&self, on: &Attachment<D>) -> Result<(), Error> {
        const ONLY_SHARED: &str = "this arena is shared with other processes, but peers have no right to it. Build it with `expose` too.";
        self.revocation.check()?;
        if matches!(self.plan.audience, Audience::Everyone) && !on.is_exposed() {
            return Err(Error::fixed(ErrorKind::NotRegistered, ONLY_SHARED));
        }
        Ok(())
    }
}
