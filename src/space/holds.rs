//! Keeping addresses out of use while another library has a key for them that has died.
//!
//! UCX keeps the keys that it is given until it hears that their pages have gone, and lets go of them only
//! some time later. Its hold keeps neither the pages nor the registration. But once that has ended, the
//! grains are *expired*: no block is put there until the last hold is dropped.

use std::ops::Range;

use super::{Entry, Space};
use crate::os::sync::Ordering::Relaxed;

/// The top bit of an entry's `holds`. The rest of the word counts them.
const EXPIRED: u32 = 1 << 31;

/// Stands for another library's key to some grains. Dropping it takes no lock and makes no system call, so a `munmap`
/// hook may do that.
pub struct Hold {
    space: &'static Space,
    grains: Range<usize>,
}

impl Entry {
    pub(super) fn is_held(&self) -> bool {
        self.holds.load(Relaxed) != 0
    }
}

// Relaxed: taking a hold and expiring it are ordered by the lock on the registration. A stale view of a
// drop only keeps the grain out of use a little longer.
impl Space {
    pub(crate) fn hold(&'static self, grains: Range<usize>) -> Hold {
        for entry in self.entries(grains.clone()) {
            entry.holds.fetch_add(1, Relaxed);
        }
        Hold { space: self, grains }
    }

    /// Whether any of the grains has a hold.
    pub(crate) fn is_held(&self, grains: Range<usize>) -> bool {
        self.entries(grains).any(Entry::is_held)
    }

    /// Expires those of the grains that are held, and returns whether there were any.
    pub(crate) fn expire(&self, grains: Range<usize>) -> bool {
        let mut any = false;
        for entry in self.entries(grains) {
            let expired = |holds| (holds != 0).then_some(holds | EXPIRED);
            any |= entry.holds.fetch_update(Relaxed, Relaxed, expired).is_ok();
        }
        any
    }

    pub(crate) fn is_expired(&self, grain: usize) -> bool {
        self.entries.get(grain).is_some_and(|entry| entry.holds.load(Relaxed) & EXPIRED != 0)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        for entry in self.space.entries(self.grains.clone()) {
            // The last hold takes `EXPIRED` with it.
            let one_fewer = |holds| Some(if holds & !EXPIRED == 1 { 0 } else { holds - 1 });
            _ = entry.holds.fetch_update(Relaxed, Relaxed, one_fewer);
        }
    }
}
