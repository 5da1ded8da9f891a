//! The process's one userfaultfd, and the two threads behind it.
//!
//! A mapping can have one watcher, so all caches share it. It is never closed. An `munmap` of watched
//! memory waits until the *monitor* thread has moved its event into the journal. That thread does nothing
//! else. The *reaper* thread then has each cache deregister what went stale, and ends the watches that no
//! entry needs. It may allocate, free and unmap, and so wait for the monitor in its turn.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use super::journal::{Journal, LOST};
use super::probe::Prober;
use super::watch::Watches;
use super::{Unwatchable, trial};
use crate::attach::{self, IdleIn};
use crate::os::fork::{self, NoFork, Phase, Process};
use crate::os::userfaultfd::Userfaultfd;
use crate::os::{Lock, back_off, mappings, notice, thread};

/// A cache, whatever its device.
pub(super) trait Listener: Send + Sync {
    /// Applies the journal's new events.
    fn catch_up(&self);

    /// Closes every watched entry, so that no mapping needs its watch.
    fn close_watched(&self);

    /// Deregisters every idle entry.
    fn evict_idle(&self);
}

/// Locked while the reaper is in the cache.
type Seat = Arc<Lock<Option<Arc<dyn Listener>>>>;

pub(super) struct Monitor {
    pub(super) kernel: Userfaultfd,
    pub(super) journal: Journal,
    pub(super) watches: Lock<Watches>,
    pub(super) process: Process,
    prober: Prober,
    seats: Lock<Vec<Seat>>,
    reaper: OnceLock<Thread>,
    listening: AtomicBool,
    lost: AtomicBool,
}

static RUNNING: Lock<Option<&'static Monitor>> = Lock::new(None);

impl Monitor {
    /// Starts it if need be. A failure is not remembered, since its cause may pass.
    pub(super) fn get() -> Result<&'static Self, Unwatchable> {
        fork::watch(fork::Layer::Cache, around_fork);
        attach::on_shortage(IdleIn::Caches, evict_idle_everywhere);
        let _no_fork = NoFork::new();
        let mut running = RUNNING.lock();
        let monitor = running.and_then(|monitor| monitor.check().ok()).map_or_else(Self::start, Ok)?;
        *running = Some(monitor);
        Ok(monitor)
    }

    fn start() -> Result<&'static Self, Unwatchable> {
        let kernel = open()?;
        let monitor = Arc::new(Self {
            kernel,
            journal: Journal::new(),
            watches: Lock::new(Watches::new()),
            process: Process::current(),
            prober: Prober::default(),
            seats: Lock::default(),
            reaper: OnceLock::new(),
            listening: false.into(),
            lost: false.into(),
        });
        let spawn = |name, work: fn(&Self)| {
            let monitor = monitor.clone();
            thread::spawn(name, move || work(&monitor)).map_err(|_| Unwatchable::NoResources)
        };
        spawn("rdma-heap-reap", Self::reap)?;
        let reaper = monitor.reaper.wait();
        spawn("rdma-heap-watch", Self::listen).inspect_err(|_| {
            monitor.lost.store(true, Relaxed);
            reaper.unpark();
        })?;
        // A thread allocates as it starts, so nothing may be watched until this one is past that.
        let mut attempt = 0;
        while !monitor.listening.load(Acquire) {
            back_off(&mut attempt);
        }
        // SAFETY: this share of it is never dropped.
        Ok(unsafe { &*Arc::into_raw(monitor) })
    }

    /// Fails if the program has closed the descriptor.
    pub(super) fn check(&self) -> Result<&Self, Unwatchable> {
        if self.lost.load(Relaxed) { Err(Unwatchable::Closed) } else { Ok(self) }
    }

    /// Must not allocate, free or lock: the thread whose event is next may hold any lock, `malloc`'s too.
    fn listen(&self) {
        let reaper = self.reaper.wait();
        self.listening.store(true, Release);
        while self.check().is_ok() {
            self.kernel.wait();
            self.journal.record(|| {
                self.kernel.read().unwrap_or_else(|_| {
                    self.lost.store(true, Relaxed);
                    Some(LOST)
                })
            });
            reaper.unpark();
        }
        notice::once!(Other, "the registration cache has stopped watching: {}", Unwatchable::Closed);
    }

    fn reap(&self) {
        _ = self.reaper.set(std::thread::current());
        let mut next_sweep = None;
        while self.check().is_ok() {
            match next_sweep {
                Some(delay) => std::thread::park_timeout(delay),
                None => std::thread::park(),
            }
            self.for_each_cache(|cache| cache.catch_up());
            next_sweep = self.sweep_if_due();
            if self.must_stop_watching() {
                self.for_each_cache(|cache| cache.close_watched());
                self.sweep();
            }
        }
    }

    fn for_each_cache(&self, call: fn(&dyn Listener)) {
        let seats = self.seats.lock().clone();
        for seat in seats {
            if let Some(cache) = &*seat.lock() {
                // One device's panic has been printed, and must not stop us for the others.
                _ = panic::catch_unwind(AssertUnwindSafe(|| call(&**cache)));
            }
        }
    }

    pub(super) fn wake_reaper(&self) {
        self.reaper.wait().unpark();
    }

    /// A head of the journal that counts every change so far, or `None` if changes were under way for as
    /// long as it is worth waiting.
    #[inline]
    pub(super) fn complete_head(&self) -> Option<u64> {
        self.prober.finds_quiet(|| self.kernel.probe()).then(|| self.journal.settled_head())
    }

    /// Like [`complete_head`](Self::complete_head), but waits only so that other calls' waits can end.
    pub(super) fn complete_head_for_a_miss(&self) -> Option<u64> {
        self.prober.finds_quiet_with_others(|| self.kernel.probe()).then(|| self.journal.settled_head())
    }

    pub(super) fn subscribe(&'static self, cache: Arc<dyn Listener>) -> Subscription {
        let seat = Arc::new(Lock::new(Some(cache)));
        self.seats.lock().push(seat.clone());
        Subscription { monitor: self, seat }
    }
}

/// Dropping it waits for the reaper to leave the cache, which is then never the one to drop it.
pub(super) struct Subscription {
    monitor: &'static Monitor,
    seat: Seat,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.monitor.seats.lock().retain(|seat| !Arc::ptr_eq(seat, &self.seat));
        self.seat.lock().take();
    }
}

/// Only a cache that watches has idle entries.
fn evict_idle_everywhere() {
    /// A few milliseconds. The thread that is in a cache may be this one, inside a device's call.
    const ATTEMPTS: u32 = 200;
    let Some(monitor) = *RUNNING.lock() else { return };
    let seats = monitor.seats.lock().clone();
    for seat in seats {
        let mut attempt = 0;
        while attempt < ATTEMPTS {
            if let Some(seat) = seat.try_lock() {
                seat.iter().for_each(|cache| cache.evict_idle());
                break;
            }
            back_off(&mut attempt);
        }
    }
}

fn open() -> Result<Userfaultfd, Unwatchable> {
    let kernel = Userfaultfd::open().map_err(Unwatchable::from_setup)?;
    mappings::at((&raw const kernel).addr()).ok_or(Unwatchable::UnknownMapping)?;
    trial::run(&kernel)?;
    Ok(kernel)
}

/// Whether a cache could watch memory in this process, and if not, why. Leaves nothing running.
pub(crate) fn check_watching() -> Result<(), Unwatchable> {
    let _no_fork = NoFork::new();
    open().map(drop)
}

/// A child has no watches and no threads. It starts a monitor of its own if it makes a cache.
fn around_fork(phase: Phase) {
    phase.hold_and(&RUNNING, |running| {
        if let Some(parents) = running.take_if(|_| phase.is_child()).filter(|parents| parents.check().is_ok())
        {
            // SAFETY: the monitor is never dropped, and its caches refuse every call in a child.
            unsafe { parents.kernel.close_inherited() };
        }
    });
}
