//! Workloads that know nothing of their allocator. Each executable in `ours` and `peers` adds one.
//!
//! A process runs one workload, named by its arguments, and prints one [`Sample`].

mod arrays;
mod bursts;
pub mod messages;
pub mod micro;
#[cfg(feature = "programs")]
mod programs;
mod sample;
mod scale;
pub mod stalls;
mod threads;

pub use sample::{Random, Sample, time};

/// Calls `run` with the process's arguments.
pub fn with_arguments(run: impl FnOnce(&[&str])) {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    run(&Vec::from_iter(arguments.iter().map(String::as_str)));
}

/// An argument that is a number.
pub fn number(word: &str) -> usize {
    word.parse().unwrap_or_else(|_| panic!("{word:?} is not a number"))
}

/// Runs the workload that the process's arguments name.
pub fn main() {
    with_arguments(run);
}

/// Runs a workload on the global allocator.
pub fn run(words: &[&str]) {
    let sample = match *words {
        ["once"] => return drop(std::hint::black_box(Box::new(1u8))),
        ["stalls"] => return stalls::print(|_| {}),
        ["small", name] => micro::small(name, micro::block),
        ["large"] => micro::replace_large(256, 24, 60_000, micro::block),
        ["growing"] => micro::growing(),
        ["messages", ref rest @ ..] => messages::Load::parse(rest).time(messages::message),
        ["streams"] => arrays::streams(),
        ["stencil"] => arrays::stencil(),
        ["temporaries"] => arrays::temporaries(),
        ["trees"] => bursts::trees(),
        ["buffers"] => bursts::buffers(),
        ["store"] => bursts::store(),
        ["churn"] => threads::churn(),
        ["sharing"] => threads::false_sharing(),
        ["threads", count] => threads::many(number(count)),
        ["blocks", count] => micro::replace(number(count), 400_000, Random::small, micro::block),
        ["untouched", mebibytes] => scale::untouched(number(mebibytes) << 20),
        ["crowd-calls", count] => scale::crowd(number(count)).calls,
        ["crowd-lives", count] => scale::crowd(number(count)).lives,
        #[cfg(feature = "programs")]
        [name] => programs::run(name),
        _ => panic!("no workload is called {words:?}"),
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
