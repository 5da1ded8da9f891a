//! Grains that are mapped from a file, so that other processes can map the same pages.
//!
//! A file has a run of the heap's addresses set aside for it, byte for byte, which its zone maps from the start as it
//! grows. Its pages are never dropped, since another process may have pinned them. They go when the last process that
//! has the file lets go of it.

use std::ops::Range;

use super::{Entry, Failure, GRAIN, MapRequest, PageSource, Space};
use crate::os::memfd::{self, Memfd};
use crate::os::{limits, pages};
use crate::settings::Pages;
use crate::size::GIB;

/// A file in memory, with the addresses that are set aside for it. Dropping it closes the file and frees those. Any
/// that are still mapped stay claimed until they go.
pub(crate) struct SharedFile {
    space: &'static Space,
    pub(crate) backing: FileBacking,
}

/// What a zone needs to grow from a [`SharedFile`]. It is used only while that lives.
#[derive(Clone, Copy)]
pub(crate) struct FileBacking {
    pub(crate) file: Memfd,
    pub(crate) start: usize,
    /// The address after its last byte, which need not end a grain.
    pub(crate) end: usize,
    /// Never `Auto`.
    pub(super) pages: Pages,
}

impl SharedFile {
    /// Makes a file of `len` bytes, or of whole hugetlb pages, at `offset` in the heap if that is given. Otherwise it is
    /// placed so that an offset in it is as aligned as its address, up to 1 GiB.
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
        let pages = space.mapper.choose(pages)?;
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
            (span.next_power_of_two().min(GIB), PageSource { pages, numa_node: None, is_limited: false });
        let request = MapRequest {
            least: span,
            wanted: span,
            align,
            within: None,
            offset,
            source,
            file: None,
            is_stable: false,
        };
        let grains = space.claim(span, align, &request)?;
        space.set_aside(grains.clone(), true);
        space.release_claim(grains.clone(), false, true);
        let start = space.addresses(grains).start;
        let backing = FileBacking { file: Memfd::new(file), start, end: start + len, pages };
        Ok(Self { space, backing })
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        // SAFETY: its copies are used only while this lives.
        unsafe { self.backing.file.close() };
        self.space.set_aside(self.space.grains_of(&(self.backing.start..self.backing.end)), false);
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
        let all = self.grains_of(&(file.start..file.end));
        let start =
            all.start + self.entries(all.clone()).take_while(|entry| entry.claimed.get() != 0).count();
        let grains = start..start + len / GRAIN;
        let is_vacant =
            grains.end <= all.end && self.entries(grains.clone()).all(|entry| entry.claimed.get() == 0);
        is_vacant.then_some(grains).ok_or(Failure::Addresses { wanted: len, heap: all.len() * GRAIN })
    }
}
