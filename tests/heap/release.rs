use std::hint::black_box;

use rdma_heap_test_support::*;

fn a_gigabyte(random: &mut Random, sizes: std::ops::Range<usize>) -> Vec<Vec<u8>> {
    let (mut blocks, mut total) = (Vec::new(), 0);
    while total < GIB {
        blocks.push(vec![1u8; sizes.start + random.below(sizes.len())]);
        total += blocks.last().unwrap().len();
    }
    assert!(resident() > GIB);
    blocks
}

/// Nothing runs in the background here, so the memory must be back when the last free returns.
#[test]
fn a_freed_gigabyte_goes_back_in_any_order() {
    for sizes in [1..2000, 1..32 * KIB, 32 * KIB..MIB, GIB..GIB + 1] {
        for shuffled in [false, true] {
            alone().case((&sizes, shuffled)).run(|| {
                let mut random = Random(3);
                let mut blocks = a_gigabyte(&mut random, sizes.clone());
                if shuffled {
                    random.shuffle(&mut blocks);
                }
                blocks.into_iter().for_each(|block| drop((block, black_box(vec![0u8; 100]))));
                println!("{sizes:?}, shuffled {shuffled}: {} MiB resident", resident() / MIB);
                assert!(resident() < 128 * MIB);
            });
        }
    }
}

#[test]
fn a_gigabyte_freed_by_a_thread_that_then_idles_goes_back() {
    alone().run(|| {
        let mut blocks = a_gigabyte(&mut Random(4), 1..4000);
        Random(5).shuffle(&mut blocks);
        let (done, is_done) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            drop(blocks);
            done.send(()).unwrap();
            std::thread::park();
        });
        is_done.recv().unwrap();
        assert!(resident() < 128 * MIB, "{} MiB", resident() / MIB);
    });
}

#[test]
fn trim_gives_back_all_but_the_live_pages() {
    alone().run(|| {
        let before = resident();
        drop(black_box(vec![vec![1u8; 3000]; 50_000]));
        rdma_heap::trim();
        assert!(resident() <= before + 4 * MIB, "{} to {}", before, resident());
        assert_eq!(rdma_heap::stats().committed.current, 64 * MIB);
    });
}

#[test]
fn use_that_swings_up_and_down_soon_stops_faulting() {
    alone().run(|| {
        let _steady = black_box(Vec::<u8>::with_capacity(200 * MIB));
        let swing = || {
            let before = resident();
            let block = black_box(vec![1u8; 150 * MIB]);
            let faulted = resident().saturating_sub(before);
            drop(block);
            faulted
        };
        let faulted = [(); 12].map(|()| swing());
        assert!(
            faulted[1] > 50 * MIB && faulted[4..].iter().filter(|&&bytes| bytes > 8 * MIB).count() <= 2,
            "{faulted:?}"
        );
    });
}

/// Whatever holds idle memory, it is released before an allocation is refused for the limit.
#[test]
fn idle_memory_never_fails_an_allocation_at_the_limit() {
    use rdma_heap::{Arena, attach, testing::TestDevice};
    for idler in ["arena", "registered region", "failed reserve"] {
        for wanter in ["vec", "arena"] {
            alone().set("INITIAL", "4M").set("LIMIT", "40M").case((idler, wanter)).run(|| {
                let (nic, idle) = (attach(TestDevice::new()).unwrap(), Arena::builder().build().unwrap());
                match idler {
                    "arena" => drop(Vec::from_iter((0..2500).map(|_| idle.alloc(8000).unwrap()))),
                    "registered region" => drop(nic.locate(&vec![0u8; 20 * MIB]).map(drop)),
                    _ => {
                        nic.device().fail_registrations(1, libc::EIO);
                        nic.reserve(20 * MIB).unwrap_err();
                    }
                }
                match wanter {
                    "vec" => Vec::<u8>::new().try_reserve_exact(24 * MIB).unwrap(),
                    _ => drop(Arena::builder().build().unwrap().alloc(24 * MIB).unwrap()),
                }
            });
        }
    }
}
