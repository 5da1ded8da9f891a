//! What the timelines say of a job: which rank stands out, which died and why, and which is on another's GPU.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::Serialize;

use super::folder::Member;
use super::timeline::{Figure, Gpu, State};
use super::words::{capital, counted, duration, size, some_of};

/// A rank stands out if it is above the median of the others by a quarter, and by this much.
const LEAST_EXCESS: u64 = 8 << 20;

pub(super) struct Job {
    /// In the order of their ranks. There are none if the profiles have no timelines.
    pub members: Vec<Member>,
    pub outlier: Option<Outlier>,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Outlier {
    /// Among the members.
    pub index: usize,
    pub rank: Option<u32>,
    pub figure: Figure,
    pub peak: u64,
    pub median_of_others: u64,
}

/// One member. This is also the JSON, whose fields must stay.
#[derive(Serialize)]
pub(super) struct Facts {
    pub rank: Option<u32>,
    pub pid: u32,
    pub host: String,
    program: String,
    pub state: State,
    pub exit_status: Option<u8>,
    started: f64,
    pub seconds: f64,
    pub in_use: u64,
    pub resident: u64,
    pub pinned: u64,
    pub peak: u64,
    pub peak_seconds: f64,
    pub peak_resident: u64,
    pub peak_pinned: u64,
    limit: Option<u64>,
    pub room: Option<u64>,
    pub gpu: u64,
    pub peak_gpu: u64,
    gpus: Vec<Gpu>,
    own_gpu: Option<u64>,
}

impl Facts {
    pub fn of(Member { name, timeline }: &Member) -> Self {
        let (last, (peak_seconds, peak)) = (timeline.last(), timeline.peak());
        let [in_use, resident, pinned, gpu] = last.bytes;
        Self {
            rank: name.rank,
            pid: name.pid,
            host: timeline.host.clone(),
            program: timeline.program.clone(),
            state: timeline.state,
            exit_status: timeline.status,
            started: timeline.started,
            seconds: last.seconds,
            in_use,
            resident,
            pinned,
            peak,
            peak_seconds,
            peak_resident: timeline.most(Figure::Resident),
            peak_pinned: timeline.most(Figure::Pinned),
            limit: timeline.limit,
            room: last.room,
            gpu,
            peak_gpu: timeline.most(Figure::Gpu),
            gpus: timeline.gpus.values().copied().collect(),
            own_gpu: timeline.own_gpu().map(|gpu| gpu.index),
        }
    }

    /// Such as "exited with 3".
    pub fn fate(&self) -> String {
        match (self.state, self.exit_status) {
            (_, Some(0)) => "exited".into(),
            (_, Some(status)) => format!("exited with {status}"),
            (State::Running, _) => "running".into(),
            (State::Died, _) => "died".into(),
            _ => "no word".into(),
        }
    }
}

impl Job {
    pub fn new(members: Vec<Member>) -> Self {
        let highest = |figure| {
            let measured = (0..).zip(&members).filter(|(_, member)| !member.timeline.points.is_empty());
            let mut peaks = Vec::from_iter(
                measured.map(|(index, member)| (member.timeline.most(figure), Reverse(index))),
            );
            peaks.sort();
            let (peak, Reverse::<usize>(index)) = peaks.pop()?;
            let (median, _) = *peaks.get(peaks.len() / 2)?;
            let outlier =
                Outlier { index, rank: members[index].name.rank, figure, peak, median_of_others: median };
            (peak - median > LEAST_EXCESS.max(median / 4)).then_some(outlier)
        };
        // What is in use is mostly resident too, and says more. So a later figure must be well ahead.
        let excess = |outlier: &Outlier| outlier.peak - outlier.median_of_others;
        let better = |best, next| if excess(&next) / 2 > excess(&best) { next } else { best };
        Self { outlier: Figure::ALL.into_iter().filter_map(highest).reduce(better), members }
    }

    pub fn count(&self, state: State) -> usize {
        self.members.iter().filter(|member| member.timeline.state == state).count()
    }

    /// When the first member began, in seconds since 1970.
    pub fn started(&self) -> f64 {
        self.members.iter().map(|member| member.timeline.started).fold(f64::INFINITY, f64::min)
    }

    pub fn seconds(&self) -> f64 {
        self.members.iter().map(|member| member.timeline.last_heard()).fold(self.started(), f64::max)
            - self.started()
    }

    fn noun(&self) -> &'static str {
        if self.members.iter().all(|member| member.name.rank.is_some()) { "rank" } else { "process" }
    }

    /// Such as "solver, 64 ranks".
    pub fn title(&self) -> String {
        let who = match &self.members[..] {
            [one] => one.label(),
            many => counted(many.len(), self.noun()),
        };
        format!("{}, {who}", some_of(self.members.iter().map(|member| &member.timeline.program)))
    }

    /// Of the members that died, the one whose memory is the likeliest cause. A launcher kills the others after it.
    pub fn casualty(&self) -> Option<usize> {
        let dead = (0..self.members.len()).filter(|&index| self.members[index].timeline.state == State::Died);
        dead.max_by_key(|&index| {
            let timeline = &self.members[index].timeline;
            let stands_out = self.outlier.is_some_and(|outlier| outlier.index == index);
            (timeline.was_short_of_room(), stands_out, timeline.most(Figure::Resident), Reverse(index))
        })
    }

    /// At most `count` members, in order: all of them, or else those to worry about, the lowest and the highest.
    pub fn extremes(&self, count: usize, height: impl Fn(&Member) -> u64) -> Vec<usize> {
        let mut highest_first = Vec::from_iter(0..self.members.len());
        highest_first.sort_by_cached_key(|&index| Reverse(height(&self.members[index])));
        let tightest = highest_first
            .iter()
            .filter_map(|&index| Some((index, self.members[index].timeline.last().room?)));
        let notable = [
            self.casualty(),
            self.outlier.map(|outlier| outlier.index),
            highest_first.first().copied(),
            highest_first.last().copied(),
            tightest.min_by_key(|&(_, room)| room).map(|(index, _)| index),
        ];
        let mut shown = BTreeSet::new();
        for index in notable.into_iter().flatten().chain(highest_first) {
            if shown.len() < count {
                shown.insert(index);
            }
        }
        shown.into_iter().collect()
    }

    /// Sentences on whatever is wrong. `grew` names the function that grew last in the [casualty](Self::casualty).
    pub fn findings(&self, grew: Option<&str>) -> Vec<String> {
        // `MPI_Abort` may call `exit`, and the launcher then kills the other ranks.
        let failed = self
            .members
            .iter()
            .filter_map(|it| Some((it, it.timeline.status.filter(|&status| status != 0)?)));
        let first = failed.min_by(|a, b| a.0.timeline.last_heard().total_cmp(&b.0.timeline.last_heard()));
        let mut lines = Vec::from_iter(first.map(|(member, status)| {
            format!(
                "{} exited with status {status} after {}.",
                capital(&member.label()),
                duration(member.timeline.age())
            )
        }));
        lines.extend(self.casualty().map(|index| self.death(&self.members[index], grew)));
        let others = self.count(State::Died).saturating_sub(1);
        if others > 0 {
            lines.push(format!("{} died too.", counted(others, &format!("other {}", self.noun()))));
        }
        lines.extend(self.outlier.map(|Outlier { index, figure, peak, median_of_others, .. }| {
            let (who, peak, median) =
                (capital(&self.members[index].label()), size(peak), size(median_of_others));
            format!("{who} stands out: {peak} {} at its peak, against a median of {median}.", figure.phrase())
        }));
        lines.extend(self.stray_gpus());
        lines
    }

    fn death(&self, member: &Member, grew: Option<&str>) -> String {
        let (timeline, last) = (&member.timeline, member.timeline.last());
        let mut text = format!("{} died on {}", capital(&member.label()), timeline.host);
        if !timeline.points.is_empty() {
            text += &format!(" after {}", duration(timeline.age()));
        }
        text += &grew.map_or(".".into(), |function| format!(". The last function to grow was {function}."));
        match (last.room, timeline.limit) {
            (Some(room), Some(limit)) if timeline.was_short_of_room() => format!(
                "{text}\nIt probably ran out of memory: its cgroup had {} left of {} when last seen.",
                size(room),
                size(limit)
            ),
            _ => format!(
                "{text}\nIt never reached exit: it was killed, it crashed, or it called abort or _exit."
            ),
        }
    }

    /// A process with no rank may well drive several GPUs.
    fn stray_gpus(&self) -> Option<String> {
        let mut strays =
            self.members.iter().filter(|member| member.name.rank.is_some() && member.timeline.gpus.len() > 1);
        let first = strays.next()?;
        let own = first.timeline.own_gpu()?.index;
        let other = first.timeline.gpus.values().filter(|gpu| gpu.index != own).max_by_key(|gpu| gpu.peak)?;
        let more = match strays.count() {
            0 => String::new(),
            count => format!(" {} strayed too.", counted(count, "other rank")),
        };
        Some(format!(
            "{} held {} on GPU {}, besides its own GPU {own}.{more}\nIf that is not meant, choose the GPU before any \
             other CUDA call.",
            capital(&first.label()),
            size(other.peak),
            other.index
        ))
    }
}
