//! Large blocks cost what they hold.

use std::alloc::Layout;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdma_heap::internal::blocks;
use rdma_heap::raw;
use rdma_heap::{Arena, trim};
use rdma_heap_test_support::*;

use crate::{first_region, lean_nic, locate_whole};

fn peak_resident() -> usize {
    status("VmHWM:")
}

#[test]
fn a_zeroed_block_in_used_addresses_stays_untouched() {
    for from in ["heap", "heap with upkeep", "arena"] {
        alone().case(from).run(|| {
            let arena = (from != "heap").then(|| Arena::builder().build().unwrap());
            for round in 0..5 {
                let check = |table: &mut [u8]| {
                    for at in [0, 12_345, 400 * MIB + 7, table.len() - 1] {
                        assert_eq!(std::mem::replace(&mut black_box(&mut *table)[at], 1), 0);
                    }
                };
                match arena.as_ref().filter(|_| from == "arena") {
                    Some(arena) => check(&mut arena.alloc_zeroed(900 * MIB + round).unwrap()),
                    None => check(&mut vec![0; 900 * MIB + round]),
                }
            }
            assert!(peak_resident() < 64 * MIB, "{} MiB", peak_resident() / MIB);
        });
    }
}

#[test]
fn a_zeroed_block_in_pinned_memory_is_zero_and_keeps_its_pages() {
    alone().set("UPKEEP", "0").run(|| {
        let nic = lean_nic();
        nic.locate(&vec![7u8; 100 * MIB]).unwrap();
        let zeros = vec![0u8; 100 * MIB];
        assert!(
            nic.try_locate(&zeros).is_ok() && resident() >= 100 * MIB && zeros.iter().all(|&byte| byte == 0)
        );
    });
}

#[test]
fn a_block_that_must_move_to_grow_is_never_there_twice() {
    for from in ["heap", "raw", "arena"] {
        alone().case(from).run(|| {
            let layout = |size| Layout::from_size_align(size, 1).unwrap();
            let arena = (from == "arena").then(|| Arena::builder().build().unwrap());
            let alloc = |size| match &arena {
                Some(arena) => raw::alloc_in(arena, layout(size), None).unwrap(),
                None => raw::alloc(layout(size), false).unwrap(),
            };
            let (old, _in_the_way, len) = (alloc(300 * MIB + 5), alloc(70 * MIB), 300 * MIB + 5);
            // SAFETY: the block is ours, and this long, and only the new pointer is used afterwards.
            let moved = unsafe {
                std::slice::from_raw_parts_mut(old.as_ptr(), len)
                    .chunks_mut(MIB)
                    .zip(1u16..)
                    .for_each(|(part, n)| part.fill(n as u8 | 1));
                let new = match from {
                    "heap" => std::alloc::realloc(old.as_ptr(), layout(len), 310 * MIB),
                    _ => raw::realloc(old, layout(310 * MIB)).unwrap().as_ptr(),
                };
                std::slice::from_raw_parts(new, len)
            };
            assert_ne!(moved.as_ptr(), old.as_ptr());
            assert!(
                moved
                    .chunks(MIB)
                    .zip(1u16..)
                    .all(|(part, n)| part[0] == n as u8 | 1 && part[1..] == part[..part.len() - 1])
            );
            assert!(peak_resident() < 350 * MIB, "{} MiB", peak_resident() / MIB);
        });
    }
}

#[test]
fn a_buffer_that_grows_step_by_step_does_not_pile_up_its_old_selves() {
    for how in ["anew", "realloc", "arena"] {
        alone().with_defaults().case(how).run(|| {
            let (nic, arena, mut block) = (lean_nic(), Arena::builder().build().unwrap(), Vec::new());
            for size in (1..=512).map(|steps| steps * MIB) {
                if how == "arena" {
                    drop(arena.alloc(size).unwrap());
                } else {
                    if how == "anew" {
                        block = Vec::new();
                    }
                    block.reserve_exact(size);
                    locate_whole(&nic, &mut block);
                }
                let pinned = nic.device().registered_bytes();
                assert!(
                    pinned <= first_region() + size * 3 / 2 + 32 * MIB,
                    "{} for {}",
                    pinned / MIB,
                    size / MIB
                );
            }
        });
    }
}

/// Nothing that `free` reads of a live block changes, whatever else happens to the heap.
#[test]
fn blocks_are_freed_by_pointer_while_others_register_and_trim() {
    alone().set("INITIAL", "2M").run(|| {
        let (arena, is_done) = (Arena::builder().build().unwrap(), AtomicBool::new(false));
        std::thread::scope(|scope| {
            for mut random in (0..3).map(Random) {
                let (arena, is_done) = (&arena, &is_done);
                scope.spawn(move || {
                    while !is_done.load(Relaxed) {
                        let layout =
                            |random: &mut Random| Layout::from_size_align(random.size(19), 16).unwrap();
                        let blocks = [
                            raw::alloc(layout(&mut random), false),
                            raw::alloc_in(arena, layout(&mut random), None),
                        ];
                        for (block, is_in_arena) in blocks.into_iter().zip([false, true]) {
                            // SAFETY: the block is ours, and is freed once.
                            let block = unsafe { raw::realloc(block.unwrap(), layout(&mut random)) }.unwrap();
                            assert_eq!(blocks::is_in(arena, block.as_ptr()), is_in_arena);
                            // SAFETY: it is not used again.
                            unsafe { raw::free(block.as_ptr()) }.unwrap();
                        }
                    }
                });
            }
            let churn = scope.spawn(|| {
                for _ in 0..1500 {
                    let (hole, mut block) = (Vec::<u8>::with_capacity(80 * MIB), Vec::with_capacity(3 * MIB));
                    drop(black_box(hole));
                    locate_whole(&lean_nic(), &mut block);
                    drop(block);
                    trim();
                }
            });
            let outcome = churn.join();
            is_done.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}

#[test]
fn a_zeroed_block_in_memory_that_a_device_registered_without_pinning_stays_untouched() {
    alone().set("INITIAL", "256M").run(|| {
        let (_nic, before) = (lean_nic(), resident());
        let zeros = black_box(vec![0u8; 200 * MIB]);
        assert!(resident() < before + 16 * MIB, "{} MiB more", (resident() - before) / MIB);
        assert!(zeros.iter().step_by(4 * KIB).all(|&byte| byte == 0));
    });
}
