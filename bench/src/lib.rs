//! Workloads that know nothing of their allocator. Each executable in `bin` adds one.
//!
//! A process runs one workload, named by its argument, and prints one [`Sample`].

mod bursts;
mod micro;
#[cfg(feature = "programs")]
mod programs;
mod sample;
pub mod stalls;
mod threads;

pub use micro::replace_large_with;
pub use sample::{Random, Sample, proc_bytes, time};

/// Runs the workload that the first argument names.
pub fn main() {
    let name = std::env::args().nth(1).unwrap_or_default();
    let sample = match name.as_str() {
        "once" => return drop(std::hint::black_box(Box::new(1u8))),
        "once-measured" => time(1, || drop(std::hint::black_box(Box::new(1u8)))),
        "stalls" => return stalls::print(|_| {}),
        "trees" => bursts::trees(),
        "buffers" => bursts::buffers(),
        "pair" => micro::pair(),
        "batch" => micro::batch(3000),
        "random" => micro::replace_small(100_000),
        "random-x10" => micro::replace_small(1_000_000),
        "large" => micro::replace_large(256, 24),
        "extents" => micro::replace_large(2000, 19),
        "extents-x10" => micro::replace_large(20_000, 19),
        "growing" => micro::growing(),
        "cross" => threads::cross(),
        "churn" => threads::churn(),
        "sharing" => threads::false_sharing(),
        "threads-2" => threads::many(2),
        "threads-64" => threads::many(64),
        "counted" => return threads::counted(&Vec::from_iter(std::env::args().skip(2))),
        #[cfg(feature = "programs")]
        _ => programs::run(&name),
        #[cfg(not(feature = "programs"))]
        _ => panic!("no workload is called {name:?}"),
    };
    println!("{sample}");
}

/// Mappings of 8 KiB, whose first halves are buffers that no cache can merge.
pub fn pages_apart(count: usize) -> Vec<memmap2::MmapMut> {
    (0..count).map(|_| memmap2::MmapMut::map_anon(8192).unwrap()).collect()
}

/// The order in which the look-up workloads visit their buffers: each once, and then at random.
pub fn visits(buffers: usize) -> Vec<usize> {
    let mut random = Random(7);
    (0..100_000).map(|visit| if visit < buffers { visit } else { random.below(buffers) }).collect()
}
