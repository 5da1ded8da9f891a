//! One slab's entry in the side tables, with a bit for each of its free blocks.

use super::class::{CLASSES, Class, SMALL_SLAB, SMALLEST_BLOCK, UNIT};
use crate::os::{Relaxed8, Relaxed16, Relaxed32, Relaxed64};

const WORDS: usize = SMALL_SLAB / SMALLEST_BLOCK / 64;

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
    pub(super) is_parked: Relaxed8,
    pub(super) free: Relaxed16,
    pub(super) previous: Relaxed32,
    pub(super) next: Relaxed32,
    free_bits: [Relaxed64; WORDS],
}

/// The slab of the block at a heap offset, and the block's number in it.
#[inline(always)]
pub(super) fn place(class: Class, offset: usize) -> (usize, usize) {
    let within = offset & (class.slab_size() - 1);
    ((offset - within) / UNIT, (within * RECIPROCALS[class.index()] as usize) >> 32)
}

impl Slab {
    /// Makes it a slab of this class, with every block free.
    pub(super) fn open(&self, class: Class) {
        debug_assert!(self.class().is_none(), "a slab was opened twice");
        let blocks = class.blocks_per_slab();
        for (word, bits) in self.free_bits.iter().enumerate().take(blocks.div_ceil(64)) {
            bits.set(u64::MAX >> ((word + 1) * 64).saturating_sub(blocks));
        }
        self.first_word.set(0);
        self.free.set(blocks as u16);
        self.class.set(class.index() as u8 + 1);
    }

    pub(super) fn close(&self) {
        self.class.set(0);
    }

    pub(super) fn class(&self) -> Option<Class> {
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
    pub(super) fn is_free(&self, block: usize) -> bool {
        self.word(block / 64).get() & 1 << (block % 64) != 0
    }

    /// Sets the bits of the leading blocks that are in this slab, which begins at `start`. Returns how many, and
    /// whether it stopped at one that was free already.
    #[inline(always)]
    pub(super) fn give(&self, class: Class, start: usize, blocks: &[usize]) -> (usize, bool) {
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

    /// Fills `out` from its start with the lowest free blocks of this slab, which begins at `start`. Returns how many.
    pub(super) fn take(&self, start: usize, size: usize, out: &mut [usize]) -> usize {
        let count = out.len().min(self.free.get().into());
        let mut rest = &mut out[..count];
        let mut word = usize::from(self.first_word.get());
        let mut bits = self.word(word).get();
        while !rest.is_empty() {
            while bits == 0 {
                self.word(word).set(0);
                word += 1;
                bits = self.word(word).get();
            }
            let lowest = bits.trailing_zeros() as usize;
            let mut address = start + (word * 64 + lowest) * size;
            // A new or wholly freed stretch is a plain sequence, which the compiler writes several at a time.
            let run = if bits >> lowest == u64::MAX >> lowest { (64 - lowest).min(rest.len()) } else { 1 };
            let (slots, left) = rest.split_at_mut(run);
            for slot in slots {
                *slot = address;
                address += size;
            }
            bits &= !(u64::MAX >> (64 - run) << lowest);
            rest = left;
        }
        self.word(word).set(bits);
        self.first_word.set(word as u8);
        self.free.set(self.free.get() - count as u16);
        count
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
