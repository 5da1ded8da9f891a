//! Blocks by bare pointer, which the C library is built on.

use std::alloc::{GlobalAlloc, Layout};

use rdma_heap::Arena;
use rdma_heap::internal::blocks;
use rdma_heap::raw::{self, Misuse};
use rdma_heap_test_support::*;

use crate::HEAP;

#[test]
fn a_pointer_that_is_not_a_live_block_is_refused() {
    alone().run(|| {
        let arena = Arena::builder().build().unwrap();
        for size in [0, 48, 5000, 20 * KIB, 100 * KIB, 3 * MIB] {
            let layout = Layout::from_size_align(size, 16).unwrap();
            for block in [raw::alloc(layout, false), raw::alloc_in(&arena, layout, None)]
                .map(|block| block.unwrap().as_ptr())
            {
                assert!(raw::usable_size(block).unwrap() >= size);
                // SAFETY: the block is ours, and the other pointers are to be refused.
                unsafe {
                    for inside in [1, 16, 4096, 64 * KIB].into_iter().filter(|&inside| inside < size) {
                        assert_eq!(
                            raw::free(block.add(inside)),
                            Err(Misuse::NotABlock),
                            "{inside} into {size}"
                        );
                    }
                    assert_eq!(raw::free(block), Ok(()));
                    assert!(raw::free(block).is_err(), "a double free of {size} bytes");
                }
            }
        }
        // SAFETY: these are to be refused.
        unsafe {
            assert_eq!(raw::free([0u8].as_mut_ptr()), Err(Misuse::Foreign));
            assert_eq!(raw::free(rdma_heap::base()), Err(Misuse::NotABlock));
        }
    });
}

#[test]
fn realloc_keeps_the_contents_and_the_arena() {
    let arena = Arena::builder().build().unwrap();
    let layout = |size| Layout::from_size_align(size, 16).unwrap();
    for mut block in [raw::alloc(layout(8), true), raw::alloc_in(&arena, layout(8), None)].map(Result::unwrap)
    {
        let in_arena = blocks::is_in(&arena, block.as_ptr());
        // SAFETY: the block is ours throughout, and at least 8 bytes long.
        unsafe {
            block.cast().write(77u64);
            for size in [9, 3000, 40 * KIB, 900 * KIB, 5 * MIB, 50 * KIB, 20 * KIB, 8] {
                block = raw::realloc(block, layout(size)).unwrap();
                assert_eq!(
                    (block.cast::<u64>().read(), blocks::is_in(&arena, block.as_ptr())),
                    (77, in_arena)
                );
                assert!((size..=2 * size + 16).contains(&raw::usable_size(block.as_ptr()).unwrap()));
            }
            raw::free(block.as_ptr()).unwrap();
        }
    }
    assert_eq!(arena.stats().in_use.current, 0);
}

#[test]
fn a_double_free_is_caught_when_its_batch_returns() {
    alone().run_saying(&["freed twice"], || {
        let layout = Layout::new::<[u8; 3000]>();
        // SAFETY: not at all. This is the bug that the slab's bitmap is there to catch.
        unsafe {
            let (_kept, block) = (HEAP.alloc(layout), HEAP.alloc(layout));
            HEAP.dealloc(block, layout);
            HEAP.dealloc(block, layout);
            rdma_heap::trim();
            assert_ne!(HEAP.alloc(layout), HEAP.alloc(layout));
        }
    });
}
