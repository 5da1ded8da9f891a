//! Telling a block's size and owner from its address alone, as C's `free` must.

use std::fmt;

use super::class::{Class, UNIT};
use super::slab::{self, Found};
use super::span::State;
use super::tables::Tables;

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

/// Why an address is not a live block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misuse {
    /// It is not in the heap.
    Foreign,
    /// It is in the heap, but no live block begins there.
    NotABlock,
    /// The block there is free.
    AlreadyFree,
}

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
    /// The shape of the block at `address`, and its span's owner. Any address may be asked about.
    /// A block that sits in a cache looks live.
    pub(crate) fn identify(&self, address: usize) -> Result<(Shape, usize), Misuse> {
        let offset = address.wrapping_sub(self.space.base());
        if offset >= self.space.size() {
            return Err(Misuse::Foreign);
        }
        let tag = &self.tags[offset / UNIT];
        let (shape, tag) = match slab::find(&self.slabs, offset) {
            Found::Block(class, slab) => (Shape::Small(class), &self.tags[slab / UNIT]),
            Found::FreeBlock => return Err(Misuse::AlreadyFree),
            Found::NoSlab if offset.is_multiple_of(UNIT) && tag.is(State::Block) => {
                (Shape::Large(tag.len() as u32), tag)
            }
            Found::NoSlab | Found::Interior => return Err(Misuse::NotABlock),
        };
        Ok((shape, self.spans[tag.span()].owner.get()))
    }
}
