//! Tests of an arena's caches as a machine with many CPUs would have them.

use rdma_heap_test_support::{KIB, MIB, Random, alone};

use super::shards::Shards;
use crate::Arena;
use crate::pool::{Class, Fit, Shape, Want};

#[test]
fn many_shards_together_keep_little_but_each_keeps_a_size_that_it_repeats() {
    alone().set("INITIAL", "256M").set("UPKEEP", "0").run(|| {
        let arena = Arena::builder().reserve(200 * MIB).build().unwrap();
        let (shards, pool) = (&Shards::new(64).unwrap(), &*arena.store.pool);
        let cycle = |size: usize| {
            let (block, shape) = match Class::of(size, 8) {
                Some(class) => (shards.refill(pool, class, false, || false), Shape::Small(class)),
                None => {
                    let fit = Fit::block(std::alloc::Layout::from_size_align(size, 8).unwrap());
                    let taken = shards.take_extent(fit).or_else(|| pool.take_extent(&Want::new(fit, false)));
                    (taken, Shape::Large(fit.units as u32))
                }
            };
            // SAFETY: the block has just been taken from this pool, in this shape.
            unsafe { shards.give(pool, block.unwrap(), shape, true, || false) };
            shards.holds(block.unwrap(), shape)
        };
        let work = |mut random: Random| {
            cycle(MIB);
            assert!(cycle(MIB));
            (0..2000).for_each(|_| _ = cycle(random.size(20)));
            cycle(33 * KIB);
        };
        // The first round shows how many shards are in use.
        for is_first in [true, false] {
            for seed in 1..=64 {
                std::thread::scope(|scope| _ = scope.spawn(|| work(Random(seed))));
            }
            assert!(shards.bytes() < if is_first { 48 * MIB } else { 24 * MIB }, "{}", shards.bytes());
            // SAFETY: the shards cache for this pool.
            (0..2).for_each(|_| unsafe { shards.drain(pool) });
        }
    });
}
