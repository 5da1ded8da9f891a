//! Batches of free blocks on their way from one thread's cache to another's.
//!
//! A thread puts into its own shard, and takes from any. A block here costs a copy of its address,
//! where the slabs would cost a bitmap update on the way in and a search on the way out.

use super::stacks::{FIRST_SLOT, deepest};
use crate::os::fork::Phase;
use crate::os::{Errno, Relaxed8, Relaxed16, SpinLock, Table, Zeroable};
use crate::pool::{CLASSES, Class};

pub(super) struct Depot {
    shards: Table<Shard>,
    /// Non-zero for the classes that some thread has asked for since the last drain. The others are
    /// refused, so that a shrinking program's blocks reach their slabs.
    wanted: [Relaxed8; CLASSES],
}

#[repr(align(128))]
struct Shard {
    /// Written under the lock, and read without it to pass over an empty shard.
    counts: [Relaxed16; CLASSES],
    slots: SpinLock<Slots>,
}

struct Slots([usize; FIRST_SLOT[CLASSES]]);

// SAFETY: integers.
unsafe impl Zeroable for Slots {}
// SAFETY: atomic integers, and a lock around `Slots`.
unsafe impl Zeroable for Shard {}

impl Shard {
    /// `change` is given the class's slots and how many are in use, and returns how many are afterwards.
    fn edit(&self, class: Class, change: impl FnOnce(&mut [usize], usize) -> usize) {
        let (mut slots, count) = (self.slots.lock(), &self.counts[class.index()]);
        let slots = &mut slots.0[FIRST_SLOT[class.index()]..][..deepest(class)];
        count.set(change(slots, count.get().into()) as u16);
    }

    fn count(&self, class: Class) -> usize {
        self.counts[class.index()].get().into()
    }
}

impl Depot {
    pub(super) fn new(shards: usize) -> Result<Self, Errno> {
        Ok(Self { shards: Table::new(shards)?, wanted: std::array::from_fn(|_| Relaxed8::default()) })
    }

    pub(super) fn shards(&self) -> usize {
        self.shards.len()
    }

    /// Keeps all of `blocks`, or none.
    pub(super) fn put(&self, home: usize, class: Class, blocks: &[usize]) -> bool {
        let (shard, mut kept) = (&self.shards[home % self.shards.len()], false);
        if self.wanted[class.index()].get() != 0 && shard.count(class) + blocks.len() <= deepest(class) {
            shard.edit(class, |slots, count| {
                let Some(room) = slots.get_mut(count..count + blocks.len()) else { return count };
                room.copy_from_slice(blocks);
                kept = true;
                count + blocks.len()
            });
        }
        kept
    }

    /// Fills `out` from its start, and returns how far.
    pub(super) fn take(&self, home: usize, class: Class, out: &mut [usize]) -> usize {
        if self.wanted[class.index()].get() == 0 {
            self.wanted[class.index()].set(1);
        }
        let mut taken = 0;
        let shards = self.shards.iter().cycle().skip(home % self.shards.len()).take(self.shards.len());
        for shard in shards.filter(|shard| shard.count(class) != 0) {
            shard.edit(class, |slots, count| {
                taken = count.min(out.len());
                out[..taken].copy_from_slice(&slots[count - taken..count]);
                count - taken
            });
            if taken != 0 {
                break;
            }
        }
        taken
    }

    /// Hands every block to `give`.
    pub(super) fn drain(&self, mut give: impl FnMut(Class, &[usize])) {
        for class in Class::all() {
            self.wanted[class.index()].set(0);
            for shard in self.shards.iter().filter(|shard| shard.count(class) != 0) {
                shard.edit(class, |slots, count| {
                    give(class, &slots[..count]);
                    0
                });
            }
        }
    }

    pub(super) fn bytes(&self) -> usize {
        let bytes =
            |shard: &Shard| Class::all().map(|class| shard.count(class) * class.size()).sum::<usize>();
        self.shards.iter().map(bytes).sum()
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        self.shards.iter().for_each(|shard| phase.hold(&shard.slots));
    }
}
