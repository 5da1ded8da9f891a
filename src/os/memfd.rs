//! A file in memory whose size nobody can change, and the pages behind it.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};

use super::notice::Line;
use super::{Errno, memory};

/// The kernel takes a name of at most 249 bytes.
const LONGEST_NAME: usize = 200;

/// A descriptor that we opened. A program may close all that it does not know of, as `close_range` does, and the number
/// is then soon another file's. So it is checked before each use.
#[derive(Clone, Copy)]
pub(crate) struct Memfd {
    number: RawFd,
    identity: Option<(libc::dev_t, libc::ino_t)>,
}

impl Memfd {
    pub(crate) fn new(file: OwnedFd) -> Self {
        let number = file.into_raw_fd();
        Self { number, identity: identity(number) }
    }

    /// Fails with `EBADF` if the number is no longer this file's.
    pub(crate) fn get(&self) -> Result<BorrowedFd<'_>, Errno> {
        // SAFETY: it is open, and we close it only when no copy is used any more.
        let borrow = || unsafe { BorrowedFd::borrow_raw(self.number) };
        (identity(self.number) == self.identity).then(borrow).ok_or(Errno(libc::EBADF))
    }

    pub(crate) fn map(&self, offset: usize, range: Range<usize>) -> Result<(), Errno> {
        map(self.get()?.as_raw_fd(), offset, range)
    }

    /// # Safety
    /// No copy is used again.
    pub(crate) unsafe fn close(self) {
        // SAFETY: it is still ours, and nothing uses it again.
        _ = self.get().map(|_| unsafe { OwnedFd::from_raw_fd(self.number) });
    }
}

fn identity(descriptor: RawFd) -> Option<(libc::dev_t, libc::ino_t)> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the kernel writes one `stat`, which is read only if it has.
    let status =
        unsafe { (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    Some((status.st_dev, status.st_ino))
}

/// Makes a file of `len` bytes, on hugetlb pages of this size if one is given. `name` shows in `/proc`.
pub(crate) fn create(name: &str, len: usize, hugetlb: Option<usize>) -> Result<OwnedFd, Errno> {
    let name = name.split('\0').next().unwrap_or_default();
    let name = Line::new(format_args!("rdma-heap:{}", &name[..name.floor_char_boundary(LONGEST_NAME)]));
    let pages = hugetlb.map_or(0, |page| libc::MFD_HUGETLB | page.ilog2() << libc::MFD_HUGE_SHIFT);
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | MemfdFlags::from_bits_retain(pages);
    // Linux 6.3 can be set to demand this flag, and older ones refuse it.
    let file = match fs::memfd_create(name.as_c_str(), flags | MemfdFlags::NOEXEC_SEAL) {
        Err(rustix::io::Errno::INVAL) => fs::memfd_create(name.as_c_str(), flags),
        created => created,
    }?;
    // Or any user who is sent a read-only descriptor could open it again for writing.
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    fs::ftruncate(&file, len as u64)?;
    // The last seal keeps others from adding one against writes, which would stop us mapping and freeing pages.
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// A new descriptor of the same file, through which it cannot be written.
pub(crate) fn reopen_read_only(file: BorrowedFd<'_>) -> Result<OwnedFd, Errno> {
    let path = Line::new(format_args!("/proc/thread-self/fd/{}", file.as_raw_fd()));
    Ok(fs::openat(fs::CWD, path.as_c_str(), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Whether the file is not empty, and is sealed against shrinking, so that a mapping never raises `SIGBUS` for that.
pub(crate) fn has_lasting_bytes(file: BorrowedFd<'_>) -> bool {
    fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
        && fs::fstat(file).is_ok_and(|status| status.st_size > 0)
}

pub(crate) fn is_writable(file: BorrowedFd<'_>) -> bool {
    fs::fcntl_getfl(file).is_ok_and(|flags| flags & OFlags::ACCMODE == OFlags::RDWR)
}

/// Maps the file from `offset` on at exactly these addresses, with no access yet. `EEXIST` means that something
/// is there. Hugetlb pages are set aside at once, all or none, since the file would keep those that a failed
/// attempt had faulted in.
fn map(file: RawFd, offset: usize, range: Range<usize>) -> Result<(), Errno> {
    let flags = libc::MAP_SHARED | libc::MAP_FIXED_NOREPLACE;
    let start = memory::pointer(range.start).cast();
    // SAFETY: with `MAP_FIXED_NOREPLACE`, a new mapping disturbs no other.
    let mapped =
        unsafe { libc::mmap(start, range.len(), libc::PROT_NONE, flags, file, offset as libc::off_t) };
    if mapped == libc::MAP_FAILED {
        return Err(Errno::last());
    }
    let mapped = mapped.expose_provenance();
    if mapped != range.start {
        // SAFETY: just mapped, by a kernel that took the address as a hint.
        _ = unsafe { memory::unmap(mapped..mapped + range.len()) };
        return Err(Errno(libc::EEXIST));
    }
    Ok(())
}
