//! Which profiles to show. Files that are named are all taken, and of a folder, one process for each rank.
//!
//! A folder also gets the profiles of launchers, wrapper scripts and earlier runs. The format does not tell
//! those apart, so they are told by their programs and times, and a note says what was left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Options;
use super::names::printable;
use super::stacks::{Process, Stacks};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Moment {
    /// When each process held the most
    Peak,
    /// When it ended
    Exit,
}

impl Moment {
    fn ending(self) -> &'static str {
        match self {
            Self::Peak => "peak.heap",
            Self::Exit => "exit.heap",
        }
    }

    /// Words that can follow "held".
    pub fn phrase(moment: Option<Self>) -> &'static str {
        match moment {
            Some(Self::Peak) => "at the peak",
            Some(Self::Exit) => "at exit",
            None => "when the profile was written",
        }
    }
}

/// What `[rank-R.]pid-P.peak.heap` or `.exit.heap` says.
#[derive(Clone, Copy)]
struct Name {
    rank: Option<u32>,
    pid: u32,
    moment: Moment,
}

impl Name {
    fn of(path: &Path) -> Option<Self> {
        let (mut rank, mut rest) = (None, path.file_name()?.to_str()?);
        if let Some(ranked) = rest.strip_prefix("rank-") {
            let (number, after) = ranked.split_once('.')?;
            (rank, rest) = (Some(number.parse().ok()?), after);
        }
        let (pid, ending) = rest.strip_prefix("pid-")?.split_once('.')?;
        let moment = [Moment::Peak, Moment::Exit].into_iter().find(|moment| moment.ending() == ending)?;
        Some(Self { rank, pid: pid.parse().ok()?, moment })
    }
}

/// The processes in the order of their ranks, of which there is at least one, and the moment if all share one.
pub(super) fn processes(
    options: &Options,
    stacks: &mut Stacks,
    notes: &mut Vec<String>,
) -> Result<(Option<Moment>, Vec<Process>), String> {
    let paths = BTreeSet::from_iter(&options.paths);
    let (folders, mut files): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
    let moment_of = |path: &Path| Name::of(path).map(|name| name.moment);
    let only_exits = folders.is_empty() && !files.iter().any(|file| moment_of(file) == Some(Moment::Peak));
    let moment = options.at.unwrap_or(if only_exits { Moment::Exit } else { Moment::Peak });

    // `DIR/*` names both of each process's files, and any that are unfinished.
    if files.iter().any(|file| !is_unfinished(file)) {
        let before = files.len();
        files.retain(|file| !is_unfinished(file));
        note_unfinished(before - files.len(), notes);
    }
    files.retain(|file| moment_of(file).is_none_or(|its| its == moment));
    let mut processes = Vec::new();
    for file in files {
        processes.push(read(file, stacks)?);
    }
    keep_program(&mut processes, options)?;
    for folder in folders {
        processes.extend(of_folder(folder, moment, options, stacks, notes)?);
    }
    if processes.is_empty() {
        return Err(format!("there is no profile {} among these", Moment::phrase(Some(moment))));
    }

    processes.sort_by_key(|process| (process.rank, process.pid));
    let ranks = BTreeSet::from_iter(processes.iter().filter_map(|process| process.rank));
    if let Some(rank) = options.rank {
        processes.retain(|process| process.rank == Some(rank));
        if processes.is_empty() {
            let present = if ranks.is_empty() {
                "none has a rank".into()
            } else {
                format!("there is {}", list(&ranks))
            };
            return Err(format!("there is no profile of rank {rank}: {present}"));
        }
    }
    let is_shared = processes.iter().all(|process| moment_of(&process.file).is_some());
    Ok((is_shared.then_some(moment), processes))
}

fn read(file: &Path, stacks: &mut Stacks) -> Result<Process, String> {
    let name = Name::of(file);
    stacks.read(file, name.and_then(|name| name.rank), name.map(|name| name.pid))
}

fn is_unfinished(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "part")
}

fn note_unfinished(count: usize, notes: &mut Vec<String>) {
    if count > 0 {
        notes.push(format!("Left out: {} (*.part).", counted(count, "unfinished file")));
    }
}

/// Keeps only the processes of the program that `--program` names, if it is given.
fn keep_program(processes: &mut Vec<Process>, options: &Options) -> Result<(), String> {
    let Some(wanted) = &options.program else { return Ok(()) };
    let wanted = printable(Path::new(wanted).file_name().unwrap_or_default());
    let present = programs(processes);
    let had_some = !processes.is_empty();
    processes.retain(|process| process.program == wanted);
    if had_some && processes.is_empty() {
        return Err(format!("there is no profile of a program called {wanted}, only of {present}"));
    }
    Ok(())
}

/// Reads a folder's latest run: one process for each rank.
fn of_folder(
    folder: &Path,
    moment: Moment,
    options: &Options,
    stacks: &mut Stacks,
    notes: &mut Vec<String>,
) -> Result<Vec<Process>, String> {
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> =
        entries.map_err(|error| format!("cannot read {}: {error}", printable(folder)))?;
    files.retain(|file| file.is_file());
    files.sort();
    let unfinished = files.iter().filter(|file| is_unfinished(file)).count();
    note_unfinished(unfinished, notes);

    // The choice is made by the peaks, so that both moments show the same processes.
    let mut by_process = BTreeMap::new();
    for (file, name) in files.iter().filter_map(|file| Some((file, Name::of(file)?))) {
        if name.moment == Moment::Peak || !by_process.contains_key(&(name.rank, name.pid)) {
            by_process.insert((name.rank, name.pid), file);
        }
    }
    if by_process.is_empty() {
        return Err(why_none(folder, &files, unfinished));
    }
    let mut all = by_process.values().map(|file| read(file, stacks)).collect::<Result<_, _>>()?;
    keep_program(&mut all, options)?;

    let (mut chosen, mut lacking) = (Vec::new(), Vec::new());
    for process in latest_run(all, notes) {
        let file = process.file.with_extension("").with_extension(moment.ending());
        if file == process.file {
            chosen.push(process);
        } else if file.is_file() {
            chosen.push(read(&file, stacks)?);
        } else {
            lacking.push(process);
        }
    }
    if let Some(process) = lacking.first() {
        let (count, when) = (lacking.len(), Moment::phrase(Some(moment)));
        let example = printable(&process.file);
        notes.push(format!("Left out: {count} with no profile {when}, such as the process of {example}."));
    }
    let ranks = BTreeSet::from_iter(chosen.iter().filter_map(|process| process.rank));
    if let Some(&highest) = ranks.last()
        && let Some(missing) = (0..highest).find(|rank| !ranks.contains(rank))
    {
        let count = highest as usize + 1 - ranks.len();
        notes.push(format!(
            "There is no profile of {} below {highest}, such as rank {missing}. A rank that is killed writes none.",
            counted(count, "rank")
        ));
    }
    Ok(chosen)
}

/// The error for a folder that has no profile to show.
fn why_none(folder: &Path, files: &[PathBuf], unfinished: usize) -> String {
    let other = files.iter().find(|file| file.extension().is_some_and(|extension| extension == "heap"));
    let fix = match other {
        Some(file) => format!("To read a file such as {}, give its name", printable(file)),
        None if unfinished > 0 => "The *.part files there are unfinished".into(),
        None => "They are written when a program under `rdma-heap run --malloc --profile DIR` exits".into(),
    };
    format!("{} has no profile of a peak or an exit. {fix}", printable(folder))
}

/// For each rank: the latest process of each program, and of those the one that held the most.
fn latest_run(mut all: Vec<Process>, notes: &mut Vec<String>) -> Vec<Process> {
    all.sort_by_key(|process| (process.written, process.pid));
    let (mut latest, mut earlier) = (BTreeMap::new(), Vec::new());
    for process in all {
        if let Some(replaced) = latest.insert((process.rank, process.program.clone()), process) {
            earlier.push(replaced);
        }
    }
    let mut smallest_first: Vec<_> = latest.into_values().collect();
    smallest_first.sort_by_cached_key(Process::bytes);
    // A launcher has no rank, and neither has a program that was run without one.
    let is_job = smallest_first.last().is_some_and(|largest| largest.rank.is_some());
    let (mut chosen, mut others) = (BTreeMap::new(), Vec::new());
    for process in smallest_first {
        if process.rank.is_some() != is_job {
            others.push(process);
        } else if let Some(smaller) = chosen.insert(process.rank, process) {
            others.push(smaller);
        }
    }
    let replaces = |old: &Process| chosen.get(&old.rank).filter(|new| new.program == old.program);
    others.extend(earlier.extract_if(.., |old| replaces(old).is_none()));

    // An earlier run may have had more ranks. Those above the last that ran again go with the run that is nearer
    // in time. A forked child shares its parent's stack address, and is no sign of an earlier run.
    let pairs = earlier.iter().filter_map(|old| Some((old, replaces(old)?)));
    let reruns: Vec<_> = pairs.filter(|(old, new)| old.stack_end != new.stack_end).collect();
    if let Some(old_end) = reruns.iter().map(|(old, _)| old.written).max()
        && let Some(new_end) = reruns.iter().map(|(_, new)| new.written).min()
        && let Some(highest) = reruns.iter().map(|(_, new)| new.rank).max()
        && let Ok(gap) = new_end.duration_since(old_end)
    {
        let stale =
            chosen.extract_if(.., |&rank, process| rank > highest && process.written < old_end + gap / 2);
        earlier.extend(stale.map(|(_, process)| process));
    }

    if !earlier.is_empty() {
        let count = counted(earlier.len(), "older profile");
        notes.push(format!("Left out: {count}, of an earlier run or a forked child. Name a file to see it."));
    }
    if !others.is_empty() {
        let (count, programs) = (counted(others.len(), "smaller profile"), programs(&others));
        notes.push(format!("Left out: {count}, of {programs}. --program NAME chooses another program."));
    }
    chosen.into_values().collect()
}

/// The names of the programs, each once.
pub(super) fn programs(processes: &[Process]) -> String {
    let names = Vec::from_iter(BTreeSet::from_iter(processes.iter().map(|process| &*process.program)));
    match names.split_at_checked(6) {
        Some((first, [_, ..])) => format!("{} and others", first.join(", ")),
        _ => names.join(", "),
    }
}

fn list(ranks: &BTreeSet<u32>) -> String {
    let (first, last) = (ranks.first().unwrap_or(&0), ranks.last().unwrap_or(&0));
    if first == last { format!("only rank {first}") } else { format!("a range from {first} to {last}") }
}

pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
