//! Keeping a process's [`Journal`] up to date, so that it is there whatever ends the process.
//!
//! No thread of the program's waits for the disk, but at its start and its exit. Two threads of ours do the work:
//!
//! - The *writer* reads the figures and writes the files. It has a table of descriptors to itself, so the program may
//!   close and count its own as it likes.
//! - The *companion* does what needs the program's descriptors: it prints the writer's complaint and asks NVML, whose
//!   state the program may share. A driver that hangs then delays no profile.
//!
//! They start only once the process has shown that it is worth watching, since wrappers such as `unshare` and container
//! runtimes must have one thread. They end when the program's own threads all have.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};
use std::{process, ptr, thread};

use super::identity::{Birth, Launch};
use super::journal::{Journal, Reading};
use super::nvml::{self, GpuMemory};
use super::profile::Peak;
use super::usage::{self, Usage};
use super::{Unobserved, records};
use crate::os::thread::without_signals;
use crate::os::{Errno, Lock, fork, memory, notice, objects};
use crate::size::MIB;

/// A process is worth watching once its heap has grown by this much, or it is still allocating at this age.
const WORTHWHILE_BYTES: usize = 2 * MIB;
const WORTHWHILE_AGE_MS: u64 = 1000;

/// The time between rounds, for a small job and for the largest. The peak on disk is never older than that and one write.
const ROUND_MS: (u64, u64) = (1000, 1500);
/// The time between rounds while memory surges, in a small job.
const HURRIED_ROUND_MS: u64 = 100;
/// After a slow round, the writer rests this many times as long, so a file system in trouble gets less to do.
const REST_FACTOR: u32 = 2;
/// The writer gives up after this many rounds without /proc, as after `chroot`.
const MOST_BLIND_ROUNDS: usize = 30;

static LAUNCH: OnceLock<Launch> = OnceLock::new();
/// Gives the bytes in use, without allocating. It belongs to a higher layer.
static IN_USE: OnceLock<fn() -> usize> = OnceLock::new();
/// Null in a forked child until it needs one. Its parent's is left alone, since another thread may have been in it.
static CURRENT: AtomicPtr<Recorder> = AtomicPtr::new(ptr::null_mut());
/// Relaxed, as is the next: they guard no data.
static HAS_THREADS: AtomicBool = AtomicBool::new(false);
/// A peak above this wakes the writer.
static WAKE_AT: AtomicUsize = AtomicUsize::new(usize::MAX);

struct Recorder {
    pid: u32,
    journal: Lock<Journal>,
    gpus: Lock<GpuMemory>,
    failure: OnceLock<Errno>,
    wake: Condvar,
}

/// Reads the environment. Does not allocate.
pub(super) fn prepare() -> Result<(), Errno> {
    _ = LAUNCH.set(Launch::read()?);
    records().birth = Some(Birth::now(false));
    Ok(())
}

/// Marks the run in the folder. Call it from outside `malloc`.
pub(super) fn begin(in_use: fn() -> usize) {
    IN_USE.get_or_init(|| in_use);
    #[cfg(target_env = "gnu")]
    // SAFETY: the function ignores its pointer, and this code is never unloaded.
    unsafe {
        on_exit(note_status, ptr::null_mut())
    };
    let Some(recorder) = Recorder::get() else { return };
    recorder.journal.lock().begin().unwrap_or_else(complain);
    // A rank is worth watching however small its heap is.
    if objects::symbol(c"PMPI_Get_version").is_some() {
        start_threads();
    }
}

/// Call it in a forked child, while that has one thread.
pub(super) fn forget_parent() {
    CURRENT.store(ptr::null_mut(), Release);
    HAS_THREADS.store(false, Relaxed);
    WAKE_AT.store(usize::MAX, Relaxed);
}

/// Hears of a sample that the code at `caller` asked for. Call it with no lock held.
pub(super) fn after_sample(peak: Peak, caller: usize) {
    if HAS_THREADS.load(Relaxed) {
        if peak.bytes > WAKE_AT.load(Relaxed) {
            WAKE_AT.store(usize::MAX, Relaxed);
            Recorder::get().inspect(|recorder| recorder.wake.notify_one());
        }
        return;
    }
    let Some(birth) = records().birth else { return };
    let is_worthwhile =
        peak.bytes.saturating_sub(peak.inherited) >= WORTHWHILE_BYTES || birth.age() >= WORTHWHILE_AGE_MS;
    // The loader may be in the middle of changing what a new thread is made from.
    if is_worthwhile && IN_USE.get().is_some() && !fork::is_under_way() && !objects::is_in_loader(caller) {
        start_threads();
    }
}

/// Writes the files for the last time, or says in one line why it cannot.
pub(super) fn end() {
    if Recorder::get().is_none() {
        // A child of `clone` or `_Fork` ran no handler, and must not write under its parent's name.
        records().begin_child();
    }
    if let Some(recorder) = Recorder::get() {
        let reading = recorder.read();
        recorder.journal.lock().end(&reading).unwrap_or_else(complain);
    }
}

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    fn on_exit(function: extern "C" fn(std::ffi::c_int, *mut c_void), with: *mut c_void) -> std::ffi::c_int;
}

#[cfg(target_env = "gnu")]
extern "C" fn note_status(status: std::ffi::c_int, _: *mut c_void) {
    if status as u8 != 0
        && let Some(recorder) = Recorder::get()
    {
        let _unobserved = Unobserved::begin();
        recorder.journal.lock().set_status(status as u8).unwrap_or_else(complain);
    }
}

fn complain(errno: Errno) {
    let folder = LAUNCH.get().map(|launch| launch.folder.as_c_str()).unwrap_or_default();
    notice::once!(
        Other,
        "cannot write the heap profile: {errno}. Point RDMA_HEAP_PROFILE at a folder that can be written and has \
         room. It is {folder:?}."
    );
}

fn start_threads() {
    if let Some(recorder) = Recorder::get()
        && !HAS_THREADS.swap(true, Relaxed)
    {
        match spawn(companion, recorder) {
            // SAFETY: the thread is new, and nothing else joins or detaches it.
            Ok(thread) => _ = unsafe { libc::pthread_detach(thread) },
            Err(errno) => complain_of_thread(errno),
        }
    }
}

fn complain_of_thread(errno: Errno) {
    notice::once!(
        Other,
        "the heap profile will be written only at exit, since its thread did not start ({errno}). Check `ulimit -u`."
    );
}

/// Starts a thread that takes none of the program's signals. `std` would allocate, and take the loader's lock.
fn spawn(
    work: extern "C" fn(*mut c_void) -> *mut c_void,
    with: &'static Recorder,
) -> Result<libc::pthread_t, Errno> {
    let (mut thread, with) = (0, ptr::from_ref(with).cast_mut().cast());
    // SAFETY: it writes one ID, and the new thread gets a recorder that lasts for ever.
    match without_signals(|| unsafe { libc::pthread_create(&mut thread, ptr::null(), work, with) }) {
        0 => Ok(thread),
        errno => Err(Errno(errno)),
    }
}

/// It outlives the writer, so that if it is the last thread, `exit` still has the program's descriptors to flush to.
extern "C" fn companion(recorder: *mut c_void) -> *mut c_void {
    _ = rustix::thread::set_name(c"rdma-heap-prof");
    // SAFETY: `spawn` passes a recorder that lasts for ever.
    let recorder = unsafe { &*recorder.cast::<Recorder>() };
    let Ok(writer) = spawn(writer, recorder).map_err(complain_of_thread) else { return ptr::null_mut() };
    loop {
        // A program that is over in a second never loads NVML.
        thread::sleep(Duration::from_millis(ROUND_MS.0));
        // SAFETY: only this thread joins the writer.
        if unsafe { libc::pthread_tryjoin_np(writer, ptr::null_mut()) } == 0 {
            return ptr::null_mut();
        }
        if let Some(&errno) = recorder.failure.get() {
            complain(errno);
        }
        if let Some(gpus) = nvml::gpu_memory() {
            let _unobserved = Unobserved::begin();
            *recorder.gpus.lock() = gpus;
        }
    }
}

extern "C" fn writer(recorder: *mut c_void) -> *mut c_void {
    let _unobserved = Unobserved::begin();
    // SAFETY: this gives the thread an empty table of its own, and closes nothing of the program's. Before Linux 5.9
    // it fails, and the table stays shared.
    unsafe { libc::syscall(libc::SYS_close_range, 0u32, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
    // SAFETY: `spawn` passes a recorder that lasts for ever.
    unsafe { &*recorder.cast::<Recorder>() }.write_rounds();
    ptr::null_mut()
}

impl Recorder {
    /// This process's. `None` in a child that ran no fork handler, which may even share its parent's memory.
    fn get() -> Option<&'static Self> {
        // Acquire: pairs with the exchange in `publish`.
        // SAFETY: a recorder is never freed.
        let current = unsafe { CURRENT.load(Acquire).as_ref() };
        current.or_else(Self::publish).filter(|recorder| recorder.pid == process::id())
    }

    #[cold]
    #[inline(never)]
    fn publish() -> Option<&'static Self> {
        let birth = records().birth?;
        let new = memory::keep_unhooked(Self {
            pid: process::id(),
            journal: Lock::new(Journal::new(LAUNCH.get()?, birth)),
            gpus: Lock::default(),
            failure: OnceLock::new(),
            wake: Condvar::new(),
        })
        .map_err(complain)
        .ok()?;
        let new = ptr::from_ref(new).cast_mut();
        let first = CURRENT.compare_exchange(ptr::null_mut(), new, AcqRel, Acquire);
        // SAFETY: it is this one or another thread's, and neither is ever freed.
        unsafe { first.err().unwrap_or(new).as_ref() }
    }

    fn read(&self) -> Reading {
        let gpus = *self.gpus.lock();
        Reading { in_use: IN_USE.get().map_or(0, |in_use| in_use()), usage: Usage::read(), gpus }
    }

    fn write_rounds(&self) {
        const OURS_AND_THE_FIRST: usize = 3;
        let (unshared, mut blind_rounds) = (Mutex::new(()), 0);
        loop {
            let (reading, peak) = (self.read(), records().profile.peak().bytes);
            let threads = reading.usage.threads;
            blind_rounds = if threads == 0 { blind_rounds + 1 } else { 0 };
            let is_alone = threads <= OURS_AND_THE_FIRST && usage::has_first_thread_exited();
            let (began, mut journal) = (Instant::now(), self.journal.lock());
            if journal.has_ended {
                drop(journal);
                // The process is exiting. ThreadSanitizer would fail it for a thread that has ended and not been joined.
                loop {
                    thread::sleep(Duration::MAX);
                }
            }
            if is_alone || blind_rounds > MOST_BLIND_ROUNDS {
                return;
            }
            let is_surging = journal.round(&reading).map_err(|errno| self.failure.set(errno)) == Ok(true);
            let (spacing, heartbeat) = (journal.spacing_ms(), Duration::from_millis(journal.heartbeat_ms()));
            drop(journal);

            let least = Duration::from_millis((spacing / 8).max(HURRIED_ROUND_MS));
            let rest = (began.elapsed() * REST_FACTOR).clamp(least, heartbeat);
            thread::sleep(rest);
            let wake_at = peak.saturating_add(peak / 2).max(WORTHWHILE_BYTES);
            WAKE_AT.store(wake_at, Relaxed);
            if !is_surging
                && records().profile.peak().bytes <= wake_at
                && let Ok(guard) = unshared.lock()
            {
                let round = Duration::from_millis(spacing.clamp(ROUND_MS.0, ROUND_MS.1));
                drop(self.wake.wait_timeout(guard, round.saturating_sub(rest)));
            }
        }
    }
}
