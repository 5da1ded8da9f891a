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
//! a block that still sits in a cache, other than near the top of the calling thread's. `RDMA_HEAP_CHECK=1` sees it.

use std::alloc::Layout;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::Duration;

use crate::arena::{Arena, Block};
use crate::error::{Error, ErrorKind};
use crate::global::{self, Global};
pub use crate::pool::Misuse;
use crate::pool::{Class, Owner, Shape};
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
    if !zeroed && let Some(block) = global::alloc_cached(layout) {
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

pub(crate) fn identify(pointer: *const u8) -> Result<(&'static Global, Shape, Owner), Misuse> {
    let global = Global::get().ok_or(Misuse::Foreign)?;
    global.tables.identify(pointer.expose_provenance()).map(|(shape, owner)| (global, shape, owner))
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
    identify(pointer).map(|(_, shape, _)| shape.size())
}

enum Owned {
    Global(&'static Global, Shape),
    Arena(ManuallyDrop<Block>, Shape),
}

/// Finds out whose block this is, and refuses one that a cache shows to be free.
///
/// # Safety
/// If it is a live block, it is the caller's.
#[inline]
unsafe fn claim(pointer: *mut u8) -> Result<Owned, Misuse> {
    expect_live_if_ours(pointer);
    let (global, shape, owner) = identify(pointer)?;
    let Owner::Arena(owner) = owner else {
        return if global.just_freed(pointer.addr(), shape) {
            Err(Misuse::AlreadyFree)
        } else {
            // A sweep may have moved it from the cache to its pool between those two looks.
            identify(pointer).map(|_| Owned::Global(global, shape))
        };
    };
    // SAFETY: the page map gave the shape and the owner, and the block is the caller's.
    let block = ManuallyDrop::new(unsafe { Block::from_identified(pointer.addr(), shape, owner) });
    if block.just_freed() {
        return Err(Misuse::AlreadyFree);
    }
    // Upkeep may have moved it from the cache to its pool between those two looks.
    identify(pointer).map(|_| Owned::Arena(block, shape))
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
    // SAFETY: `claim` passes only a live block, which the caller gives up, and the side tables gave its shape.
    unsafe {
        match claim(pointer)? {
            Owned::Global(_, Shape::Small(class)) => global::free_small(pointer.addr(), class),
            Owned::Global(_, shape) => global::free_large(pointer.addr(), shape.size()),
            Owned::Arena(block, _) => drop(ManuallyDrop::into_inner(block)),
        }
    }
    Ok(())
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
    let owned = unsafe { claim(pointer.as_ptr()) }.map_err(misused)?;
    let (Owned::Global(_, shape) | Owned::Arena(_, shape)) = owned;
    let stays = address.is_multiple_of(layout.align())
        && match owned {
            Owned::Global(global, Shape::Large(_)) if Class::of(layout.size(), layout.align()).is_none() => {
                // SAFETY: it is an extent of the global pool, and the caller's.
                unsafe { global.resize_large(address, shape.size(), layout.size()) }
            }
            _ => (shape.size() / 2..=shape.size()).contains(&layout.size()),
        };
    if stays {
        return Ok(pointer);
    }
    let moved = match owned {
        Owned::Global(..) => alloc(layout, false)?,
        Owned::Arena(block, _) => block.sibling(layout)?.into_raw(),
    };
    // SAFETY: both blocks are live and this long, and the caller gives up the old one.
    unsafe {
        global::move_contents(pointer.as_ptr(), moved.as_ptr(), shape.size().min(layout.size()));
        _ = free(pointer.as_ptr());
    }
    Ok(moved)
}
