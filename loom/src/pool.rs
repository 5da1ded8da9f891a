//! A pool of one class: a list of free blocks under a lock. It has no extents.

use crate::os::Lock;

#[path = "../../src/pool/thrift.rs"]
mod thrift;
pub(crate) use thrift::{Thrift, cache_allowance};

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

    /// So large that a shard, a stack or the depot holds four.
    pub const fn size(self) -> usize {
        32 << 10
    }
}

pub enum Shape {
    Small(Class),
    Large(u32),
}

pub struct Fit;

#[derive(Default)]
pub struct Pool(pub Lock<Vec<usize>>);

impl Pool {
    pub fn handed_out(&self) -> usize {
        0
    }

    pub fn take_blocks<'a>(&self, _: Class, out: &'a mut [usize], _tidy: bool) -> &'a [usize] {
        let mut free = self.0.lock();
        let count = out.len().min(free.len());
        out[..count].fill_with(|| free.pop().unwrap());
        &out[..count]
    }

    pub unsafe fn give_blocks(&self, _: Class, blocks: &[usize]) {
        self.0.lock().extend(blocks);
    }

    pub unsafe fn give_extent(&self, _: usize) {
        unreachable!("no extent was taken");
    }
}

pub struct ExtentCache;

impl ExtentCache {
    pub const CAP: usize = 0;

    pub fn take(&self, _: Fit) -> Option<usize> {
        None
    }

    pub fn put(&self, _: usize, _: usize, _: usize, _: impl FnMut(usize)) -> bool {
        false
    }

    pub fn holds(&self, _: usize, _: usize) -> bool {
        false
    }

    pub fn drain(&self, _: impl FnMut(usize)) {}

    pub fn bytes(&self) -> usize {
        0
    }
}
