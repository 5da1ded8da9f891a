//! The state that an arena's handles and buffers share, and the questions that it answers by itself.
//!
//! A store outlives its last handle and its last block. Allocating and freeing are methods of it too, in the
//! files that come after this one.

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::plan::Plan;
use super::resting::Resting;
use super::waiters::Waiters;
use crate::error::{Error, ErrorKind, Fullness};
use crate::gauge::{Gauge, Usage};
use crate::global::Global;
use crate::os::fork::Process;
use crate::os::{Essential, Lock, Mapped, RelaxedUsize};
use crate::pool::{Placing, Pool, Shards, UNIT, Zone};
use crate::size::Size;
use crate::space::{GRAIN, SharedFile};
use crate::watch::{self, Quarantine};

/// An arena at one moment. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ArenaStats {
    /// The name that it was built with.
    pub name: String,
    /// In live buffers, each rounded up to its size class. The peak counts whole slabs, as the limit does, and
    /// what was cached.
    pub in_use: Usage,
    /// Taken from the heap, in use or not.
    pub held: Usage,
    /// Its limit, if it has one.
    pub limit: Option<usize>,
    /// The allocations that failed or timed out.
    pub refusals: u64,
}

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
    /// The zone that it is a guest in, if any memory would do.
    pub(super) host: Option<&'static Zone>,
    /// All the addresses that a stable or a shared arena has, or may have.
    pub(super) span: OnceLock<Range<usize>>,
    /// The count of its zones' drains when the shards were last emptied.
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
        const FORKED: &str = "this shared or hidden arena belongs to the parent of this forked process, and only that \
                              allocates from it. Have it send offsets, or build another arena here.";
        // A child has only a copy of the tables, and the pages are its parent's or are not there.
        if (self.plan.is_shared || self.plan.is_hidden) && !self.process.is_current() {
            return Err(Error::fixed(ErrorKind::Forked, FORKED));
        }
        self.revocation.check()
    }

    /// The largest block that the arena could ever hold at this alignment. No block straddles a seam, or the reserve
    /// and what the arena grows by.
    fn largest_block(&self, align: usize) -> usize {
        let (reserved, limit) = (self.reserved.get(), self.plan.limit);
        let piece = self.own.get().map_or(usize::MAX, |own| own.lock().longest_piece.saturating_mul(GRAIN));
        let span =
            self.span.get().map_or(usize::MAX, |it| it.end.saturating_sub(it.start.next_multiple_of(align)));
        reserved.max(limit.saturating_sub(reserved)).min(limit).min(piece).min(span) / UNIT * UNIT
    }

    /// Refuses what no amount of freeing would make room for.
    pub(super) fn check_possible(&self, layout: Layout) -> Result<(), Error> {
        self.check_usable()?;
        let (rounded, largest) = (self.plan.fit(layout).bytes(), self.largest_block(layout.align()));
        if rounded <= largest {
            return Ok(());
        }
        self.count_refusal();
        let _essential = Essential::begin();
        let why = match self.plan.block_size.filter(|&size| size <= largest) {
            Some(size) => {
                format!(": its blocks have {size} bytes, and are aligned to 4 KiB. Ask for no more.")
            }
            None => format!(
                " ({} once rounded): its limit, its reserve and its devices leave at most {} in one piece. Raise its \
                 limit, or ask for less.",
                Size(rounded),
                Size(largest)
            ),
        };
        let (name, size, align) = (&self.plan.name, Size(layout.size()), layout.align());
        let text = format_args!("arena {name:?} can never hold a block of {size} aligned to {align}{why}");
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

    /// Its zones, but for the heap's, which the heap sees to.
    pub(super) fn zones(&self) -> impl Iterator<Item = &'static Zone> + use<> {
        let host = self.host.filter(|&host| !std::ptr::eq(host, self.global.main.zone));
        host.into_iter().chain(self.own.get().copied())
    }

    fn has_drained(&self) -> bool {
        self.zones().map(Zone::drains).sum::<usize>() != self.swept_drains.get()
    }

    pub(super) fn needs_maintenance(&self) -> bool {
        self.rests_too_much() || self.has_drained()
    }

    pub(super) fn maintain(&self) {
        self.resting.iter().for_each(|resting| resting.trim(self.pool()));
        self.settle_zones();
    }

    /// Lets its zones drain and release what they should, and gives up the freed blocks that would keep them from it.
    pub(super) fn settle_zones(&self) {
        self.zones().for_each(Zone::settle);
        if self.has_drained() {
            self.swept_drains.set(self.zones().map(Zone::drains).sum());
            self.shards.empty();
            self.resting.iter().for_each(|resting| resting.release_draining(self.pool()));
            self.zones().for_each(Zone::settle);
        }
    }

    pub(super) fn release_all_resting(&self) {
        self.resting.iter().for_each(|resting| _ = resting.release_oldest(self.pool(), usize::MAX));
    }

    /// The bytes in live blocks.
    pub(super) fn in_use(&self) -> usize {
        self.shards.handed_out().saturating_sub(self.resting.as_ref().map_or(0, Resting::bytes))
    }

    pub(super) fn stats(&self) -> ArenaStats {
        let _essential = Essential::begin();
        ArenaStats {
            name: self.plan.name.to_string(),
            in_use: Usage::new(self.in_use(), self.pool().peak()),
            held: Usage::new(self.pool().shares().held(), self.held.peak().max(self.pool().peak())),
            limit: Some(self.plan.limit).filter(|&limit| limit != usize::MAX),
            refusals: self.refusals.load(Relaxed),
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some(own) = self.own.get() {
            self.global.zones.abandon(own);
        }
    }
}
