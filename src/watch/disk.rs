//! Making text and putting it in files, with no allocation and by system calls that no other library hooks.
//!
//! Profiles matter most when memory has run out, and then a `Vec` that cannot grow would abort the program. Only their
//! owner can read the files, since a memory map tells where a process has its code.

use std::ffi::CStr;
use std::fmt;
use std::io::Write;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::map::spread;
use crate::os::{Errno, UnhookedVec, clock, limits};

const HERE: i64 = libc::AT_FDCWD as i64;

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
        // SAFETY: the buffer is as long as we say. libc's own `getcwd` may allocate.
        Errno::check(unsafe { libc::syscall(libc::SYS_getcwd, path.bytes.as_mut_ptr(), path.bytes.len()) })?;
        Ok(path)
    }

    pub(super) fn of_program() -> Result<Self, Errno> {
        let (mut path, link) = (Self { bytes: [0; _] }, c"/proc/thread-self/exe");
        let (buffer, len) = (path.bytes.as_mut_ptr(), path.bytes.len() - 1);
        // SAFETY: the link's name is terminated, and the buffer is as long as we say.
        Errno::check(unsafe { libc::syscall(libc::SYS_readlinkat, HERE, link.as_ptr(), buffer, len) })?;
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
        // SAFETY: the path is terminated.
        unsafe { libc::syscall(libc::SYS_mkdirat, HERE, self.bytes.as_ptr(), 0o777i64) };
    }

    pub(super) fn exists(&self) -> bool {
        // SAFETY: the path is terminated.
        unsafe { libc::syscall(libc::SYS_faccessat, HERE, self.bytes.as_ptr(), i64::from(libc::F_OK)) == 0 }
    }

    pub(super) fn remove(&self) {
        // SAFETY: the path is terminated.
        unsafe { libc::syscall(libc::SYS_unlinkat, HERE, self.bytes.as_ptr(), 0i64) };
    }

    /// Opens the file for one use. Closing it is what shows the new bytes to other nodes, and may report a full disk.
    fn open_for(&self, flags: i32, work: impl FnOnce(i64) -> Result<(), Errno>) -> Result<(), Errno> {
        let flags = i64::from(flags | libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_NOCTTY);
        // SAFETY: the path is terminated.
        let file = unsafe { libc::syscall(libc::SYS_openat, HERE, self.bytes.as_ptr(), flags, 0o600i64) };
        Errno::check(file)?;
        let outcome = work(file);
        // SAFETY: it was opened above, and nothing else has it.
        outcome.and(Errno::check(unsafe { libc::syscall(libc::SYS_close, file) }))
    }

    /// Reads as much of the file's beginning as fits.
    pub(super) fn read_start<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
        let mut read = 0;
        self.open_for(libc::O_RDONLY, |file| {
            // SAFETY: the buffer is as long as we say.
            read = unsafe { libc::syscall(libc::SYS_read, file, buffer.as_mut_ptr(), buffer.len()) };
            Errno::check(read)
        })?;
        Ok(&buffer[..read as usize])
    }

    /// Makes the file, unless there is one. A failure leaves none.
    pub(super) fn create(&self, text: &[u8]) -> Result<(), Errno> {
        let mut is_made = false;
        let outcome = self.open_for(libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL, |file| {
            is_made = true;
            write_at(file, 0, text)
        });
        if is_made && outcome.is_err() {
            self.remove();
        }
        outcome
    }

    /// Adds to a file of this length.
    pub(super) fn append(&self, len: usize, text: &[u8]) -> Result<(), Errno> {
        self.open_for(libc::O_WRONLY | libc::O_NOFOLLOW, |file| write_at(file, len, text))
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
        let (from, to) = (part.bytes.as_ptr(), self.bytes.as_ptr());
        // SAFETY: both paths are terminated.
        Errno::check(unsafe { libc::syscall(libc::SYS_renameat, HERE, from, HERE, to) })
            .inspect_err(|_| part.remove())
    }
}

fn write_at(file: i64, mut offset: usize, mut text: &[u8]) -> Result<(), Errno> {
    // The kernel would kill a process that wrote past `ulimit -f`.
    if offset + text.len() > limits::file_size() {
        return Err(Errno(libc::EFBIG));
    }
    while !text.is_empty() {
        // SAFETY: the text is as long as we say.
        let written = unsafe { libc::syscall(libc::SYS_pwrite64, file, text.as_ptr(), text.len(), offset) };
        match Errno::check(written) {
            Err(Errno(libc::EINTR)) => {}
            Err(errno) => return Err(errno),
            Ok(()) if written == 0 => return Err(Errno(libc::EIO)),
            Ok(()) => (offset, text) = (offset + written as usize, &text[written as usize..]),
        }
    }
    Ok(())
}
