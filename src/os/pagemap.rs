//! Which pages the process has already, so that pinning them would cost no more memory.

use std::ops::Range;

use super::file::File;
use super::pages;

const PRESENT: u64 = 1 << 63;
const FILE_OR_SHARED: u64 = 1 << 61;
/// The bit of an entry that says the page is this process's alone. A page that has only been read, or that a
/// child shares, lacks it, and is copied when it is pinned.
const EXCLUSIVE: u64 = 1 << 56;

pub(crate) struct PageMap(Option<File>);

impl PageMap {
    pub(crate) fn open() -> Self {
        Self(File::open(c"/proc/thread-self/pagemap").ok())
    }

    /// The entries from the page of this number on, as far as they fit in `room` and can be read.
    fn entries(&self, first: usize, room: &mut [[u8; 8]]) -> impl Iterator<Item = u64> {
        let read = |file| rustix::io::pread(file, room.as_flattened_mut(), first as u64 * 8).ok();
        let count = self.0.as_ref().and_then(read).unwrap_or(0) / 8;
        room.iter().take(count).map(|&entry| u64::from_ne_bytes(entry))
    }

    /// The bytes of these whole pages that the process has never written. Any that cannot be asked about count.
    pub(crate) fn untouched_bytes(&self, range: Range<usize>) -> usize {
        let (page, mut room, mut touched) = (pages::base_size(), [[0u8; 8]; 512], 0);
        for first in (range.start / page..range.end / page).step_by(room.len()) {
            let count = room.len().min(range.end / page - first);
            touched += self.entries(first, &mut room[..count]).filter(|entry| entry & EXCLUSIVE != 0).count();
        }
        range.len() - touched * page
    }

    /// Whether the page at `address` is in memory, anonymous, and mapped only here.
    pub(super) fn has_private_page(&self, address: usize) -> bool {
        self.entries(address / pages::base_size(), &mut [[0; 8]])
            .any(|entry| entry & (PRESENT | FILE_OR_SHARED | EXCLUSIVE) == PRESENT | EXCLUSIVE)
    }
}
