//! Instructions, counted by Valgrind. Unlike a time, a count does not depend on what else the machine is doing. It
//! leaves out the kernel, and the waits for memory.

use super::races::PROGRAMS;
use super::{Outcome, text};
use crate::run::{OUR_MALLOC, OURS, Runner, cores, in_parallel};
use crate::table::{figure, table};

fn check_valgrind(runner: &Runner) -> Result<(), String> {
    runner.output("valgrind --version").map(drop).map_err(|_| "it needs `valgrind`".into())
}

fn count(runner: &Runner, variables: &str, command: &str) -> f64 {
    let valgrind = "valgrind --tool=cachegrind --cache-sim=no --cachegrind-out-file=/dev/null";
    let total = runner.output_within(600, &format!("{variables} {valgrind} {command}")).and_then(|output| {
        let line = output.stderr.lines().find(|line| line.contains("refs:"));
        let total = line.and_then(|line| line.rsplit(' ').next()?.replace(',', "").parse().ok());
        total.ok_or_else(|| format!("Valgrind printed no total for `{command}`."))
    });
    runner.noting(total).unwrap_or(f64::NAN)
}

pub fn pairs(runner: &Runner) -> Outcome {
    const PAIRS: usize = 500_000;
    check_valgrind(runner)?;
    let mut ways =
        Vec::from_iter(runner.preloads()?.into_iter().map(|(name, start)| (name, start, "malloc")));
    // The setting for huge pages changes no instruction.
    ways.dedup_by_key(|way| way.0);
    ways.insert(1, ("rdma-heap, C calls", format!("LD_PRELOAD={OUR_MALLOC}"), "calls"));
    ways.retain(|(name, ..)| runner.admits(name));
    let cells = ways.iter().map(|(_, variables, how)| {
        // The difference of two runs leaves out starting and ending.
        let [short, long] =
            [PAIRS, 2 * PAIRS].map(|it| count(runner, variables, &format!("c/pairs {how} {it}")));
        figure((long - short) / PAIRS as f64)
    });
    let columns = Vec::from_iter([""].into_iter().chain(ways.iter().map(|way| way.0)));
    text(table(&columns, [["With the loop and the calls".into()].into_iter().chain(cells).collect()]))
}

pub fn programs(runner: &Runner) -> Outcome {
    check_valgrind(runner)?;
    // snmalloc does not start under Valgrind.
    let names =
        Vec::from_iter([OURS, "glibc", "mimalloc", "jemalloc"].into_iter().filter(|it| runner.admits(it)));
    let rows =
        PROGRAMS.into_iter().filter(|(_, workload)| runner.wants(workload)).map(|(title, workload)| {
            let counts =
                in_parallel(&names, cores(), |name| count(runner, "", &format!("rust/{name} {workload}")));
            let fewest = counts[1..].iter().copied().fold(f64::NAN, f64::min);
            let mut cells = vec![title.to_string()];
            cells.extend(counts.iter().map(|count| figure(count / 1e6)));
            cells.push(figure(counts[0] / fewest));
            cells
        });
    text(table(&[&[""], &names[..], &["ours / fewest"]].concat(), rows))
}
