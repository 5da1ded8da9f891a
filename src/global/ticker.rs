//! When a thread looks at the clock: often if its calls are far apart, and seldom if they are not.
//!
//! Every allocation from the stacks counts its bytes off one countdown, and takes the slow path when that runs out. So
//! even a thread that never misses shows that it is alive, and makes the rounds of maintenance if no upkeep thread does.
//! A heap profile uses the same countdown for its samples.

use std::cell::Cell;

use crate::os::clock;

/// The most allocations from the stacks, and the most slow paths, between two looks.
const LONGEST_GAP: usize = 256;
const MOST_SLOW_CALLS: usize = 16;

/// Or a trickle of small blocks could go unseen for long after a burst of large ones.
const LONGEST_COUNTDOWN: usize = 512 << 10;

/// It looks at once when zeroed.
#[repr(C)]
pub(super) struct Ticker {
    /// An allocation of this many bytes or more takes the slow path.
    pub(super) countdown: Cell<usize>,
    slow_calls_left: Cell<usize>,
    /// The calls between two looks. It doubles for as long as the clock stands still.
    gap: Cell<usize>,
    last_look: Cell<u64>,
}

impl Ticker {
    /// Counts a slow path. Returns the time, if it has looked.
    #[inline(always)]
    pub(super) fn count_call(&self) -> Option<u64> {
        let Some(left) = self.slow_calls_left.get().checked_sub(1) else { return Some(self.look()) };
        self.slow_calls_left.set(left);
        None
    }

    /// Counts a small allocation that the fast path has turned away.
    #[inline]
    pub(super) fn count_small(&self, size: usize) -> Option<u64> {
        if size < self.countdown.get() {
            return self.count_call();
        }
        let now = self.look();
        self.countdown.set((self.gap.get() * size).min(LONGEST_COUNTDOWN) + 1);
        Some(now)
    }

    fn look(&self) -> u64 {
        let now = clock::millis();
        self.gap.set(if self.last_look.replace(now) == now {
            (2 * self.gap.get()).clamp(1, LONGEST_GAP)
        } else {
            1
        });
        self.slow_calls_left.set(self.gap.get().min(MOST_SLOW_CALLS) - 1);
        now
    }
}
