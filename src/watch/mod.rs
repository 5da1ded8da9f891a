//! Watching blocks come and go: for heap profiles, for the checked mode, and for a program's sanitizers.
//!
//! The modes are fixed before the first block is handed out. No fast path asks about them. Instead the layers
//! above keep their caches shut, or diverted, while one is on, so that the slow paths see what they must.
//!
//! One lock guards the records. It is the innermost of all, and nothing under it allocates.

mod check;
mod files;
mod libraries;
mod map;
mod memory_map;
pub(crate) mod nvml;
mod profile;
mod report;
pub(crate) mod sampler;
mod trace;

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use crate::os::sanitizers;
pub(crate) use crate::os::sanitizers::Unobserved;
pub(crate) use check::{QUARANTINE, Quarantine, expect_live};
pub(crate) use files::write_profile;
pub(crate) use profile::may_be_sampled;

use crate::os::fork::{NoFork, Phase};
use crate::os::{Guard, Lock, notice, objects};
use crate::settings::Settings;
use trace::{DEEPEST, Trace, Traces};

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
    libraries: libraries::Libraries,
    profile: profile::Profile,
    blocks: check::Blocks,
}

static RECORDS: Lock<Records> = Lock::new(Records {
    traces: Traces::new(),
    libraries: libraries::Libraries::new(),
    profile: profile::Profile::new(),
    blocks: check::Blocks::new(),
});

fn records() -> Guard<'static, Records> {
    RECORDS.lock()
}

/// Chooses the modes, for a heap at these addresses that has handed out no block yet. Does not allocate.
pub(crate) fn start(settings: &Settings, heap: Range<usize>) {
    if settings.profile {
        sampler::set_rate(settings.profile_rate);
        match files::note_destination() {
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
/// part of starting that may allocate.
pub(crate) fn finish_at_exit(_in_use: fn() -> usize) {
    static IS_ARRANGED: AtomicBool = AtomicBool::new(false);
    extern "C" fn finish() {
        let _unobserved = Unobserved::begin();
        files::write_at_exit();
        check::look_for_writes();
    }
    if is_on() && !IS_ARRANGED.swap(true, Relaxed) {
        // SAFETY: the function takes nothing, and this code is never unloaded.
        unsafe { libc::atexit(finish) };
        if Mode::Profiling.is_on() {
            objects::prepare();
        }
    }
}

pub(crate) fn around_fork(phase: Phase) {
    phase.hold_and(&RECORDS, |records| {
        if phase.is_child() {
            // The parent's peak is in the parent's file.
            records.profile.make_this_the_peak();
            records.blocks.begin_child();
        }
    });
}

/// Whether to sample a block of `size` bytes.
pub(crate) fn is_due(size: usize) -> bool {
    Mode::Profiling.is_on() && sampler::is_due(size)
}

/// Puts a block in the profile. Its free must come to [`freed`]. Call it with no lock held.
pub(crate) fn sample(address: usize, size: usize) {
    let (_unobserved, trace) = (Unobserved::begin(), stack_in_profile());
    let Records { traces, profile, .. } = &mut *records();
    if let Err(errno) = traces.keep(&trace).and_then(|trace| profile.add(address, size, trace)) {
        notice::once!(
            Other,
            "the heap profile has no memory for its records ({errno}), and will show too little."
        );
    }
}

/// This thread's stack, by the addresses that the profile has for its code. See [`libraries`].
#[inline(always)]
fn stack_in_profile() -> Trace {
    let Some(no_fork) = NoFork::try_new() else { return Trace::of(&[]) };
    let mut trace = Trace::here(DEEPEST);
    let (mut addresses, mut shift) = (0..0, 0);
    for frame in trace.frames_mut() {
        // The byte before a return address is in the call.
        let call = frame.wrapping_sub(1);
        if !addresses.contains(&call) {
            // SAFETY: this thread will return to that code, so it stays loaded.
            let object = unsafe { objects::at(call, &no_fork) };
            (addresses, shift) = records().libraries.shift_at(call, object);
        }
        *frame = frame.wrapping_add(shift);
    }
    trace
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
