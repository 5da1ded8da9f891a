//! Slabs: extents cut into blocks of one class, with a bitmap of the free ones in a side table.
//!
//! A slab is named by its first unit. One that has both free and taken blocks is on its class's list, or
//! else *parked*: set aside, in order of address, because its grain is draining.

use super::class::{Class, UNIT, UNITS_PER_GRAIN};
use super::tables::Tables;
use super::tree::Tree;

const NONE: u32 = u32::MAX;

/// One class's slabs in one pool. Lives under a lock of its own.
pub(super) struct Slabs {
    tables: &'static Tables,
    head: u32,
    /// Each has the extent of its first unit alone.
    parked: Tree,
    /// With the full ones, which are on no list.
    pub(super) count: usize,
    /// The spare bytes that the zone was last told of.
    pub(super) reported: usize,
}

/// What became of some blocks of one slab that were given back.
pub(super) struct Given {
    /// How many were dealt with. One at least.
    pub(super) count: usize,
    /// The last of them was not a taken block, and was ignored.
    pub(super) ends_in_misuse: bool,
    /// They were the slab's last. The slab, on this unit, is a bare extent again.
    pub(super) emptied: Option<usize>,
}

impl Slabs {
    pub(super) fn new(tables: &'static Tables) -> Self {
        Self { tables, head: NONE, parked: Tree::new(tables), count: 0, reported: 0 }
    }

    /// Makes a slab of the extent on `unit`.
    pub(super) fn open(&mut self, class: Class, unit: usize) {
        debug_assert!((unit * UNIT).is_multiple_of(class.slab_size()));
        self.tables.slab(unit).open(class);
        self.count += 1;
        self.link(unit);
    }

    /// Fills `out` from its start with blocks' addresses, and returns how far. It parks the slabs that it finds
    /// draining.
    pub(super) fn take(&mut self, class: Class, out: &mut [usize]) -> usize {
        let mut filled = 0;
        while self.head != NONE && filled < out.len() {
            let unit = self.head as usize;
            if self.tables.grain(unit / UNITS_PER_GRAIN).is_open() {
                filled += self.take_from_first(class, &mut out[filled..]);
            } else {
                self.unlink(unit);
                self.tables.slab(unit).is_parked.set(1);
                self.parked.insert(unit..unit + 1);
            }
        }
        filled
    }

    /// As [`take`](Self::take), from the slab that was just opened or unparked, whether or not it is draining.
    pub(super) fn take_from_first(&mut self, class: Class, out: &mut [usize]) -> usize {
        debug_assert!(self.head != NONE);
        let unit = self.head as usize;
        let slab = self.tables.slab(unit);
        let filled = slab.take(self.tables.address(unit), class.size(), out);
        if slab.free.get() == 0 {
            self.unlink(unit);
        }
        filled
    }

    pub(super) fn lowest_parked(&self) -> Option<usize> {
        self.parked.first_after(0, 1).map(|extent| extent.start)
    }

    /// Puts a parked slab first on the list.
    pub(super) fn unpark(&mut self, unit: usize) {
        self.unlink(unit);
        self.link(unit);
    }

    /// Gives back the first of `blocks`, and those right after it that are in the same slab. Blocks mostly come
    /// in runs, and the slab's count and place on the list then change once for all of them.
    #[inline(always)]
    pub(super) fn give(&mut self, class: Class, first: usize, blocks: &[usize]) -> Given {
        let start = first & !(class.slab_size() - 1);
        let unit = start.wrapping_sub(self.tables.space.base()) / UNIT;
        let slab = self.tables.slab(unit);
        if slab.class() != Some(class) {
            return Given { count: 1, ends_in_misuse: true, emptied: None };
        }
        let (freed, ends_in_misuse) = slab.give(class, start, blocks);
        let mut given = Given { count: freed + usize::from(ends_in_misuse), ends_in_misuse, emptied: None };
        let was_free = usize::from(slab.free.get());
        slab.free.set((was_free + freed) as u16);
        if was_free == 0 && freed != 0 {
            self.link(unit);
        }
        if (was_free + freed + 1) * class.size() > class.slab_size() {
            self.unlink(unit);
            slab.close();
            self.count -= 1;
            given.emptied = Some(unit);
        }
        given
    }

    fn link(&mut self, unit: usize) {
        let slab = self.tables.slab(unit);
        slab.previous.set(NONE);
        slab.next.set(self.head);
        if self.head != NONE {
            self.tables.slab(self.head as usize).previous.set(unit as u32);
        }
        self.head = unit as u32;
    }

    /// Takes a slab off the list, or out of the parked ones.
    fn unlink(&mut self, unit: usize) {
        let slab = self.tables.slab(unit);
        if slab.is_parked.get() != 0 {
            slab.is_parked.set(0);
            return self.parked.set_len(unit + 1, 0);
        }
        let (previous, next) = (slab.previous.get(), slab.next.get());
        if next != NONE {
            self.tables.slab(next as usize).previous.set(previous);
        }
        if previous == NONE {
            self.head = next;
        } else {
            self.tables.slab(previous as usize).next.set(next);
        }
    }

    /// The bytes that are not in taken blocks, after checking every slab that has a free one.
    #[cfg(test)]
    pub(super) fn checked_spare(&self, class: Class) -> usize {
        let follow = |link: u32| (link != NONE).then_some(link as usize);
        let listed =
            std::iter::successors(follow(self.head), |&unit| follow(self.tables.slab(unit).next.get()));
        let parked = self.parked.checked_extents().into_iter().map(|extent| (extent.start, 1));
        let mut spare = self.count * (class.slab_size() % class.size());
        for (unit, is_parked) in listed.map(|unit| (unit, 0)).chain(parked) {
            let slab = self.tables.slab(unit);
            let free = (0..class.blocks_per_slab()).filter(|&block| slab.is_free(block)).count();
            assert_eq!((slab.class(), slab.is_parked.get()), (Some(class), is_parked));
            assert!(free == slab.free.get().into() && (1..class.blocks_per_slab()).contains(&free));
            spare += slab.spare();
        }
        spare
    }
}
