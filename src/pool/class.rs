//! Size classes, and the shape that a layout takes in a pool.
//!
//! Classes step by 16 bytes up to 128, then by a quarter of each power of two. So the class of a size
//! that is a multiple of an alignment is a multiple of it too, and, since a slab is aligned to its
//! own size, so is the address of every block in it.

use std::alloc::Layout;
use std::ops::Range;

use crate::size::{KIB, MIB};
use crate::space::GRAIN;

pub(crate) const CLASSES: usize = 40;

/// Extents are counted in these. It is a unit of account, whatever the size of a page.
pub(crate) const UNIT: usize = 4 * KIB;

pub(super) const UNITS_PER_GRAIN: usize = GRAIN / UNIT;

pub(super) const SMALLEST_BLOCK: usize = 16;
pub(super) const SMALL_SLAB: usize = 64 * KIB;
pub(crate) const LARGE_SLAB: usize = 256 * KIB;
const LARGEST_BLOCK: usize = 32 * KIB;

pub(super) fn units_of(grains: &Range<usize>) -> Range<usize> {
    grains.start * UNITS_PER_GRAIN..grains.end * UNITS_PER_GRAIN
}

/// The grains that an extent touches.
#[inline(always)]
pub(super) fn grains_of(units: &Range<usize>) -> Range<usize> {
    units.start / UNITS_PER_GRAIN..units.end.div_ceil(UNITS_PER_GRAIN)
}

const SIZES: [u16; CLASSES] = {
    let (mut sizes, mut class) = ([0; CLASSES], 0);
    while class < CLASSES {
        sizes[class] = if class < 8 { 16 * (class + 1) } else { (5 + class % 4) << (3 + class / 4) } as u16;
        class += 1;
    }
    sizes
};

/// The class of each size, by its last byte's offset over 16.
const BY_SIZE: [u8; LARGEST_BLOCK / SMALLEST_BLOCK] = {
    let (mut table, mut step, mut class) = ([0; _], 0, 0);
    while step < LARGEST_BLOCK / SMALLEST_BLOCK {
        class += (SMALLEST_BLOCK * step >= SIZES[class] as usize) as usize;
        table[step] = class as u8;
        step += 1;
    }
    table
};

/// Tells where a class's blocks begin, with one multiplication.
///
/// `factor` times the size is 2^64 and a small excess. So the offset of block `n` times `factor` wraps to `n`
/// excesses, and any other offset gives at least `factor`.
#[derive(Clone, Copy)]
struct Starts {
    factor: u64,
    /// The excess, times the blocks in a slab.
    bound: u32,
    slab_mask: u32,
}

const STARTS: [Starts; CLASSES] = {
    let (mut table, mut index) = ([Starts { factor: 0, bound: 0, slab_mask: 0 }; _], 0);
    while let Some(class) = Class::new(index) {
        let factor = ((1u128 << 64) / class.size() as u128) as u64 + 1;
        let bound = factor.wrapping_mul(class.size() as u64) as u32 * class.blocks_per_slab() as u32;
        table[index] = Starts { factor, bound, slab_mask: class.slab_size() as u32 - 1 };
        index += 1;
    }
    table
};

/// Always below [`CLASSES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class(u8);

impl Class {
    /// The smallest class that fits. A size of zero has none.
    #[inline(always)]
    pub(crate) fn of(size: usize, align: usize) -> Option<Self> {
        let last_byte = size.wrapping_sub(1) | (align - 1);
        (last_byte < LARGEST_BLOCK).then(|| Self(BY_SIZE[last_byte / SMALLEST_BLOCK]))
    }

    #[inline(always)]
    pub(crate) const fn new(index: usize) -> Option<Self> {
        if index < CLASSES { Some(Self(index as u8)) } else { None }
    }

    /// # Safety
    /// The index is below [`CLASSES`].
    #[inline(always)]
    pub(super) const unsafe fn new_unchecked(index: u8) -> Self {
        Self(index)
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..CLASSES as u8).map(Self)
    }

    #[inline(always)]
    pub(crate) const fn index(self) -> usize {
        // SAFETY: every constructor keeps it so. This spares the fast paths their bounds checks.
        unsafe { std::hint::assert_unchecked((self.0 as usize) < CLASSES) };
        self.0 as usize
    }

    #[inline(always)]
    pub(crate) const fn size(self) -> usize {
        SIZES[self.index()] as usize
    }

    pub(crate) const fn slab_size(self) -> usize {
        if self.size() <= UNIT { SMALL_SLAB } else { LARGE_SLAB }
    }

    pub(crate) const fn blocks_per_slab(self) -> usize {
        self.slab_size() / self.size()
    }

    /// Whether a block begins at `address`, which is in a slab of this class.
    #[inline(always)]
    pub(crate) fn has_block_at(self, address: usize) -> bool {
        let Starts { factor, bound, slab_mask } = STARTS[self.index()];
        u64::from(address as u32 & slab_mask).wrapping_mul(factor) < u64::from(bound)
    }
}

/// What an extent must be like, in units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fit {
    pub(crate) units: usize,
    pub(crate) align: usize,
}

impl Fit {
    pub(super) const WHOLE_GRAIN: Self = Self { units: UNITS_PER_GRAIN, align: UNITS_PER_GRAIN };

    /// For a block that gets an extent to itself.
    #[inline]
    pub(crate) fn block(layout: Layout) -> Self {
        Self { units: layout.size().div_ceil(UNIT).max(1), align: layout.align().div_ceil(UNIT) }
    }

    pub(crate) fn slab(class: Class) -> Self {
        Self { units: class.slab_size() / UNIT, align: class.slab_size() / UNIT }
    }

    /// The units of which a tidy extent crosses no multiple. `None` for a very large one, which is tidy only
    /// on whole grains. Either way, tidiness wastes at most a quarter of the memory.
    #[inline]
    pub(crate) fn window(self) -> Option<usize> {
        const VERY_LARGE: usize = 5 * MIB / UNIT;
        const WIDEST: usize = 16 * MIB / UNIT;
        (self.units <= VERY_LARGE)
            .then(|| (8 * self.units).next_power_of_two().clamp(UNITS_PER_GRAIN, WIDEST))
    }

    pub(crate) fn bytes(self) -> usize {
        self.units.saturating_mul(UNIT)
    }

    pub(crate) fn align_bytes(self) -> usize {
        self.align * UNIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_and_alignment_gets_the_smallest_class_that_serves_it() {
        for align in (0..=16).map(|shift| 1 << shift) {
            for size in 1..=LARGEST_BLOCK + 1 {
                let serves = |class: &Class| class.size() >= size && class.size().is_multiple_of(align);
                assert_eq!(
                    Class::of(size, align),
                    Class::all().find(serves),
                    "{size} bytes aligned to {align}"
                );
            }
        }
    }

    #[test]
    fn no_pointer_inside_a_block_or_after_the_last_passes_for_one() {
        for class in Class::all() {
            let starts = (0..class.slab_size()).filter(|offset| class.has_block_at((5 << 40) + offset));
            assert!(starts.eq((0..class.blocks_per_slab()).map(|block| block * class.size())), "{class:?}");
        }
    }

    #[test]
    fn a_slab_wastes_at_most_a_sixteenth() {
        assert!(Class::all().all(|class| class.slab_size() % class.size() <= class.slab_size() / 16));
    }
}
