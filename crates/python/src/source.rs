//! The three kinds of arena, behind one face.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdma_heap::cuda::Gpu;
use rdma_heap::{Arena, ArenaRange, ArenaStats, Error, ExposedArena, GpuArena};

/// What Arrow and PyTorch align their own arrays to.
const ALIGN: usize = 64;

/// A buffer of any kind. It is freed when the last clone is dropped.
pub(crate) type Buffer = Arc<dyn Send + Sync>;

pub(crate) struct Taken {
    pub(crate) buffer: Buffer,
    pub(crate) address: usize,
    /// In the file, if the arena is shared.
    pub(crate) offset: Option<usize>,
}

pub(crate) enum Source {
    Private(Arena),
    Shared(ExposedArena),
    Gpu(GpuArena, Gpu),
}

impl Source {
    /// A buffer of at least one byte, so that each has an address of its own.
    pub(crate) fn take(&self, bytes: usize, timeout: Option<Duration>) -> Result<Taken, Error> {
        let bytes = bytes.max(1);
        let (address, offset, buffer): (_, _, Buffer) = match self {
            Self::Private(arena) => {
                let mut buffer = match timeout {
                    Some(timeout) => arena.alloc_aligned_timeout(bytes, ALIGN, timeout),
                    None => arena.alloc_aligned(bytes, ALIGN),
                }?;
                (buffer.as_mut_ptr().expose_provenance(), None, Arc::new(buffer))
            }
            Self::Shared(arena) => {
                let buffer = match timeout {
                    Some(timeout) => arena.alloc_aligned_timeout(bytes, ALIGN, timeout),
                    None => arena.alloc_aligned(bytes, ALIGN),
                }?;
                (buffer.as_ptr().expose_provenance(), Some(buffer.file_offset()?), Arc::new(buffer))
            }
            Self::Gpu(arena, _) => {
                let buffer = match timeout {
                    Some(timeout) => arena.alloc_timeout(bytes, timeout),
                    None => arena.alloc(bytes),
                }?;
                (buffer.address() as usize, None, Arc::new(buffer))
            }
        };
        Ok(Taken { buffer, address, offset })
    }

    /// # Safety
    /// The buffer is this source's, has that many bytes, and has been shown to nobody.
    pub(crate) unsafe fn zero(&self, taken: &Taken, bytes: usize) -> Result<(), Error> {
        match self {
            // SAFETY: as the caller promises.
            Self::Gpu(_, gpu) => unsafe { gpu.zero(taken.address as u64, bytes) },
            _ => {
                // SAFETY: as the caller promises.
                unsafe { ptr::with_exposed_provenance_mut::<u8>(taken.address).write_bytes(0, bytes) };
                Ok(())
            }
        }
    }

    /// Its ranges in the host's memory.
    pub(crate) fn host_ranges(&self) -> Result<Vec<ArenaRange>, Error> {
        match self {
            Self::Private(arena) => arena.ranges(),
            Self::Shared(arena) => arena.ranges(),
            Self::Gpu(..) => Ok(Vec::new()),
        }
    }

    pub(crate) fn stats(&self) -> ArenaStats {
        match self {
            Self::Private(arena) => arena.stats(),
            Self::Shared(arena) => arena.stats(),
            Self::Gpu(arena, _) => arena.stats(),
        }
    }
}
