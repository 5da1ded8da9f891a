//! Making text and putting it in files, with no allocation and by system calls that no other library hooks.
//!
//! Profiles matter most when memory has run out, and then a `Vec` that cannot grow would abort the program. Only their
//! owner can read the files, since a memory map tells where a process has its code.

use std::ffi::CStr;
use std::fmt;
use std::io::Write;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::fs::{self, Access, AtFlags, CWD, Mode, OFlags};
use rustix::io::{self, retry_on_intr};

use super::map::spread;
use crate::os::file::File;
use crate::os::{Errno, UnhookedVec, clock, limits};

/// Text that grows outside the heap. `write!` on it gives an [`Errno`].
pub(super) struct Text {
    bytes: UnhookedVec<u8>,
    len: usize,
}

impl Text {
    pub(super) const fn new() -> Self {
        Self { bytes: UnhookedVec::new(), len: 0 }
    }

    pub(super) fn push(&mut self, more: &[u8]) -> Result<(), Errno> {
        let end = self.len + more.len();
        if end > self.bytes.len() {
            self.bytes.extend(end.next_multiple_of(4096) - self.bytes.len())?;
        }
        self.bytes[self.len..end].copy_from_slice(more);
        self.len = end;
        Ok(())
    }

    pub(super) fn write_fmt(&mut self, text: fmt::Arguments<'_>) -> Result<(), Errno> {
        fmt::write(self, text).or(Err(Errno(libc::ENOMEM)))
    }

    pub(super) fn clear(&mut self) {
        self.len = 0;
    }
}

impl fmt::Write for Text {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.push(text.as_bytes()).or(Err(fmt::Error))
    }
}

impl Deref for Text {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

#[derive(Clone)]
pub(super) struct Path {
    /// The last is always zero.
    bytes: [u8; libc::PATH_MAX as usize],
}

impl Path {
    pub(super) fn of(parts: &[&[u8]]) -> Result<Self, Errno> {
        let mut path = Self { bytes: [0; _] };
        let mut rest = &mut path.bytes[..libc::PATH_MAX as usize - 1];
        for part in parts {
            if part.contains(&0) {
                return Err(Errno(libc::EINVAL));
            }
            rest.write_all(part).or(Err(Errno(libc::ENAMETOOLONG)))?;
        }
        Ok(path)
    }

    pub(super) fn working_folder() -> Result<Self, Errno> {
        let mut path = Self { bytes: [0; _] };
        // SAFETY: the buffer is as long as we say. The `getcwd` of libc and of `rustix` may allocate.
        Errno::check(unsafe { libc::syscall(libc::SYS_getcwd, path.bytes.as_mut_ptr(), path.bytes.len()) })?;
        Ok(path)
    }

    pub(super) fn of_program() -> Result<Self, Errno> {
        let mut path = Self { bytes: [0; _] };
        fs::readlinkat_raw(CWD, c"/proc/thread-self/exe", &mut path.bytes[..libc::PATH_MAX as usize - 1])?;
        Ok(path)
    }

    pub(super) fn with(&self, ending: &str) -> Result<Self, Errno> {
        Self::of(&[self.as_bytes(), ending.as_bytes()])
    }

    pub(super) fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        self.as_c_str().to_bytes()
    }

    /// If this fails for any reason but that the folder exists, the next write says why.
    pub(super) fn make_folder(&self) {
        _ = fs::mkdirat(CWD, self.as_c_str(), Mode::RWXU | Mode::RWXG | Mode::RWXO);
    }

    pub(super) fn exists(&self) -> bool {
        fs::accessat(CWD, self.as_c_str(), Access::EXISTS, AtFlags::empty()).is_ok()
    }

    pub(super) fn remove(&self) {
        _ = fs::unlinkat(CWD, self.as_c_str(), AtFlags::empty());
    }

    /// The path may lead to a pipe or a terminal, which must not hold the caller up or become its own.
    fn open(&self, flags: OFlags) -> Result<File, Errno> {
        File::open_with(self.as_c_str(), flags | OFlags::NONBLOCK | OFlags::NOCTTY)
    }

    /// Reads as much of the file's beginning as fits.
    pub(super) fn read_start<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
        self.open(OFlags::RDONLY)?.read(buffer)
    }

    /// Makes the file, unless there is one. A failure leaves none.
    pub(super) fn create(&self, text: &[u8]) -> Result<(), Errno> {
        let file = self.open(OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
        write_and_close(file, 0, text).inspect_err(|_| self.remove())
    }

    /// Adds to a file of this length.
    pub(super) fn append(&self, len: usize, text: &[u8]) -> Result<(), Errno> {
        write_and_close(self.open(OFlags::WRONLY | OFlags::NOFOLLOW)?, len, text)
    }

    /// Gives the file this text, whole or not at all, whenever the process is killed.
    pub(super) fn replace(&self, text: &[u8]) -> Result<(), Errno> {
        static WRITES: AtomicUsize = AtomicUsize::new(0);
        // Containers share pids, so the time is in the name too.
        let process = (std::process::id() as usize) << 40 ^ clock::millis() as usize;
        let mut ending = *b".00000000.part";
        _ = write!(&mut ending[1..], "{:08x}", (spread(process) ^ WRITES.fetch_add(1, Relaxed)) as u32);
        let part = Self::of(&[self.as_bytes(), &ending])?;
        part.create(text)?;
        Ok(fs::renameat(CWD, part.as_c_str(), CWD, self.as_c_str()).inspect_err(|_| part.remove())?)
    }
}

fn write_and_close(file: File, mut offset: usize, mut text: &[u8]) -> Result<(), Errno> {
    // The kernel would kill a process that wrote past `ulimit -f`.
    if offset + text.len() > limits::file_size() {
        return Err(Errno(libc::EFBIG));
    }
    while !text.is_empty() {
        match retry_on_intr(|| io::pwrite(&file, text, offset as u64))? {
            0 => return Err(Errno(libc::EIO)),
            written => (offset, text) = (offset + written, &text[written..]),
        }
    }
    file.close()
}
