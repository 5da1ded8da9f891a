//! The live blocks that the heap would have served, while the library only observes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The blocks of one allocator. Under its lock only the map's nodes are allocated, which are too small to be tracked.
pub(super) struct Blocks(Mutex<Live>);

struct Live {
    by_address: BTreeMap<usize, Block>,
    bytes: usize,
}

#[derive(Clone, Copy)]
struct Block {
    len: usize,
    /// The bytes that were live before it. The heap packs blocks, so that is about where it would be.
    offset: usize,
}

/// About where the heap would have a buffer, and the length of its block.
pub(super) struct Place {
    pub(super) range: Range<usize>,
    pub(super) block_len: usize,
}

impl Place {
    pub(super) fn whole(range: Range<usize>) -> Self {
        Self { block_len: range.len(), range }
    }
}

/// Set in a forked child, where a lock may belong to a thread that is gone. Relaxed: no other thread exists yet.
static IS_CHILD: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_FORKS: extern "C" fn() = {
    extern "C" fn in_child() {
        IS_CHILD.store(true, Relaxed);
    }
    extern "C" fn install() {
        // SAFETY: the handler only sets a flag, and libc removes it if this library is unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    install
};

pub(super) fn is_child() -> bool {
    IS_CHILD.load(Relaxed)
}

impl Blocks {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(Live { by_address: BTreeMap::new(), bytes: 0 }))
    }

    fn lock(&self) -> Option<MutexGuard<'_, Live>> {
        (!is_child()).then(|| self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn insert(&self, address: usize, len: usize) {
        let Some(mut live) = self.lock() else { return };
        let offset = live.bytes;
        let replaced = live.by_address.insert(address, Block { len, offset });
        live.bytes = live.bytes + len - replaced.map_or(0, |block| block.len);
    }

    pub(super) fn remove(&self, address: usize) {
        let Some(mut live) = self.lock() else { return };
        live.bytes -= live.by_address.remove(&address).map_or(0, |block| block.len);
    }

    /// Where the heap would have a range, if that is in a block.
    ///
    /// MPI rounds a range out to pages and merges it with its neighbours, so the block that has most of it counts.
    pub(super) fn place_of(&self, range: &Range<usize>) -> Option<Place> {
        /// More than rounding can add.
        const CLEARLY_INSIDE: usize = 8 << 10;
        let live = self.lock()?;
        let below = live.by_address.range(..range.end).rev();
        let parts =
            below.take_while(|&(start, block)| start + block.len > range.start).map(|(&start, block)| {
                let (from, to) = (range.start.saturating_sub(start), block.len.min(range.end - start));
                Place { range: block.offset + from..block.offset + to, block_len: block.len }
            });
        parts
            .max_by_key(|part| part.range.len())
            .filter(|part| part.range.len() >= CLEARLY_INSIDE.min(range.len() / 4))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_belongs_to_the_block_that_has_most_of_it() {
        let blocks = Blocks::new();
        let place_of = |range: &_| blocks.place_of(range).map(|place| place.range);
        blocks.insert(0x10_0010, 0x1_0000);
        blocks.insert(0x11_0020, 0x4_0000);
        assert_eq!(place_of(&(0x10_0000..0x11_1000)), Some(0..0x1_0000));
        assert_eq!(place_of(&(0x11_0000..0x13_0020)), Some(0x1_0000..0x3_0000));
        // Only its rounding touches a block.
        assert_eq!(place_of(&(0x15_0000..0x16_0000)), None);
        blocks.remove(0x10_0010);
        assert_eq!(place_of(&(0x10_0000..0x11_0000)), None);
    }
}
