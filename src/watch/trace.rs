//! Taking call stacks, and keeping one copy of each.
//!
//! The allocator's slow paths are in the section `rdma_heap_calls`. A stack begins at the caller of the
//! outermost of them, so it shows the program and not us.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;

use super::map::{Map, spread};
use crate::os::fork::NoFork;
use crate::os::{Errno, UnhookedVec, Zeroable};

pub(super) const DEEPEST: usize = 64;

/// No more frames than this lie between the program's call and [`Trace::here`].
const OWN_FRAMES: usize = 24;

unsafe extern "C" {
    // The unwinder that the standard library links.
    fn _Unwind_Backtrace(
        each: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        with: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(frame: *mut c_void) -> usize;
    // The linker's names for the ends of the section.
    safe static __start_rdma_heap_calls: [u8; 0];
    safe static __stop_rdma_heap_calls: [u8; 0];
}

// A library would otherwise export them.
std::arch::global_asm!(".hidden __start_rdma_heap_calls", ".hidden __stop_rdma_heap_calls");

thread_local! {
    static IS_UNWINDING: Cell<bool> = const { Cell::new(false) };
}

/// Return addresses, innermost first.
pub(super) struct Trace {
    frames: [usize; DEEPEST],
    len: usize,
    wanted: usize,
    seen: usize,
}

impl Trace {
    pub(super) fn of(frames: &[usize]) -> Self {
        let mut trace = Self { frames: [0; _], len: frames.len().min(DEEPEST), wanted: 0, seen: 0 };
        trace.frames.iter_mut().zip(frames).for_each(|(to, from)| *to = *from);
        trace
    }

    /// At most `wanted` frames of the calling thread's. An allocation by the unwinder itself, or beside a
    /// `fork`, gets none. Call it with no lock held.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(super) fn here(wanted: usize) -> Self {
        let mut trace = Self { wanted: wanted.min(DEEPEST), ..Self::of(&[]) };
        // Before glibc 2.35 the unwinder takes a lock of the loader's, which a forked child would find taken.
        if wanted != 0
            && let Some(_no_fork) = NoFork::try_new()
            && !IS_UNWINDING.replace(true)
        {
            // SAFETY: the callback gets the trace that it expects, which outlives the call.
            unsafe { _Unwind_Backtrace(add_frame, (&raw mut trace).cast()) };
            IS_UNWINDING.set(false);
        }
        trace
    }

    pub(super) fn frames(&self) -> &[usize] {
        self.frames.get(..self.len).unwrap_or_default()
    }

    pub(super) fn frames_mut(&mut self) -> &mut [usize] {
        self.frames.get_mut(..self.len).unwrap_or_default()
    }
}

/// Returns 0 to go on.
unsafe extern "C" fn add_frame(frame: *mut c_void, trace: *mut c_void) -> c_int {
    // SAFETY: the unwinder passes its own context, and the trace that `here` lent it.
    let (address, trace) = unsafe { (_Unwind_GetIP(frame), &mut *trace.cast::<Trace>()) };
    let own = __start_rdma_heap_calls.as_ptr().addr()..__stop_rdma_heap_calls.as_ptr().addr();
    trace.seen += 1;
    if trace.seen <= OWN_FRAMES && own.contains(&address) {
        trace.len = 0;
    } else if let Some(slot) = trace.frames.get_mut(trace.len).filter(|_| address != 0) {
        *slot = address;
        trace.len += 1;
    }
    (trace.len >= trace.wanted || address == 0).into()
}

/// A stack that is kept in [`Traces`]. The default is the empty one.
#[derive(Clone, Copy, Default)]
pub(super) struct TraceId {
    start: u32,
    len: u32,
}

// SAFETY: two integers.
unsafe impl Zeroable for TraceId {}

impl TraceId {
    /// Differs for different stacks, and is below 2^40.
    pub(super) fn number(self) -> usize {
        (self.start as usize) << 8 | self.len as usize
    }

    fn range(self) -> Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

/// Every different stack so far.
pub(super) struct Traces {
    frames: UnhookedVec<usize>,
    by_hash: Map<TraceId>,
}

impl Traces {
    pub(super) const fn new() -> Self {
        Self { frames: UnhookedVec::new(), by_hash: Map::new() }
    }

    pub(super) fn keep(&mut self, trace: &Trace) -> Result<TraceId, Errno> {
        let frames = trace.frames();
        let mut hash = frames.iter().fold(0, |hash, frame| spread(hash ^ frame)) | 1;
        while let Some(&mut id) = self.by_hash.get_mut(hash) {
            if self.get(id) == frames {
                return Ok(id);
            }
            hash = hash.wrapping_add(2);
        }
        let start = self.frames.len().try_into().or(Err(Errno(libc::ENOMEM)))?;
        self.frames.append(frames)?;
        self.by_hash.get_or_insert(hash, TraceId { start, len: frames.len() as u32 }).copied()
    }

    pub(super) fn get(&self, id: TraceId) -> &[usize] {
        self.frames.get(id.range()).unwrap_or_default()
    }
}
