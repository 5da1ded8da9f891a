//! `RDMA_HEAP_REPORT`: what the library did between `MPI_Init` and `MPI_Finalize`.

mod figures;
mod ports;

use std::io::Write;
use std::sync::{Mutex, OnceLock};

use rdma_heap::internal::{self, Report, views};

use crate::counters::{
    LEFT_TO_MPI, MADE, PASSED, PASSED_BYTES, PASSED_ON_DEMAND, PASSED_PEAK, SAVED, SERVED, WINDOWS_LEFT,
    WINDOWS_SERVED,
};
use crate::mpi::Mpi;
use crate::{fabric, settings};
use figures::{Figure, Figures};

/// What is to be printed, until it has been. A profiler between the two names brings us here twice.
static PENDING: OnceLock<Mutex<Option<PendingReport>>> = OnceLock::new();

/// MPI registers a few pools of its own as it runs. More registrations than this are taken to be of buffers.
const POOLS: u64 = 8;

struct PendingReport {
    report: Report,
    packets_at_start: Option<u64>,
    passed_at_start: u64,
}

/// Notes where the counts start, if a report is asked for.
pub(crate) fn after_init() {
    // Asking for the settings starts the heap, which a program that never allocates should be spared.
    if std::env::var_os("RDMA_HEAP_REPORT").is_some() && Mpi::get().is_some() {
        let pending = || PendingReport {
            report: internal::take_over_report(),
            packets_at_start: ports::packets(),
            passed_at_start: PASSED.get(),
        };
        PENDING.get_or_init(|| Mutex::new(Some(pending())));
    }
}

/// Prints the report, if one is pending. A job's report is collective, so every rank must call this.
pub(crate) fn before_finalize() {
    let text = take_report();
    // One write keeps the lines of several ranks apart.
    _ = std::io::stderr().write_all(text.unwrap_or_default().as_bytes());
}

/// The text that this rank is to print, the first time that it is asked.
fn take_report() -> Option<String> {
    // The lock ends with this statement, before any call to MPI.
    let pending = PENDING.get()?.lock().ok()?.take()?;
    let mpi = Mpi::get()?;
    match pending.report {
        Report::Off => None,
        Report::Process => Some(measure(&pending).line(mpi.rank()?)),
        Report::Job => mpi.gather(measure(&pending).0).map(|all| figures::table(&all)),
    }
}

fn measure(pending: &PendingReport) -> Figures {
    let stats = rdma_heap::measure_stats();
    // A window that was left to MPI explains a registration, and no flag helps where there are no views.
    let unexplained =
        (PASSED.get() - pending.passed_at_start).saturating_sub(WINDOWS_LEFT.get() + PASSED_ON_DEMAND.get());
    let has_only_malloc = stats.in_use.peak == 0 && WINDOWS_LEFT.get() == 0;
    let flags_can_help = settings::views_are_on() && !fabric::leaves_allocation_to_mpi();
    Figures::new(|figure| match figure {
        Figure::Served => Some(SERVED.get()),
        Figure::LeftToMpi => Some(LEFT_TO_MPI.get()),
        Figure::WindowsServed => Some(WINDOWS_SERVED.get()),
        Figure::WindowsLeft => Some(WINDOWS_LEFT.get()),
        Figure::NeedsMalloc => Some(
            (flags_can_help && !settings::is_heap_exposed() && (has_only_malloc || unexplained > POOLS))
                .into(),
        ),
        Figure::NeedsWindows => {
            Some((flags_can_help && !settings::windows_are_on() && WINDOWS_LEFT.get() != 0).into())
        }
        Figure::InUse => Some(stats.in_use.current as u64),
        Figure::PeakInUse => Some(stats.in_use.peak as u64),
        Figure::HugeShare => {
            let share = (100 * stats.huge?.current).checked_div(views::resident_bytes()?)?;
            Some(share.min(100) as u64)
        }
        Figure::Made => Some(MADE.get()),
        Figure::Saved => Some(SAVED.get()),
        Figure::Passed => Some(PASSED.get()),
        Figure::OnDemand => Some(PASSED_ON_DEMAND.get()),
        Figure::PassedBytes => Some(PASSED_BYTES.get()),
        Figure::PeakPassedBytes => Some(PASSED_PEAK.get()),
        Figure::Packets => Some(ports::packets()?.saturating_sub(pending.packets_at_start?)),
    })
}
