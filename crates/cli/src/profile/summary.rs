//! Adding the stacks up by the function that holds them. This is also the JSON, whose fields must stay.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde::Serialize;

use super::choose::{Moment, programs};
use super::names::printable;
use super::stacks::{Frame, Held, Named, Process};

#[derive(Serialize)]
pub(super) struct Summary {
    ok: bool,
    pub at: Option<Moment>,
    pub processes: Vec<ProfileFile>,
    pub total: Spread,
    /// The greatest maximum first.
    pub functions: Vec<Function>,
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
    /// By the index of the process.
    parts: BTreeMap<usize, Part>,
}

impl Totals {
    fn add(&mut self, process: usize, held: &Held) {
        let part = self.parts.entry(process).or_default();
        part.bytes += held.bytes;
        part.variance += held.variance;
        if held.bytes > part.largest_bytes {
            (part.largest_bytes, part.largest_stack) = (held.bytes, held.stack);
        }
        self.samples = self.samples.saturating_add(held.samples);
    }

    fn spread(&self, processes: &[Process]) -> Spread {
        let each = || self.parts.values().map(|part| part.bytes);
        let bytes = each().fold(0, u64::saturating_add);
        let is_in_all = self.parts.len() == processes.len();
        let greatest = self.parts.iter().min_by_key(|(_, part)| Reverse(part.bytes));
        let (max_process, max) = greatest.map(|(&process, &part)| (process, part)).unwrap_or_default();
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

/// The frame that a stack is counted under. A stripped library names only its entry points, and the one that
/// was called says more than an address does.
fn holder(frames: &[Rc<Frame>]) -> &Frame {
    let mut same_library = frames.iter().take_while(|frame| frame.library == frames[0].library);
    same_library.find(|frame| frame.is_named).unwrap_or(&frames[0])
}

impl Summary {
    pub fn new(at: Option<Moment>, processes: &[Process], named: &Named, notes: Vec<String>) -> Self {
        assert!(!processes.is_empty());
        let (mut all, mut by_function) = (Totals::default(), BTreeMap::<_, Totals>::new());
        for (index, process) in processes.iter().enumerate() {
            for held in &process.held {
                let frames = &named[&held.stack];
                let holder = holder(frames);
                let key = (&holder.function, &holder.library, holder.is_named && !frames[0].is_named);
                by_function.entry(key).or_default().add(index, held);
                all.add(index, held);
            }
        }
        let total = all.spread(processes);
        let mut functions = Vec::new();
        for ((function, library, in_unnamed_callee), totals) in by_function {
            let spread = totals.spread(processes);
            let largest = totals.parts[&spread.max_process].largest_stack;
            functions.push(Function {
                function: function.clone(),
                library: library.clone(),
                in_unnamed_callee,
                share: spread.bytes as f64 / total.bytes as f64,
                spread,
                stack: named[&largest].iter().map(|frame| Caller::from(&**frame)).collect(),
            });
        }
        functions.sort_by_key(|function| Reverse((function.spread.max, function.spread.bytes)));
        let ranks = BTreeSet::from_iter(processes.iter().filter_map(|process| process.rank));
        Self {
            ok: true,
            at,
            processes: processes.iter().map(ProfileFile::from).collect(),
            total,
            functions,
            notes,
            programs: programs(processes),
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

impl From<&Process> for ProfileFile {
    fn from(process: &Process) -> Self {
        let &Process { rank, pid, rate, .. } = process;
        let (file, program) = (printable(&process.file), process.program.clone());
        Self { file, program, rank, pid, rate, bytes: process.bytes() }
    }
}

impl From<&Frame> for Caller {
    fn from(frame: &Frame) -> Self {
        let (function, library) = (frame.function.clone(), frame.library.clone());
        Self { function, library, source: frame.source.clone(), is_named: frame.is_named }
    }
}
