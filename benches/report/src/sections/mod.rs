//! The sections of the report. `scripts/bench` knows which of our builds each needs.

mod costs;
mod counts;
mod messages;
mod races;
mod timeline;

use crate::run::Runner;

pub struct Section {
    pub name: &'static str,
    pub title: &'static str,
    pub run: fn(&Runner) -> Outcome,
}

/// A section's results, or why it cannot run on this machine.
type Outcome = Result<Output, String>;

pub struct Output {
    pub text: String,
    pub chart: Option<String>,
}

fn text(text: String) -> Outcome {
    Ok(Output { text, chart: None })
}

const fn section(name: &'static str, title: &'static str, run: fn(&Runner) -> Outcome) -> Section {
    Section { name, title, run }
}

/// In the order of the page.
pub static ALL: [Section; 19] = [
    section("messages", "millions of messages a second, by threads", messages::rates),
    section("locks", "locks taken for one message on 64 threads, the busiest / all", messages::locks),
    section("arena", "small blocks, ours from an arena, in ns", races::arena),
    section("lto", "the global allocator with LTO, in ns", |runner| races::five(runner, "lto")),
    section("no-lto", "the global allocator without LTO, in ns", |runner| races::five(runner, "rust")),
    section("malloc", "`malloc` and `free`, preloaded, in ns", races::malloc),
    section("pairs", "instructions to allocate and free 64 bytes in C", counts::pairs),
    section("more", "other patterns", races::more),
    section("arrays", "array kernels, in ms", races::arrays),
    section("programs", "Rust programs, in ms", races::programs),
    section("instructions", "the Rust programs, in millions of instructions", counts::programs),
    section("malloc-programs", "programs with `malloc` preloaded, in ms", races::malloc_programs),
    section("start", "a program that allocates once, in ms", races::start),
    section("attached", "what a device and a profile cost", costs::attached),
    section("registered", "keys and pinned memory, in ns", costs::registered),
    section("tier", "building 8 GiB and pinning it with io_uring", costs::tier),
    section(
        "stalls",
        "the slowest of a million calls, in µs at the 99.99th percentile / at worst",
        costs::stalls,
    ),
    section("scale", "one operation at ten times the size, in ns", costs::scale),
    section("timeline", "pinned / live memory, in MiB", timeline::section),
];

pub fn names() -> String {
    ALL.each_ref().map(|section| section.name).join(" ")
}

pub fn named(name: &str) -> Result<&'static Section, String> {
    ALL.iter().find(|section| section.name == name).ok_or_else(|| format!("{name:?} is none of: {}", names()))
}
