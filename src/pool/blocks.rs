//! From an address alone to its block, as C's `free` needs, and what is recorded of a large block to that end.

use std::fmt;
use std::ops::Range;

use super::bitmap;
use super::class::{Class, SMALL_SLAB, UNIT, UNITS_PER_GRAIN, grains_of};
use super::edge::Edge;
use super::grain::ALL_FRESH;
use super::page::Owner;
use super::tables::Tables;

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

/// What the side tables know of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Found {
    /// `None` for a large block.
    pub(crate) class: Option<Class>,
    /// The bytes that may be used.
    pub(crate) size: usize,
    pub(crate) owner: Owner,
}

/// A block that has an extent to itself.
pub(crate) struct Large {
    pub(crate) extent: Range<usize>,
    /// What it counts for. A very large block's extent has the rest of its last grain too.
    pub(crate) units: usize,
    /// The bytes of the extent that come before the block.
    pub(crate) lead: usize,
}

impl Large {
    /// The bytes that may be used.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        (self.units * UNIT).min(self.extent.len() * UNIT - self.lead)
    }

    /// The units that have those bytes, and the lead.
    #[inline]
    pub(super) fn used(&self) -> Range<usize> {
        self.extent.start..self.extent.start + (self.lead + self.size()).div_ceil(UNIT)
    }
}

impl Tables {
    /// The block that begins at `address`. Any address may be asked about. A small block that sits in a cache looks
    /// live.
    #[inline]
    pub(crate) fn identify(&self, address: usize) -> Result<Found, Misuse> {
        let offset = address.wrapping_sub(self.space.base());
        if !self.has_sheet(offset / UNIT / UNITS_PER_GRAIN) {
            return Err(if offset < self.space.size() { Misuse::NotABlock } else { Misuse::Foreign });
        }
        let page = self.page(offset / SMALL_SLAB * (SMALL_SLAB / UNIT));
        let Some(class) = page.class() else {
            let size = self.large_at(address).ok_or(Misuse::NotABlock)?.size();
            return Ok(Found { class: None, size, owner: self.page(offset / UNIT).owner() });
        };
        let (slab, block) = bitmap::place(class, offset);
        if !class.has_block_at(address) {
            Err(Misuse::NotABlock)
        } else if self.slab(slab).is_free(block) {
            Err(Misuse::AlreadyFree)
        } else {
            Ok(Found { class: Some(class), size: class.size(), owner: page.owner() })
        }
    }

    /// The large block that begins at `address`, which is in a grain that has been mapped.
    #[inline(always)]
    pub(crate) fn large_at(&self, address: usize) -> Option<Large> {
        let page = self.page(self.unit(address));
        let (units, lead) = (page.large_units()?, page.lead());
        let start = self.unit(address.wrapping_sub(lead));
        (address % UNIT == lead % UNIT).then(|| Large {
            extent: start..start + page.footprint(),
            units,
            lead,
        })
    }

    /// Puts a large block in the page map, and notes that its units are no longer fresh. Returns its address.
    #[inline(always)]
    pub(super) fn record(&self, block: &Large, owner: Owner) -> usize {
        let address = self.address(block.extent.start) + block.lead;
        self.page(self.unit(address)).set_large(block.units, block.extent.len(), owner, block.lead);
        self.note_handed_out(block.used());
        address
    }

    #[inline(always)]
    pub(super) fn note_handed_out(&self, units: Range<usize>) {
        for number in grains_of(&units) {
            let end = (units.end - number * UNITS_PER_GRAIN).min(UNITS_PER_GRAIN) as u16;
            self.grain(number).fresh_from.raise(end.max(ALL_FRESH + 1));
        }
    }

    /// The boundaries between grains that an extent crosses.
    #[inline(always)]
    pub(super) fn edges_in(&self, extent: &Range<usize>) -> impl Iterator<Item = &Edge> + use<'_> {
        let grains = grains_of(extent);
        (grains.start + 1..grains.end).map(|number| &self.grain(number).edge)
    }
}
