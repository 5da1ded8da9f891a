//! A cache's entries: releasing one without a lock, and changing the set under it.
//!
//! The lock is never held across a device call, because a device may call back into the cache. It may
//! be held across `malloc` and `free`, because the monitor never asks for it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::entry::EntryHold;
use super::index::{Editor, Index};
use super::monitor::{Listener, Monitor};
use super::table::{Caps, Table};
use crate::device::Device;
use crate::error::Error;
use crate::os::fork::Process;
use crate::os::{Essential, Lock, back_off, notice};

pub(super) struct Entries<D: Device> {
    pub(super) process: Process,
    pub(super) table: Table<D::Key>,
    writers: Writers<D>,
}

/// What is written often, away from the cache lines that every hit reads.
#[repr(align(128))]
struct Writers<D: Device> {
    index: Lock<Index<D>>,
    /// How many registrations have left the index. Relaxed: it is raised under the lock.
    dismissed: AtomicU64,
    /// How many of those the device is done with.
    deregistered: AtomicU64,
}

/// Counts registrations as deregistered when it is dropped, even if the device has panicked.
struct Deregistering<'a> {
    count: u64,
    deregistered: &'a AtomicU64,
}

impl<'a> Deregistering<'a> {
    fn begin<D: Device>(count: usize, writers: &'a Writers<D>) -> Self {
        writers.dismissed.fetch_add(count as u64, Relaxed);
        Self { count: count as u64, deregistered: &writers.deregistered }
    }
}

impl Drop for Deregistering<'_> {
    fn drop(&mut self) {
        // Release: whoever sees the count finds the device with that much more room.
        self.deregistered.fetch_add(self.count, Release);
    }
}

impl<D: Device> Entries<D> {
    pub(super) fn new(monitor: Option<&'static Monitor>, caps: Caps) -> Self {
        Self {
            process: Process::current(),
            table: Table::new(monitor, caps),
            writers: Writers { index: Lock::new(Index::new()), dismissed: 0.into(), deregistered: 0.into() },
        }
    }

    /// Ends a hold, and with the last one on a closed entry, its registration.
    pub(super) fn release(&self, hold: EntryHold<D::Key>) -> Result<(), Error> {
        if Self::begin_release(&hold) { self.finish_release(hold) } else { Ok(()) }
    }

    /// Like [`release`](Self::release), for a caller who cannot be given an error.
    #[inline(always)]
    pub(super) fn release_or_report(&self, hold: EntryHold<D::Key>) {
        #[cold]
        #[inline(never)]
        fn finish<D: Device>(entries: &Entries<D>, hold: EntryHold<D::Key>) {
            entries.finish_release(hold).unwrap_or_else(report);
        }
        if Self::begin_release(&hold) {
            finish(self, hold);
        }
    }

    /// Does the part of a release that needs no lock, and says whether `finish_release` must follow. It must for
    /// the last hold on a closed entry, and for an anchor, which is still out because its entry must close first.
    #[inline(always)]
    fn begin_release(hold: &EntryHold<D::Key>) -> bool {
        hold.is_anchor() || hold.entry().give_back()
    }

    /// Under the lock, closes an anchor's entry, and dismisses an entry whose last hold has ended.
    fn finish_release(&self, hold: EntryHold<D::Key>) -> Result<(), Error> {
        let (number, anchor) = (hold.entry().number, hold.is_anchor());
        let edited = self.try_edit(|editor| {
            if anchor {
                editor.close(number);
            }
            if !anchor || hold.entry().give_back() {
                editor.dismiss(number);
            }
        });
        edited.map_or(Ok(()), |((), ended)| ended)
    }

    /// Makes a change under the lock, and then deregisters what it dismissed. Does nothing in a forked
    /// child, where the lock may belong to a thread that is gone.
    pub(super) fn edit<T>(&self, change: impl FnOnce(&mut Editor<'_, D>) -> T) -> Option<T> {
        let (result, ended) = self.try_edit(change)?;
        ended.unwrap_or_else(report);
        Some(result)
    }

    /// Like [`edit`](Self::edit), and also returns the device's first refusal to deregister.
    fn try_edit<T>(&self, change: impl FnOnce(&mut Editor<'_, D>) -> T) -> Option<(T, Result<(), Error>)> {
        let _essential = Essential::begin();
        if !self.process.is_current() {
            return None;
        }
        let mut index = self.writers.index.lock();
        let mut editor =
            Editor { table: &self.table, index: &mut index, dismissed: Vec::new(), leases: Vec::new() };
        let result = change(&mut editor);
        let Editor { dismissed, leases, .. } = editor;
        let _deregistering = Deregistering::begin(dismissed.len(), &self.writers);
        drop(index);
        drop(leases);
        let mut ended = Ok(());
        for mut registration in dismissed {
            let outcome = registration.end();
            ended = ended.and(outcome);
        }
        Some((result, ended))
    }

    /// How many of the cache's registrations the device has been asked to end, and has answered for.
    pub(super) fn deregistered(&self) -> u64 {
        // Acquire: pairs with the drop of `Deregistering`.
        self.writers.deregistered.load(Acquire)
    }

    /// For a device that is full: deregisters about `bytes` of idle entries, or waits for the threads that
    /// are deregistering others. True if any has gone since [`deregistered`](Self::deregistered) gave `mark`.
    pub(super) fn evict_and_wait(&self, bytes: usize, mark: u64) -> bool {
        // Finite, because the thread that we wait for may be this one, inside the device.
        const TIMEOUT: Duration = Duration::from_secs(2);
        self.edit(|editor| {
            editor.catch_up();
            editor.evict(bytes);
        });
        let start = Instant::now();
        let dismissed = self.writers.dismissed.load(Relaxed);
        let mut attempt = 0;
        while self.deregistered() < dismissed && start.elapsed() < TIMEOUT {
            back_off(&mut attempt);
        }
        self.deregistered() != mark
    }
}

impl<D: Device> Listener for Entries<D> {
    fn evict_idle(&self) {
        self.evict_and_wait(usize::MAX, 0);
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
        if let Some(monitor) = self.table.monitor {
            self.writers.index.get_mut().drop_leases();
            monitor.sweep();
        }
    }
}

/// For a failure to deregister that has no caller to go to.
fn report(error: Error) {
    notice::once!(Other, "{error}");
}
