//! The ranges and the blocks of a stable arena, and where an address is in one or in a shared arena's file.

use std::fmt;
use std::ops::Range;

use super::handle::Arena;
use super::open::OpenStore;
use super::store::Store;
use crate::attach::{Asker, Attachment, Audience, UNNAMED};
use crate::device::{Descriptor, Device, RemoteKey};
use crate::error::{Error, ErrorKind};
use crate::os::memory;
use crate::size::Size;
use crate::space::SharedFile;

/// A part of a stable arena that no buffer straddles, from [`Arena::ranges`]. It keeps the arena's memory.
#[derive(Clone)]
pub struct ArenaRange {
    store: OpenStore,
    addresses: Range<usize>,
    offset: usize,
}

impl<B> Arena<B> {
    /// All of a *stable* arena, in order, for a transport that registers ranges itself.
    ///
    /// An arena is stable if it is [fixed](super::ArenaBuilder::fixed), or its reserve equals its limit and is 2 MiB or
    /// more. Its pages, addresses and keys then never change. It is one range, unless a device takes less than that at
    /// once, as io_uring does. Attaching such a device later divides the list further, and earlier lists stay true.
    ///
    /// ```
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// let tier = rdma_heap::Arena::builder().reserve(6 << 20).limit(6 << 20).build()?;
    /// let (ranges, buffer) = (tier.ranges()?, tier.alloc_copy(b"anywhere in it")?);
    /// assert_eq!((ranges.len(), ranges[0].offset(), ranges[0].len()), (1, 0, 6 << 20));
    /// assert_eq!(ranges[0].key(&nic)?, nic.locate(&buffer)?.key());
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the arena is not stable.
    pub fn ranges(&self) -> Result<Vec<ArenaRange>, Error> {
        let (whole, seams) = (self.whole()?, self.store.own_zone()?.lock().seams());
        let Range { start, end } = whole.addresses;
        let ends: Vec<_> = [start].into_iter().chain(seams).chain([end]).collect();
        let range = |ends: &[usize]| ArenaRange {
            addresses: ends[0]..ends[1],
            offset: ends[0] - start,
            ..whole.clone()
        };
        Ok(ends.windows(2).map(range).collect())
    }

    pub(super) fn whole(&self) -> Result<ArenaRange, Error> {
        const GROWS: &str = "only a stable arena has ranges with one key each. Give it a reserve that equals its limit, \
                             of 2 MiB or more, or ask each buffer for its descriptor.";
        let span = self.store.span.get().filter(|_| self.store.plan.is_stable());
        let addresses = span.ok_or(Error::fixed(ErrorKind::InvalidInput, GROWS))?.clone();
        Ok(ArenaRange { store: self.store.clone(), addresses, offset: 0 })
    }

    /// How far `pointer` is from the start of a stable or a shared arena, if it is in it.
    pub fn offset_of<T: ?Sized>(&self, pointer: *const T) -> Option<usize> {
        self.store.offset_of(pointer.addr())
    }

    /// The number of the block that `pointer` is in, if the arena has a [block size](super::ArenaBuilder::block_size).
    ///
    /// ```
    /// let tier = rdma_heap::Arena::builder().reserve(4 << 20).limit(4 << 20).block_size(528_384).build()?;
    /// let (_first, second) = (tier.alloc(528_384)?, tier.alloc(100)?);
    /// assert_eq!((tier.block_number(second.as_ptr()), tier.block_count()), (Some(1), Some(7)));
    /// assert_eq!(tier.offset_of(second.as_ptr()), tier.block_stride());
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    pub fn block_number<T: ?Sized>(&self, pointer: *const T) -> Option<usize> {
        Some(self.offset_of(pointer)? / self.block_stride()?)
            .filter(|&number| Some(number) < self.block_count())
    }

    /// The bytes from one block to the next: the block size, rounded up to 4 KiB.
    pub fn block_stride(&self) -> Option<usize> {
        self.store.plan.stride()
    }

    /// Every block's number is below this. One that would straddle two [ranges](Self::ranges) is never handed out.
    pub fn block_count(&self) -> Option<usize> {
        Some(self.store.span.get()?.len() / self.block_stride()?)
    }

    /// Where an address is in the file of a shared arena.
    pub(crate) fn offset_in_file(&self, address: usize) -> Result<usize, Error> {
        self.store.offset_in_file(address)
    }
}

#[expect(clippy::len_without_is_empty, reason = "no range is empty")]
impl ArenaRange {
    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        memory::pointer(self.addresses.start)
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.addresses.len()
    }

    /// How far it is from the start of the arena, and of its file if it is shared.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The key for all of it on any attachment, for as long as both live and the arena is not revoked.
    ///
    /// # Errors
    /// If the device takes less than this at once, or a lazy attachment cannot register it.
    pub fn key<D: Device>(&self, on: &Attachment<D>) -> Result<D::Key, Error> {
        let (name, most) = (&on.registrar().name, on.registrar().limits.max_len);
        if self.len() > most {
            let (most, len) = (Size(most), Size(self.len()));
            let text = format_args!(
                "{name} takes at most {most} at once, so it has no one key for this {len}. Ask the arena for its \
                 ranges after the device is attached, or ask each buffer."
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        // SAFETY: the arena keeps its grains for as long as a block would.
        unsafe { on.key(self.addresses.start, self.len(), Asker::Locate) }
    }

    /// What a peer of this attachment needs to reach all of it.
    ///
    /// # Errors
    /// As for [`key`](Self::key), and if the arena is not exposed on this attachment, or has been revoked.
    pub fn descriptor<D>(&self, on: &Attachment<D>) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D: Device<Key: RemoteKey>,
    {
        self.store.check_reachable(on)?;
        Ok(self.key(on)?.describe(self.addresses.start as u64, self.len() as u64))
    }
}

impl fmt::Debug for ArenaRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArenaRange").field("at", &self.as_ptr()).field("len", &self.len()).finish()
    }
}

impl Store {
    fn offset_of(&self, address: usize) -> Option<usize> {
        self.span.get().filter(|span| span.contains(&address)).map(|span| address - span.start)
    }

    pub(super) fn shared_file(&self) -> Result<&SharedFile, Error> {
        const PRIVATE: &str =
            "this arena is in no file. Build it with `shared` (in C, RDMA_HEAP_ARENA_SHARED).";
        self.file.as_ref().ok_or(Error::fixed(ErrorKind::InvalidInput, PRIVATE))
    }

    pub(super) fn offset_in_file(&self, address: usize) -> Result<usize, Error> {
        self.shared_file()?;
        self.offset_of(address).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format_args!("{address:#x} is not in arena {:?}.", self.plan.name),
            )
        })
    }

    /// Refuses an rkey that would open nothing.
    pub(super) fn check_reachable<D: Device>(&self, on: &Attachment<D>) -> Result<(), Error> {
        self.revocation.check()?;
        let is_open = match &self.plan.audience {
            Audience::Everyone => on.is_exposed(),
            named => named.rights_of(on.serial()).is_some_and(|rights| rights.is_remote()),
        };
        if is_open { Ok(()) } else { Err(Error::fixed(ErrorKind::NotRegistered, UNNAMED)) }
    }
}
