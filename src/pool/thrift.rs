//! How much the caches over a pool may hold, so that many busy threads keep within the bound on pinned memory.

use super::ExtentCache;
use crate::size::MIB;

/// The bytes that all of a pool's caches may have room for. They are seldom more than two thirds full.
pub(crate) fn cache_allowance(permanent: usize, live: usize) -> usize {
    9 * MIB + permanent / 4 + live / 8
}

/// How many times each cache's room is halved.
#[derive(Clone, Copy, Default, PartialEq, Eq, Debug)]
pub(crate) struct Thrift(pub(crate) u8);

impl Thrift {
    pub(crate) const NONE: Self = Self(0);
    /// Here the larger classes are down to one block each, so more would save little.
    pub(crate) const MOST: Self = Self(5);

    /// The least that brings `bytes` within `allowance`.
    pub(crate) fn to_fit(bytes: usize, allowance: usize) -> Self {
        Self((0..Self::MOST.0).find(|halvings| bytes >> halvings <= allowance).unwrap_or(Self::MOST.0))
    }

    /// What is left of `bytes`.
    #[inline]
    pub(crate) const fn of(self, bytes: usize) -> usize {
        bytes >> self.0
    }

    /// The bytes that an [`ExtentCache`] may hold.
    #[inline]
    pub(crate) fn extent_room(self) -> usize {
        self.of(ExtentCache::CAP)
    }
}
