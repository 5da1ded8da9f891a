//! What the executables on this crate share.

use std::hint::black_box;

use rdma_heap::{Arena, Buffer, attach, io_uring::Ring, testing::TestDevice};
use workloads::messages::message;
use workloads::micro::{Block, touch};

/// A device whose pins are real.
pub fn ring() -> Ring {
    Ring::new(io_uring::IoUring::new(8).unwrap()).unwrap()
}

/// A buffer whose first byte has been written, as the peers' blocks are.
#[inline(always)]
pub fn buffer(arena: &Arena, size: usize) -> Buffer {
    let mut buffer = arena.alloc(size).unwrap();
    touch(buffer.spare_capacity_mut());
    buffer
}

/// Attaches a device, and gives a maker of messages on the heap that locates each.
pub fn heap_messages() -> impl Fn(usize) -> Block + Sync {
    let nic = attach(TestDevice::new()).unwrap();
    move |size| {
        let mut message = message(size);
        black_box(nic.locate_mut(&mut message[..]).unwrap().lkey());
        message
    }
}

/// The same in a new arena.
pub fn arena_messages() -> impl Fn(usize) -> Buffer + Sync {
    let (nic, arena) = (attach(TestDevice::new()).unwrap(), Arena::builder().build().unwrap());
    move |size| {
        let mut message = buffer(&arena, size);
        black_box(nic.locate_mut(message.spare_capacity_mut()).unwrap().lkey());
        message
    }
}
