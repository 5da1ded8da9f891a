//! A value in a mapping of its own, where no device can reach it.

use std::ops::Deref;
use std::ptr::NonNull;

use super::{Errno, memory};

/// A `Box` that is outside the heap, whichever allocator is the global one.
pub(crate) struct Mapped<T>(NonNull<T>);

// SAFETY: it owns its value as a `Box` does.
unsafe impl<T: Send> Send for Mapped<T> {}
// SAFETY: a shared `Mapped` gives only a shared reference to its value.
unsafe impl<T: Sync> Sync for Mapped<T> {}

impl<T> Mapped<T> {
    pub(crate) fn new(value: T) -> Result<Self, Errno> {
        let place = memory::map_for::<T>(1)?;
        // SAFETY: the mapping is new, and fits a `T`.
        unsafe { place.write(value) };
        Ok(Self(place))
    }
}

impl<T> Deref for Mapped<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the value is there until `self` is dropped.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        // SAFETY: the value and its mapping are ours, and no borrow of them outlives `self`.
        unsafe {
            self.0.drop_in_place();
            memory::unmap_for(self.0, 1);
        }
    }
}
