//! The heap as this program's global allocator, and attachments on the test device.

mod attach;
mod fork;
mod hostile_device;
mod layouts;
mod lazily;
mod process;
mod raw;
mod release;
mod segments;
mod settings;
mod stats;
mod threads;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
