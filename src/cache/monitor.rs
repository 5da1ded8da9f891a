//! The process's one userfaultfd, what it watches, and the caches that listen to it.
//!
//! A mapping can have one watcher, so all caches share it. It is never closed, and a monitor that has started is
//! never dropped.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Instant;

use super::journal::Journal;
use super::probe::Prober;
use super::ranges::{Ranges, overlap};
use super::splits::Splits;
use super::stats::Unwatchable;
use crate::os::Lock;
use crate::os::fork::Process;
use crate::os::userfaultfd::Userfaultfd;

/// A cache, whatever its device.
pub(super) trait Listener: Send + Sync {
    /// Applies the journal's new events.
    fn catch_up(&self);

    /// Closes every watched entry, so that no mapping needs its watch.
    fn close_watched(&self);

    /// Deregisters every idle entry.
    fn evict_idle(&self);
}

/// One cache's place on the monitor's list. It is locked while the reaper is in the cache.
type Subscriber = Arc<Lock<Option<Arc<dyn Listener>>>>;

pub(super) struct Monitor {
    pub(super) kernel: Userfaultfd,
    pub(super) journal: Journal,
    pub(super) watches: Lock<Watches>,
    pub(super) process: Process,
    prober: Prober,
    pub(super) subscribers: Lock<Vec<Subscriber>>,
    pub(super) reaper: OnceLock<Thread>,
    /// The monitor thread has started up, and will allocate no more.
    pub(super) listening: AtomicBool,
    /// The descriptor is of no more use. Relaxed: a hit never reads it, so no entry's freshness rests on it.
    pub(super) lost: AtomicBool,
}

/// What the process watches, and who needs it to.
pub(super) struct Watches {
    /// How many leases there are on each start and end.
    pub(super) leases: BTreeMap<(usize, usize), usize>,
    /// Mappings that were watched as of some event of the journal, newest first. Before Linux 6.11, asking
    /// the kernel about one mapping means reading about all those below it.
    pub(super) recent: VecDeque<(Range<usize>, u64)>,
    /// Where to look for watches to end. It trails the kernel, so no entry's freshness may rest on it.
    pub(super) watched: Ranges,
    /// The journal's events before this one have been applied to `watched`.
    pub(super) applied: u64,
    /// Events were lost, so `watched` may have addresses that are another userfaultfd's by now.
    pub(super) lost_events: bool,
    /// Since when some watch may have had no lease.
    pub(super) unneeded_since: Option<Instant>,
    pub(super) splits: Splits,
}

impl Watches {
    fn new() -> Self {
        Self {
            leases: BTreeMap::new(),
            recent: VecDeque::new(),
            watched: Ranges::default(),
            applied: 0,
            lost_events: false,
            unneeded_since: None,
            splits: Splits::new(),
        }
    }

    /// Drops what `recent` says about these addresses.
    pub(super) fn forget(&mut self, range: &Range<usize>) {
        self.recent.retain(|(mapping, _)| !overlap(mapping, range));
    }
}

impl Monitor {
    /// One whose threads have yet to be started.
    pub(super) fn new(kernel: Userfaultfd) -> Self {
        Self {
            kernel,
            journal: Journal::new(),
            watches: Lock::new(Watches::new()),
            process: Process::current(),
            prober: Prober::default(),
            subscribers: Lock::default(),
            reaper: OnceLock::new(),
            listening: false.into(),
            lost: false.into(),
        }
    }

    /// Fails if the program has closed the descriptor.
    pub(super) fn check(&self) -> Result<&Self, Unwatchable> {
        if self.lost.load(Relaxed) { Err(Unwatchable::Closed) } else { Ok(self) }
    }

    pub(super) fn wake_reaper(&self) {
        self.reaper.wait().unpark();
    }

    /// A head of the journal that counts every change so far, or `None` if changes were under way for as
    /// long as it is worth waiting.
    #[inline]
    pub(super) fn complete_head(&self) -> Option<u64> {
        if !self.prober.finds_quiet(|| self.kernel.probe()) {
            return None;
        }
        Some(self.journal.settled_head())
    }

    /// Like [`complete_head`](Self::complete_head), but waits only so that other calls' waits can end.
    pub(super) fn complete_head_for_a_miss(&self) -> Option<u64> {
        if !self.prober.finds_quiet_with_others(|| self.kernel.probe()) {
            return None;
        }
        Some(self.journal.settled_head())
    }

    /// Has the reaper look after a cache, until the result is dropped.
    pub(super) fn subscribe(&'static self, cache: Arc<dyn Listener>) -> Subscription {
        let subscriber = Arc::new(Lock::new(Some(cache)));
        self.subscribers.lock().push(subscriber.clone());
        Subscription { monitor: self, subscriber }
    }
}

/// Dropping it waits for the reaper to leave the cache, which is then never the one to drop it.
pub(super) struct Subscription {
    monitor: &'static Monitor,
    subscriber: Subscriber,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.monitor.subscribers.lock().retain(|subscriber| !Arc::ptr_eq(subscriber, &self.subscriber));
        self.subscriber.lock().take();
    }
}
