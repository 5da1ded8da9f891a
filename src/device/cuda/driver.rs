//! The CUDA driver, `libcuda.so.1`, loaded and started when a GPU is first opened.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::{fmt, ptr};

use super::ffi::*;
use crate::device::loader::Loader;
use crate::error::{Error, ErrorKind};
use crate::os::fork::Process;

/// A `CUresult`.
type Status = c_uint;

pub(super) struct Driver {
    pub(super) device_count: unsafe extern "C" fn(*mut c_int) -> Status,
    pub(super) device: unsafe extern "C" fn(*mut c_int, c_int) -> Status,
    pub(super) device_attribute: unsafe extern "C" fn(*mut c_int, c_uint, c_int) -> Status,
    pub(super) retain_context: unsafe extern "C" fn(*mut *mut c_void, c_int) -> Status,
    pub(super) release_context: unsafe extern "C" fn(c_int) -> Status,
    pub(super) push_context: unsafe extern "C" fn(*mut c_void) -> Status,
    pub(super) pop_context: unsafe extern "C" fn(*mut *mut c_void) -> Status,
    pub(super) exchange_capture_mode: unsafe extern "C" fn(*mut c_uint) -> Status,
    pub(super) register: unsafe extern "C" fn(*mut c_void, usize, c_uint) -> Status,
    pub(super) unregister: unsafe extern "C" fn(*mut c_void) -> Status,
    init: extern "C" fn(c_uint) -> Status,
    pointer_attributes: unsafe extern "C" fn(c_uint, *const c_uint, *const *mut c_void, u64) -> Status,
    error_name: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
    /// The driver does not work in a child of the process that started it.
    pub(super) process: Process,
}

static STARTED: OnceLock<Driver> = OnceLock::new();

/// Whose memory an address is, as far as the driver knows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MemoryKind {
    Pageable,
    Pinned,
    Device,
    Managed,
}

impl Driver {
    /// The driver, which the first call loads and starts. A failure is not remembered: the driver may be installed
    /// while the program runs.
    pub(super) fn get() -> Result<&'static Self, Error> {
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
    pub(super) fn started() -> Option<&'static Self> {
        STARTED.get().filter(|driver| driver.process.is_current())
    }

    fn start() -> Result<Self, Error> {
        let install = "Install NVIDIA's driver, and give a container the GPU with `--gpus all`";
        let library = Loader::open(c"libcuda.so.1", "the CUDA driver", install)?;
        // SAFETY: each field has the type that cuda.h gives the function of that name.
        let driver = unsafe {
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
                init: library.function(c"cuInit")?,
                pointer_attributes: library.function(c"cuPointerGetAttributes")?,
                error_name: library.function(c"cuGetErrorName")?,
                process: Process::current(),
            }
        };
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
    pub(super) fn check_process(&self) -> Result<(), Error> {
        const FORKED: &str = "CUDA was started by the parent of this forked process, and does not work in a \
                              child. Fork before opening a GPU, or exec.";
        if self.process.is_current() { Ok(()) } else { Err(Error::fixed(ErrorKind::Forked, FORKED)) }
    }

    /// Turns the status of `call` into an error, for a failure of which we know no more than the driver says.
    pub(super) fn check(&self, call: &str, status: Status) -> Result<(), Error> {
        if status == CUDA_SUCCESS {
            return Ok(());
        }
        let text =
            format_args!("{call} failed with {}. `nvidia-smi` and `dmesg` may say why.", self.name(status));
        Err(Error::new(ErrorKind::Device, text))
    }

    /// The driver's name for a status, with its number.
    pub(super) fn name(&self, status: Status) -> impl fmt::Display {
        let mut name = ptr::null();
        // SAFETY: it gives a static string, or null for a status that it does not know.
        let name = unsafe {
            (self.error_name)(status, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        format!("{} ({status})", name.to_string_lossy())
    }

    /// Asks the driver whose memory `address` is. That needs no context.
    pub(super) fn memory_kind(&self, address: usize) -> MemoryKind {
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
