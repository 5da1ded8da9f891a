//! Keeping a dropped block out of use while a GPU may still be copying it.
//!
//! PyTorch does that for the pinned memory that it allocated, and for no other. A block whose streams are known waits
//! for those. Any other is parked, and one wait for all the GPUs frees everything that was parked before it began.
//! That wait comes only when the arena is full or is dropped, so dropping any other block never waits.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{process, ptr};

use rdma_heap::Error;
use rdma_heap::cuda::{self, Gpu};
use rdma_heap::internal::cuda::gpus_in_use;

use crate::source::Buffer;

/// `CU_STREAM_PER_THREAD`. It and the handles below it mean a default stream of whichever GPU is current.
const LAST_DEFAULT_STREAM: usize = 2;

pub(crate) struct Streams {
    gpu: Gpu,
    process: u32,
    parked: Mutex<Parked>,
}

/// Buffers stay in the queue during a wait, so that a second thread which finds the arena full waits too.
#[derive(Default)]
struct Parked {
    queue: VecDeque<Buffer>,
    /// How many have ever left the queue.
    freed: usize,
}

impl Streams {
    pub(crate) fn new(gpu: Gpu) -> Self {
        Self { gpu, process: process::id(), parked: Mutex::default() }
    }

    /// `None` in a forked child. No GPU copies its memory, and the lock may belong to a thread that is gone.
    fn parked(&self) -> Option<MutexGuard<'_, Parked>> {
        (self.process == process::id()).then(|| self.parked.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Takes a buffer that the program has dropped, with the streams that were recorded for it.
    pub(crate) fn retire(&self, buffer: &Buffer, mut streams: impl ExactSizeIterator<Item = usize>) {
        let is_covered = streams.len() > 0 && streams.all(|stream| self.hold_for(buffer, stream));
        if !is_covered && let Some(mut parked) = self.parked() {
            parked.queue.push_back(buffer.clone());
        }
    }

    /// Has a buffer wait for the work that is now in a stream, and says whether it could.
    fn hold_for(&self, buffer: &Buffer, stream: usize) -> bool {
        // SAFETY: it is a default stream, or the live one that `record_stream` was given, whose object is still held.
        let hold = |gpu: &Gpu, stream| unsafe { gpu.free_after(buffer.clone(), stream) }.is_ok();
        if stream > LAST_DEFAULT_STREAM {
            return hold(&self.gpu, stream as _);
        }
        // The handle does not say which GPU or thread was meant. The legacy stream waits for every thread's own.
        gpus_in_use().is_ok_and(|gpus| gpus.iter().all(|gpu| hold(gpu, ptr::null_mut())))
    }

    /// Frees the buffers whose recorded streams have got that far. Left alone, they go a moment later.
    pub(crate) fn finish_due_frees(&self) {
        self.gpu.pending_frees();
    }

    /// Waits for the GPUs if any buffer is parked, and says whether it did.
    pub(crate) fn reclaim(&self) -> Result<bool, Error> {
        let has_any = self.parked().is_some_and(|parked| !parked.queue.is_empty());
        if has_any { self.wait().map(|()| true) } else { Ok(false) }
    }

    /// Waits for the GPUs, and frees every buffer that was retired before.
    pub(crate) fn wait(&self) -> Result<(), Error> {
        let parked_so_far = self.parked().map_or(0, |parked| parked.freed + parked.queue.len());
        cuda::synchronize_all()?;
        if let Some(Parked { queue, freed }) = self.parked().as_deref_mut() {
            *freed += queue.drain(..parked_so_far.saturating_sub(*freed)).count();
        }
        self.finish_due_frees();
        Ok(())
    }
}
