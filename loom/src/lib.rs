//! Compiles the crate's own protocol files against loom, and runs them under every interleaving.
//!
//! The files are included by path, because they are private, and must be built on loom's atomics and locks.
//! `os` and `pool` stand in for what those files import: the same names, built on loom, with one size class.

#![cfg(test)]
#![allow(dead_code, reason = "the included files have parts that no protocol uses")]

#[path = "../../src/pool/edge.rs"]
mod edge;
#[path = "../../src/global/gate.rs"]
mod gate;
#[path = "../../src/pool/shard.rs"]
mod shard;
#[path = "../../src/attach/slot.rs"]
mod slot;
#[path = "../../src/pool/stacks.rs"]
mod stacks;
#[path = "../../src/arena/waiters.rs"]
mod waiters;

mod os;
mod pool;
use pool::{self as blocks, self as budget, self as class, self as pieces, self as source, self as want};

mod size {
    pub const KIB: usize = 1024;
    pub const MIB: usize = 1024 * KIB;
}

mod arena_wake_ups;
mod fences;
mod keys;
mod shard_batches;
mod sweeps;

/// Three threads have too many interleavings, so their tests stop at a number of preemptions.
fn bounded(preemptions: usize, test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(test);
}
