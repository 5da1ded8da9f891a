//! Watching blocks come and go: for heap profiles, for the checked mode, and for a program's sanitizers.
//!
//! The modes are fixed before the first block is handed out. No fast path asks about them. Instead the layers
//! above keep their caches shut, or diverted, while one is on, so that the slow paths see what they must.
//!
//! One lock guards the records. It is the innermost of all, and nothing under it allocates.

// Stacks.
mod code;
mod libraries;
mod map;
mod memory_map;
mod trace;
mod unwind;

// The checked mode.
mod check;
mod report;

// A profile in memory.
mod profile;
pub(crate) mod sampler;

// A profile on disk.
mod disk;
mod identity;
mod journal;
pub(crate) mod nvml;
mod recorder;
mod snapshot;
mod timeline;
pub(crate) mod usage;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use crate::os::sanitizers;
pub(crate) use crate::os::sanitizers::Unobserved;
pub(crate) use check::{QUARANTINE, Quarantine, expect_live};
pub(crate) use profile::may_be_sampled;
pub(crate) use snapshot::write_profile;

use crate::os::fork::Phase;
use crate::os::{Errno, Guard, Lock, notice, objects};
use crate::settings::Settings;
use identity::Birth;
use trace::{Addresses, DEEPEST, Trace, TraceId, Traces};

#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Mode {
    Profiling = 1,
    /// Every block has a record, and a freed one goes into quarantine.
    Checking = 2,
    /// Those records have stacks.
    Tracing = 4,
    /// Every block must be seen both ways, so no thread has a cache.
    Uncached = 8,
}

/// Relaxed: it is written before the heap is published.
static MODES: AtomicU8 = AtomicU8::new(0);

impl Mode {
    #[inline(always)]
    pub(crate) fn is_on(self) -> bool {
        MODES.load(Relaxed) & self as u8 != 0
    }

    fn turn_on_if(self, is_wanted: bool) {
        MODES.fetch_or(if is_wanted { self as u8 } else { 0 }, Relaxed);
    }
}

#[inline(always)]
pub(crate) fn is_on() -> bool {
    MODES.load(Relaxed) != 0
}

struct Records {
    traces: Traces,
    code: code::Code,
    profile: profile::Profile,
    blocks: check::Blocks,
    /// `None` unless a profile is being taken.
    birth: Option<Birth>,
}

static RECORDS: Lock<Records> = Lock::new(Records {
    traces: Traces::new(),
    code: code::Code::new(),
    profile: profile::Profile::new(),
    blocks: check::Blocks::new(),
    birth: None,
});

impl Records {
    /// Keeps a stack for as long as the profile or a block has its id, which one must get before the lock is released.
    fn keep(&mut self, trace: &Trace) -> Result<TraceId, Errno> {
        if self.traces.is_crowded() {
            self.profile.forget_idle();
            self.traces.retain(self.profile.traces().chain(self.blocks.traces()));
        }
        self.traces.keep(trace)
    }

    /// Gives a child process a profile of its own. The parent's peak is in the parent's files.
    fn begin_child(&mut self) {
        self.birth = self.birth.map(|_| Birth::now(true));
        self.profile.begin_child();
        self.blocks.begin_child();
        recorder::forget_parent();
    }
}

fn records() -> Guard<'static, Records> {
    RECORDS.lock()
}

/// Chooses the modes, for a heap at these addresses that has handed out no block yet. Does not allocate.
pub(crate) fn start(settings: &Settings, heap: Range<usize>) {
    if settings.profile {
        sampler::set_rate(settings.profile_rate);
        match recorder::prepare() {
            Ok(()) => Mode::Profiling.turn_on_if(true),
            Err(errno) => {
                notice::once!(Setting, "RDMA_HEAP_PROFILE is ignored: no path to its folder ({errno}).")
            }
        }
    }
    Mode::Tracing.turn_on_if(settings.check);
    Mode::Checking.turn_on_if(settings.check || sanitizers::has_address_sanitizer());
    Mode::Uncached.turn_on_if(Mode::Checking.is_on() || sanitizers::has_thread_sanitizer());
    sanitizers::add_roots(heap);
}

/// Has the profiles written and the quarantines read as this process exits, and as its forks do. It also does the
/// part of starting that may allocate. `in_use` gives the heap's bytes in use, on any thread, without allocating.
pub(crate) fn finish_at_exit(in_use: fn() -> usize) {
    static IS_ARRANGED: AtomicBool = AtomicBool::new(false);
    extern "C" fn finish() {
        let _unobserved = Unobserved::begin();
        if Mode::Profiling.is_on() {
            recorder::end();
        }
        check::look_for_writes();
    }
    if is_on() && !IS_ARRANGED.swap(true, Relaxed) {
        // SAFETY: the function takes nothing, and this code is never unloaded.
        unsafe { libc::atexit(finish) };
        if Mode::Profiling.is_on() || Mode::Tracing.is_on() {
            objects::prepare();
        }
        if Mode::Profiling.is_on() {
            recorder::begin(in_use);
        }
    }
}

pub(crate) fn around_fork(phase: Phase) {
    phase.hold_and(&RECORDS, |records| {
        if phase.is_child() {
            records.begin_child();
        }
    });
}

/// Whether to sample a block of `size` bytes.
pub(crate) fn is_due(size: usize) -> bool {
    Mode::Profiling.is_on() && sampler::is_due(size)
}

/// Puts a block in the profile. Its free must come to [`freed`]. Call it with no lock held: it may start a thread,
/// for which libc allocates.
pub(crate) fn sample(address: usize, size: usize) {
    let (_unobserved, trace) = (Unobserved::begin(), Trace::here(DEEPEST, Addresses::InProfile));
    let mut records = records();
    if let Err(errno) = records.keep(&trace).and_then(|trace| records.profile.add(address, size, trace)) {
        notice::once!(
            Other,
            "the heap profile has no memory for its records ({errno}), and will show too little."
        );
    }
    let peak = records.profile.peak();
    drop(records);
    recorder::after_sample(peak, trace.frames().first().copied().unwrap_or(0));
}

/// Takes a block out of the profile, if it is there.
#[inline]
pub(crate) fn unsample(address: usize) {
    #[cold]
    fn remove(address: usize) {
        let _unobserved = Unobserved::begin();
        records().profile.remove(address);
    }
    if Mode::Profiling.is_on() && may_be_sampled(address) {
        remove(address);
    }
}

/// Notes a block of `usable` bytes that was taken for `size`, from the pool that has this quarantine. Call it
/// with no lock held, before anything is written to the block.
#[inline]
pub(crate) fn allocated(quarantine: &Quarantine, address: usize, size: usize, usable: usize) {
    if Mode::Uncached.is_on() {
        let _unobserved = Unobserved::begin();
        sanitizers::acquire(address..address + usable);
        if Mode::Checking.is_on() {
            quarantine.note_allocated(address, size, usable);
        }
    }
}

/// Notes a free, and returns whether the quarantine has taken the block, which it does only if `may_wait`. In
/// the checked mode, a wrong free ends the process. Call it with no lock held.
///
/// # Safety
/// If it is a live block, nothing of the program's uses it any more.
#[inline]
pub(crate) unsafe fn freed(
    quarantine: &Quarantine,
    address: usize,
    usable: usize,
    may_wait: impl Fn() -> bool,
) -> bool {
    unsample(address);
    if !Mode::Uncached.is_on() {
        return false;
    }
    let _unobserved = Unobserved::begin();
    sanitizers::release(address..address.saturating_add(usable));
    // SAFETY: the program is done with the block.
    Mode::Checking.is_on() && unsafe { quarantine.admit(address, usable, may_wait) }
}
