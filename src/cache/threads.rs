//! Starting the monitor, and the two threads behind it.
//!
//! An `munmap` of watched memory waits until the *monitor* thread has moved its event into the journal. That
//! thread does nothing else. The *reaper* thread then has each cache deregister what went stale, and ends the
//! watches that no entry needs. It may allocate, free and unmap, and so wait for the monitor in its turn.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::journal::LOST;
use super::monitor::{Listener, Monitor, Opened};
use super::self_test;
use super::stats::Unwatchable;
use crate::attach::{self, IdleIn};
use crate::os::fork::{self, NoFork, Phase};
use crate::os::userfaultfd::Userfaultfd;
use crate::os::{Lock, back_off, mappings, thread};

static RUNNING: Lock<Option<&'static Monitor>> = Lock::new(None);

impl Monitor {
    /// The process's monitor, which is started if need be. A failure is not remembered, since its cause may pass.
    ///
    /// `is_asked_for` is the program's word that it puts no guard region in memory that it registers.
    pub(super) fn get(is_asked_for: bool) -> Result<&'static Self, Unwatchable> {
        let allow =
            |is_silent: bool| (is_asked_for || !is_silent).then_some(()).ok_or(Unwatchable::GuardRegions);
        fork::watch(fork::Layer::Cache, around_fork);
        attach::on_shortage(IdleIn::Caches, evict_idle_everywhere);
        let _no_fork = NoFork::new();
        let mut running = RUNNING.lock();
        if let Some(monitor) = *running
            && monitor.check().is_ok()
        {
            return allow(monitor.has_silent_guard_regions).map(|()| monitor);
        }
        let opened = open()?;
        allow(opened.has_silent_guard_regions)?;
        let monitor = Self::start(opened)?;
        *running = Some(monitor);
        Ok(monitor)
    }

    fn start(opened: Opened) -> Result<&'static Self, Unwatchable> {
        let monitor = Arc::new(Self::new(opened));
        let spawn = |name, work: fn(&Self)| {
            let monitor = monitor.clone();
            thread::spawn(name, move || work(&monitor)).map_err(|_| Unwatchable::NoResources)
        };
        spawn("rdma-heap-reap", Self::reap)?;
        let reaper = monitor.reaper.wait();
        // A thread allocates as it starts, so nothing may be watched until this one is past that.
        if let Err(reason) = spawn("rdma-heap-watch", Self::listen).and_then(|()| *monitor.listening.wait()) {
            // The reaper sees this, and ends.
            monitor.lost.store(true, Relaxed);
            reaper.unpark();
            return Err(reason);
        }
        // SAFETY: `into_raw` leaks one count of the `Arc`, so the monitor lives for ever.
        Ok(unsafe { &*Arc::into_raw(monitor) })
    }

    /// The monitor thread: moves each event from the kernel to the journal. It must not allocate, free or lock,
    /// because the thread whose event is next may hold any lock, `malloc`'s too.
    fn listen(&self) {
        let reaper = self.reaper.wait();
        // SAFETY: this thread only reads that descriptor, and prints nothing.
        let is_kept = unsafe { self.kernel.keep_for_this_thread() }.map_err(|_| Unwatchable::Forbidden);
        _ = self.listening.set(is_kept);
        // Even once the program has closed its descriptor, a child's copy may keep the watches in force.
        while is_kept.is_ok() {
            self.kernel.wait();
            self.journal.record(|| self.kernel.read().unwrap_or(Some(LOST)));
            reaper.unpark();
        }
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
        self.for_each_cache(|cache| cache.close_watched());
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
    let Some(monitor) = RUNNING.lock().filter(|monitor| monitor.process.is_current()) else { return };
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

/// Opens the descriptors, and checks that `/proc` and the probe work.
fn open() -> Result<Opened, Unwatchable> {
    let open = || Userfaultfd::open().map_err(Unwatchable::from_setup);
    let (kernel, witness) = (open()?, open()?);
    mappings::at((&raw const kernel).addr()).ok_or(Unwatchable::UnknownMapping)?;
    self_test::run(&kernel, &witness)?;
    let has_silent_guard_regions = self_test::has_silent_guard_regions(&kernel)?;
    Ok(Opened { kernel, witness, has_silent_guard_regions })
}

/// Whether a cache with default settings would watch memory in this process, and if not, why. Leaves nothing running.
pub(crate) fn check_watching() -> Result<(), Unwatchable> {
    let _no_fork = NoFork::new();
    if open()?.has_silent_guard_regions { Err(Unwatchable::GuardRegions) } else { Ok(()) }
}

/// A child has no watches and no threads. It starts a monitor of its own if it makes a cache.
fn around_fork(phase: Phase) {
    phase.hold_and(&RUNNING, |running| {
        if phase.is_child()
            && let Some(parents) = running.take()
        {
            for descriptor in [&parents.kernel, &parents.witness] {
                // SAFETY: the monitor is never dropped, and its caches refuse every call in a child.
                unsafe { descriptor.close_inherited() };
            }
        }
    });
}
