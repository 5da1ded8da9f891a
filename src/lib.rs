//! A size-aligned slab heap on huge pages, registered once with the RDMA NIC.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!(
    "rdma-heap needs 64-bit Linux. To build elsewhere, list it under \
     [target.'cfg(all(target_os = \"linux\", target_pointer_width = \"64\"))'.dependencies], and put the same \
     cfg on the code that uses it."
);

// The layers, from the bottom. Each group uses only those before it.
mod gauge;
mod os;
mod settings;
mod size;

mod space;

mod pool;

mod global;

mod device;
mod error;

mod attach;

mod arena;
mod cache;

mod stats;
mod upkeep;

mod api;
mod heap;
mod start;

pub use api::{
    at_offset, attach, attach_exposed, base, check_settings, measure_stats, offset_of, size, stats, trim,
};
#[cfg(feature = "bytemuck")]
pub use arena::TypedBuffer;
pub use arena::{
    Arena, ArenaBuilder, ArenaStats, Buffer, BufferKind, ExposedArena, ExposedBuffer, SharedBuffer,
};
pub use attach::Attachment;
pub use cache::public::*;
pub use device::{Access, Descriptor, Device, Keys, Limits, RemoteKey, Sink, Source};
pub use error::{Error, ErrorKind};
pub use gauge::Usage;
pub use heap::RdmaHeap;
pub use settings::{Pages, Settings};
pub use stats::{DeviceStats, Stats};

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
pub use device::verbs::public::*;

#[doc(hidden)]
pub mod internal;
