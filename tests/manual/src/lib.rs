//! The names that the manual's Rust examples use without importing them. `scripts/checks/manual` runs those.

pub use std::process::Command;
pub use std::sync::Arc;

pub use ibverbs::ibv_qp_type::IBV_QPT_RC;
pub use ibverbs_sys::ibv_sge;
pub use io_uring::{opcode::ReadFixed, types::Fd};
pub use rdma_heap::libfabric::Domain;
pub use rdma_heap::*;
pub use rdma_heap_device_tests as stand_ins;
pub use {::ibverbs, ::io_uring, memmap2, rdma_heap};
