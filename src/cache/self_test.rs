//! Trying the probe on this kernel before anything depends on it.
//!
//! A version number would not do. Before Linux 5.15 the kernel kept a flag where it now keeps a count,
//! so that reading one event hid a second, and distributions backport.

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::sync::{Arc, OnceLock};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use memmap2::{MmapMut, MmapRaw};

use super::stats::Unwatchable;
use crate::os::userfaultfd::{Probe, Userfaultfd};
use crate::os::{back_off, memory, pages, thread};

/// Has two threads replace a watched page each, and checks both descriptors' probes as the events are read.
/// After an error, closing `kernel` lets those threads go.
pub(super) fn run(kernel: &Userfaultfd, witness: &Userfaultfd) -> Result<(), Unwatchable> {
    let expect = |holds: bool| holds.then_some(()).ok_or(Unwatchable::OldKernel);
    // Leaked on an error, since nobody would read the event of its unmapping.
    let steady = ManuallyDrop::new(watched_page(kernel)?);
    let range = &range_of(&steady);
    let returned = Arc::new(AtomicUsize::new(0));
    // Acquire: pairs with the threads, which count themselves once `mmap` has returned.
    let count = || returned.load(Acquire);
    for _ in 0..2 {
        let page = start_replacing(kernel, returned.clone())?;
        // The page reads as zero once it is replaced, while its thread still waits for us.
        wait_until(|| first_byte(&page).load(Relaxed) == 0 || count() != 0);
    }
    for read in 1..=2 {
        expect(count() < read && kernel.probe(range) == Probe::Changing && witness.finds_watched(range))?;
        let mut event = Ok(None);
        wait_until(|| {
            event = kernel.read();
            event != Ok(None) || count() >= read
        });
        expect(matches!(event, Ok(Some(_))))?;
        wait_until(|| count() >= read);
    }
    expect(kernel.probe(range) == Probe::Quiet { is_watched: true })?;
    kernel.unwatch(range.clone()).map_err(Unwatchable::from_setup)?;
    expect(kernel.probe(range) == Probe::Quiet { is_watched: false } && !witness.finds_watched(range))?;
    drop(ManuallyDrop::into_inner(steady));
    Ok(())
}

/// Whether `MADV_GUARD_INSTALL`, which Linux has from 6.13, drops a watched page with no event. It leaves no trace that
/// a probe could find.
pub(super) fn has_silent_guard_regions(kernel: &Userfaultfd) -> Result<bool, Unwatchable> {
    const MADV_GUARD_INSTALL: i32 = 102;
    let page = ManuallyDrop::new(watched_page(kernel)?);
    let (range, is_installed) = (range_of(&page), Arc::new(OnceLock::new()));
    let (theirs, outcome) = (range.clone(), is_installed.clone());
    let install = move || {
        // SAFETY: the page is ours, is not touched again, and stays mapped until this call has returned.
        let status =
            unsafe { libc::madvise(memory::pointer(theirs.start).cast(), theirs.len(), MADV_GUARD_INSTALL) };
        _ = outcome.set(status == 0);
    };
    thread::spawn("rdma-heap-test", install).map_err(|_| Unwatchable::NoResources)?;
    let mut had_event = false;
    wait_until(|| {
        had_event |= matches!(kernel.read(), Ok(Some(_)));
        is_installed.get().is_some()
    });
    kernel.unwatch(range).map_err(Unwatchable::from_setup)?;
    drop(ManuallyDrop::into_inner(page));
    Ok(is_installed.get() == Some(&true) && !had_event)
}

fn range_of(page: &MmapRaw) -> Range<usize> {
    let start = page.as_ptr().expose_provenance();
    start..start + page.len()
}

/// A new page, whose first byte is 1.
fn watched_page(kernel: &Userfaultfd) -> Result<MmapRaw, Unwatchable> {
    let page = MmapRaw::from(MmapMut::map_anon(pages::base_size()).map_err(|_| Unwatchable::NoResources)?);
    first_byte(&page).store(1, Relaxed);
    kernel.watch(range_of(&page)).map_err(Unwatchable::from_setup)?;
    Ok(page)
}

/// Watches a new page, and starts a thread that maps another over it.
fn start_replacing(kernel: &Userfaultfd, returned: Arc<AtomicUsize>) -> Result<Arc<MmapRaw>, Unwatchable> {
    let page = Arc::new(watched_page(kernel)?);
    // If the thread does not start, its share is leaked: nobody would read the event of an unmapping.
    let theirs = ManuallyDrop::new(page.clone());
    let replace = move || {
        let (rights, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED);
        let page = ManuallyDrop::into_inner(theirs);
        // SAFETY: the page is ours, and is only ever read as an atomic.
        unsafe { libc::mmap(page.as_mut_ptr().cast(), page.len(), rights, flags, -1, 0) };
        returned.fetch_add(1, Release);
    };
    thread::spawn("rdma-heap-test", replace).map_err(|_| Unwatchable::NoResources)?;
    Ok(page)
}

fn first_byte(page: &MmapRaw) -> &AtomicU8 {
    // SAFETY: the page is mapped while it is borrowed, and has no other kind of access.
    unsafe { AtomicU8::from_ptr(page.as_mut_ptr()) }
}

fn wait_until(mut holds: impl FnMut() -> bool) {
    let mut attempt = 0;
    while !holds() {
        back_off(&mut attempt);
    }
}
