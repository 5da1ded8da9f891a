//! The global pool as `malloc` needs it: with no sizes on `free`, and huge pages only where it is dense.
//!
//! The inline functions are the fast paths. They make no call, and decline anything out of the ordinary.
//! Nothing here allocates from `malloc`, except that [`start`] may by way of libc.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::global::unsized_calls::{self, Small};
use crate::global::{self, Global};
use crate::os::{memory, notice, pages};
use crate::pool::{Class, Owner, Shape};
use crate::raw::{self, Misuse};
use crate::settings::{Pages, Report, Settings};
use crate::space::{Failure, GRAIN};
use crate::{attach, stats, watch};

/// After this many live blocks that looked freed, no more sweeps are spent on making sure.
const FALSE_ALARMS: usize = 16;

/// Starts the heap for `malloc`, and returns whether there is one. It does not call the loader, which may be
/// the caller.
///
/// # Safety
/// It is called once at most, by a library that is never unloaded and whose thread-locals are in the static
/// block.
pub unsafe fn start() -> bool {
    attach::watch_forks();
    let started = Global::start(&Settings::new()).and_then(|global| {
        choose_policy(global);
        global.first_region()?;
        // The fast path of `free` writes to a block before anything has looked at it.
        if watch::Mode::Uncached.is_on() {
            return Ok(());
        }
        // SAFETY: the caller's conditions are this function's.
        unsafe { unsized_calls::turn_on(global) }
    });
    started.inspect_err(|failure| notice::once!(Other, "malloc is left to libc, since {failure}")).is_ok()
}

fn choose_policy(global: &Global) {
    let has_huge_grains = pages::transparent_size() == Ok(GRAIN);
    let keeps_first_touch = global.settings.numa_node.is_none() && pages::has_several_nodes();
    let policy = &mut global.main.zone.lock().policy;
    policy.keeps_first_touch = keeps_first_touch;
    // Without transparent pages, `Auto` would have every shell take from the hugetlb pool.
    if global.settings.pages == Pages::Auto {
        policy.source.pages = Pages::Base;
        policy.is_huge_when_dense = has_huge_grains;
    }
}

/// Does what the settings ask for at exit. It is apart from [`start`], since `atexit` may be what called `malloc`.
pub fn report_at_exit() {
    watch::finish_at_exit(stats::in_use);
    if Global::get().is_some_and(|global| global.settings.report != Report::Off) {
        stats::report_at_exit();
    }
}

/// A block from the calling thread's cache, if one is at hand. `align` is a power of two.
#[inline(always)]
pub fn alloc_cached(size: usize, align: usize) -> Option<NonNull<u8>> {
    unsized_calls::alloc(size, align)
}

/// A block of a size that is not zero. A refusal is explained on standard error only if a setting caused it.
pub fn alloc(layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
    let global = Global::get()?;
    let is_small = Class::of(layout.size(), layout.align()).is_some();
    let block = global.alloc(layout, zeroed && !is_small).inspect_err(explain).ok()?;
    let address = block.addr().get();
    global.home_of(address).zone.choose_pages(address..address + layout.size());
    if is_small {
        // SAFETY: the block is ours and new.
        unsafe { unsized_calls::unmark(address) };
        if zeroed {
            // SAFETY: the block is ours, and at least this long.
            unsafe { block.write_bytes(0, layout.size()) };
        }
    }
    Some(block)
}

#[cold]
fn explain(failure: &Failure) {
    use Failure::{Fragmented, HugetlbDenied, HugetlbPool, Limit};
    if matches!(failure, Limit { .. } | Fragmented { .. } | HugetlbPool { .. } | HugetlbDenied { .. }) {
        notice::once!(Other, "malloc fails, since {failure}");
    }
}

/// The size of a small block that shows no sign of having been freed.
///
/// # Safety
/// If it is a block, no other thread is writing it.
#[inline(always)]
pub unsafe fn small_size(pointer: *const u8) -> Option<usize> {
    // SAFETY: the caller rules out other writers.
    Small::at(pointer.addr()).filter(|small| !unsafe { small.is_marked() }).map(|small| small.class.size())
}

/// Puts a small block in the calling thread's cache, or calls `overflow` or `otherwise` with it. The first must
/// pass it to [`free_overflowing`], and the second may pass it to [`free`].
///
/// # Safety
/// If it is a live block, it is the caller's, and nothing uses it any more.
#[inline(always)]
pub unsafe fn free_cached(pointer: *mut u8, overflow: impl FnOnce(), otherwise: impl FnOnce()) {
    // SAFETY: nothing else uses the block.
    match Small::at(pointer.expose_provenance()).filter(|small| !unsafe { small.is_marked() }) {
        // SAFETY: having no mark, it is live, and so the caller's to give.
        Some(small) if unsafe { small.cache() } => {}
        Some(_) => overflow(),
        None => otherwise(),
    }
}

/// # Safety
/// [`free_cached`] has just passed this block to its `overflow`.
pub unsafe fn free_overflowing(pointer: *mut u8) {
    if let Some(small) = Small::at(pointer.addr()) {
        // SAFETY: it is a live block of this class, which the caller gives up.
        unsafe { global::free_small(pointer.addr(), small.class) };
    }
}

/// Has the side tables show whether a marked block is free, by emptying the caches into them.
///
/// # Safety
/// If it is a block, no other thread is writing it.
unsafe fn settle_doubt(pointer: *const u8) -> Result<(), Misuse> {
    static SO_FAR: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the caller rules out other writers.
    let is_marked = Small::at(pointer.addr()).is_some_and(|small| unsafe { small.is_marked() });
    if let Some(global) = Global::get().filter(|_| is_marked && SO_FAR.load(Relaxed) < FALSE_ALARMS) {
        global.sweep();
        // It was the start of a block a moment ago, though its slab may have gone with it.
        raw::usable_size(pointer).map_err(|_| Misuse::AlreadyFree)?;
        SO_FAR.fetch_add(1, Relaxed);
    }
    Ok(())
}

/// Frees a block of the global pool or of any arena.
///
/// # Errors
/// If it is not a live block.
///
/// # Safety
/// If it is one, it is the caller's, and nothing uses it any more.
pub unsafe fn free(pointer: *mut u8) -> Result<(), Misuse> {
    // SAFETY: the caller gives the block up, so nothing writes it.
    unsafe { settle_doubt(pointer).and_then(|()| raw::free(pointer)) }
}

/// Gives a block a new size, in place if it can. `None` means that there is no room, and it is as it was.
///
/// # Errors
/// If it is not a live block.
///
/// # Safety
/// If it is one, it is the caller's, who uses only the returned pointer after a success.
pub unsafe fn realloc(pointer: NonNull<u8>, layout: Layout) -> Result<Option<NonNull<u8>>, Misuse> {
    let (address, size) = (pointer.addr().get(), layout.size());
    // SAFETY: the block is the caller's, so nothing writes it.
    unsafe { settle_doubt(pointer.as_ptr()) }?;
    raw::expect_live_if_ours(pointer.as_ptr());
    let (global, shape, owner) = raw::identify(pointer.as_ptr())?;
    if owner != Owner::Global {
        // SAFETY: the caller's conditions are this function's.
        return Ok(unsafe { raw::realloc(pointer, layout) }.ok());
    }
    if global.just_freed(address, shape) {
        return Err(Misuse::AlreadyFree);
    }
    let will_be_large = Class::of(size, layout.align()).is_none();
    // SAFETY: it is called for an extent of the global pool, and the caller has no use for what is cut off.
    let resize = || unsafe { global.resize_large(address, shape.size(), size) };
    if will_be_large && matches!(shape, Shape::Large(_)) && resize() {
        global.home_of(address).zone.choose_pages(address..address + size);
        return Ok(Some(pointer));
    }
    // What has grown once is likely to again.
    let roomy = if will_be_large { global.take_roomy(layout) } else { None };
    if let Some(roomy) = roomy {
        global.home_of(roomy).zone.choose_pages(roomy..roomy + size);
    }
    let Some(moved) =
        roomy.map_or_else(|| alloc(layout, false), |roomy| NonNull::new(memory::pointer(roomy)))
    else {
        return Ok((size <= shape.size()).then_some(pointer));
    };
    // SAFETY: both blocks are live and this long, and the caller gives up the old one.
    unsafe {
        let old = pointer.as_ptr();
        global::move_contents(old, moved.as_ptr(), shape.size().min(size));
        free_cached(old, || free_overflowing(old), || _ = raw::free(old));
    }
    Ok(Some(moved))
}

/// The bytes in live blocks, and the bytes that are mapped. Takes no lock.
pub fn in_use_and_mapped() -> (usize, usize) {
    Global::get().map_or((0, 0), |global| (global.in_use(), global.zones().map(|zone| zone.held()).sum()))
}

/// Gives back all the idle memory that may go, and returns whether there was any.
pub fn trim() -> bool {
    let Some(global) = Global::get() else { return false };
    let footprint =
        || global.zones().map(|zone| zone.lock().grains_with_pages() + zone.held() / GRAIN).sum::<usize>();
    let before = footprint();
    crate::upkeep::trim(global);
    footprint() < before
}
