//! A protection domain, ours or the caller's, and the memory regions in it.
//!
//! The domain is released only by the process that made this value, and only with no region of ours
//! left in it.

use std::ffi::c_uint;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::context::{Context, check, check_pointer};
use super::library::Library;
use super::{ffi, refused};
use crate::device::{DmaBuf, Keys};
use crate::error::{Error, ErrorKind};
use crate::os::fork::Process;

pub(super) struct Domain {
    pub(super) context: ManuallyDrop<Context>,
    pub(super) raw: *mut ffi::Pd,
    /// What keeps a domain of the caller's alive. It is only ever dropped.
    owner: Option<AssertUnwindSafe<Box<dyn Send>>>,
    /// How many of ours are registered. Relaxed: only `drop` reads it, when no other thread has the domain.
    regions: AtomicUsize,
    /// It has registered something with strict ordering. Relaxed: it only spares a probe.
    takes_strict_ordering: AtomicBool,
    process: Process,
}

// SAFETY: libibverbs is thread-safe, and the owner is `Send`.
unsafe impl Send for Domain {}
// SAFETY: libibverbs locks a domain for itself, and a shared reference never reaches the owner.
unsafe impl Sync for Domain {}

/// An `ibv_mr`.
#[derive(Debug)]
pub(super) struct MemoryRegion(pub(super) *mut ffi::Mr);

// SAFETY: any thread may deregister it.
unsafe impl Send for MemoryRegion {}

impl Domain {
    /// Makes a protection domain of our own.
    pub(super) fn allocate(context: Context) -> Result<Self, Error> {
        // SAFETY: the context is open.
        let raw = check_pointer(unsafe { (context.library.alloc_pd)(context.raw) })
            .map_err(|error| refused(&context.name, "make a protection domain", &error))?;
        Ok(Self::new(context, raw, None))
    }

    /// Uses a domain of the caller's.
    ///
    /// # Safety
    /// `raw` is a live domain until `owner` is dropped.
    pub(super) unsafe fn borrow(raw: *mut ffi::Pd, owner: Box<dyn Send>) -> Result<Self, Error> {
        let library = Library::get()?;
        // SAFETY: a live domain keeps its context open.
        Ok(Self::new(unsafe { Context::borrow(library, (*raw).context) }, raw, Some(owner)))
    }

    fn new(context: Context, raw: *mut ffi::Pd, owner: Option<Box<dyn Send>>) -> Self {
        let (context, owner) = (ManuallyDrop::new(context), owner.map(AssertUnwindSafe));
        let (regions, takes_strict_ordering) = Default::default();
        Self { context, raw, owner, regions, takes_strict_ordering, process: Process::current() }
    }

    /// Fails in a forked child.
    pub(super) fn check_process(&self) -> Result<(), Error> {
        const FORKED: &str = "this device belongs to the parent of this forked process. Open it again.";
        if self.process.is_current() { Ok(()) } else { Err(Error::fixed(ErrorKind::Forked, FORKED)) }
    }

    /// `ibv_reg_mr`.
    ///
    /// # Safety
    /// `memory` is mapped, and the caller may grant the rights in `flags` to it. Its keys are used only while the
    /// same pages are there.
    pub(super) unsafe fn register(
        &self,
        memory: NonNull<[u8]>,
        flags: c_uint,
    ) -> io::Result<(Keys, MemoryRegion)> {
        // The kernel would keep the child's region, pinned, in the parent's domain.
        self.check_process().map_err(io::Error::other)?;
        // SAFETY: the memory is mapped, and the caller may grant these rights to it.
        let region = unsafe { self.reg_mr(memory, flags) }.map_err(|error| self.explain(error, flags))?;
        // SAFETY: the library has just made it.
        Ok(unsafe { self.count(region, flags) })
    }

    /// `ibv_reg_dmabuf_mr`, for a region whose addresses are those of `memory`. Only the process that made the domain
    /// may call it.
    ///
    /// # Safety
    /// The caller may grant the rights in `flags` to that much of the dma-buf.
    pub(super) unsafe fn register_dma_buf(
        &self,
        memory: NonNull<[u8]>,
        DmaBuf { fd, offset }: DmaBuf<'_>,
        flags: c_uint,
    ) -> io::Result<(Keys, MemoryRegion)> {
        let register = self.context.library.reg_dmabuf_mr.ok_or(io::Error::other("libibverbs is too old"))?;
        let address = memory.addr().get() as u64;
        // SAFETY: the domain is alive, and the caller may grant these rights. A region is one that was just made.
        unsafe {
            let region =
                check_pointer(register(self.raw, offset, memory.len(), address, fd.as_raw_fd(), flags))?;
            Ok(self.count(region, flags))
        }
    }

    /// Takes over a new region.
    ///
    /// # Safety
    /// The library has just made it, in this domain.
    unsafe fn count(&self, region: *mut ffi::Mr, flags: c_uint) -> (Keys, MemoryRegion) {
        self.regions.fetch_add(1, Relaxed);
        self.takes_strict_ordering.fetch_or(flags & ffi::IBV_ACCESS_RELAXED_ORDERING == 0, Relaxed);
        // SAFETY: the library has filled it in.
        (unsafe { Keys { lkey: (*region).lkey, rkey: (*region).rkey } }, MemoryRegion(region))
    }

    /// The library's call alone.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn reg_mr(&self, memory: NonNull<[u8]>, flags: c_uint) -> io::Result<*mut ffi::Mr> {
        let (library, start) = (self.context.library, memory.as_ptr().cast::<std::ffi::c_void>());
        // SAFETY: the domain is alive, the memory is mapped, and the caller may grant these rights to it.
        check_pointer(unsafe {
            // Only the newer call takes optional flags, such as relaxed ordering.
            match library.reg_mr_iova2 {
                Some(register) => register(self.raw, start, memory.len(), start.addr() as u64, flags),
                None => (library.reg_mr)(self.raw, start, memory.len(), flags),
            }
        })
    }

    /// Names the cause of a refusal, if that is a device that takes only relaxed ordering. No attribute says so, and
    /// the errno depends on whether the kernel or the firmware objects. So this tries a page each way.
    fn explain(&self, error: io::Error, flags: c_uint) -> io::Error {
        let takes = |flags| {
            let Ok(page) = memmap2::MmapMut::map_anon(1) else { return false };
            // SAFETY: the page is ours, the device may only read it, and no transfer is given its key.
            let region = unsafe { self.reg_mr(NonNull::from(&page[..]), flags) };
            // SAFETY: it has just been made.
            region.map(|region| unsafe { (self.context.library.dereg_mr)(region) }).is_ok()
        };
        let could_be =
            matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL | libc::EREMOTEIO))
                && flags & ffi::IBV_ACCESS_RELAXED_ORDERING == 0;
        if !could_be
            || self.takes_strict_ordering.load(Relaxed)
            || takes(0)
            || !takes(ffi::IBV_ACCESS_RELAXED_ORDERING)
        {
            return error;
        }
        let text = format_args!(
            "{} registers memory only with relaxed ordering, under which a message's last byte may arrive before \
             the rest. If the program waits for completions, ask for it first: `Verbs::with_relaxed_ordering`, \
             RDMA_HEAP_ATTACH_RELAXED_ORDERING in C, or --relaxed-ordering for doctor and bw",
            self.context.name
        );
        Error::new(ErrorKind::Unsupported, text).with_raw_os_error(libc::EOPNOTSUPP).into()
    }

    /// `ibv_dereg_mr`. Only the process that made the domain may call it.
    pub(super) fn deregister(&self, region: MemoryRegion) -> io::Result<()> {
        // SAFETY: the region is alive, since a domain outlasts its regions, and we consume it.
        check(unsafe { (self.context.library.dereg_mr)(region.0) })?;
        self.regions.fetch_sub(1, Relaxed);
        Ok(())
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        let owner = self.owner.take();
        if !self.process.is_current() || *self.regions.get_mut() != 0 {
            return std::mem::forget(owner);
        }
        if owner.is_none() {
            // SAFETY: with no owner the domain is ours, and no region of ours is left in it.
            let status = unsafe { (self.context.library.dealloc_pd)(self.raw) };
            if status != 0 {
                // The caller still has queue pairs in it, and the context must stay open under them.
                return;
            }
        }
        // SAFETY: only this drops the context, and nothing uses it afterwards.
        unsafe { ManuallyDrop::drop(&mut self.context) };
    }
}
