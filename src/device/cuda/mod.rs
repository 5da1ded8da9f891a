//! Arenas as CUDA pinned memory, so that copies to and from their buffers overlap other work.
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

mod driver;
mod ffi;

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{self, NonNull};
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
/// It pins the arenas that are built after it is attached, any earlier ones that have memory of their own, and what
/// a [`RegistrationCache`](crate::RegistrationCache) holds. The driver knows pinned memory by its address, so the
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
pub struct Gpu {
    driver: &'static Driver,
    device: c_int,
    context: *mut c_void,
    name: String,
    pins_whole_heap: bool,
}

// SAFETY: the driver is thread-safe, and a context may be current on several threads at once.
unsafe impl Send for Gpu {}
// SAFETY: a shared `Gpu` only passes its context to the driver, which any number of threads may do at once.
unsafe impl Sync for Gpu {}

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
        Ok(Self { driver, device, context, name, pins_whole_heap: false })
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
        self.context
    }

    /// Makes a call in our context. This thread may have none, or one that it wants to keep.
    fn in_context(&self, call: impl FnOnce() -> c_uint) -> c_uint {
        // SAFETY: the context is retained.
        let pushed = unsafe { (self.driver.push_context)(self.context) };
        if pushed != CUDA_SUCCESS {
            return pushed;
        }
        // In any other mode, this call could spoil a graph that some thread is capturing.
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one integer.
        let mut exchange_mode = || unsafe { (self.driver.exchange_capture_mode)(&mut mode) };
        exchange_mode();
        let status = call();
        exchange_mode();
        // SAFETY: it writes one pointer.
        unsafe { (self.driver.pop_context)(&mut ptr::null_mut()) };
        status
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

    fn identity(&self) -> Option<u128> {
        Some(0)
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<((), Pinned)> {
        let (address, len) = (memory.as_ptr().expose_provenance(), memory.len());
        self.driver.check_process().map_err(io::Error::other)?;
        refuse_gpu_memory(address).map_err(io::Error::other)?;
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

impl Drop for Gpu {
    fn drop(&mut self) {
        if self.driver.process.is_current() {
            // SAFETY: `open` retained it.
            unsafe { (self.driver.release_context)(self.device) };
        }
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("name", &self.name).field("context", &self.context).finish()
    }
}

/// Fails for device and managed memory, whose pages come and go with no event that a cache could see.
/// Until a [`Gpu`] has been opened, this is one load and finds nothing.
pub(crate) fn refuse_gpu_memory(address: usize) -> Result<(), Error> {
    let (what, maker) = match Driver::started().map(|driver| driver.memory_kind(address)) {
        Some(MemoryKind::Device) => ("device", "cuMemAlloc"),
        Some(MemoryKind::Managed) => ("managed", "cuMemAllocManaged"),
        _ => return Ok(()),
    };
    let text = format_args!(
        "{address:#x} is CUDA {what} memory, as from {maker}, and only host memory can be registered. Copy it \
         to a buffer of an arena first."
    );
    Err(Error::new(ErrorKind::InvalidInput, text))
}
