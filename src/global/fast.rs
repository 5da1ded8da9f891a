//! The fast paths: a pop or a push on the calling thread's stack, with no call, no atomic operation and no fence.
//!
//! They decline anything out of the ordinary. Rust's allocator, `malloc` and the C calls all use these.

use std::alloc::Layout;
use std::marker::PhantomData;
use std::ptr::NonNull;

use super::cache::Cache;
pub(crate) use super::slow::free_large;
pub use super::threads::StaticPlace;
use super::{slow, threads};
use crate::os::memory;
use crate::pool::Class;

/// The calling thread's cache, or one that declines everything.
#[derive(Clone, Copy)]
pub struct Fast(&'static Cache, PhantomData<*const ()>);

impl Fast {
    /// It is a look-up in this thread's storage, which in a shared library is a call.
    #[inline(always)]
    pub fn get() -> Self {
        Self(threads::cache(), PhantomData)
    }

    /// As `get`, but with no call. `None` until the place has been found.
    #[inline(always)]
    pub fn at(place: &StaticPlace) -> Option<Self> {
        place.cache().map(|cache| Self(cache, PhantomData))
    }

    /// A small block, if one is at hand. `align` is a power of two.
    #[inline(always)]
    pub fn alloc(self, size: usize, align: usize) -> Option<NonNull<u8>> {
        let class = Class::of(size, align)?;
        let countdown = self.0.ticker.countdown.get();
        if size >= countdown {
            return None;
        }
        // SAFETY: a cache that has a countdown is this thread's.
        let block = unsafe { self.0.stacks.pop(class) }?;
        self.0.ticker.countdown.set(countdown - size);
        // SAFETY: a stack holds addresses in the heap, which is not at 0.
        Some(unsafe { NonNull::new_unchecked(memory::pointer(block)) })
    }

    /// The class of the slab at `address`, if frees there go to this cache. Any address may be asked about.
    #[inline(always)]
    fn class_at(self, address: usize) -> Option<Class> {
        self.0.class_map.get().class_at(address)
    }

    /// The size of the small block that begins at `pointer`, unless it is the last that this thread freed. Any pointer
    /// may be asked about.
    #[inline(always)]
    pub fn size_of(self, pointer: *const u8) -> Option<usize> {
        let class = self.class_at(pointer.addr()).filter(|class| class.has_block_at(pointer.addr()))?;
        (!self.0.stacks.is_newest(class, pointer.addr())).then(|| class.size())
    }

    /// Frees a small block, unless there is no room or it may be the one that was freed last. Returns whether it did.
    ///
    /// # Safety
    /// If it points into the heap, it is a block of the caller's, and nothing uses it any more.
    #[inline(always)]
    pub unsafe fn free(self, pointer: *mut u8) -> bool {
        let block = pointer.expose_provenance();
        // SAFETY: a cache that has a class map is this thread's.
        self.class_at(block).is_some_and(|class| unsafe { self.0.stacks.push_once(class, block) })
    }

    /// As [`free`](Self::free), but it also declines a pointer into the middle of a block.
    ///
    /// # Safety
    /// If it is where a block begins, that is the caller's, and nothing uses it any more.
    #[inline(always)]
    pub unsafe fn free_checked(self, pointer: *mut u8) -> bool {
        let block = pointer.expose_provenance();
        let class = self.class_at(block).filter(|class| class.has_block_at(block));
        // SAFETY: a cache that has a class map is this thread's.
        class.is_some_and(|class| unsafe { self.0.stacks.push_once(class, block) })
    }
}

/// # Safety
/// The block came from the global pool for this layout, and nothing uses it any more.
#[inline(always)]
pub(crate) unsafe fn free(block: *mut u8, layout: Layout) {
    match Class::of(layout.size(), layout.align()) {
        // SAFETY: the same layout gave the block this class.
        Some(class) => unsafe { free_small(block.expose_provenance(), class) },
        // SAFETY: the same layout gave the block an extent.
        None => unsafe { free_large(block.expose_provenance(), layout.size()) },
    }
}

/// # Safety
/// The block is the global pool's, of this class, and nothing uses it any more.
#[inline(always)]
pub(crate) unsafe fn free_small(block: usize, class: Class) {
    let fast = Fast::get();
    // SAFETY: a cache that has a class map is this thread's.
    if fast.class_at(block).is_none() || !unsafe { fast.0.stacks.push(class, block) } {
        // SAFETY: the stack did not take the block, so it is still ours to give.
        unsafe { slow::free_small(block, class) };
    }
}
