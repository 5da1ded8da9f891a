//! A cache's entries: finding and releasing one without a lock, and changing the set under it.
//!
//! The lock is never held across a device call, because a device may call back into the cache. It may
//! be held across `malloc` and `free`, because the monitor never asks for it.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::books::{Books, Editor};
use super::directory::Directory;
use super::monitor::{Listener, Monitor};
use super::slot::{Claim, Request, Slot, Slots};
use crate::device::Device;
use crate::error::Error;
use crate::os::fork::Process;
use crate::os::{Essential, Lock, back_off, notice};

/// The most that idle registrations may add up to.
#[derive(Clone, Copy)]
pub(super) struct Caps {
    pub(super) entries: usize,
    pub(super) bytes: usize,
}

pub(super) struct Entries<D: Device> {
    pub(super) process: Process,
    pub(super) monitor: Option<&'static Monitor>,
    pub(super) caps: Caps,
    pub(super) slots: Slots<D::Key>,
    pub(super) directory: Directory<Slot<D::Key>>,
    /// The journal's events before this one have been applied.
    pub(super) applied: AtomicU64,
    busy: Busy<D>,
}

/// What is written often, away from the cache lines that every hit reads.
#[repr(align(128))]
struct Busy<D: Device> {
    clock: AtomicU64,
    books: Lock<Books<D>>,
    /// Registrations that have left the books, and those of them that the device is done with.
    departures: AtomicU64,
    departed: AtomicU64,
}

/// Counts registrations as departed when it is dropped, even if the device has panicked.
struct Departure<'a>(u64, &'a AtomicU64);

impl<'a> Departure<'a> {
    fn of<D: Device>(count: usize, busy: &'a Busy<D>) -> Self {
        busy.departures.fetch_add(count as u64, Relaxed);
        Self(count as u64, &busy.departed)
    }
}

impl Drop for Departure<'_> {
    fn drop(&mut self) {
        // Release: whoever sees the count finds the device with that much more room.
        self.1.fetch_add(self.0, Release);
    }
}

impl<D: Device> Entries<D> {
    pub(super) fn new(monitor: Option<&'static Monitor>, caps: Caps) -> Self {
        let books = Lock::new(Books::new());
        Self {
            process: Process::current(),
            monitor,
            caps,
            slots: Slots::new(),
            directory: Directory::new(),
            applied: monitor.map_or(0, |monitor| monitor.journal.head()).into(),
            busy: Busy { clock: 0.into(), books, departures: 0.into(), departed: 0.into() },
        }
    }

    /// Takes a hold on an entry that serves `request` and needs no proof.
    #[inline(always)]
    pub(super) fn find_anchored(&self, request: &Request) -> Option<Claim<D::Key>> {
        self.find(request, |slot| !slot.is_watched())
    }

    /// Takes a hold on any entry that serves `request`. A watched one must be proved fresh first, and
    /// `fresh` keeps that verdict, so that a call probes at most once.
    pub(super) fn find_any(&self, request: &Request, fresh: &mut Option<bool>) -> Option<Claim<D::Key>> {
        let mut proved = || *fresh.get_or_insert_with(|| self.is_fresh(&request.range));
        self.find(request, |slot| !slot.is_watched() || proved())
            .inspect(|claim| claim.slot().used.set(self.tick()))
    }

    #[inline(always)]
    fn find(
        &self,
        request: &Request,
        mut usable: impl FnMut(&Slot<D::Key>) -> bool,
    ) -> Option<Claim<D::Key>> {
        let taken = self.directory.find(&request.range, |slot| {
            // SAFETY: the directory has only our slots, which last as long as we do.
            unsafe { slot.as_ref() }.take_if(|slot| slot.grant().covers(request) && usable(slot))
        });
        // SAFETY: we took a hold, and a guard keeps the cache.
        taken.map(|slot| unsafe { Claim::new(slot, false) })
    }

    /// Whether a watched entry that is still open after this call has the pages that are now in `range`.
    fn is_fresh(&self, range: &Range<usize>) -> bool {
        self.monitor.is_some_and(|monitor| {
            // Acquire: the entries that the applied events touched are closed.
            let untouched = |head| !monitor.journal.touches(self.applied.load(Acquire)..head, range);
            // The first look only spares an entry that is known to be stale the wait.
            untouched(monitor.journal.head()) && monitor.complete_head().is_some_and(untouched)
        })
    }

    pub(super) fn tick(&self) -> u64 {
        self.busy.clock.fetch_add(1, Relaxed)
    }

    /// Ends a hold, and with the last one on a closed entry, its registration.
    pub(super) fn release(&self, claim: Claim<D::Key>) -> Result<(), Error> {
        if Self::needs_settling(&claim) { self.settle(claim) } else { Ok(()) }
    }

    /// Like [`release`](Self::release), for a caller who cannot be given an error.
    #[inline(always)]
    pub(super) fn release_or_report(&self, claim: Claim<D::Key>) {
        #[cold]
        #[inline(never)]
        fn finish<D: Device>(entries: &Entries<D>, claim: Claim<D::Key>) {
            entries.settle(claim).unwrap_or_else(report);
        }
        if Self::needs_settling(&claim) {
            finish(self, claim);
        }
    }

    /// Returns the hold, unless it is an anchor.
    #[inline(always)]
    fn needs_settling(claim: &Claim<D::Key>) -> bool {
        claim.is_anchor() || claim.slot().give_back()
    }

    fn settle(&self, claim: Claim<D::Key>) -> Result<(), Error> {
        let (number, anchor) = (claim.slot().number, claim.is_anchor());
        let settled = self.try_edit(|editor| {
            if anchor {
                editor.close(number);
            }
            if !anchor || claim.slot().give_back() {
                editor.dismiss(number);
            }
        });
        settled.map_or(Ok(()), |((), ended)| ended)
    }

    /// Makes a change under the lock, and then deregisters what it dismissed. Does nothing in a forked
    /// child, where the lock may belong to a thread that is gone.
    pub(super) fn edit<T>(&self, change: impl FnOnce(&mut Editor<'_, D>) -> T) -> Option<T> {
        let (result, ended) = self.try_edit(change)?;
        ended.unwrap_or_else(report);
        Some(result)
    }

    fn try_edit<T>(&self, change: impl FnOnce(&mut Editor<'_, D>) -> T) -> Option<(T, Result<(), Error>)> {
        let _essential = Essential::begin();
        let mut books = self.process.is_current().then(|| self.busy.books.lock())?;
        let mut editor =
            Editor { entries: self, books: &mut books, dismissed: Vec::new(), leases: Vec::new() };
        let result = change(&mut editor);
        let Editor { dismissed, leases, .. } = editor;
        let _departure = Departure::of(dismissed.len(), &self.busy);
        drop(books);
        drop(leases);
        let ended = dismissed.into_iter().map(|mut registration| registration.end());
        Some((result, ended.fold(Ok(()), Result::and)))
    }

    pub(super) fn departed(&self) -> u64 {
        self.busy.departed.load(Acquire)
    }

    /// For a device that is full: deregisters about `bytes` of idle entries, or waits for the threads that
    /// are deregistering others. True if any has gone since [`departed`](Self::departed) gave `mark`.
    pub(super) fn make_way(&self, bytes: usize, mark: u64) -> bool {
        // Finite, because the thread that we wait for may be this one, inside the device.
        const PATIENCE: Duration = Duration::from_secs(2);
        self.edit(|editor| {
            editor.catch_up();
            editor.evict(bytes);
        });
        let (start, departures, mut attempt) = (Instant::now(), self.busy.departures.load(Relaxed), 0);
        while self.departed() < departures && start.elapsed() < PATIENCE {
            back_off(&mut attempt);
        }
        self.departed() != mark
    }
}

impl<D: Device> Listener for Entries<D> {
    fn evict_idle(&self) {
        self.make_way(usize::MAX, 0);
    }

    fn catch_up(&self) {
        self.edit(|editor| editor.catch_up());
    }

    fn close_watched(&self) {
        self.edit(|editor| editor.close_watched());
    }
}

/// The watches go with the cache. A forked child never gets here, since it leaks its parent's entries.
impl<D: Device> Drop for Entries<D> {
    fn drop(&mut self) {
        if let Some(monitor) = self.monitor {
            self.busy.books.get_mut().drop_leases();
            monitor.sweep();
        }
    }
}

/// For a failure to deregister that has no caller to go to.
fn report(error: Error) {
    notice::once!(Other, "{error}");
}
