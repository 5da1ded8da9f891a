//! Readying a region's pages before a device pins them, after which they cannot be improved.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::os::limits;
use crate::os::memory::{self, Advice};
use crate::settings::Pages;
use crate::size::MIB;
use crate::space::Region;

/// What one thread faults in at a time. A range of fewer than four is not worth a second thread.
const SHARE: usize = 64 * MIB;
const MOST_THREADS: usize = 16;

/// Faults the region in, and makes huge what the kernel had to give as base pages: the kernel picks
/// one page size for a registration, so a single small page would slow all of it.
///
/// Failures are left for the device to meet, and for the count of huge bytes to show.
pub(crate) fn prepare(region: &Region) {
    if region.is_purgeable() {
        populate(region.range());
    }
    if region.pages() == Pages::Transparent {
        _ = memory::advise(region.range(), Advice::Collapse);
    }
    region.prefaulted.set(1);
}

/// Faults heap pages in, on several threads if there are many.
pub(crate) fn populate(range: Range<usize>) {
    let next = AtomicUsize::new(range.start);
    let work = || {
        let shares =
            std::iter::repeat_with(|| next.fetch_add(SHARE, Relaxed)).take_while(|&start| start < range.end);
        _ = shares.map(|start| start..range.end.min(start + SHARE)).try_for_each(memory::populate);
    };
    std::thread::scope(|scope| {
        for _ in 1..(range.len() / SHARE / 2).min(limits::cpus()).min(MOST_THREADS) {
            // The threads that do start share out the work of any that do not.
            _ = std::thread::Builder::new().name("rdma-heap-fault".into()).spawn_scoped(scope, work);
        }
        work();
    });
}
