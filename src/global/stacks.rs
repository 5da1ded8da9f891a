//! The fast path: one stack of free blocks' addresses for each class, which another thread can empty.
//!
//! The class comes from the layout on both sides, so neither `pop` nor `push` reads anything of the block
//! or its slab. Neither has an atomic operation or a fence. Yet a *sweeper* can take every block from a
//! thread that is asleep, or preempted at any instruction:
//!
//! 1. It [closes](Stacks::close) the stacks, by raising each floor out of reach and dropping each ceiling.
//! 2. It calls [`barrier::heavy`].
//! 3. It [takes](Stacks::take_all) what lies below each top.
//!
//! `pop` lowers the top first and looks at the floor second. So either the sweeper sees the lower top, and
//! leaves that block, or `pop` sees the raised floor, and fails. A `push` that was under way only adds a
//! block above those that were taken, for the next sweep or for the owner when it opens the stacks again.

use crate::os::{Relaxed8, RelaxedUsize, Zeroable, barrier};
use crate::pool::{CLASSES, Class, Thrift};
use crate::size::KIB;

const DEEPEST: usize = 1024;

/// The most blocks of a class that one cache holds.
pub(super) const fn deepest(class: Class) -> usize {
    let blocks = most_bytes(class) / class.size();
    if blocks > DEEPEST { DEEPEST } else { blocks }
}

const fn most_bytes(class: Class) -> usize {
    if class.size() <= KIB { 256 * KIB } else { 128 * KIB }
}

/// Where each class's slots begin, and in the last place where they all end.
pub(super) const FIRST_SLOT: [usize; CLASSES + 1] = {
    let (mut first, mut index) = ([0; _], 0);
    while let Some(class) = Class::new(index) {
        first[index + 1] = first[index] + deepest(class);
        index += 1;
    }
    first
};

/// First in a branch, it has the compiler put that branch out of the fast path's way.
#[cold]
#[inline]
pub(super) fn rarely() {}

/// Closed and empty when zeroed. Tops, floors and ceilings are numbers of slots.
#[repr(C)]
pub(super) struct Stacks {
    /// The tag of its thread's home. Only the owner uses it.
    pub(super) tag: Relaxed8,
    /// The slot above the newest block. Only the owner writes it.
    tops: [RelaxedUsize; CLASSES],
    /// Each floor with its bits inverted, so that zero is out of reach.
    inverted_floors: [RelaxedUsize; CLASSES],
    ceilings: [RelaxedUsize; CLASSES],
    /// The slot of the oldest block. It is the floor until a sweeper takes some.
    bottoms: [RelaxedUsize; CLASSES],
    /// How many blocks each stack holds at most, for now.
    depths: [RelaxedUsize; CLASSES],
    /// Where [`divert`](Self::divert) puts the floors.
    diverted_floors: [RelaxedUsize; CLASSES],
    /// The bytes until a profile's next sample, or 0 before the first is drawn. Only the owner uses it.
    pub(super) countdown: RelaxedUsize,
    slots: [RelaxedUsize; FIRST_SLOT[CLASSES]],
}

// SAFETY: every field is an atomic integer, or an array of them.
unsafe impl Zeroable for Stacks {}

impl Stacks {
    /// Three loads, a comparison and a store. `size` is what was asked for, and matters only if the stacks are
    /// [diverted](Self::divert).
    ///
    /// # Safety
    /// These are the calling thread's stacks, or ones that are never opened.
    #[inline(always)]
    pub(super) unsafe fn pop(&self, class: Class, size: usize) -> Option<usize> {
        let top = self.tops[class.index()].get();
        self.tops[class.index()].set(top.wrapping_sub(1));
        barrier::light();
        if top <= !self.inverted_floors[class.index()].get() {
            rarely();
            if !self.passes_diverted(class, top, size) {
                // Release: a sweeper that reads this sees the block of the last push.
                self.tops[class.index()].publish(top);
                return None;
            }
        }
        // SAFETY: the top is above the floor, and its owner never takes it past the class's last slot.
        Some(unsafe { self.slots.get_unchecked(top - 1) }.get())
    }

    /// A second chance for a `pop` that has failed, which counts `size` down unless that would reach zero.
    #[inline(always)]
    fn passes_diverted(&self, class: Class, top: usize, size: usize) -> bool {
        if top <= !self.diverted_floors[class.index()].get() {
            return false;
        }
        let countdown = self.countdown.get();
        if size >= countdown {
            return false;
        }
        self.countdown.set(countdown - size);
        true
    }

    /// Two loads, a comparison and two stores.
    ///
    /// # Safety
    /// These are the calling thread's stacks, or ones that are never opened.
    #[inline(always)]
    pub(super) unsafe fn push(&self, class: Class, block: usize) -> bool {
        let top = self.tops[class.index()].get();
        if top >= self.ceilings[class.index()].get() {
            return false;
        }
        // SAFETY: the top is below the ceiling, which is never past the class's last slot.
        unsafe { self.slots.get_unchecked(top) }.set(block);
        // Release: a sweeper that reads this sees the block.
        self.tops[class.index()].publish(top + 1);
        true
    }

    /// Any thread may ask.
    pub(super) fn len(&self, class: Class) -> usize {
        let len = self.tops[class.index()].get().wrapping_sub(self.bottoms[class.index()].get()) as isize;
        len.max(0) as usize
    }

    pub(super) fn depth(&self, class: Class) -> usize {
        self.depths[class.index()].get()
    }

    /// Makes every `pop` and `push` that begins from now on fail.
    pub(super) fn close(&self) {
        for class in Class::all() {
            self.inverted_floors[class.index()].set(0);
            self.diverted_floors[class.index()].set(0);
            self.ceilings[class.index()].set(0);
        }
    }

    /// Hands every block to `give`.
    ///
    /// # Safety
    /// The stacks are closed, and no other thread is in any call here but `pop` and `push`. If they are
    /// another thread's, there has been a heavy barrier since they were closed.
    pub(super) unsafe fn take_all(&self, mut give: impl FnMut(Class, &[usize])) {
        for class in Class::all() {
            let bottom = self.bottoms[class.index()].get();
            // Acquire: pairs with `push`. A failing `pop` has the top one too low for a moment.
            let top = self.tops[class.index()].observe();
            if top.wrapping_sub(bottom) as isize > 0 {
                let slots = &self.slots[bottom..top];
                // SAFETY: no `pop` gets below this top any more, and a `push` writes only above it.
                unsafe { RelaxedUsize::edit(slots, |blocks| give(class, blocks)) };
                self.bottoms[class.index()].set(top);
            }
        }
    }

    /// Opens stacks that are empty, with no depth. Only the owner may, and not during a sweep.
    pub(super) fn open(&self) {
        for class in Class::all() {
            debug_assert_eq!(self.len(class), 0);
            let floor = FIRST_SLOT[class.index()];
            self.tops[class.index()].set(floor);
            self.bottoms[class.index()].set(floor);
            self.ceilings[class.index()].set(floor);
            self.depths[class.index()].set(0);
            self.inverted_floors[class.index()].set(!floor);
        }
    }

    /// Has every `pop` count its bytes, for a profile, by moving the floors to where it looks second.
    /// Call it right after `open`.
    pub(super) fn divert(&self) {
        for class in Class::all() {
            self.diverted_floors[class.index()].set(self.inverted_floors[class.index()].get());
            self.inverted_floors[class.index()].set(0);
        }
    }

    /// Forgets the blocks, for a thread that vanished half-way through a change.
    pub(super) fn forget(&self) {
        Class::all().for_each(|class| self.bottoms[class.index()].set(self.tops[class.index()].get()));
    }

    /// Doubles the depth, from a start that keeps a thread that allocates little small. Returns how many
    /// bytes more the stack can hold. Only the owner may.
    pub(super) fn deepen(&self, class: Class, thrift: Thrift) -> usize {
        let old = self.depth(class);
        if old == deepest(class) {
            return 0;
        }
        let most = (thrift.of(most_bytes(class)) / class.size()).clamp(1, DEEPEST);
        let depth = (2 * old).max(deepest(class) / 32).max(2).min(most).max(old);
        self.depths[class.index()].set(depth);
        self.ceilings[class.index()].set(FIRST_SLOT[class.index()] + depth);
        (depth - old) * class.size()
    }

    /// Lets `change` rearrange the slots up to the depth. It is given how many hold blocks, oldest first,
    /// and returns how many do afterwards.
    ///
    /// # Safety
    /// These are the calling thread's stacks, no sweeper has taken from them since they were opened or does
    /// during the call, and `change` does not allocate or free.
    #[inline]
    pub(super) unsafe fn edit(&self, class: Class, change: impl FnOnce(&mut [usize], usize) -> usize) {
        let (floor, depth, len) = (FIRST_SLOT[class.index()], self.depth(class), self.len(class));
        // SAFETY: only the owner and a sweeper touch the slots, and the caller rules out both.
        let len =
            unsafe { RelaxedUsize::edit(&self.slots[floor..floor + depth], |slots| change(slots, len)) };
        self.tops[class.index()].set(floor + len.min(depth));
    }
}
