//! The other process's side of a shared arena: a mapping of its file, and that mapping's keys on a device.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, Range, RangeBounds};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};

use memmap2::{MmapOptions, MmapRaw};

use crate::attach::Attachment;
use crate::device::verbs::Verbs;
use crate::device::{Access, Descriptor, Device, RemoteKey, Sink, Source};
use crate::error::{Error, ErrorKind};
use crate::os::{memfd, notice};
use crate::prefault;
use crate::registrar::Registration;
use crate::space::GRAIN;
use crate::words::Words;

/// The whole of another process's [shared](crate::ArenaBuilder::shared) arena, in which a buffer is found by
/// its [offset](crate::ExposedBuffer::file_offset).
///
/// It is only a mapping, and does not start the heap. The owner must keep a buffer for as long as it is used here:
/// afterwards those bytes are zeros, or another buffer's. They may change at any moment, so they are never a
/// safe `&[u8]`.
///
/// ```
/// use rdma_heap::{Arena, ArenaView};
///
/// let replies = Arena::builder().limit(1 << 20).shared().build()?;
/// let reply = replies.alloc_zeroed(2)?;
///
/// let mut view = ArenaView::map(replies.fd()?)?; // In the worker.
/// view.copy_in(reply.file_offset()?, b"OK")?;
///
/// let mut seen = [0; 2];
/// reply.copy_out(0, &mut seen)?;
/// assert_eq!(&seen, b"OK");
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct ArenaView {
    mapping: MmapRaw,
    is_writable: bool,
}

impl ArenaView {
    /// Maps the file, for writing too unless it was opened read-only. The descriptor may be closed afterwards.
    ///
    /// # Errors
    /// If it is empty, or is not sealed and so could shrink under us, or the kernel refuses to map it.
    pub fn map(file: impl AsFd) -> Result<Self, Error> {
        const FOREIGN: &str = "this file is not a shared arena's: it is empty, or its size is not sealed. Pass the \
                               descriptor that the arena's `fd` or `read_only_fd` gave.";
        let file = file.as_fd();
        if !memfd::has_lasting_bytes(file) {
            return Err(Error::fixed(ErrorKind::InvalidInput, FOREIGN));
        }
        let (mut options, is_writable) = (MmapOptions::new(), memfd::is_writable(file));
        // Otherwise the whole of a hugetlb file would be set aside in the pool.
        options.no_reserve_swap();
        let mapped = match is_writable {
            true => options.map_raw(file.as_raw_fd()),
            false => options.map_raw_read_only(file.as_raw_fd()),
        };
        let mapping = mapped.map_err(|error| {
            let text = format_args!("the arena's file cannot be mapped ({error}). Check `ulimit -v`.");
            Error::new(ErrorKind::OutOfMemory, text).with_errno(error.raw_os_error())
        })?;
        Ok(Self { mapping, is_writable })
    }

    /// The size of the file in bytes.
    pub fn size(&self) -> usize {
        self.mapping.len()
    }

    /// The byte at offset 0. Whoever writes through it writes only initialised bytes.
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_mut_ptr()
    }

    fn words(&self) -> Words<'_> {
        // SAFETY: the mapping is whole pages of a file that cannot shrink, and a file's bytes are initialised.
        // Our safe methods reach it only through `Words`, and check before they write.
        unsafe { Words::new(self.as_ptr(), self.size()) }
    }

    fn check_writable(&self) -> Result<(), Error> {
        const READ_ONLY: &str =
            "this view is read-only. Have the owner send `fd` in place of `read_only_fd`.";
        if self.is_writable { Ok(()) } else { Err(Error::fixed(ErrorKind::PermissionDenied, READ_ONLY)) }
    }

    /// Fills `out` from `offset` on. Bytes that are being written meanwhile may be old or new.
    ///
    /// # Errors
    /// If that would pass the end of the file.
    pub fn copy_out(&self, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        self.words().copy_out(offset, out)
    }

    /// Writes `data` from `offset` on, and no other byte.
    ///
    /// # Errors
    /// If the view is read-only, or that would pass the end of the file. Nothing is written then.
    pub fn copy_in(&mut self, offset: usize, data: &[u8]) -> Result<(), Error> {
        self.check_writable()?;
        // SAFETY: the mapping is writable, and `&mut self` keeps our own word accesses away.
        unsafe { self.words().copy_in(offset, data) }
    }

    /// The word at `offset`, as the owner's [`atomic_u64`](crate::ExposedBuffer::atomic_u64) has it.
    ///
    /// # Errors
    /// If the view is read-only, `offset` is not a multiple of 8, or the word would pass the end of the file.
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64, Error> {
        self.check_writable()?;
        self.words().atomic_u64(offset)
    }

    /// The `len` bytes at `offset`, with no copy.
    ///
    /// # Errors
    /// If they would pass the end of the file.
    ///
    /// # Safety
    /// While the slice lives, the owner keeps the buffer, and no process or peer writes it.
    pub unsafe fn slice(&self, offset: usize, len: usize) -> Result<&[u8], Error> {
        self.words().checked(offset..offset.saturating_add(len))?;
        // SAFETY: the bytes are in the mapping, and the caller keeps writers away.
        Ok(unsafe { std::slice::from_raw_parts(self.as_ptr().add(offset), len) })
    }

    /// Registers all of the file on this process's own device, in as few pieces as that allows. It pins the owner's
    /// pages and copies none, but it gives the file every page that it lacks, so it suits a
    /// [stable](crate::Arena::ranges) arena best.
    ///
    /// ```
    /// use rdma_heap::{Access, Arena, ArenaView};
    ///
    /// let tier = Arena::builder().reserve(4 << 20).limit(4 << 20).shared().build()?;
    /// let block = tier.alloc_copy(b"for the worker to send")?;
    /// let (file, offset) = (tier.read_only_fd()?, block.file_offset()?);
    ///
    /// // In the worker:
    /// # let nic = rdma_heap::attach_lazily(rdma_heap::testing::TestDevice::new())?;
    /// let view = ArenaView::map(&file)?.register(&nic, Access::LOCAL_READ)?;
    /// assert!(nic.device().check_source(&view.source(offset..offset + 22)?).is_ok());
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `access` would let a device write a read-only view, the missing pages would not fit, or the device refuses.
    /// io_uring takes only a view that is writable.
    pub fn register<D: Device>(self, on: &Attachment<D>, access: Access) -> Result<RegisteredView<D>, Error> {
        if access.contains(Access::LOCAL_WRITE) {
            self.check_writable()?;
        }
        let (limits, all) = (on.registrar().limits, self.as_ptr().addr()..self.as_ptr().addr() + self.size());
        if limits.pins {
            prefault::check_room_for(all.clone())?;
        }
        let piece = (limits.max_len / GRAIN * GRAIN).max(GRAIN).min(all.len());
        let (view, nic) = (ManuallyDrop::new(self), on.clone());
        let mut this =
            RegisteredView { view, nic, access, piece, pieces: Vec::new(), bridges: Mutex::default() };
        for start in all.clone().step_by(piece) {
            this.pieces.push(this.register(start..all.end.min(start + piece))?);
        }
        Ok(this)
    }
}

/// An [`ArenaView`] with keys on a device, from [`ArenaView::register`]. Its ranges are of offsets in the file.
/// Dropping it ends the keys.
pub struct RegisteredView<D: Device = Verbs> {
    /// It stays mapped for good if the device will not let go of it.
    view: ManuallyDrop<ArenaView>,
    nic: Attachment<D>,
    access: Access,
    /// The length of each of `pieces` but the last.
    piece: usize,
    pieces: Vec<Registration<D>>,
    /// The owner knows nothing of our pieces, so a buffer may straddle two. These reach across such places.
    bridges: Mutex<Vec<Registration<D>>>,
}

impl<D: Device> RegisteredView<D> {
    /// The segment for sending these bytes. Where they straddle two pieces, the first call registers them.
    ///
    /// # Errors
    /// If they are not inside the file, or the device refuses.
    pub fn source(&self, range: impl RangeBounds<usize>) -> Result<Source<'_, D::Key>, Error> {
        self.locate(range).map(|(bytes, key)| Source::new(bytes.start, bytes.len(), key))
    }

    /// The segment for receiving into these bytes. The owner must have given them to this process.
    ///
    /// # Errors
    /// As for [`source`](Self::source), and if the view was registered without `LOCAL_WRITE`.
    pub fn sink(&self, range: impl RangeBounds<usize>) -> Result<Sink<'_, D::Key>, Error> {
        const READ_ONLY: &str =
            "this view is registered for reading only. Register it with `Access::LOCAL_WRITE`.";
        if !self.access.contains(Access::LOCAL_WRITE) {
            return Err(Error::fixed(ErrorKind::PermissionDenied, READ_ONLY));
        }
        self.locate(range).map(|(bytes, key)| Sink::new(bytes.start, bytes.len(), key))
    }

    /// What a peer needs to reach these bytes. **Its rkey reaches the other buffers too**, until this view is dropped.
    ///
    /// # Errors
    /// As for [`source`](Self::source), and if the view was registered with no remote right.
    pub fn descriptor(
        &self,
        range: impl RangeBounds<usize>,
    ) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D::Key: RemoteKey,
    {
        const LOCAL: &str =
            "this view gives peers no right. Register it with one, such as `Access::REMOTE_READ`.";
        if !self.access.is_remote() {
            return Err(Error::fixed(ErrorKind::NotRegistered, LOCAL));
        }
        self.locate(range).map(|(bytes, key)| key.describe(bytes.start as u64, bytes.len() as u64))
    }

    /// As [`ArenaView::copy_in`].
    ///
    /// # Errors
    /// As for that.
    pub fn copy_in(&mut self, offset: usize, data: &[u8]) -> Result<(), Error> {
        self.view.copy_in(offset, data)
    }

    /// The addresses of these offsets, and their key.
    fn locate(&self, range: impl RangeBounds<usize>) -> Result<(Range<usize>, D::Key), Error> {
        self.nic.registrar().check_process()?;
        let (offsets, base) = (self.words().checked(range)?, self.as_ptr().addr());
        let bytes = base + offsets.start..base + offsets.end;
        let first = &self.pieces[(offsets.start / self.piece).min(self.pieces.len() - 1)];
        if bytes.end <= first.range.end {
            return Ok((bytes, first.key));
        }
        let mut bridges = self.bridges.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(bridge) =
            bridges.iter().find(|it| it.range.start <= bytes.start && bytes.end <= it.range.end)
        {
            return Ok((bytes, bridge.key));
        }
        // Powers of two keep the bridges of one seam few, whatever buffers come to lie there.
        let seam = first.range.end;
        let reach = (seam - bytes.start).max(bytes.end - seam).next_power_of_two().max(GRAIN / 2);
        let wide = seam.saturating_sub(reach).max(base)..(seam + reach).min(base + self.size());
        let bridge = self.register(if wide.len() <= self.piece { wide } else { bytes.clone() })?;
        let key = bridge.key;
        bridges.push(bridge);
        Ok((bytes, key))
    }

    fn register(&self, addresses: Range<usize>) -> Result<Registration<D>, Error> {
        // SAFETY: the addresses are in the mapping, which outlives every registration. Its bytes may change at any
        // moment already, so a device or a peer may have any right that the mapping has.
        unsafe { self.nic.registrar().register(addresses, self.access) }
    }
}

impl<D: Device> Deref for RegisteredView<D> {
    type Target = ArenaView;

    fn deref(&self) -> &ArenaView {
        &self.view
    }
}

impl<D: Device> Drop for RegisteredView<D> {
    fn drop(&mut self) {
        let bridges = self.bridges.get_mut().unwrap_or_else(PoisonError::into_inner);
        match self.pieces.iter_mut().chain(bridges).map(Registration::end).fold(Ok(()), Result::and) {
            // SAFETY: it is dropped nowhere else, and no device reaches it any more.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.view) },
            Err(error) => notice::once!(Other, "{error}"),
        }
    }
}

impl<D: Device> fmt::Debug for RegisteredView<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegisteredView")
            .field("view", &*self.view)
            .field("on", &self.nic)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for ArenaView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArenaView")
            .field("at", &self.as_ptr())
            .field("size", &self.size())
            .field("is_writable", &self.is_writable)
            .finish()
    }
}
