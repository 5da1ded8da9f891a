//! The state that an arena's handles and buffers share, and the questions that it answers by itself.
//!
//! A store outlives its last handle and its last block. Allocating and freeing are methods of it too, in the
//! files that come after this one.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::plan::Plan;
use super::resting::Resting;
use super::waiters::Waiters;
use crate::error::{Error, ErrorKind, Fullness};
use crate::gauge::Gauge;
use crate::global::Global;
use crate::os::fork::Process;
use crate::os::{Lock, Mapped, RelaxedUsize};
use crate::pool::{Fit, Placing, Pool, Shards, UNIT, Zone};
use crate::size::Size;
use crate::space::SharedFile;
use crate::watch::{self, Quarantine};

pub(crate) struct Store {
    /// The pool and its caches. Outside the heap, like all that the allocator relies on.
    pub(super) shards: Mapped<Shards>,
    /// If others can reach its memory. It then caches nothing, and zeroes each buffer as it hands it out.
    pub(super) resting: Option<Resting>,
    pub(super) waiters: Waiters,
    pub(super) plan: Plan,
    pub(super) global: &'static Global,
    /// Its own zone, once it needs one.
    pub(super) own: OnceLock<&'static Zone>,
    /// That zone's count of drains when the shards were last emptied.
    pub(super) swept_drains: RelaxedUsize,
    /// The reserve, as it was rounded.
    pub(super) reserved: RelaxedUsize,
    pub(super) background: Lock<Background>,
    /// Goes up when a waiter may find more room than before. Relaxed: a waiter is woken after the change,
    /// through the lock on the queue.
    pub(super) changes: AtomicU64,
    /// For the statistics, as is `refusals`.
    pub(super) held: Gauge,
    pub(super) refusals: AtomicU64,
    pub(super) revocation: Revocation,
    /// What a shared arena's memory is mapped from.
    pub(super) file: Option<SharedFile>,
    pub(super) process: Process,
    pub(super) quarantine: Quarantine,
    /// How many `Arena`s there are of it.
    pub(super) handles: AtomicUsize,
}

/// How far the arena's revocation has got.
#[derive(Default)]
pub(super) struct Revocation {
    /// Relaxed: the locks of the shards, the pool and the waiters order it.
    pub(super) has_begun: AtomicBool,
    /// No device gives peers a way in any more.
    pub(super) is_complete: AtomicBool,
}

impl Revocation {
    #[inline]
    pub(super) fn has_begun(&self) -> bool {
        self.has_begun.load(Relaxed)
    }

    #[inline]
    pub(super) fn check(&self) -> Result<(), Error> {
        const REVOKED: &str =
            "this arena has been revoked, and gives out no more buffers or rkeys. Build another.";
        if self.has_begun() { Err(Error::fixed(ErrorKind::Revoked, REVOKED)) } else { Ok(()) }
    }
}

/// Growth on behalf of waiters, one thread at a time.
#[derive(Default)]
pub(super) struct Background {
    pub(super) is_running: bool,
    /// How many times it has finished.
    pub(super) rounds: u64,
    /// How the last round ended.
    pub(super) last: Option<Round>,
}

/// One run of the background thread.
pub(super) struct Round {
    pub(super) number: u64,
    pub(super) layout: Layout,
    /// The arena's count of changes as it began.
    pub(super) changes: u64,
    /// What kind of place it made ready, if any.
    pub(super) outcome: Result<Option<Placing>, Error>,
}

impl Store {
    /// A new counted reference, from the uncounted one that a block has.
    ///
    /// # Safety
    /// The pointer came from the store's `Arc`, and the store is alive.
    pub(super) unsafe fn share(store: NonNull<Self>) -> Arc<Self> {
        // SAFETY: the count is above zero, and the reference that is added here is the one that is returned.
        unsafe {
            Arc::increment_strong_count(store.as_ptr());
            Arc::from_raw(store.as_ptr())
        }
    }

    #[inline(always)]
    pub(super) fn pool(&self) -> &Pool {
        &self.shards.pool
    }

    /// Whether a shard may be opened.
    pub(super) fn may_cache(&self) -> bool {
        self.resting.is_none() && !self.waiters.is_pressed() && !watch::is_on()
    }

    /// Fails if the arena hands out no more buffers. Its caches are then shut for good.
    #[inline]
    pub(super) fn check_usable(&self) -> Result<(), Error> {
        self.revocation.check()?;
        self.check_file_is_ours()
    }

    /// Fails in a forked child, which shares the file's pages with its parent but has only a copy of the tables.
    #[inline]
    fn check_file_is_ours(&self) -> Result<(), Error> {
        const FORKED: &str = "this shared arena belongs to the parent of this forked process, and only that \
                              allocates from it. Have it send offsets, or build another arena here.";
        if self.file.is_some() && !self.process.is_current() {
            return Err(Error::fixed(ErrorKind::Forked, FORKED));
        }
        Ok(())
    }

    /// The largest block that the arena could ever hold. No block straddles the reserve and what the arena
    /// grows by.
    fn largest_block(&self) -> usize {
        let (reserved, limit) = (self.reserved.get(), self.plan.limit);
        reserved.max(limit.saturating_sub(reserved)).min(limit) / UNIT * UNIT
    }

    /// Refuses what no amount of freeing would make room for.
    pub(super) fn check_possible(&self, layout: Layout) -> Result<(), Error> {
        self.check_usable()?;
        let (fit, plan) = (Fit::block(layout), &self.plan);
        let largest = self.largest_block();
        let span = plan.fixed.map(|fixed| fixed.size).or(self.file.as_ref().map(SharedFile::len));
        if fit.bytes() <= largest && span.is_none_or(|span| fit.align_bytes() <= span) {
            return Ok(());
        }
        self.count_refusal();
        let text = format_args!(
            "arena {:?} can never hold a block of {} aligned to {} ({} once rounded): its limit and reserve leave at \
             most {} in one piece. Raise its limit.",
            plan.name,
            Size(layout.size()),
            layout.align(),
            Size(fit.bytes()),
            Size(largest)
        );
        Err(Error::new(ErrorKind::InvalidInput, text))
    }

    pub(super) fn count_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }

    /// Counts a refusal for lack of room, and makes its error.
    pub(super) fn refuse(&self, kind: ErrorKind, layout: Layout) -> Error {
        self.count_refusal();
        let (in_use, taken, held) = (self.in_use(), self.pool().taken(), self.pool().shares().held());
        let figures = Fullness { wanted: layout.size(), in_use, taken, held, limit: self.plan.limit };
        Error::arena_full(kind, self.plan.name.clone(), figures)
    }

    /// Whether the last handle has gone.
    pub(super) fn is_closing(&self) -> bool {
        // Acquire: pairs with a handle's drop, so every block that was taken through one is seen.
        self.handles.load(Acquire) == 0
    }

    /// Whether it has memory of its own that could go.
    pub(super) fn has_grown(&self) -> bool {
        self.own.get().is_some_and(|own| own.has_grown())
    }

    pub(super) fn rests_too_much(&self) -> bool {
        self.resting
            .as_ref()
            .is_some_and(|resting| self.has_grown() && resting.has_too_much_for_a_round(self.pool()))
    }

    fn has_drained(&self) -> bool {
        self.own.get().is_some_and(|own| own.drains() != self.swept_drains.get())
    }

    pub(super) fn needs_maintenance(&self) -> bool {
        self.rests_too_much() || self.has_drained()
    }

    pub(super) fn maintain(&self) {
        if let Some((resting, own)) = self.resting.as_ref().zip(self.own.get()) {
            resting.trim(self.pool());
            own.settle();
        }
        self.follow_drains();
    }

    /// Gives up the freed blocks that would keep its own zone from draining, if that has begun to.
    pub(super) fn follow_drains(&self) {
        if let Some(own) = self.own.get().filter(|_| self.has_drained()) {
            self.swept_drains.set(own.drains());
            self.shards.empty();
            self.resting.iter().for_each(|resting| resting.release_draining(self.pool()));
            own.settle();
        }
    }

    pub(super) fn release_all_resting(&self) {
        self.resting.iter().for_each(|resting| _ = resting.release_oldest(self.pool(), usize::MAX));
    }

    /// The bytes in live blocks.
    pub(super) fn in_use(&self) -> usize {
        self.shards.handed_out().saturating_sub(self.resting.as_ref().map_or(0, Resting::bytes))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some(own) = self.own.get() {
            self.global.zones.abandon(own);
        }
    }
}
