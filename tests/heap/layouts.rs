use std::alloc::{GlobalAlloc, Layout};

use rdma_heap_test_support::*;

use crate::HEAP;

fn bytes<'a>(block: *mut u8, len: usize) -> &'a mut [u8] {
    assert!(!block.is_null());
    // SAFETY: the tests pass live blocks of this length.
    unsafe { std::slice::from_raw_parts_mut(block, len) }
}

#[test]
fn every_alignment_holds_through_alloc_zeroed_and_realloc() {
    for align in (0..=23).map(|shift| 1usize << shift) {
        let sizes = [1, align - 1, align, align + 1, 3 * align].map(|size| size.max(1));
        for (size, new_size) in sizes.into_iter().flat_map(|size| sizes.map(|new_size| (size, new_size))) {
            let layout = Layout::from_size_align(size, align).unwrap();
            // SAFETY: each block is freed once, with the layout that it has.
            unsafe {
                let dirty = HEAP.alloc(layout);
                bytes(dirty, size).fill(0xEE);
                HEAP.dealloc(dirty, layout);
                let zeroed = HEAP.alloc_zeroed(layout);
                assert!(bytes(zeroed, size) == vec![0; size], "{layout:?}");
                bytes(zeroed, size).fill(7);
                let moved = HEAP.realloc(zeroed, layout, new_size);
                assert!(
                    bytes(moved, size.min(new_size)) == vec![7; size.min(new_size)],
                    "{layout:?} to {new_size}"
                );
                assert!([dirty, zeroed, moved].iter().all(|block| block.addr().is_multiple_of(align)));
                HEAP.dealloc(moved, Layout::from_size_align(new_size, align).unwrap());
            }
        }
    }
}

#[test]
fn a_block_of_4_gib_can_be_aligned_to_4_gib() {
    let layout = Layout::from_size_align(4 * GIB, 4 * GIB).unwrap();
    // SAFETY: the block is freed once, with its layout.
    unsafe {
        let block = HEAP.alloc(layout);
        bytes(block, 4 * GIB)[4 * GIB - 1] = 1;
        assert_eq!((block.addr() + 4 * GIB - 1) & !(4 * GIB - 1), block.addr());
        assert!(rdma_heap::offset_of(block).unwrap().is_multiple_of(4 * GIB));
        HEAP.dealloc(block, layout);
    }
}

#[test]
fn a_failed_realloc_keeps_the_old_block() {
    for size in [100, 100 * KIB, 5 * MIB] {
        let mut data = vec![9u8; size];
        assert!(data.try_reserve(1 << 60).is_err() && data.try_reserve(2 * rdma_heap::size()).is_err());
        assert!(data == vec![9; size]);
    }
}

#[test]
fn a_growing_vec_stays_where_it_is() {
    alone().run(|| {
        let mut data = Vec::<u8>::with_capacity(100 * MIB);
        let address = data.as_ptr();
        for size in [101 * MIB, 200 * MIB, 1500 * MIB] {
            data.reserve_exact(size);
            assert_eq!(data.as_ptr(), address, "it moved to grow to {size}");
        }
        data.shrink_to(MIB);
        assert_eq!(data.as_ptr(), address);
    });
}

#[test]
fn a_zeroed_block_does_not_touch_fresh_pages() {
    alone().run(|| {
        let before = resident();
        let zeros = std::hint::black_box(vec![0u8; GIB]);
        assert!(resident() < before + 8 * MIB);
        assert_eq!(zeros[GIB / 2], 0);
    });
}

#[test]
fn offsets_and_addresses_convert_both_ways() {
    let (data, on_stack) = (Box::new(1u64), 1u64);
    let offset = rdma_heap::offset_of(&raw const *data).unwrap();
    assert_eq!(rdma_heap::at_offset(offset).unwrap().addr().get(), (&raw const *data).addr());
    assert!(
        rdma_heap::size().is_power_of_two() && rdma_heap::base().addr().is_multiple_of(rdma_heap::size())
    );
    assert_eq!(rdma_heap::offset_of(&raw const on_stack), None);
    assert_eq!(rdma_heap::at_offset(rdma_heap::size()), None);
}
