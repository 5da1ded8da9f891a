//! Every shard there has ever been, for maintenance and for `fork`. One whose pool has gone serves the next.

use super::budget::Budget;
use super::shard::Shard;
use crate::os::fork::{self, Phase};
use crate::os::{Links, Listed, Roster, memory};

/// A pool has no more shards than this, however many CPUs there are.
pub(super) const MOST_SHARDS: usize = 128;

pub(crate) struct ShardList {
    /// How many each pool may have.
    pub(crate) per_pool: usize,
    pub(super) roster: Roster<Shard>,
}

impl Listed for Shard {
    fn links(&self) -> &Links<Self> {
        &self.links
    }
}

impl ShardList {
    pub(crate) fn new(cpus: usize) -> Self {
        Self { per_pool: cpus.min(MOST_SHARDS), roster: Roster::new() }
    }

    /// A shut shard that no pool has. No other library hears of its mapping, so this may be called with a cache in hand.
    pub(super) fn take(&self) -> Option<&'static Shard> {
        // The fork would not hold the lock of a shard that one of its handlers made.
        if fork::is_under_way() {
            return None;
        }
        let make = |number| memory::map_unhooked::<Shard>().inspect(|shard| shard.begin(number as u32));
        self.roster.take_vacant().or_else(|| self.roster.add(make).ok())
    }

    /// Empties every shard, but perhaps one that is just being opened.
    pub(crate) fn empty_all(&self) {
        self.roster.all().filter(|shard| shard.is_open()).for_each(|shard| shard.lock().empty());
    }

    /// Empties the shards that have been idle since the last call, or have too much. Returns whether any is left open.
    pub(crate) fn maintain(&self, budget: &Budget) -> bool {
        let mut is_any_open = false;
        for shard in self.roster.all().filter(|shard| shard.is_open()) {
            if shard.take_use() && !budget.is_overdrawn_by(shard.capacity()) {
                is_any_open = true;
            } else {
                shard.lock().empty();
            }
        }
        is_any_open
    }

    pub(crate) fn around_fork(&self, phase: Phase) {
        self.roster.around_fork(phase);
        self.roster.all().for_each(|shard| shard.around_fork(phase));
    }
}
