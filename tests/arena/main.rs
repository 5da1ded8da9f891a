//! Arenas, in a program whose global allocator is the system's.

mod buffers;
mod devices;
mod equality;
mod exposed;
mod features;
mod limit;
mod memory;
mod revoke;
mod shared;
mod stable;
mod waiting;
mod workers;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, ArenaBuilder, Attachment, BufferKind, Limits};

fn stable(size: usize) -> ArenaBuilder {
    Arena::builder().reserve(size).limit(size)
}

/// A test device whose limits differ from the default so.
fn device(change: impl FnOnce(&mut Limits)) -> Attachment<TestDevice> {
    let mut limits = Limits::new();
    change(&mut limits);
    rdma_heap::attach(TestDevice::new().with_limits(limits)).unwrap()
}

/// Buffers of `size`, until the arena refuses.
fn fill<B: BufferKind>(arena: &Arena<B>, size: usize) -> Vec<B> {
    std::iter::from_fn(|| arena.alloc(size).ok()).collect()
}
