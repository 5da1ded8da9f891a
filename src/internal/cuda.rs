//! What `doctor` and the Python package ask of CUDA, beyond the public calls.

use std::os::fd::AsFd;
use std::ptr::NonNull;

use crate::device::cuda::Gpu;
use crate::device::cuda::ffi::*;
use crate::device::verbs::Verbs;
pub use crate::device::verbs::Way;
use crate::device::{Access, Device, DmaBuf};
use crate::error::{Error, ErrorKind};
use crate::gpu::cuda::{Allocation, GPU_PAGE};

/// What the driver says of a GPU.
#[derive(Clone, Debug)]
pub struct Facts {
    /// Its folder in `/sys/bus/pci/devices`.
    pub bus_id: String,
    /// The bytes that it has.
    pub memory: usize,
    /// Whether `nvidia-peermem` could pin its memory.
    pub allows_peer_memory: bool,
    /// Whether it has just made a dma-buf.
    pub exports_dma_buf: bool,
}

/// The GPUs that this process has a primary context on.
///
/// # Errors
/// If the driver does not answer, as in a forked child.
pub fn gpus_in_use() -> Result<Vec<Gpu>, Error> {
    crate::device::cuda::in_use()
}

/// Asks the driver about a GPU.
///
/// # Errors
/// If it does not answer, or has not 2 MiB to spare.
pub fn facts(gpu: &Gpu) -> Result<Facts, Error> {
    let (attribute, mut allows) = (CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED, 0);
    // SAFETY: it writes one integer. A driver that does not know the attribute leaves the zero.
    unsafe { (gpu.driver().device_attribute)(&mut allows, attribute, gpu.raw_device()) };
    Ok(Facts {
        bus_id: gpu.bus_id()?,
        memory: gpu.memory()?.1,
        allows_peer_memory: allows != 0,
        exports_dma_buf: Allocation::new(gpu, GPU_PAGE)?.export()?.is_some(),
    })
}

/// Registers a little of a GPU's memory as an arena would, and says which way worked.
///
/// # Errors
/// What each way failed with.
pub fn try_registering(gpu: &Gpu, nic: &Verbs) -> Result<Way, Error> {
    let allocation = Allocation::new(gpu, GPU_PAGE)?;
    let exported = allocation.export()?;
    let dma_buf = exported.as_ref().map(|(file, offset)| DmaBuf { fd: file.as_fd(), offset: *offset });
    let start =
        NonNull::without_provenance(allocation.address.try_into().expect("CUDA gives no null address"));
    let memory = NonNull::slice_from_raw_parts(start, GPU_PAGE);
    // SAFETY: the memory is the GPU's, peers get no right, and the key is never used.
    let (_, registration, way) = unsafe { nic.register_either_way(memory, dma_buf, Access::LOCAL_WRITE) }?;
    // SAFETY: it has just come from this device.
    unsafe { nic.deregister(registration) }.map_err(|error| Error::new(ErrorKind::Device, error))?;
    Ok(way)
}
