//! Compiles the crate's own protocol files against loom, and runs them under every interleaving.
//!
//! `os`, `pool` and `stacks` stand in for what those files import: the same names, built on loom,
//! with one size class.

#![cfg(test)]
#![allow(dead_code, reason = "the included files have parts that no protocol uses")]

#[path = "../../src/global/depot.rs"]
mod depot;
#[path = "../../src/space/pins.rs"]
mod pins;
#[path = "../../src/arena/shards.rs"]
mod shards;
#[path = "../../src/attach/slot.rs"]
mod slot;
#[path = "../../src/arena/waiters.rs"]
mod waiters;

mod os;
mod pool;

mod stacks {
    pub const FIRST_SLOT: [usize; 2] = [0, 3];

    pub const fn deepest(_: crate::pool::Class) -> usize {
        3
    }
}

mod size {
    pub const KIB: usize = 1024;
}

mod arena_wake_ups;
mod depot_batches;
mod keys;
