//! The fast paths of `malloc` and `free`, for a library that is loaded with the program.
//!
//! A freed block carries a *mark* in its second word until it is handed out again. So a second `free` is
//! seen without a look at the block's slab. The mark is only a hint, and the side tables have the last word.

use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{Global, threads, watched};
use crate::os::memory;
use crate::pool::{CLASSES, Class, slab_map};
use crate::space::Failure;

/// The sizes up to this one take the fast path. It is 0 until that is ready, and so doubles as the flag.
static LARGEST: AtomicUsize = AtomicUsize::new(0);

/// # Safety
/// It is called once at most, in a program or library whose thread-locals are in the static block.
pub(crate) unsafe fn turn_on(global: &Global) -> Result<(), Failure> {
    threads::find_static_place();
    // The lower half of the heap is used last.
    let (base, size) = (global.space().base(), global.space().size());
    // SAFETY: this is the only call, and is itself made once.
    unsafe { slab_map::turn_on(base + size / 2..base + size) }.map_err(Failure::SideTables)?;
    // Release: whoever sees this sees the place of the stacks.
    LARGEST.store(Class::new(CLASSES - 1).map_or(0, Class::size), Release);
    Ok(())
}

#[inline(always)]
fn mark_of(block: usize) -> *mut usize {
    memory::pointer(block).cast::<usize>().wrapping_add(1)
}

/// Clears the mark of a small block that is being handed out.
///
/// # Safety
/// The block is the caller's, and its contents are dead.
#[inline(always)]
pub(crate) unsafe fn unmark(block: usize) {
    // SAFETY: every block has two aligned words, and the caller lets us write these.
    unsafe { mark_of(block).write(0) };
}

/// A block from the calling thread's cache, if one is at hand. `align` is a power of two.
#[inline(always)]
pub(crate) fn alloc(size: usize, align: usize) -> Option<NonNull<u8>> {
    // Acquire: pairs with `turn_on`.
    if size.wrapping_sub(1) >= LARGEST.load(Acquire) {
        return None;
    }
    let class = Class::of(size, align)?;
    // SAFETY: `turn_on` found the place, and they are this thread's stacks, or ones that are never opened.
    let block = unsafe { threads::static_stacks().pop(class, size) }?;
    // SAFETY: the block is ours now, and the heap is not at 0.
    unsafe {
        unmark(block);
        Some(NonNull::new_unchecked(memory::pointer(block)))
    }
}

/// A small block of the global pool's, as the slab map has it.
#[derive(Clone, Copy)]
pub(crate) struct Small {
    address: usize,
    pub(crate) class: Class,
}

impl Small {
    /// Any address may be asked about.
    #[inline(always)]
    pub(crate) fn at(address: usize) -> Option<Self> {
        slab_map::class_of(address).map(|class| Self { address, class })
    }

    /// # Safety
    /// No other thread is writing the block.
    #[inline(always)]
    pub(crate) unsafe fn is_marked(self) -> bool {
        // SAFETY: a slab is mapped, and its blocks have two aligned words. The program may never have written
        // this one, so the read is volatile.
        unsafe { mark_of(self.address).read_volatile() == !self.address }
    }

    /// Marks the block, and returns whether the calling thread's cache took it.
    ///
    /// # Safety
    /// The block is live and the caller's, and nothing uses it any more.
    #[inline(always)]
    pub(crate) unsafe fn cache(self) -> bool {
        // SAFETY: the block has two aligned words, and the caller is done with them.
        unsafe { mark_of(self.address).write(!self.address) };
        // SAFETY: the slab map is on, so the place was found.
        let stacks = unsafe { threads::static_stacks() };
        // SAFETY: they are this thread's stacks, or ones that are never opened.
        let push = || unsafe { stacks.push(self.class, self.address) };
        watched::push_if_cacheable(self.address, stacks.tag.get(), push)
    }
}
