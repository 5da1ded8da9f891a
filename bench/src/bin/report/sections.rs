//! The tables, as Markdown.

use std::time::Instant;

use rdma_heap_bench::Sample;

use crate::chart::Bar;
use crate::measure::{PEERS, Race, Runner, Runs, built, command};

type Section = fn(&mut Runner) -> String;

pub const ALL: [(&str, Section); 15] = [
    ("timeline", crate::timeline::section),
    ("lto", |runner| five(runner, "lto", "With LTO", (0.45, 0.90))),
    ("no-lto", |runner| five(runner, "release", "Without LTO", (0.55, 0.90))),
    ("more", more),
    ("programs", programs),
    ("swings", swings),
    ("instructions", crate::instructions::section),
    ("attached", attached),
    ("malloc", crate::preloaded::micro),
    ("malloc-programs", crate::preloaded::programs),
    ("stalls", crate::stalls::section),
    ("contention", crate::contention::section),
    ("registered", registered),
    ("scale", scale),
    ("start", start),
];

/// Titles and workloads.
pub const FIVE: [(&str, &str); 5] = [
    ("64 B pair", "pair"),
    ("Batch of 1,000", "batch"),
    ("Random among 100,000", "random"),
    ("Freed on another thread", "cross"),
    ("Random, 64 KiB to 16 MiB", "large"),
];

pub const PROGRAMS: [(&str, &str); 8] = [
    ("JSON, parsed and printed", "json"),
    ("Rust source, with syn", "syn"),
    ("Ordered map of strings", "maps"),
    ("Regular expressions, compiled", "regex"),
    ("TOML, edited", "toml"),
    ("YAML, loaded and emitted", "yaml"),
    ("CSV, grouped and sorted", "csv"),
    ("Digits of pi", "bigint"),
];

pub const SWINGS: [(&str, &str); 2] = [("Trees of 16-byte nodes", "trees"), ("Buffers that grow", "buffers")];

pub const MIB: f64 = (1 << 20) as f64;

pub fn table(title: &str, columns: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: String = rows.into_iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("### {title}\n\n| {} |\n|---{}|\n{rows}", columns.join(" | "), "|--:".repeat(columns.len() - 1))
}

pub fn race_table(title: &str, peers: [&str; 4], races: &[(&str, f64, Race)]) -> String {
    let columns = [&["", "rdma-heap"][..], &peers, &["ours / best", "peak MiB, ours / mimalloc"]].concat();
    table(
        title,
        &columns,
        races.iter().map(|(name, unit, race)| {
            let times = std::iter::once(&race.ours).chain(&race.peers).map(|runs| runs.cell(*unit));
            let peaks =
                format!("{:.0} / {:.0}", race.ours.median().peak / MIB, race.mimalloc().median().peak / MIB);
            std::iter::once(name.to_string())
                .chain(times)
                .chain([format!("**{:.2}**", race.ratio()), peaks])
                .collect()
        }),
    )
}

/// The geometric mean of the ratios, and the largest.
pub fn mean_and_worst(races: &[(&str, f64, Race)]) -> (f64, f64) {
    let ratios = || races.iter().map(|(.., race)| race.ratio());
    (ratios().product::<f64>().powf(1.0 / races.len() as f64), ratios().fold(0.0, f64::max))
}

fn rust_table(title: &str, races: &[(&str, f64, Race)]) -> String {
    race_table(title, PEERS.map(|peer| peer.0), races)
}

pub fn verdict(value: f64, target: f64) -> String {
    format!(
        "{value:.*} (target {target:.2}: {})",
        if value.abs() < 0.02 { 4 } else { 2 },
        if value <= target { "met" } else { "**missed**" }
    )
}

fn five(
    runner: &mut Runner,
    profile: &str,
    title: &'static str,
    (mean_target, worst_target): (f64, f64),
) -> String {
    let races = FIVE.map(|(name, workload)| (name, 1.0, runner.race(profile, workload)));
    runner.bars.extend(races.iter().map(|(name, _, race)| Bar { group: title, name, ratio: race.ratio() }));
    let (mean, worst) = mean_and_worst(&races);
    let large = races[4].2.ours.median();
    format!(
        "{}\nGeometric mean {}; worst {}. Large blocks: held over live {}.\n",
        rust_table(&format!("{title}: ns for one allocation and free"), &races),
        verdict(mean, mean_target),
        verdict(worst, worst_target),
        verdict(large.peak / large.live, 1.3)
    )
}

fn more(runner: &mut Runner) -> String {
    let workloads = [
        ("Growing a `Vec` or `String`, µs", 1e3, "growing"),
        ("A short-lived thread, µs", 1e3, "churn"),
        ("A write under false sharing, ns", 1.0, "sharing"),
        ("Mixed batches on 64 threads, ns", 1.0, "threads-64"),
    ];
    let text = rust_table(
        "Other patterns, without LTO",
        &workloads.map(|(name, unit, workload)| (name, unit, runner.race("release", workload))),
    );
    let pool = std::fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages")
        .unwrap_or_default();
    if pool.trim().parse().unwrap_or(0) < 768 {
        return text + "\n`hugepage-rs` was not measured: it needs 768 free pages in the hugetlb pool.\n";
    }
    let mut ours = command("release", "rdma-heap", &["large"]);
    ours.env("RDMA_HEAP_PAGES", "2M");
    let runs = runner.interleave(vec![ours, command("release", "registered", &["hugepage-rs"])]);
    text + &format!(
        "\nLarge blocks on the hugetlb pool: {} ns, and {} ns with `hugepage-rs`.\n",
        runs[0].cell(1.0),
        runs[1].cell(1.0)
    )
}

fn programs(runner: &mut Runner) -> String {
    let races = PROGRAMS.map(|(name, workload)| (name, 1e6, runner.race("release", workload)));
    runner.bars.extend(races.iter().map(|(name, _, race)| Bar {
        group: "Programs",
        name,
        ratio: race.ratio(),
    }));
    let peak =
        |(.., race): &(_, _, Race)| (race.ours.median().peak - 8.0 * MIB) / race.mimalloc().median().peak;
    let (mean, worst) = mean_and_worst(&races);
    format!(
        "{}\nGeometric mean {}; worst {}. Worst peak, less 8 MiB, over mimalloc's: {}.\n",
        rust_table("Real programs, without LTO: ms", &races),
        verdict(mean, 0.90),
        verdict(worst, 1.02),
        verdict(races.iter().map(peak).fold(0.0, f64::max), 1.15)
    )
}

fn swings(runner: &mut Runner) -> String {
    let races = SWINGS.map(|(name, workload)| (name, 1e6, runner.race("release", workload)));
    runner.bars.extend(races.iter().map(|(name, _, race)| Bar {
        group: "Swings",
        name,
        ratio: race.ratio(),
    }));
    rust_table("Memory that swings, without LTO: ms", &races)
}

fn attached(runner: &mut Runner) -> String {
    let mut products = [1.0; 2];
    let mut rows = Vec::from(PROGRAMS.map(|(name, workload)| {
        let mut commands =
            ["rdma-heap", "attached", "rdma-heap"].map(|it| command("release", it, &[workload]));
        commands[2].env("RDMA_HEAP_PROFILE", built("profiles"));
        let runs = runner.interleave(commands.into());
        let ratios = [1, 2].map(|at| runs[at].time() / runs[0].time());
        products = [0, 1].map(|at| products[at] * ratios[at]);
        vec![name.into(), runs[0].cell(1e6), format!("{:.2}", ratios[0]), format!("{:.2}", ratios[1])]
    }));
    let [attached, profiled] =
        products.map(|product| verdict(product.powf(1.0 / PROGRAMS.len() as f64), 1.03));
    rows.push(vec!["Geometric mean".into(), String::new(), attached, profiled]);
    table(
        "What a device and a profile cost",
        &["", "plain, ms", "attached / plain", "profiled / plain"],
        rows,
    )
}

fn registered(runner: &mut Runner) -> String {
    let ours = |arguments: &[&str]| command("release", "registered", arguments);
    let ucx = |entries| command("release", "ucx", &[entries]);
    let contests = [
        ("`locate`", "a hit in UCX's cache", vec![ours(&["locate"]), ucx("1")], Some(0.10)),
        ("Adopted hit, 1 entry", "the same in UCX", vec![ours(&["adopted"]), ucx("1")], Some(0.75)),
        (
            "Adopted hit, 10,000 entries",
            "the same in UCX",
            vec![ours(&["adopted", "10000"]), ucx("10000")],
            Some(0.75),
        ),
        (
            "Watched hit: one system call",
            "UCX, which trusts its hooks",
            vec![ours(&["watched"]), ucx("1")],
            None,
        ),
        (
            "Arena alloc, `locate`, drop",
            "mimalloc and a UCX hit",
            vec![ours(&["arena"]), command("release", "mimalloc", &["pair"]), ucx("1")],
            Some(0.50),
        ),
        (
            "A pinned 1 MiB buffer",
            "malloc, pin, unpin, free",
            vec![ours(&["pinned"]), ours(&["pinned-per-message"])],
            Some(0.01),
        ),
    ];
    let rows = contests.map(|(name, peer, commands, target)| {
        let runs = runner.interleave(commands);
        let theirs: f64 = runs[1..].iter().map(Runs::time).sum();
        let ratio = target.map_or(format!("{:.1}", runs[0].time() / theirs), |target| {
            verdict(runs[0].time() / theirs, target)
        });
        let cells = runs.iter().map(|runs| runs.cell(1.0).replace(" ᴴ", "")).collect::<Vec<_>>();
        vec![name.into(), cells[0].clone(), peer.into(), cells[1..].join(" + "), ratio]
    });
    table(
        "Keys and pinned memory, without LTO: ns",
        &["", "rdma-heap", "beside", "which takes", "ratio"],
        rows,
    )
}

fn scale(runner: &mut Runner) -> String {
    let cases: [(_, _, [&[&str]; 2]); 5] = [
        ("Live blocks: 100,000 and 1,000,000", "rdma-heap", [&["random"], &["random-x10"]]),
        ("Live extents: 2,000 and 20,000", "rdma-heap", [&["extents"], &["extents-x10"]]),
        ("Threads: 2 and 64", "rdma-heap", [&["threads-2"], &["threads-64"]]),
        ("Regions, for `locate`: 40 and 400", "registered", [&["locate", "40"], &["locate", "400"]]),
        ("Adopted entries: 1,000 and 10,000", "registered", [&["adopted", "1000"], &["adopted", "10000"]]),
    ];
    let rows = cases.map(|(name, program, sizes)| {
        let peer = match (program, sizes[0][0]) {
            ("rdma-heap", _) => Some(("mimalloc", 0)),
            (_, "adopted") => Some(("ucx", 1)),
            _ => None,
        };
        let commands = [(program, 0)]
            .into_iter()
            .chain(peer)
            .flat_map(|(program, skip)| sizes.map(|it| command("release", program, &it[skip..])));
        let runs = runner.interleave(commands.collect());
        let growth = |at: usize| runs[at + 1].time() / runs[at].time();
        let theirs = peer.map_or(String::new(), |peer| format!("{:.2} ({})", growth(2), peer.0));
        vec![name.into(), runs[0].cell(1.0), runs[1].cell(1.0), format!("{:.2}", growth(0)), theirs]
    });
    table("At scale: ns for one operation", &["", "smaller", "larger", "growth", "a peer's growth"], rows)
}

fn start(runner: &mut Runner) -> String {
    let mut samples = [Vec::new(), Vec::new()];
    for turn in 0..runner.rounds * 80 {
        let (mut once, start) =
            (command("release", ["rdma-heap", "mimalloc"][turn % 2], &["once"]), Instant::now());
        assert!(once.status().unwrap().success());
        samples[turn % 2]
            .push(Sample { nanoseconds: start.elapsed().as_nanos() as f64, ..Sample::default() });
    }
    let times = samples.map(Runs::new);
    let peaks = runner.interleave(
        ["rdma-heap", "mimalloc"].map(|program| command("release", program, &["once-measured"])).into(),
    );
    let peaks = [0, 1].map(|at| peaks[at].median().peak / MIB);
    let rows = [
        vec![
            "Time, ms".into(),
            times[0].cell(1e6),
            times[1].cell(1e6),
            verdict((times[0].time() - times[1].time()) / 1e6, 1.0),
        ],
        vec![
            "Peak, MiB".into(),
            format!("{:.1}", peaks[0]),
            format!("{:.1}", peaks[1]),
            verdict(peaks[0] - peaks[1], 4.0),
        ],
    ];
    table("A program that allocates once and exits", &["", "rdma-heap", "mimalloc", "difference"], rows)
}
