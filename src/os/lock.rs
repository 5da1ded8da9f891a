//! Locks that never allocate, are unlocked when zeroed, and can be held across `fork`.
//!
//! `std::sync::Mutex` promises none of the three.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use lock_api::{GuardSend, RawMutex};

use super::{Zeroable, futex};

/// A lock whose waiters sleep.
pub(crate) type Lock<T> = lock_api::Mutex<Sleeping, T>;

pub(crate) type Guard<'a, T> = lock_api::MutexGuard<'a, Sleeping, T>;

/// A lock for short, seldom contended work. Unlocking is a plain store.
pub(crate) type SpinLock<T> = lock_api::Mutex<Spinning, T>;

// SAFETY: a mutex is its raw lock and its value, and both raw locks are unlocked at zero.
unsafe impl<T: Zeroable> Zeroable for Lock<T> {}
// SAFETY: as above.
unsafe impl<T: Zeroable> Zeroable for SpinLock<T> {}

const SPINS: u32 = 64;

/// Waits a little, and longer as `attempt` grows. It ends in real sleep, so that a waiter of high
/// priority cannot starve the thread that it waits for.
pub(crate) fn back_off(attempt: &mut u32) {
    match *attempt {
        0..SPINS => std::hint::spin_loop(),
        SPINS..96 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_micros(50)),
    }
    *attempt = attempt.saturating_add(1);
}

pub(crate) struct Sleeping(AtomicU32);

const UNLOCKED: u32 = 0;
const LOCKED: u32 = 1;
const CONTENDED: u32 = 2;

impl Sleeping {
    #[cold]
    fn wait(&self) {
        for _ in 0..SPINS {
            if self.0.load(Relaxed) == UNLOCKED && self.try_lock() {
                return;
            }
            std::hint::spin_loop();
        }
        while self.0.swap(CONTENDED, Acquire) != UNLOCKED {
            futex::wait(&self.0, CONTENDED, None);
        }
    }
}

// SAFETY: only the thread that moves the word off `UNLOCKED` proceeds, with Acquire against the
// Release in `unlock`.
unsafe impl RawMutex for Sleeping {
    const INIT: Self = Self(AtomicU32::new(UNLOCKED));
    type GuardMarker = GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.0.compare_exchange(UNLOCKED, LOCKED, Acquire, Relaxed).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if self.0.swap(UNLOCKED, Release) == CONTENDED {
            futex::wake(&self.0, 1);
        }
    }
}

pub(crate) struct Spinning(AtomicBool);

impl Spinning {
    #[cold]
    fn wait(&self) {
        let mut attempt = 0;
        while self.0.load(Relaxed) || !self.try_lock() {
            back_off(&mut attempt);
        }
    }
}

// SAFETY: only the thread that raises the flag proceeds, with Acquire against the Release in `unlock`.
unsafe impl RawMutex for Spinning {
    const INIT: Self = Self(AtomicBool::new(false));
    type GuardMarker = GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        !self.0.swap(true, Acquire)
    }

    #[inline]
    unsafe fn unlock(&self) {
        self.0.store(false, Release);
    }
}
