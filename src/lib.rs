//! A size-aligned slab heap on huge pages, registered once with the RDMA NIC, so that any `Vec` can go
//! on the wire with no copy and no registration of its own.
//!
//! ```no_run
//! use rdma_heap::{Arena, RdmaHeap, RegistrationCache, Verbs};
//!
//! #[global_allocator]
//! static HEAP: RdmaHeap = RdmaHeap::new();
//!
//! fn main() -> Result<(), rdma_heap::Error> {
//!     let nic = rdma_heap::attach(Verbs::open_best()?)?;
//!     let data = vec![7u8; 1 << 20];
//!     let source = nic.locate(&data[100..])?; // address, length, keys: a table look-up
//!
//!     let arena = Arena::builder().limit(256 << 20).build()?;
//!     let mut buffer = arena.alloc(4096)?; // empty, capacity 4096; owned, Send, 'static
//!     let sink = nic.locate_mut(buffer.spare_capacity_mut())?;
//!
//!     let cache = RegistrationCache::new(&nic)?;
//!     let held = cache.register(b"any memory, ours or not")?; // valid while held
//!     Ok(())
//! }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Make every `Vec`, `Box` and `String` registrable | [`RdmaHeap`], [`Settings`] |
//! | Get keys | [`attach()`], [`Attachment::locate`], [`Verbs`] or another [`Device`] |
//! | Hold message buffers under a limit, or give peers access | [`Arena`], [`Buffer`], [`ExposedBuffer`] |
//! | Keep a cache tier in one range that never changes | [`Arena::ranges`], [`ArenaBuilder::block_size`], [`Lease`] |
//! | Lend a peer one buffer, and take it back | [`Attachment::grant`], [`Grant`] |
//! | Give each tenant a protection domain | [`attach_lazily`], [`Arena::revoke`] |
//! | Let other processes read buffers in place | [`ArenaBuilder::shared`], [`ArenaView`] |
//! | Send from a GPU's own memory | [`GpuArena`], [`DeviceMemory`] |
//! | Send memory that is not the heap's | [`RegistrationCache`] |
//! | See where memory went, and give it back | [`stats()`], [`trim`], [`should_move`] |
//! | See who holds the memory | [`write_profile`] |
//! | List the machine's NICs, and choose a port and a GID | [`survey`] |
//! | Allocate and free by bare pointer | [`raw`] |
//!
//! The manual is in the `docs` folder of the source. The crate has run on Soft-RoCE, and not yet on a
//! hardware NIC.

// The layers, from the bottom. Each group uses only those before it.
mod gauge;
mod os;
mod settings;
mod size;

mod space;

mod pool;

mod watch;

mod global;

mod device;
mod error;

mod prefault;
mod words;

mod registrar;

mod attach;

mod arena;

mod cache;

mod grant;
mod view;

mod gpu;

mod stats;
mod upkeep;

mod api;
mod heap;
pub mod raw;
mod start;
pub mod survey;

pub use api::{
    at_offset, attach, attach_exposed, attach_lazily, base, check_settings, measure_stats, offset_of,
    settings, should_move, size, stats, trim, write_profile,
};
#[cfg(feature = "bytemuck")]
pub use arena::TypedBuffer;
pub use arena::{
    Arena, ArenaBuilder, ArenaRange, ArenaStats, Buffer, BufferKind, ExposedArena, ExposedBuffer, Lease,
    SharedBuffer,
};
pub use attach::{Attachment, ExposedAttachment};
pub use cache::{
    AdoptError, Adoptable, Adopted, CacheBuilder, CacheMode, CacheStats, OwnedSinkGuard, OwnedSourceGuard,
    RawGuard, RegistrationCache, SinkGuard, SourceGuard, Unwatchable,
};
pub use device::verbs::Verbs;
pub use device::{Access, Descriptor, Device, DmaBuf, Keys, Limits, RemoteKey, Sink, Source};
pub use error::{Error, ErrorKind};
pub use gauge::Usage;
pub use gpu::{DeviceMemory, GpuArena, GpuBuffer};
pub use grant::{Grant, GrantError, Grantable};
pub use heap::RdmaHeap;
pub use settings::{Pages, Settings};
pub use size::Size;
pub use stats::{DeviceStats, Stats};
pub use view::{ArenaView, RegisteredView};

#[cfg(feature = "cuda")]
pub use device::cuda;
#[cfg(feature = "ibverbs")]
pub use device::ibverbs;
#[cfg(feature = "io-uring")]
pub use device::io_uring;
#[cfg(feature = "libfabric")]
pub use device::libfabric;
#[cfg(feature = "testing")]
pub use device::testing;

#[doc(hidden)]
pub mod internal;
