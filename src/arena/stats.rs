//! One arena's statistics.

use std::sync::atomic::Ordering::Relaxed;

use super::store::Store;
use crate::gauge::Usage;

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

impl Store {
    pub(super) fn stats(&self) -> ArenaStats {
        let _essential = crate::os::Essential::begin();
        ArenaStats {
            name: self.plan.name.to_string(),
            in_use: Usage::new(self.in_use(), self.pool().peak()),
            held: Usage::new(self.pool().shares().held(), self.held.peak().max(self.pool().peak())),
            limit: Some(self.plan.limit).filter(|&limit| limit != usize::MAX),
            refusals: self.refusals.load(Relaxed),
        }
    }
}
