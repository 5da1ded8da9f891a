//! A unit's entry in the page map, which says what begins there.
//!
//! A large block has an entry on the unit of its first byte, and a slab has one on each 64 KiB. An entry is written
//! before its block is handed out and cleared as it is given back, so the block's user races with nobody. A free
//! extent has a [`Mark`] on its first and last unit, by which its neighbours find it.

use std::ptr::NonNull;

use super::class::{CLASSES, Class};
use crate::os::Relaxed32;

/// Whom a block goes back to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Owner {
    Global,
    /// Only the layer above knows what this points to.
    Arena(NonNull<()>),
}

// SAFETY: this layer never follows the pointer.
unsafe impl Send for Owner {}
// SAFETY: this layer never follows the pointer.
unsafe impl Sync for Owner {}

/// A large block has fewer units than this. From here on a `shape` is a slab's class, and then a mark.
const FIRST_SLAB: u32 = 1 << 31;
const FIRST_MARK: u32 = FIRST_SLAB + CLASSES as u32;

/// Names the set that a free extent is in. Only the holder of a set's lock writes its mark, so one who finds its own
/// mark on a neighbour may merge with it, and any other value means nothing to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mark(u32);

impl Mark {
    /// How many marks a zone uses. Zones never share a grain, so all use the same ones.
    const OF_ZONES: u32 = 4;

    pub(super) const fn of_zone(number: u32) -> Self {
        debug_assert!(number < Self::OF_ZONES);
        Self(FIRST_MARK + number)
    }

    pub(super) fn of_shard(number: u32) -> Self {
        Self(FIRST_MARK + Self::OF_ZONES + number)
    }
}

#[repr(C)]
pub(super) struct Page {
    /// A large block's units, or a slab's class, or a mark, or 0 for none of those.
    shape: Relaxed32,
    /// The units that the extent keeps from others. A large block may have fewer.
    footprint: Relaxed32,
    /// For a listed extent, the first units of those before and after it. For a block they are the halves of one
    /// word: an arena's address, which is even, or else one more than the block's lead.
    pub(super) previous: Relaxed32,
    pub(super) next: Relaxed32,
}

impl Page {
    #[inline(always)]
    pub(super) fn class(&self) -> Option<Class> {
        Class::new(self.shape.get().wrapping_sub(FIRST_SLAB) as usize)
    }

    /// The units of the large block that begins here, if one does.
    #[inline(always)]
    pub(super) fn large_units(&self) -> Option<usize> {
        Some(self.shape.get()).filter(|units| (1..FIRST_SLAB).contains(units)).map(|units| units as usize)
    }

    #[inline(always)]
    pub(super) fn has(&self, mark: Mark) -> bool {
        self.shape.get() == mark.0
    }

    #[inline(always)]
    pub(super) fn footprint(&self) -> usize {
        self.footprint.get() as usize
    }

    #[inline(always)]
    pub(super) fn owner(&self) -> Owner {
        let word = (self.next.get() as usize) << 32 | self.previous.get() as usize;
        let arena = NonNull::new(std::ptr::with_exposed_provenance_mut(word)).filter(|_| word & 1 == 0);
        arena.map_or(Owner::Global, Owner::Arena)
    }

    /// The bytes of a large block's extent that come before the block.
    #[inline(always)]
    pub(super) fn lead(&self) -> usize {
        let low = self.previous.get() as usize;
        if low & 1 == 0 { 0 } else { low - 1 }
    }

    #[inline(always)]
    pub(super) fn set_mark(&self, mark: Mark, len: usize) {
        self.shape.set(mark.0);
        self.footprint.set(len as u32);
    }

    pub(super) fn set_slab(&self, class: Class, footprint: usize, owner: Owner) {
        self.set(FIRST_SLAB + class.index() as u32, footprint, owner, 0);
    }

    #[inline(always)]
    pub(super) fn set_large(&self, units: usize, footprint: usize, owner: Owner, lead: usize) {
        debug_assert!(units != 0 && units <= footprint && footprint < FIRST_SLAB as usize);
        self.set(units as u32, footprint, owner, lead);
    }

    #[inline(always)]
    fn set(&self, shape: u32, footprint: usize, owner: Owner, lead: usize) {
        debug_assert_eq!(self.shape.get(), 0, "a block begins where something else does");
        debug_assert!(lead.is_multiple_of(2) && (lead == 0 || owner == Owner::Global));
        let word = match owner {
            Owner::Global => lead + 1,
            Owner::Arena(arena) => arena.as_ptr().expose_provenance(),
        };
        self.footprint.set(footprint as u32);
        self.previous.set(word as u32);
        self.next.set((word >> 32) as u32);
        self.shape.set(shape);
    }

    #[inline(always)]
    pub(super) fn clear(&self) {
        self.shape.set(0);
    }
}
