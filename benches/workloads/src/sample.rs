//! What one run of one workload measures.

use std::time::Instant;
use std::{fmt, str::FromStr};

/// One run's figures.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    /// For one operation.
    pub nanoseconds: f64,
    /// The process's peak resident bytes.
    pub peak: f64,
    /// Its bytes on huge pages when the clock stopped.
    pub huge: f64,
    /// The most bytes that the workload had live, where it counts them.
    pub live: f64,
    /// What the workload computed, where that must be the same on every allocator.
    pub result: f64,
}

/// The bytes on a line of a file in `/proc/self`.
fn proc_bytes(file: &str, label: &str) -> f64 {
    let text = std::fs::read_to_string(format!("/proc/self/{file}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(label)).unwrap();
    1024.0 * line.trim_end_matches("kB").trim().parse::<f64>().unwrap()
}

/// Times `work`, which does this many operations.
pub fn time(operations: usize, work: impl FnOnce()) -> Sample {
    let start = Instant::now();
    work();
    Sample::new(start.elapsed().as_nanos() as f64 / operations as f64)
}

impl Sample {
    /// A time for one operation, with the process's memory as it is now.
    pub fn new(nanoseconds: f64) -> Self {
        let (peak, huge) = (proc_bytes("status", "VmHWM:"), proc_bytes("smaps_rollup", "AnonHugePages:"));
        Self { nanoseconds, peak, huge, ..Self::default() }
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3} {} {} {} {}", self.nanoseconds, self.peak, self.huge, self.live, self.result)
    }
}

impl FromStr for Sample {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_whitespace().filter_map(|word| word.parse().ok()).collect::<Vec<_>>()[..] {
            [nanoseconds, peak, huge, live, result] => Ok(Self { nanoseconds, peak, huge, live, result }),
            _ => Err(format!("not a sample: {text:?}")),
        }
    }
}

/// A linear congruential generator: two instructions, so that it hides little of what is measured.
pub struct Random(pub u64);

impl Random {
    /// A number below `bound`, which is below 2^32.
    #[inline(always)]
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (((self.0 >> 32) * bound as u64) >> 32) as usize
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).for_each(|last| items.swap(last, self.below(last + 1)));
    }

    /// From 8 bytes to 1 KiB, evenly.
    #[inline(always)]
    pub fn small(&mut self) -> usize {
        8 + self.below(1017)
    }

    /// From `2^low` to `2^high`, with each power of two as likely as the next.
    #[inline(always)]
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        let floor = 1 << (low + self.below(high - low));
        floor + self.below(floor)
    }
}
