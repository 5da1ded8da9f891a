//! How long single calls take while the heap grows to 600 MiB and drains again.

use std::hint::black_box;
use std::time::Instant;

use crate::Random;

const VALUES: usize = 1_000_000;

/// The nanoseconds of each call of one kind, in memory that is resident before the first.
struct Times(Vec<u32>);

impl Times {
    fn new() -> Self {
        let mut times = black_box(vec![1; 2 * VALUES]);
        times.clear();
        Self(times)
    }

    fn of<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = black_box(call());
        self.0.push(start.elapsed().as_nanos() as u32);
        result
    }
}

/// Prints the 99.99th percentile and the slowest, in nanoseconds, of `alloc`, `dealloc` and `look_up` in turn.
pub fn print(look_up: impl Fn(&[u8])) {
    let ([mut allocs, mut frees, mut look_ups], mut random) = ([(); 3].map(|()| Times::new()), Random(12));
    let mut make = |size| {
        let mut value: Vec<u8> = allocs.of(|| Vec::with_capacity(size));
        value.push(1);
        look_ups.of(|| look_up(&value));
        value
    };
    let mut values = Vec::with_capacity(VALUES);
    values.extend((0..VALUES).map(|_| make(random.between(4, 12))));
    while values.len() > VALUES / 20 {
        let value = values.swap_remove(random.below(values.len()));
        frees.of(|| drop(value));
    }
    for value in &mut values {
        let old = std::mem::replace(value, make(value.capacity()));
        frees.of(|| drop(old));
    }
    for Times(mut times) in [allocs, frees, look_ups] {
        times.sort_unstable();
        print!("{} {} ", times[times.len() - times.len() / 10_000], times[times.len() - 1]);
    }
}
