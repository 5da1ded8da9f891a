//! A `Vec` that is outside the heap. The heap's own records must not keep its memory in use, nor
//! depend on its having any.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::{Errno, memory};

pub(crate) struct List<T> {
    items: NonNull<T>,
    len: usize,
    capacity: usize,
}

// SAFETY: a list owns its items as a `Vec` does.
unsafe impl<T: Send> Send for List<T> {}

impl<T> List<T> {
    pub(crate) const fn new() -> Self {
        Self { items: NonNull::dangling(), len: 0, capacity: 0 }
    }

    /// Makes sure that the next `push` has room.
    pub(crate) fn make_room(&mut self) -> Result<(), Errno> {
        if self.len < self.capacity {
            return Ok(());
        }
        let capacity = (2 * self.capacity).max(4096 / size_of::<T>()).max(1);
        let items = memory::map_for::<T>(capacity)?;
        // SAFETY: the new mapping is apart from the old and larger, and the old is not used again.
        unsafe {
            items.copy_from_nonoverlapping(self.items, self.len);
            memory::unmap_for(self.items, self.capacity);
        }
        (self.items, self.capacity) = (items, capacity);
        Ok(())
    }

    /// Adds an item at the end. Call [`make_room`](Self::make_room) first.
    pub(crate) fn push(&mut self, item: T) {
        assert!(self.len < self.capacity);
        // SAFETY: the place is within the capacity, and holds no item.
        unsafe { self.items.add(self.len).write(item) };
        self.len += 1;
    }

    /// Takes an item out, and keeps the others in order.
    pub(crate) fn remove(&mut self, index: usize) -> T {
        self[index..].rotate_left(1);
        self.len -= 1;
        // SAFETY: the item has just been moved to this place, which the list no longer counts.
        unsafe { self.items.add(self.len).read() }
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the first `len` places hold items.
        unsafe { NonNull::slice_from_raw_parts(self.items, self.len).as_ref() }
    }
}

impl<T> DerefMut for List<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the first `len` places hold items, which `&mut self` has to itself.
        unsafe { NonNull::slice_from_raw_parts(self.items, self.len).as_mut() }
    }
}

impl<T> Drop for List<T> {
    fn drop(&mut self) {
        // SAFETY: the items and their mapping are the list's, and are not used again.
        unsafe {
            std::ptr::drop_in_place(&mut **self);
            memory::unmap_for(self.items, self.capacity);
        }
    }
}
