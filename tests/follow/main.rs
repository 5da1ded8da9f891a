//! Pinned and resident memory follow live memory, with default settings, while the program goes on working.

mod blocks;
mod caches;
mod drain;
mod locate;
mod shortage;
mod slow_device;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Attachment, Limits, attach};

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

/// A device that faults nothing in, so that a test can register gigabytes under any memlock limit.
fn lean_device(max_len: usize) -> TestDevice {
    let mut limits = Limits::new();
    (limits.pins, limits.max_len) = (false, max_len);
    TestDevice::new().with_unique_keys().with_limits(limits)
}

fn lean_nic() -> Attachment<TestDevice> {
    attach(lean_device(usize::MAX)).unwrap()
}

fn first_region() -> usize {
    rdma_heap::internal::system::first_region().unwrap().0
}

/// Locates an untouched block, and has the device check that the key covers all of it.
#[track_caller]
fn locate_whole(nic: &Attachment<TestDevice>, block: &mut Vec<u8>) {
    let (address, len) = (block.as_ptr() as u64, block.capacity());
    let spare = block.spare_capacity_mut();
    let lkey = nic.locate_mut(&mut spare[len / 2..][..1]).unwrap().lkey();
    nic.device().check_local(address, len, lkey, rdma_heap::Access::LOCAL_WRITE).unwrap();
}
