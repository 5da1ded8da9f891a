//! What a cache keeps under its lock: who owns each slot, and the entries in order of address and of use.
//!
//! An entry is in the directory and in `by_address` exactly while its slot is open. The watched ones
//! among those are also in `by_use`, have a lease, and never add up to more than the caps.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::directory::level;
use super::entries::Entries;
use super::slot::{Claim, Request};
use super::watch::Lease;
use super::{CacheStats, overlap};
use crate::attach::Registration;
use crate::device::{Access, Device};

/// The held entries that a miss steps over in search of an idle one, before it gives up on being kept.
const HELD_TO_SKIP: usize = 64;

/// Why a new entry may serve later calls.
pub(super) enum Tenure {
    /// The monitor watches its pages.
    Watched(Lease),
    /// Its first holder promises that the pages stay until that hold ends, even if it never does.
    Anchored,
    /// It may not. A borrow is no such promise, because it ends when a guard is forgotten.
    Private,
}

struct Record<D: Device> {
    registration: Registration<D>,
    /// Its place in `by_use`, which hits do not update: the slot's own time may be later.
    queued: u64,
    /// Keeps its pages watched while it is open.
    lease: Option<Lease>,
}

pub(super) struct Books<D: Device> {
    /// By slot number.
    records: Vec<Option<Record<D>>>,
    vacant: Vec<u32>,
    /// Level, start and number.
    by_address: BTreeSet<(u32, usize, u32)>,
    by_use: BTreeSet<(u64, u32)>,
    watched_bytes: usize,
    opened: u64,
    pub(super) stats: CacheStats,
}

impl<D: Device> Books<D> {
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
        self.records[number as usize].as_mut().expect("a slot in use has a record")
    }
}

/// The books, while their lock is held.
pub(super) struct Editor<'a, D: Device> {
    pub(super) entries: &'a Entries<D>,
    pub(super) books: &'a mut Books<D>,
    /// To be deregistered once the lock is released.
    pub(super) dismissed: Vec<Registration<D>>,
    /// To be dropped then too, by when their entries are closed.
    pub(super) leases: Vec<Lease>,
}

impl<D: Device> Editor<'_, D> {
    /// Whether a registration that has been watched `since` then may be kept. If so, there is now room.
    pub(super) fn admit(&mut self, granted: &Request, since: u64) -> bool {
        self.catch_up();
        let Entries { monitor, caps, applied, .. } = self.entries;
        let (range, events) = (&granted.range, since..applied.load(Relaxed));
        if range.len() > caps.bytes || monitor.is_none_or(|monitor| monitor.journal.touches(events, range)) {
            return false;
        }
        for number in self.overlapping(range) {
            let slot = self.entries.slots.get(number);
            if slot.is_watched() && granted.covers(&slot.grant()) {
                self.close(number);
            }
        }
        let (horizon, mut skips) = (self.entries.tick(), HELD_TO_SKIP);
        while self.books.by_use.len() >= caps.entries || self.books.watched_bytes > caps.bytes - range.len() {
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
        tenure: Tenure,
    ) -> Claim<D::Key> {
        let (entries, books) = (self.entries, &mut *self.books);
        let number = books.vacant.pop().unwrap_or_else(|| {
            books.records.push(None);
            u32::try_from(books.records.len() - 1).expect("no device has 2^32 registrations")
        });
        let (slot, range, now) = (entries.slots.get(number), registration.range.clone(), entries.tick());
        let (private, anchored) = (matches!(tenure, Tenure::Private), matches!(tenure, Tenure::Anchored));
        let lease = if let Tenure::Watched(lease) = tenure { Some(lease) } else { None };
        let watched = lease.is_some();
        // A private slot is open for a moment, and a late reader may be offered it: so it serves nothing.
        let offered = if private { 0..0 } else { range.clone() };
        slot.used.set(now);
        // SAFETY: a vacant slot is new or was dismissed, and we hold the lock.
        unsafe { slot.open(&Request::new(offered, access), watched, registration.key) };
        books.records[number as usize] = Some(Record { registration, queued: now, lease });
        books.opened += 1;
        books.stats.entries += 1;
        books.stats.bytes += range.len();
        if private {
            slot.close();
        } else {
            entries.directory.insert(&range, slot.into());
            books.by_address.insert((level(range.len()), range.start, number));
        }
        if watched {
            books.by_use.insert((now, number));
            books.watched_bytes += range.len();
        }
        // SAFETY: opening took the hold, and a guard keeps the cache.
        unsafe { Claim::new(slot.into(), anchored) }
    }

    /// Has an entry serve no more hits. It is dismissed now if it is idle, or else by its last holder.
    pub(super) fn close(&mut self, number: u32) {
        let slot = self.entries.slots.get(number);
        if slot.is_open() {
            self.unlist(number);
            if slot.close() {
                self.dismiss(number);
            }
        }
    }

    fn unlist(&mut self, number: u32) {
        let slot = self.entries.slots.get(number);
        let range = slot.range();
        self.entries.directory.remove(&range, slot.into());
        self.books.by_address.remove(&(level(range.len()), range.start, number));
        if slot.is_watched() {
            let record = self.books.record(number);
            let queued = record.queued;
            self.leases.push(record.lease.take().expect("an open watched entry has a lease"));
            self.books.by_use.remove(&(queued, number));
            self.books.watched_bytes -= range.len();
        }
    }

    /// Frees a slot that is closed and has no hold.
    pub(super) fn dismiss(&mut self, number: u32) {
        let record = self.books.records[number as usize].take().expect("an entry is dismissed once");
        self.books.vacant.push(number);
        self.books.stats.entries -= 1;
        self.books.stats.bytes -= record.registration.range.len();
        self.dismissed.push(record.registration);
    }

    fn overlapping(&self, range: &Range<usize>) -> Vec<u32> {
        let candidates = self.entries.directory.levels_from(0).flat_map(|level| {
            let earliest = range.start.saturating_sub((1 << level) - 1);
            self.books.by_address.range((level, earliest, 0)..(level, range.end.max(earliest), 0))
        });
        let touched = |&number: &u32| overlap(&self.entries.slots.get(number).range(), range);
        candidates.map(|&(.., number)| number).filter(touched).collect()
    }

    /// Closes the entries that touch `range`: the watched ones, and the others too if `anchored`.
    pub(super) fn invalidate(&mut self, range: &Range<usize>, anchored: bool) {
        for number in self.overlapping(range) {
            if anchored || self.entries.slots.get(number).is_watched() {
                self.close(number);
                self.books.stats.invalidations += 1;
            }
        }
    }

    /// Closes every watched entry, held or not.
    pub(super) fn close_watched(&mut self) {
        while let Some(&(_, number)) = self.books.by_use.first() {
            assert!(self.entries.slots.get(number).is_open(), "only open entries are listed");
            self.close(number);
            self.books.stats.evictions += 1;
        }
    }

    /// Applies the journal's new events.
    pub(super) fn catch_up(&mut self) {
        let Entries { monitor: Some(monitor), applied, .. } = self.entries else { return };
        let events = applied.load(Relaxed)..monitor.journal.head();
        if !events.is_empty() {
            monitor.journal.ranges(events.clone()).for_each(|range| self.invalidate(&range, false));
            // Release: a hit that skips these events sees their entries closed.
            applied.store(events.end, Release);
        }
    }

    /// Dismisses idle watched entries, oldest first, until `bytes` have been dismissed or none is left.
    pub(super) fn evict(&mut self, bytes: usize) {
        let (horizon, mut skips) = (self.entries.tick(), usize::MAX);
        let mut freed: usize = self.dismissed.iter().map(|registration| registration.range.len()).sum();
        while freed < bytes
            && let Some(len) = self.evict_oldest(horizon, &mut skips)
        {
            freed += len;
        }
    }

    /// Gives the evicted entry's length. Looks only at entries last used before `horizon`, and so ends.
    fn evict_oldest(&mut self, horizon: u64, skips: &mut usize) -> Option<usize> {
        loop {
            let (queued, number) = *self.books.by_use.first().filter(|first| first.0 < horizon)?;
            let slot = self.entries.slots.get(number);
            if slot.used.get() <= queued {
                if slot.close_if_idle() {
                    self.unlist(number);
                    self.dismiss(number);
                    self.books.stats.evictions += 1;
                    return Some(slot.range().len());
                }
                *skips = skips.checked_sub(1)?;
                slot.used.set(self.entries.tick());
            }
            let used = slot.used.get();
            self.books.by_use.pop_first();
            self.books.by_use.insert((used, number));
            self.books.record(number).queued = used;
        }
    }

    pub(super) fn stats(&self) -> CacheStats {
        let slots = (0..self.books.records.len() as u32).map(|number| self.entries.slots.get(number));
        let idle = self.books.by_use.iter().filter(|entry| self.entries.slots.get(entry.1).is_idle());
        CacheStats {
            hits: slots.map(|slot| slot.uses()).sum::<u64>() - self.books.opened,
            held: self.books.stats.entries - idle.count(),
            ..self.books.stats.clone()
        }
    }
}
