//! The C library of [`rdma_heap`]: `librdma_heap.so`, `librdma_heap.a` and `rdma_heap.h`.
//!
//! The header is generated from this crate, so the comments on public items are written for C.
//! No panic leaves it, and a pointer is checked as far as it can be before it is used.

#![allow(non_camel_case_types, reason = "these are C's names")]

mod last_error;

mod blocks;
#[doc(hidden)]
pub mod boundary;

mod device;
mod nic;

mod arena;
mod fabric;
mod shared;
mod stable;
mod verbs;

mod attach;
mod grant;

mod stats;

mod gpu;

pub use arena::*;
pub use attach::*;
pub use blocks::*;
pub use boundary::rdma_heap_last_error;
pub use device::*;
pub use fabric::*;
pub use gpu::*;
pub use grant::*;
pub use nic::*;
pub use shared::*;
pub use stable::*;
pub use stats::*;
pub use verbs::*;
