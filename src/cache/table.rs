//! The part of a cache that a hit reads, with no lock.
//!
//! It is changed only under the lock in `entries`. A look-up that races with a change may overlook an entry, but
//! never gets a hold on one that does not serve it.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::directory::Directory;
use super::entry::{EntriesByNumber, Entry, EntryHold, Scope};
use super::monitor::Monitor;

/// The most that idle registrations may add up to.
#[derive(Clone, Copy)]
pub(super) struct Caps {
    pub(super) entries: usize,
    pub(super) bytes: usize,
}

pub(super) struct Table<K> {
    pub(super) monitor: Option<&'static Monitor>,
    pub(super) caps: Caps,
    pub(super) entries: EntriesByNumber<K>,
    pub(super) directory: Directory<Entry<K>>,
    /// The journal's events before this one have been applied.
    pub(super) applied: AtomicU64,
    clock: Clock,
}

/// It is written often, so it is kept away from the cache lines that every hit reads.
#[repr(align(128))]
struct Clock(AtomicU64);

impl<K: Copy + Default> Table<K> {
    pub(super) fn new(monitor: Option<&'static Monitor>, caps: Caps) -> Self {
        Self {
            monitor,
            caps,
            entries: EntriesByNumber::new(),
            directory: Directory::new(),
            applied: monitor.map_or(0, |monitor| monitor.journal.head()).into(),
            clock: Clock(AtomicU64::new(0)),
        }
    }

    /// Takes a hold on an entry that serves `wanted` and needs no proof.
    #[inline(always)]
    pub(super) fn find_anchored(&self, wanted: &Scope) -> Option<EntryHold<K>> {
        self.find(wanted, |entry| !entry.is_watched())
    }

    /// Takes a hold on any entry that serves `wanted`. A watched one must be proved fresh first, and
    /// `fresh` keeps that verdict, so that a call probes at most once.
    pub(super) fn find_any(&self, wanted: &Scope, fresh: &mut Option<bool>) -> Option<EntryHold<K>> {
        let mut proved = || *fresh.get_or_insert_with(|| self.is_fresh(&wanted.range));
        let hold =
            self.find(wanted, |entry| !entry.is_watched() || entry.is_on_gpu.get() == 0 && proved())?;
        hold.entry().used.set(self.tick());
        Some(hold)
    }

    #[inline(always)]
    pub(super) fn find(
        &self,
        wanted: &Scope,
        mut usable: impl FnMut(&Entry<K>) -> bool,
    ) -> Option<EntryHold<K>> {
        let taken = self.directory.find(&wanted.range, |entry| {
            // SAFETY: the directory has only our entries, which last as long as we do.
            unsafe { entry.as_ref() }.take_if(|entry| entry.scope().covers(wanted) && usable(entry))
        });
        // SAFETY: `take_if` took the hold that is handed over. It goes into a guard, which keeps this table alive.
        taken.map(|entry| unsafe { EntryHold::new(entry, false) })
    }

    /// Whether a watched entry that is still open after this call has the pages that are now in `range`.
    fn is_fresh(&self, range: &Range<usize>) -> bool {
        self.monitor.is_some_and(|monitor| {
            // Acquire: the entries that the applied events touched are closed.
            let untouched = |head| !monitor.journal.touches(self.applied.load(Acquire)..head, range);
            // The first look only spares an entry that is known to be stale the wait.
            untouched(monitor.journal.head()) && monitor.complete_head(range).is_some_and(untouched)
        })
    }

    /// Advances the clock, and gives the time. Relaxed: it only orders entries for eviction.
    pub(super) fn tick(&self) -> u64 {
        self.clock.0.fetch_add(1, Relaxed)
    }
}
