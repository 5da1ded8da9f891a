//! Adding the stacks up by the function that holds them. This is also the JSON, whose fields must stay.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::rc::Rc;

use serde::Serialize;

use super::choose::{Chosen, Moment};
use super::job::{Facts, Outlier};
use super::names::printable;
use super::stacks::{Frame, Held, Named, Process, holder};
use super::words::{short, some_of};

#[derive(Serialize)]
pub(super) struct Summary {
    ok: bool,
    pub at: Option<Moment>,
    pub processes: Vec<ProfileFile>,
    pub total: Spread,
    /// The greatest maximum first.
    pub functions: Vec<Function>,
    /// Whether each function has what its callees hold too.
    pub cumulative: bool,
    /// The processes that have timelines.
    pub ranks: Vec<Facts>,
    outlier: Option<Outlier>,
    pub findings: Vec<String>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub programs: String,
    /// Whether each process has a rank of its own.
    #[serde(skip)]
    pub is_job: bool,
}

#[derive(Serialize)]
pub(super) struct ProfileFile {
    pub file: String,
    program: String,
    pub rank: Option<u32>,
    pub pid: Option<u32>,
    pub rate: u64,
    bytes: u64,
    /// The function that had grown most of late when the process reached its peak.
    grew: Option<String>,
}

/// Bytes over all the processes. One that has none counts as zero.
#[derive(Serialize)]
pub(super) struct Spread {
    pub bytes: u64,
    pub samples: u64,
    pub min: u64,
    pub mean: u64,
    pub max: u64,
    /// The standard error of `max`.
    pub max_error: u64,
    max_rank: Option<u32>,
    /// An index into `processes`.
    pub max_process: usize,
}

#[derive(Serialize)]
pub(super) struct Function {
    pub function: String,
    pub library: String,
    /// The memory was asked for by code with no name, which this function of the same library called.
    pub in_unnamed_callee: bool,
    pub share: f64,
    #[serde(flatten)]
    pub spread: Spread,
    /// The stack that holds the most of the maximum, innermost first.
    pub stack: Vec<Caller>,
}

#[derive(Serialize)]
pub(super) struct Caller {
    pub function: String,
    pub library: String,
    pub source: Option<String>,
    #[serde(skip)]
    pub is_named: bool,
}

/// What one function holds in one process.
#[derive(Clone, Copy, Default)]
struct Part {
    bytes: u64,
    variance: f64,
    largest_bytes: u64,
    largest_stack: usize,
}

#[derive(Default)]
struct Totals {
    samples: u64,
    /// With the index of the process, in its order.
    parts: Vec<(usize, Part)>,
}

impl Totals {
    fn add(&mut self, process: usize, held: &Held) {
        if self.parts.last().is_none_or(|(last, _)| *last != process) {
            self.parts.push((process, Part::default()));
        }
        let Some((_, part)) = self.parts.last_mut() else { return };
        part.bytes += held.bytes;
        part.variance += held.variance;
        if held.bytes > part.largest_bytes {
            (part.largest_bytes, part.largest_stack) = (held.bytes, held.stack);
        }
        self.samples = self.samples.saturating_add(held.samples);
    }

    fn greatest(&self) -> (usize, Part) {
        self.parts.iter().copied().min_by_key(|(_, part)| Reverse(part.bytes)).unwrap_or_default()
    }

    fn spread(&self, processes: &[Process]) -> Spread {
        let each = || self.parts.iter().map(|(_, part)| part.bytes);
        let bytes = each().fold(0, u64::saturating_add);
        let is_in_all = self.parts.len() == processes.len();
        let (max_process, max) = self.greatest();
        Spread {
            bytes,
            samples: self.samples,
            min: each().min().filter(|_| is_in_all).unwrap_or(0),
            mean: bytes / processes.len() as u64,
            max: max.bytes,
            max_error: max.variance.sqrt() as u64,
            max_rank: processes[max_process].rank,
            max_process,
        }
    }
}

/// A function, its library, and whether unnamed code that it called asked for the memory.
type Key<'a> = (&'a str, &'a str, bool);

/// The rows that a stack counts in, each once.
fn keys(frames: &[Rc<Frame>], is_cumulative: bool) -> BTreeSet<Key<'_>> {
    let first = holder(frames);
    // What called `main` is the same in every program.
    let last =
        frames.iter().rposition(|frame| frame.function == "main").unwrap_or(frames.len() - 1).max(first);
    let callers =
        frames[first..=last].iter().skip(1).filter(|it| is_cumulative && it.is_named && !it.is_passed_over);
    let in_unnamed_callee = first != 0 && !is_cumulative;
    callers
        .chain([&frames[first]])
        .map(|frame| (&*frame.function, &*frame.library, in_unnamed_callee))
        .collect()
}

fn holder_of<'a>(held: &Held, named: &'a Named) -> &'a str {
    let frames = &named[&held.stack];
    &frames[holder(frames)].function
}

/// The function that holds the most in one process.
pub(super) fn largest_holder(process: &Process, named: &Named) -> Option<String> {
    let mut bytes = BTreeMap::<_, u64>::new();
    process.held.iter().for_each(|held| *bytes.entry(holder_of(held, named)).or_default() += held.bytes);
    bytes.into_iter().max_by_key(|&(_, bytes)| bytes).map(|(function, _)| function.into())
}

impl Summary {
    pub fn new(chosen: &Chosen, named: &Named, cumulative: bool, notes: Vec<String>) -> Self {
        let Chosen { moment: at, processes, job } = chosen;
        assert!(!processes.is_empty());
        let mut rows = BTreeMap::new();
        let mut row_of = |key| {
            let next = rows.len();
            *rows.entry(key).or_insert(next)
        };
        let each = named.iter().map(|(stack, frames)| (stack, keys(frames, cumulative)));
        let rows_of_stack: HashMap<_, Vec<_>> =
            each.map(|(stack, keys)| (stack, keys.into_iter().map(&mut row_of).collect())).collect();
        let (mut all, mut by_row) =
            (Totals::default(), Vec::from_iter(rows.iter().map(|_| Totals::default())));
        for (index, process) in processes.iter().enumerate() {
            for held in &process.held {
                rows_of_stack[&held.stack].iter().for_each(|&row| by_row[row].add(index, held));
                all.add(index, held);
            }
        }
        let total = all.spread(processes);
        let mut functions = Vec::new();
        for ((function, library, in_unnamed_callee), row) in rows {
            let spread = by_row[row].spread(processes);
            let largest = by_row[row].greatest().1.largest_stack;
            functions.push(Function {
                function: function.into(),
                library: library.into(),
                in_unnamed_callee,
                share: spread.bytes as f64 / total.bytes as f64,
                spread,
                stack: named[&largest].iter().map(|frame| Caller::from(&**frame)).collect(),
            });
        }
        functions.sort_by_key(|function| Reverse((function.spread.max, function.spread.bytes)));

        // A process that keeps a timeline puts the stack that grew first in its peak's profile.
        let has_timeline = |name| job.members.binary_search_by(|member| member.name.cmp(name)).is_ok();
        let grew = |index: usize| {
            let process = &processes[index];
            let is_ordered = *at == Some(Moment::Peak) && process.name.as_ref().is_some_and(has_timeline);
            process.held.first().filter(|_| is_ordered).map(|held| holder_of(held, named).to_owned())
        };
        let casualty = job.casualty().map(|index| &job.members[index].name);
        let casualty =
            processes.iter().position(|process| casualty.is_some() && process.name.as_ref() == casualty);
        let ranks = BTreeSet::from_iter(processes.iter().filter_map(|process| process.rank));
        Self {
            ok: true,
            at: *at,
            processes: (0..)
                .zip(processes)
                .map(|(index, process)| ProfileFile::of(process, grew(index)))
                .collect(),
            cumulative,
            ranks: job.members.iter().map(Facts::of).collect(),
            outlier: job.outlier,
            findings: job.findings(casualty.and_then(grew).as_deref().map(short).as_deref()),
            total,
            functions,
            notes,
            programs: some_of(processes.iter().map(|process| &process.program)),
            is_job: ranks.len() == processes.len(),
        }
    }

    /// Such as "solver, 64 ranks, at the peak".
    pub fn title(&self) -> String {
        let who = match &self.processes[..] {
            [ProfileFile { rank: Some(rank), .. }] => format!("rank {rank}, "),
            [ProfileFile { pid: Some(pid), .. }] => format!("pid {pid}, "),
            [_] => String::new(),
            many => format!("{} {}, ", many.len(), if self.is_job { "ranks" } else { "profiles" }),
        };
        format!("{}, {who}{}", self.programs, Moment::phrase(self.at))
    }
}

impl ProfileFile {
    fn of(process: &Process, grew: Option<String>) -> Self {
        let &Process { rank, pid, rate, .. } = process;
        let (file, program) = (printable(&process.file), process.program.clone());
        Self { file, program, rank, pid, rate, bytes: process.bytes(), grew }
    }
}

impl From<&Frame> for Caller {
    fn from(frame: &Frame) -> Self {
        let (function, library) = (frame.function.clone(), frame.library.clone());
        Self { function, library, source: frame.source.clone(), is_named: frame.is_named }
    }
}
