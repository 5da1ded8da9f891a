//! Readying pages before a device pins them, after which they cannot be improved.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::os::limits;
use crate::os::memory::{self, Advice};
use crate::settings::Pages;
use crate::size::MIB;
use crate::space::GRAIN;

/// What one thread faults in at a time. A range of fewer than four is not worth a second thread.
const SHARE: usize = 64 * MIB;
const MOST_THREADS: usize = 16;

/// The kernel holds up every `mmap` for the length of one call, and with it the heap's growth.
const STEP: usize = GRAIN;

/// Faults the range in, and makes huge what the kernel had to give as base pages: the kernel picks
/// one page size for a registration, so a single small page would slow all of it.
///
/// Failures are left for the device to meet, and for the count of huge bytes to show.
pub(crate) fn prepare(range: Range<usize>, pages: impl Iterator<Item = Pages>) {
    populate(range.clone());
    for (start, _) in range.step_by(GRAIN).zip(pages).filter(|(_, pages)| *pages == Pages::Transparent) {
        _ = memory::advise(start..start + GRAIN, Advice::Collapse);
    }
}

/// Faults heap pages in, on several threads if there are many.
pub(crate) fn populate(range: Range<usize>) {
    let next = AtomicUsize::new(range.start);
    let work = || {
        loop {
            // Relaxed: the counter only deals out shares.
            let share = next.fetch_add(SHARE, Relaxed);
            if share >= range.end {
                return;
            }
            for start in (share..range.end.min(share + SHARE)).step_by(STEP) {
                if memory::populate(start..range.end.min(start + STEP)).is_err() {
                    return;
                }
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..(range.len() / SHARE / 2).min(limits::cpus()).min(MOST_THREADS) {
            // The threads that do start share out the work of any that do not.
            _ = std::thread::Builder::new().name("rdma-heap-fault".into()).spawn_scoped(scope, work);
        }
        work();
    });
}
