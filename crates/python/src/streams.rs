//! Keeping a dropped block out of use while a GPU may still be copying it.
//!
//! PyTorch does that for the pinned memory that it allocated, and for no other. A block whose streams are known waits
//! for those. Any other is parked, and one wait for all the GPUs frees everything that was parked before it began.
//! That wait comes only when the arena is full, so a drop never blocks.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use rdma_heap::cuda::{self, Gpu};

use crate::error::raise;
use crate::source::Buffer;

pub(crate) struct Streams {
    gpu: Gpu,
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
        Self { gpu, parked: Mutex::default() }
    }

    fn parked(&self) -> MutexGuard<'_, Parked> {
        self.parked.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a buffer that the program has dropped, with the streams that were recorded for it.
    pub(crate) fn retire(&self, buffer: &Buffer, streams: impl ExactSizeIterator<Item = usize>) {
        let mut is_covered = streams.len() > 0;
        for stream in streams {
            // SAFETY: the caller of `record_stream` gave a live stream, and its object is still held.
            is_covered &= unsafe { self.gpu.free_after(buffer.clone(), stream as _) }.is_ok();
        }
        if !is_covered {
            self.parked().queue.push_back(buffer.clone());
        }
    }

    /// Waits for the GPUs if that would free anything, and says whether it did.
    pub(crate) fn reclaim(&self, py: Python<'_>) -> PyResult<bool> {
        let parked_so_far = match &*self.parked() {
            Parked { queue, .. } if queue.is_empty() => return Ok(false),
            Parked { queue, freed } => freed + queue.len(),
        };
        py.detach(cuda::synchronize_all).map_err(raise)?;
        let Parked { queue, freed } = &mut *self.parked();
        *freed += queue.drain(..parked_so_far.saturating_sub(*freed)).count();
        Ok(true)
    }
}
