//! What RDMA this machine has, as plain data, for programs that report on it or must choose an address.
//!
//! Looking registers nothing and leaves nothing open.
//!
//! ```no_run
//! use rdma_heap::{Verbs, survey};
//!
//! for name in survey::names()? {
//!     println!("{name} has {} ports", survey::nic(&name)?.ports.len());
//! }
//! let route = survey::route(Some(&survey::best()?.name), None)?;
//! println!("connect queue pairs from port {} and GID index {}", route.port.number, route.gid.index);
//! let nic = rdma_heap::attach(Verbs::open(&route.nic.name)?)?;
//! # Ok::<(), rdma_heap::Error>(())
//! ```

pub use crate::device::verbs::survey::{Choice, Gid, GidKind, Nic, Port, Route, best, names, nic, route};
