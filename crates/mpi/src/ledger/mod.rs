//! The account of a rank's registrations: when they were made, how long they took, and whose buffers they were for.
//!
//! It is kept only if a report is asked for.

mod blocks;
mod forecast;

use std::ffi::c_uint;
use std::ops::{AddAssign, Range};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use rdma_heap::internal::system;
use rdma_heap::internal::views::{self, Mapped, Owner};

use crate::exact::{self, WindowMemory};
use crate::{loader, settings};
use blocks::{Blocks, Place};
pub(crate) use forecast::Flags;
use forecast::{Forecast, Servable};

/// Where a registration's memory came from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Origin {
    /// MPI's own buffers.
    Pools,
    Malloc,
    AllocMem,
    Windows,
    Static,
    Gpu,
    Other,
    /// The registration was the heap's, for views.
    Heap,
}

pub(crate) const ORIGINS: usize = Origin::Heap as usize + 1;

/// Some registrations, and the time that they took.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Tally {
    pub(crate) count: u64,
    pub(crate) nanos: u64,
}

impl Tally {
    const ZERO: Self = Self { count: 0, nanos: 0 };
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.nanos += other.nanos;
    }
}

/// One rank's account. It is integers alone, so that it can be gathered.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Account {
    /// How long `MPI_Init` took, and the run after it.
    pub(crate) start_up_nanos: u64,
    pub(crate) steady_nanos: u64,
    pub(crate) start_up: Tally,
    pub(crate) steady: Tally,
    pub(crate) deregistering_nanos: u64,
    pub(crate) by_origin: [Tally; ORIGINS],
    /// For each of [`Flags::ALL`]: all that it would save, and the part of that which a longer run would repeat.
    pub(crate) saved: [Tally; 4],
    pub(crate) saved_steadily: [Tally; 4],
    pub(crate) peak_pinned: u64,
    pub(crate) peak_resident: u64,
}

struct Ledger {
    start_up: Tally,
    steady: Tally,
    by_origin: [Tally; ORIGINS],
    forecasts: [Forecast; 4],
}

static LEDGER: Mutex<Ledger> = Mutex::new(Ledger {
    start_up: Tally::ZERO,
    steady: Tally::ZERO,
    by_origin: [Tally::ZERO; _],
    forecasts: [const { Forecast::new() }; _],
});

static START_UP_BEGAN: OnceLock<Instant> = OnceLock::new();
static START_UP_ENDED: OnceLock<Instant> = OnceLock::new();

// Relaxed, for all three: they guard no data.
static DEREGISTERING_NANOS: AtomicU64 = AtomicU64::new(0);
static PEAK_PINNED: AtomicU64 = AtomicU64::new(0);
static TRACKS_MALLOC: AtomicBool = AtomicBool::new(false);

static MALLOC: Blocks = Blocks::new();
static ALLOC_MEM: Blocks = Blocks::new();

fn ledger() -> MutexGuard<'static, Ledger> {
    LEDGER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

/// Whether this process is a fork of the one whose account this is.
pub(crate) fn is_inherited() -> bool {
    blocks::is_child()
}

pub(crate) fn begin_start_up() {
    START_UP_BEGAN.get_or_init(Instant::now);
}

pub(crate) fn end_start_up() {
    START_UP_ENDED.get_or_init(Instant::now);
}

fn is_starting() -> bool {
    START_UP_BEGAN.get().is_some() && START_UP_ENDED.get().is_none()
}

pub(crate) fn begin_tracking_malloc() {
    TRACKS_MALLOC.store(true, Relaxed);
}

fn blocks_of(origin: Origin) -> &'static Blocks {
    if origin == Origin::Malloc { &MALLOC } else { &ALLOC_MEM }
}

/// Takes note of a block of `malloc` or `MPI_Alloc_mem` that the heap would have served.
pub(crate) fn note_block(origin: Origin, address: usize, len: usize) {
    blocks_of(origin).insert(address, len);
}

pub(crate) fn forget_block(origin: Origin, address: usize) {
    blocks_of(origin).remove(address);
}

/// It takes no lock, since a `munmap` hook may deregister.
pub(crate) fn add_deregistering(took: Duration) {
    DEREGISTERING_NANOS.fetch_add(nanos(took), Relaxed);
}

/// Adds `count` registrations that no flag could save.
pub(crate) fn add(origin: Origin, count: u64, took: Duration) {
    record(origin, Tally { count, nanos: nanos(took) }, None);
}

/// A request that has passed through to libibverbs.
pub(crate) struct Request {
    pub(crate) range: Range<usize>,
    /// The protection domain and the flags.
    pub(crate) domain: (usize, c_uint),
    pub(crate) is_pool: bool,
    /// Whether it would have got a view, for memory of the heap.
    pub(crate) takes_views: bool,
}

pub(crate) fn add_passed(request: &Request, took: Duration) {
    let is_mpis_pool = request.is_pool || is_starting();
    let window = exact::window_in(&request.range).filter(|_| !is_mpis_pool);
    let (pool, place) = match window {
        Some(WindowMemory::Allocated) => (Origin::AllocMem, Some(Place::whole(0..request.range.len()))),
        _ => trace(&request.range, window.is_some()),
    };
    let needs = Flags { malloc: pool == Origin::Malloc, windows: window.is_some() };
    // With the flags that it needs, it has passed through for some other reason.
    let is_hopeless = flags_in_force().is_some_and(|flags| flags.contains(needs));
    let servable = place.filter(|_| request.takes_views && !is_hopeless).map(|place| Servable {
        needs,
        pool,
        place,
        domain: request.domain,
        is_mpis_pool,
    });
    let origin = match window {
        _ if is_mpis_pool => Origin::Pools,
        Some(_) => Origin::Windows,
        None => pool,
    };
    record(origin, Tally { count: 1, nanos: nanos(took) }, servable);
}

/// The flags that the library is running with. `None` if it only observes.
pub(crate) fn flags_in_force() -> Option<Flags> {
    let flags = Flags { malloc: settings::is_heap_exposed(), windows: settings::windows_are_on() };
    (!settings::is_observing()).then_some(flags)
}

/// Where some memory came from, and where the heap would have it if it could serve it.
fn trace(range: &Range<usize>, is_window: bool) -> (Origin, Option<Place>) {
    let middle = range.start + range.len() / 2;
    if let Some(owner) = views::owner(&(middle..middle)) {
        let origin = match owner {
            Owner::Local if settings::is_heap_exposed() => Origin::Malloc,
            Owner::LazyArena => Origin::AllocMem,
            Owner::Local | Owner::OtherArena => return (Origin::Other, None),
        };
        return (origin, is_window.then(|| Place::whole(range.clone())));
    }
    // MPI's own `MPI_Alloc_mem` calls `malloc`, so it comes first.
    for origin in [Origin::AllocMem, Origin::Malloc] {
        if let Some(place) = blocks_of(origin).place_of(range) {
            return (origin, Some(place));
        }
    }
    if loader::object_at(middle).is_some() {
        return (Origin::Static, None);
    }
    let is_known = TRACKS_MALLOC.load(Relaxed) || settings::is_heap_exposed();
    // SAFETY: with 0, it only reads the break.
    let is_below_the_break = middle < unsafe { libc::sbrk(0) }.addr();
    match views::mapped_at(middle) {
        Mapped::Unreadable => (Origin::Gpu, None),
        // Without the `malloc` library, the program's own mappings cannot be told from `malloc`'s.
        Mapped::Anonymous if !is_known => (Origin::Malloc, Some(Place::whole(range.clone()))),
        // A small block, or one of an allocator that the program brought.
        Mapped::Anonymous if is_below_the_break => (Origin::Malloc, None),
        Mapped::Anonymous | Mapped::Other => (Origin::Other, None),
    }
}

fn record(origin: Origin, cost: Tally, servable: Option<Servable>) {
    if is_inherited() {
        return;
    }
    // The kernel keeps no peak, and its count rises when memory is registered.
    if cost.count != 0 {
        PEAK_PINNED.fetch_max(system::pinned().unwrap_or(0) as u64, Relaxed);
    }
    let (mut ledger, is_steady) = (ledger(), !is_starting());
    *(if is_steady { &mut ledger.steady } else { &mut ledger.start_up }) += cost;
    ledger.by_origin[origin as usize] += cost;
    let Some(servable) = servable else { return };
    for (flags, forecast) in Flags::ALL.into_iter().zip(&mut ledger.forecasts) {
        if flags.contains(servable.needs) {
            forecast.serve(&servable, cost, is_steady);
        }
    }
}

/// The account so far. Call it once start-up has ended.
pub(crate) fn account() -> Account {
    let ended = *START_UP_ENDED.get_or_init(Instant::now);
    let pinned = system::pinned().unwrap_or(0) as u64;
    let peak_resident = views::peak_resident().unwrap_or(0) as u64;
    let ledger = ledger();
    Account {
        start_up_nanos: START_UP_BEGAN.get().map_or(0, |&began| nanos(ended - began)),
        steady_nanos: nanos(ended.elapsed()),
        start_up: ledger.start_up,
        steady: ledger.steady,
        deregistering_nanos: DEREGISTERING_NANOS.load(Relaxed),
        by_origin: ledger.by_origin,
        saved: ledger.forecasts.each_ref().map(|forecast| forecast.saved),
        saved_steadily: ledger.forecasts.each_ref().map(|forecast| forecast.saved_steadily),
        peak_pinned: PEAK_PINNED.load(Relaxed).max(pinned),
        peak_resident,
    }
}
