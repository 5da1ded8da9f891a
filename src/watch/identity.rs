//! Which process this is, of which job. It begins a timeline, and lets a reader tell one run from another.

use std::ffi::CStr;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::time::SystemTime;

use super::disk::{Path, Text};
use crate::os::notice::Line;
use crate::os::{Errno, clock, file};
use crate::settings;

/// Each launcher's variables: for the rank, for the number of ranks, and for what tells one launch from the next.
/// Slurm comes last, since a launcher that it starts has its variables too, and they differ from node to node.
const LAUNCHERS: [(&CStr, &CStr, &[&CStr]); 7] = [
    (c"OMPI_COMM_WORLD_RANK", c"OMPI_COMM_WORLD_SIZE", &[c"PMIX_NAMESPACE"]),
    (c"PMIX_RANK", c"SLURM_STEP_NUM_TASKS", &[c"PMIX_NAMESPACE"]),
    (c"PMI_RANK", c"PMI_SIZE", &[c"PMI_JOBID"]),
    (c"PMI_ID", c"PMI_SIZE", &[]),
    (c"PALS_RANKID", c"PMI_SIZE", &[c"PALS_APID"]),
    (c"MV2_COMM_WORLD_RANK", c"MV2_COMM_WORLD_SIZE", &[]),
    (c"SLURM_PROCID", c"SLURM_STEP_NUM_TASKS", &[c"SLURM_JOB_ID", c"SLURM_STEP_ID"]),
];

/// Enough for a launcher, a few scripts and their subshells.
const ANCESTORS: usize = 8;

/// What the environment said at the start. A program may change it, and its folder, before it exits.
pub(super) struct Launch {
    pub(super) folder: Path,
    pub(super) rank: Option<u32>,
    /// 0 if the launcher does not say.
    pub(super) ranks: u32,
    job: u64,
}

impl Launch {
    pub(super) fn read() -> Result<Self, Errno> {
        let folder = match settings::profile_folder() {
            whole @ [b'/', ..] => Path::of(&[whole]),
            relative => Path::of(&[Path::working_folder()?.as_bytes(), b"/", relative]),
        }?;
        let number = |name| str::from_utf8(settings::value_of(name)?).ok()?.parse().ok();
        let Some(&(rank, ranks, names)) = LAUNCHERS.iter().find(|(rank, ..)| number(rank).is_some()) else {
            return Ok(Self { folder, rank: None, ranks: 0, job: 0 });
        };
        let mut job = DefaultHasher::new();
        names.iter().for_each(|name| settings::value_of(name).hash(&mut job));
        Ok(Self { folder, rank: number(rank), ranks: number(ranks).unwrap_or(0), job: job.finish() })
    }
}

/// When and how this process began.
#[derive(Clone, Copy)]
pub(super) struct Birth {
    /// By [`clock::millis`].
    pub(super) millis: u64,
    unix_micros: u128,
    is_fork: bool,
}

impl Birth {
    pub(super) fn now(is_fork: bool) -> Self {
        let unix_micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        Self { millis: clock::millis(), unix_micros, is_fork }
    }

    pub(super) fn age(self) -> u64 {
        clock::millis().saturating_sub(self.millis)
    }
}

/// Writes the first two lines of a timeline, which stay the same across `exec` and differ for any other process.
///
/// A pid means something only on one boot of one machine, by one mount of /proc, and with the time of its start.
pub(super) fn write_process(text: &mut Text) -> Result<(), Errno> {
    text.push(b"rdma-heap timeline 1\nprocess ")?;
    file::find_line(c"/proc/sys/kernel/random/boot_id", |id| Some(write!(text, "{id}"))).transpose()?;
    write!(text, "/{}", std::fs::metadata("/proc/self").map_or(0, |proc| proc.dev()))?;
    let mut path = Line::new(format_args!("/proc/self/stat"));
    for _ in 0..=ANCESTORS {
        let Some([pid, parent, start]) = file::find_line(path.as_c_str(), pid_parent_and_start) else {
            break;
        };
        write!(text, " {pid}:{start}")?;
        path = Line::new(format_args!("/proc/{parent}/stat"));
    }
    text.push(b"\n")
}

/// Fields 1, 4 and 22 of a `stat` file. The second is a name in brackets, which may have any characters.
fn pid_parent_and_start(line: &str) -> Option<[u64; 3]> {
    let mut later = line.rsplit_once(')')?.1.split_ascii_whitespace();
    let [pid, parent, start] =
        [line.split(' ').next(), later.nth(1), later.nth(17)].map(|it| it?.parse().ok());
    Some([pid?, parent?, start?])
}

/// Writes the rest of a timeline's heading.
pub(super) fn write_run(text: &mut Text, launch: &Launch, birth: Birth) -> Result<(), Errno> {
    writeln!(text, "{} {}", if birth.is_fork { "forked" } else { "started" }, birth.unix_micros)?;
    writeln!(text, "rate {}", super::sampler::rate())?;
    writeln!(text, "job {:x} {}", launch.job, launch.ranks)?;
    file::find_line(c"/proc/sys/kernel/hostname", |host| Some(writeln!(text, "host {host}"))).transpose()?;
    if let Ok(program) = Path::of_program() {
        text.push(b"program ")?;
        // The kernel's map writes a line feed in this way.
        program.as_bytes().iter().try_for_each(|&byte| match byte {
            b'\n' => text.push(b"\\012"),
            _ => text.push(&[byte]),
        })?;
        text.push(b"\n")?;
    }
    Ok(())
}
