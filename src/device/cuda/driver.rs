//! The CUDA driver, `libcuda.so.1`, loaded and started when a GPU is first opened.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{fmt, ptr};

use super::ffi::*;
use crate::device::loader::Loader;
use crate::error::{Error, ErrorKind};
use crate::os::fork::Process;

const FILE: &CStr = c"libcuda.so.1";

/// A `CUresult`.
type Status = c_uint;

pub(crate) struct Driver {
    pub(crate) device_count: unsafe extern "C" fn(*mut c_int) -> Status,
    pub(crate) device: unsafe extern "C" fn(*mut c_int, c_int) -> Status,
    pub(crate) device_attribute: unsafe extern "C" fn(*mut c_int, c_uint, c_int) -> Status,
    pub(crate) retain_context: unsafe extern "C" fn(*mut *mut c_void, c_int) -> Status,
    pub(crate) release_context: unsafe extern "C" fn(c_int) -> Status,
    pub(crate) push_context: unsafe extern "C" fn(*mut c_void) -> Status,
    pub(crate) pop_context: unsafe extern "C" fn(*mut *mut c_void) -> Status,
    pub(crate) exchange_capture_mode: unsafe extern "C" fn(*mut c_uint) -> Status,
    pub(crate) register: unsafe extern "C" fn(*mut c_void, usize, c_uint) -> Status,
    pub(crate) unregister: unsafe extern "C" fn(*mut c_void) -> Status,
    pub(crate) context_state: unsafe extern "C" fn(c_int, *mut c_uint, *mut c_int) -> Status,
    pub(crate) wait_for_context: unsafe extern "C" fn() -> Status,
    pub(crate) bus_id: unsafe extern "C" fn(*mut c_char, c_int, c_int) -> Status,
    pub(crate) memory: unsafe extern "C" fn(*mut usize, *mut usize) -> Status,
    pub(crate) alloc: unsafe extern "C" fn(*mut u64, usize) -> Status,
    pub(crate) free: unsafe extern "C" fn(u64) -> Status,
    pub(crate) set_bytes: unsafe extern "C" fn(u64, u8, usize, *mut c_void) -> Status,
    pub(crate) create_stream: unsafe extern "C" fn(*mut *mut c_void, c_uint) -> Status,
    pub(crate) destroy_stream: unsafe extern "C" fn(*mut c_void) -> Status,
    pub(crate) pointer_attribute: unsafe extern "C" fn(*mut c_void, c_uint, u64) -> Status,
    pub(crate) set_pointer_attribute: unsafe extern "C" fn(*const c_void, c_uint, u64) -> Status,
    pub(crate) wait_for_stream: unsafe extern "C" fn(*mut c_void) -> Status,
    pub(crate) stream_context: unsafe extern "C" fn(*mut c_void, *mut *mut c_void) -> Status,
    pub(crate) is_capturing: unsafe extern "C" fn(*mut c_void, *mut c_uint) -> Status,
    pub(crate) create_event: unsafe extern "C" fn(*mut *mut c_void, c_uint) -> Status,
    pub(crate) record_event: unsafe extern "C" fn(*mut c_void, *mut c_void) -> Status,
    pub(crate) query_event: unsafe extern "C" fn(*mut c_void) -> Status,
    pub(crate) destroy_event: unsafe extern "C" fn(*mut c_void) -> Status,
    /// Drivers before CUDA 11.7 lack it.
    pub(crate) export: Option<unsafe extern "C" fn(*mut c_int, u64, usize, c_uint, u64) -> Status>,
    init: extern "C" fn(c_uint) -> Status,
    pointer_attributes: unsafe extern "C" fn(c_uint, *const c_uint, *const *mut c_void, u64) -> Status,
    error_name: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
    /// The driver does not work in a child of the process that started it.
    pub(crate) process: Process,
}

static STARTED: OnceLock<Driver> = OnceLock::new();

/// Whose memory an address is, as far as the driver knows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum MemoryKind {
    Pageable,
    Pinned,
    Device,
    Managed,
}

impl Driver {
    /// The driver, which the first call loads and starts. A failure is not remembered: the driver may be installed
    /// while the program runs.
    pub(crate) fn get() -> Result<&'static Self, Error> {
        let driver = match STARTED.get() {
            Some(driver) => driver,
            None => {
                let started = Self::start()?;
                STARTED.get_or_init(|| started)
            }
        };
        driver.check_process()?;
        Ok(driver)
    }

    /// The driver, if this process has started it.
    pub(crate) fn started() -> Option<&'static Self> {
        STARTED.get().filter(|driver| driver.process.is_current())
    }

    /// Takes up a driver that the program has started itself, and returns whether that is news. It starts none.
    pub(crate) fn join() -> bool {
        // SAFETY: it writes one integer. It fails before `cuInit`, and in a forked child.
        let is_running = |driver: &Self| unsafe { (driver.device_count)(&mut 0) } == CUDA_SUCCESS;
        STARTED.get().is_none()
            && Loader::is_loaded(FILE)
            && Self::load().ok().filter(is_running).map(|driver| STARTED.get_or_init(|| driver)).is_some()
    }

    fn load() -> Result<Self, Error> {
        let install = "Install NVIDIA's driver, and give a container the GPU with `--gpus all`";
        let library = Loader::open(FILE, "the CUDA driver", install)?;
        // SAFETY: each field has the type that cuda.h gives the function of that name.
        Ok(unsafe {
            Self {
                device_count: library.function(c"cuDeviceGetCount")?,
                device: library.function(c"cuDeviceGet")?,
                device_attribute: library.function(c"cuDeviceGetAttribute")?,
                retain_context: library.function(c"cuDevicePrimaryCtxRetain")?,
                release_context: library.function(c"cuDevicePrimaryCtxRelease_v2")?,
                push_context: library.function(c"cuCtxPushCurrent_v2")?,
                pop_context: library.function(c"cuCtxPopCurrent_v2")?,
                exchange_capture_mode: library.function(c"cuThreadExchangeStreamCaptureMode")?,
                register: library.function(c"cuMemHostRegister_v2")?,
                unregister: library.function(c"cuMemHostUnregister")?,
                context_state: library.function(c"cuDevicePrimaryCtxGetState")?,
                wait_for_context: library.function(c"cuCtxSynchronize")?,
                bus_id: library.function(c"cuDeviceGetPCIBusId")?,
                memory: library.function(c"cuMemGetInfo_v2")?,
                alloc: library.function(c"cuMemAlloc_v2")?,
                free: library.function(c"cuMemFree_v2")?,
                set_bytes: library.function(c"cuMemsetD8Async")?,
                create_stream: library.function(c"cuStreamCreate")?,
                destroy_stream: library.function(c"cuStreamDestroy_v2")?,
                pointer_attribute: library.function(c"cuPointerGetAttribute")?,
                set_pointer_attribute: library.function(c"cuPointerSetAttribute")?,
                wait_for_stream: library.function(c"cuStreamSynchronize")?,
                stream_context: library.function(c"cuStreamGetCtx")?,
                is_capturing: library.function(c"cuStreamIsCapturing")?,
                create_event: library.function(c"cuEventCreate")?,
                record_event: library.function(c"cuEventRecord")?,
                query_event: library.function(c"cuEventQuery")?,
                destroy_event: library.function(c"cuEventDestroy_v2")?,
                export: library.function(c"cuMemGetHandleForAddressRange").ok(),
                init: library.function(c"cuInit")?,
                pointer_attributes: library.function(c"cuPointerGetAttributes")?,
                error_name: library.function(c"cuGetErrorName")?,
                process: Process::current(),
            }
        })
    }

    fn start() -> Result<Self, Error> {
        let driver = Self::load()?;
        match (driver.init)(0) {
            CUDA_ERROR_NO_DEVICE => Err(Error::fixed(
                ErrorKind::NoDevice,
                "the CUDA driver sees no GPU. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
            )),
            CUDA_ERROR_STUB_LIBRARY => Err(Error::fixed(
                ErrorKind::NoLibrary,
                "libcuda.so.1 is the toolkit's stub, not the driver. Take the `stubs` folder out of LD_LIBRARY_PATH.",
            )),
            status => driver.check("cuInit", status).map(|()| driver),
        }
    }

    /// Fails in a forked child.
    pub(crate) fn check_process(&self) -> Result<(), Error> {
        const FORKED: &str = "CUDA was started by the parent of this forked process, and does not work in a \
                              child. Fork before opening a GPU, or exec.";
        if self.process.is_current() { Ok(()) } else { Err(Error::fixed(ErrorKind::Forked, FORKED)) }
    }

    /// Makes a call in a context. This thread may have none, or one that it wants to keep.
    ///
    /// # Safety
    /// The context has not been destroyed.
    pub(crate) unsafe fn in_context(&self, context: *mut c_void, call: impl FnOnce() -> Status) -> Status {
        // SAFETY: the context is live.
        let pushed = unsafe { (self.push_context)(context) };
        if pushed != CUDA_SUCCESS {
            return pushed;
        }
        // In any other mode, this call could spoil a graph that some thread is capturing.
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: it swaps one integer.
        let mut exchange_mode = || unsafe { (self.exchange_capture_mode)(&mut mode) };
        exchange_mode();
        let status = call();
        exchange_mode();
        // SAFETY: it writes one pointer.
        unsafe { (self.pop_context)(&mut ptr::null_mut()) };
        status
    }

    /// Turns the status of `call` into an error, for a failure of which we know no more than the driver says.
    pub(crate) fn check(&self, call: &str, status: Status) -> Result<(), Error> {
        if status == CUDA_SUCCESS {
            return Ok(());
        }
        let text =
            format_args!("{call} failed with {}. `nvidia-smi` and `dmesg` may say why.", self.name(status));
        Err(Error::new(ErrorKind::Device, text))
    }

    /// The driver's name for a status, with its number.
    pub(crate) fn name(&self, status: Status) -> impl fmt::Display {
        let mut name = ptr::null();
        // SAFETY: it gives a static string, or null for a status that it does not know.
        let name = unsafe {
            (self.error_name)(status, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        format!("{} ({status})", name.to_string_lossy())
    }

    /// Asks the driver whose memory `address` is. That needs no context.
    pub(crate) fn memory_kind(&self, address: usize) -> MemoryKind {
        let attributes = [CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED];
        let mut values: [c_uint; 2] = [0; _];
        let outputs = values.each_mut().map(|value| ptr::from_mut(value).cast());
        // SAFETY: each value has room for its attribute. For memory that the driver does not know, and
        // after a failure, they stay zero.
        unsafe { (self.pointer_attributes)(2, attributes.as_ptr(), outputs.as_ptr(), address as u64) };
        match values {
            [_, managed] if managed != 0 => MemoryKind::Managed,
            [CU_MEMORYTYPE_DEVICE, _] => MemoryKind::Device,
            [CU_MEMORYTYPE_HOST, _] => MemoryKind::Pinned,
            _ => MemoryKind::Pageable,
        }
    }
}
