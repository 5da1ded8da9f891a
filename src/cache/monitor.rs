//! The process's one userfaultfd, what it watches, and the caches that listen to it.
//!
//! A mapping can have one watcher, so all caches share it. We never close it, and a monitor that has started is
//! never dropped. If the program closes it, the monitor thread goes on reading its own copy, and nothing more is watched.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Instant;

use super::journal::{Journal, LOST};
use super::probe::Prober;
use super::ranges::{Ranges, overlap};
use super::splits::Splits;
use super::stats::Unwatchable;
use crate::os::fork::Process;
use crate::os::userfaultfd::{Change, Event, Probe, Userfaultfd};
use crate::os::{Lock, notice};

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

/// Descriptors that have passed the self-test.
pub(super) struct Opened {
    pub(super) kernel: Userfaultfd,
    pub(super) witness: Userfaultfd,
    pub(super) has_silent_guard_regions: bool,
}

pub(super) struct Monitor {
    pub(super) kernel: Userfaultfd,
    /// It watches nothing, and so can say what is watched even during a change.
    pub(super) witness: Userfaultfd,
    pub(super) has_silent_guard_regions: bool,
    pub(super) journal: Journal,
    pub(super) watches: Lock<Watches>,
    pub(super) process: Process,
    prober: Prober,
    pub(super) subscribers: Lock<Vec<Subscriber>>,
    pub(super) reaper: OnceLock<Thread>,
    /// Whether the monitor thread could start up. Once this is set, it allocates no more.
    pub(super) listening: OnceLock<Result<(), Unwatchable>>,
    /// The descriptors are of no more use. Relaxed: a hit never reads it, so no entry's freshness rests on it.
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
    pub(super) fn new(Opened { kernel, witness, has_silent_guard_regions }: Opened) -> Self {
        Self {
            kernel,
            witness,
            has_silent_guard_regions,
            journal: Journal::new(),
            watches: Lock::new(Watches::new()),
            process: Process::current(),
            prober: Prober::default(),
            subscribers: Lock::default(),
            reaper: OnceLock::new(),
            listening: OnceLock::new(),
            lost: false.into(),
        }
    }

    /// Fails in a child, whose copies of the descriptors act on its parent's memory, and if the program has closed
    /// either of them. Call it before any request that changes something.
    pub(super) fn check(&self) -> Result<&Self, Unwatchable> {
        if !self.process.is_current() {
            return Err(Unwatchable::Forked);
        }
        if !self.lost.load(Relaxed) && self.kernel.is_ours() && self.witness.is_ours() {
            return Ok(self);
        }
        if !self.lost.swap(true, Relaxed) {
            notice::once!(Other, "the registration cache has stopped watching: {}", Unwatchable::Closed);
            self.report_loss(LOST.range);
        }
        Err(Unwatchable::Closed)
    }

    pub(super) fn wake_reaper(&self) {
        self.reaper.wait().unpark();
    }

    /// Makes up for an event that the kernel did not send. `shmat(SHM_REMAP)` replaces a watched mapping with none.
    pub(super) fn report_loss(&self, range: Range<usize>) {
        self.journal.record(|| Some(Event { range, change: Change::Discarded }));
        self.wake_reaper();
    }

    /// A head of the journal that counts every change to `range` so far, or `None` if changes were under way for as
    /// long as it is worth waiting.
    #[inline]
    pub(super) fn complete_head(&self, range: &Range<usize>) -> Option<u64> {
        let mut is_watched = false;
        if !self.prober.finds_quiet(|| self.probe(range, &mut is_watched)) {
            return None;
        }
        if !is_watched && !self.witness.finds_watched(range) {
            self.report_loss(range.clone());
        }
        Some(self.journal.settled_head())
    }

    /// Like [`complete_head`](Self::complete_head), but waits only so that other calls' waits can end, and gives
    /// `None` unless it finds the range watched.
    pub(super) fn complete_head_for_a_miss(&self, range: &Range<usize>) -> Option<u64> {
        let mut is_watched = false;
        let is_quiet = self.prober.finds_quiet_with_others(|| self.probe(range, &mut is_watched));
        (is_quiet && is_watched).then(|| self.journal.settled_head())
    }

    #[inline]
    fn probe(&self, range: &Range<usize>, is_watched: &mut bool) -> Probe {
        let answer = self.kernel.probe(range);
        *is_watched = answer == Probe::Quiet { is_watched: true };
        answer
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
