//! Grains that are mapped from a file, so that other processes can map the same pages.
//!
//! A file has a run of the heap's addresses set aside for it, byte for byte, which its zone maps from the start as it
//! grows. Its pages are never dropped, since another process may have pinned them. They go when the last process that
//! has the file lets go of it.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use super::{Entry, Failure, GRAIN, MapRequest, PageSource, Space, backing};
use crate::os::memory::{self, Advice};
use crate::os::{Errno, limits, memfd, notice, pages};
use crate::settings::Pages;

/// A file in memory, with the addresses that are set aside for it. Dropping it closes the file and frees those. Any
/// that are still mapped stay claimed until they go.
pub(crate) struct SharedFile {
    space: &'static Space,
    file: OwnedFd,
    grains: Range<usize>,
    len: usize,
    pages: Pages,
}

/// What a zone needs to grow from a [`SharedFile`]. It is used only while that lives.
#[derive(Clone, Copy)]
pub(crate) struct FileBacking {
    file: RawFd,
    first_grain: usize,
    /// The address after its last byte, which need not end a grain.
    pub(crate) end: usize,
    /// Never `Auto`.
    pages: Pages,
}

impl SharedFile {
    /// Makes a file of `len` bytes, or of whole hugetlb pages, at `offset` in the heap if that is given. It is placed so that an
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
        let pages = match (pages, pages::transparent_size()) {
            (Pages::Auto | Pages::Transparent, Ok(_)) => Pages::Transparent,
            (Pages::Transparent, Err(why)) => return Err(Failure::NoTransparent(why)),
            (Pages::Auto, Err(why)) => {
                notice::once!(Other, "a shared arena is on base pages. No transparent huge pages: {why}.");
                Pages::Base
            }
            _ => pages,
        };
        let (len, limit) = (len.next_multiple_of(pages.hugetlb_size().unwrap_or(1)), limits::file_size());
        if len > limit {
            return Err(Failure::FileSize { wanted: len, limit });
        }
        let file =
            memfd::create(name, len, pages.hugetlb_size()).map_err(|errno| match pages.hugetlb_size() {
                Some(page) if pages::hugetlb_available(page).is_none() => Failure::NoHugetlb { page },
                _ => Failure::NoFile(errno),
            })?;

        let span = len.next_multiple_of(GRAIN);
        let (align, source) =
            (span.next_power_of_two(), PageSource { pages, numa_node: None, is_limited: false });
        let request =
            MapRequest { least: span, wanted: span, align, within: None, offset, source, file: None };
        let grains = space.claim(span, align, &request)?;
        space.set_aside(grains.clone(), true);
        space.release_claim(grains.clone(), false, true);
        Ok(Self { space, file, grains, len, pages })
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Where `address` is in the file, if it is in it.
    pub(crate) fn offset_of(&self, address: usize) -> Option<usize> {
        address.checked_sub(self.start()).filter(|&offset| offset < self.len)
    }

    fn start(&self) -> usize {
        self.space.addresses(self.grains.clone()).start
    }

    pub(crate) fn backing(&self) -> FileBacking {
        let (file, pages) = (self.file.as_raw_fd(), self.pages);
        FileBacking { file, first_grain: self.grains.start, end: self.start() + self.len, pages }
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

    /// The file's next `len` bytes. The caller holds the lock on the claims.
    pub(super) fn choose_in_file(&self, file: FileBacking, len: usize) -> Result<Range<usize>, Failure> {
        let all = file.first_grain..self.grain_of(file.end - 1) + 1;
        let start =
            all.start + self.entries(all.clone()).take_while(|entry| entry.claimed.get() != 0).count();
        let grains = start..start + len / GRAIN;
        let is_vacant =
            grains.end <= all.end && self.entries(grains.clone()).all(|entry| entry.claimed.get() == 0);
        is_vacant.then_some(grains).ok_or(Failure::Addresses { wanted: len, heap: all.len() * GRAIN })
    }

    /// Maps grains that the caller has claimed. After an error, nothing of ours is there.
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
        memfd::map(file.file, offset, range.clone()).map_err(explain)?;
        if let Err(errno) = prepare(range.clone(), file.pages, node) {
            // SAFETY: just mapped, and shown to nobody.
            _ = unsafe { memory::unmap(range) };
            return Err(explain(errno));
        }
        Ok(file.pages)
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
