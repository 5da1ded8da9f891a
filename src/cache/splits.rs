//! The cap on the mappings that watching adds to the process.
//!
//! The kernel merges a new mapping with its neighbour, but not with a watched one. Once the new one has been
//! written the two never merge, even after the watch. Each such *split* counts against `vm.max_map_count`
//! until one side is unmapped, so ending watches is not enough: new ones are rationed as the splits add up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::ranges::Ranges;
use crate::os::mappings::{self, Mapping};

/// From this many splits on, new watches are *rationed*: each is only for a buffer that has missed before.
const RATIONED_FROM: usize = 1024;
/// New watches are also rationed from this many that have outlasted their watches, and so serve nobody.
const RATIONED_FROM_LEFT_OVER: usize = 128;
/// The misses that earn a watch double with each this many splits over [`RATIONED_FROM`].
const SPLITS_PER_DOUBLING: usize = 32;
/// At this many, every watch ends and none begins.
const MOST_SPLITS: usize = 1536;

/// The refused buffers whose misses are counted.
const MOST_REFUSED: usize = 4096;
/// Unmapping what is not watched has no event, so only a new count shows that splits have gone.
const COUNT_LASTS: Duration = Duration::from_secs(1);

pub(super) struct Splits {
    /// The addresses where a watch has caused a split, or still may.
    edges: BTreeSet<usize>,
    /// How many of them are newer than the last count.
    new_edges: usize,
    last: Count,
    /// The misses of the buffer at each address, while it was refused.
    refused: BTreeMap<usize, u32>,
}

struct Count {
    taken: Instant,
    mappings: usize,
    splits: usize,
    /// The splits with a watch on neither side.
    left_over: usize,
}

impl Count {
    fn zero() -> Self {
        Self { taken: Instant::now(), mappings: 0, splits: 0, left_over: 0 }
    }
}

impl Splits {
    pub(super) fn new() -> Self {
        Self { edges: BTreeSet::new(), new_edges: 0, last: Count::zero(), refused: BTreeMap::new() }
    }

    /// For a mapping that is now watched. Where it was apart from a neighbour already, that is not our doing.
    pub(super) fn add_edges_of(&mut self, mapping: &Mapping) {
        let (start, end) = (mapping.range.start, mapping.range.end);
        if !mappings::at(start.saturating_sub(1)).is_some_and(|below| below.could_merge_with(mapping)) {
            self.add_edge(start);
        }
        if !mappings::at(end).is_some_and(|above| mapping.could_merge_with(&above)) {
            self.add_edge(end);
        }
    }

    pub(super) fn add_edge(&mut self, address: usize) {
        if self.edges.insert(address) {
            self.new_edges += 1;
        }
    }

    /// Whether a miss at `address` may begin a new watch. If not, the miss counts towards one.
    pub(super) fn allows_a_watch_for(&mut self, address: usize) -> bool {
        if !self.is_rationed() {
            return true;
        }
        if self.is_full() {
            return false;
        }
        if self.refused.len() == MOST_REFUSED && !self.refused.contains_key(&address) {
            self.refused.clear();
        }
        let doublings = self.at_most().min(MOST_SPLITS).saturating_sub(RATIONED_FROM) / SPLITS_PER_DOUBLING;
        let misses = self.refused.entry(address).or_default();
        *misses += 1;
        let has_earned_it = *misses >= 2 << doublings;
        if has_earned_it {
            self.refused.remove(&address);
        }
        has_earned_it
    }

    /// The most splits that there can be now.
    fn at_most(&self) -> usize {
        self.last.splits + self.new_edges
    }

    pub(super) fn is_rationed(&self) -> bool {
        self.at_most() >= RATIONED_FROM || self.last.left_over >= RATIONED_FROM_LEFT_OVER
    }

    pub(super) fn is_full(&self) -> bool {
        self.last.splits >= MOST_SPLITS
    }

    /// A count reads about every mapping, so it comes less often in a process that has many.
    pub(super) fn is_due_for_a_count(&self) -> bool {
        self.new_edges >= (self.last.mappings / 16).clamp(64, 256)
            || self.is_rationed() && self.last.taken.elapsed() >= COUNT_LASTS
    }

    /// Asks the kernel which edges are splits, and forgets those that can no longer become one.
    pub(super) fn count(&mut self, watched: &Ranges) {
        let is_watched = |edge: usize| watched.overlaps(&(edge.saturating_sub(1)..edge + 1));
        let (mut count, mut splits, mut below) = (Count::zero(), BTreeSet::new(), None::<Mapping>);
        mappings::for_each(|mapping| {
            let edge = mapping.range.start;
            if below.as_ref().is_some_and(|it| it.could_merge_with(&mapping)) && self.edges.contains(&edge) {
                splits.insert(edge);
            }
            count.mappings += 1;
            below = Some(mapping);
        });
        // With no descriptor to spare we have learnt nothing, and the last count stands.
        if count.mappings == 0 {
            return;
        }
        count.splits = splits.len();
        count.left_over = splits.iter().filter(|&&edge| !is_watched(edge)).count();
        self.edges.retain(|&edge| splits.contains(&edge) || is_watched(edge));
        self.new_edges = 0;
        self.last = count;
    }
}
