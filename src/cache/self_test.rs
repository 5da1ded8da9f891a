//! Trying the probe on this kernel before anything depends on it.
//!
//! A version number would not do. Before Linux 5.15 the kernel kept a flag where it now keeps a count,
//! so that reading one event hid a second, and distributions backport.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use memmap2::{MmapMut, MmapRaw};

use super::stats::Unwatchable;
use crate::os::userfaultfd::{Probe, Userfaultfd};
use crate::os::{back_off, pages, thread};

/// Has two threads replace a watched page each, and checks the probe as their events are read.
/// After an error, closing `kernel` lets those threads go.
pub(super) fn run(kernel: &Userfaultfd) -> Result<(), Unwatchable> {
    let expect = |holds: bool| holds.then_some(()).ok_or(Unwatchable::OldKernel);
    let returned = Arc::new(AtomicUsize::new(0));
    // Acquire: pairs with the threads, which count themselves once `mmap` has returned.
    let count = || returned.load(Acquire);
    for _ in 0..2 {
        let page = start_replacing(kernel, returned.clone())?;
        // The page reads as zero once it is replaced, while its thread still waits for us.
        wait_until(|| first_byte(&page).load(Relaxed) == 0 || count() != 0);
    }
    for read in 1..=2 {
        expect(count() < read && kernel.probe() == Probe::Changing)?;
        let mut event = Ok(None);
        wait_until(|| {
            event = kernel.read();
            event != Ok(None) || count() >= read
        });
        expect(matches!(event, Ok(Some(_))))?;
        wait_until(|| count() >= read);
    }
    expect(kernel.probe() == Probe::Quiet)
}

/// Watches a new page, and starts a thread that maps another over it.
fn start_replacing(kernel: &Userfaultfd, returned: Arc<AtomicUsize>) -> Result<Arc<MmapRaw>, Unwatchable> {
    let page = MmapMut::map_anon(pages::base_size()).map_err(|_| Unwatchable::NoResources)?;
    let page = Arc::new(MmapRaw::from(page));
    let start = page.as_ptr().addr();
    first_byte(&page).store(1, Relaxed);
    kernel.watch(start..start + page.len()).map_err(Unwatchable::from_setup)?;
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
