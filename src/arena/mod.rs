//! Arenas: a pool with a limit, an access level and owned buffers.
//!
//! An arena has memory registered before it puts a buffer there, so locating a buffer never makes a system call,
//! unless the attachment is lazy.
//!
//! Each module uses only those before it in this list:
//!
//! 1. Parts that stand alone: `plan`, `resting`, `waiters`, `words`, `view`.
//! 2. One arena's state, and all arenas: `store`, `stats`, `list`.
//! 3. Freeing: `settle`, `watched`, `free`, `block`, `fork`.
//! 4. Allocating: `take`, `growth`, `alloc`, `open`, `waiting`.
//! 5. Local buffers: `kind`, `buffer`, `shared`, `equality`.
//! 6. What users hold: `handle`, `allocator`, `typed`, `exposed`, `memfd`, `revoke`, `builder`.

mod alloc;
#[cfg(feature = "allocator-api2")]
mod allocator;
mod block;
mod buffer;
mod builder;
mod equality;
mod exposed;
mod fork;
mod free;
mod growth;
mod handle;
mod kind;
mod list;
mod memfd;
mod open;
mod plan;
mod resting;
mod revoke;
mod settle;
mod shared;
mod stats;
mod store;
mod take;
#[cfg(feature = "bytemuck")]
mod typed;
mod view;
mod waiters;
mod waiting;
mod watched;
mod words;

pub(crate) use block::Block;
pub use buffer::Buffer;
pub use builder::ArenaBuilder;
pub use exposed::{ExposedArena, ExposedBuffer};
pub use handle::Arena;
pub use kind::BufferKind;
pub(crate) use list::{all_in_use, all_stats, give_up_freed_blocks, maintain};
pub use shared::SharedBuffer;
pub use stats::ArenaStats;
#[cfg(feature = "bytemuck")]
pub use typed::TypedBuffer;
pub use view::ArenaView;
