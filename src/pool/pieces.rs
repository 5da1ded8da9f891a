//! The free extents that a shard has, from which it cuts large blocks without the zone's lock.
//!
//! To the zone they are taken, so their grains keep their pages and their registrations. They come from the zone along
//! with a block, and from whatever blocks the shard's threads free. Neighbours merge. All ranges are of units.
//!
//! Where one shard's grains end and another's begin, nothing is cut or merged across. Two shards that met inside a grain
//! would both write to the page map there.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::blocks::Large;
use super::class::{UNIT, UNITS_PER_GRAIN, grains_of};
use super::grain::{Flag, Grain};
use super::lists::{Lists, Walk};
use super::page::Mark;
use super::source::Pool;
use super::tables::Tables;
use super::want::Want;
use crate::size::MIB;

/// The longest block that a shard deals in: 8 MiB, and a unit to stagger it in.
const LONGEST: usize = 8 * MIB / UNIT + 1;

/// A block that would have whole grains in the zone crosses no multiple of this here.
const WIDEST_WINDOW: usize = 16 * MIB / UNIT;

/// How many pieces of each list are tried. Only the first list may have some that are too short.
const TRIES_PER_LIST: usize = 2;

pub(super) struct Pieces {
    lists: Lists,
    units: usize,
}

impl Want {
    /// Whether a shard could serve it.
    #[inline(always)]
    pub(crate) fn suits_a_shard(&self) -> bool {
        self.fit.units <= LONGEST && self.fit.align == 1
    }
}

impl Tables {
    /// Has large blocks that are freed in these units' grains go to the shard with this number.
    pub(super) fn note_shard(&self, units: Range<usize>, number: usize) {
        let hints = grains_of(&units).map(|grain| &self.grain(grain).shard);
        hints.filter(|hint| hint.get() != number as u8).for_each(|hint| hint.set(number as u8));
    }

    /// The number of the shard that a block should be freed to.
    #[inline(always)]
    pub(super) fn shard_for(&self, block: &Large) -> usize {
        self.grain(block.extent.start / UNITS_PER_GRAIN).shard.get().into()
    }

    /// Whether a block that is being freed may become a piece. Otherwise its zone should hear of it at once.
    #[inline(always)]
    pub(super) fn may_keep(&self, block: &Large) -> bool {
        let [first, last] =
            [block.extent.start, block.extent.end - 1].map(|it| self.grain(it / UNITS_PER_GRAIN));
        let is_plain =
            block.units <= LONGEST && block.units == block.extent.len() && !first.has(Flag::ForSlabs);
        let is_unwanted =
            self.is_cramped.load(Relaxed) || self.has_reservation.load(Relaxed) && first.pins.get() == 0;
        is_plain && first.is_open() && last.is_open() && !is_unwanted
    }
}

impl Pieces {
    pub(super) fn new(number: u32) -> Self {
        Self { lists: Lists::new(Mark::of_shard(number)), units: 0 }
    }

    #[inline(always)]
    pub(super) fn units(&self) -> usize {
        self.units
    }

    /// Makes a piece of a large block that [may be kept](Tables::may_keep).
    #[inline(always)]
    pub(super) fn add_block(&mut self, pool: &Pool, block: Large) {
        pool.tables.page(block.extent.start + block.lead / UNIT).clear();
        if grains_of(&block.extent).len() > 1 && !pool.loan().contains(&block.extent.start) {
            pool.tables.edges_in(&block.extent).for_each(|edge| edge.clear());
        }
        self.add(pool, block.extent);
    }

    /// Adds units that the pool counts as taken, as one with the pieces that they touch.
    #[inline(always)]
    pub(super) fn add(&mut self, pool: &Pool, mut extent: Range<usize>) {
        let (tables, mark) = (pool.tables, self.lists.mark());
        self.units += extent.end - extent.start;
        if may_merge_at(pool, extent.start) {
            let last = tables.page(extent.start - 1);
            if last.has(mark) {
                let before = extent.start - last.footprint()..extent.start;
                self.lists.remove(tables, &before);
                extent.start = before.start;
            }
        }
        if may_merge_at(pool, extent.end) {
            let first = tables.page(extent.end);
            if first.has(mark) {
                let after = extent.end..extent.end + first.footprint();
                self.lists.remove(tables, &after);
                extent.end = after.end;
            }
        }
        self.lists.insert(tables, extent);
    }

    /// Cuts an extent for a block from a piece that fits it well.
    #[inline(always)]
    pub(super) fn cut(&mut self, pool: &Pool, want: &Want) -> Option<Range<usize>> {
        let (tables, len) = (pool.tables, want.fit.units + want.room);
        let mut walk = Walk::new(len, TRIES_PER_LIST);
        loop {
            let piece = walk.next(&self.lists, tables)?;
            if piece.end - piece.start < len {
                continue;
            }
            let mut extent = piece.start..piece.start + want.fit.units;
            if grains_of(&extent).len() > 1 && !pool.loan().contains(&extent.start) {
                let Some(straddling) = place_across_grains(tables, &piece, want) else { continue };
                extent = straddling;
            }
            self.lists.remove(tables, &piece);
            if piece.start < extent.start {
                self.lists.insert(tables, piece.start..extent.start);
            }
            if extent.end < piece.end {
                self.lists.insert(tables, extent.end..piece.end);
            }
            self.units -= want.fit.units;
            return Some(extent);
        }
    }

    /// Gives the pool all but `kept` units. The shortest pieces go first: they serve the fewest blocks here, and keep the
    /// zone's free extents from merging.
    pub(super) fn give_back(&mut self, pool: &Pool, kept: usize) {
        pool.give_pieces(std::iter::from_fn(|| {
            let piece = Walk::new(1, 1).next(&self.lists, pool.tables).filter(|_| self.units > kept)?;
            Some(self.split_off(pool, piece.clone(), piece.end - piece.len().min(self.units - kept)))
        }));
        debug_assert!(self.units <= kept, "a shard has lost a piece");
    }

    /// Gives the pool the piece that follows a block which ends on `end`, if there is one.
    pub(super) fn give_back_after(&mut self, pool: &Pool, end: usize) {
        if may_merge_at(pool, end) && pool.tables.page(end).has(self.lists.mark()) {
            let piece = self.split_off(pool, end..end + pool.tables.page(end).footprint(), end);
            pool.give_pieces(std::iter::once(piece));
        }
    }

    /// Takes out the part of a piece that begins on `start`.
    fn split_off(&mut self, pool: &Pool, piece: Range<usize>, start: usize) -> Range<usize> {
        self.lists.remove(pool.tables, &piece);
        if piece.start < start {
            self.lists.insert(pool.tables, piece.start..start);
        }
        self.units -= piece.end - start;
        start..piece.end
    }

    /// The pieces, after checking their lists and their count.
    #[cfg(test)]
    pub(super) fn checked_extents(&self, tables: &Tables) -> Vec<Range<usize>> {
        let all = self.lists.checked_extents(tables);
        assert_eq!(self.units, all.iter().map(Range::len).sum());
        all
    }
}

/// Whether a registration ends between two grains, or they go to different shards.
#[inline(always)]
fn are_divided(before: &Grain, after: &Grain) -> bool {
    before.shard.get() != after.shard.get() || after.edge.is_fenced()
}

/// Whether a piece may go on across the start of `unit`. It must all go back to one place.
#[inline(always)]
fn may_merge_at(pool: &Pool, unit: usize) -> bool {
    let is_seamless = |number: usize| {
        let [before, after] = [number.wrapping_sub(1), number].map(|it| pool.tables.grains.get(it));
        before
            .zip(after)
            .is_some_and(|(before, after)| before.zone() == after.zone() && !are_divided(before, after))
    };
    let loan = pool.loan();
    unit != loan.start
        && unit != loan.end
        && (!unit.is_multiple_of(UNITS_PER_GRAIN) || is_seamless(unit / UNITS_PER_GRAIN))
}

/// The lowest extent in a piece that is not divided, and is tidy by the zone's rule. It is recorded as a straddler.
fn place_across_grains(tables: &Tables, piece: &Range<usize>, want: &Want) -> Option<Range<usize>> {
    let window = want.fit.window().unwrap_or(WIDEST_WINDOW);
    let is_in_the_way = |&number: &usize| {
        let grain = tables.grain(number);
        let is_settled = grain.joins.get() != 0 || grain.has(Flag::Permanent);
        are_divided(tables.grain(number - 1), grain)
            || !is_settled && (number * UNITS_PER_GRAIN) & (window - 1) == 0
    };
    let mut extent = piece.start..piece.start + want.fit.units;
    while extent.end <= piece.end {
        let grains = grains_of(&extent);
        if let Some(number) = (grains.start + 1..grains.end).find(is_in_the_way) {
            extent = number * UNITS_PER_GRAIN..number * UNITS_PER_GRAIN + want.fit.units;
        } else if tables.edges_in(&extent).all(|edge| edge.try_straddle(&extent)) {
            return Some(extent);
        } else {
            tables.edges_in(&extent).for_each(|edge| edge.clear());
        }
    }
    None
}
