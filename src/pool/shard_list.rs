//! Every shard there has ever been, for maintenance and for `fork`.
//!
//! A shard is never unmapped, so the list is read with no lock. One whose pool has gone serves the next.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::budget::Budget;
use super::shard::Shard;
use crate::os::fork::{self, Phase};
use crate::os::{Lock, memory};

/// A pool has no more shards than this, however many CPUs there are.
pub(super) const MOST_SHARDS: usize = 128;

pub(crate) struct ShardList {
    /// How many each pool may have.
    pub(crate) per_pool: usize,
    newest: AtomicUsize,
    vacant: Lock<Vacant>,
}

#[derive(Default)]
struct Vacant {
    first: usize,
    made: u32,
}

fn shard_at(address: usize) -> Option<&'static Shard> {
    // SAFETY: the lists hold only 0 and the exposed addresses of shards, which are never unmapped.
    unsafe { ptr::with_exposed_provenance::<Shard>(address).as_ref() }
}

impl ShardList {
    pub(crate) fn new(cpus: usize) -> Self {
        Self { per_pool: cpus.min(MOST_SHARDS), newest: AtomicUsize::new(0), vacant: Lock::default() }
    }

    fn all(&self) -> impl Iterator<Item = &'static Shard> {
        // Acquire: pairs with `take`.
        std::iter::successors(shard_at(self.newest.load(Acquire)), |shard| shard_at(shard.older.get()))
    }

    /// A shut shard that no pool has. No other library hears of its mapping, so this may be called with a cache in hand.
    pub(super) fn take(&self) -> Option<&'static Shard> {
        // The fork would not hold the lock of a shard that one of its handlers made.
        if fork::is_under_way() {
            return None;
        }
        let mut vacant = self.vacant.lock();
        if let Some(shard) = shard_at(vacant.first) {
            vacant.first = shard.next_vacant.get();
            return Some(shard);
        }
        let shard: &'static Shard = memory::map_unhooked().ok()?;
        shard.begin(vacant.made);
        vacant.made += 1;
        // Relaxed: the lock orders those who add. Release: a reader of the list sees the link.
        shard.older.set(self.newest.load(Relaxed));
        self.newest.store(ptr::from_ref(shard).expose_provenance(), Release);
        Some(shard)
    }

    /// Takes back a shard that its pool will not use again.
    pub(super) fn give(&self, shard: &'static Shard) {
        debug_assert!(!shard.is_open());
        let mut vacant = self.vacant.lock();
        shard.next_vacant.set(std::mem::replace(&mut vacant.first, ptr::from_ref(shard).expose_provenance()));
    }

    /// Empties every shard, but perhaps one that is just being opened.
    pub(crate) fn empty_all(&self) {
        self.all().filter(|shard| shard.is_open()).for_each(|shard| shard.lock().empty());
    }

    /// Empties the shards that have been idle since the last call, or have too much. Returns whether any is left open.
    pub(crate) fn maintain(&self, budget: &Budget) -> bool {
        let mut is_any_open = false;
        for shard in self.all().filter(|shard| shard.is_open()) {
            if shard.take_use() && !budget.is_overdrawn_by(shard.capacity()) {
                is_any_open = true;
            } else {
                shard.lock().empty();
            }
        }
        is_any_open
    }

    pub(crate) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.vacant);
        self.all().for_each(|shard| shard.around_fork(phase));
    }
}
