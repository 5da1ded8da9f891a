//! One byte for each 64 KiB of a home, which sends a `free` to its stack.
//!
//! A positive byte is the class of the slab there, plus one. Any other means the slow path: the memory is not this
//! home's slab, or has a profile's sample (zero), or is draining (negative). So a free is one load from a small table,
//! and never touches the block.
//!
//! The bytes are written under the zone's lock. Each thread has a copy of where they are. When the zone outgrows them,
//! the old ones are zeroed and stay mapped, so a copy that is out of date is only slow.

use super::class::{Class, SMALL_SLAB};
use crate::os::{Errno, Relaxed8, Table};
use crate::space::GRAIN;

const DRAINING: u8 = 1 << 7;

/// With no bytes when zeroed.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct ClassMap {
    /// The address that the first byte is for, over 64 KiB.
    first: usize,
    len: usize,
    bytes: *const Relaxed8,
}

// SAFETY: the bytes are atomic, and are never unmapped.
unsafe impl Send for ClassMap {}

impl ClassMap {
    pub(crate) const EMPTY: Self = Self { first: 0, len: 0, bytes: std::ptr::null() };

    /// A map of zeros from `start` to well past `end`, so that few are ever made.
    pub(super) fn new(start: usize, end: usize) -> Result<Self, Errno> {
        let bytes = Table::<Relaxed8>::new((4 * (end - start) / SMALL_SLAB).next_multiple_of(4096))?.leak();
        Ok(Self { first: start / SMALL_SLAB, len: bytes.len(), bytes: bytes.as_ptr() })
    }

    /// The address after the last that it has a byte for, or 0 if it has none.
    #[inline]
    pub(crate) fn end(self) -> usize {
        (self.first + self.len) * SMALL_SLAB
    }

    #[inline(always)]
    fn byte(self, address: usize) -> Option<&'static Relaxed8> {
        let index = (address / SMALL_SLAB).wrapping_sub(self.first);
        // SAFETY: there are `len` bytes, which are never unmapped.
        (index < self.len).then(|| unsafe { &*self.bytes.add(index) })
    }

    /// The class of the slab at `address`, if a free there may go to a stack. Any address may be asked about.
    #[inline(always)]
    pub(crate) fn class_at(self, address: usize) -> Option<Class> {
        let byte = self.byte(address)?.get();
        // SAFETY: `set` is the only source of a positive byte.
        (byte as i8 > 0).then(|| unsafe { Class::new_unchecked(byte.unchecked_sub(1)) })
    }

    /// Records what is in the 64 KiB at `address`, in a grain that is open.
    pub(super) fn set(self, address: usize, class: Option<Class>) {
        if let Some(byte) = self.byte(address) {
            byte.set(class.map_or(0, |class| class.index() as u8 + 1));
        }
    }

    /// Records whether the grain that begins at `address` is open.
    pub(super) fn set_open(self, address: usize, is_open: bool) {
        let bytes = (address..address + GRAIN).step_by(SMALL_SLAB).filter_map(|cell| self.byte(cell));
        for byte in bytes.filter(|byte| byte.get() != 0) {
            byte.set(if is_open { byte.get() & !DRAINING } else { byte.get() | DRAINING });
        }
    }

    /// Moves every byte to a longer map.
    pub(super) fn move_to(self, longer: Self) {
        debug_assert!(self.len == 0 || self.first == longer.first && self.len < longer.len);
        for address in (self.first * SMALL_SLAB..self.end()).step_by(SMALL_SLAB) {
            if let Some((old, new)) =
                self.byte(address).filter(|old| old.get() != 0).zip(longer.byte(address))
            {
                new.set(old.get());
                old.set(0);
            }
        }
    }
}
