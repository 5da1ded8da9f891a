//! What an arena's handles and buffers share, and the slow paths of allocating and freeing.
//!
//! Buffers do not count references. The list of arenas holds one for them all, and lets go once the
//! last handle has gone and the pool is empty.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::block::Block;
use super::growth::Effort;
use super::list;
use super::plan::Plan;
use super::revoke::Revocation;
use super::shards::Shards;
use super::waiters::{Waiter, Waiters};
use super::waiting::Background;
use crate::attach::{self, Cause};
use crate::error::{Error, ErrorKind, Fullness};
use crate::gauge::Gauge;
use crate::global::Global;
use crate::os::fork::{Phase, Process};
use crate::os::{Essential, Lock, Mapped, RelaxedUsize, UPKEEP, limits};
use crate::pool::{Class, Fit, Owner, Pool, Purpose, Shape, Shares, UNIT, Urgency, Want, Zone};
use crate::size::{MIB, Size};
use crate::space::{Failure, SharedFile};
use crate::watch::{self, Quarantine};

const MOST_SHARDS: usize = 64;

pub(crate) struct Store {
    pub(super) shards: Shards,
    pub(super) waiters: Waiters,
    pub(super) plan: Plan,
    pub(super) global: &'static Global,
    /// Outside the heap, like all that the allocator relies on.
    pub(super) pool: Mapped<Pool>,
    /// Its own zone, once it needs one.
    pub(super) own: OnceLock<&'static Zone>,
    /// That zone's count of drains when the shards were last emptied.
    swept_drains: RelaxedUsize,
    /// The reserve, as it was rounded.
    pub(super) reserved: RelaxedUsize,
    pub(super) background: Lock<Background>,
    /// Goes up when a waiter may find more room than before.
    pub(super) changes: AtomicU64,
    pub(super) held: Gauge,
    pub(super) refusals: AtomicU64,
    pub(super) revocation: Revocation,
    /// What a shared arena's memory is mapped from.
    pub(super) file: Option<SharedFile>,
    pub(super) process: Process,
    pub(super) quarantine: Quarantine,
    handles: AtomicUsize,
}

/// A reference that keeps the arena open.
pub(super) struct Handle(Arc<Store>);

impl Handle {
    pub(super) fn new(global: &'static Global, plan: Plan) -> Result<Self, Error> {
        let (tables, purpose) = (global.pool.tables, plan.purpose());
        // A cache for each CPU would cost a small arena more than its buffers do.
        let shards = (4 * limits::cpus()).min(MOST_SHARDS).min(plan.limit / MIB).max(1);
        let host = (purpose == Purpose::Local).then_some(global.zone);
        let shares = Shares::new(tables, plan.limit, host, purpose != Purpose::ExposedLazily);
        let file = super::memfd::create_file(global, &plan)?;
        let mut place = Arc::<Store>::new_uninit();
        let owner = Owner::Arena(NonNull::new(Arc::as_ptr(&place).cast_mut()).expect("an `Arc`").cast());
        Arc::get_mut(&mut place).expect("a new `Arc` is unique").write(Store {
            shards: Shards::new(shards).map_err(Failure::SideTables)?,
            waiters: Waiters::default(),
            pool: Mapped::new(Pool::with_shares(tables, owner, shares)).map_err(Failure::SideTables)?,
            own: OnceLock::new(),
            swept_drains: RelaxedUsize::default(),
            reserved: RelaxedUsize::default(),
            plan,
            global,
            background: Lock::default(),
            changes: AtomicU64::new(0),
            held: Gauge::new(),
            refusals: AtomicU64::new(0),
            revocation: Revocation::default(),
            file,
            process: Process::current(),
            quarantine: Quarantine::default(),
            handles: AtomicUsize::new(1),
        });
        // SAFETY: it has just been written.
        let store = unsafe { place.assume_init() };
        if store.plan.fixed.is_some() {
            // With no caches, an offset depends on the sequence of calls and not on their threads.
            std::mem::forget(store.waiters.press());
        }
        list::insert(store.clone());
        Ok(Self(store))
    }
}

impl std::ops::Deref for Handle {
    type Target = Arc<Store>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Store> {
        &self.0
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.handles.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // AcqRel: the last to go sees every block that the others took.
        if self.handles.fetch_sub(1, AcqRel) == 1 {
            // From now on every free reaches the pool, and the last of them finds it empty.
            std::mem::forget(self.press());
            self.finish_if_unused();
        }
    }
}

impl Store {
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
    fn block(self: &Arc<Self>, address: usize, shape: Shape) -> Block {
        // SAFETY: each caller has just taken the block, and an `Arc` is never null.
        unsafe { Block::new(NonNull::new_unchecked(Arc::as_ptr(self).cast_mut()), address, shape) }
    }

    /// One uncontended lock, and a pop.
    #[inline(always)]
    pub(super) fn take_cached(self: &Arc<Self>, layout: Layout) -> Option<Block> {
        let class = Class::of(layout.size(), layout.align())?;
        self.shards.pop(class).map(|address| self.block(address, Shape::Small(class)))
    }

    #[inline(always)]
    pub(super) fn alloc(self: &Arc<Self>, layout: Layout) -> Result<Block, Error> {
        self.take_cached(layout).map_or_else(|| self.alloc_slow(layout), Ok)
    }

    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    fn alloc_slow(self: &Arc<Self>, layout: Layout) -> Result<Block, Error> {
        if let Some(block) = self.take_or_grow(layout, Effort::Register)? {
            return Ok(block);
        }
        let _pressure = self.press();
        match self.grow_and_take(layout, Effort::Register) {
            Ok(Some(block)) => {
                self.share_what_is_left(layout);
                Ok(block)
            }
            Ok(None) => Err(self.refuse(ErrorKind::ArenaFull, layout)),
            Err(error) => {
                self.count_refusal();
                Err(error)
            }
        }
    }

    /// What can be done without disturbing other threads' caches.
    pub(super) fn take_or_grow(
        self: &Arc<Self>,
        layout: Layout,
        effort: Effort,
    ) -> Result<Option<Block>, Error> {
        let mut block = self.take(layout, true);
        if block.is_none() {
            self.check_possible(layout)?;
            // A failure to grow is met again, and reported, once the caches have been emptied.
            block = self.grow_and_take(layout, effort).unwrap_or(None);
        }
        Ok(block.inspect(|_| self.share_what_is_left(layout)))
    }

    /// Call it after taking a block other than as a waiter. That may have opened a slab, or made more ready
    /// than it needed.
    pub(super) fn share_what_is_left(&self, layout: Layout) {
        if self.waiters.is_pressed() {
            self.wake(layout.pad_to_align().size());
        }
    }

    /// The class whose slabs serve a layout. Blocks of a page or more lose little as extents, and a slab of
    /// them could fill a small arena.
    fn class_for(&self, layout: Layout) -> Option<Class> {
        let suits_slab = |class: &Class| class.size() < UNIT || class.slab_size() <= self.plan.limit / 16;
        Class::of(layout.size(), layout.align()).filter(suits_slab)
    }

    /// The extent that a layout needs next: a slab, or else one of its own. `None` if the limit allows neither.
    pub(super) fn fit_for(&self, layout: Layout) -> Option<Fit> {
        let fits = self.class_for(layout).map(Fit::slab).into_iter().chain([Fit::block(layout)]);
        let shares = self.pool.shares();
        fits.into_iter().find(|&fit| shares.allows(fit))
    }

    /// Takes from the memory that is ready, unless the arena has [stopped](Self::check_usable).
    pub(super) fn take(self: &Arc<Self>, layout: Layout, tidy: bool) -> Option<Block> {
        self.check_usable().ok()?;
        let block = self.take_ready(layout, tidy)?;
        if watch::is_on() {
            self.note_allocated(block.start.addr().get(), layout.size(), block.shape);
        }
        // Again, since it may be a block that was freed as plain memory, and is no longer initialised.
        (!self.revocation.has_begun()).then_some(block)
    }

    /// Where no slab fits, an untidy small block gets an extent.
    fn take_ready(self: &Arc<Self>, layout: Layout, tidy: bool) -> Option<Block> {
        if let Some(class) = self.class_for(layout) {
            let stays_shut = || self.waiters.is_pressed() || watch::is_on();
            if let Some(address) = self.shards.refill(&self.pool, class, tidy, stays_shut) {
                return Some(self.block(address, Shape::Small(class)));
            }
            if tidy && self.pool.shares().allows(Fit::slab(class)) {
                return None;
            }
        }
        let fit = Fit::block(layout);
        let address =
            self.shards.take_extent(fit).or_else(|| self.pool.take_extent(&Want::new(fit, tidy)))?;
        Some(self.block(address, Shape::Large(fit.units as u32)))
    }

    /// Takes back what threads have cached, and keeps them from caching more while the result lives.
    pub(super) fn press(&self) -> Waiter<'_> {
        let waiter = self.waiters.press();
        // SAFETY: the shards cache for this pool.
        unsafe { self.shards.drain(&self.pool) };
        self.release_quarantined(0);
        waiter
    }

    /// Fails if the arena hands out no more buffers. Its caches are then shut for good.
    #[inline]
    pub(super) fn check_usable(&self) -> Result<(), Error> {
        self.revocation.check()?;
        self.check_file_is_ours()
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

    pub(super) fn refuse(&self, kind: ErrorKind, layout: Layout) -> Error {
        self.count_refusal();
        let (in_use, taken, held) = (self.in_use(), self.pool.taken(), self.pool.shares().held());
        let figures = Fullness { wanted: layout.size(), in_use, taken, held, limit: self.plan.limit };
        Error::arena_full(kind, self.plan.name.clone(), figures)
    }

    /// # Safety
    /// The block is out of this store with this shape, and unused. The pointer came from its `Arc`.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(super) unsafe fn free(store: NonNull<Self>, address: usize, shape: Shape) {
        // SAFETY: the block keeps the store alive until it is given, and this reference does after.
        let store = unsafe { Self::share(store) };
        // SAFETY: the block is this store's and unused.
        if watch::is_on() && unsafe { store.note_freed(address, shape) } {
            return;
        }
        let may_keep = !watch::is_on() && !store.pool.tables.is_draining(address);
        // SAFETY: the block is this pool's and unused, and the shards cache for this pool.
        unsafe { store.shards.give(&store.pool, address, shape, may_keep, || store.waiters.is_pressed()) };
        store.after_free(shape);
    }

    #[inline]
    pub(super) fn after_free(&self, shape: Shape) {
        UPKEEP.restore_listener();
        self.settle();
        if self.waiters.is_pressed() {
            self.wake(shape.size());
            self.finish_if_unused();
        }
    }

    /// Tells the waiters that there may be room, and perhaps a free block for `size` bytes in a slab.
    pub(super) fn wake(&self, size: usize) {
        self.changes.fetch_add(1, Relaxed);
        self.waiters.wake(Class::of(size, 1).map(Class::size));
    }

    /// Lets the zones drain and shed what they should, and the caches follow.
    fn settle(&self) {
        if let Some(own) = self.own.get() {
            if own.has_alarm() {
                self.pool.tick(own);
            }
            self.pool.settle(own);
            if own.drains() != self.swept_drains.get() {
                self.swept_drains.set(own.drains());
                // SAFETY: the shards cache for this pool.
                unsafe { self.shards.drain_those_in_use(&self.pool) };
            }
        }
        self.global.settle();
    }

    /// The last handle and the last block each call this, after their own change. The lock on the shares makes
    /// sure that one of them sees both changes. It may run more than once, and at the same time: each run
    /// returns only when no device reaches the arena's memory any more.
    pub(super) fn finish_if_unused(&self) {
        let mut shares = self.pool.shares();
        if !self.is_closing() || !shares.is_empty() {
            return;
        }
        shares.repay();
        drop(shares);
        if let Some(own) = self.own.get() {
            own.close();
            attach::withdraw(Cause::Closing(own));
            own.release(Urgency::All);
        }
        if !UPKEEP.is_heard() {
            // Nothing else would give back what the global zone grew by for a guest.
            self.global.zone.release(Urgency::All);
        }
        list::remove(self);
    }

    pub(super) fn is_closing(&self) -> bool {
        self.handles.load(Acquire) == 0
    }

    pub(super) fn needs_upkeep(&self) -> bool {
        self.shards.is_any_in_use() || self.own.get().is_some_and(|own| own.is_unsettled())
    }

    pub(super) fn upkeep(&self) {
        let _essential = Essential::begin();
        // SAFETY: the shards cache for this pool.
        unsafe { self.shards.drain_those_in_use(&self.pool) };
        if let Some(own) = self.own.get() {
            self.pool.settle_now(own);
        }
    }

    pub(super) fn in_use(&self) -> usize {
        self.pool.handed_out().saturating_sub(self.shards.bytes())
    }

    pub(super) fn hold_outer_locks(&self, phase: Phase) {
        phase.hold_and(&self.background, |background| background.is_running &= !phase.is_child());
        self.waiters.around_fork(phase);
        if phase.is_child() && self.file.is_some() {
            // The cached blocks are the parent's to hand out. Every inner lock has been released by now.
            std::mem::forget(self.press());
        }
    }

    pub(super) fn hold_inner_locks(&self, phase: Phase) {
        self.shards.around_fork(phase);
        self.pool.around_fork(phase);
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if let Some(own) = self.own.get() {
            own.abandon();
        }
    }
}
