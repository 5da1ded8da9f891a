//! The page map: from an address alone to its block's shape and owner, as C's `free` needs.
//!
//! A large block has an entry on its first unit, and a slab has one on each 64 KiB. An entry is written
//! before its block is handed out and cleared after it is given back, so the block's user races with nobody.
//! Zones use the entries of free memory for the marks and links of their free extents.

use std::fmt;
use std::ptr::NonNull;

use super::class::{Class, SMALL_SLAB, UNIT, UNITS_PER_GRAIN};
use super::tables::Tables;
use crate::os::{Relaxed32, Relaxed64};

/// How a pool holds a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Small(Class),
    /// An extent of this many units.
    Large(u32),
}

impl Shape {
    #[inline]
    pub(crate) fn size(self) -> usize {
        match self {
            Self::Small(class) => class.size(),
            Self::Large(units) => units as usize * UNIT,
        }
    }
}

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

/// Where a zone keeps the free extent that begins or ends on a unit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mark {
    Listed,
    InTree,
}

// No block has this many units.
const LISTED: u32 = 0xFFFF_FE00;
const IN_TREE: u32 = LISTED + 1;
const SLAB: u32 = 0xFFFF_FF00;

#[repr(C)]
pub(super) struct Page {
    /// A large block's units, or `SLAB` and a class, or a mark, or 0 for none of those.
    shape: Relaxed32,
    /// The units that the extent keeps from others. A large block may have fewer.
    footprint: Relaxed32,
    /// A block's arena, or 0 for the global pool. For a listed extent, its two links.
    word: Relaxed64,
}

impl Page {
    #[inline(always)]
    pub(super) fn shape(&self) -> Option<Shape> {
        match self.shape.get() {
            0 | LISTED | IN_TREE => None,
            slab @ SLAB.. => Class::new((slab - SLAB) as usize).map(Shape::Small),
            units => Some(Shape::Large(units)),
        }
    }

    #[inline(always)]
    pub(super) fn mark(&self) -> Option<Mark> {
        match self.shape.get() {
            LISTED => Some(Mark::Listed),
            IN_TREE => Some(Mark::InTree),
            _ => None,
        }
    }

    #[inline(always)]
    pub(super) fn set_mark(&self, mark: Mark, len: usize) {
        self.shape.set(if mark == Mark::Listed { LISTED } else { IN_TREE });
        self.footprint.set(len as u32);
    }

    /// The first units of the extents before and after it on its list.
    #[inline(always)]
    pub(super) fn links(&self) -> (u32, u32) {
        ((self.word.get() >> 32) as u32, self.word.get() as u32)
    }

    #[inline(always)]
    pub(super) fn set_links(&self, (previous, next): (u32, u32)) {
        self.word.set(u64::from(previous) << 32 | u64::from(next));
    }

    #[inline(always)]
    pub(super) fn footprint(&self) -> usize {
        self.footprint.get() as usize
    }

    #[inline(always)]
    fn owner(&self) -> Owner {
        NonNull::new(std::ptr::with_exposed_provenance_mut(self.word.get() as usize))
            .map_or(Owner::Global, Owner::Arena)
    }

    #[inline]
    pub(super) fn set(&self, shape: Shape, footprint: usize, owner: Owner) {
        self.footprint.set(footprint as u32);
        self.word.set(match owner {
            Owner::Global => 0,
            Owner::Arena(arena) => arena.as_ptr().expose_provenance() as u64,
        });
        self.shape.set(match shape {
            Shape::Small(class) => SLAB + class.index() as u32,
            Shape::Large(units) => units,
        });
    }

    #[inline(always)]
    pub(super) fn clear(&self) {
        self.shape.set(0);
    }
}

/// Why an address is not a live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Misuse {
    /// It is not in the heap.
    Foreign,
    /// It is in the heap, but no live block begins there.
    NotABlock,
    /// The block there is free.
    AlreadyFree,
}

impl std::error::Error for Misuse {}

/// Words that can follow the address.
impl fmt::Display for Misuse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Foreign => "did not come from this heap",
            Self::NotABlock => "is not the start of a live block: it points inside one, or was already freed",
            Self::AlreadyFree => "was already freed",
        })
    }
}

impl Tables {
    /// The shape and the owner of the block at `address`. Any address may be asked about. A block that
    /// sits in a cache looks live.
    #[inline]
    pub(crate) fn identify(&self, address: usize) -> Result<(Shape, Owner), Misuse> {
        let offset = address.wrapping_sub(self.space.base());
        if !self.has_sheet(offset / UNIT / UNITS_PER_GRAIN) {
            return Err(if offset < self.space.size() { Misuse::NotABlock } else { Misuse::Foreign });
        }
        let page = self.page(offset / SMALL_SLAB * (SMALL_SLAB / UNIT));
        if let Some(shape @ Shape::Small(class)) = page.shape() {
            self.check_block(class, offset)?;
            return Ok((shape, page.owner()));
        }
        let page = self.page(offset / UNIT);
        match page.shape() {
            Some(shape @ Shape::Large(_)) if offset.is_multiple_of(UNIT) => Ok((shape, page.owner())),
            _ => Err(Misuse::NotABlock),
        }
    }
}
