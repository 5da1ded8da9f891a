//! `rdma-heap top`: the ranks of a running job, from the folder of its profiles.

mod screen;
mod view;

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::SystemTime;

use clap::ValueHint;
use serde::Serialize;
use serde_json::json;

use super::choose::{keep_program, note_missing_ranks};
use super::folder::{Folder, Member, NOW, PEAK};
use super::job::{Facts, Job};
use super::names::printable;
use super::stacks::{Shelf, Stacks};
use super::summary::largest_holder;
use super::timeline::{Figure, Timeline};
use super::words::note_failures;
use super::wrappers::Overrides;

const EXAMPLES: &str = "\
Examples:
  mpiexec -n 64 rdma-heap run --malloc --profile heap ./solver &
  rdma-heap top heap            on any node that sees the folder; q quits
  rdma-heap top heap | cat      print it once

Columns:
  in use, peak   the heap's live bytes, now and at their highest
  resident       all of the process that is in memory; pinned is what devices have registered
  trend          the last minute of in use or resident, whichever is higher, and its change a minute
  room           what the rank's cgroup may still take; ranks in one cgroup share it
  gpu, peak      the rank's memory on GPUs, where NVML is installed

JSON fields, with sizes in bytes:
  ok          true. A failure has only this and error
  findings[]  sentences on what is wrong
  notes[]     sentences on what was left out
  ranks[]     rank, pid, host, program, state (running, exited, died or unknown), exit_status,
              started, seconds, in_use, resident, pinned, gpu, room, limit, peak, peak_seconds,
              peak_resident, peak_pinned, peak_gpu, own_gpu, gpus[]; and from top only, function
              and bytes_per_second
  outlier     null, or rank, index (into ranks), figure, peak, median_of_others

Exit status: 0; or 1 if the folder has no job, 2 for a bad flag.";

/// The rows in a pipe.
const USUAL_ROWS: usize = 32;
/// A trend looks back this far.
const TREND_SECONDS: f64 = 60.0;

/// Show the memory of a running job's ranks, from the folder of `run --profile`
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// The folder of profiles
    #[arg(value_name = "DIR", value_hint = ValueHint::DirPath)]
    folder: PathBuf,

    /// How many ranks to list; of more, the extremes are shown [default: what fits, or 32 in a pipe]
    #[arg(short = 'n', long, value_name = "COUNT")]
    rows: Option<NonZeroUsize>,

    /// Show only the program whose file has this name [default: on each rank, the one that held the most]
    #[arg(long, value_name = "NAME")]
    program: Option<String>,

    #[command(flatten)]
    wrappers: Overrides,

    /// Print one line of JSON, with every rank
    #[arg(long)]
    json: bool,
}

/// One member. This is also the JSON, whose fields must stay.
#[derive(Serialize)]
struct Row {
    #[serde(skip)]
    index: usize,
    #[serde(flatten)]
    facts: Facts,
    bytes_per_second: f64,
    /// The one that holds the most.
    function: Option<String>,
    #[serde(skip)]
    trend: Vec<f64>,
}

/// What is kept from one refresh to the next.
#[derive(Default)]
struct Watcher {
    shelf: Shelf,
    /// The profiles that were read last, and the function that holds the most in each.
    files: Vec<(PathBuf, SystemTime)>,
    functions: HashMap<PathBuf, String>,
    notes: Vec<String>,
}

pub(crate) fn run(options: &Options) -> ExitCode {
    let mut watcher = Watcher::default();
    if options.json || !io::stdout().is_terminal() || !options.folder.is_dir() {
        return super::finish(watcher.once(options), options.json);
    }
    let frame = |width, height| watcher.frame(options, width, height).unwrap_or_else(|error| vec![error]);
    match screen::show(frame) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            super::finish(Err(format!("cannot use the terminal: {error}. Pipe this into cat")), false)
        }
    }
}

fn read_job(options: &Options, notes: &mut Vec<String>) -> Result<Job, String> {
    let mut members = Folder::read(&options.folder, notes)?.members;
    if members.is_empty() {
        let folder = printable(&options.folder);
        return Err(format!(
            "{folder} has no job yet. Start one with `rdma-heap run --malloc --profile {folder}`"
        ));
    }
    keep_program(&mut members, |member| &member.timeline.program, options.program.as_deref())?;
    // What was left out is of no use on every refresh.
    let members = super::runs::latest(members, &mut Vec::new());
    note_missing_ranks(members.iter().map(|member| member.name.rank), members[0].timeline.job.1, notes);
    Ok(Job::new(members))
}

fn height(member: &Member) -> u64 {
    let bytes = member.timeline.last().bytes;
    bytes[Figure::InUse as usize].max(bytes[Figure::Resident as usize])
}

/// Even steps through the last minute, and the change a second over it.
fn trend(timeline: &Timeline) -> (Vec<f64>, f64) {
    const STEPS: u32 = 7;
    let Some(first) = timeline.points.first() else { return (Vec::new(), 0.0) };
    let span = (timeline.age() - first.seconds).min(TREND_SECONDS);
    let at = |step: u32| {
        let seconds = (timeline.age() - span * f64::from(STEPS - step) / f64::from(STEPS)).max(first.seconds);
        let figure = |figure| timeline.at(seconds, figure).unwrap_or(0.0);
        figure(Figure::InUse).max(figure(Figure::Resident))
    };
    // While the start is in view, its first step is the program setting up.
    let from = u32::from(span < TREND_SECONDS);
    let seconds = span * f64::from(STEPS - from) / f64::from(STEPS);
    ((0..=STEPS).map(at).collect(), (at(STEPS) - at(from)) / seconds.max(1.0))
}

/// The member's newest profile, and when it was written.
fn newest_profile(member: &Member) -> Option<(PathBuf, SystemTime)> {
    let dated = |file: PathBuf| file.metadata().and_then(|it| it.modified()).ok().map(|time| (file, time));
    [PEAK, NOW].into_iter().filter_map(|ending| dated(member.name.file(ending))).max_by_key(|(_, time)| *time)
}

impl Watcher {
    fn once(&mut self, options: &Options) -> Result<String, String> {
        if !options.json {
            return Ok(self.frame(options, usize::MAX, usize::MAX)?.join("\n"));
        }
        let mut notes = Vec::new();
        let job = read_job(options, &mut notes)?;
        let rows = self.rows(options, &job, options.rows.map_or(usize::MAX, NonZeroUsize::get));
        notes.append(&mut self.notes);
        let findings = job.findings(None);
        Ok(json!({ "ok": true, "ranks": rows, "outlier": job.outlier, "findings": findings, "notes": notes })
            .to_string())
    }

    /// The lines for a screen of this size.
    fn frame(&mut self, options: &Options, width: usize, height: usize) -> Result<Vec<String>, String> {
        let mut notes = Vec::new();
        let job = read_job(options, &mut notes)?;
        notes.extend(self.notes.iter().cloned());
        let remarks = view::remarks(&job, &notes, width);
        let fitting = height.saturating_sub(view::FIXED_LINES + remarks.len()).max(1);
        let count =
            options.rows.map_or(if height == usize::MAX { USUAL_ROWS } else { fitting }, NonZeroUsize::get);
        let rows = self.rows(options, &job, count.min(fitting));
        notes.extend(self.notes.iter().filter(|note| !notes.contains(note)).cloned().collect::<Vec<_>>());
        Ok([view::table(&job, &rows, width), view::remarks(&job, &notes, width)].concat())
    }

    /// Only the profiles of the rows that are shown are read, and only when one has changed.
    fn rows(&mut self, options: &Options, job: &Job, count: usize) -> Vec<Row> {
        let shown = job.extremes(count, height);
        let newest = Vec::from_iter(shown.iter().map(|&index| newest_profile(&job.members[index])));
        let files = Vec::from_iter(newest.iter().flatten().cloned());
        if files != self.files {
            let (mut stacks, mut unshown) = (Stacks::default(), Vec::new());
            let (processes, failures) = stacks.read_all(&Vec::from_iter(files.iter().map(|it| it.0.clone())));
            self.notes.clear();
            note_failures(&failures, &mut self.notes);
            let mut named = stacks.name(&processes, &mut self.shelf, &mut unshown);
            options.wrappers.see_through(&mut named, &processes, &mut unshown);
            let largest =
                processes.iter().filter_map(|it| Some((it.file.clone(), largest_holder(it, &named)?)));
            (self.functions, self.files) = (largest.collect(), files);
        }
        let row = |(index, file): (usize, Option<(PathBuf, _)>)| {
            let member = &job.members[index];
            let (trend, bytes_per_second) = trend(&member.timeline);
            let function = file.and_then(|(file, _)| self.functions.get(&file).cloned());
            Row { index, facts: Facts::of(member), bytes_per_second, function, trend }
        };
        shown.into_iter().zip(newest).map(row).collect()
    }
}
