//! The heap as an io_uring's fixed buffers, for `READ_FIXED`, `WRITE_FIXED` and zero-copy sends.
//!
//! Each registration takes one slot of the ring's table of buffers, and its key is that slot's number:
//! the `buf_index` of a request. Needs Linux 5.13.
//!
//! ```
//! use std::os::fd::AsRawFd;
//!
//! use io_uring::{IoUring, opcode::ReadFixed, types::Fd};
//! use rdma_heap::io_uring::Ring;
//!
//! #[global_allocator]
//! static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
//!
//! fn main() -> std::io::Result<()> {
//!     # if IoUring::new(8).is_err() { return Ok(()) } // A container may forbid io_uring.
//!     let mut ring = IoUring::new(8)?;
//!     let disk = rdma_heap::attach_lazily(Ring::new(&ring)?)?;
//!     let file = std::fs::File::open("/dev/zero")?;
//!
//!     let mut data = vec![7u8; 4096];
//!     let sink = disk.locate_mut(&mut data)?;
//!     let read = ReadFixed::new(Fd(file.as_raw_fd()), sink.as_mut_ptr(), sink.len() as u32, sink.key());
//!     // SAFETY: `data` is left alone until the read is over.
//!     unsafe { ring.submission().push(&read.build()) }.expect("an empty queue has room");
//!     ring.submit_and_wait(1)?;
//!
//!     assert_eq!(ring.completion().next().unwrap().result(), 4096);
//!     assert_eq!(data, [0; 4096]);
//!     Ok(())
//! }
//! ```

use std::collections::VecDeque;
use std::ffi::{c_uint, c_void};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::{self, NonNull};
use std::{fmt, io};

use crate::device::{Access, Device, Limits};
use crate::error::{Error, ErrorKind};
use crate::os::fork::{NoFork, Process};
use crate::os::{Lock, kernel, notice};
use crate::size::{GIB, Size};

const IORING_REGISTER_BUFFERS: c_uint = 0;
const IORING_UNREGISTER_BUFFERS: c_uint = 1;
const IORING_REGISTER_BUFFERS_UPDATE: c_uint = 16;

const MOST_SLOTS: usize = 1 << 14;
const EMPTY: libc::iovec = libc::iovec { iov_base: ptr::null_mut(), iov_len: 0 };

/// The table of fixed buffers of a ring that the caller made and submits to.
///
/// A ring has one table, and this owns it until dropped: register no other buffers on the ring, and do
/// not unregister these. It holds a descriptor of its own, so the ring stays open as long as it lives.
///
/// Before Linux 6.13, released memory stays pinned until every earlier request that uses a fixed buffer or file is
/// over. The emptied table stays too, since removing it would wait for those. To attach the ring again, unregister it.
///
/// # Rings with a single issuer
/// The kernel lets only one thread change the table of an `IORING_SETUP_SINGLE_ISSUER` ring. Attach on
/// that thread. Whatever needs a registration on another thread fails, an arena's growth included, so
/// reserve ahead. Memory that another thread releases stays pinned until [`flush`](Self::flush).
///
/// ```
/// use rdma_heap::{Device, io_uring::Ring};
///
/// # if io_uring::IoUring::new(8).is_err() { return Ok(()) } // A container may forbid io_uring.
/// let ring = io_uring::IoUring::new(8)?;
/// let table = Ring::with_slots(&ring, 64)?;
/// assert_eq!(table.limits().max_registrations, 64);
/// assert!(Ring::new(&ring).is_err()); // it has its one table
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Ring {
    fd: RingFile,
    name: String,
    capacity: usize,
    slots: Lock<UnusedSlots>,
    /// A forked child shares the table with its parent, and must not change it.
    process: Process,
}

/// Our descriptor of the ring. A program may close what it does not know of, and the number may then be another file's.
struct RingFile {
    file: ManuallyDrop<File>,
    /// The device and the inode, which each ring has to itself.
    identity: (u64, u64),
}

impl RingFile {
    fn duplicate(ring: BorrowedFd<'_>) -> io::Result<Self> {
        let file = File::from(ring.try_clone_to_owned()?);
        let status = file.metadata()?;
        Ok(Self { file: ManuallyDrop::new(file), identity: (status.dev(), status.ino()) })
    }

    fn is_ours(&self) -> bool {
        self.file.metadata().is_ok_and(|status| (status.dev(), status.ino()) == self.identity)
    }
}

impl Drop for RingFile {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: only this drops the file, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}

/// The slots that no registration has.
struct UnusedSlots {
    /// Longest empty first, so that a key used too late most likely finds nothing.
    free: VecDeque<u16>,
    /// Released on a thread that may not empty them.
    deferred: Vec<u16>,
}

/// A slot of a [`Ring`] that is in use.
#[derive(Debug)]
pub struct Slot(u16);

impl Ring {
    /// Gives `ring` an empty table of 4,096 slots.
    ///
    /// The `io-uring` crate's ring is `AsFd` with that crate's `io_safety` feature. For liburing, pass
    /// `BorrowedFd::borrow_raw(ring.ring_fd)`.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it is not a ring or has a table already, and
    /// [`Unsupported`](ErrorKind::Unsupported) on a kernel that is too old.
    pub fn new(ring: impl AsFd) -> Result<Self, Error> {
        Self::with_slots(ring, 4096)
    }

    /// Like [`new`](Self::new), with 1 to 16,384 slots. Each region and each foreign buffer takes one.
    ///
    /// # Errors
    /// Those of `new`, and [`InvalidInput`](ErrorKind::InvalidInput) for a count out of that range.
    pub fn with_slots(ring: impl AsFd, slots: usize) -> Result<Self, Error> {
        let name = format!("io_uring (fd {})", ring.as_fd().as_raw_fd());
        if !(1..=MOST_SLOTS).contains(&slots) {
            let text = format_args!("{name} cannot have {slots} slots: ask for 1 to {MOST_SLOTS}.");
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let fd = RingFile::duplicate(ring.as_fd()).map_err(|error| explain(&name, &error))?;
        // Empty entries make a sparse table on kernels that are older than the flag for one.
        let table = vec![EMPTY; slots];
        // SAFETY: this operation reads that many `iovec`s.
        unsafe { call(&fd, IORING_REGISTER_BUFFERS, table.as_ptr().cast(), slots) }
            .map_err(|error| explain(&name, &error))?;
        let lists = UnusedSlots { free: (0..slots as u16).collect(), deferred: Vec::new() };
        Ok(Self { fd, name, capacity: slots, slots: Lock::new(lists), process: Process::current() })
    }

    /// Unpins the memory that other threads released, on a ring with a single issuer. Call it on the
    /// ring's thread when that is idle; each registration does so too. Other rings never need it.
    ///
    /// # Errors
    /// If there is such memory and this is not the ring's thread, and in a forked child.
    pub fn flush(&self) -> Result<(), Error> {
        if !self.process.is_current() {
            let text = "this ring belongs to the parent of this forked process. Make a new one.";
            return Err(Error::fixed(ErrorKind::Forked, text));
        }
        let _no_fork = NoFork::new();
        loop {
            // The lock ends with this statement, since `empty` takes it again.
            let deferred = self.slots.lock().deferred.pop();
            let Some(slot) = deferred else { return Ok(()) };
            self.empty(slot).map_err(|error| explain(&self.name, &error))?;
        }
    }

    /// Empties a slot, or leaves it for the next `flush`.
    fn empty(&self, slot: u16) -> io::Result<()> {
        let emptied = self.set(slot, EMPTY);
        let mut slots = self.slots.lock();
        if emptied.is_ok() {
            slots.free.push_back(slot)
        } else {
            slots.deferred.push(slot)
        }
        emptied
    }

    /// Puts `buffer` in a slot of the kernel's table, in place of what was there.
    fn set(&self, slot: u16, buffer: libc::iovec) -> io::Result<()> {
        /// `struct io_uring_rsrc_update2`.
        #[repr(C)]
        struct Update {
            offset: u32,
            resv: u32,
            data: *const libc::iovec,
            tags: u64,
            nr: u32,
            resv2: u32,
        }
        let update = Update { offset: slot.into(), resv: 0, data: &buffer, tags: 0, nr: 1, resv2: 0 };
        // SAFETY: this operation reads the update and its one `iovec`.
        unsafe {
            call(&self.fd, IORING_REGISTER_BUFFERS_UPDATE, (&raw const update).cast(), size_of::<Update>())
        }
    }

    /// Explains the refusals that are io_uring's own. The heap explains the rest.
    fn refusal(&self, error: io::Error, len: usize) -> io::Error {
        let (name, errno) = (&self.name, error.raw_os_error());
        match errno {
            Some(libc::EFAULT | libc::EOPNOTSUPP) => {
                let text = format_args!(
                    "{name} cannot register {}: {error}. A fixed buffer must be mapped and writable, even \
                     one that is only read, and not a shared mapping of a file on disk. Use a plain READ or \
                     WRITE for this memory.",
                    Size(len)
                );
                io::Error::other(Error::new(ErrorKind::Unsupported, text).with_errno(errno))
            }
            Some(libc::EEXIST | libc::ENXIO | libc::EBADF) => io::Error::other(explain(name, &error)),
            _ => error,
        }
    }
}

impl Device for Ring {
    type Key = u16;
    type Registration = Slot;

    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        Limits { max_len: GIB, max_registrations: self.capacity, may_use_libibverbs: false, ..Limits::new() }
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, _: Access) -> io::Result<(u16, Slot)> {
        self.flush().map_err(io::Error::other)?;
        let slot = self.slots.lock().free.pop_front().ok_or(io::Error::from_raw_os_error(libc::ENOMEM))?;
        match self.set(slot, libc::iovec { iov_base: memory.as_ptr().cast(), iov_len: memory.len() }) {
            Ok(()) => Ok((slot, Slot(slot))),
            Err(error) => {
                self.slots.lock().free.push_front(slot);
                Err(self.refusal(error, memory.len()))
            }
        }
    }

    unsafe fn deregister(&self, Slot(slot): Slot) -> io::Result<()> {
        match self.empty(slot) {
            // Unlike a NIC, a ring touches a buffer only at this process's request, and the key is
            // dead. So a slot that waits for `flush` costs memory and nothing else.
            Err(error) if error.raw_os_error() == Some(libc::EEXIST) => Ok(()),
            // The caller has removed the table, and the buffer with it.
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => Ok(()),
            emptied => emptied,
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        if !self.process.is_current() {
            return;
        }
        // Older kernels would wait for every request that uses a registered buffer or file, perhaps for ever.
        let left_pinned = if kernel::at_least(6, 13) {
            // SAFETY: this operation takes no argument.
            let removed = unsafe { call(&self.fd, IORING_UNREGISTER_BUFFERS, ptr::null(), 0) };
            removed.err().and_then(|error| error.raw_os_error())
        } else {
            self.flush().err().and_then(|error| error.raw_os_error())
        };
        if left_pinned == Some(libc::EEXIST) {
            notice::once!(
                Other,
                "{} has a single issuer and was detached on another thread, so its buffers stay pinned \
                 until the ring is closed. Detach it on the ring's thread",
                self.name
            );
        }
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring").field("fd", &self.fd.file.as_raw_fd()).field("slots", &self.capacity).finish()
    }
}

/// `io_uring_register`.
///
/// # Safety
/// `argument` and `count` are what the operation takes.
unsafe fn call(ring: &RingFile, operation: c_uint, argument: *const c_void, count: usize) -> io::Result<()> {
    if !ring.is_ours() {
        return Err(io::Error::from_raw_os_error(libc::EBADF));
    }
    let ring = ring.file.as_raw_fd();
    // SAFETY: the descriptor is open, and the kernel reads only as much of `argument` as the caller has matched to
    // the operation.
    while unsafe { libc::syscall(libc::SYS_io_uring_register, ring, operation, argument, count) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(())
}

/// Explains a refusal that is about the ring, not about some memory.
fn explain(name: &str, error: &io::Error) -> Error {
    let (kind, text) = match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => {
            (ErrorKind::InvalidInput, "is not a ring. Pass the descriptor from io_uring_setup.")
        }
        Some(libc::EBUSY) => (
            ErrorKind::InvalidInput,
            "already has fixed buffers, and a ring has one table of them. If it is attached, clone that \
             attachment; if not, unregister its buffers first. Before Linux 6.13, a detached ring needs that too.",
        ),
        Some(libc::ENXIO) => (
            ErrorKind::InvalidInput,
            "has lost its table: the program unregistered its buffers. Attach a new ring.",
        ),
        Some(libc::EBADF) => (
            ErrorKind::InvalidInput,
            "is not open, or the program has closed the device's own descriptor of it, as `close_range` does. Attach a \
             new ring afterwards.",
        ),
        Some(libc::EEXIST) => (
            ErrorKind::NotRegistered,
            "has a single issuer, so only the ring's own thread may change its buffers. Attach, `reserve` and \
             build arenas with a reserve on that thread, or make the ring without IORING_SETUP_SINGLE_ISSUER.",
        ),
        Some(libc::EFAULT | libc::EINVAL) => {
            (ErrorKind::Unsupported, "cannot have empty slots on this kernel. That needs Linux 5.13.")
        }
        Some(libc::EACCES | libc::EPERM) => (
            ErrorKind::PermissionDenied,
            "may not register buffers. Allow it in the ring's restrictions and in the seccomp profile.",
        ),
        _ => (ErrorKind::Device, &*format!("cannot change its table of buffers: {error}.")),
    };
    Error::new(kind, format_args!("{name} {text}")).with_errno(error.raw_os_error())
}
