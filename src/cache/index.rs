//! What a cache keeps under its lock: each entry's registration, and the entries in order of address and of use.
//!
//! An entry is in the directory and in `by_address` exactly while it is open. The watched ones
//! among those are also in `by_use`, have a lease or a GPU's identity, and never add up to more than the caps.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::directory::level;
use super::entry::{EntryHold, Scope};
use super::ranges::overlap;
use super::stats::CacheStats;
use super::table::Table;
use super::watch::Lease;
use crate::device::{Access, Device, Identity};
use crate::registrar::Registration;

/// The held entries that a miss steps over in search of an idle one, before it gives up on being kept.
const HELD_TO_SKIP: usize = 64;

/// Whether a new entry may serve later calls, and why.
pub(super) enum Reuse {
    /// The monitor watches its pages.
    Watched(Lease),
    /// It is of a GPU's memory, and serves callers whose memory has this identity.
    Identified(Identity),
    /// Its first holder promises that the pages stay until that hold ends, even if it never does.
    Anchored,
    /// It may not. A borrow is no such promise, because it ends when a guard is forgotten.
    Never,
}

/// What an entry owns.
struct Record<D: Device> {
    registration: Registration<D>,
    /// Its place in `by_use`, which hits do not update: the entry's own time may be later.
    queued: u64,
    /// Keeps its pages watched while it is open.
    lease: Option<Lease>,
    identity: Option<Identity>,
}

pub(super) struct Index<D: Device> {
    /// By entry number.
    records: Vec<Option<Record<D>>>,
    vacant: Vec<u32>,
    /// Level, start and number.
    by_address: BTreeSet<(u32, usize, u32)>,
    by_use: BTreeSet<(u64, u32)>,
    watched_bytes: usize,
    opened: u64,
    pub(super) stats: CacheStats,
}

impl<D: Device> Index<D> {
    pub(super) fn new() -> Self {
        Self {
            records: Vec::new(),
            vacant: Vec::new(),
            by_address: BTreeSet::new(),
            by_use: BTreeSet::new(),
            watched_bytes: 0,
            opened: 0,
            stats: CacheStats::default(),
        }
    }

    /// For a cache that is being dropped, and so will serve no more hits.
    pub(super) fn drop_leases(&mut self) {
        self.records.iter_mut().flatten().for_each(|record| record.lease = None);
    }

    fn record(&mut self, number: u32) -> &mut Record<D> {
        self.records[number as usize].as_mut().expect("an entry in use has a record")
    }
}

/// The index, while its lock is held.
pub(super) struct Editor<'a, D: Device> {
    pub(super) table: &'a Table<D::Key>,
    pub(super) index: &'a mut Index<D>,
    /// To be deregistered once the lock is released.
    pub(super) dismissed: Vec<Registration<D>>,
    /// To be dropped then too, by when their entries are closed.
    pub(super) leases: Vec<Lease>,
}

impl<D: Device> Editor<'_, D> {
    /// Whether a registration that has been watched `since` then may be kept. If so, there is now room.
    pub(super) fn admit(&mut self, granted: &Scope, since: u64) -> bool {
        self.catch_up();
        let Table { monitor, applied, .. } = self.table;
        let events = since..applied.load(Relaxed);
        monitor.is_some_and(|monitor| !monitor.journal.touches(events, &granted.range))
            && self.make_room(granted)
    }

    /// Takes a hold on an entry that serves `wanted`, and was made for the GPU's memory that is there now.
    pub(super) fn find_on_gpu(&self, wanted: &Scope, identity: Identity) -> Option<EntryHold<D::Key>> {
        let identity_of = |number: u32| self.index.records[number as usize].as_ref()?.identity;
        let hold = self.table.find(wanted, |entry| identity_of(entry.number) == Some(identity))?;
        hold.entry().used.set(self.table.tick());
        Some(hold)
    }

    /// Closes the entries of GPU memory that has been freed, since a dma-buf keeps the GPU from reusing it.
    pub(super) fn close_freed_on_gpu(&mut self) {
        let is_freed = |&number: &u32| {
            let record = self.index.records[number as usize].as_ref();
            record.is_some_and(|it| {
                it.identity.is_some() && it.identity != Identity::of(&it.registration.range)
            })
        };
        for number in Vec::from_iter(self.index.by_use.iter().map(|it| it.1).filter(is_freed)) {
            self.close(number);
            self.index.stats.invalidations += 1;
        }
    }

    /// Makes room within the caps for one more watched entry, and returns whether it could.
    pub(super) fn make_room(&mut self, granted: &Scope) -> bool {
        let (range, caps) = (&granted.range, self.table.caps);
        if range.len() > caps.bytes {
            return false;
        }
        for number in self.overlapping(range) {
            let entry = self.table.entries.get(number);
            if entry.is_watched() && granted.covers(&entry.scope()) {
                self.close(number);
            }
        }
        let (horizon, mut skips) = (self.table.tick(), HELD_TO_SKIP);
        while self.index.by_use.len() >= caps.entries || self.index.watched_bytes > caps.bytes - range.len() {
            if self.evict_oldest(horizon, &mut skips).is_none() {
                return false;
            }
        }
        true
    }

    /// Makes an entry, and gives the caller the first hold on it.
    pub(super) fn insert(
        &mut self,
        registration: Registration<D>,
        access: Access,
        reuse: Reuse,
    ) -> EntryHold<D::Key> {
        let (table, index) = (self.table, &mut *self.index);
        let number = index.vacant.pop().unwrap_or_else(|| {
            index.records.push(None);
            u32::try_from(index.records.len() - 1).expect("no device has 2^32 registrations")
        });
        let (entry, range) = (table.entries.get(number), registration.range.clone());
        let now = table.tick();
        let (private, anchored) = (matches!(reuse, Reuse::Never), matches!(reuse, Reuse::Anchored));
        let identity = if let Reuse::Identified(identity) = reuse { Some(identity) } else { None };
        let lease = if let Reuse::Watched(lease) = reuse { Some(lease) } else { None };
        let watched = lease.is_some() || identity.is_some();
        // A private entry is open for a moment, and a late reader may be offered it: so it serves nothing.
        let offered = if private { 0..0 } else { range.clone() };
        entry.used.set(now);
        entry.is_on_gpu.set(identity.is_some().into());
        // SAFETY: a vacant entry is new or was dismissed, and we hold the lock.
        unsafe { entry.open(&Scope::new(offered, access), watched, registration.key) };
        index.records[number as usize] = Some(Record { registration, queued: now, lease, identity });
        index.opened += 1;
        index.stats.entries += 1;
        index.stats.bytes += range.len();
        if private {
            entry.close();
        } else {
            table.directory.insert(&range, entry.into());
            index.by_address.insert((level(range.len()), range.start, number));
        }
        if watched {
            index.by_use.insert((now, number));
            index.watched_bytes += range.len();
        }
        // SAFETY: `open` took the hold that is handed over. It goes into a guard, which keeps the table alive.
        unsafe { EntryHold::new(entry.into(), anchored) }
    }

    /// Has an entry serve no more hits. It is dismissed now if it is idle, or else by its last holder.
    pub(super) fn close(&mut self, number: u32) {
        let entry = self.table.entries.get(number);
        if entry.is_open() {
            self.unlist(number);
            if entry.close() {
                self.dismiss(number);
            }
        }
    }

    /// Takes an open entry out of the directory and both orders, and sets its lease aside.
    fn unlist(&mut self, number: u32) {
        let entry = self.table.entries.get(number);
        let range = entry.range();
        self.table.directory.remove(&range, entry.into());
        self.index.by_address.remove(&(level(range.len()), range.start, number));
        if entry.is_watched() {
            let record = self.index.record(number);
            let queued = record.queued;
            self.leases.extend(record.lease.take());
            self.index.by_use.remove(&(queued, number));
            self.index.watched_bytes -= range.len();
        }
    }

    /// Frees an entry that is closed and has no hold, and sets its registration aside to be ended.
    pub(super) fn dismiss(&mut self, number: u32) {
        let record = self.index.records[number as usize].take().expect("an entry is dismissed once");
        self.index.vacant.push(number);
        self.index.stats.entries -= 1;
        self.index.stats.bytes -= record.registration.range.len();
        self.dismissed.push(record.registration);
    }

    /// The numbers of the open entries that touch `range`.
    fn overlapping(&self, range: &Range<usize>) -> Vec<u32> {
        let candidates = self.table.directory.levels_from(0).flat_map(|level| {
            let earliest = range.start.saturating_sub((1 << level) - 1);
            self.index.by_address.range((level, earliest, 0)..(level, range.end.max(earliest), 0))
        });
        let touched = |&number: &u32| overlap(&self.table.entries.get(number).range(), range);
        candidates.map(|&(.., number)| number).filter(touched).collect()
    }

    /// Closes the entries that touch `range`: the watched ones, and the others too if `anchored`.
    pub(super) fn invalidate(&mut self, range: &Range<usize>, anchored: bool) {
        for number in self.overlapping(range) {
            if anchored || self.table.entries.get(number).is_watched() {
                self.close(number);
                self.index.stats.invalidations += 1;
            }
        }
    }

    /// Closes every watched entry, held or not.
    pub(super) fn close_watched(&mut self) {
        while let Some(&(_, number)) = self.index.by_use.first() {
            assert!(self.table.entries.get(number).is_open(), "only open entries are listed");
            self.close(number);
            self.index.stats.evictions += 1;
        }
    }

    /// Applies the journal's new events.
    pub(super) fn catch_up(&mut self) {
        let Table { monitor: Some(monitor), applied, .. } = self.table else { return };
        // Relaxed: `applied` is written only under the lock, which we hold.
        let events = applied.load(Relaxed)..monitor.journal.head();
        if !events.is_empty() {
            for range in monitor.journal.ranges(events.clone()) {
                self.invalidate(&range, false);
            }
            // Release: a hit that skips these events sees their entries closed.
            applied.store(events.end, Release);
        }
    }

    /// Dismisses idle watched entries, oldest first, until `bytes` have been dismissed or none is left.
    pub(super) fn evict(&mut self, bytes: usize) {
        let (horizon, mut skips) = (self.table.tick(), usize::MAX);
        let mut freed: usize = self.dismissed.iter().map(|registration| registration.range.len()).sum();
        while freed < bytes
            && let Some(len) = self.evict_oldest(horizon, &mut skips)
        {
            freed += len;
        }
    }

    /// Evicts the idle entry that was used longest ago, and gives its length. It steps over at most `skips` held
    /// ones, and looks only at those last used before `horizon`, so it ends.
    fn evict_oldest(&mut self, horizon: u64, skips: &mut usize) -> Option<usize> {
        loop {
            let (queued, number) = *self.index.by_use.first().filter(|first| first.0 < horizon)?;
            let entry = self.table.entries.get(number);
            if entry.used.get() <= queued {
                if entry.close_if_idle() {
                    self.unlist(number);
                    self.dismiss(number);
                    self.index.stats.evictions += 1;
                    return Some(entry.range().len());
                }
                *skips = skips.checked_sub(1)?;
                entry.used.set(self.table.tick());
            }
            let used = entry.used.get();
            self.index.by_use.pop_first();
            self.index.by_use.insert((used, number));
            self.index.record(number).queued = used;
        }
    }

    pub(super) fn stats(&self) -> CacheStats {
        let all = (0..self.index.records.len() as u32).map(|number| self.table.entries.get(number));
        let idle = self.index.by_use.iter().filter(|entry| self.table.entries.get(entry.1).is_idle());
        CacheStats {
            hits: all.map(|entry| entry.uses()).sum::<u64>() - self.index.opened,
            held: self.index.stats.entries - idle.count(),
            ..self.index.stats.clone()
        }
    }
}
