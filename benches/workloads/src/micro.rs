//! Bare allocations. An operation is one allocation and one free, and each block's first byte is written, as any
//! program would. Most take `make`, which gives a block of a size, so that an arena can run them too.

use std::hint::black_box;
use std::mem::MaybeUninit;

use crate::{Random, Sample, threads, time};

pub type Block = Box<[MaybeUninit<u8>]>;

/// Writes the first byte. Being volatile, the write keeps the allocation.
#[inline(always)]
pub fn touch(bytes: &mut [MaybeUninit<u8>]) {
    // SAFETY: a reference is valid for writes.
    unsafe { std::ptr::write_volatile(&mut bytes[0], MaybeUninit::new(1)) };
}

#[inline(always)]
pub fn block(size: usize) -> Block {
    let mut block = Box::new_uninit_slice(size);
    touch(&mut block);
    block
}

/// Runs a workload of blocks up to 1 KiB.
pub fn small<B: Send>(name: &str, make: impl Fn(usize) -> B) -> Sample {
    const PAIRS: usize = 6_000_000;
    match name {
        "pair" => time(PAIRS, || (0..PAIRS).for_each(|_| drop(make(64)))),
        "batch" => batches(1000, 1500, make),
        "burst" => batches(100_000, 8, make),
        "random" => replace(100_000, 400_000, Random::small, make),
        "cross" => threads::cross(make),
        _ => panic!("{name:?} is none of pair, batch, burst, random and cross"),
    }
}

/// Allocates each of `sizes`, then frees them in the same order.
#[inline(always)]
pub(crate) fn batch_of<B>(sizes: &[usize], blocks: &mut Vec<B>, make: impl Fn(usize) -> B) {
    blocks.extend(sizes.iter().map(|&size| make(size)));
    black_box(&mut *blocks).clear();
}

fn batches<B>(len: usize, rounds: usize, make: impl Fn(usize) -> B) -> Sample {
    // More sizes than a branch predictor can learn.
    let (mut random, count) = (Random(1), len.max(32_000));
    let (sizes, mut blocks) = (Vec::from_iter((0..count).map(|_| random.small())), Vec::with_capacity(len));
    let mut run =
        |rounds| sizes.chunks(len).cycle().take(rounds).for_each(|sizes| batch_of(sizes, &mut blocks, &make));
    run(2 * count / len);
    time(rounds * len, || run(rounds))
}

/// Replaces random ones of `count` live blocks, and times that once the heap has settled.
#[inline(always)]
pub(crate) fn replace<B>(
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

/// Replaces random ones of `count` blocks, of 64 KiB to `2^high` bytes.
pub fn replace_large<B>(count: usize, high: usize, steps: usize, make: impl Fn(usize) -> B) -> Sample {
    replace(count, steps, |random| random.between(16, high), make)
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
