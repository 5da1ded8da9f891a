//! Writing profiles, in the text format of gperftools' heap profiler, which `pprof` reads.
//!
//! A file appears whole or not at all. Only this file and `memory_map` allocate in this layer, and they do so
//! with no lock held.

use std::ffi::{CStr, OsStr};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::profile::{Count, Moment, Row};
use super::trace::Trace;
use super::{memory_map, records, sampler};
use crate::os::{Errno, Essential, UnhookedVec, file, limits, notice};
use crate::settings;

/// Where launchers put a process's rank. Slurm's comes last, since a launcher that it starts has one too.
const RANK_VARIABLES: [&CStr; 7] = [
    c"OMPI_COMM_WORLD_RANK",
    c"PMIX_RANK",
    c"PMI_RANK",
    c"PMI_ID",
    c"PALS_RANKID",
    c"MV2_COMM_WORLD_RANK",
    c"SLURM_PROCID",
];

/// What the environment said at the start. A program may change it, and its folder, before it exits.
struct Destination {
    /// The working folder, if the path is not absolute, and the path.
    path: [u8; 2 * libc::PATH_MAX as usize],
    len: usize,
    rank: Option<u32>,
}

static DESTINATION: OnceLock<&Destination> = OnceLock::new();

/// Does not allocate.
pub(super) fn note_destination() -> Result<(), Errno> {
    let folder = settings::profile_folder();
    let rank = |name| str::from_utf8(settings::value_of(name)?).ok()?.parse().ok();
    let place = crate::os::memory::map_for_ever::<Destination>(1)?.first_mut().ok_or(Errno(libc::ENOMEM))?;
    // SAFETY: a new mapping is zero, which is a valid array and length. The rank is written before any read.
    let Destination { path, len, .. } = unsafe {
        (&raw mut (*place.as_mut_ptr()).rank).write(RANK_VARIABLES.into_iter().find_map(rank));
        place.assume_init_mut()
    };
    if !folder.starts_with(b"/") {
        // SAFETY: the buffer is as long as we say. libc's own `getcwd` may allocate.
        let written = unsafe { libc::syscall(libc::SYS_getcwd, path.as_mut_ptr(), path.len()) };
        Errno::check(written)?;
        *len = written as usize;
        path.iter_mut().take(*len).skip(len.saturating_sub(1)).for_each(|end| *end = b'/');
    }
    path.get_mut(*len..*len + folder.len()).ok_or(Errno(libc::ENAMETOOLONG))?.copy_from_slice(folder);
    *len += folder.len();
    // SAFETY: it was initialised above.
    _ = DESTINATION.set(unsafe { place.assume_init_ref() });
    Ok(())
}

/// Writes this process's two profiles, or says in one line why it cannot.
pub(super) fn write_at_exit() {
    let Some(Destination { path, len, rank }) = DESTINATION.get() else { return };
    let _essential = Essential::begin();
    let folder = Path::new(OsStr::from_bytes(path.get(..*len).unwrap_or_default()));
    // Both are taken first, so that what writing allocates is in neither.
    let snapshots = [("peak", snapshot(Moment::Peak)), ("exit", snapshot(Moment::Now))];
    // If this fails for any reason but that it exists, the write says why.
    _ = fs::create_dir(folder);
    let rank = rank.map(|rank| format!("rank-{rank}.")).unwrap_or_default();
    for (moment, rows) in snapshots {
        let path = folder.join(format!("{rank}pid-{}.{moment}.heap", std::process::id()));
        if let Err(error) = rows.and_then(|rows| write(&path, &rows)) {
            return notice::once!(
                Other,
                "cannot write the heap profile: {error}. Point RDMA_HEAP_PROFILE at a folder that can be \
                 written and has room. The file was to be {path:?}."
            );
        }
    }
}

/// Writes what is live now.
pub(crate) fn write_profile(path: &Path) -> io::Result<()> {
    let _essential = Essential::begin();
    write(path, &snapshot(Moment::Now)?)
}

fn io_error(Errno(errno): Errno) -> io::Error {
    io::Error::from_raw_os_error(errno)
}

fn snapshot(moment: Moment) -> io::Result<UnhookedVec<Row>> {
    let (records, mut rows) = (records(), UnhookedVec::new());
    for row in records.profile.rows(moment) {
        rows.append(&[row]).map_err(io_error)?;
    }
    Ok(rows)
}

fn write(path: &Path, rows: &[Row]) -> io::Result<()> {
    static WRITES: AtomicUsize = AtomicUsize::new(0);
    // Renaming would replace a device or a pipe, such as /dev/stdout, and not write to it.
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it exists, and is not a plain file"));
    }
    let mut part = PathBuf::from(path).into_os_string();
    part.push(format!(".{}-{}.part", std::process::id(), WRITES.fetch_add(1, Relaxed)));
    // The memory map would tell another user where this process has its code.
    let file = File::options().write(true).create_new(true).mode(0o600).open(&part)?;
    let file = Bounded { file, room: limits::file_size() };
    let result = print(io::BufWriter::new(file), rows).and_then(|()| fs::rename(&part, path));
    if result.is_err() {
        _ = fs::remove_file(&part);
    }
    result
}

fn print(mut out: impl Write, rows: &[Row]) -> io::Result<()> {
    let counts = |live: Count, ever: Count| {
        format!("{}: {} [{}: {}] @", live.blocks, live.bytes, ever.blocks, ever.bytes)
    };
    let sum = |part: fn(&Row) -> Count| rows.iter().map(part).fold(Count::default(), Count::plus);
    let total = counts(sum(|row| row.live), sum(|row| row.ever));
    writeln!(out, "heap profile: {total} heap_v2/{}", sampler::rate())?;
    for row in rows {
        write!(out, "{}", counts(row.live, row.ever))?;
        let trace = Trace::of(records().traces.get(row.trace));
        // Readers want an address on every line. No code is at this one.
        let frames = if trace.frames().is_empty() { &[1] } else { trace.frames() };
        frames.iter().try_for_each(|frame| write!(out, " {frame:#x}"))?;
        writeln!(out)?;
    }
    out.write_all(b"\nMAPPED_LIBRARIES:\n")?;
    let kept = records().libraries.kept().map_err(io_error)?;
    let now = file::read_unhooked(memory_map::KERNEL_MAP).map_err(io_error)?;
    out.write_all(&memory_map::merge(&now, &kept))?;
    out.flush()
}

/// A file that fails at `ulimit -f`, where the kernel would kill the process.
struct Bounded {
    file: File,
    room: usize,
}

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > self.room {
            return Err(io::Error::from_raw_os_error(libc::EFBIG));
        }
        let written = self.file.write(bytes)?;
        self.room -= written;
        Ok(written)
    }

    /// A network file system may report a full disk only now.
    fn flush(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }
}
