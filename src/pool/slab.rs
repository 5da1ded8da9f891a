//! Slabs: extents cut into blocks of one class, with a bitmap of the free ones in a side table.

use super::class::{CLASSES, Class, LARGE_SLAB, SMALL_SLAB, SMALLEST_BLOCK};
use crate::os::{Relaxed8, Relaxed16, Relaxed32, Relaxed64, Table, Zeroable};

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
    free: Relaxed16,
    previous: Relaxed32,
    next: Relaxed32,
    free_bits: [Relaxed64; WORDS],
}

// SAFETY: every field is an atomic integer, or an array of them.
unsafe impl Zeroable for Slab {}

/// A block's slab, as an index in the table, and its number in that slab.
#[inline(always)]
fn place(class: Class, offset: usize) -> (usize, usize) {
    let within = offset & (class.slab_size() - 1);
    ((offset - within) / SMALL_SLAB, (within * RECIPROCALS[class.index()] as usize) >> 32)
}

impl Slab {
    fn class(&self) -> Option<Class> {
        Class::new(usize::from(self.class.get()).wrapping_sub(1))
    }

    fn is_free(&self, block: usize) -> bool {
        self.free_bits[block / 64 % WORDS].get() & 1 << (block % 64) != 0
    }

    /// Fills `out` from its end, lowest address first, and returns what is left of it.
    fn take<'a>(&self, start: usize, size: usize, out: &'a mut [usize]) -> &'a mut [usize] {
        let count = out.len().min(self.free.get().into());
        let (rest, filled) = out.split_at_mut(out.len() - count);
        let mut word = usize::from(self.first_word.get()) % WORDS;
        let mut bits = self.free_bits[word].get();
        for slot in filled.iter_mut().rev() {
            while bits == 0 {
                self.free_bits[word].set(0);
                word = (word + 1) % WORDS;
                bits = self.free_bits[word].get();
            }
            *slot = start + (word * 64 + bits.trailing_zeros() as usize) * size;
            bits &= bits - 1;
        }
        self.free_bits[word].set(bits);
        self.first_word.set(word as u8);
        self.free.set(self.free.get() - count as u16);
        rest
    }
}

/// What the slab table says of a heap offset.
pub(super) enum Found {
    /// The start of a block that is not in its slab's bitmap, and the offset of that slab.
    Block(Class, usize),
    FreeBlock,
    Interior,
    NoSlab,
}

pub(super) fn find(slabs: &Table<Slab>, offset: usize) -> Found {
    let class_at = |size: usize| {
        slabs[(offset & !(size - 1)) / SMALL_SLAB].class().filter(|class| class.slab_size() == size)
    };
    let Some(class) = class_at(SMALL_SLAB).or_else(|| class_at(LARGE_SLAB)) else { return Found::NoSlab };
    let (index, block) = place(class, offset);
    let start = index * SMALL_SLAB;
    if start + block * class.size() != offset || offset + class.size() > start + class.slab_size() {
        Found::Interior
    } else if slabs[index].is_free(block) {
        Found::FreeBlock
    } else {
        Found::Block(class, start)
    }
}

/// One class's slabs that have both free and taken blocks. Lives under a lock of its own.
pub(super) struct Partial {
    head: u32,
}

/// What became of a block that was given back.
pub(super) enum Given {
    Kept,
    /// It was its slab's last. The slab, at this offset, is a bare extent again.
    Emptied(usize),
    NotTaken,
}

impl Partial {
    pub(super) const fn new() -> Self {
        Self { head: NONE }
    }

    /// Makes a slab of the extent at `offset`.
    pub(super) fn open(&mut self, slabs: &Table<Slab>, class: Class, offset: usize) {
        let (slab, blocks) = (&slabs[offset / SMALL_SLAB], class.blocks_per_slab());
        for (word, bits) in slab.free_bits.iter().enumerate().take(blocks.div_ceil(64)) {
            bits.set(u64::MAX >> ((word + 1) * 64).saturating_sub(blocks));
        }
        slab.first_word.set(0);
        slab.free.set(blocks as u16);
        slab.class.set(class.index() as u8 + 1);
        self.link(slabs, offset / SMALL_SLAB);
    }

    /// Fills `out` from its end with blocks' addresses, and returns what is left of it.
    pub(super) fn take<'a>(
        &mut self,
        slabs: &Table<Slab>,
        class: Class,
        base: usize,
        mut out: &'a mut [usize],
    ) -> &'a mut [usize] {
        while self.head != NONE && !out.is_empty() {
            let index = self.head as usize;
            out = slabs[index].take(base + index * SMALL_SLAB, class.size(), out);
            if slabs[index].free.get() == 0 {
                self.unlink(slabs, index);
            }
        }
        out
    }

    #[inline(always)]
    pub(super) fn give(&mut self, slabs: &Table<Slab>, class: Class, offset: usize) -> Given {
        let (index, block) = place(class, offset);
        let slab = &slabs[index];
        if slab.class() != Some(class) || slab.is_free(block) {
            return Given::NotTaken;
        }
        let (word, free) = (block / 64 % WORDS, slab.free.get() + 1);
        slab.free_bits[word].set(slab.free_bits[word].get() | 1 << (block % 64));
        slab.first_word.set(slab.first_word.get().min(word as u8));
        slab.free.set(free);
        if free == 1 {
            self.link(slabs, index);
        } else if (usize::from(free) + 1) * class.size() > class.slab_size() {
            self.unlink(slabs, index);
            slab.class.set(0);
            return Given::Emptied(index * SMALL_SLAB);
        }
        Given::Kept
    }

    fn link(&mut self, slabs: &Table<Slab>, index: usize) {
        slabs[index].previous.set(NONE);
        slabs[index].next.set(self.head);
        if self.head != NONE {
            slabs[self.head as usize].previous.set(index as u32);
        }
        self.head = index as u32;
    }

    fn unlink(&mut self, slabs: &Table<Slab>, index: usize) {
        let (previous, next) = (slabs[index].previous.get(), slabs[index].next.get());
        if next != NONE {
            slabs[next as usize].previous.set(previous);
        }
        if previous == NONE {
            self.head = next;
        } else {
            slabs[previous as usize].next.set(next);
        }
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
