//! Workloads on several threads.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::scope;

use crate::micro::{batch_of, block};
use crate::{Random, Sample, time};

/// One end of a loop on which a producer and a consumer pass batches of blocks, full one way and empty the other.
pub(crate) struct Conveyor<B>(Receiver<Vec<B>>, SyncSender<Vec<B>>);

impl<B> Conveyor<B> {
    /// The producer's end and the consumer's, with this many empty batches on the loop.
    pub(crate) fn ends(batches: usize, len: usize) -> [Self; 2] {
        let ((full, are_full), (empty, are_empty)) = (sync_channel(batches), sync_channel(batches));
        (0..batches).for_each(|_| empty.send(Vec::with_capacity(len)).unwrap());
        [Self(are_empty, full), Self(are_full, empty)]
    }

    /// Works on the next batch and sends it on. False once the other end has gone.
    #[inline(always)]
    pub(crate) fn pass(&self, work: impl FnOnce(&mut Vec<B>)) -> bool {
        // Polling keeps both threads on their cores, and the scheduler out of the figure, unless cores are short.
        let mut polls = 0u32;
        let mut batch = loop {
            match self.0.try_recv() {
                Ok(batch) => break batch,
                Err(std::sync::mpsc::TryRecvError::Disconnected) => return false,
                Err(_) if polls > 2000 => std::thread::yield_now(),
                Err(_) => std::hint::spin_loop(),
            }
            polls = polls.saturating_add(1);
        };
        work(&mut batch);
        self.1.send(batch).is_ok()
    }
}

/// One thread allocates and another frees. They pass blocks 1,000 at a time, so that the channel is
/// a small part of the cost.
pub(crate) fn cross<B: Send>(make: impl Fn(usize) -> B) -> Sample {
    const BATCHES: usize = 800;
    let ([producer, consumer], mut random) = (Conveyor::ends(8, 1000), Random(4));
    time(BATCHES * 1000, || {
        scope(|scope| {
            let consumer = scope.spawn(move || (0..BATCHES).all(|_| consumer.pass(Vec::clear)));
            for _ in 0..BATCHES {
                assert!(producer.pass(|blocks| blocks.extend((0..1000).map(|_| make(random.small())))));
            }
            assert!(consumer.join().unwrap());
        });
    })
}

/// An operation is one thread, which allocates 500 blocks and leaves 50 to its parent.
pub(crate) fn churn() -> Sample {
    const THREADS: usize = 500;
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
    const BATCHES: usize = 25_600;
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
                        .for_each(|sizes| batch_of(sizes, &mut blocks, block));
                });
            }
        });
    })
}
