//! The page map's entries for the global pool's slabs, again, at one byte for each 64 KiB.
//!
//! `malloc` turns it on, so that `free` learns a block's class from one load of a small table. An entry is
//! written with the page map's, and one that is missing only sends a `free` to the page map itself.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use super::class::{CLASSES, Class, SMALL_SLAB};
use crate::os::memory::{self, Advice};
use crate::os::{Errno, Relaxed8, Table};

struct SlabMap {
    start: AtomicUsize,
    /// The bytes that have entries. It is written last, and is 0 while the map is off.
    len: AtomicUsize,
    /// Each is a class's index plus one, or 0.
    entries: AtomicPtr<Relaxed8>,
}

static MAP: SlabMap = SlabMap {
    start: AtomicUsize::new(0),
    len: AtomicUsize::new(0),
    entries: AtomicPtr::new(std::ptr::null_mut()),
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

#[inline(always)]
fn is_start(class: Class, address: usize) -> bool {
    let Starts { factor, bound, slab_mask } = STARTS[class.index()];
    u64::from(address as u32 & slab_mask).wrapping_mul(factor) < u64::from(bound)
}

/// Maps the slabs that are made in `range` from now on.
///
/// # Safety
/// It is called once at most.
pub(crate) unsafe fn turn_on(range: Range<usize>) -> Result<(), Errno> {
    let entries = Table::<Relaxed8>::new(range.len().div_ceil(SMALL_SLAB))?.leak();
    let first = entries.as_ptr().addr();
    // A kernel that refuses has no huge pages, one of which would dwarf a small process.
    _ = memory::advise(first..first + entries.len(), Advice::BasePages);
    MAP.start.store(range.start, Relaxed);
    MAP.entries.store(entries.as_ptr().cast_mut(), Relaxed);
    // Release: whoever sees a length sees the other two.
    MAP.len.store(range.len(), Release);
    Ok(())
}

#[inline(always)]
fn entry(address: usize) -> Option<&'static Relaxed8> {
    // Acquire: pairs with `turn_on`.
    let len = MAP.len.load(Acquire);
    let offset = address.wrapping_sub(MAP.start.load(Relaxed));
    // SAFETY: the table has an entry for every offset below the length, and is never unmapped.
    (offset < len).then(|| unsafe { &*MAP.entries.load(Relaxed).add(offset / SMALL_SLAB) })
}

/// Records that a slab of the global pool's has come to `address`, or with `None` that it has gone.
#[inline]
pub(super) fn set(address: usize, class: Option<Class>) {
    if let Some(entry) = entry(address) {
        entry.set(class.map_or(0, |class| class.index() as u8 + 1));
    }
}

/// The class of the small block, live or free, that begins at `address`. Any address may be asked about.
#[inline(always)]
pub(crate) fn class_of(address: usize) -> Option<Class> {
    let class = Class::new(usize::from(entry(address)?.get()).wrapping_sub(1))?;
    is_start(class, address).then_some(class)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_pointer_inside_a_block_or_after_the_last_passes_for_one() {
        for class in Class::all() {
            let starts = (0..class.slab_size()).filter(|offset| is_start(class, (5 << 40) + offset));
            assert!(starts.eq((0..class.blocks_per_slab()).map(|block| block * class.size())), "{class:?}");
        }
    }
}
