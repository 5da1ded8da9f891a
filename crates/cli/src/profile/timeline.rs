//! Reading one process's timeline: who it is, its figures over time, and how it ended.
//!
//! A timeline has a heading that says which process it is, and then lines of
//! `at MILLISECONDS IN_USE RESIDENT PINNED GPU [ROOM]`, thinned to at most 400. Lines of `peak`, `limit`, `gpu` and `exit`
//! replace earlier ones.
//!
//! The process adds to the file while it is read, and may be killed in the middle of a line.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::SystemTime;

use serde::Serialize;

use super::format::MOST_BYTES;
use super::names::{file_name, printable};

const FIRST_LINE: &str = "rdma-heap timeline 1";
/// Many times what a process writes.
const LARGEST_FILE: u64 = 4 << 20;
/// A process on another node has died once it has missed this many heartbeats.
const MISSED_HEARTBEATS: f64 = 3.0;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Figure {
    InUse,
    Resident,
    Pinned,
    Gpu,
}

impl Figure {
    pub const ALL: [Self; 4] = [Self::InUse, Self::Resident, Self::Pinned, Self::Gpu];

    /// Words that can follow a size.
    pub fn phrase(self) -> &'static str {
        ["in use", "resident", "pinned", "on GPUs"][self as usize]
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Point {
    /// Since the process began.
    pub seconds: f64,
    /// For each [`Figure`].
    pub bytes: [u64; 4],
    pub room: Option<u64>,
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Gpu {
    pub index: u64,
    pub bytes: u64,
    pub peak: u64,
    pub capacity: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    Running,
    Exited,
    /// It ended without reaching `exit`.
    Died,
    /// It is elsewhere, and has written no figures since its start.
    #[default]
    Unknown,
}

/// A pid, and when the kernel started it.
pub(super) type Identity = (u64, u64);

#[derive(Default)]
pub(super) struct Timeline {
    /// The boot and the mount of /proc by which `lineage` counts.
    pub view: String,
    /// The process, its parent, and so on.
    pub lineage: Vec<Identity>,
    /// In seconds since 1970.
    pub started: f64,
    pub is_fork: bool,
    /// The launcher's name for the job, and its number of ranks or 0.
    pub job: (String, u64),
    pub host: String,
    pub program: String,
    heartbeat: f64,
    rate: u64,
    /// In the order of time.
    pub points: Vec<Point>,
    /// When the profile had its peak, and its estimate of the bytes.
    sampled_peak: (f64, u64),
    most_resident: u64,
    pub limit: Option<u64>,
    pub gpus: BTreeMap<u64, Gpu>,
    pub status: Option<u8>,
    pub state: State,
    /// What is wrong with a file that was read only in part.
    pub damage: Option<String>,
}

pub(super) fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Timeline {
    pub fn read(path: &Path) -> Result<Self, String> {
        let (shown, mut text) = (printable(path), Vec::new());
        File::open(path)
            .and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut text))
            .map_err(|error| format!("cannot read {shown}: {error}"))?;
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        let mut lines = (1..).zip(text.split_inclusive(|&byte| byte == b'\n'));
        if lines.next().is_none_or(|(_, line)| line.trim_ascii() != FIRST_LINE.as_bytes()) {
            return Err(format!("{shown}:1: the file does not begin \"{FIRST_LINE}\""));
        }
        let (mut this, mut is_cut) = (Self::default(), false);
        for (number, line) in lines {
            is_cut = !line.ends_with(b"\n");
            if !is_cut && this.take_in(line.trim_ascii()).is_none() {
                this.damage
                    .get_or_insert_with(|| format!("{shown}:{number}: the line is damaged, and is left out"));
            }
        }
        if this.heartbeat == 0.0 || this.started == 0.0 {
            return Err(format!(
                "{shown}: the file is cut short or damaged, and does not say when its process began"
            ));
        }
        this.state = this.find_state();
        if is_cut && this.state != State::Running {
            this.damage
                .get_or_insert_with(|| format!("{shown}: the last line is half written, and is left out"));
        }
        Ok(this)
    }

    /// `None` if the line is damaged. A word that is not known may be a later release's.
    fn take_in(&mut self, line: &[u8]) -> Option<()> {
        let (word, rest) = line.split_at(line.iter().position(|&byte| byte == b' ').unwrap_or(line.len()));
        let rest = rest.trim_ascii_start();
        let words = || Some(str::from_utf8(rest).ok()?.split_ascii_whitespace());
        let number = |word: &str| word.parse().ok().filter(|&number: &u64| number < MOST_BYTES);
        let numbers = || words()?.map(number).collect::<Option<Vec<_>>>();
        let seconds = |millis: u64| millis as f64 / 1e3;
        match word {
            b"at" => {
                let [millis, in_use, resident, pinned, gpu, ref room @ ..] = numbers()?[..] else {
                    return None;
                };
                let (bytes, room) = ([in_use, resident, pinned, gpu], room.first().copied());
                let seconds = seconds(millis).max(self.age());
                self.points.push(Point { seconds, bytes, room });
            }
            b"peak" => {
                let [millis, bytes, resident, ..] = numbers()?[..] else { return None };
                (self.sampled_peak, self.most_resident) = ((seconds(millis), bytes), resident);
            }
            b"gpu" => {
                let [index, bytes, peak, capacity, ..] = numbers()?[..] else { return None };
                self.gpus.insert(index, Gpu { index, bytes, peak, capacity });
            }
            b"process" => {
                let mut words = words()?;
                self.view = words.next()?.into();
                let identity =
                    |word: &str| word.split_once(':').and_then(|(pid, start)| number(pid).zip(number(start)));
                self.lineage = words.map(identity).collect::<Option<_>>()?;
            }
            b"started" | b"forked" => {
                (self.started, self.is_fork) = (*numbers()?.first()? as f64 / 1e6, word == b"forked")
            }
            b"job" => self.job = (words()?.next()?.into(), number(words()?.nth(1)?)?),
            b"host" => self.host = printable(OsStr::from_bytes(rest)),
            b"program" => self.program = file_name(Path::new(OsStr::from_bytes(rest))),
            b"heartbeat" => self.heartbeat = seconds(*numbers()?.first()?),
            b"rate" => self.rate = *numbers()?.first()?,
            b"limit" => self.limit = Some(*numbers()?.first()?),
            b"exit" => self.status = Some((*numbers()?.first()?).try_into().ok()?),
            _ => return word.iter().all(u8::is_ascii_lowercase).then_some(()),
        }
        Some(())
    }

    /// The kernel knows best, where it can be asked.
    fn find_state(&self) -> State {
        static VIEW: LazyLock<Option<String>> = LazyLock::new(|| {
            let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
            Some(format!("{}/{}", boot.trim(), fs::metadata("/proc/self").ok()?.dev()))
        });
        let silence = unix_seconds(SystemTime::now()) - self.last_heard();
        match self.lineage.first().filter(|_| VIEW.as_ref() == Some(&self.view)) {
            _ if self.status.is_some() => State::Exited,
            Some(&identity) if is_alive(identity) => State::Running,
            Some(_) => State::Died,
            None if self.points.is_empty() => State::Unknown,
            None if silence < MISSED_HEARTBEATS * self.heartbeat => State::Running,
            None => State::Died,
        }
    }

    pub fn last(&self) -> Point {
        self.points.last().copied().unwrap_or_default()
    }

    /// At its last point.
    pub fn age(&self) -> f64 {
        self.last().seconds
    }

    pub fn last_heard(&self) -> f64 {
        self.started + self.age()
    }

    /// When the figure first came within a hundredth of its highest reading, and that reading.
    pub fn highest_reading(&self, figure: Figure) -> (f64, u64) {
        let most = self.points.iter().map(|point| point.bytes[figure as usize]).max().unwrap_or(0);
        let first = self.points.iter().find(|point| point.bytes[figure as usize] >= most - most / 100);
        (first.map_or(0.0, |point| point.seconds), most)
    }

    /// When the most was in use, and how much. Readings are exact, but only the profile sees a spike between two.
    pub fn peak(&self) -> (f64, u64) {
        let (read, (_, sampled)) = (self.highest_reading(Figure::InUse), self.sampled_peak);
        let chance = 4.0 * (read.1 as f64 * self.rate as f64).sqrt() + 4.0 * self.rate as f64;
        if sampled as f64 > read.1 as f64 + chance { self.sampled_peak } else { read }
    }

    pub fn most(&self, figure: Figure) -> u64 {
        match figure {
            Figure::InUse => self.peak().1,
            Figure::Resident => self.highest_reading(figure).1.max(self.most_resident),
            _ => self.highest_reading(figure).1,
        }
    }

    /// The figure at a time between the first point and the last.
    pub fn at(&self, seconds: f64, figure: Figure) -> Option<f64> {
        let next = self.points.partition_point(|point| point.seconds < seconds);
        let (after, bytes) = (self.points.get(next)?, |point: &Point| point.bytes[figure as usize] as f64);
        let Some(before) = self.points[..next].last() else {
            return (after.seconds == seconds).then(|| bytes(after));
        };
        let part = (seconds - before.seconds) / (after.seconds - before.seconds);
        Some(bytes(before) + part * (bytes(after) - bytes(before)))
    }

    /// Whether it was close to its cgroup's limit when last heard, or would have reached it in a moment.
    pub fn was_short_of_room(&self) -> bool {
        let (last, Some(limit)) = (self.last(), self.limit) else { return false };
        let before = self.at(last.seconds - 2.0, Figure::Resident).unwrap_or(0.0);
        let growth = last.bytes[Figure::Resident as usize].saturating_sub(before as u64);
        last.room.is_some_and(|room| room <= (limit / 10).max(growth))
    }

    /// The GPU on which it has held the most.
    pub fn own_gpu(&self) -> Option<&Gpu> {
        self.gpus.values().max_by_key(|gpu| gpu.peak)
    }
}

fn is_alive((pid, start): Identity) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    // The fields from the third on. A process whose first thread has exited is a zombie with more threads.
    let fields = Vec::from_iter(stat.rsplit(')').next().unwrap_or_default().split_ascii_whitespace());
    fields.get(19) == Some(&&*start.to_string()) && (fields[0], fields[17]) != ("Z", "1")
}
