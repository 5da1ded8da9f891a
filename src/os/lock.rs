//! Locks that never allocate, are unlocked when zeroed, and can be held across `fork`.
//!
//! `std::sync::Mutex` promises none of the three.
//!
//! Other libraries' fork handlers run while the forking thread holds every lock, and may allocate. So a
//! lock that is held for a fork lets that thread through, and stays held when it lets go.

use std::cell::Cell;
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

pub(crate) type SpinGuard<'a, T> = lock_api::MutexGuard<'a, Spinning, T>;

// SAFETY: a mutex is its raw lock and its value, and a `Sleeping` of zeros is `UNLOCKED`.
unsafe impl<T: Zeroable> Zeroable for Lock<T> {}
// SAFETY: a mutex is its raw lock and its value, and a `Spinning` of zeros is unlocked.
unsafe impl<T: Zeroable> Zeroable for SpinLock<T> {}

const SPINS: u32 = 64;

/// Tells the benchmark that `lock` has been taken. Only the benchmark sets `--cfg count_locks`.
#[inline(always)]
fn count<L>(_lock: &L) {
    #[cfg(count_locks)]
    {
        // SAFETY: benches/ours/src/bin/locks.rs defines it with this signature.
        unsafe extern "Rust" {
            safe fn rdma_heap_count_lock(address: usize);
        }
        rdma_heap_count_lock(std::ptr::from_ref(_lock).addr());
    }
}

thread_local! {
    /// Whether this thread is forking, and holds every lock.
    pub(super) static IS_FORKING: Cell<bool> = const { Cell::new(false) };
}

/// A lock that can be held across `fork`.
pub(crate) trait Forkable: RawMutex {
    /// Set while the forking thread holds the lock. Relaxed will do: only the holder writes it, and it is acted on
    /// only by the holder or the forking thread.
    fn held_for_fork(&self) -> &AtomicBool;

    /// Whether this thread holds the lock for a fork, and so must not wait for it.
    fn lets_this_thread_through(&self) -> bool {
        self.held_for_fork().load(Relaxed) && IS_FORKING.get()
    }
}

impl Forkable for Sleeping {
    fn held_for_fork(&self) -> &AtomicBool {
        &self.held_for_fork
    }
}

impl Forkable for Spinning {
    fn held_for_fork(&self) -> &AtomicBool {
        &self.held_for_fork
    }
}

/// Waits a little, and longer as `attempt` grows. It ends in real sleep, so that a waiter of high
/// priority cannot starve the thread that it waits for.
pub(crate) fn back_off(attempt: &mut u32) {
    match *attempt {
        0..SPINS => std::hint::spin_loop(),
        SPINS..96 => std::thread::yield_now(),
        _ => super::cancel::put_off(|| std::thread::sleep(Duration::from_micros(50))),
    }
    *attempt = attempt.saturating_add(1);
}

pub(crate) struct Sleeping {
    state: AtomicU32,
    held_for_fork: AtomicBool,
}

const UNLOCKED: u32 = 0;
const LOCKED: u32 = 1;
const CONTENDED: u32 = 2;

impl Sleeping {
    #[cold]
    fn wait(&self) {
        if self.lets_this_thread_through() {
            return;
        }
        for _ in 0..SPINS {
            // Relaxed: the load is only a hint, and `try_lock` acquires.
            if self.state.load(Relaxed) == UNLOCKED && self.try_lock() {
                return;
            }
            std::hint::spin_loop();
        }
        while self.state.swap(CONTENDED, Acquire) != UNLOCKED {
            futex::wait(&self.state, CONTENDED, None);
        }
        count(self);
    }
}

// SAFETY: only the thread that moves the word off `UNLOCKED` proceeds, with Acquire against the
// Release in `unlock`. The forking thread, which is let through, is that thread, and holds no guard.
unsafe impl RawMutex for Sleeping {
    const INIT: Self = Self { state: AtomicU32::new(UNLOCKED), held_for_fork: AtomicBool::new(false) };
    type GuardMarker = GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.state.compare_exchange(UNLOCKED, LOCKED, Acquire, Relaxed).inspect(|_| count(self)).is_ok()
    }

    #[inline]
    unsafe fn unlock(&self) {
        if !self.held_for_fork.load(Relaxed) && self.state.swap(UNLOCKED, Release) == CONTENDED {
            futex::wake(&self.state, 1);
        }
    }
}

/// Takes the lock, unless it stays held for longer than a short piece of work takes.
pub(crate) fn lock_soon<T>(lock: &SpinLock<T>) -> Option<SpinGuard<'_, T>> {
    (0..SPINS).find_map(|_| {
        std::hint::spin_loop();
        (!lock.is_locked()).then(|| lock.try_lock())?
    })
}

/// Calls `work` under the lock, or gives up if the lock is held. It makes no call, so a fast path that uses it needs
/// no stack frame. `work` must not unwind, or the lock stays held.
#[inline(always)]
pub(crate) fn if_unlocked<T, R>(lock: &SpinLock<T>, work: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
    let mut guard = std::mem::ManuallyDrop::new(lock.try_lock()?);
    let result = work(&mut guard);
    // SAFETY: the guard is never used or dropped again. The lock was free, so it is not held for a fork.
    unsafe { lock.raw() }.state.store(false, Release);
    result
}

pub(crate) struct Spinning {
    state: AtomicBool,
    held_for_fork: AtomicBool,
}

impl Spinning {
    #[cold]
    fn wait(&self) {
        if self.lets_this_thread_through() {
            return;
        }
        let mut attempt = 0;
        // Relaxed: the load is only a hint, and `try_lock` acquires.
        while self.is_locked() || !self.try_lock() {
            back_off(&mut attempt);
        }
    }
}

// SAFETY: only the thread that raises the flag proceeds, with Acquire against the Release in `unlock`.
// The forking thread, which is let through, is that thread, and holds no guard.
unsafe impl RawMutex for Spinning {
    const INIT: Self = Self { state: AtomicBool::new(false), held_for_fork: AtomicBool::new(false) };
    type GuardMarker = GuardSend;

    #[inline]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline]
    fn try_lock(&self) -> bool {
        let is_taken = !self.state.swap(true, Acquire);
        if is_taken {
            count(self);
        }
        is_taken
    }

    #[inline]
    unsafe fn unlock(&self) {
        if !self.held_for_fork.load(Relaxed) {
            self.state.store(false, Release);
        }
    }

    #[inline]
    fn is_locked(&self) -> bool {
        self.state.load(Relaxed)
    }
}
