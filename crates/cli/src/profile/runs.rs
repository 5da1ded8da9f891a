//! Finding a folder's latest run by its timelines, and the process that stands for each rank.
//!
//! A *launch* is a process and all its descendants. A run is the latest launch, with the other ranks of its job. An
//! earlier run is never shown in its place, even if the latest has left nothing but its name.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::folder::Member;
use super::timeline::{Figure, Identity, State};
use super::words::{counted, some_of};

/// A command that holds less, such as `ls` or a shell, is taken for a helper.
const LEAST_OF_NOTE: u64 = 2 << 20;

type Key<'a> = (&'a str, Identity);

struct Family<'a> {
    all: &'a [Member],
    by_identity: HashMap<Key<'a>, usize>,
}

impl<'a> Family<'a> {
    fn new(all: &'a [Member]) -> Self {
        let key =
            |index: usize| Some(((&*all[index].timeline.view, *all[index].timeline.lineage.first()?), index));
        Self { all, by_identity: (0..all.len()).filter_map(key).collect() }
    }

    /// A process and those of its ancestors that have timelines, nearest first. After `exec`, the last program stands
    /// for the process.
    fn line(&self, index: usize) -> impl Iterator<Item = usize> {
        let timeline = &self.all[index].timeline;
        timeline
            .lineage
            .iter()
            .filter_map(|&identity| self.by_identity.get(&(&*timeline.view, identity)).copied())
    }

    fn launch(&self, index: usize) -> usize {
        self.line(index).last().unwrap_or(index)
    }

    /// The process that the launcher started for this one's rank.
    fn first_of_rank(&self, index: usize) -> usize {
        let is_alike = |other: &usize| {
            let (one, other) = (&self.all[index], &self.all[*other]);
            (one.name.rank, &one.timeline.job) == (other.name.rank, &other.timeline.job)
        };
        self.line(index).take_while(is_alike).last().unwrap_or(index)
    }

    fn weight(&self, index: usize) -> u64 {
        Some(self.all[index].timeline.most(Figure::InUse))
            .filter(|&bytes| bytes >= LEAST_OF_NOTE)
            .unwrap_or(0)
    }

    /// Whether it is more than a helper. A rank that has only just begun is.
    fn matters(&self, index: usize) -> bool {
        let Member { name, timeline } = &self.all[index];
        let is_under_way = timeline.state == State::Running && name.rank.is_some();
        let is_lost = matches!(timeline.state, State::Died | State::Unknown);
        // Where the preload is exported, this very command has a timeline.
        timeline.program != "rdma-heap" && (self.weight(index) != 0 || is_under_way || is_lost)
    }

    /// The latest process of the last program that matters.
    fn anchor(&self) -> usize {
        let (all, last) = (self.all, self.all.len() - 1);
        let program = &all[(0..=last).rfind(|&index| self.matters(index)).unwrap_or(last)].timeline.program;
        all.iter().rposition(|member| member.timeline.program == *program).unwrap_or(last)
    }

    /// The processes of the same job as this one, and of its latest run.
    ///
    /// Not every launcher names its jobs. Going back in time, the run ends before a rank comes up again, at the longest
    /// pause between that rank's two starts.
    fn ranks_with(&self, latest: usize) -> HashSet<usize> {
        let all = self.all;
        let is_in_job = |&index: &usize| {
            all[index].name.rank.is_some() && all[index].timeline.job == all[latest].timeline.job
        };
        let firsts =
            Vec::from_iter((0..all.len()).rev().filter(|it| is_in_job(it) && self.first_of_rank(*it) == *it));
        let (mut seen, mut count) = (HashMap::new(), firsts.len());
        for (place, &first) in firsts.iter().enumerate() {
            if let Some(later) = seen.insert(all[first].name.rank, place) {
                let pause =
                    |at: &usize| all[firsts[at - 1]].timeline.started - all[firsts[*at]].timeline.started;
                count = (later + 1..=place).max_by(|a, b| pause(a).total_cmp(&pause(b))).unwrap_or(place);
                break;
            }
        }
        let firsts = HashSet::<_>::from_iter(&firsts[..count]);
        (0..all.len()).filter(|it| is_in_job(it) && firsts.contains(&self.first_of_rank(*it))).collect()
    }

    fn latest_run(&self) -> Vec<usize> {
        let launch = self.launch(self.anchor());
        let is_in_launch = |index: usize| self.launch(index) == launch;
        let is_ranked = |index: usize| self.all[index].name.rank.is_some();
        // A batch script has a rank of its own, and goes on after the job that it started.
        let ranked = (0..self.all.len()).filter(|&index| is_in_launch(index) && is_ranked(index));
        let latest = ranked.max_by_key(|&index| (self.matters(index), index));
        let ranks = latest.map(|latest| self.ranks_with(latest)).unwrap_or_default();
        let belongs =
            |&index: &usize| if is_ranked(index) { ranks.contains(&index) } else { is_in_launch(index) };
        let run = Vec::from_iter((0..self.all.len()).filter(belongs));

        // A script may run one program again and again.
        let kind = |index: usize| (self.all[index].name.rank, &self.all[index].timeline.program);
        let starts = run.iter().filter(|&&index| !self.all[index].timeline.is_fork);
        let last_starts = HashMap::<_, _>::from_iter(starts.map(|&index| (kind(index), index)));
        let is_current = |&index: &usize| {
            last_starts.get(&kind(index)).is_none_or(|&last| {
                let timeline = &self.all[index].timeline;
                index >= last
                    || timeline.state == State::Running
                    || timeline.last_heard() > self.all[last].timeline.started
                    || self.line(last).any(|ancestor| ancestor == index)
            })
        };
        run.into_iter().filter(is_current).collect()
    }

    /// For each rank, the process that held the most. Where all are small, it is the one that the others wrap.
    fn one_for_each_rank(&self, run: &[usize]) -> HashSet<usize> {
        let wrappers = HashSet::<_>::from_iter(run.iter().flat_map(|&index| self.line(index).skip(1)));
        let mut least_first = run.to_vec();
        least_first.sort_by_cached_key(|&index| {
            let timeline = &self.all[index].timeline;
            let is_wrapped = !wrappers.contains(&index);
            (self.weight(index), is_wrapped, timeline.state != State::Exited, timeline.most(Figure::InUse))
        });
        // A launcher has no rank, and neither has a program that was run without one.
        let rank = |index: usize| self.all[index].name.rank;
        let has_ranks = least_first.iter().any(|&index| rank(index).is_some());
        let is_job = least_first
            .last()
            .is_some_and(|&most| rank(most).is_some() || has_ranks && wrappers.contains(&most));
        let by_rank = least_first
            .iter()
            .filter(|&&index| rank(index).is_some() == is_job)
            .map(|&index| (rank(index), index));
        BTreeMap::from_iter(by_rank).into_values().collect()
    }
}

/// The latest run, in the order of its ranks. `all` is not empty, and so neither is that.
pub(super) fn latest(mut all: Vec<Member>, notes: &mut Vec<String>) -> Vec<Member> {
    all.sort_by(|a, b| a.timeline.started.total_cmp(&b.timeline.started));
    // A program that called `exec` has not died: it ends as the one that it became.
    let lasts = Family::new(&all);
    for (index, last) in
        Vec::from_iter((0..all.len()).filter_map(|index| Some((index, lasts.line(index).next()?))))
    {
        (all[index].timeline.state, all[index].timeline.status) =
            (all[last].timeline.state, all[last].timeline.status);
    }
    let family = Family::new(&all);
    let run = family.latest_run();
    let chosen = family.one_for_each_rank(&run);
    if all.len() > run.len() {
        let count = counted(all.len() - run.len(), "process");
        notes.push(format!("Left out: {count} of other runs. Name a file to see one."));
    }
    let others = Vec::from_iter(
        run.iter().filter(|index| !chosen.contains(index)).map(|&it| &all[it].timeline.program),
    );
    if !others.is_empty() {
        let (count, programs) = (counted(others.len(), "smaller process"), some_of(others));
        notes.push(format!("Left out: {count}, of {programs}. --program NAME chooses another program."));
    }
    let mut chosen =
        Vec::from_iter((0..).zip(all).filter(|(index, _)| chosen.contains(index)).map(|(_, member)| member));
    chosen.sort_by(|a, b| a.name.cmp(&b.name));
    chosen
}
