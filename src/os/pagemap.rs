//! Which pages the process has already, so that pinning them would cost no more memory.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::pages;

/// The bit of an entry that says the page is this process's alone. A page that has only been read, or that a
/// child shares, lacks it, and is copied when it is pinned.
const EXCLUSIVE: u64 = 1 << 56;

pub(crate) struct PageMap(Option<File>);

impl PageMap {
    pub(crate) fn open() -> Self {
        Self(File::open("/proc/self/pagemap").ok())
    }

    /// The bytes of these whole pages that the process has never written. Any that cannot be asked about count.
    pub(crate) fn untouched_bytes(&self, range: Range<usize>) -> usize {
        let (page, mut room, mut touched) = (pages::base_size(), [[0u8; 8]; 512], 0);
        for first in (range.start / page..range.end / page).step_by(room.len()) {
            let count = room.len().min(range.end / page - first);
            let entries = &mut room[..count];
            let read = |file: &File| file.read_exact_at(entries.as_flattened_mut(), first as u64 * 8).is_ok();
            if self.0.as_ref().is_some_and(read) {
                touched +=
                    entries.iter().filter(|&&entry| u64::from_ne_bytes(entry) & EXCLUSIVE != 0).count();
            }
        }
        range.len() - touched * page
    }
}
