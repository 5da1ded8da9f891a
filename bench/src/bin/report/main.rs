//! Runs every workload on every allocator in interleaved rounds, and writes the tables and the chart.
//!
//!     report [--rounds N] [--write DOCS] [SECTION...]

mod chart;
mod contention;
mod instructions;
mod measure;
mod preloaded;
mod sections;
mod stalls;
mod timeline;

use std::path::Path;

use measure::Runner;

const BEGIN: &str = "<!-- scripts/bench writes from here -->";
const END: &str = "<!-- to here -->";

fn main() -> std::io::Result<()> {
    let (mut rounds, mut docs, mut chosen) = (5, None, Vec::new());
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--rounds" => {
                rounds = arguments
                    .next()
                    .and_then(|n| n.parse().ok())
                    .filter(|&n| n > 0)
                    .expect("--rounds takes a number")
            }
            "--write" => docs = arguments.next(),
            name if sections::ALL.iter().any(|section| section.0 == name) => chosen.push(argument),
            other => panic!("{other:?} is none of {:?}", sections::ALL.map(|section| section.0)),
        }
    }
    assert!(docs.is_none() || chosen.is_empty(), "the docs take a whole run, not some sections");

    let mut runner = Runner::new(rounds);
    let mut text = format!("{}\n", machine(rounds));
    for (_, section) in
        sections::ALL.iter().filter(|section| chosen.is_empty() || chosen.contains(&section.0.into()))
    {
        let written = section(&mut runner);
        println!("{written}");
        text += &format!("\n{written}");
    }
    let Some(docs) = docs else { return Ok(()) };
    let page = Path::new(&docs).join("performance.md");
    let old = std::fs::read_to_string(&page)?;
    let (before, after) = old
        .split_once(BEGIN)
        .zip(old.split_once(END))
        .map(|(a, b)| (a.0, b.1))
        .expect("the page has both marks");
    std::fs::write(&page, format!("{before}{BEGIN}\n\n{text}\n{END}{after}"))?;
    std::fs::write(Path::new(&docs).join("pinned.svg"), &runner.timeline)?;
    std::fs::write(Path::new(&docs).join("performance.svg"), chart::draw(&runner.bars))
}

fn machine(rounds: usize) -> String {
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let (cpuinfo, transparent) = (read("/proc/cpuinfo"), read("/sys/kernel/mm/transparent_hugepage/enabled"));
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "))
        .map_or("unknown", |it| it.1);
    let mode = transparent.split(['[', ']']).nth(1).unwrap_or("absent");
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let lock = include_str!("../../../Cargo.lock");
    let version = |name: &str| {
        lock.split(&format!("name = \"{name}\"\nversion = \"")).nth(1).and_then(|rest| rest.split('"').next())
    };
    let peers = ["mimalloc", "tikv-jemallocator", "snmalloc-rs"]
        .map(|name| format!("`{name}` {}", version(name).unwrap_or("?")));
    format!(
        "Measured on {cores} cores ({model}), with transparent huge pages set to `{mode}`, in {rounds} rounds, beside {}.",
        peers.join(", ")
    )
}
