//! Which profiles to show. Files that are named are all taken, and of a folder, one process for each rank.
//!
//! A folder also gets the files of launchers, wrapper scripts and earlier runs. A note says what was left out.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;

use super::folder::{
    EXIT, Folder, Member, Name, PEAK, TIMELINE, is_unfinished, note_unfinished, read_members,
};
use super::job::Job;
use super::names::{file_name, printable};
use super::stacks::{Process, Stacks};
use super::timeline::{State, unix_seconds};
use super::words::{counted, duration, note_failures, some_of};
use super::{Options, runs, undated};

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
            Self::Peak => PEAK,
            Self::Exit => EXIT,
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

pub(super) struct Chosen {
    /// If all share one.
    pub moment: Option<Moment>,
    /// In the order of their ranks. There is at least one.
    pub processes: Vec<Process>,
    /// Those of them that have timelines, and any that have nothing else.
    pub job: Job,
}

pub(super) fn processes(
    options: &Options,
    stacks: &mut Stacks,
    notes: &mut Vec<String>,
) -> Result<Chosen, String> {
    let paths = BTreeSet::from_iter(options.paths.iter().cloned());
    let (folders, files): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_dir());
    let has = |wanted| files.iter().any(|file| Name::of(file).is_some_and(|(_, ending)| ending == wanted));
    let only_exits = folders.is_empty() && has(EXIT) && !has(PEAK);
    let moment = options.at.unwrap_or(if only_exits { Moment::Exit } else { Moment::Peak });

    let (mut processes, mut members) = of_files(files, moment, options, stacks, notes)?;
    for folder in folders {
        let found = of_folder(&folder, moment, options, stacks, notes)?;
        processes.extend(found.0);
        members.extend(found.1);
    }
    processes.sort_by_key(|process| (process.rank, process.pid));
    members.sort_by(|a, b| a.name.cmp(&b.name));
    if let Some(rank) = options.rank {
        let ranks = processes.iter().map(|it| it.rank).chain(members.iter().map(|it| it.name.rank));
        let ranks = BTreeSet::from_iter(ranks.flatten());
        if !ranks.contains(&rank) {
            let present = match (ranks.first(), ranks.last()) {
                (Some(first), Some(last)) if first != last => {
                    format!("there is a range from {first} to {last}")
                }
                (Some(only), _) => format!("there is only rank {only}"),
                _ => "none has a rank".into(),
            };
            return Err(format!("there is no profile of rank {rank}: {present}"));
        }
        processes.retain(|process| process.rank == Some(rank));
        members.retain(|member| member.name.rank == Some(rank));
    }
    let job = Job::new(members);
    if processes.is_empty() {
        return Err(why_none(&job, moment));
    }
    let is_shared =
        processes.iter().all(|it| Name::of(&it.file).is_some_and(|(_, ending)| ending == moment.ending()));
    Ok(Chosen { moment: is_shared.then_some(moment), processes, job })
}

fn why_none(job: &Job, moment: Moment) -> String {
    let when = Moment::phrase(Some(moment));
    if job.members.is_empty() {
        return format!("there is no profile {when} among these");
    }
    let why = match (job.count(State::Running) > 0, moment) {
        (true, Moment::Peak) => "It is running, and writes one once its heap has grown by 2 MiB",
        (true, Moment::Exit) => "It is still running",
        _ if job.count(State::Exited) > 0 => "Its files were removed, or could not be written",
        (false, Moment::Peak) => {
            "It has not reached exit, and was too brief or too small to write one before"
        }
        (false, Moment::Exit) => "It never reached exit. Leave out --at to see its peak",
    };
    let since = duration(unix_seconds(SystemTime::now()) - job.started());
    format!("the latest run ({}, started {since} ago) has no profile {when}. {why}", job.title())
}

type Found = (Vec<Process>, Vec<Member>);

fn of_files(
    mut files: Vec<PathBuf>,
    moment: Moment,
    options: &Options,
    stacks: &mut Stacks,
    notes: &mut Vec<String>,
) -> Result<Found, String> {
    // `DIR/*` names all of each process's files, and any that are unfinished.
    if files.iter().any(|file| !is_unfinished(file)) {
        let before = files.len();
        files.retain(|file| !is_unfinished(file));
        note_unfinished(before - files.len(), notes);
    }
    let is_alone = files.len() == 1 && options.at.is_none();
    let wanted = |file: PathBuf| match Name::of(&file) {
        Some((name, TIMELINE)) => Some(name.file(moment.ending())).filter(|file| file.is_file()),
        Some((_, ending)) if ending != moment.ending() && !is_alone => None,
        _ => Some(file),
    };
    let files = Vec::from_iter(BTreeSet::from_iter(files.into_iter().filter_map(wanted)));
    let (mut processes, failures) = stacks.read_all(&files);
    failures.into_iter().next().map_or(Ok(()), Err)?;
    keep_program(&mut processes, |process| &process.program, options.program.as_deref())?;
    let names = processes.iter().filter_map(|process| process.name.clone());
    let members = read_members(&Vec::from_iter(names.filter(|name| name.file(TIMELINE).is_file())), notes);
    Ok((processes, members))
}

/// Keeps only what is of the program that `--program` names, if it is given.
pub(super) fn keep_program<T>(
    all: &mut Vec<T>,
    program: fn(&T) -> &String,
    wanted: Option<&str>,
) -> Result<(), String> {
    let Some(wanted) = wanted.map(|wanted| file_name(Path::new(wanted))).filter(|_| !all.is_empty()) else {
        return Ok(());
    };
    let present = some_of(all.iter().map(program));
    all.retain(|one| *program(one) == wanted);
    match all.is_empty() {
        true => Err(format!("there is no profile of a program called {wanted}, only of {present}")),
        false => Ok(()),
    }
}

/// Reads a folder's latest run: one process for each rank.
fn of_folder(
    path: &Path,
    moment: Moment,
    options: &Options,
    stacks: &mut Stacks,
    notes: &mut Vec<String>,
) -> Result<Found, String> {
    let folder = Folder::read(path, notes)?;
    if folder.members.is_empty() && folder.undated.is_empty() {
        return Err(format!("{} has no profile of a peak or an exit. {}", printable(path), folder.advice()));
    }
    note_unfinished(folder.unfinished, notes);
    let Folder { mut members, mut undated, .. } = folder;
    // A timeline may be damaged or lost. What was written long after the last one is a run that has none.
    let written = |file: &PathBuf| file.metadata().and_then(|it| it.modified()).map_or(0.0, unix_seconds);
    if !undated.is_empty() {
        let files = members
            .iter()
            .flat_map(|member| [TIMELINE, EXIT].map(|ending| written(&member.name.file(ending))));
        let last_dated = files.fold(0.0, f64::max);
        let is_rerun =
            |file| Name::of(file).is_some_and(|(name, _)| members.iter().any(|it| it.name.rank == name.rank));
        if undated.iter().any(|file| written(file) > last_dated && is_rerun(file)) {
            undated
                .extend(members.drain(..).map(|member| member.name.file(PEAK)).filter(|file| file.is_file()));
        }
    }

    let mut failures = Vec::new();
    let names = if members.is_empty() {
        // The choice is made by the peaks, so that both moments show the same processes.
        let mut peaks;
        (peaks, failures) = stacks.read_all(&undated);
        keep_program(&mut peaks, |process| &process.program, options.program.as_deref())?;
        Vec::from_iter(undated::latest_run(peaks, notes).into_iter().filter_map(|process| process.name))
    } else {
        keep_program(&mut members, |member| &member.timeline.program, options.program.as_deref())?;
        members = runs::latest(members, notes);
        let started = members.iter().map(|member| member.timeline.started).fold(f64::INFINITY, f64::min);
        let mut names = Vec::from_iter(members.iter().map(|member| member.name.clone()));
        let mut ranks = BTreeSet::from_iter(names.iter().map(|name| name.rank));
        let recent = undated.iter().filter(|file| written(file) >= started).filter_map(|file| Name::of(file));
        names.extend(
            recent.map(|(name, _)| name).filter(|name| name.rank.is_some() && ranks.insert(name.rank)),
        );
        let left_out = undated.len() + members.len() - names.len();
        if left_out > 0 {
            notes.push(format!(
                "Left out: {} with no timeline. Name a file to see one.",
                counted(left_out, "process")
            ));
        }
        names
    };

    let (files, lacking): (Vec<_>, Vec<_>) =
        names.iter().map(|name| name.file(moment.ending())).partition(|it| it.is_file());
    let (processes, more_failures) = stacks.read_all(&files);
    failures.extend(more_failures);
    if processes.is_empty() && !failures.is_empty() {
        return Err(failures.swap_remove(0));
    }
    note_failures(&failures, notes);
    if let Some(file) = lacking.first() {
        let (count, when) = (counted(lacking.len(), "process"), Moment::phrase(Some(moment)));
        notes.push(format!("Left out: {count} with no profile {when}, such as {}.", printable(file)));
    }
    note_missing_ranks(
        names.iter().map(|name| name.rank),
        members.first().map_or(0, |it| it.timeline.job.1),
        notes,
    );
    Ok((processes, members))
}

/// `size` is the job's number of ranks, or 0 if that is not known.
pub(super) fn note_missing_ranks(
    ranks: impl Iterator<Item = Option<u32>>,
    size: u64,
    notes: &mut Vec<String>,
) {
    let ranks = BTreeSet::from_iter(ranks.flatten().map(u64::from));
    let size = ranks.last().map_or(0, |highest| size.max(highest + 1));
    if let Some(missing) = (0..size).find(|rank| !ranks.contains(rank)) {
        let count = counted(size as usize - ranks.len(), "rank");
        notes.push(format!(
            "There is nothing of {count}, such as rank {missing}. Does every node see this folder?"
        ));
    }
}
