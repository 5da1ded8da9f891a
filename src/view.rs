//! The other process's side of a shared arena.

use std::fmt;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};

use crate::error::{Error, ErrorKind};
use crate::os::memfd;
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
    /// If it is not a sealed file, which could shrink under us, or the kernel refuses to map it.
    pub fn map(file: impl AsFd) -> Result<Self, Error> {
        const UNSEALED: &str = "this file is not a shared arena's: its size is not sealed. Pass the descriptor \
                                that the arena's `fd` or `read_only_fd` gave.";
        let file = file.as_fd();
        if !memfd::cannot_shrink(file) {
            return Err(Error::fixed(ErrorKind::InvalidInput, UNSEALED));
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
