//! Grains that are mapped from a file, so that other processes can map the same pages.
//!
//! A file has a run of the heap's addresses set aside for it, byte for byte. Its grains are mapped and given back
//! like any others, but giving one back also punches it out of the file, which would otherwise keep its pages.
//!
//! A forked child has the same pages, and not a copy. So it never punches: what is free in its tables may be in
//! use in its parent's.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use super::{Entry, Failure, GRAIN, MapRequest, PageSource, Space, backing};
use crate::os::memory::{self, Advice};
use crate::os::{Errno, limits, memfd, notice, pages};
use crate::settings::Pages;

/// The values of an entry's `sharing`. They change only while the grain is claimed.
const PRIVATE: u8 = 0;
const OUR_FILE: u8 = 1;
const PARENTS_FILE: u8 = 2;

/// A file in memory, with the addresses that are set aside for it. Dropping it closes the file and frees those. Any
/// that are still mapped stay claimed until they go.
pub(crate) struct SharedFile {
    space: &'static Space,
    file: OwnedFd,
    grains: Range<usize>,
    pages: Pages,
}

/// What a zone needs to grow from a [`SharedFile`]. It is used only while that lives.
#[derive(Clone, Copy)]
pub(crate) struct FileBacking {
    file: RawFd,
    first_grain: usize,
    grains: usize,
    /// Never `Auto`.
    pages: Pages,
}

impl SharedFile {
    /// Makes a file of at least `len` bytes, at `offset` in the heap if that is given. It is placed so that an
    /// offset in it is as aligned as its address.
    pub(crate) fn create(
        space: &'static Space,
        name: &str,
        len: usize,
        offset: Option<usize>,
        pages: Pages,
    ) -> Result<Self, Failure> {
        if len > space.size {
            return Err(Failure::Addresses { wanted: len, heap: space.size });
        }
        // A file is on hugetlb pages or not for life, so there is no falling back to them.
        let pages = match (pages, pages::transparent_size()) {
            (Pages::Auto | Pages::Transparent, Ok(_)) => Pages::Transparent,
            (Pages::Transparent, Err(why)) => return Err(Failure::NoTransparent(why)),
            (Pages::Auto, Err(why)) => {
                notice::once!(Other, "a shared arena is on base pages. No transparent huge pages: {why}.");
                Pages::Base
            }
            _ => pages,
        };
        let (len, limit) = (len.next_multiple_of(pages.hugetlb_size().unwrap_or(GRAIN)), limits::file_size());
        if len > limit {
            return Err(Failure::FileSize { wanted: len, limit });
        }
        let file =
            memfd::create(name, len, pages.hugetlb_size()).map_err(|errno| match pages.hugetlb_size() {
                Some(page) if pages::hugetlb_available(page).is_none() => Failure::NoHugetlb { page },
                _ => Failure::NoFile(errno),
            })?;

        let (align, source) =
            (len.next_power_of_two(), PageSource { pages, numa_node: None, is_limited: false });
        let request = MapRequest { least: len, wanted: len, align, within: None, offset, source, file: None };
        let grains = space.claim(len, align, &request)?;
        space.set_aside(grains.clone(), true);
        space.release_claim(grains.clone(), false, true);
        Ok(Self { space, file, grains, pages })
    }

    pub(crate) fn len(&self) -> usize {
        self.grains.len() * GRAIN
    }

    /// Where `address` is in the file, if it is in it.
    pub(crate) fn offset_of(&self, address: usize) -> Option<usize> {
        let range = self.space.addresses(self.grains.clone());
        range.contains(&address).then(|| address - range.start)
    }

    pub(crate) fn backing(&self) -> FileBacking {
        let (file, pages) = (self.file.as_raw_fd(), self.pages);
        FileBacking { file, first_grain: self.grains.start, grains: self.grains.len(), pages }
    }
}

impl AsFd for SharedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        self.space.set_aside(self.grains.clone(), false);
    }
}

impl Entry {
    /// Whether anonymous memory must go elsewhere.
    pub(super) fn is_claimed_or_set_aside(&self) -> bool {
        self.claimed.get() != 0 || self.is_for_file.get() != 0
    }
}

impl Space {
    /// Keeps anonymous memory out of these grains, or lets it in again.
    fn set_aside(&self, grains: Range<usize>, is_for_file: bool) {
        let mut claims = self.claims.lock();
        self.entries(grains.clone()).for_each(|entry| entry.is_for_file.set(is_for_file.into()));
        claims.first_vacant = claims.first_vacant.min(grains.start).max(self.size / GRAIN / 2);
    }

    /// Finds the first run of the file's grains that is vacant and fits. The caller holds the lock on the claims.
    pub(super) fn choose_in_file(
        &self,
        file: FileBacking,
        len: usize,
        align: usize,
        request: &MapRequest,
    ) -> Result<Range<usize>, Failure> {
        let is_taken = |grain: &usize| {
            self.entries.get(*grain).is_none_or(|entry| entry.claimed.get() != 0 || entry.is_held())
        };
        let mut start = file.first_grain;
        loop {
            if let Some(within) = request.within
                && start * GRAIN % within + request.least > within
            {
                start = start.next_multiple_of(within / GRAIN);
            }
            start = start.next_multiple_of(align / GRAIN);
            let grains = start..start + len / GRAIN;
            if grains.end > file.first_grain + file.grains {
                return Err(Failure::Addresses { wanted: len, heap: file.grains * GRAIN });
            }
            match grains.clone().rev().find(is_taken) {
                Some(grain) => start = grain + 1,
                None => return Ok(grains),
            }
        }
    }

    /// Maps grains that the caller has claimed, as zeros. After an error, nothing of ours is there.
    pub(super) fn map_from_file(
        &self,
        file: FileBacking,
        grains: Range<usize>,
        node: Option<u32>,
    ) -> Result<Pages, Failure> {
        let (range, offset) = (self.addresses(grains.clone()), (grains.start - file.first_grain) * GRAIN);
        let wanted = range.len();
        let explain = |errno| match (errno, file.pages.hugetlb_size()) {
            (Errno(libc::EEXIST), _) => Failure::Foreign,
            (Errno(libc::EAGAIN), _) => Failure::Locked { wanted },
            (_, None) => Failure::Commit { wanted, errno },
            (_, Some(page)) => match pages::hugetlb_available(page).unwrap_or(0) {
                free if free < wanted / page => Failure::HugetlbPool { wanted, page, free },
                _ => Failure::HugetlbDenied { wanted, page, errno },
            },
        };
        // SAFETY: the grains were not mapped, so no buffer is there, whatever another process has written.
        let punch = || unsafe { memfd::punch(file.file, offset..offset + wanted) };
        punch().map_err(Failure::NoHoles)?;
        memfd::map(file.file, offset, range.clone()).map_err(explain)?;
        if let Err(errno) = prepare(range.clone(), file.pages, node) {
            // SAFETY: just mapped, and shown to nobody.
            _ = unsafe { memory::unmap(range) };
            _ = punch();
            return Err(explain(errno));
        }
        self.entries(grains).for_each(|entry| entry.sharing.set(OUR_FILE));
        Ok(file.pages)
    }

    /// What is mapped at these grains, which are of one zone and so are all alike.
    fn sharing(&self, grains: &Range<usize>) -> u8 {
        let sharing = self.entries.get(grains.start).map_or(PRIVATE, |entry| entry.sharing.get());
        debug_assert!(self.entries(grains.clone()).all(|entry| entry.sharing.get() == sharing));
        sharing
    }

    /// Frees the pages of mapped grains, which then read as zeros. In a parent's file, where nothing is allocated
    /// again, it only lets go of them.
    ///
    /// # Safety
    /// The grains are of one zone, and their contents are dead.
    pub(crate) unsafe fn discard(&self, grains: Range<usize>) -> Result<(), Errno> {
        let (sharing, range) = (self.sharing(&grains), self.addresses(grains));
        // SAFETY: the caller has no use for the contents, and no other process allocates from our own file.
        unsafe { if sharing == OUR_FILE { memfd::punch_mapped(range) } else { memory::discard(range) } }
    }

    /// Frees the pages that these grains have in our file, if any. Call it just before they are unmapped.
    ///
    /// # Safety
    /// The grains are of one zone, and their contents are dead.
    pub(super) unsafe fn leave_file(&self, grains: Range<usize>) {
        if self.sharing(&grains) == OUR_FILE
            // SAFETY: the caller has no use for the contents, and no other process allocates from our own file.
            && let Err(errno) = unsafe { memfd::punch_mapped(self.addresses(grains.clone())) }
        {
            notice::once!(Other, "a shared arena's idle pages stay in its file (madvise: {errno}).");
        }
        self.entries(grains).for_each(|entry| entry.sharing.set(PRIVATE));
    }

    /// Marks, in a forked child, every shared grain as its parent's.
    pub(super) fn disown_files(&self) {
        for (_, entry) in self.entries.entries() {
            if entry.sharing.get() == OUR_FILE {
                entry.sharing.set(PARENTS_FILE);
            }
        }
    }
}

/// Makes a new mapping of a file usable. Access comes last, since after `mlockall` that is when the pages are faulted
/// in.
fn prepare(range: Range<usize>, pages: Pages, node: Option<u32>) -> Result<(), Errno> {
    backing::prefer_node(range.clone(), node);
    if pages.hugetlb_size().is_some() {
        memory::make_writable(range.clone())?;
        // Here a shortage is an error, and not a `SIGBUS`.
        return memory::populate(range);
    }
    // Where the kernel ignores this for files, the pages are still collapsed before a device pins them.
    _ = memory::advise(
        range.clone(),
        if pages == Pages::Base { Advice::BasePages } else { Advice::HugePages },
    );
    memory::make_writable(range)
}
