//! The fast path: one stack of free blocks' addresses for each class.
//!
//! The newest block is kept beside the stack's top, so that allocation is one load from its answer.
//! Under the oldest lies a zero, which is how `pop` sees that a stack is empty. The class comes from
//! the layout on both sides, so neither `pop` nor `push` reads anything of the block or its slab.

use std::cell::UnsafeCell;
use std::num::NonZero;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};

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
    newest: [AtomicUsize; CLASSES],
    /// The slot that `newest` will move to on a push.
    top: [AtomicPtr<usize>; CLASSES],
    ceiling: [AtomicPtr<usize>; CLASSES],
}

impl Tops {
    /// Zeroed stacks are both empty and full, so that every call takes the slow path.
    pub(super) const fn sentinel() -> Self {
        // SAFETY: zeros and null pointers.
        unsafe { std::mem::zeroed() }
    }

    /// Three loads, a test and two stores.
    ///
    /// # Safety
    /// These are the calling thread's stacks, or a sentinel.
    #[inline(always)]
    pub(super) unsafe fn pop(&self, class: Class) -> Option<NonZero<usize>> {
        let (newest, top) = (&self.newest[class.index()], &self.top[class.index()]);
        let block = NonZero::new(newest.load(Relaxed))?;
        let below = top.load(Relaxed).wrapping_sub(1);
        top.store(below, Relaxed);
        // SAFETY: a stack with a block has a slot below its top, which no other thread writes.
        newest.store(unsafe { below.read() }, Relaxed);
        Some(block)
    }

    /// Three loads, a comparison and three stores.
    ///
    /// # Safety
    /// As for `pop`.
    #[inline(always)]
    pub(super) unsafe fn push(&self, class: Class, block: usize) -> bool {
        let (newest, top) = (&self.newest[class.index()], &self.top[class.index()]);
        let slot = top.load(Relaxed);
        if slot == self.ceiling[class.index()].load(Relaxed) {
            return false;
        }
        top.store(slot.wrapping_add(1), Relaxed);
        // SAFETY: below the ceiling, the slot is this stack's.
        unsafe { slot.write(newest.load(Relaxed)) };
        newest.store(block, Relaxed);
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

    /// Makes an empty stack hold nothing.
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
        let (depth, len, newest) = (self.depth(class), self.len(class), &self.tops.newest[class.index()]);
        // SAFETY: the floor and the slots above it, up to the depth, are this class's, and the caller's alone.
        let slots = unsafe { std::slice::from_raw_parts_mut(self.floor(class), 1 + depth) };
        slots[len.min(depth)] = newest.load(Relaxed);
        let len = change(&mut slots[1..], len).min(depth);
        newest.store(slots[len], Relaxed);
        self.tops.top[class.index()].store(self.floor(class).wrapping_add(len), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stacks_at_their_deepest_leave_each_other_alone() {
        // SAFETY: it is `Zeroable`.
        let stacks = unsafe { Box::<Stacks>::new_zeroed().assume_init() };
        let classes = || (0..CLASSES).filter_map(Class::new);
        let blocks = |class: Class| (1..=deepest(class)).map(move |number| number << 8 | class.index());
        for class in classes() {
            stacks.reset(class);
            (0..12).for_each(|_| stacks.deepen(class));
            // SAFETY: no other thread has them.
            let push = |block| unsafe { stacks.tops.push(class, block) };
            assert!(blocks(class).all(push) && !push(1));
        }
        for class in classes() {
            // SAFETY: as above.
            let popped = std::iter::from_fn(|| unsafe { stacks.tops.pop(class) });
            assert!(popped.map(NonZero::get).eq(blocks(class).rev()));
        }
    }
}
