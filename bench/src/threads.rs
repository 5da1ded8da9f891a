//! Workloads on several threads.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::mpsc::sync_channel;
use std::thread::scope;

use crate::micro::{Block, batch_of, block};
use crate::{Random, Sample, time};

/// One thread allocates and another frees. They pass blocks 1,000 at a time, so that the channel is
/// a small part of the cost.
pub(crate) fn cross() -> Sample {
    const BATCHES: usize = 1500;
    let ((full, are_full), (empty, are_empty)) = (sync_channel::<Vec<Block>>(8), sync_channel(8));
    (0..8).for_each(|_| empty.send(Vec::with_capacity(1000)).unwrap());
    // Polling keeps both threads on their cores, and the scheduler out of the figure.
    let next = |queue: &std::sync::mpsc::Receiver<Vec<Block>>| loop {
        match queue.try_recv() {
            Ok(blocks) => break blocks,
            Err(_) => std::hint::spin_loop(),
        }
    };
    time(BATCHES * 1000, || {
        scope(|scope| {
            scope.spawn(move || {
                for _ in 0..BATCHES {
                    let mut blocks = next(&are_full);
                    blocks.clear();
                    empty.send(blocks).unwrap();
                }
            });
            let mut random = Random(4);
            for _ in 0..BATCHES {
                let mut blocks = next(&are_empty);
                blocks.extend((0..1000).map(|_| block(random.small())));
                full.send(blocks).unwrap();
            }
        });
    })
}

/// An operation is one thread, which allocates 500 blocks and leaves 50 to its parent.
pub(crate) fn churn() -> Sample {
    const THREADS: usize = 1000;
    let work = |seed| {
        let mut random = Random(seed);
        let mut blocks: Vec<_> = (0..500).map(|_| block(random.between(3, 13))).collect();
        blocks.truncate(50);
        blocks
    };
    time(THREADS, || (0..THREADS as u64).for_each(|seed| drop(std::thread::spawn(move || work(seed)).join())))
}

/// Two threads each free a block that was allocated next to the other's, and then allocate and write
/// small blocks. It is slow if they end up sharing a cache line. An operation is one write.
pub(crate) fn false_sharing() -> Sample {
    const ROUNDS: usize = 20_000;
    const WRITES: usize = 1000;
    let (neighbours, barrier) = ([block(8), block(8)], &Barrier::new(2));
    time(ROUNDS * WRITES, || {
        scope(|scope| {
            for neighbour in neighbours {
                scope.spawn(move || {
                    drop(neighbour);
                    barrier.wait();
                    for _ in 0..ROUNDS {
                        let mut counter = Box::new(0u64);
                        (0..WRITES).for_each(|_| *black_box(&mut *counter) += 1);
                    }
                });
            }
        });
    })
}

/// The same batches of blocks, from 8 bytes to 256 KiB, shared out among this many threads.
pub(crate) fn many(threads: usize) -> Sample {
    const BATCHES: usize = 51_200;
    time(BATCHES * 200, || {
        scope(|scope| {
            for mut random in (0..threads as u64).map(Random) {
                scope.spawn(move || {
                    let size = |n| if n % 100 == 0 { random.between(13, 18) } else { random.between(3, 11) };
                    let (sizes, mut blocks) = (Vec::from_iter((0..4000).map(size)), Vec::with_capacity(200));
                    sizes
                        .chunks(200)
                        .cycle()
                        .take(BATCHES / threads)
                        .for_each(|sizes| batch_of(sizes, &mut blocks));
                });
            }
        });
    })
}

/// For counting under Valgrind. The arguments are a kind of work, the threads, and the operations of them all.
pub(crate) fn counted(arguments: &[String]) {
    let [kind, threads, operations] = arguments else { panic!("it takes a kind, threads and operations") };
    let (threads, operations): (usize, usize) = (threads.parse().unwrap(), operations.parse().unwrap());
    let (live, low, high) = match kind.as_str() {
        "small" => (2000, 3, 11),
        "medium" => (32, 15, 20),
        "large" | "repeated" => (2, 20, 23),
        _ => panic!("{kind:?} is none of small, medium, large and repeated"),
    };
    let size = |random: &mut Random| if kind == "repeated" { 4 << 20 } else { random.between(low, high) };
    let all_done = &Barrier::new(threads);
    scope(|scope| {
        for mut random in (0..threads as u64).map(Random) {
            scope.spawn(move || {
                let mut blocks = Vec::from_iter((0..live).map(|_| Some(block(size(&mut random)))));
                for _ in 0..operations / threads {
                    let slot = &mut blocks[random.below(live)];
                    *slot = None;
                    *slot = Some(block(size(&mut random)));
                }
                all_done.wait();
            });
        }
    });
}
