//! Side tables: zeroed arrays in mappings of their own, which cost memory only where written.

use std::ops::Deref;
use std::ptr::NonNull;

use super::{Errno, memory};

/// # Safety
/// All-zero bytes are a valid value, which needs no drop.
pub(crate) unsafe trait Zeroable {}

// SAFETY: an array has no bytes but its elements'.
unsafe impl<T: Zeroable, const N: usize> Zeroable for [T; N] {}
// SAFETY: zero is an integer.
unsafe impl Zeroable for usize {}
// SAFETY: an integer.
unsafe impl Zeroable for u8 {}
// SAFETY: an integer.
unsafe impl Zeroable for std::sync::atomic::AtomicU32 {}
// SAFETY: it has no bytes.
unsafe impl Zeroable for () {}
// SAFETY: zero is the null pointer.
unsafe impl<T> Zeroable for std::sync::atomic::AtomicPtr<T> {}

/// A `Box<[T]>` that is outside the heap, whichever allocator is the global one.
pub(crate) struct Table<T>(NonNull<[T]>);

// SAFETY: a table owns its entries as a `Box<[T]>` does.
unsafe impl<T: Send> Send for Table<T> {}
// SAFETY: a shared table gives only shared references to its entries.
unsafe impl<T: Sync> Sync for Table<T> {}

impl<T: Zeroable> Table<T> {
    pub(crate) fn new(len: usize) -> Result<Self, Errno> {
        Ok(Self(NonNull::slice_from_raw_parts(memory::map_for(len)?, len)))
    }
}

impl<T> Table<T> {
    /// The entries, for the rest of the process's life.
    pub(crate) fn leak(self) -> &'static [T] {
        // SAFETY: the entries began as valid zeros, and their mapping is now never removed.
        unsafe { std::mem::ManuallyDrop::new(self).0.as_ref() }
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the entries began as valid zeros, and are mapped until `self` is dropped.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Table<T> {
    fn drop(&mut self) {
        // SAFETY: `new` mapped this many entries, and no borrow of them outlives `self`.
        unsafe { memory::unmap_for(self.0.cast::<T>(), self.0.len()) };
    }
}
