//! Finding the latest run among profiles that have no timelines, by their programs and their files' dates.

use std::collections::BTreeMap;

use super::stacks::Process;
use super::words::{counted, some_of};

/// For each rank: the latest process of each program, and of those the one that held the most.
pub(super) fn latest_run(mut all: Vec<Process>, notes: &mut Vec<String>) -> Vec<Process> {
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
        let (count, programs) =
            (counted(others.len(), "smaller profile"), some_of(others.iter().map(|it| &it.program)));
        notes.push(format!("Left out: {count}, of {programs}. --program NAME chooses another program."));
    }
    chosen.into_values().collect()
}
