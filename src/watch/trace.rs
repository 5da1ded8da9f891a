//! Taking call stacks, and keeping one copy of each that is still wanted.
//!
//! The allocator's slow paths are in the section `rdma_heap_calls`. A stack begins at the caller of the
//! outermost of them, so it shows the program and not us.

use super::map::{Map, spread};
use super::records;
use super::unwind::Frame;
use crate::os::{Errno, UnhookedVec, Zeroable};

pub(super) const DEEPEST: usize = 64;

/// No more frames than this lie between the program's call and [`Trace::here`].
const OWN_FRAMES: usize = 24;

/// This many stacks may be kept that nothing wants, besides a share of those that are wanted.
const SPARE_STACKS: usize = 2048;

unsafe extern "C" {
    // The linker's names for the ends of the section.
    safe static __start_rdma_heap_calls: [u8; 0];
    safe static __stop_rdma_heap_calls: [u8; 0];
}

// A library would otherwise export them.
std::arch::global_asm!(".hidden __start_rdma_heap_calls", ".hidden __stop_rdma_heap_calls");

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Addresses {
    AsLoaded,
    /// Those that the profile has for the code. See [`libraries`](super::libraries).
    InProfile,
}

/// Return addresses, innermost first.
pub(super) struct Trace {
    frames: [usize; DEEPEST],
    len: usize,
}

impl Trace {
    pub(super) fn of(frames: &[usize]) -> Self {
        let mut trace = Self { frames: [0; _], len: frames.len().min(DEEPEST) };
        trace.frames.iter_mut().zip(frames).for_each(|(to, from)| *to = *from);
        trace
    }

    /// At most `wanted` frames of the calling thread's. It takes no lock but that on the records.
    #[inline(never)]
    #[unsafe(link_section = "rdma_heap_calls")]
    pub(super) fn here(wanted: usize, addresses: Addresses) -> Self {
        let own = __start_rdma_heap_calls.as_ptr().addr()..__stop_rdma_heap_calls.as_ptr().addr();
        let (mut trace, mut frame) = (Self::of(&[]), Frame::here());
        let code = &mut records().code;
        code.begin_walk();
        for seen in 0.. {
            // The byte before a return address is in the call.
            // SAFETY: it is a frame of this thread's, which outlasts this call.
            let rule = unsafe { code.rule(frame.address.wrapping_sub(1)) };
            if frame.step(&rule).is_none() {
                break;
            }
            if seen < OWN_FRAMES && own.contains(&frame.address) {
                trace.len = 0;
                continue;
            }
            trace.frames[trace.len] = frame.address;
            trace.len += 1;
            if trace.len >= wanted.min(DEEPEST) {
                break;
            }
        }
        for address in trace.frames.iter_mut().take(trace.len).filter(|_| addresses == Addresses::InProfile) {
            // SAFETY: it is a frame of this thread's, which outlasts this call.
            *address = address.wrapping_add(unsafe { code.shift(*address - 1) });
        }
        trace
    }

    pub(super) fn frames(&self) -> &[usize] {
        self.frames.get(..self.len).unwrap_or_default()
    }
}

/// A stack in [`Traces`]. Its low byte is zero. The default is the empty stack.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct TraceId(pub(super) usize);

/// Where a stack's frames are in a list of many.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    start: usize,
    end: usize,
}

// SAFETY: two integers.
unsafe impl Zeroable for Span {}

impl Span {
    pub(super) fn append(list: &mut UnhookedVec<usize>, frames: &[usize]) -> Result<Self, Errno> {
        let start = list.len();
        list.append(frames)?;
        Ok(Self { start, end: list.len() })
    }

    pub(super) fn of(self, list: &[usize]) -> &[usize] {
        list.get(self.start..self.end).unwrap_or_default()
    }
}

/// Stacks, each kept once.
pub(super) struct Traces {
    frames: UnhookedVec<usize>,
    by_id: Map<Span>,
    /// How many more may be added before it is worth looking for those that nothing wants.
    room: usize,
}

impl Traces {
    pub(super) const fn new() -> Self {
        Self { frames: UnhookedVec::new(), by_id: Map::new(), room: SPARE_STACKS }
    }

    pub(super) fn keep(&mut self, trace: &Trace) -> Result<TraceId, Errno> {
        const STEP: usize = 1 << 9;
        let frames = trace.frames();
        if frames.is_empty() {
            return Ok(TraceId::default());
        }
        // The bit below the step keeps it from being zero.
        let mut id = frames.iter().fold(0, |hash, frame| spread(hash ^ frame)) & !(STEP - 1) | (STEP / 2);
        while let Some(span) = self.by_id.get(id) {
            if span.of(&self.frames) == frames {
                return Ok(TraceId(id));
            }
            id = id.wrapping_add(STEP);
        }
        self.room = self.room.saturating_sub(1);
        self.add(TraceId(id), frames).map(|()| TraceId(id))
    }

    fn add(&mut self, TraceId(id): TraceId, frames: &[usize]) -> Result<(), Errno> {
        let span = Span::append(&mut self.frames, frames)?;
        self.by_id.get_or_insert(id, span).map(drop)
    }

    pub(super) fn get(&self, TraceId(id): TraceId) -> &[usize] {
        self.by_id.get(id).unwrap_or_default().of(&self.frames)
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.room == 0
    }

    /// Forgets all but these. The next time is so far off that each new stack pays a constant share of the work.
    pub(super) fn retain(&mut self, wanted: impl Iterator<Item = TraceId>) {
        let (mut kept, mut asked) = (Self::new(), 0);
        self.room = SPARE_STACKS;
        for id in wanted.filter(|&id| id != TraceId::default()) {
            asked += 1;
            if kept.by_id.get(id.0).is_none() {
                kept.room += 1;
                if kept.add(id, self.get(id)).is_err() {
                    return;
                }
            }
        }
        kept.room += asked / 16;
        *self = kept;
    }
}
