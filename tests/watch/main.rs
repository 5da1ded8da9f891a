//! Heap profiles, the checked mode, and the view of what is pinned.

mod checks;
mod deaths;
mod estimates;
mod files;
mod reader;
mod spellings;
mod stacks;
mod view;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
