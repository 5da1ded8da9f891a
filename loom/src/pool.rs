//! What a shard and the stacks import: a pool of one class, which is a list of free blocks under a lock, and has no
//! extents, and a budget that grants everything.

use std::ops::Range;

use crate::os::Lock;

pub const UNIT: usize = 4096;
pub const CLASSES: usize = 1;

#[derive(Clone, Copy)]
pub struct Class;

impl Class {
    pub const fn new(index: usize) -> Option<Self> {
        if index == 0 { Some(Self) } else { None }
    }

    pub fn all() -> impl Iterator<Item = Self> {
        std::iter::once(Self)
    }

    pub const fn index(self) -> usize {
        0
    }

    /// So large that a stack holds two, and then four.
    pub const fn size(self) -> usize {
        32 << 10
    }
}

#[derive(Default)]
pub struct Budget;

impl Budget {
    pub fn grant(&self, _: usize, _: usize) -> bool {
        true
    }

    pub fn repay(&self, _: usize) {}

    pub fn is_overdrawn_by(&self, _: usize) -> bool {
        false
    }
}

#[derive(Default)]
pub struct Tables {
    pub budget: Budget,
}

impl Tables {
    pub fn note_shard(&self, _: Range<usize>, _: usize) {}
}

pub struct Pool {
    pub tables: &'static Tables,
    pub free: Lock<Vec<usize>>,
}

impl Pool {
    pub fn with(blocks: &[usize]) -> Self {
        let pool = Self { tables: &Tables { budget: Budget }, free: Lock::default() };
        pool.free.lock().extend(blocks);
        pool
    }

    pub fn take_blocks(&self, _: Class, out: &mut [usize], _: Option<Placing>) -> usize {
        let mut free = self.free.lock();
        let count = out.len().min(free.len());
        out[..count].fill_with(|| free.pop().unwrap());
        count
    }

    pub unsafe fn give_blocks(&self, _: Class, blocks: &[usize]) {
        self.free.lock().extend(blocks);
    }

    pub fn take(&self, _: &Want, _: usize) -> Option<Taken> {
        None
    }

    pub fn taken(&self) -> usize {
        0
    }
}

pub enum Placing {
    Open,
    Tidy,
}

#[derive(Clone, Copy)]
pub struct Large {
    pub units: usize,
}

pub struct Want {
    pub fit: Large,
    pub room: usize,
}

impl Want {
    pub fn new(fit: Large, _: Placing) -> Self {
        Self { fit, room: 0 }
    }
}

pub struct Taken {
    pub extent: Range<usize>,
    pub lent: Range<usize>,
}

pub struct Pieces;

impl Pieces {
    pub fn new(_: u32) -> Self {
        Self
    }

    pub fn units(&self) -> usize {
        0
    }

    pub fn cut(&mut self, _: &Pool, _: &Want) -> Option<Range<usize>> {
        None
    }

    pub fn add(&mut self, _: &Pool, _: Range<usize>) {}

    pub fn add_block(&mut self, _: &Pool, _: Large) {}

    pub fn give_back(&mut self, _: &Pool, _: usize) {}

    pub fn give_back_after(&mut self, _: &Pool, _: usize) {}

    pub fn checked_extents(&self, _: &Tables) -> Vec<Range<usize>> {
        Vec::new()
    }
}

/// A shut shard, all of whose locks and atomics have been made.
pub fn new_shard(pool: &Pool) -> Box<crate::shard::Shard> {
    // SAFETY: it is `Zeroable`.
    let shard = unsafe { Box::<crate::shard::Shard>::new_zeroed().assume_init() };
    let mut locked = shard.lock();
    // SAFETY: it is emptied before the pool goes, and blocks are only numbers here.
    unsafe {
        assert!(locked.open(pool, || true));
        assert!(locked.keep_batch(Class, &[0; 4]) && locked.take_batch(Class, &mut [0; 4]) == 4);
        assert!(!locked.was_just_given(Class, 1));
    }
    locked.empty();
    drop(locked);
    shard
}
