//! The rule that keeps keys fresh: a region's pages are dropped only while nothing has them pinned.

use crate::os::sync::Ordering::{Acquire, Relaxed, Release};
use crate::os::sync::{AtomicU32, back_off};

/// The region has pages, and is not on its way out.
const OPEN: u32 = 1 << 31;
/// Its pages are being dropped or added to.
const EXCLUDED: u32 = 1 << 30;
const COUNT: u32 = EXCLUDED - 1;

/// Closed when zeroed.
#[derive(Default)]
pub(crate) struct Pins(AtomicU32);

impl Pins {
    pub(crate) fn open(&self) {
        // Release: whoever pins the region sees its range and its pages.
        self.0.store(OPEN, Release);
    }

    pub(crate) fn is_open(&self) -> bool {
        self.0.load(Acquire) & OPEN != 0
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.0.load(Relaxed) & COUNT != 0
    }

    /// Waits out any purge. Fails if the region is closed, or has all the pins that it can count.
    pub(crate) fn pin(&self) -> bool {
        let mut attempt = 0;
        let pinned = |now| (now & (OPEN | EXCLUDED) == OPEN && now & COUNT != COUNT).then(|| now + 1);
        loop {
            // Acquire: the purge that came before is over.
            match self.0.fetch_update(Acquire, Relaxed, pinned) {
                Ok(_) => return true,
                Err(now) if now & EXCLUDED != 0 => back_off(&mut attempt),
                Err(_) => return false,
            }
        }
    }

    /// Returns whether it was the last.
    pub(crate) fn unpin(&self) -> bool {
        // Release: the deregistration comes before any purge.
        self.0.fetch_sub(1, Release) & COUNT == 1
    }

    /// Keeps pins off for a while, if there are none now.
    pub(crate) fn exclude(&self) -> Option<Exclusion<'_>> {
        self.if_free(|now| now | EXCLUDED).then(|| Exclusion(self))
    }

    /// Keeps pins off for good, if there are none now.
    pub(crate) fn close(&self) -> bool {
        self.if_free(|_| 0)
    }

    fn if_free(&self, change: impl Fn(u32) -> u32) -> bool {
        self.0.fetch_update(Acquire, Relaxed, |now| (now == OPEN).then(|| change(now))).is_ok()
    }

    /// In a forked child, whose pages are copies that no device has pinned.
    pub(crate) fn forget_all(&self) {
        self.0.fetch_and(!COUNT, Relaxed);
    }
}

pub(crate) struct Exclusion<'a>(&'a Pins);

impl Drop for Exclusion<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_and(!EXCLUDED, Release);
    }
}
