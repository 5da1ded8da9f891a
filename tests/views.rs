//! What the MPI library's views rest on. One test, since it needs the heap to itself.

use std::alloc::Layout;

use rdma_heap::Access;
use rdma_heap::internal::{raw, views};
use rdma_heap::testing::TestDevice;

const MIB: usize = 1 << 20;

fn alloc(bytes: usize) -> *mut u8 {
    raw::alloc(Layout::from_size_align(bytes, 16).unwrap(), false).unwrap().as_ptr()
}

#[test]
fn a_region_that_is_split_on_the_way_gives_the_key_and_the_hold_of_the_right_part() {
    let (hole, block) = (alloc(400 * MIB), alloc(70 * MIB));
    // SAFETY: the blocks are ours, each is freed once, and the device has no peers.
    unsafe {
        let nic = views::attach_lazily(TestDevice::new(), Access::REMOTE_READ).unwrap();
        raw::free(hole).unwrap();
        let regions = rdma_heap::stats().regions;
        let (keys, hold) = views::key_and_hold(&nic, block.addr()..block.addr() + MIB).unwrap();
        assert!(rdma_heap::stats().regions > regions, "the region was not split");
        assert_eq!(nic.device().check_local(block.addr() as u64, MIB, keys.lkey, Access::LOCAL_READ), Ok(()));

        raw::free(block).unwrap();
        rdma_heap::trim();
        assert_eq!(nic.device().registered_bytes(), 0);
        let next = alloc(500 * MIB);
        assert!(!(next..next.add(500 * MIB)).contains(&block), "held addresses were used again");
        drop(hold);
    }
}
