//! One stack of free blocks' addresses for each class, which another thread can empty. Threads and shards have these.
//!
//! Neither `pop` nor `push` reads anything of the block or its slab, or has an atomic operation or a fence. Yet a
//! *sweeper* can take every block from a thread that is asleep, or preempted at any instruction:
//!
//! 1. It [closes](Stacks::close) the stacks, by moving both limits of each out of reach.
//! 2. It calls [`barrier::heavy`].
//! 3. It [takes](Stacks::take_all) what lies between each top and its bottom.
//!
//! `pop` moves the top first and looks at the limit second. So either the sweeper sees the moved top, and leaves that
//! block, or `pop` sees the limit, and fails. A `push` that was under way only adds a block beyond those that were
//! taken, for the next sweep or for the owner.
//!
//! A stack grows towards lower slots. It begins with no depth. While it is shallow, its slots lie beside those of the
//! others, so that a thread which allocates little touches one page.

use std::ops::Range;
use std::slice::from_ref;

use super::budget::Budget;
use super::class::{CLASSES, Class, UNIT};
use crate::os::{Relaxed32, RelaxedUsize, Zeroable, barrier};
use crate::size::KIB;

/// The depth up to which a stack has the slots that it begins with.
const SHALLOW: usize = 8;

/// The most blocks of a class that one stack holds.
const fn deepest(class: Class) -> usize {
    let blocks = if class.size() <= KIB { 256 * KIB } else { 128 * KIB } / class.size();
    if blocks < 1024 { blocks } else { 1024 }
}

/// Half of it is a thread's first batch, which fills a page if the blocks are large enough. CPUs fetch lines near
/// those in use, so two threads slow each other if their blocks share a page.
fn first_depth(class: Class) -> usize {
    (2 * UNIT.div_ceil(class.size())).min(SHALLOW)
}

/// Where each class's slots end once it is no longer shallow. The first place has where the shallow ones do.
const DEEP_ENDS: [usize; CLASSES + 1] = {
    let (mut ends, mut index) = ([CLASSES * SHALLOW; _], 0);
    while let Some(class) = Class::new(index) {
        ends[index + 1] = ends[index] + deepest(class);
        index += 1;
    }
    ends
};

/// First in a branch, it has the compiler put that branch out of the fast path's way.
#[cold]
#[inline]
fn rarely() {}

/// Empty, and with no depth, when zeroed. The *owner* is one thread, or whoever holds one lock.
#[repr(C)]
pub(crate) struct Stacks {
    /// The slot of the newest block. Only the owner writes it.
    tops: [Relaxed32; CLASSES],
    /// `pop` fails at or above the first, and `push` at or below the second.
    pop_limits: [Relaxed32; CLASSES],
    push_limits: [Relaxed32; CLASSES],
    /// The slot after the oldest block. It is where the stack's slots end, until a sweeper takes some.
    bottoms: [Relaxed32; CLASSES],
    depths: [Relaxed32; CLASSES],
    /// The bytes that the budget has granted for these depths.
    capacity: RelaxedUsize,
    /// One more than are used, so that the top of an empty stack is a slot too.
    slots: [RelaxedUsize; DEEP_ENDS[CLASSES] + 1],
}

// SAFETY: every field is an atomic integer, or an array of them.
unsafe impl Zeroable for Stacks {}

impl Stacks {
    /// # Safety
    /// The caller is the owner.
    #[inline(always)]
    pub(crate) unsafe fn pop(&self, class: Class) -> Option<usize> {
        let top = self.tops[class.index()].get();
        self.tops[class.index()].set(top.wrapping_add(1));
        barrier::light();
        if top >= self.pop_limits[class.index()].get() {
            rarely();
            // Release: a sweeper that reads this sees the block of the last push.
            self.tops[class.index()].publish(top);
            return None;
        }
        // SAFETY: the top is below the limit, which is never past the slots.
        Some(unsafe { self.slots.get_unchecked(top as usize) }.get())
    }

    /// Returns whether there was room.
    ///
    /// # Safety
    /// The caller is the owner.
    #[inline(always)]
    pub(crate) unsafe fn push(&self, class: Class, block: usize) -> bool {
        // SAFETY: the caller is the owner.
        unsafe { self.push_if(class, block, |_| true) }
    }

    /// As `push`, but it also fails for a block that may be on top already.
    ///
    /// # Safety
    /// The caller is the owner.
    #[inline(always)]
    pub(crate) unsafe fn push_once(&self, class: Class, block: usize) -> bool {
        // SAFETY: the caller is the owner, and no other thread writes a slot.
        unsafe { self.push_if(class, block, |top| RelaxedUsize::read(from_ref(top), |top| top[0] != block)) }
    }

    #[inline(always)]
    unsafe fn push_if(
        &self,
        class: Class,
        block: usize,
        may_follow: impl FnOnce(&RelaxedUsize) -> bool,
    ) -> bool {
        let top = self.tops[class.index()].get();
        // SAFETY: the owner never leaves a top past its bottom, which is a slot.
        let newest = || unsafe { self.slots.get_unchecked(top as usize) };
        if top <= self.push_limits[class.index()].get() || !may_follow(newest()) {
            return false;
        }
        // SAFETY: the top is above a limit, so it is not 0.
        unsafe { self.slots.get_unchecked(top as usize - 1) }.set(block);
        // Release: a sweeper that reads this sees the block.
        self.tops[class.index()].publish(top - 1);
        true
    }

    /// The slots that hold blocks, newest first. Any thread may ask.
    #[inline]
    fn filled(&self, class: Class) -> Range<usize> {
        // Acquire: pairs with `push`. A failing `pop` has the top one too high for a moment.
        let top = self.tops[class.index()].observe() as usize;
        let bottom = self.bottoms[class.index()].get() as usize;
        top.min(bottom)..bottom
    }

    /// How many blocks a stack has. It may be out of date, unless the caller is the owner.
    #[inline]
    pub(crate) fn len(&self, class: Class) -> usize {
        self.filled(class).len().min(self.depth(class))
    }

    #[inline]
    pub(crate) fn depth(&self, class: Class) -> usize {
        self.depths[class.index()].get() as usize
    }

    pub(crate) fn bytes(&self) -> usize {
        Class::all().map(|class| self.len(class) * class.size()).sum()
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity.get()
    }

    /// Whether the block is the last that was pushed. For the owner.
    #[inline(always)]
    pub(crate) fn is_newest(&self, class: Class, block: usize) -> bool {
        let top = self.tops[class.index()].get();
        top < self.bottoms[class.index()].get()
            && self.slots.get(top as usize).is_some_and(|it| it.get() == block)
    }

    /// Whether the block is one of the last few that were pushed. For the owner.
    #[inline]
    pub(crate) fn was_just_given(&self, class: Class, block: usize) -> bool {
        self.slots[self.filled(class)].iter().take(8).any(|slot| slot.get() == block)
    }

    /// Makes every `pop` and `push` that begins from now on fail, and repays the budget. It must not race with
    /// [`deepen`](Self::deepen).
    pub(crate) fn close(&self, budget: &Budget) {
        for class in Class::all() {
            self.pop_limits[class.index()].set(0);
            self.push_limits[class.index()].set(u32::MAX);
        }
        budget.repay(self.capacity.get());
        self.capacity.set(0);
    }

    /// Hands every block to `give`.
    ///
    /// # Safety
    /// The stacks are closed, and no other thread is in any call here that needs the owner, but `pop` and `push`. If
    /// the caller is not the owner, there has been a heavy barrier since they were closed.
    pub(crate) unsafe fn take_all(&self, mut give: impl FnMut(Class, &[usize])) {
        for class in Class::all() {
            let filled = self.filled(class);
            if !filled.is_empty() {
                // First, or the owner could be handed one of these blocks, free it, and be told that it just had.
                self.bottoms[class.index()].set(filled.start as u32);
                // SAFETY: no `pop` gets past this top any more, and a `push` writes only before it.
                unsafe { RelaxedUsize::read(&self.slots[filled], |blocks| give(class, blocks)) };
            }
        }
    }

    /// Leaves closed stacks empty and with no depth, whatever state they were in. Only the owner may, and not during a
    /// sweep.
    pub(crate) fn reset(&self) {
        debug_assert_eq!(self.capacity(), 0);
        for class in Class::all() {
            self.tops[class.index()].set(0);
            self.bottoms[class.index()].set(0);
            self.depths[class.index()].set(0);
        }
    }

    #[inline]
    pub(crate) fn is_deepest(&self, class: Class) -> bool {
        self.depth(class) == deepest(class)
    }

    /// Doubles a stack's depth, if the budget allows that to a cache which also has room for `beside` bytes. Returns
    /// whether it did.
    ///
    /// # Safety
    /// The caller is the owner, and the stacks have not been closed since they were reset, nor are during the call.
    pub(crate) unsafe fn deepen(&self, class: Class, budget: &Budget, beside: usize) -> bool {
        let depth = (2 * self.depth(class)).max(first_depth(class)).min(deepest(class));
        let more = (depth - self.depth(class)) * class.size();
        if more == 0 || !budget.grant(beside + self.capacity(), more) {
            return false;
        }
        self.capacity.set(self.capacity() + more);
        let bottom =
            if depth <= SHALLOW { (class.index() + 1) * SHALLOW } else { DEEP_ENDS[class.index() + 1] };
        let old = self.filled(class);
        let top = bottom - old.len();
        self.slots[old].iter().zip(&self.slots[top..bottom]).for_each(|(from, to)| to.set(from.get()));
        self.depths[class.index()].set(depth as u32);
        self.tops[class.index()].set(top as u32);
        self.bottoms[class.index()].set(bottom as u32);
        self.pop_limits[class.index()].set(bottom as u32);
        self.push_limits[class.index()].set((bottom - depth) as u32);
        true
    }

    /// Lets `change` rearrange a stack's slots. It is given how many at their end hold blocks, newest first, and
    /// returns how many do afterwards.
    ///
    /// # Safety
    /// The caller is the owner, no sweeper has taken from the stacks since they were reset or does during the call,
    /// and `change` does not use them.
    #[inline]
    unsafe fn edit(&self, class: Class, change: impl FnOnce(&mut [usize], usize) -> usize) {
        let (filled, depth) = (self.filled(class), self.depth(class));
        let slots = &self.slots[filled.end - depth..filled.end];
        // SAFETY: only the owner and a sweeper touch the slots, and the caller rules out both.
        let len = unsafe { RelaxedUsize::edit(slots, |slots| change(slots, filled.len())) };
        debug_assert!(len <= depth);
        self.tops[class.index()].set((filled.end - len) as u32);
    }

    /// Takes a block. An empty stack is first half filled by `fetch`, which returns how many it wrote.
    ///
    /// # Safety
    /// As for [`edit`](Self::edit).
    #[inline]
    pub(crate) unsafe fn refill(
        &self,
        class: Class,
        fetch: impl FnOnce(&mut [usize]) -> usize,
    ) -> Option<usize> {
        let mut one = [0];
        if self.depth(class) == 0 {
            return (fetch(&mut one) != 0).then_some(one[0]);
        }
        let mut block = None;
        let refill = |slots: &mut [usize], mut len: usize| {
            let (half, depth) = (slots.len() / 2, slots.len());
            if len == 0 {
                len = fetch(&mut slots[half..]);
                slots.copy_within(half..half + len, depth - len);
            }
            block = slots.get(depth - len).copied();
            len.saturating_sub(1)
        };
        // SAFETY: the caller's conditions are this function's.
        unsafe { self.edit(class, refill) };
        block
    }

    /// Adds a block. A full stack first hands its older half to `spill`.
    ///
    /// # Safety
    /// As for [`edit`](Self::edit).
    #[inline]
    pub(crate) unsafe fn overflow(&self, class: Class, block: usize, spill: impl FnOnce(&[usize])) {
        if self.depth(class) == 0 {
            return spill(&[block]);
        }
        let add = |slots: &mut [usize], mut len: usize| {
            let (half, depth) = (slots.len() / 2, slots.len());
            if len == depth {
                spill(&slots[half..]);
                slots.copy_within(..half, depth - half);
                len = half;
            }
            slots[depth - len - 1] = block;
            len + 1
        };
        // SAFETY: the caller's conditions are this function's.
        unsafe { self.edit(class, add) };
    }

    /// Adds blocks, for which there is room.
    ///
    /// # Safety
    /// As for [`edit`](Self::edit).
    pub(super) unsafe fn push_batch(&self, class: Class, blocks: &[usize]) {
        let add = |slots: &mut [usize], len: usize| {
            let top = slots.len() - len;
            slots[top - blocks.len()..top].copy_from_slice(blocks);
            len + blocks.len()
        };
        // SAFETY: the caller's conditions are this function's.
        unsafe { self.edit(class, add) };
    }

    /// Fills `out` from its start with the newest blocks, and returns how far.
    ///
    /// # Safety
    /// As for [`edit`](Self::edit).
    pub(super) unsafe fn pop_batch(&self, class: Class, out: &mut [usize]) -> usize {
        let count = out.len().min(self.len(class));
        let take = |slots: &mut [usize], len: usize| {
            out[..count].copy_from_slice(&slots[slots.len() - len..][..count]);
            len - count
        };
        // SAFETY: the caller's conditions are this function's.
        unsafe { self.edit(class, take) };
        count
    }

    /// The addresses of the slots, whose pages may be dropped while the stacks are closed, empty and without an owner.
    pub(crate) fn slots(&self) -> Range<usize> {
        let Range { start, end } = self.slots.as_ptr_range();
        start.expose_provenance()..end.addr()
    }
}
