//! What the heap's own features cost, and how its costs grow.

use super::races::PROGRAMS;
use super::{Outcome, text};
use crate::run::{OURS, Pace, Runner, Runs};
use crate::table::{cell, figure, geometric_mean, table, with_spread};

fn nanoseconds(runs: &Runs) -> String {
    with_spread(runs.time(), runs)
}

pub fn attached(runner: &Runner) -> Outcome {
    let starts = ["rust/rdma-heap", "rust/rdma-heap attached", "RDMA_HEAP_PROFILE=profiles rust/rdma-heap"];
    let wanted = PROGRAMS.into_iter().filter(|(_, workload)| runner.wants(workload));
    let all = Vec::from_iter(wanted.map(|(title, workload)| {
        (title, runner.interleave(starts.map(|start| format!("{start} {workload}")), Pace::Together))
    }));
    let over_plain = |runs: &[Runs], at: usize| runs[at].time() / runs[0].time();
    let mean = |at| figure(geometric_mean(all.iter().map(|(_, runs)| over_plain(runs, at))));
    let rows = all.iter().map(|(title, runs)| {
        vec![title.to_string(), cell(&runs[0], 1e6), figure(over_plain(runs, 1)), figure(over_plain(runs, 2))]
    });
    let rows = rows.chain([vec!["Geometric mean".into(), String::new(), mean(1), mean(2)]]);
    text(table(&["", "plain, ms", "attached / plain", "profiled / plain"], rows))
}

pub fn registered(runner: &Runner) -> Outcome {
    // The peer's time is the sum of its commands'.
    let contests: [(_, _, _, &[&str]); 6] = [
        ("`locate`", "locate 1", "a hit in UCX's cache", &["ucx 1"]),
        ("Adopted hit, 1 entry", "adopted 1", "the same in UCX", &["ucx 1"]),
        ("Adopted hit, 10,000 entries", "adopted 10000", "the same in UCX", &["ucx 10000"]),
        ("Watched hit: one system call", "watched", "UCX, which trusts its hooks", &["ucx 1"]),
        ("Arena alloc, `locate`, drop", "arena", "mimalloc and a UCX hit", &["mimalloc small pair", "ucx 1"]),
        ("A pinned 1 MiB buffer", "pinned", "malloc, pin, unpin, free", &["registered pinned-per-message"]),
    ];
    let rows =
        contests.into_iter().filter(|contest| runner.wants(contest.1)).map(|(title, ours, peer, theirs)| {
            let commands = [format!("rust/registered {ours}")]
                .into_iter()
                .chain(theirs.iter().map(|it| format!("rust/{it}")));
            let runs = runner.interleave(commands, Pace::Alone);
            let ratio = runs[0].time() / runs[1..].iter().map(Runs::time).sum::<f64>();
            let cells = Vec::from_iter(runs.iter().map(nanoseconds));
            vec![title.into(), cells[0].clone(), peer.into(), cells[1..].join(" + "), figure(ratio)]
        });
    text(table(&["", OURS, "beside", "which takes", "ratio"], rows))
}

pub fn tier(runner: &Runner) -> Outcome {
    let ways = [
        ("A stable arena", "tier"),
        ("`mmap`", "mapped-tier"),
        ("`mmap` and `MADV_HUGEPAGE`", "advised-tier"),
    ];
    let runs = runner.interleave(ways.map(|(_, way)| format!("rust/registered {way} 8192")), Pace::Alone);
    let rows = ways.iter().zip(&runs).map(|((title, _), theirs)| {
        vec![title.to_string(), cell(theirs, 1e6), figure(runs[0].time() / theirs.time())]
    });
    text(table(&["", "ms", "the arena / this"], rows))
}

pub fn stalls(runner: &Runner) -> Outcome {
    let names = [OURS, "rdma-heap attached", "glibc", "mimalloc", "jemalloc", "snmalloc"];
    let names = Vec::from_iter(names.into_iter().filter(|name| runner.admits(name)));
    let commands = Vec::from_iter(names.iter().map(|name| format!("rust/{name} stalls")));
    let rows =
        names.iter().zip(runner.outputs(&commands, Pace::Alone, |_| Vec::new())).map(|(name, rounds)| {
            let median = |column| {
                let of_round = |round: &String| round.split(' ').nth(column).unwrap().parse::<u32>().unwrap();
                let mut figures = Vec::from_iter(rounds.iter().map(of_round));
                figures.sort_unstable();
                figure(figures.get(figures.len() / 2).map_or(f64::NAN, |&it| f64::from(it) / 1e3))
            };
            let cell = |call: usize| format!("{} / {}", median(2 * call), median(2 * call + 1));
            vec![
                name.to_string(),
                cell(0),
                cell(1),
                if name.ends_with("attached") { cell(2) } else { String::new() },
            ]
        });
    text(table(&["", "`alloc`", "`dealloc`", "`try_locate`"], rows))
}

pub fn scale(runner: &Runner) -> Outcome {
    // A title, our command, a peer's, and the larger size.
    let cases = [
        ("A heap of 64 GiB, untouched", "rdma-heap untouched", Some("glibc untouched"), 64 << 10),
        ("1,000,000 small blocks", "rdma-heap blocks", Some("mimalloc blocks"), 1_000_000),
        ("10,000 threads: a block", "rdma-heap crowd-calls", Some("glibc crowd-calls"), 10_000),
        ("10,000 threads: a thread's life", "rdma-heap crowd-lives", Some("glibc crowd-lives"), 10_000),
        ("10,000 arenas: a located buffer", "registered arena-calls", None, 10_000),
        ("10,000 arenas: an arena's life", "registered arena-lives", None, 10_000),
        ("400 registrations: `locate`", "registered locate", None, 400),
        ("10,000 adopted entries: a hit", "registered adopted", Some("ucx"), 10_000),
    ];
    let rows = cases.into_iter().filter(|case| runner.wants(case.1)).map(|(title, ours, peer, size)| {
        let both_sizes = |start| [size / 10, size].map(|size| format!("rust/{start} {size}"));
        let runs = runner.interleave([ours].into_iter().chain(peer).flat_map(both_sizes), Pace::Alone);
        let growth = |at: usize| figure(runs[at + 1].time() / runs[at].time());
        let theirs = peer.map(|peer| format!("{} ({})", growth(2), peer.split(' ').next().unwrap()));
        vec![
            title.into(),
            nanoseconds(&runs[0]),
            nanoseconds(&runs[1]),
            growth(0),
            theirs.unwrap_or_default(),
        ]
    });
    text(table(&["", "at a tenth", "in full", "growth", "a peer's growth"], rows))
}
