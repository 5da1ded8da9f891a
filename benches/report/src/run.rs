//! Starting the workloads' processes, and summing up their samples.
//!
//! A command is a line of words without quoting, as `env` takes it: variables, then a program in the pack.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;

use workloads::{Random, Sample};

/// A name, and the start of a command. A name that stands twice in a row has two settings, and the faster counts.
pub type Contender = (&'static str, String);

pub const OURS: &str = "rdma-heap";

pub const OUR_MALLOC: &str = "librdma_heap_malloc.so";

/// The library that replaces `malloc` for each, and its setting for huge pages. glibc needs no library. mimalloc 3
/// asks for huge pages by default, and tcmalloc cannot.
const PRELOADS: [(&str, &str, Option<&str>); 6] = [
    (OURS, OUR_MALLOC, None),
    ("glibc", "", Some("GLIBC_TUNABLES=glibc.malloc.hugetlb=1")),
    ("mimalloc-2", "libmimalloc.so.2", Some("MIMALLOC_LARGE_OS_PAGES=1")),
    ("mimalloc", "libmimalloc.so.3", None),
    ("jemalloc", "libjemalloc.so.2", Some("MALLOC_CONF=thp:always")),
    ("tcmalloc", "libtcmalloc_minimal.so.4", None),
];

/// Each has an executable of its name, and perhaps a setting for huge pages.
const GLOBAL_ALLOCATORS: [(&str, Option<&str>); 5] = [
    (OURS, None),
    ("glibc", Some("GLIBC_TUNABLES=glibc.malloc.hugetlb=1")),
    ("mimalloc", None),
    ("jemalloc", Some("_RJEM_MALLOC_CONF=thp:always")),
    ("snmalloc", None),
];

/// After the first round of a race, only this many peers run in each: the fastest so far.
const FINALISTS: usize = 3;

/// A process that takes longer than this is stopped, so that one slow workload cannot use up a run.
const SECONDS: u32 = 20;

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub fn peers() -> Vec<&'static str> {
    let names = PRELOADS.map(|it| it.0).into_iter().chain(GLOBAL_ALLOCATORS.map(|it| it.0));
    BTreeSet::from_iter(names.filter(|name| *name != OURS)).into_iter().collect()
}

/// An allocator with its defaults, and then with its setting for huge pages.
fn set_ups(name: &'static str, start: String, huge: Option<&str>) -> Vec<Contender> {
    let on_huge_pages = huge.map(|setting| (name, format!("{setting} {start}")));
    [(name, start)].into_iter().chain(on_huge_pages).collect()
}

/// Ours first, and then the peers. `folder` is `rust` or `lto`.
pub fn global_allocators(folder: &str) -> Vec<Contender> {
    GLOBAL_ALLOCATORS.map(|(name, huge)| set_ups(name, format!("{folder}/{name}"), huge)).concat()
}

/// One contender's samples, fastest first. There are none if it failed, and its figures are then not numbers.
pub struct Runs {
    pub name: &'static str,
    samples: Vec<Sample>,
}

impl Runs {
    fn parse(name: &'static str, outputs: &[String]) -> Result<Self, String> {
        let mut samples = outputs.iter().map(|output| output.parse()).collect::<Result<Vec<Sample>, _>>()?;
        samples.sort_by(|a, b| a.nanoseconds.total_cmp(&b.nanoseconds));
        Ok(Self { name, samples })
    }

    pub fn median(&self) -> Sample {
        let failed = Sample { nanoseconds: f64::NAN, peak: f64::NAN, ..Sample::default() };
        self.samples.get(self.samples.len() / 2).copied().unwrap_or(failed)
    }

    pub fn time(&self) -> f64 {
        self.median().nanoseconds
    }

    /// Half the range between the quartiles, over the median. It takes two samples.
    pub fn spread(&self) -> Option<f64> {
        let outer = self.samples.len() / 4;
        let [fast, .., slow] = &self.samples[outer..self.samples.len() - outer] else { return None };
        Some((slow.nanoseconds - fast.nanoseconds) / 2.0 / self.time())
    }
}

/// The runs of one workload.
pub struct Race {
    pub ours: Vec<Runs>,
    pub peers: Vec<Runs>,
}

impl Race {
    pub fn best(&self) -> Option<&Runs> {
        self.peers.iter().filter(|runs| runs.time().is_finite()).min_by(|a, b| a.time().total_cmp(&b.time()))
    }

    /// The time of one of ours over the best peer's.
    pub fn ratio(&self, which: usize) -> f64 {
        self.ours[which].time() / self.best().map_or(f64::NAN, Runs::time)
    }
}

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

/// How a contender's samples are taken.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Once a round, with nothing else running.
    Alone,
    /// Once a round, beside other contenders if there are cores to spare. For whole programs, which take long.
    Together,
    /// Ten times a round, for a process that takes a moment.
    Often,
}

pub struct Runner {
    pub pack: PathBuf,
    pub rounds: NonZero<usize>,
    pub jobs: NonZero<usize>,
    pub only: Option<String>,
    pub peer: Option<String>,
    failures: Mutex<Vec<String>>,
}

impl Runner {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            pack: std::env::current_exe()?.with_file_name(""),
            rounds: NonZero::new(3).unwrap(),
            jobs: NonZero::new(cores() / 4).unwrap_or(NonZero::<usize>::MIN),
            only: None,
            peer: None,
            failures: Mutex::default(),
        })
    }

    /// Whether `--only` leaves this workload in.
    pub fn wants(&self, workload: &str) -> bool {
        self.only.as_ref().is_none_or(|only| workload.contains(only))
    }

    /// Whether `--peer` leaves this contender in.
    pub fn admits(&self, name: &str) -> bool {
        name.starts_with(OURS) || self.peer.as_ref().is_none_or(|peer| peer == name)
    }

    /// What has gone wrong since the last call.
    pub fn take_failures(&self) -> Vec<String> {
        std::mem::take(&mut self.failures.lock().unwrap())
    }

    /// Keeps an error for the foot of the section.
    pub fn noting<T>(&self, result: Result<T, String>) -> Option<T> {
        result.map_err(|failure| self.failures.lock().unwrap().push(failure)).ok()
    }

    pub fn output(&self, command: &str) -> Result<Printed, String> {
        self.output_within(SECONDS, command)
    }

    pub fn output_within(&self, seconds: u32, command: &str) -> Result<Printed, String> {
        let output = Command::new("timeout")
            .args([
                &seconds.to_string(),
                "env",
                &format!("LD_LIBRARY_PATH={}", self.pack.join("lib").display()),
            ])
            .args(command.split_whitespace())
            .current_dir(&self.pack)
            .output()
            .map_err(|error| format!("`timeout` did not start: {error}"))?;
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
        match output.status.code() {
            Some(0) if !stderr.contains("cannot be preloaded") => Ok(Printed { stdout, stderr }),
            Some(124) => Err(format!("`{command}` was stopped after {seconds} s.")),
            _ => {
                let said = Vec::from_iter(stderr.lines().filter(|line| !line.is_empty()).take(2)).join(" ");
                Err(format!("`{command}` failed ({}): {said}", output.status))
            }
        }
    }

    /// Each `malloc`, ours first.
    pub fn preloads(&self) -> Result<Vec<Contender>, String> {
        Ok(PRELOADS.iter().map(|it| self.preload(it.0)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// One `malloc`, after checking that it does replace glibc's.
    pub fn preload(&self, name: &str) -> Result<Vec<Contender>, String> {
        let (name, library, huge) = PRELOADS.into_iter().find(|preload| preload.0 == name).unwrap();
        if !library.is_empty() {
            let trace = self.output(&format!("LD_PRELOAD={library} LD_DEBUG=bindings c/pairs malloc 1"))?;
            if !trace.stderr.contains(&format!("{library} [0]: normal symbol `malloc'")) {
                return Err(format!("{library} is not in the pack, or does not replace `malloc`"));
            }
        }
        Ok(set_ups(name, format!("LD_PRELOAD={library}"), huge))
    }

    /// Runs the commands in turn, round after round, so that a slow spell falls on all alike. Each
    /// round has an order of its own: in a virtual machine, the pages that one process leaves decide
    /// what the next one's faults cost. A command that fails once has no outputs.
    ///
    /// `resting` is given the outputs so far, and names the commands that sit out the next round.
    pub fn outputs(
        &self,
        commands: &[String],
        pace: Pace,
        resting: impl Fn(&[Vec<String>]) -> Vec<usize>,
    ) -> Vec<Vec<String>> {
        if self.only.is_some() {
            commands.iter().for_each(|command| eprintln!("LD_LIBRARY_PATH=lib {command}"));
        }
        let (turns, jobs) = match pace {
            Pace::Alone => (1, 1),
            Pace::Together => (1, self.jobs.get()),
            Pace::Often => (10, 1),
        };
        let (mut working, mut random) = (Vec::from_iter(0..commands.len()), Random(8));
        let mut outputs = vec![Vec::new(); commands.len()];
        for _ in 0..turns * self.rounds.get() {
            random.shuffle(&mut working);
            let resting = resting(&outputs);
            let order = Vec::from_iter(working.iter().copied().filter(|which| !resting.contains(which)));
            let results = in_parallel(&order, jobs, |&which| self.output(&commands[which]));
            for (which, result) in order.into_iter().zip(results) {
                if let Some(printed) = self.noting(result) {
                    outputs[which].push(printed.stdout);
                } else {
                    outputs[which].clear();
                    working.retain(|&other| other != which);
                }
            }
        }
        outputs
    }

    /// As [`outputs`](Self::outputs), for whole commands that print a [`Sample`]. All of them run in every round.
    pub fn interleave(&self, commands: impl IntoIterator<Item = String>, pace: Pace) -> Vec<Runs> {
        let outputs = self.outputs(&Vec::from_iter(commands), pace, |_| Vec::new());
        outputs.iter().map(|outputs| self.runs("", outputs)).collect()
    }

    fn runs(&self, name: &'static str, outputs: &[String]) -> Runs {
        self.noting(Runs::parse(name, outputs)).unwrap_or(Runs { name, samples: Vec::new() })
    }

    /// Runs one workload on each contender, and checks that all compute the same.
    pub fn race(&self, contenders: &[Contender], workload: &str, pace: Pace) -> Race {
        let admitted = contenders.iter().filter(|it| self.admits(it.0));
        let (names, commands): (Vec<_>, Vec<_>) =
            admitted.map(|(name, start)| (*name, format!("{start} {workload}"))).unzip();
        let outputs = self.outputs(&commands, pace, |so_far| slow_peers(&names, so_far));
        let mut all = Vec::from_iter(names.iter().zip(&outputs).map(|(name, its)| self.runs(name, its)));
        let mut results = Vec::from_iter(all.iter().flat_map(|runs| &runs.samples).map(|it| it.result));
        results.dedup();
        if results.len() > 1 {
            self.noting::<()>(Err(format!("`{workload}` did not compute the same on every allocator.")));
        }
        all.dedup_by(|second, first| {
            let is_same = second.name == first.name;
            if is_same && (second.time() < first.time() || first.samples.is_empty()) {
                std::mem::swap(first, second);
            }
            is_same
        });
        let (ours, peers) = all.into_iter().partition(|runs| runs.name.starts_with(OURS));
        Race { ours, peers }
    }
}

/// The peers that have run, and are not among the finalists.
fn slow_peers(names: &[&'static str], outputs: &[Vec<String>]) -> Vec<usize> {
    let time = |which: usize| Runs::parse(names[which], &outputs[which]).map_or(f64::NAN, |runs| runs.time());
    let is_timed_peer = |&which: &usize| !names[which].starts_with(OURS) && time(which).is_finite();
    let mut peers = Vec::from_iter((0..names.len()).filter(is_timed_peer));
    peers.sort_by(|&a, &b| time(a).total_cmp(&time(b)));
    peers.into_iter().skip(FINALISTS).collect()
}

/// Calls `work` on each item, on this many threads, and gives the results in the items' order.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], jobs: usize, work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let mut results = Vec::from_iter(items.iter().map(|_| None));
    let queue = Mutex::new(items.iter().zip(&mut results));
    let next = || queue.lock().unwrap().next();
    let worker = || std::iter::from_fn(next).for_each(|(item, result)| *result = Some(work(item)));
    std::thread::scope(|scope| (0..jobs).for_each(|_| _ = scope.spawn(worker)));
    results.into_iter().flatten().collect()
}
