//! An arena's memory from CUDA.
//!
//! It comes from `cuMemAlloc`, which works with dma-buf, `nvidia-peermem` and CUDA's IPC alike, and is the only kind
//! whose copies can be made to finish before they return.

use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use super::arena::GpuArena;
use super::memory::DeviceMemory;
use super::store::Store;
use crate::arena::ArenaBuilder;
use crate::device::cuda::driver::Driver;
use crate::device::cuda::ffi::*;
use crate::device::cuda::{Gpu, foreign};
use crate::error::{Error, ErrorKind};
use crate::os;
use crate::size::{MIB, Size};

/// The driver gives a large allocation whole pages of this size.
pub(crate) const GPU_PAGE: usize = 2 * MIB;

/// Memory from `cuMemAlloc`.
pub(crate) struct Allocation {
    gpu: Gpu,
    pub(crate) address: usize,
    len: usize,
}

/// What a thread of ours let go of. `cuMemFree` waits for the GPU, and at a moment of our choosing that can hang a
/// collective.
static RETIRED: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());

pub(super) fn free_retired() {
    if Driver::started().is_some() {
        let retired = std::mem::take(&mut *RETIRED.lock().unwrap_or_else(PoisonError::into_inner));
        drop(retired);
    }
}

impl Allocation {
    pub(crate) fn new(gpu: &Gpu, len: usize) -> Result<Self, Error> {
        let (driver, mut address) = (gpu.driver(), 0);
        driver.check_process()?;
        // SAFETY: it writes one address.
        let status = gpu.in_context(|| unsafe { (driver.alloc)(&mut address, len) });
        if status != CUDA_ERROR_OUT_OF_MEMORY {
            driver.check("cuMemAlloc", status)?;
            return Ok(Self { gpu: gpu.clone(), address: address as usize, len });
        }
        let (ordinal, (free, total)) = (gpu.ordinal(), gpu.memory()?);
        let text = format_args!(
            "cuda:{ordinal} cannot give an arena {}: {} of its {} is free. Lower the reserve, or see who has the \
             rest with `nvidia-smi`.",
            Size(len),
            Size(free),
            Size(total)
        );
        Err(Error::new(ErrorKind::OutOfMemory, text))
    }

    /// Makes it ready for a NIC, and gives its dma-buf if the driver makes one.
    pub(crate) fn export(&self) -> Result<Option<(std::os::fd::OwnedFd, u64)>, Error> {
        let buffer = foreign::Buffer::at(&(self.address..self.address + self.len))?;
        buffer.map_or(Ok(None), |buffer| buffer.export())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if os::thread::is_ours() {
            let moved = Self { gpu: self.gpu.clone(), ..*self };
            return RETIRED.lock().unwrap_or_else(PoisonError::into_inner).push(moved);
        }
        // SAFETY: it is ours, and is freed once. That fails only if the context has gone, and the memory with it.
        self.gpu.in_context(|| unsafe { (self.gpu.driver().free)(self.address as u64) });
    }
}

impl Gpu {
    /// Clears some of this GPU's memory, and waits for that. It uses a stream of its own, so it neither waits for the
    /// program's nor disturbs a capture.
    ///
    /// # Errors
    /// If the range is not memory that it can write.
    ///
    /// # Safety
    /// The bytes are the caller's to overwrite.
    pub unsafe fn zero(&self, address: u64, len: usize) -> Result<(), Error> {
        let driver = self.driver();
        driver.check_process()?;
        let mut stream = ptr::null_mut();
        // SAFETY: the bytes may be overwritten, and the stream is used only between its making and its end.
        unsafe {
            self.call("cuStreamCreate", || (driver.create_stream)(&mut stream, CU_STREAM_NON_BLOCKING))?;
            let cleared =
                self.call("cuMemsetD8Async", || match (driver.set_bytes)(address, 0, len, stream) {
                    CUDA_SUCCESS => (driver.wait_for_stream)(stream),
                    failure => failure,
                });
            self.in_context(|| (driver.destroy_stream)(stream));
            cleared
        }
    }
}

impl<B> ArenaBuilder<B> {
    /// Makes the arena in a GPU's own memory, of its [`reserve`](Self::reserve) rounded up to 2 MiB. The GPU need not
    /// be attached. [`GpuArena`] has an example.
    ///
    /// It is registered as by [`build_over`](Self::build_over).
    ///
    /// # Errors
    /// [`OutOfMemory`](ErrorKind::OutOfMemory) if the GPU has not that much free. Otherwise as for `build_over`.
    pub fn build_on(self, gpu: &Gpu) -> Result<GpuArena, Error> {
        let name = self.check_for_gpu(self.plan.reserve)?;
        let len = self.plan.reserve.min(usize::MAX - GPU_PAGE).next_multiple_of(GPU_PAGE);
        super::trim();
        let allocation = Allocation::new(gpu, len)?;
        let (address, dma_buf) = (allocation.address, allocation.export()?);
        // SAFETY: CUDA keeps these addresses for the allocation, which is ours alone, and the dma-buf is of it.
        let memory = unsafe { DeviceMemory::new(address, len, dma_buf, allocation) }?;
        let clearer = gpu.clone();
        // SAFETY: the arena asks for this only of bytes that no buffer's owner has.
        let memory = memory.cleared_by(move |address, len| unsafe { clearer.zero(address, len) });
        let mut store = Store::new(name, memory, self.plan.audience, self.plan.block_size)?;
        store.gpu = Some(gpu.clone());
        Ok(GpuArena(Arc::new(store)))
    }
}

impl GpuArena {
    /// The GPU, if it was made by [`build_on`](ArenaBuilder::build_on).
    pub fn gpu(&self) -> Option<&Gpu> {
        self.0.gpu.as_ref()
    }
}
