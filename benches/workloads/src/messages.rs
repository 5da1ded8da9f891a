//! Message buffers on many threads. An operation is one message, allocated and freed.

use std::ops::Range;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use crate::micro::{Block, block};
use crate::threads::Conveyor;
use crate::{Random, Sample, number};

/// A message from the global allocator. Never inlined, so that it is the same call in every executable.
#[inline(never)]
pub fn message(size: usize) -> Block {
    block(size)
}

/// Who frees the messages, how large they are, and how many threads there are.
pub struct Load {
    /// Whether half the threads only allocate, and pass each message to one of the other half to free.
    is_passed: bool,
    /// The sizes, as powers of two.
    powers: Range<usize>,
    /// How many messages one thread keeps, or one pair has under way.
    live: usize,
    threads: usize,
}

/// Replaces some messages, and says how many.
pub type Step<'a> = &'a mut dyn FnMut() -> usize;

impl Load {
    /// Reads `kept|passed small|medium|large THREADS`.
    pub fn parse(words: &[&str]) -> Self {
        let [how @ ("kept" | "passed"), sizes, threads] = *words else {
            panic!("{words:?} is not kept or passed, the sizes, and the threads")
        };
        let (powers, live) = match sizes {
            "small" => (3..11, 2048),
            "medium" => (15..20, 64),
            "large" => (20..23, if how == "kept" { 8 } else { 16 }),
            _ => panic!("{sizes:?} is none of small, medium and large"),
        };
        Self { is_passed: how == "passed", powers, live, threads: number(threads) }
    }

    /// The threads that allocate.
    pub fn producers(&self) -> usize {
        if self.is_passed { self.threads / 2 } else { self.threads }
    }

    /// Calls `drive` on each thread that allocates, and returns what those calls return.
    pub fn run<B: Send, R: Send>(
        &self,
        make: impl Fn(usize) -> B + Sync,
        drive: impl Fn(Step<'_>) -> R + Sync,
    ) -> Vec<R> {
        let make = |random: &mut Random| make(random.between(self.powers.start, self.powers.end));
        let keep = |mut random: Random| {
            let mut kept = Vec::from_iter((0..self.live).map(|_| Some(make(&mut random))));
            drive(&mut || {
                for _ in 0..16 {
                    let slot = &mut kept[random.below(self.live)];
                    *slot = None;
                    *slot = Some(make(&mut random));
                }
                16
            })
        };
        let pass = |mut random: Random| {
            let len = self.live / 4;
            let [producer, consumer] = Conveyor::ends(4, len);
            std::thread::scope(|scope| {
                scope.spawn(move || while consumer.pass(Vec::clear) {});
                let result = drive(&mut || {
                    assert!(producer.pass(|batch| batch.extend((0..len).map(|_| make(&mut random)))));
                    len
                });
                drop(producer);
                result
            })
        };
        let work = &|seed| if self.is_passed { pass(Random(seed)) } else { keep(Random(seed)) };
        std::thread::scope(|scope| {
            let threads = (0..self.producers() as u64).map(|seed| scope.spawn(move || work(seed)));
            Vec::from_iter(threads).into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// The time between two messages of all the threads together, once the heap has grown to fit them.
    pub fn time<B: Send>(&self, make: impl Fn(usize) -> B + Sync) -> Sample {
        let all_are_warm = Barrier::new(self.producers());
        let rates = self.run(make, |step| {
            rate(step, 32 * self.live, Duration::from_millis(25));
            all_are_warm.wait();
            let rate = rate(step, 0, Duration::from_millis(60));
            // Unmapping its messages would slow the threads that are still being timed.
            all_are_warm.wait();
            rate
        });
        Sample::new(1e9 / rates.iter().sum::<f64>())
    }
}

/// Messages a second, over at least this many of them and this long.
pub fn rate(step: Step<'_>, messages: usize, duration: Duration) -> f64 {
    let (start, mut done) = (Instant::now(), 0);
    while done < messages || start.elapsed() < duration {
        done += (0..8).map(|_| step()).sum::<usize>();
    }
    done as f64 / start.elapsed().as_secs_f64()
}
