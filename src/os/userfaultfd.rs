//! A userfaultfd that reports changes to the address space, and never a fault.
//!
//! Ranges are watched in write-protect mode with nothing protected. A thread that unmaps, moves or
//! discards watched pages then sleeps in the kernel until its event has been read.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use super::Errno;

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
    WriteProtect = 0x06,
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
    /// Every change to watched pages so far has had its event read.
    Quiet,
    /// Some thread has begun a change, and has not yet woken from the reading of its event.
    Changing,
    /// The answer was neither, as from a descriptor that the program has closed.
    Failed,
}

pub(crate) struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    /// Opens one, which needs no privilege. `EINVAL` comes from a kernel before 5.11.
    pub(crate) fn open() -> Result<Self, Errno> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY;
        // SAFETY: takes no pointer.
        let descriptor = unsafe { libc::syscall(libc::SYS_userfaultfd, flags) };
        Errno::check(descriptor)?;
        // SAFETY: just opened, and ours alone.
        let opened = Self(unsafe { OwnedFd::from_raw_fd(descriptor as RawFd) });
        let opened = opened.moved_high();
        // SAFETY: `struct uffdio_api` is three words.
        unsafe { opened.call(Ioctl::Api, [API, FEATURE_REMAP | FEATURE_REMOVE | FEATURE_UNMAP, 0]) }?;
        Ok(opened)
    }

    /// Moves the descriptor to a high number.
    ///
    /// A daemon that closes every descriptor soon opens others. If one of them got our number, the
    /// monitor would wait on the wrong file, and `munmap` on the monitor. So take an unlikely number.
    fn moved_high(self) -> Self {
        // SAFETY: takes no pointer.
        let high = unsafe { libc::fcntl(self.0.as_raw_fd(), libc::F_DUPFD_CLOEXEC, 768) };
        // SAFETY: just made, and ours alone.
        if high < 0 { self } else { Self(unsafe { OwnedFd::from_raw_fd(high) }) }
    }

    /// Watches these pages. `EBUSY` means that another userfaultfd does.
    pub(crate) fn watch(&self, pages: Range<usize>) -> Result<(), Errno> {
        // SAFETY: `struct uffdio_register` is four words.
        unsafe { self.call(Ioctl::Register, [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0]) }
    }

    /// Ends the watch on any of these pages. The range may have holes, and mappings that nobody watches,
    /// unless they are of a kind that nobody could. Older kernels end another userfaultfd's watch too.
    pub(crate) fn unwatch(&self, pages: Range<usize>) -> Result<(), Errno> {
        let request = libc::_IOR::<[u64; 2]>(API as u32, Ioctl::Unregister as u32);
        let words = [pages.start as u64, pages.len() as u64];
        // SAFETY: the kernel reads a `struct uffdio_range`, which is two words, and changes no byte.
        Errno::check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, words.as_ptr()) })
    }

    /// Asks whether a change to watched pages is under way.
    ///
    /// The kernel answers `EAGAIN` to this request during a change, before it looks at the range. Ours
    /// is empty, so the other answer is `EINVAL`, and neither takes a lock.
    #[inline]
    pub(crate) fn probe(&self) -> Probe {
        // SAFETY: `struct uffdio_writeprotect` is three words.
        match unsafe { self.call(Ioctl::WriteProtect, [0; 3]) } {
            Err(Errno(libc::EINVAL)) => Probe::Quiet,
            Err(Errno(libc::EAGAIN)) => Probe::Changing,
            _ => Probe::Failed,
        }
    }

    /// Sleeps until there may be an event.
    pub(crate) fn wait(&self) {
        let mut request = libc::pollfd { fd: self.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one request, as we say.
        unsafe { libc::poll(&mut request, 1, -1) };
    }

    /// Takes one event, if there is one. Its thread goes on at once.
    pub(crate) fn read(&self) -> Result<Option<Event>, Errno> {
        let mut message = Message::default();
        // SAFETY: the message is as long as we say, and any bytes are valid in it.
        let read = unsafe { libc::read(self.0.as_raw_fd(), (&raw mut message).cast(), size_of::<Message>()) };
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

    /// Closes the copy of the descriptor that a child has inherited.
    ///
    /// # Safety
    /// This is a forked child, which never again uses or drops `self`.
    pub(crate) unsafe fn close_inherited(&self) {
        // SAFETY: `self` owns the descriptor and is neither used nor dropped again, so it is closed only once.
        unsafe { libc::close(self.0.as_raw_fd()) };
    }

    /// Makes an `ioctl` whose argument is a struct of `N` words.
    ///
    /// # Safety
    /// The request takes `N` words.
    #[inline]
    unsafe fn call<const N: usize>(&self, request: Ioctl, mut words: [u64; N]) -> Result<(), Errno> {
        let request = libc::_IOWR::<[u64; N]>(API as u32, request as u32);
        // SAFETY: the kernel reads and writes the request's struct, for which `N` words are enough. None of our
        // requests changes a byte of the program's.
        Errno::check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, words.as_mut_ptr()) })
    }
}
