//! Files, by bare system calls and without allocating.
//!
//! No other library hooks such a call, and none is a point at which a thread can be cancelled. So a lock may be held.

use std::ffi::CStr;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, RawFd};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::{self, retry_on_intr};

use super::{Errno, UnhookedVec};

/// An open file. `std`'s would be closed through libc.
pub(crate) struct File(RawFd);

impl File {
    /// Opens it for reading.
    pub(crate) fn open(path: &CStr) -> Result<Self, Errno> {
        Self::open_with(path, OFlags::RDONLY)
    }

    /// Only its owner can read a file that this creates.
    pub(crate) fn open_with(path: &CStr, flags: OFlags) -> Result<Self, Errno> {
        let file = rustix::fs::openat(CWD, path, flags | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR)?;
        Ok(Self(file.into_raw_fd()))
    }

    /// Reads on, and gives the part of `buffer` that was filled, which is empty at the end.
    pub(crate) fn read<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
        let len = retry_on_intr(|| io::read(self, &mut *buffer))?;
        buffer.get(..len).ok_or(Errno(libc::EIO))
    }

    /// Closing is what shows new bytes to other nodes, and it may report a full disk.
    pub(crate) fn close(self) -> Result<(), Errno> {
        // SAFETY: the descriptor is this value's own, and `drop` will not close it again.
        Ok(unsafe { io::try_close(ManuallyDrop::new(self).0) }?)
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as `self` lives.
        unsafe { BorrowedFd::borrow_raw(self.0) }
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: the descriptor is this value's own, and is not used again.
        unsafe { io::close(self.0) };
    }
}

/// Calls `each` with the lines of a file until it returns `Some`. Very long lines are cut short.
pub(crate) fn find_line<T>(path: &CStr, mut each: impl FnMut(&str) -> Option<T>) -> Option<T> {
    let file = File::open(path).ok()?;
    let (mut chunk, mut line, mut len) = ([0u8; 1024], [0u8; 512], 0);
    loop {
        for &byte in file.read(&mut chunk).ok().filter(|bytes| !bytes.is_empty())? {
            if byte == b'\n' {
                let text = line.get(..len)?.utf8_chunks().next();
                len = 0;
                if let Some(found) = each(text.map_or("", |text| text.valid())) {
                    return Some(found);
                }
            } else if let Some(slot) = line.get_mut(len) {
                *slot = byte;
                len += 1;
            }
        }
    }
}

/// Reads a whole file.
pub(crate) fn read(path: &CStr) -> Result<UnhookedVec<u8>, Errno> {
    let (file, mut text, mut chunk) = (File::open(path)?, UnhookedVec::new(), [0u8; 1024]);
    loop {
        match file.read(&mut chunk)? {
            [] => return Ok(text),
            bytes => text.append(bytes)?,
        }
    }
}

/// Reads a file that holds one number.
pub(crate) fn number(path: &CStr) -> Option<usize> {
    find_line(path, |line| line.trim().parse().ok())
}

/// The bytes in a line such as `VmPin:   2048 kB`, if it starts with `label`.
pub(crate) fn kilobytes(line: &str, label: &str) -> Option<usize> {
    line.strip_prefix(label)?.trim().strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}
