//! InfiniBand, RoCE and iWARP devices, through libibverbs.
//!
//! Only the process that made a [`Verbs`] changes its kernel objects. A forked child shares them, and gets an error.

mod choice;
mod context;
mod domain;
pub(crate) mod ffi;
mod gid;
mod gpu_direct;
mod interfaces;
pub(crate) mod library;
mod list;
mod loopback;
mod numa;
#[cfg_attr(not(feature = "ibverbs"), expect(dead_code, reason = "that feature posts the other requests"))]
pub(crate) mod request;
mod self_test;
pub mod survey;
mod sysfs;
mod windows;

use std::ffi::{c_uint, c_void};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io};

#[cfg(feature = "ibverbs")]
pub(crate) use context::check;
use domain::{Domain, MemoryRegion};
#[cfg(feature = "cuda")]
pub use gpu_direct::Way;
use list::List;
use self_test::Bounds;
use windows::{OpenWindow, Windows};

use crate::device::{Access, Device, DmaBuf, Keys, Limits};
use crate::error::{Error, ErrorKind};
use crate::os::fork::NoFork;
use crate::os::notice;

/// A protection domain on an RDMA NIC.
///
/// `libibverbs.so.1` is loaded by the first call that needs it, so a program builds without the headers
/// and starts without the library. Clones share the domain, which lasts until the last one is dropped.
///
/// ```no_run
/// use rdma_heap::Verbs;
///
/// let device = Verbs::open("mlx5_0")?.with_relaxed_ordering()?;
/// assert!(!device.raw_pd().is_null()); // for ibv_create_qp
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone)]
pub struct Verbs {
    domain: Arc<Domain>,
    limits: Limits,
    /// Access flags that every registration gets.
    options: c_uint,
    windows: Option<Arc<Windows>>,
    /// Soft-RoCE and Soft-iWARP go through all their key numbers in turn.
    reuses_keys: bool,
}

/// What [`Verbs`] needs to undo a registration or to close a window.
#[derive(Debug)]
pub struct Registration(Undo);

#[derive(Debug)]
enum Undo {
    Region(MemoryRegion, Keys),
    Window(OpenWindow),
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
    /// assert_eq!(rdma_heap::stats().devices.len(), 1);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`open`](Self::open), for the devices that it tried.
    pub fn open_best() -> Result<Self, Error> {
        Self::new(Domain::allocate(choice::open_best(&List::new()?)?)?)
    }

    /// Opens the device that `ibv_devices` calls `name`, and makes a protection domain.
    ///
    /// ```
    /// // With or without a NIC, a wrong name gets an error that says what to change.
    /// let error = rdma_heap::Verbs::open("no_such_device").unwrap_err();
    /// assert!(matches!(error.kind(), rdma_heap::ErrorKind::NoDevice | rdma_heap::ErrorKind::NoLibrary));
    /// ```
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
    /// ```no_run
    /// use rdma_heap::Verbs;
    ///
    /// let owner = Verbs::open_best()?; // stands for another binding's domain
    /// let pd = owner.raw_pd();
    /// // SAFETY: the domain lives as long as its owner.
    /// let device = unsafe { Verbs::from_raw_pd(pd, owner) }?;
    /// assert_eq!(device.raw_pd(), pd);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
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
        // SAFETY: `pd` is not null, so it is a live domain until `owner` is dropped, and the result keeps `owner`.
        Self::new(unsafe { Domain::borrow(pd.cast(), Box::new(owner)) }?)
    }

    fn new(domain: Domain) -> Result<Self, Error> {
        if !library::kernel_copies_on_fork() {
            notice::once!(
                Other,
                "this kernel does not copy pinned pages on fork (Linux 5.12 does), so a fork can part the NIC \
                 from the parent's pages, or after ibv_fork_init leave the child without them. Start children \
                 with posix_spawn, or upgrade"
            );
        }
        let reuses_keys = !sysfs::is_software(&domain.context.name);
        Ok(Self {
            reuses_keys,
            limits: domain.context.limits()?,
            domain: Arc::new(domain),
            options: 0,
            windows: None,
        })
    }

    /// Lets the NIC reorder its writes to memory, which some PCIe hosts need to reach full bandwidth.
    ///
    /// Completions keep their meaning, but polling the last byte of a message no longer shows that the
    /// rest has arrived. A NIC without the feature ignores it, and the newest mlx5 devices register nothing without it.
    /// Call it before [`with_memory_windows`](Self::with_memory_windows), whose self-test registers memory.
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
        self.refuse_windows_on_demand()?;
        Ok(self)
    }

    /// Has [grants](crate::Attachment::grant) of heap memory use memory windows. Such a grant pins nothing
    /// and registers nothing: it is one work request on a queue pair of our own.
    ///
    /// A self-test first checks that the device enforces a window's bounds, its rights and its end.
    ///
    /// ```no_run
    /// use rdma_heap::Verbs;
    ///
    /// let plain = Verbs::open_best()?;
    /// let nic = rdma_heap::attach(plain.clone().with_memory_windows().unwrap_or(plain))?;
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if the device has no windows of type 1, or fails the self-test,
    /// as Soft-RoCE does. Also on iWARP, and with on-demand paging.
    pub fn with_memory_windows(self) -> Result<Self, Error> {
        self.with_windows(Bounds::Required)
    }

    /// Like [`with_memory_windows`](Self::with_memory_windows), but accepts a device that does not enforce a
    /// window's bounds. It is for tests on Soft-RoCE.
    ///
    /// # Errors
    /// Those of `with_memory_windows`, except that bounds are not tested.
    ///
    /// # Safety
    /// Peers stay inside the bytes that they are granted. Their keys may reach the heap around those.
    pub unsafe fn with_unbounded_memory_windows(self) -> Result<Self, Error> {
        self.with_windows(Bounds::Waived)
    }

    fn with_windows(mut self, bounds: Bounds) -> Result<Self, Error> {
        self.limits.has_windows = true;
        self.refuse_windows_on_demand()?;
        let _no_fork = NoFork::new();
        self.domain.check_process()?;
        self_test::run(&self.domain.context, self.options, bounds)?;
        if self.windows.is_none() {
            self.windows = Some(Arc::new(Windows::new(self.domain.clone(), Access::LOCAL_READ)?));
        }
        Ok(self)
    }

    fn refuse_windows_on_demand(&self) -> Result<(), Error> {
        const BOTH: &str =
            "memory windows are not supported together with on-demand paging; leave one option out";
        if self.limits.has_windows && !self.limits.pins {
            return Err(Error::fixed(ErrorKind::Unsupported, BOTH));
        }
        Ok(())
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
    type Registration = Registration;

    fn name(&self) -> &str {
        &self.domain.context.name
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn numa_node(&self) -> Option<u32> {
        sysfs::numa_node(self.name())
    }

    fn reusable_rkey(&self, keys: &Keys) -> Option<u64> {
        self.reuses_keys.then_some(keys.rkey.into())
    }

    fn identity(&self) -> Option<u128> {
        let options = self.options | if self.windows.is_some() { ffi::IBV_ACCESS_MW_BIND } else { 0 };
        Some(u128::from(options) << 64 | self.domain.raw.addr() as u128)
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Keys, Registration)> {
        // The kernel pins for writing whatever a window may be bound to, which read-only memory cannot be.
        let windows = self.windows.as_ref().filter(|_| access.contains(Access::LOCAL_WRITE));
        let flags = access.ibv_bits() | self.options | windows.map_or(0, |_| ffi::IBV_ACCESS_MW_BIND);
        // SAFETY: the memory is mapped, and the caller may grant `access`. `MW_BIND` alone gives peers nothing.
        let (keys, region) = unsafe { self.domain.register(memory, flags) }?;
        if let Some(windows) = windows {
            windows.add_region(keys, &region);
        }
        Ok((keys, Registration(Undo::Region(region, keys))))
    }

    unsafe fn register_device_memory(
        &self,
        memory: NonNull<[u8]>,
        dma_buf: Option<DmaBuf<'_>>,
        access: Access,
    ) -> io::Result<(Keys, Registration)> {
        // SAFETY: the caller's promises are this call's.
        let (keys, registration, _) = unsafe { self.register_either_way(memory, dma_buf, access) }?;
        Ok((keys, registration))
    }

    unsafe fn open_window(
        &self,
        key: Keys,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Keys, Registration)> {
        let windows = self.windows.as_ref().ok_or(io::ErrorKind::Unsupported)?;
        self.domain.check_process().map_err(io::Error::other)?;
        // SAFETY: the caller keeps the registration until the window is closed, and may grant `access`.
        let (rkey, window) = unsafe { windows.open(key, memory, access) }?;
        Ok((Keys { rkey, ..key }, Registration(Undo::Window(window))))
    }

    unsafe fn deregister(&self, Registration(undo): Registration) -> io::Result<()> {
        // In a child, the calls would succeed, and take the region or the window from the parent.
        self.domain.check_process().map_err(io::Error::other)?;
        match undo {
            Undo::Region(region, keys) => {
                if let Some(windows) = &self.windows {
                    windows.remove_region(keys);
                }
                self.domain.deregister(region)
            }
            Undo::Window(window) => self.windows.as_ref().ok_or(io::ErrorKind::InvalidInput)?.close(window),
        }
    }
}

impl fmt::Debug for Verbs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Verbs")
            .field("name", &self.name())
            .field("pd", &self.domain.raw)
            .field("relaxed_ordering", &(self.options & ffi::IBV_ACCESS_RELAXED_ORDERING != 0))
            .field("on_demand_paging", &!self.limits.pins)
            .field("memory_windows", &self.limits.has_windows)
            .finish()
    }
}

/// Whether the device that `ibv_devices` calls `name` is iWARP.
#[cfg(feature = "libfabric")]
pub(super) fn is_iwarp(name: &str) -> bool {
    List::new().is_ok_and(|list| list.is_iwarp(name))
}

/// The error for a failure of which we know no cause. `action` is words that can follow "could not".
pub(crate) fn refused(device: &str, action: &str, error: &io::Error) -> Error {
    let message =
        format_args!("{device} could not {action}: {error}. The kernel's log (`dmesg`) may say why");
    let kind = if is_unsupported(error) { ErrorKind::Unsupported } else { ErrorKind::Device };
    Error::new(kind, message).with_errno(error.raw_os_error())
}

/// Whether this is how libibverbs says that a provider lacks a call. Old releases gave `ENOSYS`.
fn is_unsupported(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSYS))
}

/// The error for a device on which memory windows cannot be used.
fn without_windows(name: &str, problem: impl fmt::Display) -> Error {
    let text =
        format_args!("{name} {problem}. Leave the option out, and each grant gets a registration instead");
    Error::new(ErrorKind::Unsupported, text)
}
