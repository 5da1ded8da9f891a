//! Size classes, and the shape that a layout takes in a pool.
//!
//! Classes step by 16 bytes up to 128, then by a quarter of each power of two. So the class of a size
//! that is a multiple of an alignment is a multiple of it too, and, since a slab is aligned to its
//! own size, so is the address of every block in it.

use std::alloc::Layout;

use super::bins;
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

/// Extents up to this many units come in a few sizes only, so that caches can hold them.
pub(super) const CACHEABLE_UNITS: usize = 256;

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

    pub(crate) const fn new(index: usize) -> Option<Self> {
        if index < CLASSES { Some(Self(index as u8)) } else { None }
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
}

/// What an extent must be like, in units.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fit {
    pub(crate) units: usize,
    pub(crate) align: usize,
}

impl Fit {
    /// For a block that gets an extent to itself.
    #[inline]
    pub(crate) fn block(layout: Layout) -> Self {
        Self { units: Self::units_for(layout.size()), align: layout.align().div_ceil(UNIT) }
    }

    #[inline]
    pub(crate) fn units_for(size: usize) -> usize {
        let units = size.div_ceil(UNIT).max(1);
        if units <= CACHEABLE_UNITS { bins::round_up(units) } else { units }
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
    fn a_slab_wastes_at_most_a_sixteenth() {
        assert!(Class::all().all(|class| class.slab_size() % class.size() <= class.slab_size() / 16));
    }
}
