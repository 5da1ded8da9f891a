//! [`GpuArena`], the handle that users hold, and building one.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::buffer::GpuBuffer;
use super::memory::DeviceMemory;
use super::store::Store;
use crate::arena::{ArenaBuilder, ArenaStats};
use crate::attach::Attachment;
use crate::device::{Descriptor, Device, RemoteKey};
use crate::error::{Error, ErrorKind};

/// An arena over one range of a GPU's memory, which never grows, shrinks or moves. It has one key on each NIC.
///
/// It is a cheap handle: clone it to share it. The memory goes with the last handle or buffer.
///
/// ```no_run
/// # #[cfg(feature = "cuda")] {
/// use rdma_heap::{Access, Arena, Verbs, cuda::Gpu};
///
/// let (nic, gpu) = (rdma_heap::attach(Verbs::open_best()?)?, Gpu::open(0)?);
/// let kv = Arena::builder().reserve(8 << 30).expose(&nic, Access::REMOTE_WRITE).build_on(&gpu)?;
/// let block = kv.alloc(528_384)?;
/// let descriptor = block.descriptor(&nic)?; // A peer writes straight into the GPU.
/// # }
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone)]
pub struct GpuArena(pub(super) Arc<Store>);

impl<B> ArenaBuilder<B> {
    /// Makes the arena of memory that you have from any vendor. It takes all of that, so it needs no reserve.
    ///
    /// It is registered now on each attachment that [`expose`](Self::expose) named. On any other it is registered with
    /// local rights, when that is first asked for a key.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for an option that is about the host's memory, a reserve or a
    /// limit of another size, or remote rights on memory that cannot be [cleared](DeviceMemory::cleared_by).
    /// [`Unsupported`](ErrorKind::Unsupported) if a NIC cannot reach the memory.
    pub fn build_over(self, memory: DeviceMemory) -> Result<GpuArena, Error> {
        let name = self.check_for_gpu(memory.range.len())?;
        Ok(GpuArena(Arc::new(Store::new(name, memory, self.plan.audience, self.plan.block_size)?)))
    }

    /// Refuses what an arena of `size` bytes on a GPU cannot honour, and gives its name.
    pub(super) fn check_for_gpu(&self, size: usize) -> Result<Arc<str>, Error> {
        static UNNAMED: AtomicUsize = AtomicUsize::new(1);
        let plan = &self.plan;
        let name = match &*plan.name {
            "" => format!("gpu-arena-{}", UNNAMED.fetch_add(1, Relaxed)).into(),
            _ => plan.name.clone(),
        };
        let is_placed = plan.fixed.is_some() || plan.pages.is_some() || !plan.nodes.is_empty();
        let problem = if is_placed || plan.is_shared || plan.is_hidden {
            "`shared`, `fixed`, `pages`, `numa_node` and `hide_from_children` are for the host's memory."
                .into()
        } else if size == 0 {
            "it does not grow, so give it a reserve.".into()
        } else if plan.block_size.is_some_and(|block| !(1..=size).contains(&block)) {
            format!("its block size must be from 1 to {size} bytes.")
        } else if ![0, size].contains(&plan.reserve) || ![usize::MAX, size].contains(&plan.limit) {
            format!("it does not grow or shrink, so its reserve and its limit can only be {size} bytes.")
        } else {
            return Ok(name);
        };
        Err(Error::new(
            ErrorKind::InvalidInput,
            format_args!("arena {name:?} cannot be built on a GPU: {problem}"),
        ))
    }
}

impl GpuArena {
    /// A buffer of this length. It takes whole pages of 4 KiB, or one [block](ArenaBuilder::block_size). If peers can
    /// reach the arena, the call waits while the GPU clears it. Otherwise it has whatever bytes were there.
    ///
    /// # Errors
    /// [`ArenaFull`](ErrorKind::ArenaFull) at once if there is no room, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it could never fit.
    pub fn alloc(&self, bytes: usize) -> Result<GpuBuffer, Error> {
        self.take(bytes, 1, None)
    }

    /// Like [`alloc`](Self::alloc), at a multiple of `align`, which is a power of two.
    ///
    /// # Errors
    /// As for `alloc`.
    pub fn alloc_aligned(&self, bytes: usize, align: usize) -> Result<GpuBuffer, Error> {
        self.take(bytes, align, None)
    }

    /// Like [`alloc`](Self::alloc), but with no room it waits for a buffer to be freed.
    ///
    /// # Errors
    /// [`TimedOut`](ErrorKind::TimedOut) in place of `ArenaFull`.
    pub fn alloc_timeout(&self, bytes: usize, timeout: Duration) -> Result<GpuBuffer, Error> {
        self.take(bytes, 1, Some(timeout))
    }

    /// Like [`alloc_timeout`](Self::alloc_timeout), at a multiple of `align`, which is a power of two.
    ///
    /// # Errors
    /// As for `alloc_timeout`.
    pub fn alloc_aligned_timeout(
        &self,
        bytes: usize,
        align: usize,
        timeout: Duration,
    ) -> Result<GpuBuffer, Error> {
        self.take(bytes, align, Some(timeout))
    }

    fn take(&self, bytes: usize, align: usize, timeout: Option<Duration>) -> Result<GpuBuffer, Error> {
        let store = &self.0;
        store.check_possible(bytes, align)?;
        let address = store.take(bytes, align, Duration::ZERO).or_else(|| {
            super::finish_due_frees();
            store.take(bytes, align, timeout.unwrap_or_default())
        });
        let refusal = if timeout.is_some() { ErrorKind::TimedOut } else { ErrorKind::ArenaFull };
        let address = address.ok_or_else(|| store.refuse(refusal, bytes))?;
        let buffer = GpuBuffer { store: store.clone(), address, len: bytes };
        store.clear(address, bytes).map(|()| buffer)
    }

    /// The name that it was built with.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Where its one range begins, for a transport that registers ranges itself.
    pub fn address(&self) -> u64 {
        self.0.range().start as u64
    }

    /// The bytes in its one range.
    pub fn size(&self) -> usize {
        self.0.range().len()
    }

    /// What a peer of this attachment needs to reach all of it, for as long as both live.
    ///
    /// # Errors
    /// If it gives the peers of this attachment no right.
    pub fn descriptor<D>(&self, on: &Attachment<D>) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error>
    where
        D: Device<Key: RemoteKey>,
    {
        self.0.describe(on, self.0.range())
    }

    /// Its figures now. A buffer whose free waits for a stream is still in use.
    pub fn stats(&self) -> ArenaStats {
        super::finish_due_frees();
        self.0.stats()
    }
}

/// A free that is due must not be what keeps the memory.
impl Drop for GpuArena {
    fn drop(&mut self) {
        super::finish_due_frees();
    }
}

impl fmt::Debug for GpuArena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GpuArena").field("name", &self.name()).finish_non_exhaustive()
    }
}
