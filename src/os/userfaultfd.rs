//! A userfaultfd that reports changes to the address space, and never a fault.
//!
//! Ranges are watched in write-protect mode with nothing protected. A thread that unmaps, moves or
//! discards watched pages then sleeps in the kernel until its event has been read.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use super::{Errno, pages};

const USER_MODE_ONLY: i32 = 1;
const API: u64 = 0xAA;
const FEATURE_REMAP: u64 = 1 << 2;
const FEATURE_REMOVE: u64 = 1 << 3;
const FEATURE_UNMAP: u64 = 1 << 6;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;

/// The numbers of the `UFFDIO_` calls.
#[derive(Clone, Copy)]
#[repr(u32)]
enum Ioctl {
    Register = 0x00,
    Unregister = 0x01,
    Continue = 0x07,
    Api = 0x3F,
}

/// `struct uffd_msg`.
#[derive(Default)]
#[repr(C)]
struct Message {
    event: u8,
    reserved: [u8; 7],
    arguments: [u64; 3],
}

/// A change to watched pages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Event {
    /// The addresses that lose their pages.
    pub(crate) range: Range<usize>,
    pub(crate) change: Change,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The mapping stays, and is still watched.
    Discarded,
    Unmapped,
    /// The pages are now at this address, and watched there. Unmapping the old ones is a second event.
    MovedTo(usize),
}

/// What the probe found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Probe {
    /// Every change to watched pages so far has had its event read. The pages that were asked about may be watched,
    /// and in one mapping.
    Quiet { is_watched: bool },
    /// Some thread has begun a change, and has not yet woken from the reading of its event.
    Changing,
    /// The answer was neither, or not a userfaultfd's, as when the program has closed the descriptor.
    Failed,
}

/// The program may close the descriptor, and give its number to another file.
pub(crate) struct Userfaultfd {
    descriptor: OwnedFd,
    file: (libc::dev_t, libc::ino_t),
}

/// The file behind a descriptor. Each userfaultfd has an inode of its own.
fn file_at(descriptor: &OwnedFd) -> Result<(libc::dev_t, libc::ino_t), Errno> {
    let status = rustix::fs::fstat(descriptor)?;
    Ok((status.st_dev, status.st_ino))
}

impl Userfaultfd {
    /// Opens one, which needs no privilege. `EINVAL` comes from a kernel before 5.11.
    pub(crate) fn open() -> Result<Self, Errno> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: takes no pointer.
        let descriptor = unsafe { libc::syscall(libc::SYS_userfaultfd, flags) };
        Errno::check(descriptor)?;
        // SAFETY: just opened, and ours alone.
        let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) };
        let opened = Self { file: file_at(&descriptor)?, descriptor };
        // SAFETY: `struct uffdio_api` is three words.
        unsafe { opened.call(Ioctl::Api, &mut [API, FEATURE_REMAP | FEATURE_REMOVE | FEATURE_UNMAP, 0]) }?;
        Ok(opened)
    }

    /// Whether the descriptor is still the one that was opened.
    pub(crate) fn is_ours(&self) -> bool {
        file_at(&self.descriptor) == Ok(self.file)
    }

    /// Gives this thread a table of descriptors of its own, which has only this one. Nothing that other threads
    /// close or open then changes what it reads.
    ///
    /// # Safety
    /// This thread uses no other descriptor from now on.
    pub(crate) unsafe fn keep_for_this_thread(&self) -> Result<(), Errno> {
        let number = self.descriptor.as_raw_fd() as u32;
        let close = |first: u32, last: u32| {
            // SAFETY: the table is copied first, so only this thread's descriptors are closed.
            Errno::check(unsafe {
                libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE)
            })
        };
        close(number + 1, u32::MAX)?;
        number.checked_sub(1).map_or(Ok(()), |below| close(0, below))
    }

    /// Watches these pages. `EBUSY` means that another userfaultfd does.
    pub(crate) fn watch(&self, pages: Range<usize>) -> Result<(), Errno> {
        let mut words = [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0];
        // SAFETY: `struct uffdio_register` is four words.
        unsafe { self.call(Ioctl::Register, &mut words) }
    }

    /// Ends the watch on any of these pages. The range may have holes, and mappings that nobody watches,
    /// unless they are of a kind that nobody could. Older kernels end another userfaultfd's watch too.
    pub(crate) fn unwatch(&self, pages: Range<usize>) -> Result<(), Errno> {
        let request = libc::_IOR::<[u64; 2]>(API as u32, Ioctl::Unregister as u32);
        let words = [pages.start as u64, pages.len() as u64];
        // SAFETY: the kernel reads a `struct uffdio_range`, which is two words, and changes no byte.
        Errno::check(unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request, words.as_ptr()) })
    }

    /// Asks whether a change to pages that this descriptor watches is under way, and whether any descriptor watches
    /// the pages of `range`.
    ///
    /// The request is one that anonymous memory cannot serve, so it changes nothing and walks no page table. The kernel
    /// answers `EAGAIN` during a change, and else `ENOENT` unless one watched mapping has the whole range. Only then
    /// does it find fault with the kind of memory.
    #[inline]
    pub(crate) fn probe(&self, range: &Range<usize>) -> Probe {
        let page = pages::base_size();
        let start = range.start & !(page - 1);
        let mut words = [start as u64, (range.end.next_multiple_of(page) - start) as u64, 0, 0];
        // SAFETY: `struct uffdio_continue` is four words.
        let Err(Errno(errno)) = (unsafe { self.call(Ioctl::Continue, &mut words) }) else {
            return Probe::Failed;
        };
        // Other files say `EINVAL` too, but only a userfaultfd repeats it in the last word.
        let is_repeated = words[3] as i64 == -i64::from(errno);
        match errno {
            libc::EAGAIN => Probe::Changing,
            libc::ENOENT if is_repeated => Probe::Quiet { is_watched: false },
            // The second is for whole hugetlb pages.
            libc::EINVAL | libc::EFAULT if is_repeated => Probe::Quiet { is_watched: true },
            _ => Probe::Failed,
        }
    }

    /// Whether every page of `range` is watched, in however many mappings. Ask it of a descriptor that watches
    /// nothing itself, since no change keeps that from answering.
    pub(crate) fn finds_watched(&self, range: &Range<usize>) -> bool {
        let Probe::Quiet { is_watched } = self.probe(range) else { return false };
        let page = pages::base_size();
        let middle = (range.start / page).midpoint(range.end.div_ceil(page)) * page;
        is_watched
            || middle > range.start
                && self.finds_watched(&(range.start..middle))
                && self.finds_watched(&(middle..range.end))
    }

    /// Sleeps until there may be an event.
    pub(crate) fn wait(&self) {
        let mut request = libc::pollfd { fd: self.descriptor.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one request, as we say.
        unsafe { libc::poll(&mut request, 1, -1) };
    }

    /// Takes one event, if there is one. Its thread goes on at once.
    pub(crate) fn read(&self) -> Result<Option<Event>, Errno> {
        let mut message = Message::default();
        // SAFETY: the message is as long as we say, and any bytes are valid in it.
        let read = unsafe {
            libc::read(self.descriptor.as_raw_fd(), (&raw mut message).cast(), size_of::<Message>())
        };
        let [start, end, len] = message.arguments.map(|word| word as usize);
        let event = |range, change| Ok(Some(Event { range, change }));
        match (Errno::check(read as i64), message.event) {
            (Ok(()), EVENT_REMOVE) => event(start..end, Change::Discarded),
            (Ok(()), EVENT_UNMAP) => event(start..end, Change::Unmapped),
            (Ok(()), EVENT_REMAP) => event(start..start.saturating_add(len), Change::MovedTo(end)),
            (Ok(()), _) => Err(Errno(libc::EBADMSG)),
            (Err(Errno(libc::EAGAIN | libc::EINTR)), _) => Ok(None),
            (Err(errno), _) => Err(errno),
        }
    }

    /// Closes the copy of the descriptor that a child has inherited, unless the number is another file's by now.
    ///
    /// # Safety
    /// This is a forked child, which never again uses or drops `self`.
    pub(crate) unsafe fn close_inherited(&self) {
        if self.is_ours() {
            // SAFETY: `self` owns the descriptor and is neither used nor dropped again, so it is closed only once.
            unsafe { libc::close(self.descriptor.as_raw_fd()) };
        }
    }

    /// Makes an `ioctl` whose argument is a struct of `N` words.
    ///
    /// # Safety
    /// The request takes `N` words.
    #[inline]
    unsafe fn call<const N: usize>(&self, request: Ioctl, words: &mut [u64; N]) -> Result<(), Errno> {
        let request = libc::_IOWR::<[u64; N]>(API as u32, request as u32);
        // SAFETY: the kernel reads and writes the request's struct, for which `N` words are enough. None of our
        // requests changes a byte of the program's.
        Errno::check(unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request, words.as_mut_ptr()) })
    }
}
