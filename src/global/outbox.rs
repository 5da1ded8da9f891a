//! Blocks that a thread has freed for another NUMA node, while it gathers enough to be worth that node's lock.

use crate::os::{Relaxed8, RelaxedUsize, Zeroable};
use crate::pool::{CLASSES, Class};
use crate::size::KIB;

const DEPTH: usize = 32;
const MOST_BYTES_OF_A_CLASS: usize = 16 * KIB;

/// One thread at a time changes it. Empty when zeroed.
pub(super) struct Outbox {
    counts: [Relaxed8; CLASSES],
    blocks: [[RelaxedUsize; DEPTH]; CLASSES],
}

// SAFETY: both fields are arrays of atomic integers.
unsafe impl Zeroable for Outbox {}

impl Outbox {
    /// The most bytes that it holds.
    pub(super) const CAP: usize = CLASSES * MOST_BYTES_OF_A_CLASS;

    fn count(&self, class: Class) -> usize {
        self.counts[class.index()].get().into()
    }

    /// Adds a block, and hands the class's blocks to `send` if they are now enough.
    pub(super) fn put(&self, class: Class, block: usize, send: impl FnOnce(&[usize])) {
        let count = self.count(class) + 1;
        self.blocks[class.index()][count - 1].set(block);
        self.counts[class.index()].set(count as u8);
        if count == DEPTH || count * class.size() >= MOST_BYTES_OF_A_CLASS {
            self.take(class, send);
        }
    }

    /// Hands a class's blocks to `send` in order of address, which brings together those of one home.
    pub(super) fn take(&self, class: Class, send: impl FnOnce(&[usize])) {
        let count = self.count(class);
        if count != 0 {
            let mut blocks = self.blocks[class.index()].each_ref().map(RelaxedUsize::get);
            self.counts[class.index()].set(0);
            blocks[..count].sort_unstable();
            send(&blocks[..count]);
        }
    }

    pub(super) fn holds(&self, class: Class, block: usize) -> bool {
        self.blocks[class.index()].iter().take(self.count(class)).any(|held| held.get() == block)
    }

    pub(super) fn bytes(&self) -> usize {
        Class::all().map(|class| self.count(class) * class.size()).sum()
    }

    /// Drops what it holds, in whatever state that was left.
    pub(super) fn forget(&self) {
        self.counts.iter().for_each(|count| count.set(0));
    }
}
