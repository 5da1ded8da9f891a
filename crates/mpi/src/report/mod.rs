//! The report: what a rank or a job registered between `MPI_Init` and `MPI_Finalize`, and what that cost.

mod figures;
mod json;
mod ports;
mod text;

use std::ffi::c_int;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Mutex, Once};
use std::thread;
use std::time::Duration;

use rdma_heap::internal::{self, Report, views};
use rdma_heap_c::boundary::guarded;

use crate::counters::{
    LEFT_TO_MPI, MADE, MALLOC_BLOCKS, PASSED, PASSED_ON_DEMAND, SAVED, SERVED, WINDOWS_LEFT, WINDOWS_SERVED,
};
use crate::loader::{Library, next};
use crate::mpi::{DEFINED_BY_EVERY_MPI, Mpi};
use crate::{ledger, node, settings};
use figures::{Figures, GpuUse, Job, UNKNOWN};

/// What is to be reported, until it has been. A profiler between the two names brings us here twice.
static PENDING: Mutex<Option<Pending>> = Mutex::new(None);

struct Pending {
    report: Report,
    json_file: Option<PathBuf>,
    /// `None` under an OpenSHMEM that has no MPI.
    mpi: Option<&'static Mpi>,
    rank: usize,
    packets_at_start: Option<u64>,
}

/// Notes where the counts start, if a report is asked for.
pub(crate) fn after_init() {
    static ONCE: Once = Once::new();
    if settings::is_accounting() {
        ONCE.call_once(|| _ = prepare());
    }
    ledger::end_start_up();
}

fn prepare() -> Option<()> {
    let my_pe = next!(c"shmem_my_pe", unsafe extern "C" fn() -> c_int);
    let has_only_shmem = my_pe.is_some() && Library::next_with(DEFINED_BY_EVERY_MPI).is_none();
    let mpi = if has_only_shmem { None } else { Some(Mpi::get()?) };
    // SAFETY: with no MPI, it is OpenSHMEM that has just started.
    let rank = mpi.map_or_else(|| my_pe.map(|my_pe| unsafe { my_pe() } as usize), Mpi::rank)?;
    // The program may change its folder.
    let json_file = settings::json_file().map(|path| std::path::absolute(&path).unwrap_or(path));
    let pending =
        Pending { report: settings::report(), json_file, mpi, rank, packets_at_start: ports::packets() };
    *PENDING.lock().ok()? = Some(pending);
    internal::take_over_report();
    follow_gpu_memory();
    if my_pe.is_some() {
        // SAFETY: libc runs the handler before it unloads this library.
        unsafe { libc::atexit(at_exit) };
    }
    Some(())
}

/// NVML keeps no peak, so where there is one, a thread reads it each second until the report has been taken.
fn follow_gpu_memory() {
    let follow = || {
        while PENDING.lock().is_ok_and(|pending| pending.is_some()) && internal::gpu_memory().is_some() {
            thread::sleep(Duration::from_secs(1));
        }
    };
    if internal::gpu_memory().is_some() {
        // With no thread, the peak is that of the first reading and the last.
        _ = internal::spawn("rdma-heap-gpu", follow);
    }
}

/// Takes the report that is pending. The lock ends here, before any call to MPI.
fn take_pending() -> Option<Pending> {
    if ledger::is_inherited() { None } else { PENDING.lock().ok()?.take() }
}

/// Reports, if that is pending. A job's report is collective, so every rank must call this.
pub(crate) fn before_finalize() {
    let Some(pending) = take_pending() else { return };
    let figures = measure(&pending);
    match pending.mpi.filter(|_| pending.report != Report::Process) {
        // SAFETY: the figures are `u64`s alone.
        Some(mpi) => unsafe { mpi.gather(figures) }.iter().for_each(|all| publish(&pending, all)),
        None => publish(&pending, &[figures]),
    }
}

/// An OpenSHMEM program need not finalize. The other ranks may not be exiting, so each reports by itself.
extern "C" fn at_exit() {
    _ = guarded(|| {
        take_pending().inspect(|pending| publish(pending, &[measure(pending)]));
        Ok(())
    });
}

fn publish(pending: &Pending, ranks: &[Figures]) {
    let job = Job { ranks, flags: ledger::flags_in_force() };
    let text = match pending.report {
        Report::Off => String::new(),
        Report::Process if job.flags.is_some() => text::line(&job),
        Report::Process | Report::Job => text::tables(&job),
    };
    // One write keeps the lines of several ranks apart.
    _ = std::io::stderr().write_all(text.as_bytes());
    if let Some(path) = &pending.json_file
        && let Err(error) = json::append(&job, path)
    {
        views::notice(format_args!(
            "cannot add the report to {path:?}: {error}. Check RDMA_HEAP_REPORT_JSON."
        ));
    }
}

fn measure(pending: &Pending) -> Figures {
    let account = ledger::account();
    let stats = rdma_heap::measure_stats();
    let huge_percent = || (100 * stats.huge?.current).checked_div(views::resident_bytes()?);
    let packets = || Some(ports::packets()?.saturating_sub(pending.packets_at_start?));
    let gpus = internal::gpu_memory().unwrap_or_default();
    let own = gpus.own();
    let stray = gpus.used().filter(|&gpu| Some(gpu) != own).max_by_key(|gpu| gpu.peak);
    let [gpu, stray_gpu] = [own, stray].map(|gpu| match gpu {
        Some(gpu) => GpuUse { index: gpu.index as u64, peak: gpu.peak },
        None => GpuUse::default(),
    });
    Figures {
        gpu,
        stray_gpu,
        rank: pending.rank as u64,
        node: node::id(),
        shares_memory: pending.mpi.is_some_and(node::shares_memory).into(),
        served: SERVED.get(),
        left_to_mpi: LEFT_TO_MPI.get(),
        malloc_blocks: MALLOC_BLOCKS.get(),
        windows_served: WINDOWS_SERVED.get(),
        windows_left: WINDOWS_LEFT.get(),
        in_use: stats.in_use.current as u64,
        peak_in_use: stats.in_use.peak as u64,
        huge_percent: huge_percent().map_or(UNKNOWN, |percent| percent.min(100) as u64),
        made: MADE.get(),
        saved: SAVED.get(),
        passed: PASSED.get(),
        on_demand: PASSED_ON_DEMAND.get(),
        packets: packets().unwrap_or(UNKNOWN),
        account,
    }
}
