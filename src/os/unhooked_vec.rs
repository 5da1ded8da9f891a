//! An array that grows by bare system calls, which no other library hooks. So it may grow under a lock that
//! `malloc` and `free` take.

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use super::sanitizers::order_bare_mappings;
use super::{Errno, Zeroable, memory};

/// A `Vec` that is outside the heap, and never shrinks.
pub(crate) struct UnhookedVec<T> {
    start: NonNull<T>,
    len: usize,
    /// The bytes that are mapped. Those after the entries are zero.
    mapped: usize,
}

// SAFETY: it owns its entries as a `Vec` does.
unsafe impl<T: Send> Send for UnhookedVec<T> {}

impl<T: Zeroable> UnhookedVec<T> {
    pub(crate) const fn new() -> Self {
        const { assert!(align_of::<T>() <= 4096, "a mapping is aligned to a page, and no further") };
        Self { start: NonNull::dangling(), len: 0, mapped: 0 }
    }

    /// Adds `count` entries of zeros, and returns them.
    pub(crate) fn extend(&mut self, count: usize) -> Result<&mut [T], Errno> {
        let old = self.len;
        let bytes = old.checked_add(count).and_then(|len| len.checked_mul(size_of::<T>()));
        let bytes = bytes.ok_or(Errno(libc::ENOMEM))?;
        if bytes > self.mapped {
            self.map(bytes.max(2 * self.mapped).max(1 << 16))?;
        }
        self.len += count;
        Ok(self.get_mut(old..).unwrap_or_default())
    }

    pub(crate) fn append(&mut self, entries: &[T]) -> Result<(), Errno>
    where
        T: Copy,
    {
        self.extend(entries.len())?.copy_from_slice(entries);
        Ok(())
    }

    /// Maps the first `bytes`, or grows the mapping to that, moving it if need be.
    fn map(&mut self, bytes: usize) -> Result<(), Errno> {
        let start = if self.mapped == 0 {
            memory::mmap_unhooked(bytes)?.cast()
        } else {
            let flags = libc::MREMAP_MAYMOVE as i64;
            order_bare_mappings();
            // SAFETY: the mapping is this array's, and `&mut self` shows that no entry is borrowed.
            let address =
                unsafe { libc::syscall(libc::SYS_mremap, self.start.as_ptr(), self.mapped, bytes, flags) };
            order_bare_mappings();
            Errno::check(address)?;
            NonNull::new(ptr::with_exposed_provenance_mut(address as usize)).ok_or(Errno(libc::ENOMEM))?
        };
        (self.start, self.mapped) = (start, bytes);
        Ok(())
    }
}

impl<T> Deref for UnhookedVec<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `len` entries are mapped, and each began as zeros, which `Zeroable` makes a valid value.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len).as_ref() }
    }
}

impl<T> DerefMut for UnhookedVec<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: this many entries are mapped and valid, and only this borrow reaches them.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len).as_mut() }
    }
}

impl<T> Drop for UnhookedVec<T> {
    fn drop(&mut self) {
        if self.mapped != 0 {
            order_bare_mappings();
            // SAFETY: the mapping is this array's, and no borrow of it outlives `self`.
            unsafe { libc::syscall(libc::SYS_munmap, self.start.as_ptr(), self.mapped) };
        }
    }
}
