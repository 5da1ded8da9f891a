//! Programs whose true split is known.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::mem::forget;

use rdma_heap::raw;
use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena};
use rdma_heap_test_support::{Fresh, GIB, KIB, MIB, Random};

use crate::reader::{at, block, leak, profiles_of, site};

/// 64 MiB is then 4,096 samples.
fn often(run: Fresh) -> Fresh {
    run.set("PROFILE_RATE", "16K")
}

#[test]
fn small_and_large_blocks_at_the_default_rate() {
    let Some([_, exit]) = profiles_of(
        |run| run,
        || {
            site::<0>(&mut || leak(200, 2 * GIB));
            site::<1>(&mut || leak(16 * KIB, 2 * GIB));
            site::<2>(&mut || leak(256 * KIB, 2 * GIB));
            site::<3>(&mut || leak(64 * MIB, GIB));
        },
    ) else {
        return;
    };
    exit.assert_split(&[(at::<0>(), 2 * GIB), (at::<1>(), 2 * GIB), (at::<2>(), 2 * GIB), (at::<3>(), GIB)]);
}

#[test]
fn one_stack_with_tiny_and_vast_blocks() {
    let mixed = || (0..black_box(2)).for_each(|turn| leak([64, 64 * MIB][turn], 64 * MIB));
    let Some([_, exit]) = profiles_of(often, || site::<0>(&mut { mixed })) else { return };
    exit.assert_split(&[(at::<0>(), 128 * MIB)]);
}

/// A sampler that counted only refills would blame the first function for the second's blocks.
#[test]
fn churn_beside_live_blocks_of_the_same_size() {
    churn_beside_live_blocks(often);
}

/// There the samples stay among the other blocks.
#[test]
fn churn_beside_live_blocks_in_a_preallocated_heap() {
    churn_beside_live_blocks(|run| often(run).set("INITIAL", "128M"));
}

fn churn_beside_live_blocks(run: fn(Fresh) -> Fresh) {
    let Some([peak, exit]) = profiles_of(run, || {
        for _ in 0..64 * MIB / 256 {
            site::<0>(&mut || (0..5).for_each(|_| drop(block(256))));
            site::<1>(&mut || forget(block(256)));
        }
    }) else {
        return;
    };
    exit.assert_split(&[(at::<0>(), 0), (at::<1>(), 64 * MIB)]);
    assert!(peak.under(at::<0>()) < 20e3);
}

#[test]
fn threads_that_free_each_others_blocks_during_sweeps() {
    let Some([_, exit]) = profiles_of(often, || {
        let (sender, receiver) = std::sync::mpsc::sync_channel::<Vec<Vec<u8>>>(4);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                let sender = sender.clone();
                scope.spawn(move || {
                    for _ in 0..128 {
                        let mut batch = Vec::with_capacity(1024);
                        site::<0>(&mut || batch.extend((0..1024).map(|_| block(128))));
                        site::<1>(&mut || leak(128, 128 * KIB));
                        sender.send(batch).unwrap();
                    }
                });
            }
            drop(sender);
            receiver.iter().for_each(|_| rdma_heap::trim());
        });
        // Each of these allocates less than the mean gap.
        for _ in 0..8192 {
            std::thread::spawn(|| site::<2>(&mut || leak(KIB, 8 * KIB))).join().unwrap();
        }
    }) else {
        return;
    };
    exit.assert_split(&[(at::<0>(), 0), (at::<1>(), 64 * MIB), (at::<2>(), 64 * MIB)]);
}

#[test]
fn a_resized_block_counts_once_at_its_last_size() {
    let Some([_, exit]) = profiles_of(often, || {
        for _ in 0..512 {
            let mut data = Vec::new();
            site::<0>(&mut || data = block(100));
            site::<1>(&mut || (7..=20).for_each(|shift| data.reserve_exact(1 << shift)));
            site::<2>(&mut || data.shrink_to(128 * KIB));
            forget(data);
        }
        for _ in 0..16 * KIB {
            let layout = |size| Layout::from_size_align(size, 16).unwrap();
            let small = raw::alloc(layout(40), true).unwrap();
            // SAFETY: the block is live, and not used again.
            site::<3>(&mut || _ = unsafe { raw::realloc(small, layout(4096)) }.unwrap());
        }
    }) else {
        return;
    };
    exit.assert_split(&[(at::<0>(), 0), (at::<1>(), 0), (at::<2>(), 64 * MIB), (at::<3>(), 64 * MIB)]);
}

#[test]
fn buffers_of_local_and_exposed_arenas() {
    let Some([peak, exit]) = profiles_of(often, || {
        let nic = rdma_heap::attach_lazily(TestDevice::new()).unwrap();
        let local = Arena::builder().limit(GIB).build().unwrap();
        let exposed = Arena::builder().limit(GIB).expose(&nic, Access::REMOTE_WRITE).build().unwrap();
        let mut passing = Vec::with_capacity(256);
        for _ in 0..64 * KIB {
            site::<0>(&mut || drop(local.alloc(KIB).unwrap()));
            site::<1>(&mut || forget(local.alloc(KIB).unwrap()));
        }
        site::<2>(&mut || passing.extend((0..256).map(|_| exposed.alloc(128 * KIB).unwrap())));
    }) else {
        return;
    };
    peak.assert_split(&[(at::<1>(), 64 * MIB), (at::<2>(), 32 * MIB)]);
    exit.assert_split(&[(at::<0>(), 0), (at::<1>(), 64 * MIB), (at::<2>(), 0)]);
}

#[test]
fn the_peak_is_one_moment_and_not_each_stacks_own() {
    let Some([peak, exit]) = profiles_of(often, || {
        let mut held = Vec::with_capacity(256 * KIB);
        site::<0>(&mut || held.extend((0..96 * KIB).map(|_| block(KIB))));
        held.clear();
        site::<1>(&mut || leak(KIB, 64 * MIB));
        site::<2>(&mut || held.extend((0..128 * KIB).map(|_| block(KIB))));
        held.truncate(64 * KIB);
        site::<3>(&mut || leak(MIB, 32 * MIB));
        forget(held);
    }) else {
        return;
    };
    peak.assert_split(&[(at::<0>(), 0), (at::<1>(), 64 * MIB), (at::<2>(), 128 * MIB), (at::<3>(), 0)]);
    exit.assert_split(&[(at::<0>(), 0), (at::<1>(), 64 * MIB), (at::<2>(), 64 * MIB), (at::<3>(), 32 * MIB)]);
}

#[test]
fn a_rate_of_one_is_exact_and_a_stack_begins_in_the_program() {
    #[inline(never)]
    fn caller(size: usize) {
        // SAFETY: the size is not zero.
        black_box(unsafe { crate::HEAP.alloc(Layout::from_size_align(size, 1).unwrap()) });
    }
    let body = || [1, 100, 5000, MIB].into_iter().for_each(caller);
    let Some([_, exit]) = profiles_of(|run| run.set("PROFILE_RATE", "1"), body) else { return };
    assert_eq!(exit.within(1, caller as *const ()), (5101 + MIB) as f64);
}

#[test]
fn sampled_blocks_are_like_any_others() {
    for check in ["0", "1"] {
        often(crate::reader::profiled()).set("CHECK", check).run(|| {
            let (nic, mut random) = (rdma_heap::attach(TestDevice::new()).unwrap(), Random(16));
            let mut blocks: Vec<Vec<u8>> = vec![vec![0]; 500];
            for turn in 0..20_000 {
                let mut new = vec![0; random.size(17)];
                assert!(new.iter().all(|&byte| byte == 0));
                assert!(new.len() > 32 * KIB || !rdma_heap::should_move(&new[..]));
                nic.locate(&new).unwrap();
                new.fill(turn as u8);
                let old = std::mem::replace(&mut blocks[random.below(500)], new);
                assert!(old.iter().all(|&byte| byte == old[0]));
            }
        });
    }
}

#[test]
fn a_preallocated_heap_keeps_its_one_registration() {
    often(crate::reader::profiled()).set("INITIAL", "32M").set("LIMIT", "32M").run(|| {
        let nic = rdma_heap::attach(TestDevice::new()).unwrap();
        (0..100_000).for_each(|_| _ = nic.try_locate(&vec![0u8; 500]).unwrap());
        assert_eq!(rdma_heap::stats().registrations_made, 1);
    });
}
