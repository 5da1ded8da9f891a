//! A `struct fid_mr`, and the calls on one that libfabric's headers have inline.
//!
//! Each error is libfabric's number, made positive.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use super::ffi;
use crate::device::padded::Padded;

/// An open `struct fid_mr`.
#[derive(Debug)]
pub struct MemoryRegion(NonNull<ffi::FidMr>);

// SAFETY: a `Domain` accepts only modes in which any thread may close a region, or else closes it under its lock.
unsafe impl Send for MemoryRegion {}

fn check(status: c_int) -> Result<(), c_int> {
    if status == 0 { Ok(()) } else { Err(status.saturating_abs()) }
}

impl MemoryRegion {
    /// `fi_mr_reg`, or `fi_mr_regattr` on a provider that has only that.
    ///
    /// # Safety
    /// `domain` is open until the region has been closed. `memory` is mapped, the caller may grant `access` to it,
    /// and its key is used only while the same pages are there.
    pub(super) unsafe fn register(
        domain: NonNull<ffi::FidDomain>,
        memory: NonNull<[u8]>,
        access: u64,
        requested_key: u64,
    ) -> Result<Self, c_int> {
        // SAFETY: an open domain has this table.
        let calls = unsafe { &*domain.as_ref().mr };
        let (fid, mut region) = (domain.as_ptr().cast(), ptr::null_mut());
        let (start, len) = (memory.as_ptr().cast(), memory.len());
        // SAFETY: the domain is open, the memory is mapped, and the caller may grant `access` to it.
        let mut status = unsafe {
            (calls.reg)(fid, start, len, access, 0, requested_key, 0, &mut region, ptr::null_mut())
        };
        if status == -libc::ENOSYS {
            let range = libc::iovec { iov_base: start, iov_len: len };
            let mut request =
                Padded::new(ffi::MrAttr { mr_iov: &range, iov_count: 1, access, offset: 0, requested_key });
            // SAFETY: the domain and the memory are those just tried, and `range` outlives the call. Every later
            // field of the request is zero, which asks for plain host memory.
            status = unsafe { (calls.regattr)(fid, request.as_mut_ptr(), 0, &mut region) };
        }
        check(status)?;
        NonNull::new(region).map(Self).ok_or(libc::EIO)
    }

    /// `fi_mr_desc`, as an address whose provenance is exposed.
    pub(super) fn desc(&self) -> usize {
        // SAFETY: the region is open until `close` consumes `self`.
        unsafe { self.0.as_ref() }.mem_desc.expose_provenance()
    }

    /// `fi_mr_key`. Under `FI_MR_ENDPOINT` there may be none until the region has been enabled.
    pub(super) fn key(&self) -> u64 {
        // SAFETY: the region is open until `close` consumes `self`.
        unsafe { self.0.as_ref() }.key
    }

    /// `fi_mr_bind`
    ///
    /// # Safety
    /// `endpoint` is open until the region has been closed, and may be used on this thread.
    pub(super) unsafe fn bind(&self, endpoint: NonNull<ffi::Fid>) -> Result<(), c_int> {
        let fid = self.0.as_ptr().cast::<ffi::Fid>();
        // SAFETY: both are open.
        check(unsafe { ((*(*fid).ops).bind)(fid, endpoint.as_ptr(), 0) })
    }

    /// `fi_mr_enable`
    pub(super) fn enable(&self) -> Result<(), c_int> {
        let fid = self.0.as_ptr().cast::<ffi::Fid>();
        // SAFETY: it is open, and this command takes no argument.
        check(unsafe { ((*(*fid).ops).control)(fid, ffi::FI_ENABLE, ptr::null_mut()) })
    }

    /// `fi_close`
    pub(super) fn close(self) -> Result<(), c_int> {
        let fid = self.0.as_ptr().cast::<ffi::Fid>();
        // SAFETY: it is open, and this consumes it.
        check(unsafe { ((*(*fid).ops).close)(fid) })
    }
}
