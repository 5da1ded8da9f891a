use std::sync::Barrier;

use rdma_heap::{Arena, ErrorKind};
use rdma_heap_test_support::*;

use crate::fill;

#[test]
fn a_full_send_arena_refuses_at_once_and_leaves_the_receive_arena_alone() {
    let [sends, receives] =
        ["sends", "receives"].map(|name| Arena::builder().name(name).limit(4 * MIB).build().unwrap());
    let mut posted = fill(&sends, 8000);
    let error = sends.alloc(8000).unwrap_err();
    assert_eq!((posted.len(), error.kind(), sends.stats().refusals), (512, ErrorKind::ArenaFull, 2));
    assert_mentions(&error, &["\"sends\"", "8000 bytes", "4 MiB of its limit of 4 MiB"]);
    assert!(receives.alloc(8000).is_ok() && receives.stats().refusals == 0);
    posted.pop();
    assert_eq!(fill(&sends, 8000).len(), 1);
}

#[test]
fn a_refusal_counts_the_slabs_of_small_buffers() {
    let arena = Arena::builder().limit(256 * KIB).build().unwrap();
    let _small = [16, 64, 256, 1024].map(|size| arena.alloc(size).unwrap());
    assert_mentions(
        &arena.alloc(2048).unwrap_err(),
        &["take 256 KiB of its limit", "only 1360 bytes", "slab"],
    );
}

#[test]
fn one_free_always_lets_one_through_and_the_limit_is_never_passed() {
    for limit in [64 * KIB, 1000 * KIB, 32 * MIB] {
        for size in [16, 800, 4096, 8000, 40_000, 80_000, 1_100_000, 3 * MIB]
            .into_iter()
            .filter(|&size| size <= limit / 4)
        {
            let arena = Arena::builder().limit(limit).build().unwrap();
            let (mut buffers, mut random) = (fill(&arena, size), Random(size as u64));
            assert!(
                (limit * 3 / 4..=limit).contains(&(buffers.len() * size)),
                "{} of {size} in {limit}",
                buffers.len()
            );
            for _ in 0..50 {
                buffers.swap_remove(random.below(buffers.len()));
                buffers.push(arena.alloc(size).unwrap());
            }
            let stats = arena.stats();
            assert!(
                stats.in_use.peak <= limit && stats.held.peak <= limit.next_multiple_of(2 * MIB),
                "{stats:?}"
            );
        }
    }
}

#[test]
fn memory_cached_by_idle_threads_is_reclaimed_before_a_refusal() {
    let (arena, barrier) = (Arena::builder().limit(8 * MIB).build().unwrap(), Barrier::new(5));
    std::thread::scope(|scope| {
        for size in [100, 3000, 20 * KIB, 200 * KIB] {
            let (arena, barrier) = (&arena, &barrier);
            scope.spawn(move || {
                drop([(); 4].map(|()| arena.alloc(size).unwrap()));
                barrier.wait();
                barrier.wait();
            });
        }
        barrier.wait();
        let whole = arena.alloc(8 * MIB);
        barrier.wait();
        whole.unwrap();
    });
}

#[test]
fn threads_within_the_limit_between_them_are_never_refused() {
    let arena = Arena::builder().limit(MIB).build().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                (0..3000).for_each(|_| drop(Vec::from_iter((0..64).map(|_| arena.alloc(2048).unwrap()))))
            });
        }
    });
}

#[test]
fn what_can_never_fit_is_not_called_full() {
    let arena = Arena::builder().reserve(6 * MIB).limit(10 * MIB).build().unwrap();
    let error = arena.alloc_timeout(7 * MIB, std::time::Duration::MAX).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_mentions(&error, &["7 MiB", "at most 6 MiB"]);
}

#[test]
fn a_description_that_contradicts_itself_is_refused() {
    let named = || Arena::builder().name("a\nb");
    for (builder, words) in [
        (named().reserve(2 * MIB).limit(MIB), "above its limit"),
        (named().limit(0), "below the least"),
        (named().fixed(0, 3 * MIB), "multiples of 2 MiB"),
        (named().fixed(MIB, 4 * MIB), "multiples of 2 MiB"),
    ] {
        assert_mentions(&builder.build().unwrap_err(), &[r#""a\nb""#, words]);
    }
    let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new()).unwrap();
    assert_mentions(
        &named().expose(&nic, rdma_heap::Access::LOCAL_WRITE).build().unwrap_err(),
        &["no remote right"],
    );
    assert!(named().reserve(usize::MAX).build().is_err() && named().fixed(1 << 63, 1 << 63).build().is_err());
}

#[test]
fn the_heaps_limit_binds_local_arenas_and_not_those_apart() {
    alone().set("INITIAL", "16M").set("LIMIT", "32M").run(|| {
        let local = Arena::builder().build().unwrap();
        let buffers = fill(&local, MIB);
        assert_eq!(buffers.len(), 32);
        assert_mentions(&local.alloc(MIB).unwrap_err(), &["RDMA_HEAP_LIMIT"]);
        assert!(Arena::builder().pages(rdma_heap::Pages::Base).build().unwrap().alloc(64 * MIB).is_ok());
    });
}

#[test]
fn an_empty_arena_serves_any_size_or_says_that_it_never_will() {
    for (reserve, limit) in [(3 * MIB, 8 * MIB), (KIB, 2 * MIB), (5 * MIB, 5 * MIB), (0, 3 * MIB)] {
        for builder in [Arena::builder(), Arena::builder().pages(rdma_heap::Pages::Base)] {
            let arena = builder.reserve(reserve).limit(limit).build().unwrap();
            for size in (1..=limit / (256 * KIB)).map(|n| n * 256 * KIB) {
                assert_ne!(
                    arena.alloc(size).err().map(|error| error.kind()),
                    Some(ErrorKind::ArenaFull),
                    "{size} of {limit}"
                );
            }
        }
    }
}

#[test]
fn a_small_buffer_leaves_most_of_a_small_arena_in_one_piece() {
    let arena = Arena::builder().limit(4 * MIB).build().unwrap();
    let _small = arena.alloc(16).unwrap();
    arena.alloc(3 * MIB).unwrap();
}

#[test]
fn an_alignment_above_the_heaps_own_is_refused() {
    // A small heap starts at offset 0, which as an offset is aligned to anything.
    alone().before(with_512_mib_of_addresses).run(|| {
        let arena = Arena::builder().build().unwrap();
        assert!(arena.alloc_aligned(1, 2 * rdma_heap::size()).is_err());
        assert!(arena.alloc_aligned(1, rdma_heap::size()).unwrap().as_ptr() == rdma_heap::base());
    });
}
