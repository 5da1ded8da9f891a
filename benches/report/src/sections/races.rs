//! The sections in which each row is one workload, and each column one allocator.

use super::{Outcome, text};
use crate::run::{Contender, OUR_MALLOC, OURS, Pace, Race, Runner, global_allocators};
use crate::table::{self, cell, figure, geometric_mean};

/// A title, and the end of a command.
type Row<'a> = (&'static str, &'a str);

const FIVE: [Row<'_>; 5] = [
    ("64 B pair", "small pair"),
    ("Batch of 1,000", "small batch"),
    ("Random among 100,000", "small random"),
    ("Freed on another thread", "small cross"),
    ("Random, 64 KiB to 16 MiB", "large"),
];

pub const PROGRAMS: [Row<'_>; 11] = [
    ("JSON, parsed and printed", "json"),
    ("Rust source, with syn", "syn"),
    ("Ordered map of strings", "maps"),
    ("Regular expressions, compiled", "regex"),
    ("TOML, edited", "toml"),
    ("YAML, loaded and emitted", "yaml"),
    ("CSV, grouped and sorted", "csv"),
    ("Digits of pi", "bigint"),
    ("Trees of 16-byte nodes", "trees"),
    ("Buffers that grow", "buffers"),
    ("A store whose values drift in size", "store"),
];

const NS: f64 = 1.0;
const US: f64 = 1e3;
const MS: f64 = 1e6;

fn run(
    runner: &Runner,
    all: &[Contender],
    rows: &[Row<'_>],
    unit: f64,
    pace: Pace,
) -> Vec<(&'static str, f64, Race)> {
    let wanted = rows.iter().filter(|(_, workload)| runner.wants(workload));
    wanted.map(|&(title, workload)| (title, unit, runner.race(all, workload, pace))).collect()
}

pub fn five(runner: &Runner, folder: &str) -> Outcome {
    text(table::races(&run(runner, &global_allocators(folder), &FIVE, NS, Pace::Alone)))
}

pub fn arena(runner: &Runner) -> Outcome {
    let mut contenders = global_allocators("rust");
    contenders[0] = (OURS, "rust/registered".into());
    let rows = [&FIVE[..4], &[("Burst of 100,000", "small burst")]].concat();
    text(table::races(&run(runner, &contenders, &rows, NS, Pace::Alone)))
}

pub fn malloc(runner: &Runner) -> Outcome {
    let mut contenders = runner.preloads()?;
    contenders.iter_mut().for_each(|(_, start)| *start += " lto/glibc");
    contenders.push(("rdma-heap, C calls", format!("LD_PRELOAD={OUR_MALLOC} lto/c-calls")));
    let races = run(runner, &contenders, &FIVE, NS, Pace::Alone);
    let calls = geometric_mean(races.iter().map(|(.., race)| race.ours[1].time() / race.ours[0].time()));
    let calls = format!(
        "`rdma_heap_alloc` and `rdma_heap_free` take {} times as long as `malloc` and `free`.",
        figure(calls)
    );
    text(format!("{}{calls}\n", table::races(&races)))
}

pub fn more(runner: &Runner) -> Outcome {
    let contenders = global_allocators("rust");
    let slow = [("Growing a `Vec` or `String`, µs", "growing"), ("A short-lived thread, µs", "churn")];
    let fast =
        [("A write under false sharing, ns", "sharing"), ("Mixed batches on 64 threads, ns", "threads 64")];
    let mut races = run(runner, &contenders, &slow, US, Pace::Alone);
    races.extend(run(runner, &contenders, &fast, NS, Pace::Alone));
    let mut written = table::races(&races);

    let pool = std::fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    if pool.unwrap_or_default().trim().parse().unwrap_or(0) < 768 {
        written += "`hugepage-rs` was not measured: it needs 768 free pages in the hugetlb pool.\n";
    } else if runner.wants("large") {
        let commands = ["RDMA_HEAP_PAGES=2M rust/rdma-heap large", "rust/hugepage-rs"];
        let runs = runner.interleave(commands.map(String::from), Pace::Alone);
        let [ours, theirs] = [0, 1].map(|at| cell(&runs[at], NS));
        written += &format!(
            "Large blocks on the hugetlb pool take {ours} ns, and {theirs} ns with `hugepage-rs`.\n"
        );
    }
    text(written)
}

/// The preloads, and ours once more with the setting that its peers' best runs have.
fn preloads_with_huge_pages(runner: &Runner) -> Result<Vec<Contender>, String> {
    let huge = ("rdma-heap, transparent", format!("RDMA_HEAP_PAGES=transparent LD_PRELOAD={OUR_MALLOC}"));
    Ok([runner.preloads()?, vec![huge]].concat())
}

pub fn arrays(runner: &Runner) -> Outcome {
    let in_rust = [
        ("Rust: streams over 38 arrays", "streams"),
        ("Rust: a stencil", "stencil"),
        ("Rust: temporaries", "temporaries"),
    ];
    let in_c = [
        ("C: streams over 38 arrays", "./timed c/arrays streams"),
        ("C: a stencil", "./timed c/arrays stencil"),
        ("C: temporaries", "./timed c/arrays temporaries"),
    ];
    let tables = [(global_allocators("rust"), in_rust), (preloads_with_huge_pages(runner)?, in_c)]
        .map(|(contenders, rows)| table::races(&run(runner, &contenders, &rows, MS, Pace::Alone)));
    text(tables.join("\n"))
}

pub fn programs(runner: &Runner) -> Outcome {
    text(table::races(&run(runner, &global_allocators("rust"), &PROGRAMS, MS, Pace::Together)))
}

pub fn malloc_programs(runner: &Runner) -> Outcome {
    // `python3` may be a script that chooses a version, which is not what we mean to time.
    let found = runner.output("python3 -c print(__import__('sys').executable)");
    let python = found.map_or("python3".into(), |it| it.stdout);
    let python = format!("PYTHONMALLOC=malloc ./timed {} scripts/records.py", python.trim());
    let rows = [
        ("Python, with `PYTHONMALLOC=malloc`", python.as_str()),
        ("Perl", "./timed perl scripts/words.pl"),
        ("Lua", "./timed bin/lua5.4 scripts/tables.lua"),
        ("SQLite", "./timed bin/sqlite3 -batch -bail -init scripts/orders.sql :memory: .quit"),
        ("jq", "./timed bin/jq -n -f scripts/groups.jq"),
        ("C: a hash table of growing strings", "./timed c/workloads table"),
        ("C: threads that work in shifts", "./timed c/workloads shifts"),
        ("C: a solver's temporary arrays", "./timed c/workloads arrays"),
        ("Trees of 16-byte nodes", "rust/glibc trees"),
        ("A store whose values drift in size", "rust/glibc store"),
    ];
    text(table::races(&run(runner, &preloads_with_huge_pages(runner)?, &rows, MS, Pace::Together)))
}

pub fn start(runner: &Runner) -> Outcome {
    let contenders =
        [OURS, "glibc", "mimalloc", "jemalloc", "snmalloc"].map(|it| (it, format!("./timed rust/{it}")));
    text(table::races(&run(runner, &contenders, &[("Start to exit", "once")], MS, Pace::Often)))
}
