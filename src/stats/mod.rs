//! The whole heap's statistics. The fast paths count nothing: these are worked out when asked for.
//!
//! Every count is read with Relaxed, since no figure guards other data.

mod table;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::arena::{self, ArenaStats};
use crate::attach::{self, Slack};
use crate::gauge::{Gauge, Usage};
use crate::global::Global;
use crate::os::{notice, pages};
use crate::registrar::{Counters, TOTALS};
use crate::settings::Pages;

/// The heap at one moment, from [`stats`](crate::stats). Sizes are in bytes. It prints as a table.
///
/// Other threads go on meanwhile, so two figures may be of slightly different moments.
///
/// ```
/// let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::named("nic0"))?;
/// let stats = rdma_heap::stats();
/// assert_eq!(stats.devices[0].name, "nic0");
/// assert_eq!(stats.registered.current, nic.device().registered_bytes());
/// println!("{stats}");
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// In live blocks and buffers, each rounded up to its size class. The peak counts whole slabs, and what was
    /// cached.
    pub in_use: Usage,
    /// Mapped. Pages that were never touched or have been given back count too.
    pub committed: Usage,
    /// On huge pages by the kernel's count, as of the last [`measure_stats`](crate::measure_stats).
    pub huge: Option<Usage>,
    /// Registered, foreign memory included. Each device counts the same memory again.
    pub registered: Usage,
    /// The limit on the global pool and the local arenas, if there is one.
    pub limit: Option<usize>,
    /// The pages that the first region got, once there is one.
    pub pages: Option<Pages>,
    /// The registrations now.
    pub registrations: usize,
    /// The registrations ever made.
    pub registrations_made: u64,
    /// The registrations that a device or its limits ever refused. The heap often recovers, by releasing idle
    /// memory or asking for less, so this may rise while no call fails.
    pub registrations_failed: u64,
    /// Each attached device.
    pub devices: Vec<DeviceStats>,
    /// Each arena that has a handle or a buffer.
    pub arenas: Vec<ArenaStats>,
    /// The lines that the heap has printed about fallbacks and mistakes.
    pub notices: Vec<String>,
}

/// One attached device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct DeviceStats {
    /// What the device calls itself.
    pub name: String,
    /// The bytes registered with it, which most devices pin.
    pub registered: Usage,
    /// Of those bytes now, the ones that are not free memory of the heap's. What threads have cached and a local
    /// arena's whole reserve count, and so does foreign memory.
    pub live: usize,
    /// Of those bytes now, the ones in registrations that the heap is leaving to empty, but that blocks still keep.
    /// They would go if the program copied the blocks that [`should_move`](crate::should_move) names.
    pub sparse: usize,
    /// Its registrations now.
    pub registrations: usize,
    /// The registrations ever made with it.
    pub registrations_made: u64,
    /// The registrations that it ever refused. See [`Stats::registrations_failed`].
    pub registrations_failed: u64,
}

/// The figures of one device, or of all together.
fn device_stats(name: &str, counters: &Counters, slack: Slack) -> DeviceStats {
    let registered = Usage::from(&counters.bytes);
    DeviceStats {
        name: name.into(),
        registered,
        live: registered.current.saturating_sub(slack.free),
        sparse: slack.sparse.min(registered.current),
        registrations: counters.live.load(Relaxed),
        registrations_made: counters.made.load(Relaxed),
        registrations_failed: counters.failed.load(Relaxed),
    }
}

static HUGE: Gauge = Gauge::new();
static HUGE_IS_KNOWN: AtomicBool = AtomicBool::new(false);

/// Asks the kernel how much of the heap is on huge pages, for later snapshots to report.
fn measure_huge_pages(global: &Global) {
    let space = global.space();
    if let Some(bytes) = pages::huge_bytes(space.base()..space.base() + space.size()) {
        HUGE.set(bytes);
        HUGE_IS_KNOWN.store(true, Relaxed);
    }
}

/// Adds up the statistics. A heap that has not started has only its notices.
pub(crate) fn snapshot(global: Option<&Global>) -> Stats {
    let _essential = crate::os::Essential::begin();
    let notices = notice::kept().map(|(_, line)| line.into()).collect();
    let Some(global) = global else { return Stats { notices, ..Stats::default() } };
    let in_global_pool = global.in_use();
    let arenas = arena::all_stats();
    let totals = device_stats("", &TOTALS, Slack::default());
    let mut devices = Vec::new();
    attach::for_each_device(|name, counters, slack| devices.push(device_stats(name, counters, slack)));
    let in_arenas: usize = arenas.iter().map(|arena| arena.in_use.current).sum();
    Stats {
        in_use: Usage::new(in_global_pool + in_arenas, global.tables.budget.taken.peak()),
        committed: Usage::from(&global.space().committed),
        huge: HUGE_IS_KNOWN.load(Relaxed).then(|| Usage::from(&HUGE)),
        registered: totals.registered,
        limit: global.settings.limit,
        pages: global.first.get().map(|first| first.pages),
        registrations: totals.registrations,
        registrations_made: totals.registrations_made,
        registrations_failed: totals.registrations_failed,
        devices,
        arenas,
        notices,
    }
}

/// [`Stats::in_use`] now. It does not allocate.
pub(crate) fn in_use() -> usize {
    Global::get().map_or(0, |global| global.in_use() + arena::all_in_use())
}

/// A [`snapshot`] whose count of huge pages is new.
pub(crate) fn measured_snapshot(global: Option<&Global>) -> Stats {
    if let Some(global) = global {
        measure_huge_pages(global);
    }
    snapshot(global)
}

/// Whether the table is still to be printed at exit. The MPI library clears it, and prints its own.
pub(crate) static REPORT_IS_DUE: AtomicBool = AtomicBool::new(true);

/// Has the table printed on standard error as this process exits, but not as its forks do.
pub(crate) fn report_at_exit() {
    static PROCESS: std::sync::OnceLock<crate::os::fork::Process> = std::sync::OnceLock::new();
    extern "C" fn report() {
        if PROCESS.get().is_some_and(|process| process.is_current()) && REPORT_IS_DUE.load(Relaxed) {
            let text = measured_snapshot(Global::get()).to_string();
            _ = std::io::Write::write_all(
                &mut std::io::stderr(),
                format!("{}\n", text.trim_end()).as_bytes(),
            );
        }
    }
    PROCESS.get_or_init(crate::os::fork::Process::current);
    // SAFETY: `report` must still be loaded at exit, and `thread::stay_loaded` has seen to that.
    unsafe { libc::atexit(report) };
}
