//! Turns grains into blocks: small ones in slabs, large ones as extents that coalesce.
//!
//! This layer knows no device, and reads and writes nothing in the memory that it manages, except to zero or move a
//! block on request. It never grows by itself: the owner of a pool grows its [`Zone`].
//!
//! Each module uses only those before it in this list:
//!
//! 1. Sizes and requests: `class`, `want`, `budget`.
//! 2. The side tables' entries, and then the tables: `page`, `bitmap`, `edge`, `grain`, `class_map`, `tables`, `blocks`.
//! 3. Containers: `stacks`, `tree`, `lists`, `slab`.
//! 4. Grains into extents: `zone`, `contents`, `shares`.
//! 5. Extents into blocks: `source`.
//! 6. The caches over that: `pieces`, `shard`, `shard_list`, `shards`.
//!
//! Locks nest in this order: a zone's `reshaping`, the list of shards, a shard, a class's slabs, an arena's shares, a
//! zone's state.

mod bitmap;
mod blocks;
mod budget;
mod class;
mod class_map;
mod contents;
mod edge;
mod grain;
mod lists;
#[cfg(test)]
mod model;
mod page;
mod pieces;
mod shard;
mod shard_list;
mod shards;
mod shares;
mod slab;
mod source;
mod stacks;
mod tables;
mod tree;
mod want;
mod zone;

pub use blocks::Misuse;
pub(crate) use blocks::{Found, Large};
pub(crate) use budget::Budget;
pub(crate) use class::{CLASSES, Class, Fit, LARGE_SLAB, UNIT};
pub(crate) use class_map::ClassMap;
pub(crate) use contents::LEAST_TO_MOVE_SPARSELY;
pub(crate) use page::Owner;
pub(crate) use shard_list::ShardList;
pub(crate) use shards::Shards;
pub(crate) use shares::Shares;
pub(crate) use source::{Pool, report_double_free};
pub(crate) use stacks::Stacks;
pub(crate) use tables::{Node, Tables};
pub(crate) use tree::{Nodes, Tree};
pub(crate) use want::{Kind, Placing, Want};
pub(crate) use zone::{
    Claim, Growth, Pin, Policy, Purpose, Reshaping, SlabGrains, Stable, State, Urgency, User, Zone, Zones,
};
