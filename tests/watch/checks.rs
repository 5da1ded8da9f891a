//! `RDMA_HEAP_CHECK=1`: each fault ends the process with a report, and a correct program runs as ever.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rdma_heap::Arena;
use rdma_heap::raw;
use rdma_heap_test_support::{Fresh, KIB, MIB, Random, alone, assert_mentions, eventually, in_fork};

use crate::HEAP;
use crate::reader::block;

fn checked() -> Fresh {
    alone().set("CHECK", "1")
}

fn layout(size: usize) -> Layout {
    Layout::from_size_align(size, 8).unwrap()
}

/// Names the block on standard error, so that the report can be held to it.
fn announce(block: *mut u8) -> *mut u8 {
    eprintln!("{block:p}");
    black_box(block)
}

fn alloc(size: usize) -> *mut u8 {
    // SAFETY: no test asks for zero bytes.
    announce(unsafe { HEAP.alloc(layout(size)) })
}

fn free(block: *mut u8, size: usize) {
    // SAFETY: the checked mode looks at a free before it touches anything.
    unsafe { HEAP.dealloc(black_box(block), layout(size)) }
}

fn scribble(block: *mut u8, offset: usize) {
    // SAFETY: the block is in quarantine, so it is mapped and is nobody's.
    unsafe { block.add(offset).cast::<[u8; 3]>().write_volatile(*b"abc") };
}

#[track_caller]
fn expect_report(case: impl std::fmt::Debug, words: &[&str], body: impl FnOnce()) {
    if let Some(errors) = checked().case(case).run_to_abort(body) {
        let (address, report) = errors.split_once('\n').unwrap();
        assert_mentions(&report.lines().next().unwrap(), &[address]);
        assert_mentions(&report, words);
    }
}

#[test]
fn a_double_free_is_caught_long_after_and_on_another_thread() {
    for size in [24, 5000, 100_000, 100 * MIB] {
        let words = ["double free", &format!("of {size} bytes"), "allocated by", "freed by", "/watch-"];
        expect_report(size, &words, || {
            let first = alloc(size);
            free(first, size);
            let others: Vec<_> = (0..2000).map(|_| block(size.min(5000))).collect();
            drop(others);
            let address = first.expose_provenance();
            std::thread::spawn(move || free(std::ptr::with_exposed_provenance_mut(address), size))
                .join()
                .unwrap();
        });
    }
}

#[test]
fn an_invalid_free_is_caught() {
    expect_report(0, &["16 bytes into the block of 100 bytes"], || free(alloc(100).wrapping_add(16), 100));
    expect_report(1, &["block of 100 bytes", "up to 1024"], || free(alloc(100), 1000));
    expect_report(2, &["block of 100000 bytes", "up to 16"], || free(alloc(100_000), 8));
    expect_report(3, &["not a block of this heap"], || free(announce([0u8; 8].as_mut_ptr()), 8));
    expect_report(4, &["an arena's"], || {
        let arena = Arena::builder().build().unwrap();
        free(announce(raw::alloc_in(&arena, layout(64), None).unwrap().as_ptr()), 64);
    });
    expect_report(5, &["already freed"], || {
        let old = alloc(MIB);
        free(old, MIB);
        // SAFETY: the checked mode looks at the block before it touches anything.
        black_box(unsafe { HEAP.realloc(old, layout(MIB), 2 * MIB) });
    });
}

#[test]
fn a_write_is_caught_at_exit() {
    for (size, offset) in [(16, 0), (100, 97), (MIB, 777_777)] {
        let bytes = format!("from byte {offset} to byte {}", offset + 2);
        expect_report(size, &["write after free", &format!("of {size} bytes"), &bytes, "\"abc\""], || {
            let freed = alloc(size);
            free(freed, size);
            scribble(freed, offset);
        });
    }
}

#[test]
fn a_write_is_caught_before_the_block_is_used_again() {
    expect_report(0, &["write after free"], || {
        let freed = alloc(4096);
        free(freed, 4096);
        scribble(freed, 8);
        (0..20_000).map(|_| block(4096)).for_each(|new| assert_ne!(new.as_ptr(), freed.cast_const()));
        // SAFETY: takes no pointer. It skips the look at exit.
        unsafe { libc::_exit(0) };
    });
}

#[test]
fn a_write_through_a_pointer_from_before_a_realloc_is_caught() {
    expect_report(0, &["write after free"], || {
        let old = alloc(MIB);
        // SAFETY: the block is live, and has this layout.
        black_box(unsafe { HEAP.realloc(old, layout(MIB), 2 * MIB) });
        scribble(old, 0);
    });
}

#[test]
fn a_realloc_of_a_freed_block_is_caught_whether_or_not_it_would_move() {
    for (old, new) in [(100, 101), (100, 5000), (100_000, 100_001), (100_000, MIB)] {
        expect_report((old, new), &["freed by"], || {
            let block = alloc(old);
            free(block, old);
            // SAFETY: the checked mode looks at a block before it touches anything.
            black_box(unsafe { HEAP.realloc(block, layout(old), new) });
        });
    }
}

#[test]
fn an_arenas_buffers_are_checked() {
    let arena = || Arena::builder().limit(MIB).build().unwrap();
    for closes in [false, true] {
        expect_report(closes, &["write after free", "of 1000 bytes"], || {
            let arena = arena();
            let freed = announce(arena.alloc(1000).unwrap().as_mut_ptr());
            scribble(freed, 0);
            if closes {
                drop(arena);
            } else {
                (0..2000).for_each(|_| drop(arena.alloc(1000).unwrap()));
            }
            // SAFETY: takes no pointer. It skips the look at exit.
            unsafe { libc::_exit(0) };
        });
    }
    expect_report("twice", &["double free"], || {
        let arena = arena();
        let buffer: NonNull<u8> = raw::alloc_in(&arena, layout(64), None).unwrap();
        announce(buffer.as_ptr());
        // SAFETY: the checked mode looks at a free before it touches anything.
        (0..2).for_each(|_| unsafe { raw::free(buffer.as_ptr()) }.unwrap());
    });
}

#[test]
fn the_quarantine_gives_way_to_limits() {
    let errors = checked().set("INITIAL", "16M").set("LIMIT", "16M").run(|| {
        (0..100).for_each(|_| drop(block(6 * MIB)));
        let arena = Arena::builder().limit(256 * KIB).build().unwrap();
        (0..100).for_each(|_| drop(arena.alloc(256 * KIB).unwrap()));
        let take = || drop(arena.alloc_timeout(128 * KIB, Duration::from_secs(30)).unwrap());
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| (0..300).for_each(|_| take()))));
        drop(arena);
        assert_eq!(rdma_heap::stats().arenas, []);
    });
    assert!(errors.is_none_or(|errors| errors.is_empty()));
}

#[test]
fn one_pools_quarantine_gives_way_to_another_pool() {
    checked().set("INITIAL", "4M").set("LIMIT", "64M").run(|| {
        let arena = Arena::builder().build().unwrap();
        for _ in 0..5 {
            (0..5).for_each(|_| drop(block(8 * MIB)));
            drop(arena.alloc(40 * MIB).unwrap());
            drop(block(40 * MIB));
        }
    });
}

#[test]
fn the_quarantine_gives_way_to_a_device_that_is_full() {
    checked().set("INITIAL", "2M").with_memlock(8 << 20).run(|| {
        let ring = io_uring::IoUring::new(2).unwrap();
        let device = rdma_heap::io_uring::Ring::new(ring).unwrap();
        let nic = rdma_heap::attach_lazily(device).unwrap();
        (0..100).for_each(|_| _ = nic.locate(&vec![1u8; MIB]).unwrap());
    });
}

#[test]
fn threads_that_go_on_freeing_do_not_hold_up_one_that_empties_a_quarantine() {
    for in_arena in [false, true] {
        checked().case(in_arena).run(|| {
            const MOST_FREES: usize = 20_000;
            let arena = Arena::builder().build().unwrap();
            let (frees, is_trimmed) = (AtomicUsize::new(0), AtomicBool::new(false));
            let churn = || {
                while !is_trimmed.load(SeqCst) && frees.fetch_add(1, SeqCst) < MOST_FREES {
                    if in_arena { drop(arena.alloc(MIB).unwrap()) } else { drop(block(MIB)) }
                }
            };
            std::thread::scope(|scope| {
                (0..2).for_each(|_| _ = scope.spawn(churn));
                eventually("the quarantine is full", || frees.load(SeqCst) > 100);
                rdma_heap::trim();
                is_trimmed.store(true, SeqCst);
            });
            assert!(frees.load(SeqCst) < MOST_FREES, "trim returned only when the other threads stopped");
        });
    }
}

#[test]
fn a_correct_program_with_threads_and_forks_hears_nothing() {
    let errors = checked().run(|| {
        let shared = Arena::builder().limit(16 * MIB).shared().build().unwrap();
        let churn = |seed| {
            let (mut random, mut blocks) = (Random(seed), vec![Vec::<u8>::new(); 100]);
            for _ in 0..10_000 {
                let data = &mut blocks[random.below(100)];
                assert!(data.iter().all(|&byte| byte == 7));
                data.resize(random.size(17), 7);
                data.shrink_to_fit();
            }
        };
        std::thread::scope(|scope| {
            (0..3).for_each(|seed| _ = scope.spawn(move || churn(seed)));
            let mut kept = Some(shared.alloc_zeroed(4096).unwrap());
            drop(shared.alloc_zeroed(4096).unwrap());
            let child = || {
                drop(kept.take());
                churn(9);
                // SAFETY: no other thread of this process is exiting.
                unsafe { libc::exit(0) }
            };
            assert_eq!(in_fork(child), 0);
            // SAFETY: the buffer is live, and nothing else writes it.
            assert_eq!(unsafe { kept.as_ref().unwrap().as_ptr().read_volatile() }, 0);
        });
    });
    assert!(errors.is_none_or(|errors| errors.is_empty()));
}
