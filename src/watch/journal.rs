//! One process's files in the profile's folder, and when each is written.
//!
//! | File | Is | Is written |
//! |---|---|---|
//! | `NAME.timeline` | Who the process is, and its figures over time | At the start; then it is added to |
//! | `NAME.peak.heap` | The profile at the peak so far | In each round that finds a new peak |
//! | `NAME.now.heap` | The profile now, for `top` | When that is unlike the last one written; it goes at exit |
//! | `NAME.exit.heap` | What was never freed | At exit |
//!
//! Thousands of ranks may share the folder. So nothing is synced, a process at rest only adds a line now and then,
//! and the ranks of a larger job do that less often.

use super::disk::{Path, Text};
use super::identity::{self, Birth, Launch};
use super::map::spread;
use super::memory_map::MemoryMap;
use super::nvml::GpuMemory;
use super::profile::Moment;
use super::records;
use super::snapshot::Snapshot;
use super::timeline::{Point, Timeline};
use super::usage::Usage;
use crate::os::Errno;
use crate::os::notice::Line;

/// About the most lines a second that a whole job adds to its timelines, until each rank is down to one in
/// [`LONGEST_SPACING_MS`].
const JOB_APPENDS_A_SECOND: u64 = 500;
const LONGEST_SPACING_MS: u64 = 10_000;
/// A process at rest shows this often that it is alive, unless its spacing is longer.
const HEARTBEAT_MS: u64 = 5000;

/// All that is measured in a round.
pub(super) struct Reading {
    pub(super) in_use: usize,
    pub(super) usage: Usage,
    pub(super) gpus: GpuMemory,
}

pub(super) struct Journal {
    launch: &'static Launch,
    birth: Birth,
    /// The files' path without their endings, once it is ours.
    name: Option<Path>,
    heading: Text,
    timeline: Timeline,
    /// The lines on peaks and limits as they are now, and as the file has them.
    summary: Text,
    written_summary: Text,
    unwritten: Text,
    file_len: usize,
    appended_at_ms: u64,
    /// The most that was resident when that was.
    appended_resident: usize,
    map: MemoryMap,
    /// The peak that is on disk, and its number.
    peak: (Snapshot, Option<u64>),
    /// The profile in `now.heap`, if that is newer than the peak's.
    now: Option<Snapshot>,
    compared_at_ms: u64,
    status: u8,
    pub(super) has_ended: bool,
}

impl Journal {
    pub(super) fn new(launch: &'static Launch, birth: Birth) -> Self {
        Self {
            launch,
            birth,
            name: None,
            heading: Text::new(),
            timeline: Timeline::new(),
            summary: Text::new(),
            written_summary: Text::new(),
            unwritten: Text::new(),
            file_len: 0,
            appended_at_ms: 0,
            appended_resident: 0,
            map: MemoryMap::new(),
            peak: (Snapshot::empty(), None),
            now: None,
            compared_at_ms: 0,
            status: 0,
            has_ended: false,
        }
    }

    /// The least time between two additions to the timeline, unless memory surges or runs out.
    pub(super) fn spacing_ms(&self) -> u64 {
        (u64::from(self.launch.ranks) * 1000 / JOB_APPENDS_A_SECOND).min(LONGEST_SPACING_MS)
    }

    pub(super) fn heartbeat_ms(&self) -> u64 {
        self.spacing_ms().max(HEARTBEAT_MS)
    }

    /// Takes a name that no other process has, by making the timeline. From then on a reader knows of this run.
    pub(super) fn begin(&mut self) -> Result<(), Errno> {
        if self.name.is_some() {
            return Ok(());
        }
        self.heading.clear();
        identity::write_process(&mut self.heading)?;
        let identity = self.heading.len();
        identity::write_run(&mut self.heading, self.launch, self.birth)?;
        let heartbeat = self.heartbeat_ms();
        writeln!(self.heading, "heartbeat {heartbeat}")?;

        let (Launch { folder, rank, .. }, pid) = (self.launch, std::process::id());
        if !folder.exists() {
            folder.make_folder();
        }
        let usual = match rank {
            Some(rank) => Line::new(format_args!("/rank-{rank}.pid-{pid}")),
            None => Line::new(format_args!("/pid-{pid}")),
        };
        let hash = self.heading.iter().fold(0, |hash, &byte| spread(hash ^ usize::from(byte)));
        for attempt in 0..8 {
            let other = Line::new(format_args!("{}-{:08x}", usual.as_str(), spread(hash ^ attempt) as u32));
            let name = folder.with(if attempt == 0 { &usual } else { &other }.as_str())?;
            if claim(&name, &self.heading, identity)? {
                (self.name, self.file_len) = (Some(name), self.heading.len());
                return Ok(());
            }
        }
        Err(Errno(libc::EEXIST))
    }

    /// Notes a reading, and brings up to date whatever is due. Returns whether memory is surging.
    pub(super) fn round(&mut self, reading: &Reading) -> Result<bool, Errno> {
        self.begin()?;
        self.note(reading)?;
        let (age, Usage { most_resident, group, .. }) = (self.birth.age(), reading.usage);
        let is_surging = most_resident > self.appended_resident.saturating_add(self.appended_resident / 8);
        let is_tight = group.is_some_and(|group| group.room < group.limit / 10);
        let has_news = self.timeline.written != Some(self.timeline.points().len())
            || *self.summary != *self.written_summary;
        let waited = age - self.appended_at_ms;
        let mut appended = Ok(());
        if waited >= self.heartbeat_ms()
            || is_surging
            || has_news && (is_tight || waited >= self.spacing_ms())
        {
            (self.appended_at_ms, self.appended_resident) = (age, most_resident);
            appended = self.write_timeline();
        }
        self.write_peak()?;
        if age - self.compared_at_ms >= self.heartbeat_ms() {
            self.compared_at_ms = age;
            self.write_now()?;
        }
        appended.map(|()| is_surging)
    }

    /// Writes both profiles, and that the process has reached `exit`.
    pub(super) fn end(&mut self, reading: &Reading) -> Result<(), Errno> {
        self.has_ended = true;
        self.launch.folder.make_folder();
        self.begin()?;
        // A library's file may have been replaced, and the folder emptied.
        self.map = MemoryMap::new();
        self.peak.1 = None;
        let profiles = self
            .write_peak()
            .and_then(|()| Snapshot::take(Moment::Now)?.write(&self.path(".exit.heap")?, &mut self.map));
        if self.compared_at_ms != 0 {
            self.path(".now.heap")?.remove();
        }
        self.note(reading)?;
        profiles.and(self.write_timeline())
    }

    /// Notes the status that was given to `exit`, whether that is known before the end or after it.
    #[cfg(target_env = "gnu")]
    pub(super) fn set_status(&mut self, status: u8) -> Result<(), Errno> {
        self.status = status;
        if self.has_ended && self.name.is_some() {
            writeln!(self.summary, "exit {status}")?;
            self.write_timeline()?;
        }
        Ok(())
    }

    fn path(&self, ending: &str) -> Result<Path, Errno> {
        self.name.as_ref().ok_or(Errno(libc::ENOENT))?.with(ending)
    }

    fn note(&mut self, Reading { in_use, usage, gpus }: &Reading) -> Result<(), Errno> {
        let bytes = [*in_use, usage.resident, usage.pinned, gpus.used().map(|gpu| gpu.bytes as usize).sum()];
        self.timeline.add(Point {
            millis: self.birth.age(),
            bytes,
            room: usage.group.map_or(usize::MAX, |group| group.room),
        });
        let peak = records().profile.peak();
        self.summary.clear();
        writeln!(
            self.summary,
            "peak {} {} {}",
            peak.millis.saturating_sub(self.birth.millis),
            peak.bytes,
            usage.most_resident
        )?;
        usage.group.map(|group| writeln!(self.summary, "limit {}", group.limit)).transpose()?;
        for gpu in gpus.used() {
            writeln!(self.summary, "gpu {} {} {} {}", gpu.index, gpu.bytes, gpu.peak, gpu.capacity)?;
        }
        self.has_ended.then(|| writeln!(self.summary, "exit {}", self.status)).transpose().map(drop)
    }

    fn write_timeline(&mut self) -> Result<(), Errno> {
        let path = self.path(".timeline")?;
        self.timeline.bring_up_to_date();
        // Until this write has worked, the file may have gone or may end in half a line.
        let written = self.timeline.written.take();
        let text = &mut self.unwritten;
        text.clear();
        if written.is_none() {
            text.push(&self.heading)?;
        }
        self.timeline.points()[written.unwrap_or(0)..].iter().try_for_each(|point| point.write(text))?;
        if written.is_none() || *self.summary != *self.written_summary {
            text.push(&self.summary)?;
        }
        match written {
            None => self.file_len = path.replace(text).map(|()| text.len())?,
            Some(_) if path.append(self.file_len, text).is_ok() => self.file_len += text.len(),
            Some(_) => return self.write_timeline(),
        }
        self.timeline.written = Some(self.timeline.points().len());
        self.written_summary.clear();
        self.written_summary.push(&self.summary)
    }

    fn write_peak(&mut self) -> Result<(), Errno> {
        let number = Some(records().profile.peak().number);
        if number != self.peak.1 {
            let mut peak = Snapshot::take(Moment::Peak)?;
            peak.follow(&self.peak.0);
            peak.write(&self.path(".peak.heap")?, &mut self.map)?;
            (self.peak, self.now) = ((peak, number), None);
        }
        Ok(())
    }

    fn write_now(&mut self) -> Result<(), Errno> {
        let now = Snapshot::take(Moment::Now)?;
        if now.differs_from(self.now.as_ref().unwrap_or(&self.peak.0)) {
            now.write(&self.path(".now.heap")?, &mut self.map)?;
            self.now = Some(now);
        }
        Ok(())
    }
}

/// Makes the timeline of this name, unless another process has the name: one in another container, on another node or
/// of an earlier run. A wrapper that became this program by `exec` hands its name on, if it has written no profile.
fn claim(name: &Path, heading: &[u8], identity: usize) -> Result<bool, Errno> {
    if name.with(".peak.heap")?.exists() {
        return Ok(false);
    }
    let path = name.with(".timeline")?;
    match path.create(heading) {
        Err(Errno(libc::EEXIST))
            if path.read_start(&mut [0; 512]).is_ok_and(|it| it.starts_with(&heading[..identity])) =>
        {
            path.replace(heading).map(|()| true)
        }
        Err(Errno(libc::EEXIST)) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
