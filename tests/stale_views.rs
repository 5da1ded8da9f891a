//! A key that another library holds must never be dead where a block lives. One test, since it trims the heap.
//!
//! The library here is the worst there could be: it hears of no `munmap`, keeps its keys for a random time, and asks
//! for ranges that run over several blocks and over freed memory, as UCX does when it merges its regions.

use std::alloc::Layout;
use std::ops::Range;

use rdma_heap::internal::blocks;
use rdma_heap::internal::views;
use rdma_heap::raw;
use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena};
use rdma_heap_test_support::{MIB, Random};

#[test]
fn no_held_key_is_stale_for_a_live_block() {
    let mut random = Random(1);
    let mut below = |bound| random.below(bound);
    let arena = blocks::exposed_lazily(Arena::builder().reserve(4 * MIB).limit(usize::MAX)).build().unwrap();
    // SAFETY: the device has no peers.
    let nics = [unsafe { views::attach_lazily(TestDevice::new(), Access::REMOTE_READ) }.unwrap()];
    let (mut blocks, mut held) =
        (Vec::<Range<*mut u8>>::new(), Vec::<(Range<usize>, u32, views::Hold)>::new());
    let (mut spanning, mut dead) = (0, 0);
    let check = |range: &Range<usize>, lkey| {
        nics[0].device().check_local(range.start as u64, range.len(), lkey, Access::LOCAL_READ)
    };
    for step in 0..3000 {
        match below(12) {
            0..3 if blocks.len() < 8 => {
                let layout =
                    Layout::from_size_align(1 + below([MIB / 4, 3 * MIB, 12 * MIB][step % 3]), 16).unwrap();
                let block = if below(2) == 0 {
                    raw::alloc(layout, false)
                } else {
                    raw::alloc_in(&arena, layout, None)
                };
                let block = block.unwrap().as_ptr();
                blocks.push(block..block.wrapping_add(layout.size()));
            }
            3..6 if !blocks.is_empty() => {
                // SAFETY: the block is ours, and leaves the list.
                unsafe { raw::free(blocks.swap_remove(below(blocks.len())).start) }.unwrap()
            }
            6..9 if !blocks.is_empty() => {
                let block = &blocks[below(blocks.len())];
                let range =
                    block.start.addr() - below(2) * below(MIB)..block.end.addr() + below(2) * below(3 * MIB);
                let keyed = held.iter().map(|view| view.0.len()).sum();
                if let Some((keys, hold, _)) = views::key_and_hold(&nics[0], range.clone(), keyed).unwrap() {
                    assert_eq!(check(&range, keys.lkey), Ok(()), "step {step}");
                    spanning += usize::from(range.len() > block.end.addr() - block.start.addr());
                    held.push((range, keys.lkey, hold));
                }
            }
            9 => rdma_heap::trim(),
            // SAFETY: every key is used only while its hold lives.
            10 => _ = unsafe { views::make_room(&nics) },
            _ => held.retain(|_| below(3) != 0),
        }
        for (range, lkey, _) in &held {
            dead += usize::from(check(range, *lkey).is_err());
            for block in &blocks {
                let shared = range.start.max(block.start.addr())..range.end.min(block.end.addr());
                assert!(
                    shared.is_empty() || check(&shared, *lkey).is_ok(),
                    "step {step}: {range:x?}, {block:?}"
                );
            }
        }
    }
    assert!(spanning > 100 && dead > 100, "too little was tried: {spanning} wide ranges, {dead} dead keys");
}
