//! The owner's side of a shared arena: its file, and where a buffer is in it.
//!
//! The file holds buffers and nothing else. All that the allocator knows is in this process's private tables,
//! so no write to the file can disturb it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::plan::Plan;
use super::store::Store;
use super::{ExposedArena, ExposedBuffer};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::memfd;
use crate::space::SharedFile;

pub(super) fn create_file(global: &'static Global, plan: &Plan) -> Result<Option<SharedFile>, Error> {
    if !plan.is_shared {
        return Ok(None);
    }
    // Only the pages in use take memory. The rest leaves a large buffer a gap among scattered small ones.
    let len = plan.fixed.map_or(plan.limit.saturating_mul(2), |fixed| fixed.size);
    let (offset, pages) = (plan.fixed.map(|fixed| fixed.offset), plan.profile(&global.settings).source.pages);
    Ok(Some(SharedFile::create(global.space(), &plan.name, len, offset, pages)?))
}

impl Store {
    /// Fails in a forked child, which shares the file's pages with its parent but has only a copy of the tables.
    #[inline]
    pub(super) fn check_file_is_ours(&self) -> Result<(), Error> {
        const FORKED: &str = "this shared arena belongs to the parent of this forked process, and only that \
                              allocates from it. Have it send offsets, or build another arena here.";
        if self.file.is_some() && !self.process.is_current() {
            return Err(Error::fixed(ErrorKind::Forked, FORKED));
        }
        Ok(())
    }

    fn shared_file(&self) -> Result<&SharedFile, Error> {
        const PRIVATE: &str =
            "this arena is in no file. Build it with `shared` (in C, RDMA_HEAP_ARENA_SHARED).";
        self.file.as_ref().ok_or(Error::fixed(ErrorKind::InvalidInput, PRIVATE))
    }

    pub(super) fn offset_in_file(&self, address: usize) -> Result<usize, Error> {
        self.shared_file()?.offset_of(address).ok_or_else(|| {
            let text = format_args!("{address:#x} is not in arena {:?}.", self.plan.name);
            Error::new(ErrorKind::InvalidInput, text)
        })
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
        Ok(self.handle.shared_file()?.as_fd())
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
