//! Workloads on one thread. An operation is one allocation and one free, and each block's first
//! byte is written, as any program would.

use std::hint::black_box;
use std::mem::MaybeUninit;

use crate::{Random, Sample, time};

pub(crate) type Block = Box<[MaybeUninit<u8>]>;

#[inline(always)]
pub(crate) fn block(size: usize) -> Block {
    let mut block = Box::new_uninit_slice(size);
    // SAFETY: no workload asks for an empty block. Being volatile, the write keeps the allocation.
    unsafe { block.as_mut_ptr().write_volatile(MaybeUninit::new(1)) };
    block
}

pub(crate) fn pair() -> Sample {
    const PAIRS: usize = 15_000_000;
    time(PAIRS, || (0..PAIRS).for_each(|_| _ = black_box(block(64).as_ptr())))
}

/// Allocates each of `sizes`, then frees them in the same order.
#[inline(always)]
pub(crate) fn batch_of(sizes: &[usize], blocks: &mut Vec<Block>) {
    blocks.extend(sizes.iter().map(|&size| block(size)));
    black_box(&mut *blocks).clear();
}

pub(crate) fn batch(rounds: usize) -> Sample {
    let mut random = Random(1);
    // More sizes than a branch predictor can learn.
    let (sizes, mut blocks) = (Vec::from_iter((0..32_000).map(|_| random.small())), Vec::with_capacity(1000));
    let mut run =
        |rounds| sizes.chunks(1000).cycle().take(rounds).for_each(|sizes| batch_of(sizes, &mut blocks));
    run(64);
    time(rounds * 1000, || run(rounds))
}

/// Replaces random ones of `count` live blocks, and times that once the heap has settled.
#[inline(always)]
fn replace<B>(
    count: usize,
    steps: usize,
    size: impl Fn(&mut Random) -> usize,
    make: impl Fn(usize) -> B,
) -> Sample {
    let mut random = Random(2);
    let mut blocks: Vec<(usize, Option<B>)> = (0..count).map(|_| (0, None)).collect();
    let (mut live, mut most) = (0, 0);
    let mut run = |steps| {
        for _ in 0..steps {
            let (slot, size) = (&mut blocks[random.below(count)], size(&mut random));
            slot.1 = None;
            live = live + size - slot.0;
            most = most.max(live);
            *slot = (size, Some(make(size)));
        }
    };
    run(steps.max(4 * count));
    let sample = time(steps, || run(steps));
    Sample { live: most as f64, ..sample }
}

pub(crate) fn replace_small(count: usize) -> Sample {
    replace(count, 1_000_000, Random::small, block)
}

pub(crate) fn replace_large(count: usize, high: usize) -> Sample {
    replace(count, 150_000, |random| random.between(16, high), block)
}

/// The `large` workload, for an allocator that cannot be the global one.
pub fn replace_large_with<B>(steps: usize, make: impl Fn(usize) -> B) -> Sample {
    replace(256, steps, |random| random.between(16, 24), make)
}

/// An operation is one container, grown from nothing to between 16 bytes and 256 KiB.
pub(crate) fn growing() -> Sample {
    const ROUNDS: usize = 20_000;
    let (mut random, mut kept) = (Random(3), vec![(Vec::new(), String::new()); 64]);
    time(2 * ROUNDS, || {
        for round in 0..ROUNDS {
            let (mut numbers, mut text) = (Vec::new(), String::new());
            (0..random.between(1, 15) as u64).for_each(|number| numbers.push(number));
            (0..random.between(0, 12)).for_each(|_| text.push_str("sixteen letters."));
            kept[round % 64] = black_box((numbers, text));
        }
    })
}
