//! The buffer of an exposed arena, whose bytes may change at any moment.
//!
//! Through `&self`, every access is an atomic one to a whole aligned word, so that no two can race
//! with different sizes. Blocks are aligned to 16 and a multiple of it long, so every word is inside.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use super::block::Block;
use super::{ExposedArena, sealed, within, wr_id_conversions};
use crate::attach::{Asker, Attachment};
use crate::device::{Descriptor, Device, RemoteKey, Sink, Source};
use crate::error::{Error, ErrorKind};

const WORD: usize = size_of::<u64>();

/// Memory that peers can reach, from an [`ExposedArena`].
///
/// A peer may write it at any time, so it is never a safe `&[u8]`: copy in, copy out, or use atomics.
/// A new one holds zeros, or whatever its last owner or a peer left there.
///
/// **The rkey in its [`descriptor`](Self::descriptor) reaches the whole region**, with the arena's
/// other buffers in it, **and goes on working after this buffer is freed.**
///
/// ```no_run
/// use rdma_heap::{Access, Arena, Verbs};
///
/// let nic = rdma_heap::attach(Verbs::open_default()?)?;
/// let mailboxes = Arena::builder().expose(&nic, Access::REMOTE_WRITE).build()?;
/// let mailbox = mailboxes.alloc_zeroed(4096)?;
/// let descriptor = mailbox.descriptor(&nic)?; // Send this to the peer, and hear that it has written.
/// let mut header = [0; 16];
/// mailbox.copy_out(0, &mut header)?;
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct ExposedBuffer {
    block: Block,
    len: usize,
}

impl sealed::FromBlock for ExposedBuffer {
    #[inline]
    fn from_block(block: Block, len: usize) -> Self {
        Self { block, len }
    }

    fn fill(&mut self, data: Option<&[u8]>) {
        match data {
            Some(data) => _ = self.copy_in(0, data),
            None => self.words().iter().for_each(|word| word.store(0, Relaxed)),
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

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the words are in the block, and an exposed arena's memory is initialised from birth.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len.div_ceil(WORD)) }
    }

    fn checked(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>, Error> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        within(bounds, self.len).ok_or_else(|| {
            let shown =
                within(bounds, usize::MAX).map_or(format!("{bounds:?}"), |range| format!("{range:?}"));
            Error::new(
                ErrorKind::InvalidInput,
                format_args!("bytes {shown} are not inside a buffer of {}.", self.len),
            )
        })
    }

    /// Writes `data` from `offset` on, and no other byte.
    ///
    /// # Errors
    /// If that would pass the end. Nothing is written then.
    pub fn copy_in(&mut self, offset: usize, data: &[u8]) -> Result<(), Error> {
        let range = self.checked(offset..offset.saturating_add(data.len()))?;
        let (head, rest) = data.split_at((offset.next_multiple_of(WORD) - offset).min(data.len()));
        let (whole, tail) = rest.as_chunks::<WORD>();
        for (word, bytes) in self.words()[offset.div_ceil(WORD)..].iter().zip(whole) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        for (at, &byte) in (offset..).zip(head).chain((range.end - tail.len()..).zip(tail)) {
            // SAFETY: the byte is in the block, and `&mut self` keeps our own word accesses away.
            unsafe { AtomicU8::from_ptr(self.as_ptr().add(at)) }.store(byte, Relaxed);
        }
        Ok(())
    }

    /// Fills `out` from `offset` on. Bytes that a peer is writing meanwhile may be old or new.
    ///
    /// # Errors
    /// If that would pass the end.
    pub fn copy_out(&self, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        self.checked(offset..offset.saturating_add(out.len()))?;
        let mut words = self.words()[offset / WORD..].iter().map(|word| word.load(Relaxed).to_ne_bytes());
        let skip = offset % WORD;
        let (head, rest) = out.split_at_mut((WORD - skip).min(out.len()));
        head.copy_from_slice(&words.next().unwrap_or_default()[skip..][..head.len()]);
        let (whole, tail) = rest.as_chunks_mut::<WORD>();
        whole.iter_mut().zip(&mut words).for_each(|(bytes, word)| *bytes = word);
        tail.copy_from_slice(&words.next().unwrap_or_default()[..tail.len()]);
        Ok(())
    }

    /// The word at `offset`: a flag that a peer writes, or the target of its atomic operations.
    ///
    /// Most NICs' atomics are atomic only against that NIC's own. While peers use them on a word,
    /// only load it here.
    ///
    /// # Errors
    /// If `offset` is not a multiple of 8, or the word would pass the end.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64, Error> {
        self.checked(offset..offset.saturating_add(WORD))?;
        if !offset.is_multiple_of(WORD) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("a word's offset must be a multiple of 8, not {offset}."),
            ));
        }
        Ok(&self.words()[offset / WORD])
    }

    /// Its bytes, with no copy.
    ///
    /// # Safety
    /// Nothing writes them while the slice lives: no peer, and no atomic of ours.
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.as_ptr(), self.len) }
    }

    /// Its bytes, with no copy.
    ///
    /// # Safety
    /// No peer reads or writes them while the slice lives.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len) }
    }

    /// The address, length and key of a part.
    fn locate<D: Device>(
        &self,
        on: &Attachment<D>,
        range: impl RangeBounds<usize>,
    ) -> Result<(usize, usize, D::Key), Error> {
        let (range, start) = (self.checked(range)?, self.as_ptr().addr());
        // SAFETY: `self` keeps the block alive, and no block is empty.
        Ok((start + range.start, range.len(), unsafe { on.key(start, self.len.max(1), Asker::Locate) }?))
    }

    /// What a peer of this attachment needs to reach the buffer.
    ///
    /// # Errors
    /// If the arena is not exposed on this attachment.
    pub fn descriptor<D>(&self, on: &Attachment<D>) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D: Device<Key: RemoteKey>,
    {
        Ok(self.source(on, ..)?.descriptor())
    }

    /// The segment for sending part of it (`..` for all).
    ///
    /// # Errors
    /// If the arena is not exposed on this attachment, or `range` is not inside the buffer.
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
    /// If the arena is not fixed, or not exposed on this attachment.
    pub fn descriptor<D>(&self, on: &Attachment<D>) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D: Device<Key: RemoteKey>,
    {
        const NOT_FIXED: &str =
            "only a fixed arena is one range with one key. Ask each buffer for its descriptor.";
        let fixed = self.handle.plan.fixed.ok_or(Error::fixed(ErrorKind::InvalidInput, NOT_FIXED))?;
        let start = self.handle.global.space().base() + fixed.offset;
        // SAFETY: the arena keeps its grains for as long as a block would.
        Ok(unsafe { on.key(start, fixed.size, Asker::Locate) }?.describe(start as u64, fixed.size as u64))
    }
}
