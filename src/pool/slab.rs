//! Slabs: extents cut into blocks of one class, with a bitmap of the free ones in a side table.
//!
//! A slab is named by its first unit. One that has both free and taken blocks is on its class's list, or
//! else *parked*: set aside, in order of address, because its grain is draining.

use super::class::{CLASSES, Class, SMALL_SLAB, SMALLEST_BLOCK, UNIT, UNITS_PER_GRAIN};
use super::page_map::Misuse;
use super::tables::Tables;
use super::tree::Tree;
use crate::os::{Relaxed8, Relaxed16, Relaxed32, Relaxed64};

const WORDS: usize = SMALL_SLAB / SMALLEST_BLOCK / 64;
const NONE: u32 = u32::MAX;

/// 2^32 over each class's size, rounded up. Exact for offsets within a slab.
const RECIPROCALS: [u32; CLASSES] = {
    let (mut table, mut index) = ([0; CLASSES], 0);
    while let Some(class) = Class::new(index) {
        table[index] = (1u64 << 32).div_ceil(class.size() as u64) as u32;
        index += 1;
    }
    table
};

/// The entry of the slab that begins at this place in the heap, if one does.
#[repr(C, align(64))]
pub(super) struct Slab {
    /// Its class's index plus one, or 0 for no slab.
    class: Relaxed8,
    /// No word before this one has a free block.
    first_word: Relaxed8,
    is_parked: Relaxed8,
    free: Relaxed16,
    previous: Relaxed32,
    next: Relaxed32,
    free_bits: [Relaxed64; WORDS],
}

/// The slab of the block at a heap offset, and the block's number in it.
#[inline(always)]
fn place(class: Class, offset: usize) -> (usize, usize) {
    let within = offset & (class.slab_size() - 1);
    ((offset - within) / UNIT, (within * RECIPROCALS[class.index()] as usize) >> 32)
}

impl Slab {
    fn class(&self) -> Option<Class> {
        Class::new(usize::from(self.class.get()).wrapping_sub(1))
    }

    /// The bytes in its free blocks.
    pub(super) fn spare(&self) -> usize {
        self.class().map_or(0, |class| class.size() * usize::from(self.free.get()))
    }

    #[inline(always)]
    fn word(&self, word: usize) -> &Relaxed64 {
        self.free_bits.get(word).unwrap_or_else(|| crate::os::notice::corrupt("a slab's count is wrong"))
    }

    #[inline(always)]
    fn is_free(&self, block: usize) -> bool {
        self.word(block / 64).get() & 1 << (block % 64) != 0
    }

    /// Sets the bits of the leading blocks that are in this slab, which begins at `start`. Returns how many, and
    /// whether it stopped at one that was free already.
    #[inline(always)]
    fn give(&self, class: Class, start: usize, blocks: &[usize]) -> (usize, bool) {
        let (size, reciprocal) = (class.slab_size(), RECIPROCALS[class.index()] as usize);
        // The word in hand stays in a register, since storing it for each block would make the next one wait.
        let (mut word, mut bits) = (usize::MAX, 0);
        let (mut freed, mut is_misuse) = (0, false);
        for within in blocks.iter().map(|block| block.wrapping_sub(start)).take_while(|&within| within < size)
        {
            let block = (within * reciprocal) >> 32;
            if block / 64 != word {
                self.store(word, bits);
                word = block / 64;
                bits = self.word(word).get();
            }
            is_misuse = bits & 1 << (block % 64) != 0;
            if is_misuse {
                break;
            }
            bits |= 1 << (block % 64);
            freed += 1;
        }
        self.store(word, bits);
        (freed, is_misuse)
    }

    /// Writes a word that has gained free blocks. `usize::MAX` stands for no word.
    #[inline(always)]
    fn store(&self, word: usize, bits: u64) {
        if let Some(place) = self.free_bits.get(word) {
            place.set(bits);
            self.first_word.set(self.first_word.get().min(word as u8));
        }
    }

    /// Fills `out` from its end, lowest address first, and returns what is left of it.
    fn take<'a>(&self, start: usize, size: usize, out: &'a mut [usize]) -> &'a mut [usize] {
        let count = out.len().min(self.free.get().into());
        let (rest, mut filled) = out.split_at_mut(out.len() - count);
        let mut word = usize::from(self.first_word.get());
        let mut bits = self.word(word).get();
        while !filled.is_empty() {
            while bits == 0 {
                self.word(word).set(0);
                word += 1;
                bits = self.word(word).get();
            }
            let lowest = bits.trailing_zeros() as usize;
            let address = start + (word * 64 + lowest) * size;
            // A new or wholly freed stretch is a plain sequence, which the compiler writes several at a time.
            let run = if bits >> lowest == u64::MAX >> lowest { (64 - lowest).min(filled.len()) } else { 1 };
            let (left, slots) = filled.split_at_mut(filled.len() - run);
            let mut next = address + run * size;
            for slot in slots {
                next -= size;
                *slot = next;
            }
            bits &= !(u64::MAX >> (64 - run) << lowest);
            filled = left;
        }
        self.word(word).set(bits);
        self.first_word.set(word as u8);
        self.free.set(self.free.get() - count as u16);
        rest
    }
}

impl Tables {
    /// Whether a taken block begins at this offset, which is in a slab of this class.
    #[inline]
    pub(super) fn check_block(&self, class: Class, offset: usize) -> Result<(), Misuse> {
        let (slab, block) = place(class, offset);
        let within = block * class.size();
        if slab * UNIT + within != offset || within + class.size() > class.slab_size() {
            Err(Misuse::NotABlock)
        } else if self.slab(slab).is_free(block) {
            Err(Misuse::AlreadyFree)
        } else {
            Ok(())
        }
    }
}

/// One class's slabs in one pool. Lives under a lock of its own.
pub(super) struct Slabs {
    tables: &'static Tables,
    head: u32,
    /// Each has the extent of its first unit alone.
    parked: Tree,
    /// With the full ones, which are on no list.
    pub(super) count: usize,
    /// The bytes that have been given back since the zone was last told.
    pub(super) given: usize,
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
        Self { tables, head: NONE, parked: Tree::new(tables), count: 0, given: 0 }
    }

    /// Makes a slab of the extent on `unit`.
    pub(super) fn open(&mut self, class: Class, unit: usize) {
        let (slab, blocks) = (self.tables.slab(unit), class.blocks_per_slab());
        debug_assert!(slab.class().is_none() && (unit * UNIT).is_multiple_of(class.slab_size()));
        for (word, bits) in slab.free_bits.iter().enumerate().take(blocks.div_ceil(64)) {
            bits.set(u64::MAX >> ((word + 1) * 64).saturating_sub(blocks));
        }
        slab.first_word.set(0);
        slab.free.set(blocks as u16);
        slab.class.set(class.index() as u8 + 1);
        self.count += 1;
        self.link(unit);
    }

    /// Fills `out` from its end with blocks' addresses, and returns what is left of it. It parks the slabs
    /// that it finds draining, except that it takes from the first if `is_chosen`.
    pub(super) fn take<'a>(
        &mut self,
        class: Class,
        mut out: &'a mut [usize],
        mut is_chosen: bool,
    ) -> &'a mut [usize] {
        while self.head != NONE && !out.is_empty() {
            let unit = self.head as usize;
            let slab = self.tables.slab(unit);
            if std::mem::take(&mut is_chosen) || self.tables.grain(unit / UNITS_PER_GRAIN).is_open() {
                out = slab.take(self.tables.address(unit), class.size(), out);
                if slab.free.get() == 0 {
                    self.unlink(unit);
                }
            } else {
                self.unlink(unit);
                slab.is_parked.set(1);
                self.parked.insert(unit..unit + 1);
            }
        }
        out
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
        if slab.class.get() != class.index() as u8 + 1 {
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
            slab.class.set(0);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reciprocals_divide_every_block_offset_exactly() {
        for class in Class::all() {
            assert!(
                (0..class.blocks_per_slab()).all(|block| place(class, block * class.size()) == (0, block))
            );
        }
    }
}
