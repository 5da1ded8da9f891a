//! The files in a folder of profiles, and whose they are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use super::names::printable;
use super::timeline::Timeline;
use super::words::{counted, note_failures};

pub(super) const PEAK: &str = "peak.heap";
pub(super) const EXIT: &str = "exit.heap";
pub(super) const NOW: &str = "now.heap";
pub(super) const TIMELINE: &str = "timeline";

/// What the files `[rank-R.]pid-P[-SUFFIX].ENDING` of one process have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    pub rank: Option<u32>,
    pub pid: u32,
    stem: PathBuf,
}

impl Name {
    /// The name and the ending.
    pub fn of(path: &Path) -> Option<(Self, &'static str)> {
        let whole = path.file_name()?.to_str()?;
        let ending = [PEAK, EXIT, NOW, TIMELINE].into_iter().find(|ending| whole.ends_with(ending))?;
        let stem = whole.strip_suffix(ending)?.strip_suffix('.')?;
        let (rank, process) = match stem.strip_prefix("rank-").and_then(|rest| rest.split_once('.')) {
            Some((rank, process)) => (Some(rank.parse().ok()?), process),
            None => (None, stem),
        };
        let pid = process.strip_prefix("pid-")?.split('-').next()?.parse().ok()?;
        Some((Self { rank, pid, stem: path.with_file_name(stem) }, ending))
    }

    pub fn file(&self, ending: &str) -> PathBuf {
        self.stem.with_added_extension(ending)
    }
}

/// A process that has a timeline.
pub(super) struct Member {
    pub name: Name,
    pub timeline: Timeline,
}

impl Member {
    /// Such as "rank 3".
    pub fn label(&self) -> String {
        self.name.rank.map_or(format!("pid {}", self.name.pid), |rank| format!("rank {rank}"))
    }
}

pub(super) struct Folder {
    pub members: Vec<Member>,
    /// The processes that have only profiles, as all do that release 0.2 wrote, each with its peak's file or else its exit's.
    pub undated: Vec<PathBuf>,
    pub unfinished: usize,
    /// A profile with a name of the user's.
    other: Option<PathBuf>,
}

impl Folder {
    pub fn read(path: &Path, notes: &mut Vec<String>) -> Result<Self, String> {
        let unreadable = |error| format!("cannot read {}: {error}", printable(path));
        let (mut endings, mut unfinished, mut other) = (BTreeMap::<_, Vec<_>>::new(), 0, None);
        for entry in fs::read_dir(path).map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            let file = entry.path();
            // Opening a pipe could wait for ever. The folder itself usually knows the type.
            if !entry.file_type().is_ok_and(|kind| kind.is_file()) && !file.is_file() {
                continue;
            }
            match Name::of(&file) {
                Some((name, ending)) => endings.entry(name).or_default().push(ending),
                None if is_unfinished(&file) => unfinished += 1,
                None if file.extension().is_some_and(|extension| extension == "heap") => other = Some(file),
                None => {}
            }
        }
        let dated = endings.iter().filter(|(_, endings)| endings.contains(&TIMELINE));
        let members = read_members(&Vec::from_iter(dated.map(|(name, _)| name.clone())), notes);
        members.iter().for_each(|member| _ = endings.remove(&member.name));
        let profile = |(name, endings): (Name, Vec<_>)| {
            [PEAK, EXIT].into_iter().find(|ending| endings.contains(ending)).map(|ending| name.file(ending))
        };
        Ok(Self { members, undated: endings.into_iter().filter_map(profile).collect(), unfinished, other })
    }

    /// What to do about a folder that has no process's files.
    pub fn advice(&self) -> String {
        match &self.other {
            Some(file) => format!("To read a file such as {}, give its name", printable(file)),
            None if self.unfinished > 0 => "The *.part files there are unfinished".into(),
            None => "A program writes them under `rdma-heap run --malloc --profile DIR`".into(),
        }
    }
}

pub(super) fn read_members(names: &[Name], notes: &mut Vec<String>) -> Vec<Member> {
    let (mut members, mut failures) = (Vec::new(), Vec::new());
    for (name, timeline) in names.iter().zip(read_each(names, |name| Timeline::read(&name.file(TIMELINE)))) {
        match timeline {
            Ok(mut timeline) => {
                failures.extend(timeline.damage.take());
                members.push(Member { name: name.clone(), timeline });
            }
            Err(failure) => failures.push(failure),
        }
    }
    note_failures(&failures, notes);
    members
}

/// Reads several files at a time, since most of the time on a network file system is waiting.
pub(super) fn read_each<T: Sync, U: Send>(items: &[T], read: impl Fn(&T) -> U + Sync) -> Vec<U> {
    const THREADS: usize = 8;
    let read_all = |share: &[T]| Vec::from_iter(share.iter().map(&read));
    thread::scope(|scope| {
        let start = |share| (share, thread::Builder::new().spawn_scoped(scope, move || read_all(share)));
        let started = Vec::from_iter(items.chunks(items.len() / THREADS + 1).map(start));
        // A login node may allow no more threads.
        let done = started.into_iter().map(|(share, it)| it.ok().and_then(|it| it.join().ok()).ok_or(share));
        done.flat_map(|results| results.unwrap_or_else(read_all)).collect()
    })
}

pub(super) fn is_unfinished(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "part")
}

pub(super) fn note_unfinished(count: usize, notes: &mut Vec<String>) {
    if count > 0 {
        notes.push(format!("Left out: {} (*.part).", counted(count, "unfinished file")));
    }
}
