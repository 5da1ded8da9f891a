//! Arenas: a pool with a limit, an access level and owned buffers.
//!
//! An arena has memory registered before it puts a buffer there, so locating a buffer never makes a system call,
//! unless the attachment is lazy. A *stable* arena takes all of its memory when it is built, and never changes it.
//!
//! Each module uses only those before it in this list:
//!
//! 1. Parts that stand alone: `plan`, `resting`, `waiters`.
//! 2. One arena's state, and all arenas: `store`, `list`.
//! 3. Freeing and allocating: `free`, `block`, `growth`, `alloc`, `open`, `waiting`.
//! 4. What users hold: `buffer`, `handle`, `allocator`, `typed`, `stable`, `exposed`, `shared`, `builder`.

mod alloc;
#[cfg(feature = "allocator-api2")]
mod allocator;
mod block;
mod buffer;
mod builder;
mod exposed;
mod free;
mod growth;
mod handle;
mod list;
mod open;
mod plan;
mod resting;
mod shared;
mod stable;
mod store;
#[cfg(feature = "bytemuck")]
mod typed;
mod waiters;
mod waiting;

pub(crate) use block::Block;
pub use buffer::{Buffer, BufferKind};
pub use builder::ArenaBuilder;
pub use exposed::{ExposedArena, ExposedBuffer};
pub use handle::Arena;
pub(crate) use list::{all_in_use, all_stats, maintain, release_all_idle};
pub use shared::{Lease, SharedBuffer};
pub use stable::ArenaRange;
pub use store::ArenaStats;
#[cfg(feature = "bytemuck")]
pub use typed::TypedBuffer;
