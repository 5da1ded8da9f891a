//! Choosing the blocks that a profile records.
//!
//! Every byte that is allocated has the same chance, so the gaps between chosen bytes are exponential. A block is
//! sampled if it has one, whatever came before it. That is the model by which `pprof` scales a profile up.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::map::spread;
use crate::os::{clock, thread};

/// The mean gap, in bytes.
static RATE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static RANDOM: Cell<usize> = const { Cell::new(0) };
    static COUNTDOWN: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn set_rate(bytes: usize) {
    RATE.store(bytes, Relaxed);
}

pub(super) fn rate() -> usize {
    RATE.load(Relaxed)
}

/// The bytes up to and including the next chosen one.
fn gap() -> usize {
    if RANDOM.get() == 0 {
        RANDOM.set(spread(thread::Id::current().0 as usize) ^ clock::millis() as usize);
    }
    RANDOM.set(RANDOM.get().wrapping_add(0xA076_1D64_78BD_642F));
    let bits = spread(spread(RANDOM.get()) ^ RANDOM.get()) >> 11;
    let uniform = (bits + 1) as f64 / (1u64 << 53) as f64;
    match rate() {
        // `pprof` takes a rate of 1 to mean every block.
        1 => 1,
        rate => ((-libm::log(uniform) * rate as f64) as usize).saturating_add(1),
    }
}

/// Counts a block of `size` bytes off `countdown`, which is 0 before its first use. Returns what is left of it,
/// and whether the block is sampled.
pub(crate) fn count_down(countdown: usize, size: usize) -> (usize, bool) {
    let countdown = if countdown == 0 { gap() } else { countdown };
    if size < countdown { (countdown - size, false) } else { (gap(), true) }
}

/// Whether to sample a block, for a caller with no countdown of its own.
pub(crate) fn is_due(size: usize) -> bool {
    let (left, is_due) = count_down(COUNTDOWN.get(), size);
    COUNTDOWN.set(left);
    is_due
}

/// The bytes that one sample of this size stands for.
pub(super) fn weight(size: usize) -> usize {
    // The bound keeps `expm1` from raising a floating-point flag, which Fortran would report.
    let chance = -libm::expm1(-(size as f64 / rate() as f64).min(30.0));
    (size as f64 / chance) as usize
}
