//! InfiniBand, RoCE and iWARP devices, through libibverbs.

mod choice;
mod context;
mod domain;
pub(crate) mod ffi;
mod gid;
mod interfaces;
mod library;
mod list;
mod numa;
pub mod survey;
mod sysfs;

use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

#[cfg(feature = "ibverbs")]
pub(crate) use context::check;
use domain::{Domain, MemoryRegion};
use list::List;

use crate::os::notice;
use crate::{Access, Device, Error, ErrorKind, Keys, Limits};

/// A protection domain on an RDMA NIC.
///
/// `libibverbs.so.1` is loaded by the first call that needs it, so a program builds without the headers
/// and starts without the library. Clones share the domain, which lasts until the last one is dropped.
///
/// ```no_run
/// use rdma_heap::Verbs;
///
/// let device = Verbs::open("mlx5_0")?.with_relaxed_ordering()?;
/// let pd = device.raw_pd(); // for ibv_create_qp
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone)]
pub struct Verbs {
    domain: Arc<Domain>,
    limits: Limits,
    /// Access flags that every registration gets.
    options: c_uint,
}

impl Verbs {
    /// Opens the best device for this thread that has a port up, and makes a protection domain.
    ///
    /// Hardware comes before software devices, then the NUMA node nearest to the CPUs that the thread may run
    /// on, then the fastest link, and then the name. In a container, a NIC on which it has an address
    /// comes before one on which only the host has.
    ///
    /// `RDMA_HEAP_DEVICE` overrides the choice, and `rdma-heap doctor` shows it with its reason. Whether peers
    /// can be reached from the device is not considered.
    ///
    /// ```no_run
    /// let nic = rdma_heap::attach(rdma_heap::Verbs::open_best()?)?;
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn open_best() -> Result<Self, Error> {
        Self::new(Domain::allocate(choice::open_best(&List::new()?)?)?)
    }

    /// Opens the device that `RDMA_HEAP_DEVICE` names, or else the first that has a port up, and makes a
    /// protection domain. Shorter names come first, so `rxe0` comes before `mlx5_0`: most programs want
    /// [`open_best`](Self::open_best).
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn open_default() -> Result<Self, Error> {
        Self::new(Domain::allocate(choice::open_default(&List::new()?)?)?)
    }

    /// Opens the device that `ibv_devices` calls `name`, and makes a protection domain.
    ///
    /// # Errors
    /// [`NoLibrary`](ErrorKind::NoLibrary), [`NoProvider`](ErrorKind::NoProvider),
    /// [`NoDevice`](ErrorKind::NoDevice) (which lists the real names, if there are any),
    /// [`PermissionDenied`](ErrorKind::PermissionDenied) or [`PortDown`](ErrorKind::PortDown), each with
    /// what to change.
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::new(Domain::allocate(List::new()?.open_active(name)?)?)
    }

    /// Uses a `struct ibv_pd *` of the caller's, from any verbs binding or from librdmacm.
    ///
    /// `owner` is whatever keeps the domain alive, such as an `Arc` of the binding's own type. It is
    /// dropped after the last registration has been undone, on any thread, and never in a forked child.
    ///
    /// # Errors
    /// If `pd` is null, or the device does not answer.
    ///
    /// # Safety
    /// `pd` is null, or a domain made by the shared `libibverbs.so.1` that lives until `owner` is dropped.
    pub unsafe fn from_raw_pd(pd: *mut c_void, owner: impl Send + 'static) -> Result<Self, Error> {
        if pd.is_null() {
            let message = "the protection domain is null; check the result of ibv_alloc_pd";
            return Err(Error::fixed(ErrorKind::InvalidInput, message));
        }
        // SAFETY: the caller's promise.
        Self::new(unsafe { Domain::borrow(pd.cast(), Box::new(owner)) }?)
    }

    fn new(domain: Domain) -> Result<Self, Error> {
        if !domain.context.library.kernel_copies_on_fork() {
            notice::once!(
                Other,
                "this kernel does not copy pinned pages on fork (Linux 5.12 does), so after a fork the NIC \
                 may use pages that the parent no longer sees. Start children with posix_spawn, or upgrade"
            );
        }
        Ok(Self { limits: domain.context.limits()?, domain: Arc::new(domain), options: 0 })
    }

    /// Lets the NIC reorder its writes to memory, which some PCIe hosts need to reach full bandwidth.
    ///
    /// Completions keep their meaning, but polling the last byte of a message no longer shows that the
    /// rest has arrived. A NIC without the feature ignores it.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if libibverbs is too old to pass the flag on.
    pub fn with_relaxed_ordering(mut self) -> Result<Self, Error> {
        if self.domain.context.library.reg_mr_iova2.is_none() {
            let message = "this libibverbs is too old for relaxed ordering; install rdma-core 28 or later";
            return Err(Error::fixed(ErrorKind::Unsupported, message));
        }
        self.options |= ffi::IBV_ACCESS_RELAXED_ORDERING;
        Ok(self)
    }

    /// Registers without pinning: the NIC faults pages in as it touches them.
    ///
    /// Nothing then counts against `ulimit -l`, and the first transfer through each page is slow.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if the device or its driver cannot.
    pub fn with_on_demand_paging(mut self) -> Result<Self, Error> {
        if !self.domain.context.pages_on_demand() {
            let message = format_args!(
                "{} has no on-demand paging (see general_odp_caps in `ibv_devinfo -v`); leave the option out \
                 to pin the memory instead",
                self.name()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.options |= ffi::IBV_ACCESS_ON_DEMAND;
        self.limits.pins = false;
        Ok(self)
    }

    /// The `struct ibv_pd *`, in which to make queue pairs. It is valid while `self` or a clone lives.
    pub fn raw_pd(&self) -> *mut c_void {
        self.domain.raw.cast()
    }

    /// The `struct ibv_context *`, in which to make completion queues. It is valid as long as the domain.
    pub fn raw_context(&self) -> *mut c_void {
        self.domain.context.raw.cast()
    }
}

impl Device for Verbs {
    type Key = Keys;
    type Registration = MemoryRegion;

    fn name(&self) -> &str {
        &self.domain.context.name
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn identity(&self) -> Option<u128> {
        Some(u128::from(self.options) << 64 | self.domain.raw.addr() as u128)
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Keys, MemoryRegion)> {
        // SAFETY: the caller's promise.
        unsafe { self.domain.register(memory, access.ibv_bits() | self.options) }
    }

    unsafe fn deregister(&self, region: MemoryRegion) -> io::Result<()> {
        self.domain.deregister(region)
    }
}

impl fmt::Debug for Verbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verbs")
            .field("name", &self.name())
            .field("pd", &self.domain.raw)
            .field("relaxed_ordering", &(self.options & ffi::IBV_ACCESS_RELAXED_ORDERING != 0))
            .field("on_demand_paging", &!self.limits.pins)
            .finish()
    }
}

/// A failure for which we know no cause.
pub(crate) fn refused(device: &str, action: &str, error: &io::Error) -> Error {
    let message =
        format_args!("{device} could not {action}: {error}. The kernel's log (`dmesg`) may say why");
    Error::new(ErrorKind::Device, message).with_errno(error.raw_os_error())
}
