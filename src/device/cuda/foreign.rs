//! A GPU's memory that the program allocated itself: what the driver knows it by, and how a NIC gets at it.

use std::ffi::{c_int, c_uint, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;

use super::Gpu;
use super::driver::{Driver, MemoryKind};
use super::ffi::*;
use crate::device::Identity;
use crate::error::{Error, ErrorKind};
use crate::os::pages;

/// Some bytes that begin in a GPU's own memory.
pub(crate) struct Buffer {
    driver: &'static Driver,
    range: Range<usize>,
}

impl Buffer {
    /// `None` for the host's memory. Until the driver is known to run, that is one load and finds nothing.
    pub(crate) fn at(range: &Range<usize>) -> Result<Option<Self>, Error> {
        let Some(driver) = Driver::started() else { return Ok(None) };
        match driver.memory_kind(range.start) {
            MemoryKind::Pageable | MemoryKind::Pinned => Ok(None),
            MemoryKind::Device => Ok(Some(Self { driver, range: range.clone() })),
            MemoryKind::Managed => {
                let text = format_args!(
                    "{:#x} is CUDA managed memory, as from cuMemAllocManaged, whose pages move at any time. Copy \
                     it to a buffer of an arena first.",
                    range.start
                );
                Err(Error::new(ErrorKind::InvalidInput, text))
            }
        }
    }

    /// What tells this memory from any that comes to have its address. `None` unless it is all in one mapping of
    /// one allocation, since the driver answers for the first byte alone.
    pub(crate) fn identity(&self) -> Option<Identity> {
        let is_inside = |start, size| {
            let (start, size) = (self.attribute::<usize>(start)?, self.attribute::<usize>(size)?);
            (self.range.end <= start.checked_add(size)?).then_some(())
        };
        is_inside(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE)?;
        is_inside(CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, CU_POINTER_ATTRIBUTE_MAPPING_SIZE)?;
        // NVIDIA's guide names only the first. It predates `cuMemMap`, which puts other pages under an address.
        Some(Identity {
            allocation: self.attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID)?,
            pages: self.attribute(CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID)?,
        })
    }

    /// One attribute of the first byte. `T` is a number that is no larger than 8 bytes.
    fn attribute<T: TryFrom<u64>>(&self, attribute: c_uint) -> Option<T> {
        let (mut value, address) = (0u64, self.range.start as u64);
        // SAFETY: each attribute that we ask for takes 8 bytes at most. CUDA runs only where the low ones come first.
        let status = unsafe { (self.driver.pointer_attribute)((&raw mut value).cast(), attribute, address) };
        T::try_from(value).ok().filter(|_| status == CUDA_SUCCESS)
    }

    /// Makes it ready for a NIC. Gives a dma-buf of its pages and its offset there, if the driver makes one.
    pub(crate) fn export(&self) -> Result<Option<(OwnedFd, u64)>, Error> {
        let primary;
        let context = match self.attribute(CU_POINTER_ATTRIBUTE_CONTEXT) {
            // Memory from `cuMemMap` or from a pool is no context's.
            None | Some(0) => {
                primary = Gpu::open(self.attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL).unwrap_or(0))?;
                primary.raw_context()
            }
            Some(context) => ptr::with_exposed_provenance_mut::<c_void>(context),
        };
        let (driver, page) = (self.driver, pages::base_size());
        let pages = self.range.start / page * page..self.range.end.next_multiple_of(page);
        let mut file: c_int = -1;
        let export = || {
            // Without this, a `cuMemcpy` may return before its bytes are there for a NIC to read. The driver
            // refuses it for memory from `cuMemMap`.
            let (on, sync): (c_uint, _) = (1, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
            // SAFETY: it reads one integer.
            unsafe { (driver.set_pointer_attribute)((&raw const on).cast(), sync, self.range.start as u64) };
            let Some(export) = driver.export else { return CUDA_ERROR_NOT_SUPPORTED };
            // SAFETY: it writes one integer, and checks the range for itself.
            unsafe {
                export(&mut file, pages.start as u64, pages.len(), CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0)
            }
        };
        // SAFETY: the context is the memory's, which the caller keeps, or is retained above.
        let status = unsafe { driver.in_context(context, export) };
        // SAFETY: the driver has opened the descriptor for us.
        let file = (status == CUDA_SUCCESS).then(|| unsafe { OwnedFd::from_raw_fd(file) });
        Ok(file.map(|file| (file, (self.range.start - pages.start) as u64)))
    }
}
