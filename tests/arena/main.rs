//! Arenas, in a program whose global allocator is the system's.

mod buffers;
mod equality;
mod exposed;
mod features;
mod limit;
mod memory;
mod revoke;
mod shared;
mod waiting;

use rdma_heap::{Arena, Buffer};

/// Buffers of `size`, until the arena refuses.
fn fill(arena: &Arena, size: usize) -> Vec<Buffer> {
    std::iter::from_fn(|| arena.alloc(size).ok()).collect()
}
