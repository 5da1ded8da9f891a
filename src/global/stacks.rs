//! The fast path: one stack of free blocks' addresses for each class.
//!
//! Under each stack lies a zero, which is how `pop` sees that it is empty. The class comes from the
//! layout on both sides, so neither `pop` nor `push` reads anything of the block or its slab.

use std::cell::UnsafeCell;
use std::num::NonZero;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::os::Zeroable;
use crate::pool::{CLASSES, Class};
use crate::size::KIB;

/// The most blocks of a class that one cache holds.
pub(super) const fn deepest(class: Class) -> usize {
    let blocks = if class.size() <= KIB { 256 * KIB } else { 128 * KIB } / class.size();
    if blocks > 1024 { 1024 } else { blocks }
}

/// Where each class's slots begin, and in the last place where they all end.
pub(super) const FIRST_SLOT: [usize; CLASSES + 1] = {
    let (mut first, mut index) = ([0; _], 0);
    while let Some(class) = Class::new(index) {
        first[index + 1] = first[index] + 1 + deepest(class);
        index += 1;
    }
    first
};

/// All that the fast path touches, bar the slots. Atomic only so that statistics may read it.
#[repr(C)]
pub(super) struct Tops {
    top: [AtomicPtr<usize>; CLASSES],
    ceiling: [AtomicPtr<usize>; CLASSES],
}

impl Tops {
    /// Stacks that are both empty and full, so that every call takes the slow path.
    pub(super) const fn sentinel() -> Self {
        const NOTHING: *mut usize = std::ptr::from_ref(&0).cast_mut();
        Self { top: [const { AtomicPtr::new(NOTHING) }; _], ceiling: [const { AtomicPtr::new(NOTHING) }; _] }
    }

    /// Two loads, a test and a store.
    ///
    /// # Safety
    /// These are the calling thread's stacks, or a sentinel.
    #[inline(always)]
    pub(super) unsafe fn pop(&self, class: Class) -> Option<NonZero<usize>> {
        let top = self.top[class.index()].load(Relaxed);
        // SAFETY: the top is a slot of this stack or the zero under it, and no other thread writes those.
        let block = NonZero::new(unsafe { top.read() })?;
        self.top[class.index()].store(top.wrapping_sub(1), Relaxed);
        Some(block)
    }

    /// Two loads, a comparison and two stores.
    ///
    /// # Safety
    /// As for `pop`.
    #[inline(always)]
    pub(super) unsafe fn push(&self, class: Class, block: usize) -> bool {
        let top = self.top[class.index()].load(Relaxed);
        if top == self.ceiling[class.index()].load(Relaxed) {
            return false;
        }
        // SAFETY: below the ceiling, the next slot is this stack's too.
        unsafe { top.add(1).write(block) };
        self.top[class.index()].store(top.wrapping_add(1), Relaxed);
        true
    }
}

/// The stacks with their slots. It must not move once [`reset`](Self::reset).
#[repr(C)]
pub(super) struct Stacks {
    pub(super) tops: Tops,
    slots: UnsafeCell<[usize; FIRST_SLOT[CLASSES]]>,
}

// SAFETY: null pointers and zero slots.
unsafe impl Zeroable for Stacks {}
// SAFETY: the slots are reached only through methods that are `unsafe` for any thread but one.
unsafe impl Sync for Stacks {}

impl Stacks {
    fn floor(&self, class: Class) -> *mut usize {
        self.slots.get().cast::<usize>().wrapping_add(FIRST_SLOT[class.index()])
    }

    fn height(&self, class: Class, of: &[AtomicPtr<usize>; CLASSES]) -> usize {
        of[class.index()].load(Relaxed).addr().saturating_sub(self.floor(class).addr()) / size_of::<usize>()
    }

    /// Any thread may ask.
    pub(super) fn len(&self, class: Class) -> usize {
        self.height(class, &self.tops.top)
    }

    /// How many blocks the stack will hold for now.
    pub(super) fn depth(&self, class: Class) -> usize {
        self.height(class, &self.tops.ceiling)
    }

    /// Forgets the stack's blocks, and makes it hold none.
    pub(super) fn reset(&self, class: Class) {
        self.tops.top[class.index()].store(self.floor(class), Relaxed);
        self.tops.ceiling[class.index()].store(self.floor(class), Relaxed);
    }

    /// Doubles the depth, from a start that keeps a thread that allocates little small.
    pub(super) fn deepen(&self, class: Class) {
        let depth = (2 * self.depth(class)).max(deepest(class) / 32).clamp(2, deepest(class));
        self.tops.ceiling[class.index()].store(self.floor(class).wrapping_add(depth), Relaxed);
    }

    /// Lets `change` rearrange the slots up to the depth. It is given how many hold blocks, oldest
    /// first, and returns how many do afterwards.
    ///
    /// # Safety
    /// These are the calling thread's stacks, and `change` does not allocate or free.
    pub(super) unsafe fn edit(&self, class: Class, change: impl FnOnce(&mut [usize], usize) -> usize) {
        let depth = self.depth(class);
        // SAFETY: the slots above the floor, up to the depth, are this class's, and the caller's alone.
        let slots = unsafe { std::slice::from_raw_parts_mut(self.floor(class).add(1), depth) };
        let len = change(slots, self.len(class)).min(depth);
        self.tops.top[class.index()].store(self.floor(class).wrapping_add(len), Relaxed);
    }
}
