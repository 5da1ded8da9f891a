//! What the MPI library's views rest on. The first test has this process's heap to itself.

use std::alloc::Layout;

use rdma_heap::Access;
use rdma_heap::internal::views;
use rdma_heap::raw;
use rdma_heap::testing::TestDevice;
use rdma_heap_test_support::{KIB, MIB, Random, alone};

fn alloc(bytes: usize) -> *mut u8 {
    raw::alloc(Layout::from_size_align(bytes, 1).unwrap(), false).unwrap().as_ptr()
}

#[test]
fn a_key_that_another_library_holds_is_for_its_block_and_its_addresses_stay_out_of_use() {
    let (hole, block) = (alloc(400 * MIB), alloc(70 * MIB));
    // SAFETY: the blocks are ours, each is freed once, and the device has no peers.
    unsafe {
        let nic = views::attach_lazily(TestDevice::new().with_unique_keys(), Access::REMOTE_READ).unwrap();
        raw::free(hole).unwrap();
        let ask = |len| views::key_and_hold(&nic, block.addr()..block.addr() + len, 0).unwrap();
        block.write_bytes(1, 70 * MIB);
        drop(ask(MIB));
        assert!(nic.device().registered_bytes() <= 18 * MIB, "a little of a large block pinned all of it");
        views::make_room(std::slice::from_ref(&nic));
        let (keys, hold, is_new) = ask(70 * MIB).unwrap();
        assert!(is_new && nic.device().registered_bytes() == 70 * MIB);
        assert_eq!(
            nic.device().check_local(block.addr() as u64, 70 * MIB, keys.lkey, Access::LOCAL_READ),
            Ok(())
        );

        raw::free(block).unwrap();
        rdma_heap::trim();
        assert_eq!(nic.device().registered_bytes(), 0);
        let next = alloc(500 * MIB);
        assert!(!(next..next.add(500 * MIB)).contains(&block), "held addresses were used again");
        drop(hold);
    }
}

#[test]
fn another_librarys_key_covers_no_small_block_then_or_later() {
    alone().with_defaults().run(|| {
        let (mut random, mut small, mut holds) = (Random(3), Vec::new(), Vec::new());
        // SAFETY: the device has no peers.
        let nic = unsafe { views::attach_lazily(TestDevice::new(), Access::REMOTE_READ) }.unwrap();
        for _ in 0..200 {
            small.extend((0..100).map(|_| alloc(random.size(14)).addr()));
            let size = 33 * KIB + random.size(20);
            let block = alloc(size);
            // SAFETY: the block is ours, and this long.
            unsafe { block.write_bytes(1, size) };
            holds.extend(views::key_and_hold(&nic, block.addr()..block.addr() + size, 0).unwrap());
        }
        assert!(holds.len() > 150, "only {} large blocks got a key", holds.len());
        assert!(views::key_and_hold(&nic, small[0]..small[0] + 1, 0).unwrap().is_none());
        for registration in nic.device().live() {
            let reach = registration.address as usize..registration.address as usize + registration.len;
            assert!(!small.iter().any(|block| reach.contains(block)));
        }
    });
}

#[test]
fn a_little_of_each_of_many_fields_does_not_keep_them_all_pinned() {
    alone().with_defaults().run(|| {
        // SAFETY: the device has no peers.
        let nic = unsafe { views::attach_lazily(TestDevice::new(), Access::REMOTE_READ) }.unwrap();
        let mut holds = Vec::new();
        for size in [7, 15, 40, 15, 15, 7, 7, 15, 40, 15].map(|size| size * MIB) {
            let field = alloc(size);
            // SAFETY: the block is ours, and this long.
            unsafe { field.write_bytes(1, size) };
            let halo = field.addr()..field.addr() + 32 * KIB;
            holds.extend(views::key_and_hold(&nic, halo, holds.len() * 32 * KIB).unwrap());
        }
        assert!(!holds.is_empty() && nic.device().registered_bytes() <= 24 * MIB);
    });
}

#[test]
fn a_little_of_an_untouched_block_leaves_the_rest_untouched() {
    alone().with_defaults().run(|| {
        // SAFETY: the device has no peers.
        let nic = unsafe { views::attach_lazily(TestDevice::new(), Access::REMOTE_READ) }.unwrap();
        let (block, mut holds) = (alloc(512 * MIB), Vec::new());
        for grain in 0..8 {
            let message = block.wrapping_add((100 + 2 * grain) * MIB);
            // SAFETY: the block is ours, and this long.
            unsafe { message.write_bytes(1, 256 * KIB) };
            holds.push(
                views::key_and_hold(&nic, message.addr()..message.addr() + 256 * KIB, 0).unwrap().unwrap(),
            );
            assert_eq!(nic.device().registered_bytes(), holds.len() * 2 * MIB);
        }
    });
}

#[test]
fn fresh_blocks_take_one_registration_for_each_16_mib() {
    alone().with_defaults().run(|| {
        // SAFETY: the device has no peers.
        let nic = unsafe { views::attach_lazily(TestDevice::new(), Access::REMOTE_READ) }.unwrap();
        let (mut holds, mut keyed) = (Vec::new(), 0);
        alloc(100);
        for size in (1..=48).map(|number| 256 * KIB + 4000 * number) {
            let block = alloc(size);
            // SAFETY: the block is ours, and this long.
            unsafe { block.write_bytes(1, size) };
            holds.push(views::key_and_hold(&nic, block.addr()..block.addr() + size, keyed).unwrap().unwrap());
            keyed += size;
        }
        assert_eq!(nic.device().live().len(), 2);
    });
}

#[test]
fn a_field_that_grows_beside_mpis_pool_adds_little_to_the_peak() {
    alone().with_defaults().run(|| {
        // SAFETY: the device has no peers.
        let nic = unsafe { views::attach_lazily(TestDevice::new(), Access::REMOTE_READ) }.unwrap();
        let (mut holds, mut keyed) = (Vec::new(), 0);
        let mut fill_and_ask = |size, len| {
            let block = alloc(size);
            // SAFETY: the block is ours, and this long.
            unsafe { block.write_bytes(1, size) };
            holds.extend(views::key_and_hold(&nic, block.addr()..block.addr() + len, keyed).unwrap());
            keyed += len;
            block
        };
        fill_and_ask(20 * MIB, 20 * MIB);
        for size in (100..150).step_by(10).map(|size| size * MIB) {
            let field = fill_and_ask(size, 32 * KIB);
            let beyond = views::resident_bytes().unwrap().saturating_sub(20 * MIB + size);
            assert!(beyond <= 28 * MIB, "{} MiB more than is live", beyond / MIB);
            // SAFETY: the block is ours, and is freed once.
            unsafe { raw::free(field) }.unwrap();
        }
    });
}
