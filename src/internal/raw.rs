//! Blocks by bare pointer, as C has them: the side tables tell the size and the owner.
//!
//! A pointer that is not a live block's is refused and changes nothing. The one thing that can go
//! unseen is a block that sits free in a cache, other than near the top of the calling thread's.

use std::alloc::Layout;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::Duration;

use crate::arena::{Arena, ArenaBuilder, Block, ExposedBuffer};
use crate::error::{Error, ErrorKind};
use crate::global::{self, Global};
pub use crate::pool::Misuse;
use crate::pool::{Class, Owner, Shape};
use crate::{start, watch};

/// A size of zero gets a block of its own, as from `malloc`.
fn nonempty(layout: Layout) -> Layout {
    Layout::from_size_align(layout.size().max(1), layout.align()).unwrap_or(layout)
}

/// A block of the global pool.
///
/// # Errors
/// Why the heap cannot grow.
#[inline]
pub fn alloc(layout: Layout, zeroed: bool) -> Result<NonNull<u8>, Error> {
    match (!zeroed).then(|| global::alloc_cached(layout)).flatten() {
        Some(block) => Ok(block),
        None => Ok(start::heap()?.alloc(nonempty(layout), zeroed)?),
    }
}

/// A block of an arena, which keeps the arena's memory alive until [`free`].
///
/// # Errors
/// As for `Arena::alloc`, or `Arena::alloc_timeout` if there is a timeout.
pub fn alloc_in<B>(
    arena: &Arena<B>,
    layout: Layout,
    timeout: Option<Duration>,
) -> Result<NonNull<u8>, Error> {
    arena.alloc_block(nonempty(layout), timeout).map(Block::into_raw)
}

/// Makes an arena that has memory of its own, which only lazy attachments register.
pub fn exposed_lazily(builder: ArenaBuilder) -> ArenaBuilder<ExposedBuffer> {
    builder.exposed_on(None)
}

pub(super) fn identify(pointer: *const u8) -> Result<(&'static Global, Shape, Owner), Misuse> {
    let global = Global::get().ok_or(Misuse::Foreign)?;
    global.pool.tables.identify(pointer.expose_provenance()).map(|(shape, owner)| (global, shape, owner))
}

/// In the checked mode, ends the process with a report unless `pointer` is a live block.
pub fn expect_live(pointer: *const u8) {
    watch::expect_live(pointer.addr());
}

/// As [`expect_live`], but another allocator's pointer passes.
#[inline]
pub(super) fn expect_live_if_ours(pointer: *const u8) {
    if watch::Mode::Checking.is_on() && !matches!(identify(pointer), Err(Misuse::Foreign)) {
        expect_live(pointer);
    }
}

/// Whether `pointer` is the start of a block of this arena.
pub fn is_in<B>(arena: &Arena<B>, pointer: *const u8) -> bool {
    identify(pointer).is_ok_and(|(.., owner)| arena.is_owner(owner))
}

/// Where `pointer` is in the file of a shared arena.
///
/// # Errors
/// If the arena is not shared, or its file does not have that address.
pub fn file_offset<B>(arena: &Arena<B>, pointer: *const u8) -> Result<usize, Error> {
    arena.offset_in_file(pointer.addr())
}

/// The bytes that a block really has.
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
    // SAFETY: the caller's promise, and the side tables gave the shape.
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
    expect_live(pointer.as_ptr());
    let misused = |misuse| Error::new(ErrorKind::InvalidInput, format_args!("{address:#x} {misuse}."));
    // SAFETY: the caller's promise.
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
