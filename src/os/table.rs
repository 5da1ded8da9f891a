//! Side tables: zeroed arrays in mappings of their own, which cost memory only where written.

use std::ops::{Index, Range};
use std::ptr::NonNull;

use super::{Errno, memory, pages};

/// # Safety
/// All-zero bytes are a valid value, which needs no drop.
pub(crate) unsafe trait Zeroable {}

// SAFETY: an array has no bytes but its elements'.
unsafe impl<T: Zeroable, const N: usize> Zeroable for [T; N] {}

/// An array whose length is a power of two. Indexes wrap around, so a look-up cannot panic.
pub(crate) struct Table<T> {
    entries: NonNull<T>,
    mask: usize,
}

// SAFETY: a table owns its entries as a `Box<[T]>` does.
unsafe impl<T: Send> Send for Table<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for Table<T> {}

impl<T: Zeroable> Table<T> {
    /// A table of at least `len` entries, all writable.
    pub(crate) fn new(len: usize) -> Result<Self, Errno> {
        Self::map(len, libc::PROT_READ | libc::PROT_WRITE)
    }

    /// A table that reads as zeros everywhere, and faults on a write outside what was
    /// [committed](Self::commit). However long, it counts against no overcommit limit.
    pub(crate) fn sparse(len: usize) -> Result<Self, Errno> {
        Self::map(len, libc::PROT_READ)
    }

    fn map(len: usize, protection: i32) -> Result<Self, Errno> {
        let len = len.next_power_of_two();
        Ok(Self { entries: memory::map_for(len, protection)?, mask: len - 1 })
    }

    pub(crate) fn commit(&self, entries: Range<usize>) -> Result<(), Errno> {
        let (bytes, page) = (self.bytes(entries), pages::base_size());
        memory::make_writable(bytes.start / page * page..bytes.end.next_multiple_of(page))
    }

    /// Gives back the pages that lie wholly in `entries`, which become zero.
    ///
    /// # Safety
    /// `T` is made of atomics only, since references to these entries may be about.
    pub(crate) unsafe fn discard(&self, entries: Range<usize>) {
        let (bytes, page) = (self.bytes(entries), pages::base_size());
        let whole = bytes.start.next_multiple_of(page)..bytes.end / page * page;
        if !whole.is_empty() {
            // SAFETY: the pages are this table's, and zero is a valid `T`. A refusal costs only memory.
            _ = unsafe { memory::discard(whole) };
        }
    }
}

impl<T> Table<T> {
    pub(crate) fn as_slice(&self) -> &[T] {
        // SAFETY: the mapping holds this many entries, which began as valid zeros.
        unsafe { std::slice::from_raw_parts(self.entries.as_ptr(), self.mask + 1) }
    }

    /// The entries, for the rest of the process's life.
    pub(crate) fn leak(self) -> &'static [T] {
        let entries = std::ptr::from_ref(std::mem::ManuallyDrop::new(self).as_slice());
        // SAFETY: the mapping is now never removed.
        unsafe { &*entries }
    }

    fn bytes(&self, entries: Range<usize>) -> Range<usize> {
        let at = |index: usize| self.entries.addr().get() + index.min(self.mask + 1) * size_of::<T>();
        at(entries.start)..at(entries.end)
    }
}

impl<T> Index<usize> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        // SAFETY: the mask keeps the index inside the mapping.
        unsafe { self.entries.add(index & self.mask).as_ref() }
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no borrow of it outlives `self`.
        unsafe { memory::unmap(self.bytes(0..self.mask + 1)) };
    }
}
