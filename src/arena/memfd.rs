//! The owner's side of a shared arena: its file, and where a buffer is in it.
//!
//! The file holds buffers and nothing else. All that the allocator knows is in this process's private tables,
//! so no write to the file can disturb it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::exposed::{ExposedArena, ExposedBuffer};
use super::handle::Arena;
use super::store::Store;
use crate::error::{Error, ErrorKind};
use crate::os::memfd;
use crate::space::SharedFile;

impl Store {
    fn shared_file(&self) -> Result<&SharedFile, Error> {
        const PRIVATE: &str =
            "this arena is in no file. Build it with `shared` (in C, RDMA_HEAP_ARENA_SHARED).";
        self.file.as_ref().ok_or(Error::fixed(ErrorKind::InvalidInput, PRIVATE))
    }

    fn offset_in_file(&self, address: usize) -> Result<usize, Error> {
        self.shared_file()?.offset_of(address).ok_or_else(|| {
            let text = format_args!("{address:#x} is not in arena {:?}.", self.plan.name);
            Error::new(ErrorKind::InvalidInput, text)
        })
    }
}

impl<B> Arena<B> {
    /// Where an address is in the file of a shared arena.
    pub(crate) fn offset_in_file(&self, address: usize) -> Result<usize, Error> {
        self.store.offset_in_file(address)
    }
}

impl ExposedArena {
    /// The file of a [shared](super::ArenaBuilder::shared) arena, for a process that may read and write all of
    /// it. Send it over a Unix socket, or let a child inherit a duplicate: it is close-on-exec.
    ///
    /// Its size is sealed. A page takes memory only once it is touched, so do not read through all of it.
    ///
    /// # Errors
    /// If the arena is not shared.
    pub fn fd(&self) -> Result<BorrowedFd<'_>, Error> {
        Ok(self.store.shared_file()?.as_fd())
    }

    /// Opens the same file again, for a process that may only read it.
    ///
    /// # Errors
    /// If the arena is not shared, or the file cannot be opened through `/proc`.
    pub fn read_only_fd(&self) -> Result<OwnedFd, Error> {
        memfd::reopen_read_only(self.fd()?).map_err(|errno| {
            let text = format_args!(
                "the arena's file cannot be opened again ({errno}). Check `ulimit -n`, and that /proc is mounted."
            );
            Error::new(ErrorKind::Unsupported, text).with_raw_os_error(errno.0)
        })
    }
}

impl ExposedBuffer {
    /// Where its first byte is in its arena's [file](ExposedArena::fd). That does not change while it lives.
    ///
    /// # Errors
    /// If the arena is not shared.
    pub fn file_offset(&self) -> Result<usize, Error> {
        self.block.store().offset_in_file(self.as_ptr().addr())
    }
}
