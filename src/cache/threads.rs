//! Starting the monitor, and the two threads behind it.
//!
//! An `munmap` of watched memory waits until the *monitor* thread has moved its event into the journal. That
//! thread does nothing else. The *reaper* thread then has each cache deregister what went stale, and ends the
//! watches that no entry needs. It may allocate, free and unmap, and so wait for the monitor in its turn.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::journal::LOST;
use super::monitor::{Listener, Monitor};
use super::self_test;
use super::stats::Unwatchable;
use crate::attach::{self, IdleIn};
use crate::os::fork::{self, NoFork, Phase};
use crate::os::userfaultfd::Userfaultfd;
use crate::os::{Lock, back_off, mappings, notice, thread};

static RUNNING: Lock<Option<&'static Monitor>> = Lock::new(None);

impl Monitor {
    /// The process's monitor, which is started if need be. A failure is not remembered, since its cause may pass.
    pub(super) fn get() -> Result<&'static Self, Unwatchable> {
        fork::watch(fork::Layer::Cache, around_fork);
        attach::on_shortage(IdleIn::Caches, evict_idle_everywhere);
        let _no_fork = NoFork::new();
        let mut running = RUNNING.lock();
        if let Some(monitor) = *running
            && monitor.check().is_ok()
        {
            return Ok(monitor);
        }
        let monitor = Self::start()?;
        *running = Some(monitor);
        Ok(monitor)
    }

    fn start() -> Result<&'static Self, Unwatchable> {
        let monitor = Arc::new(Self::new(open()?));
        let spawn = |name, work: fn(&Self)| {
            let monitor = monitor.clone();
            thread::spawn(name, move || work(&monitor)).map_err(|_| Unwatchable::NoResources)
        };
        spawn("rdma-heap-reap", Self::reap)?;
        let reaper = monitor.reaper.wait();
        if let Err(reason) = spawn("rdma-heap-watch", Self::listen) {
            // The reaper sees this, and ends.
            monitor.lost.store(true, Relaxed);
            reaper.unpark();
            return Err(reason);
        }
        // A thread allocates as it starts, so nothing may be watched until this one is past that.
        // Acquire: pairs with `listen`, so its start-up comes before our first watch.
        let mut attempt = 0;
        while !monitor.listening.load(Acquire) {
            back_off(&mut attempt);
        }
        // SAFETY: `into_raw` leaks one count of the `Arc`, so the monitor lives for ever.
        Ok(unsafe { &*Arc::into_raw(monitor) })
    }

    /// The monitor thread: moves each event from the kernel to the journal. It must not allocate, free or lock,
    /// because the thread whose event is next may hold any lock, `malloc`'s too.
    fn listen(&self) {
        let reaper = self.reaper.wait();
        self.listening.store(true, Release);
        while self.check().is_ok() {
            self.kernel.wait();
            self.journal.record(|| match self.kernel.read() {
                Ok(event) => event,
                Err(_) => {
                    self.lost.store(true, Relaxed);
                    Some(LOST)
                }
            });
            reaper.unpark();
        }
        notice::once!(Other, "the registration cache has stopped watching: {}", Unwatchable::Closed);
    }

    /// The reaper thread: has the caches apply new events, and ends the watches that nothing needs.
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
        let subscribers = self.subscribers.lock().clone();
        for subscriber in subscribers {
            if let Some(cache) = &*subscriber.lock() {
                // One device's panic has been printed, and must not stop us for the others.
                _ = panic::catch_unwind(AssertUnwindSafe(|| call(&**cache)));
            }
        }
    }
}

/// Has every cache deregister its idle entries. Only one that watches has any.
fn evict_idle_everywhere() {
    /// A few milliseconds. The thread that is in a cache may be this one, inside a device's call.
    const ATTEMPTS: u32 = 200;
    let Some(monitor) = *RUNNING.lock() else { return };
    let subscribers = monitor.subscribers.lock().clone();
    for subscriber in subscribers {
        let mut attempt = 0;
        while attempt < ATTEMPTS {
            if let Some(subscriber) = subscriber.try_lock() {
                if let Some(cache) = &*subscriber {
                    cache.evict_idle();
                }
                break;
            }
            back_off(&mut attempt);
        }
    }
}

/// Opens a userfaultfd, and checks that `/proc` and the probe work.
fn open() -> Result<Userfaultfd, Unwatchable> {
    let kernel = Userfaultfd::open().map_err(Unwatchable::from_setup)?;
    mappings::at((&raw const kernel).addr()).ok_or(Unwatchable::UnknownMapping)?;
    self_test::run(&kernel)?;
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
        if phase.is_child()
            && let Some(parents) = running.take()
            && parents.check().is_ok()
        {
            // SAFETY: the monitor is never dropped, and its caches refuse every call in a child.
            unsafe { parents.kernel.close_inherited() };
        }
    });
}
