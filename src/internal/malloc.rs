//! The global pool as `malloc` and the C calls need it: with no sizes on `free`, and for `malloc` on base pages.
//!
//! The inline functions are the fast paths. They make no call, and decline anything out of the ordinary.
//! Nothing here allocates from `malloc`, except that [`start`] may by way of libc.

use std::alloc::Layout;
use std::ptr::NonNull;

use crate::global::Global;
pub use crate::global::fast::{Fast, StaticPlace};
use crate::os::{notice, pages};
use crate::pool::{Policy, SlabGrains};
use crate::raw::{self, Misuse, Refusal};
use crate::settings::{Pages, Report, Settings};
use crate::space::{Failure, GRAIN};
use crate::{attach, stats, watch};

/// For the C calls, which have it only as part of the `malloc` library. That has another of its own, which is one load
/// nearer.
pub static PLACE_FOR_C: StaticPlace = StaticPlace::new();

/// Starts the heap for `malloc`, and returns whether there is one. It does not call the loader, which may be
/// the caller.
///
/// # Safety
/// It is called by a library that is never unloaded, and whose thread-locals are in the static block.
pub unsafe fn start(place: &StaticPlace) -> bool {
    attach::watch_forks();
    let started = Global::start(&Settings::new(), adapt_policy).and_then(Global::first_region);
    if let Err(failure) = started {
        notice::once!(Other, "malloc is left to libc, since {failure}");
        return false;
    }
    // SAFETY: the caller's condition is this function's.
    [place, &PLACE_FOR_C].into_iter().for_each(|place| unsafe { place.find() });
    true
}

fn adapt_policy(settings: &Settings, policy: &mut Policy) {
    policy.keeps_first_touch = settings.numa_node.is_none() && pages::has_several_nodes();
    if settings.limit.is_none() {
        // Most programs never pin anything, however little they may.
        policy.slabs = SlabGrains::Apart;
    }
    // Where all memory gets huge pages, glibc's does too, and programs are tuned for that.
    if settings.pages == Pages::Auto && !pages::are_always_transparent() {
        policy.source.pages = Pages::Base;
        policy.is_sparing_of_pages = pages::transparent_size() == Ok(GRAIN);
    }
}

/// Does what the settings ask for at exit. It is apart from [`start`], since `atexit` may be what called `malloc`.
pub fn report_at_exit() {
    watch::finish_at_exit(stats::in_use);
    if Global::get().is_some_and(|global| global.settings.report != Report::Off) {
        stats::report_at_exit();
    }
}

/// A block of a size that is not zero. A refusal is explained on standard error only if a setting caused it.
#[inline]
pub fn alloc(layout: Layout, zeroed: bool) -> Option<NonNull<u8>> {
    Global::get()?.alloc(layout, zeroed).inspect_err(explain).ok()
}

#[cold]
fn explain(failure: &Failure) {
    use Failure::{Fragmented, HugetlbDenied, HugetlbPool, Limit};
    if matches!(failure, Limit { .. } | Fragmented { .. } | HugetlbPool { .. } | HugetlbDenied { .. }) {
        notice::once!(Other, "malloc fails, since {failure}");
    }
}

/// Gives a block a new size, in place if it can. `None` means that there is no room, and it is as it was.
///
/// # Errors
/// If it is not a live block.
///
/// # Safety
/// If it is one, it is the caller's, who uses only the returned pointer after a success.
pub unsafe fn realloc(pointer: NonNull<u8>, layout: Layout) -> Result<Option<NonNull<u8>>, Misuse> {
    // SAFETY: a live block here is the caller's.
    let block = unsafe { raw::claim(pointer.as_ptr()) }?;
    let is_shrinking = layout.size() <= block.found.size;
    // SAFETY: the caller uses only the result after a success.
    Ok(match unsafe { block.realloc(layout) } {
        Ok(moved) => Some(moved),
        Err(_) if is_shrinking => Some(pointer),
        Err(Refusal::Heap(failure)) => {
            explain(&failure);
            None
        }
        Err(Refusal::Arena(_)) => None,
    })
}

/// The bytes in live blocks, and the bytes that are mapped. Takes no lock.
pub fn in_use_and_mapped() -> (usize, usize) {
    Global::get()
        .map_or((0, 0), |global| (global.in_use(), global.home_zones().map(|zone| zone.held()).sum()))
}

/// Gives back all the idle memory that may go, and returns whether there was any.
pub fn trim() -> bool {
    let Some(global) = Global::get() else { return false };
    let footprint = || {
        global.home_zones().map(|zone| zone.lock().grains_with_pages() + zone.held() / GRAIN).sum::<usize>()
    };
    let before = footprint();
    crate::upkeep::trim(global);
    footprint() < before
}
