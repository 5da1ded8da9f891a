//! Heap profiles and the checked mode.

#[path = "../support/mod.rs"]
mod support;

mod checks;
mod estimates;
mod files;
mod reader;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
