//! A protection domain, ours or the caller's, and the memory regions in it.
//!
//! The domain is released only by the process that made this value, and only with no region of ours
//! left in it.

use std::ffi::c_uint;
use std::io;
use std::mem::ManuallyDrop;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::context::{Context, check, made};
use super::library::Library;
use super::{ffi, refused};
use crate::os::fork::Process;
use crate::{Error, ErrorKind, Keys};

pub(super) struct Domain {
    pub(super) context: ManuallyDrop<Context>,
    pub(super) raw: *mut ffi::Pd,
    /// What keeps a domain of the caller's alive. It is only ever dropped.
    owner: Option<AssertUnwindSafe<Box<dyn Send>>>,
    regions: AtomicUsize,
    process: Process,
}

// SAFETY: libibverbs is thread-safe, and the owner is `Send`.
unsafe impl Send for Domain {}
// SAFETY: as above, and a shared reference never reaches the owner.
unsafe impl Sync for Domain {}

/// An `ibv_mr`.
#[derive(Debug)]
pub(super) struct MemoryRegion(pub(super) *mut ffi::Mr);

// SAFETY: any thread may deregister it.
unsafe impl Send for MemoryRegion {}

impl Domain {
    pub(super) fn allocate(context: Context) -> Result<Self, Error> {
        // SAFETY: the context is open.
        let raw = made(unsafe { (context.library.alloc_pd)(context.raw) })
            .map_err(|error| refused(&context.name, "make a protection domain", &error))?;
        Ok(Self::new(context, raw, None))
    }

    /// # Safety
    /// `raw` is a live domain until `owner` is dropped.
    pub(super) unsafe fn borrow(raw: *mut ffi::Pd, owner: Box<dyn Send>) -> Result<Self, Error> {
        let library = Library::get()?;
        // SAFETY: a live domain keeps its context open.
        Ok(Self::new(unsafe { Context::borrow(library, (*raw).context) }, raw, Some(owner)))
    }

    fn new(context: Context, raw: *mut ffi::Pd, owner: Option<Box<dyn Send>>) -> Self {
        let (context, owner) = (ManuallyDrop::new(context), owner.map(AssertUnwindSafe));
        Self { context, raw, owner, regions: AtomicUsize::new(0), process: Process::current() }
    }

    /// Fails in a forked child.
    pub(super) fn check_process(&self) -> Result<(), Error> {
        const FORKED: &str = "this device belongs to the parent of this forked process. Open it again.";
        if self.process.is_current() { Ok(()) } else { Err(Error::fixed(ErrorKind::Forked, FORKED)) }
    }

    /// # Safety
    /// As for [`Device::register`](crate::Device::register).
    pub(super) unsafe fn register(
        &self,
        memory: NonNull<[u8]>,
        flags: c_uint,
    ) -> io::Result<(Keys, MemoryRegion)> {
        // The kernel would keep the child's region, pinned, in the parent's domain.
        self.check_process().map_err(io::Error::other)?;
        let (library, start) = (self.context.library, memory.as_ptr().cast::<std::ffi::c_void>());
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let region = made(unsafe {
            // Only the newer call takes optional flags, such as relaxed ordering.
            match library.reg_mr_iova2 {
                Some(register) => register(self.raw, start, memory.len(), start.addr() as u64, flags),
                None => (library.reg_mr)(self.raw, start, memory.len(), flags),
            }
        })?;
        self.regions.fetch_add(1, Relaxed);
        // SAFETY: the library has just filled it in.
        let keys = unsafe { Keys { lkey: (*region).lkey, rkey: (*region).rkey } };
        Ok((keys, MemoryRegion(region)))
    }

    /// Only for the process that made the domain.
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
        // SAFETY: with no owner the domain is ours. The call fails if the caller still has queue pairs
        // in it, and then the context must stay open under them.
        if owner.is_some() || unsafe { (self.context.library.dealloc_pd)(self.raw) } == 0 {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.context) };
        }
    }
}
