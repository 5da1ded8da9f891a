//! Blocks by bare pointer, as C has them, for foreign-function interfaces and for containers of your own.
//!
//! Nothing needs to remember a block's size or its arena, since the heap's side tables know both. These calls work
//! whether or not [`RdmaHeap`](crate::RdmaHeap) is the global allocator.
//!
//! ```
//! use std::alloc::Layout;
//!
//! use rdma_heap::raw;
//!
//! let block = raw::alloc(Layout::new::<[u8; 100]>(), true)?;
//! assert!(raw::usable_size(block.as_ptr())? >= 100);
//! // SAFETY: the block is ours, and only the pointer that `realloc` returns is used afterwards.
//! unsafe {
//!     let block = raw::realloc(block, Layout::new::<[u8; 5000]>())?;
//!     assert_eq!(block.add(99).read(), 0);
//!     raw::free(block.as_ptr())?;
//! }
//! assert_eq!(raw::usable_size(b"not a block".as_ptr()), Err(raw::Misuse::Foreign));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A pointer that is not a live block's is refused and changes nothing. One misuse can go unseen: a second free of
//! a small block that still sits in a cache, other than near the top of the calling thread's. `RDMA_HEAP_CHECK=1` sees it.

use std::alloc::Layout;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::Duration;

use crate::arena::{Arena, Block};
use crate::error::{Error, ErrorKind};
use crate::global::fast::{self, Fast};
use crate::global::{self, Global};
pub use crate::pool::Misuse;
use crate::pool::{Found, Owner};
use crate::space::Failure;
use crate::{start, watch};

/// A size of zero gets a block of its own, as from `malloc`.
fn nonempty(layout: Layout) -> Layout {
    Layout::from_size_align(layout.size().max(1), layout.align()).unwrap_or(layout)
}

/// Allocates a block from the heap, filled with zeros if `zeroed`. A size of zero gets a block of its own too.
///
/// # Errors
/// Why the heap cannot grow.
#[inline]
pub fn alloc(layout: Layout, zeroed: bool) -> Result<NonNull<u8>, Error> {
    if !zeroed && let Some(block) = Fast::get().alloc(layout.size(), layout.align()) {
        return Ok(block);
    }
    Ok(start::heap()?.alloc(nonempty(layout), zeroed)?)
}

/// Allocates a block from an arena, waiting up to `timeout` for room. The block keeps the arena's memory alive
/// until it is passed to [`free`].
///
/// ```
/// let arena = rdma_heap::Arena::builder().limit(2 << 20).build()?;
/// let block = rdma_heap::raw::alloc_in(&arena, std::alloc::Layout::new::<[u8; 4096]>(), None)?;
/// drop(arena);
/// // SAFETY: the block is ours, and is not used again.
/// unsafe { rdma_heap::raw::free(block.as_ptr()) }?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// As for [`Arena::alloc`], or [`Arena::alloc_timeout`] if there is a timeout.
pub fn alloc_in<B>(
    arena: &Arena<B>,
    layout: Layout,
    timeout: Option<Duration>,
) -> Result<NonNull<u8>, Error> {
    arena.alloc_block(nonempty(layout), timeout).map(Block::into_raw)
}

pub(crate) fn identify(pointer: *const u8) -> Result<(&'static Global, Found), Misuse> {
    let global = Global::get().ok_or(Misuse::Foreign)?;
    global.tables.identify(pointer.expose_provenance()).map(|found| (global, found))
}

/// In the checked mode, ends the process with a report unless `pointer` is a live block or another allocator's.
#[inline]
pub(crate) fn expect_live_if_ours(pointer: *const u8) {
    if watch::Mode::Checking.is_on() && !matches!(identify(pointer), Err(Misuse::Foreign)) {
        watch::expect_live(pointer.addr());
    }
}

/// The bytes that a block really has, which may be more than was asked for. Any pointer may be asked about.
///
/// # Errors
/// If it is not a block.
pub fn usable_size(pointer: *const u8) -> Result<usize, Misuse> {
    identify(pointer).map(|(_, found)| found.size)
}

/// A live block of the caller's. It has a `Block` if it is an arena's.
pub(crate) struct Claimed {
    global: &'static Global,
    pointer: NonNull<u8>,
    pub(crate) found: Found,
    block: Option<ManuallyDrop<Block>>,
}

/// Why a block could not be moved. The heap's reason is not yet an [`Error`], since making one allocates.
pub(crate) enum Refusal {
    Heap(Failure),
    Arena(Error),
}

/// Finds out whose block this is, and refuses one that a cache shows to be free.
///
/// # Safety
/// If it is a live block, it is the caller's.
#[inline]
pub(crate) unsafe fn claim(pointer: *mut u8) -> Result<Claimed, Misuse> {
    expect_live_if_ours(pointer);
    let ((global, found), address) = (identify(pointer)?, pointer.addr());
    let block = match found.owner {
        Owner::Global => None,
        Owner::Arena(owner) => {
            // SAFETY: the page map gave the class and the owner, and the block is the caller's.
            Some(ManuallyDrop::new(unsafe { Block::from_identified(address, found.class, owner) }))
        }
    };
    let was_just_freed = match &block {
        Some(block) => block.just_freed(),
        None => found.class.is_some_and(|class| global.just_freed(class, address)),
    };
    if was_just_freed {
        return Err(Misuse::AlreadyFree);
    }
    if found.class.is_some() || block.is_some() {
        // Another thread may have moved it from a cache to its pool between those two looks.
        identify(pointer)?;
    }
    Ok(Claimed { global, pointer: NonNull::new(pointer).ok_or(Misuse::Foreign)?, found, block })
}

impl Claimed {
    /// # Safety
    /// Nothing uses the block any more.
    #[inline]
    unsafe fn free(self) {
        let address = self.pointer.addr().get();
        match (self.block, self.found.class) {
            (Some(block), _) => drop(ManuallyDrop::into_inner(block)),
            // SAFETY: the side tables gave its class.
            (None, Some(class)) => unsafe { fast::free_small(address, class) },
            // SAFETY: the side tables have it as a large block of this size.
            (None, None) => unsafe { fast::free_large(address, self.found.size) },
        }
    }

    /// # Safety
    /// After a success, only the result is used.
    pub(crate) unsafe fn realloc(self, layout: Layout) -> Result<NonNull<u8>, Refusal> {
        let Found { class, size, .. } = self.found;
        let is_near_enough = (size / 2..=size).contains(&layout.size());
        if (class.is_some() || self.block.is_some())
            && is_near_enough
            && self.pointer.addr().get().is_multiple_of(layout.align())
        {
            return Ok(self.pointer);
        }
        let Some(block) = &self.block else {
            // SAFETY: it is the global pool's and the caller's, with this class and size.
            return unsafe { self.global.realloc(self.pointer, class, size, layout) }.map_err(Refusal::Heap);
        };
        let moved = block.sibling(layout).map_err(Refusal::Arena)?.into_raw();
        // SAFETY: both blocks are live and this long, and the caller gives up the old one.
        unsafe {
            global::move_contents(self.pointer.as_ptr(), moved.as_ptr(), size.min(layout.size()));
            self.free();
        }
        Ok(moved)
    }
}

/// Frees a block of the global pool or of any arena.
///
/// # Errors
/// If it is not a live block.
///
/// # Safety
/// If it is one, it is the caller's, and nothing uses it any more.
#[inline]
pub unsafe fn free(pointer: *mut u8) -> Result<(), Misuse> {
    // SAFETY: `claim` passes only a live block, which the caller gives up.
    unsafe { claim(pointer).map(|block| block.free()) }
}

/// Gives a block a new size and alignment, in the same pool or arena, and in place if it can.
///
/// # Errors
/// If it is not a live block (`InvalidInput`), or there is no room. It is then as it was.
///
/// # Safety
/// If it is a live block, it is the caller's, who uses only the returned pointer after a success.
pub unsafe fn realloc(pointer: NonNull<u8>, layout: Layout) -> Result<NonNull<u8>, Error> {
    let (address, layout) = (pointer.addr().get(), nonempty(layout));
    watch::expect_live(address);
    let misused = |misuse| Error::new(ErrorKind::InvalidInput, format_args!("{address:#x} {misuse}."));
    // SAFETY: a live block here is the caller's, so no other thread frees it meanwhile.
    let block = unsafe { claim(pointer.as_ptr()) }.map_err(misused)?;
    // SAFETY: the caller uses only the result after a success.
    unsafe { block.realloc(layout) }.map_err(|refusal| match refusal {
        Refusal::Heap(failure) => failure.into(),
        Refusal::Arena(error) => error,
    })
}
