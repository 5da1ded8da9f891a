//! How many idle grains a pool may keep when no upkeep thread runs.
//!
//! A program that frees memory for good should see it go at once. One whose use swings up and down
//! should not pay for a purge and a fault on every swing. So the allowance starts low, rises by each
//! purged grain that is wanted again, and fades when that stops. It never exceeds a small multiple of
//! the memory in use, because nothing runs later to trim it.

use crate::os::clock;
use crate::size::MIB;
use crate::space::GRAIN;

const LEAST: usize = 64 * MIB / GRAIN;

/// What has been learnt halves in this many seconds.
const HALF_LIFE: usize = 4;

/// All in grains.
#[derive(Default)]
pub(super) struct Allowance {
    /// Purged lately, and not wanted again yet.
    purged: usize,
    /// Purged, and then wanted again.
    regretted: usize,
    /// When the two last faded, in half-lives.
    period: usize,
}

impl Allowance {
    pub(super) fn note_purged(&mut self, grains: usize) {
        self.fade();
        self.purged += grains;
    }

    /// Grains without pages were handed out.
    #[inline]
    pub(super) fn note_fresh(&mut self, grains: usize) {
        let wanted_again = grains.min(self.purged);
        self.purged -= wanted_again;
        self.regretted += wanted_again;
    }

    /// The allowance of a pool with this many grains taken, and this many idle.
    #[inline]
    pub(super) fn grains(&mut self, taken: usize, idle: usize) -> usize {
        let least = LEAST.max(taken / 4);
        if idle > least {
            self.fade();
        }
        least + (2 * self.regretted).min(2 * taken)
    }

    fn fade(&mut self) {
        let period = clock::seconds() / HALF_LIFE;
        let halvings = period.wrapping_sub(std::mem::replace(&mut self.period, period)).min(63);
        self.purged >>= halvings;
        self.regretted >>= halvings;
    }
}
