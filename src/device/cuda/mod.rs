//! Arenas as CUDA pinned memory, so that copies to and from their buffers overlap other work. For a GPU's own memory,
//! see [`GpuArena`](crate::GpuArena).
//!
//! The driver is loaded at run time, so this builds without the toolkit and works beside any binding.
//!
//! ```no_run
//! use rdma_heap::{Arena, cuda::Gpu};
//!
//! let gpu = rdma_heap::attach(Gpu::open(0)?)?;
//! let batches = Arena::builder().build()?;
//! let batch = batches.alloc_zeroed(1 << 28)?; // pinned: ready for cuMemcpyHtoDAsync
//! assert!(gpu.try_locate(&batch).is_ok());
//! # Ok::<(), rdma_heap::Error>(())
//! ```
//!
//! An "async" copy has finished with pageable memory when it returns, and safe bindings and NVIDIA's own libraries
//! rely on that. From pinned memory it has not. So nothing is pinned that the program did not ask to be.

pub(crate) mod driver;
pub(crate) mod ffi;
pub(crate) mod foreign;

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::{fmt, io};

use crate::device::{Access, Device, Limits};
use crate::error::{Error, ErrorKind};
use crate::size::Size;
use driver::{Driver, MemoryKind};
use ffi::*;

/// A GPU's primary context, which is the one that the CUDA runtime and most bindings use.
///
/// Memory is pinned for every context and every GPU of the process, so attach just one: attaching
/// another shares the first one's registrations. No thread's current context is changed.
///
/// It pins arenas, and what a [`RegistrationCache`](crate::RegistrationCache) holds. Only a local arena that was built
/// earlier in a heap with an initial size or a limit is left out, since it shares that heap's memory.
///
/// The driver knows pinned memory by its address, so the
/// key is `()`.
///
/// ```no_run
/// use rdma_heap::{Device, cuda::Gpu};
///
/// let gpu = Gpu::open(0)?;
/// assert_eq!(gpu.name(), "cuda:0");
/// assert!(!gpu.raw_context().is_null());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone)]
pub struct Gpu {
    driver: &'static Driver,
    context: Arc<Primary>,
    ordinal: usize,
    name: Arc<str>,
    pins_whole_heap: bool,
}

/// Keeps a primary context retained.
struct Primary {
    device: c_int,
    raw: *mut c_void,
}

// SAFETY: the driver is thread-safe, and a context may be current on several threads at once.
unsafe impl Send for Primary {}
// SAFETY: a shared context is only passed to the driver, which any number of threads may do at once.
unsafe impl Sync for Primary {}

/// A range that a [`Gpu`] has pinned.
#[derive(Debug)]
pub struct Pinned(usize);

impl Gpu {
    /// Opens the GPU that CUDA numbers `ordinal`, counting from 0.
    ///
    /// # Errors
    /// [`NoLibrary`](ErrorKind::NoLibrary) without a driver, [`NoDevice`](ErrorKind::NoDevice) without
    /// that GPU, and [`Unsupported`](ErrorKind::Unsupported) if it cannot pin memory that it did not allocate.
    pub fn open(ordinal: usize) -> Result<Self, Error> {
        let driver = Driver::get()?;
        let (name, mut count, mut device, mut supported) = (format!("cuda:{ordinal}"), 0, 0, 0);
        // SAFETY: it writes one integer.
        driver.check("cuDeviceGetCount", unsafe { (driver.device_count)(&mut count) })?;
        if ordinal >= count as usize {
            let text = format_args!(
                "there is no {name}: the driver sees {count}, numbered from 0. Check CUDA_VISIBLE_DEVICES."
            );
            return Err(Error::new(ErrorKind::NoDevice, text));
        }
        // SAFETY: each writes one integer.
        unsafe {
            driver.check("cuDeviceGet", (driver.device)(&mut device, ordinal as c_int))?;
            let attribute = CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED;
            driver.check(
                "cuDeviceGetAttribute",
                (driver.device_attribute)(&mut supported, attribute, device),
            )?;
        }
        if supported == 0 {
            let text = format_args!(
                "{name} does not support cuMemHostRegister. Stage through cuMemHostAlloc instead."
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let mut context = ptr::null_mut();
        // SAFETY: it writes one pointer.
        driver.check("cuDevicePrimaryCtxRetain", unsafe { (driver.retain_context)(&mut context, device) })?;
        let context = Arc::new(Primary { device, raw: context });
        Ok(Self { driver, context, ordinal, name: name.into(), pins_whole_heap: false })
    }

    /// Pins the heap as a NIC would: the first region at once, and any other block, with its neighbours, when it is
    /// [located](crate::Attachment::locate). Any `Vec` in the process may then be pinned.
    ///
    /// ```no_run
    /// # #[global_allocator]
    /// # static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
    /// # fn main() -> Result<(), rdma_heap::Error> {
    /// // SAFETY: this program waits for each copy before it touches or frees the host's side.
    /// let gpu = rdma_heap::attach(unsafe { rdma_heap::cuda::Gpu::open(0)?.with_whole_heap() })?;
    /// gpu.locate(&vec![0f32; 1 << 26])?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    /// All code in the process waits for an asynchronous copy before it reads, changes or frees the host memory.
    /// `cudarc`'s safe copies of slices do not.
    #[must_use]
    pub unsafe fn with_whole_heap(mut self) -> Self {
        self.pins_whole_heap = true;
        self
    }

    /// The `CUcontext`. It is valid while `self` lives.
    pub fn raw_context(&self) -> *mut c_void {
        self.context.raw
    }

    /// The number that it was opened by.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The `CUdevice`.
    pub(crate) fn raw_device(&self) -> c_int {
        self.context.device
    }

    pub(crate) fn driver(&self) -> &'static Driver {
        self.driver
    }

    /// Makes a call in our context.
    pub(crate) fn in_context(&self, call: impl FnOnce() -> c_uint) -> c_uint {
        // SAFETY: the context is retained.
        unsafe { self.driver.in_context(self.context.raw, call) }
    }

    /// Makes the call of this name in our context, and turns its failure into an error.
    pub(crate) fn call(&self, name: &str, call: impl FnOnce() -> c_uint) -> Result<(), Error> {
        self.driver.check(name, self.in_context(call))
    }

    /// Its folder in `/sys/bus/pci/devices`.
    pub(crate) fn bus_id(&self) -> Result<String, Error> {
        let mut name = [0u8; 32];
        // SAFETY: there is room for what it writes, and for a terminator after that.
        let status = unsafe { (self.driver.bus_id)(name.as_mut_ptr().cast(), 31, self.context.device) };
        self.driver.check("cuDeviceGetPCIBusId", status)?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().to_lowercase())
    }

    /// The bytes that it has free, and in all.
    pub(crate) fn memory(&self) -> Result<(usize, usize), Error> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        self.call("cuMemGetInfo", || unsafe { (self.driver.memory)(&mut free, &mut total) })?;
        Ok((free, total))
    }

    /// Explains why the driver would not pin a range.
    fn refusal(&self, status: c_uint, address: usize, len: usize) -> Error {
        let pinned = self.driver.memory_kind(address) == MemoryKind::Pinned;
        let (kind, advice) = match status {
            _ if pinned || status == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED => (
                ErrorKind::InvalidInput,
                "Some of it is pinned already, and CUDA pins a byte only once. Use it as it is, or release \
                 whatever pinned it first.",
            ),
            CUDA_ERROR_OUT_OF_MEMORY => (
                ErrorKind::OutOfMemory,
                "The machine or the driver can pin no more. Lower arenas' reserves, or free pinned memory.",
            ),
            CUDA_ERROR_INVALID_VALUE => (
                ErrorKind::InvalidInput,
                "The memory must be mapped, and writable unless the GPU only reads it and supports \
                 CU_MEMHOSTREGISTER_READ_ONLY.",
            ),
            _ => (ErrorKind::Device, "`nvidia-smi` and `dmesg` may say why."),
        };
        let (name, size, cause) = (&self.name, Size(len), self.driver.name(status));
        Error::new(kind, format_args!("{name} cannot pin the {size} at {address:#x}: {cause}. {advice}"))
            .with_errno((status == CUDA_ERROR_OUT_OF_MEMORY).then_some(libc::ENOMEM))
    }
}

impl Device for Gpu {
    type Key = ();
    type Registration = Pinned;

    fn name(&self) -> &str {
        &self.name
    }

    fn limits(&self) -> Limits {
        // Unpinning synchronises the GPU, and at a moment of our choosing that can hang a collective.
        Limits {
            keyed: false,
            releases_in_background: false,
            arenas_only: !self.pins_whole_heap,
            may_use_libibverbs: false,
            ..Limits::new()
        }
    }

    fn numa_node(&self) -> Option<u32> {
        let file = format!("/sys/bus/pci/devices/{}/numa_node", self.bus_id().ok()?);
        std::fs::read_to_string(file).ok()?.trim().parse().ok()
    }

    fn identity(&self) -> Option<u128> {
        Some(0)
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<((), Pinned)> {
        let (address, len) = (memory.as_ptr().expose_provenance(), memory.len());
        self.driver.check_process().map_err(io::Error::other)?;
        let register = |flags| {
            let flags = flags | CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
            // SAFETY: the range is mapped, as `Device::register` requires, and `in_context` gives the call the
            // context that it needs.
            self.in_context(|| unsafe { (self.driver.register)(memory.as_ptr().cast(), len, flags) })
        };
        let status = if access.contains(Access::LOCAL_WRITE) {
            register(0)
        } else {
            // A read-only mapping needs the flag, which not every GPU has.
            match register(CU_MEMHOSTREGISTER_READ_ONLY) {
                CUDA_ERROR_NOT_SUPPORTED => register(0),
                status => status,
            }
        };
        match status {
            CUDA_SUCCESS => Ok(((), Pinned(address))),
            status => Err(io::Error::other(self.refusal(status, address, len))),
        }
    }

    unsafe fn deregister(&self, Pinned(address): Pinned) -> io::Result<()> {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: a `Pinned` is the start of a range that `register` pinned, and this consumes it.
        match self.in_context(|| unsafe { (self.driver.unregister)(start) }) {
            // The process is exiting, or the program has reset the GPU. Either has unpinned everything.
            CUDA_ERROR_DEINITIALIZED | CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED => Ok(()),
            status => self.driver.check("cuMemHostUnregister", status).map_err(io::Error::other),
        }
    }
}

impl Drop for Primary {
    fn drop(&mut self) {
        if let Some(driver) = Driver::started() {
            // SAFETY: `open` retained it.
            unsafe { (driver.release_context)(self.device) };
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("name", &self.name).field("context", &self.context.raw).finish()
    }
}

/// Waits for all that is queued in the primary context of every GPU that has one. It is for a buffer that
/// streams may be using of which you know nothing.
///
/// # Errors
/// If any of that work has failed, or a stream is being captured.
pub fn synchronize_all() -> Result<(), Error> {
    // SAFETY: it takes nothing but the current context.
    let wait = |gpu: &Gpu| gpu.call("cuCtxSynchronize", || unsafe { (gpu.driver.wait_for_context)() });
    in_use()?.iter().try_for_each(wait)
}

/// The GPUs that have a primary context.
pub(crate) fn in_use() -> Result<Vec<Gpu>, Error> {
    let (driver, mut count, mut gpus) = (Driver::get()?, 0, Vec::new());
    // SAFETY: it writes one integer.
    driver.check("cuDeviceGetCount", unsafe { (driver.device_count)(&mut count) })?;
    for ordinal in 0..count {
        let (mut device, mut flags, mut is_active) = (0, 0, 0);
        // SAFETY: each writes the integers that it is given.
        unsafe {
            driver.check("cuDeviceGet", (driver.device)(&mut device, ordinal))?;
            driver.check(
                "cuDevicePrimaryCtxGetState",
                (driver.context_state)(device, &mut flags, &mut is_active),
            )?;
        }
        if is_active != 0 {
            gpus.push(Gpu::open(ordinal as usize)?);
        }
    }
    Ok(gpus)
}
