//! An arena's caches of free blocks: one for each few threads, under a lock that is seldom contended.
//!
//! The lock is what lets another thread empty them, so that an idle thread holds nothing back. An
//! emptied shard is *shut*: it keeps nothing until a slow path opens it again, and no slow path does
//! while anyone is short of memory. The more shards are in use, the less room each is opened with.

use crate::os::fork::Phase;
use crate::os::sync::AtomicUsize;
use crate::os::sync::Ordering::Relaxed;
use crate::os::{Errno, Relaxed8, SpinLock, Table, UPKEEP, Zeroable, if_unlocked, thread};
use crate::pool::{CLASSES, Class, ExtentCache, Fit, Pool, Shape, Thrift, UNIT, cache_allowance};
use crate::size::{KIB, MIB};

const DEEPEST: usize = 32;

/// The most bytes of one class that a shard holds, and about the most of all sizes.
const CLASS_ROOM: usize = 128 * KIB;
const SHARD_ROOM: usize = 4 * MIB;

pub(super) struct Shards {
    /// A power of two of them, and no more than `in_use` has bits.
    table: Table<Shard>,
    /// A bit for each shard that may be open. It is set under that shard's lock. Relaxed: its readers can
    /// afford to miss a shard that is being opened.
    in_use: AtomicUsize,
    /// How many shards the last drains found open, fading with each. Most of them will be open again.
    lately_in_use: Relaxed8,
}

/// Everything is written under the lock. The counts are outside it for the statistics.
#[repr(C, align(128))]
pub(super) struct Shard {
    counts: [Relaxed8; CLASSES],
    stacks: SpinLock<Stacks>,
    extents: ExtentCache,
}

#[repr(C)]
struct Stacks {
    /// How many blocks each class may have: at most [`DEEPEST`], and none while the shard is shut.
    depths: [u8; CLASSES],
    blocks: [[usize; DEEPEST]; CLASSES],
    /// The bytes of extents that the shard may hold, and the length of the last that it was offered.
    extent_room: usize,
    last_units: usize,
}

// SAFETY: it is all integers, and zeros are a shut shard.
unsafe impl Zeroable for Stacks {}
// SAFETY: every field is `Zeroable`.
unsafe impl Zeroable for Shard {}

impl Stacks {
    fn open(&mut self, thrift: Thrift) {
        for class in Class::all() {
            self.depths[class.index()] = (thrift.of(CLASS_ROOM) / class.size()).clamp(1, DEEPEST) as u8;
        }
        self.extent_room = thrift.extent_room();
    }

    /// The room to offer an extent. A size that comes twice running is kept however little room there is, since the
    /// pool has one lock for all extents.
    fn room_for_extent(&mut self, units: usize) -> usize {
        let is_repeat = std::mem::replace(&mut self.last_units, units) == units;
        if is_repeat { self.extent_room.max(units * UNIT) } else { self.extent_room }
    }

    fn is_open(&self) -> bool {
        self.depths[0] != 0
    }

    #[inline(always)]
    fn pop(&mut self, class: Class, count: &Relaxed8) -> Option<usize> {
        let top = count.get().checked_sub(1)?;
        count.set(top);
        // SAFETY: a count is at most its class's depth, which is at most `DEEPEST`.
        Some(*unsafe { self.blocks[class.index()].get_unchecked(usize::from(top)) })
    }

    #[inline(always)]
    fn push(&mut self, class: Class, count: &Relaxed8, block: usize) -> Option<()> {
        let top = count.get();
        if top >= self.depths[class.index()] {
            return None;
        }
        // SAFETY: the top is below the depth, which is at most `DEEPEST`.
        *unsafe { self.blocks[class.index()].get_unchecked_mut(usize::from(top)) } = block;
        count.set(top + 1);
        Some(())
    }
}

impl Shard {
    /// Keeps a free block if the shard is open, has room and is not locked, and returns whether it did.
    ///
    /// Once this returns `true`, the arena may be gone. The unlock is the last touch of it, and
    /// a shard is cells throughout, so `&self` claims nothing of it after that.
    #[inline(always)]
    pub(super) fn push(&self, class: Class, block: usize) -> bool {
        if_unlocked(&self.stacks, |stacks| stacks.push(class, &self.counts[class.index()], block)).is_some()
    }

    /// A free block, if the shard has one and is not locked.
    #[inline(always)]
    pub(super) fn pop(&self, class: Class) -> Option<usize> {
        if_unlocked(&self.stacks, |stacks| stacks.pop(class, &self.counts[class.index()]))
    }
}

impl Shards {
    pub(super) fn new(shards: usize) -> Result<Self, Errno> {
        let table = Table::new(shards.next_power_of_two())?;
        Ok(Self { table, in_use: AtomicUsize::new(0), lately_in_use: Relaxed8::default() })
    }

    /// The calling thread's shard, for a fast path. Threads that have taken no slow path yet have the first.
    #[inline(always)]
    pub(super) fn home(&self) -> &Shard {
        // SAFETY: the length is a power of two, and so not zero, and the mask keeps the index below it.
        unsafe { self.table.get_unchecked(thread::number_so_far() & (self.table.len() - 1)) }
    }

    /// The calling thread's shard and its number, for a slow path.
    fn choose_home(&self) -> (&Shard, usize) {
        let number = thread::number() & (self.table.len() - 1);
        (&self.table[number], number)
    }

    /// Opens a shard unless the arena is pressed, and returns whether it is open. `is_pressed` must be read under
    /// the lock: then whoever is short of memory either is seen here, or empties this shard after us.
    fn open(
        &self,
        pool: &Pool,
        number: usize,
        stacks: &mut Stacks,
        is_pressed: impl FnOnce() -> bool,
    ) -> bool {
        if !stacks.is_open() && !is_pressed() {
            let in_use = self.in_use.fetch_or(1 << number, Relaxed) | 1 << number;
            let shards = (in_use.count_ones() as usize).max(self.lately_in_use.get().into());
            stacks.open(Thrift::to_fit(shards * SHARD_ROOM, cache_allowance(0, pool.handed_out())));
            UPKEEP.raise();
        }
        stacks.is_open()
    }

    /// Takes a block from the shard, or else from the pool, with more for later if the shard may keep them. All of it
    /// happens under the shard's lock, so that a batch is never out of the reach of `drain`.
    pub(super) fn refill(
        &self,
        pool: &Pool,
        class: Class,
        tidy: bool,
        is_pressed: impl FnOnce() -> bool,
    ) -> Option<usize> {
        let (shard, number) = self.choose_home();
        let mut stacks = shard.stacks.lock();
        let count = &shard.counts[class.index()];
        if let Some(block) = stacks.pop(class, count) {
            return Some(block);
        }
        self.open(pool, number, &mut stacks, is_pressed);
        let batch = (stacks.depths[class.index()] / 2).max(1);
        let mut taken = [0; DEEPEST];
        let (&block, rest) = pool.take_blocks(class, &mut taken[..batch.into()], tidy).split_last()?;
        stacks.blocks[class.index()][..rest.len()].copy_from_slice(rest);
        count.set(rest.len() as u8);
        Some(block)
    }

    pub(super) fn take_extent(&self, fit: Fit) -> Option<usize> {
        let (shard, _) = self.choose_home();
        let _stacks = shard.stacks.lock();
        shard.extents.take(fit)
    }

    /// Keeps a block if the shard may, making room for it, and otherwise gives it to the pool.
    ///
    /// # Safety
    /// The block is the pool's, has this shape, and is unused. The shards cache for no other pool.
    pub(super) unsafe fn give(
        &self,
        pool: &Pool,
        block: usize,
        shape: Shape,
        may_keep: bool,
        is_pressed: impl FnOnce() -> bool,
    ) {
        let (shard, number) = self.choose_home();
        let mut stacks = shard.stacks.lock();
        let is_open = may_keep && self.open(pool, number, &mut stacks, is_pressed);
        match shape {
            Shape::Small(class) if is_open => {
                let depth = stacks.depths[class.index()];
                let (blocks, count) = (&mut stacks.blocks[class.index()], &shard.counts[class.index()]);
                let len = usize::from(count.get());
                let older = if count.get() == depth { len.div_ceil(2) } else { 0 };
                // SAFETY: a shard holds only free blocks of the pool.
                unsafe { pool.give_blocks(class, &blocks[..older]) };
                blocks.copy_within(older..len, 0);
                blocks[len - older] = block;
                count.set((len - older + 1) as u8);
            }
            // SAFETY: the block is an unused one of this pool and of this class, and no shard has kept it.
            Shape::Small(class) => unsafe { pool.give_blocks(class, &[block]) },
            Shape::Large(units) => {
                // SAFETY: the extent is the caller's or one that the shard evicts. Both are this pool's, and unused.
                let give = |extent| unsafe { pool.give_extent(extent) };
                let room = stacks.room_for_extent(units as usize);
                if !is_open || !shard.extents.put(block, units as usize, room, give) {
                    give(block);
                }
            }
        }
    }

    /// Empties and shuts every shard.
    ///
    /// # Safety
    /// The shards cache for this pool.
    pub(super) unsafe fn drain(&self, pool: &Pool) {
        // SAFETY: `pool` is the one that these shards cache for, so their blocks are its own.
        unsafe { self.drain_some(pool, usize::MAX) }
    }

    /// As `drain`, but it may miss a shard that is being opened, and touches none that is not in use.
    ///
    /// # Safety
    /// The shards cache for this pool.
    pub(super) unsafe fn drain_those_in_use(&self, pool: &Pool) {
        // SAFETY: `pool` is the one that these shards cache for, so their blocks are its own.
        unsafe { self.drain_some(pool, self.in_use.load(Relaxed)) }
    }

    pub(super) fn is_any_in_use(&self) -> bool {
        self.in_use.load(Relaxed) != 0
    }

    /// Empties and shuts the shards whose bits are set in `chosen`.
    ///
    /// # Safety
    /// The shards cache for this pool.
    unsafe fn drain_some(&self, pool: &Pool, chosen: usize) {
        let in_use = self.in_use.load(Relaxed).count_ones() as u8;
        self.lately_in_use.set(in_use.max(self.lately_in_use.get() / 4 * 3));
        for (number, shard) in self.table.iter().enumerate().filter(|(number, _)| chosen & 1 << number != 0) {
            let mut stacks = shard.stacks.lock();
            if !stacks.is_open() {
                continue;
            }
            stacks.depths = [0; _];
            for (class, count) in Class::all().zip(&shard.counts).filter(|(_, count)| count.get() != 0) {
                // SAFETY: a shard holds only free blocks of the pool.
                unsafe { pool.give_blocks(class, &stacks.blocks[class.index()][..count.get().into()]) };
                count.set(0);
            }
            // SAFETY: a shard holds only free extents of the pool.
            shard.extents.drain(|extent| unsafe { pool.give_extent(extent) });
            self.in_use.fetch_and(!(1 << number), Relaxed);
        }
    }

    /// Whether the calling thread's shard has this block.
    pub(super) fn holds(&self, block: usize, shape: Shape) -> bool {
        let shard = self.home();
        let stacks = shard.stacks.lock();
        match shape {
            Shape::Small(class) => {
                stacks.blocks[class.index()][..shard.counts[class.index()].get().into()].contains(&block)
            }
            Shape::Large(units) => shard.extents.holds(block, units as usize),
        }
    }

    /// The bytes in all the shards. It takes no lock, so it may be a little out.
    pub(super) fn bytes(&self) -> usize {
        let small = |shard: &Shard| {
            Class::all()
                .zip(&shard.counts)
                .map(|(class, n)| class.size() * usize::from(n.get()))
                .sum::<usize>()
        };
        self.table.iter().map(|shard| small(shard) + shard.extents.bytes()).sum()
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        self.table.iter().for_each(|shard| phase.hold(&shard.stacks));
    }
}
