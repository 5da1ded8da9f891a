//! Starting the workloads' processes, and summing up their samples.

use std::path::PathBuf;
use std::process::Command;

use rdma_heap_bench::{Random, Sample};

use crate::chart::Bar;

/// Each peer, with the variable that puts it on huge pages, if it has one.
pub const PEERS: [(&str, Option<(&str, &str)>); 4] = [
    ("glibc", Some(("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"))),
    ("mimalloc", Some(("MIMALLOC_ALLOW_LARGE_OS_PAGES", "1"))),
    ("jemalloc", Some(("_RJEM_MALLOC_CONF", "thp:always"))),
    ("snmalloc", None),
];

/// One contender's samples, fastest first.
pub struct Runs(Vec<Sample>);

impl Runs {
    pub fn new(mut samples: Vec<Sample>) -> Self {
        samples.sort_by(|a, b| a.nanoseconds.total_cmp(&b.nanoseconds));
        Self(samples)
    }

    pub fn median(&self) -> Sample {
        self.0[self.0.len() / 2]
    }

    pub fn time(&self) -> f64 {
        self.median().nanoseconds
    }

    /// The median in `unit`s of nanoseconds, half the range between the quartiles, and a mark if it
    /// was mostly on huge pages.
    pub fn cell(&self, unit: f64) -> String {
        let quartile = |which: usize| self.0[(self.0.len() - 1) * which / 4].nanoseconds;
        let (median, spread) = (self.median(), 50.0 * (quartile(3) - quartile(1)) / self.time());
        let (value, mark) =
            (self.time() / unit, if median.huge * 2.0 >= median.peak.max(1.0) { " ᴴ" } else { "" });
        format!("{value:.*} ±{spread:.0}%{mark}", usize::from(value < 100.0) + usize::from(value < 10.0))
    }
}

pub struct Runner {
    pub rounds: usize,
    pub bars: Vec<Bar>,
    /// The chart of pinned memory, as SVG.
    pub timeline: String,
}

/// A workload's runs on this crate, and on each peer under the better of its settings.
pub struct Race {
    pub ours: Runs,
    pub peers: Vec<Runs>,
}

impl Race {
    pub fn best(&self) -> &Runs {
        self.peers.iter().min_by(|a, b| a.time().total_cmp(&b.time())).unwrap()
    }

    pub fn ratio(&self) -> f64 {
        self.ours.time() / self.best().time()
    }

    pub fn mimalloc(&self) -> &Runs {
        &self.peers[1]
    }
}

/// A file that `scripts/bench` has built.
pub fn built(path: &str) -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(path)
}

/// A workload's command. `profile` is the cargo profile that built it.
pub fn command(profile: &str, program: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(built(profile).join(program));
    command.args(arguments);
    command
}

impl Runner {
    pub fn new(rounds: usize) -> Self {
        Self { rounds, bars: Vec::new(), timeline: String::new() }
    }

    /// Runs the commands in turn, round after round, so that a slow spell falls on all alike. Each
    /// round has an order of its own: in a virtual machine, the pages that one process leaves decide
    /// what the next one's faults cost.
    pub fn outputs(&self, mut commands: Vec<Command>) -> Vec<Vec<String>> {
        let mut samples = vec![Vec::new(); commands.len()];
        let mut random = Random(8);
        for _ in 0..self.rounds {
            let mut waiting = Vec::from_iter(0..commands.len());
            while !waiting.is_empty() {
                let which = waiting.swap_remove(random.below(waiting.len()));
                let output = commands[which].output().unwrap();
                assert!(
                    output.status.success(),
                    "{:?}: {}",
                    commands[which],
                    String::from_utf8_lossy(&output.stderr)
                );
                samples[which].push(String::from_utf8(output.stdout).unwrap());
            }
        }
        samples
    }

    /// As [`outputs`](Self::outputs), for commands that print a [`Sample`].
    pub fn interleave(&self, commands: Vec<Command>) -> Vec<Runs> {
        let runs = |outputs: &Vec<String>| Runs::new(outputs.iter().map(|it| it.parse().unwrap()).collect());
        self.outputs(commands).iter().map(runs).collect()
    }

    pub fn race(&self, profile: &str, workload: &str) -> Race {
        let mut commands = vec![command(profile, "rdma-heap", &[workload])];
        for (peer, huge) in PEERS {
            commands.push(command(profile, peer, &[workload]));
            if let Some((name, value)) = huge {
                commands.push(command(profile, peer, &[workload]));
                commands.last_mut().unwrap().env(name, value);
            }
        }
        let mut runs = self.interleave(commands).into_iter();
        let ours = runs.next().unwrap();
        let better = |(_, huge): (_, Option<_>)| {
            runs.by_ref().take(1 + usize::from(huge.is_some())).min_by(|a, b| a.time().total_cmp(&b.time()))
        };
        Race { ours, peers: PEERS.into_iter().filter_map(better).collect() }
    }
}
