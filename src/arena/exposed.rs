//! Arenas that peers or other processes can reach, and their buffers, whose bytes may change at any moment.
//!
//! Those bytes are always initialised, and safe code reaches them only through `Words`. A revoked arena hands out no
//! more buffers. That is what lets one become a [`Buffer`], which may leave its bytes uninitialised.

use std::fmt;
use std::ops::RangeBounds;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::block::Block;
use super::buffer::sealed::FromBlock;
use super::buffer::{Buffer, BufferKind, wr_id_conversions};
use super::handle::Arena;
use crate::attach::{self, Asker, Attachment};
use crate::device::{Descriptor, Device, RemoteKey, Sink, Source};
use crate::error::{Error, ErrorKind};
use crate::os::{Essential, memfd};
use crate::registrar::reentry;
use crate::space::Failure;
use crate::words::Words;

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
/// A new one holds zeros, unless a peer has written there unasked.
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
    block: Block,
    len: usize,
}

impl BufferKind for ExposedBuffer {}

impl FromBlock for ExposedBuffer {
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
    /// If `range` is not inside the buffer, or a lazy attachment cannot register it.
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

    /// Where its first byte is in its arena's [file](ExposedArena::fd). That does not change while it lives.
    ///
    /// # Errors
    /// If the arena is not shared.
    pub fn file_offset(&self) -> Result<usize, Error> {
        self.block.store().offset_in_file(self.as_ptr().addr())
    }

    /// The same bytes as a plain [`Buffer`], with no copy, once the arena has been [revoked](ExposedArena::revoke).
    ///
    /// # Errors
    /// This buffer, while peers can reach it. That is always so in a [shared](super::ArenaBuilder::shared) arena.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        let store = self.block.store();
        // Acquire: pairs with `revoke`.
        if store.file.is_some() || !store.revocation.is_complete.load(Acquire) {
            return Err(self);
        }
        let len = self.len();
        let mut buffer = Buffer::from_block(self.block, len);
        // SAFETY: an exposed buffer's bytes are all initialised, and nothing else can write them any more.
        unsafe { buffer.set_len(len) };
        Ok(buffer)
    }

    wr_id_conversions!();
}

impl fmt::Debug for ExposedBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExposedBuffer").field("at", &self.as_ptr()).field("len", &self.len).finish()
    }
}

impl ExposedArena {
    /// What a peer of this attachment needs to reach the whole of a stable arena. It holds for as long as both live.
    ///
    /// # Errors
    /// As for a [range's](super::ArenaRange::descriptor), and if the arena is not stable.
    pub fn descriptor<D>(&self, on: &Attachment<D>) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D: Device<Key: RemoteKey>,
    {
        self.whole()?.descriptor(on)
    }

    /// The file of a [shared](super::ArenaBuilder::shared) arena, for a process that may read and write all of
    /// it. Send it over a Unix socket, or let a child inherit a duplicate: it is close-on-exec.
    ///
    /// Its size is sealed. A page takes memory only once it is touched, so do not read through all of it.
    ///
    /// # Errors
    /// If the arena is not shared.
    pub fn fd(&self) -> Result<BorrowedFd<'_>, Error> {
        Ok(self.store.shared_file()?.backing.file.get().map_err(|_| Failure::FileClosed)?)
    }

    /// Opens the same file again, for a process that may only read it.
    ///
    /// # Errors
    /// If the arena is not shared, or the file cannot be opened through `/proc`.
    pub fn read_only_fd(&self) -> Result<OwnedFd, Error> {
        memfd::reopen_read_only(self.fd()?).map_err(|errno| {
            let text = format_args!(
                "the arena's file cannot be opened again ({errno}). Check `ulimit -n`, and that /proc is mounted."
            );
            Error::new(ErrorKind::Unsupported, text).with_raw_os_error(errno.0)
        })
    }

    /// Ends every rkey of the arena now, on every attachment. Its buffers keep their bytes.
    ///
    /// From then on, allocating and asking for a descriptor fail with [`Revoked`](ErrorKind::Revoked), and so
    /// does whoever is waiting for room. **The local keys end too**, so let your own transfers complete first.
    /// Later ones register the memory again, with local rights.
    ///
    /// ```
    /// use rdma_heap::{Access, Arena, testing::TestDevice};
    ///
    /// let nic = rdma_heap::attach_lazily(TestDevice::new())?;
    /// let session = Arena::builder().expose(&nic, Access::REMOTE_WRITE).build()?;
    /// let upload = session.alloc_zeroed(4096)?;
    /// let descriptor = upload.descriptor(&nic)?;
    ///
    /// session.revoke()?;
    /// assert!(nic.device().check_remote(&descriptor, Access::REMOTE_WRITE).is_err());
    /// assert_eq!(upload.into_buffer().unwrap(), [0; 4096]);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a device refuses to deregister. Its peers then keep their access, and every later call fails too.
    /// [`Forked`](ErrorKind::Forked) in a child, which cannot end its parent's keys.
    pub fn revoke(&self) -> Result<(), Error> {
        const FORKED: &str = "this arena was built by the parent of this forked process. Revoke it there.";
        let _essential = Essential::begin();
        let store = &self.store;
        if !store.process.is_current() {
            return Err(Error::fixed(ErrorKind::Forked, FORKED));
        }
        reentry::refuse_if_in_device()?;
        // Made now if need be, or a thread that is growing the arena could make and register it after us.
        let zone = store.own_zone()?;
        store.revocation.has_begun.store(true, Relaxed);
        // Pressed for good, so that no cache hands out another block.
        std::mem::forget(store.press());
        let ended = attach::revoke(zone);
        // Release: whoever sees this also sees the caches shut, and peers' last writes.
        store.revocation.is_complete.fetch_or(ended.is_ok(), Release);
        // Each waiter that leaves wakes the next.
        store.wake(1);
        ended
    }
}
