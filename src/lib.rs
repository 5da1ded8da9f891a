//! A size-aligned slab heap on huge pages, registered once with the RDMA NIC.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("rdma-heap needs 64-bit Linux");

mod os;
mod size;

mod device;
mod error;

pub use device::{Access, Descriptor, Device, Keys, Limits, RemoteKey, Sink, Source};
pub use error::{Error, ErrorKind};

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
