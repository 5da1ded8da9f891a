//! Tests of whatever `libcuda.so.1` the loader finds: a real driver, or the stand-in. `scripts/checks/gpu` runs them.

mod device_memory;
mod device_rules;
mod driver;
mod promises;
mod rules;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
