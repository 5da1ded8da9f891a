//! This process's memory on NVIDIA's GPUs, from NVML where that is installed.
//!
//! NVML makes no CUDA context, so asking takes no memory on any GPU. It keeps no peaks: ours are the highest
//! readings so far.

use std::ffi::{CStr, c_uint, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;
use std::{mem, process, ptr, thread};

use crate::os::{Lock, UnhookedVec, Zeroable};

const MOST_GPUS: usize = 32;

/// An `nvmlReturn_t`.
type Status = c_uint;
const SUCCESS: Status = 0;
const INSUFFICIENT_SIZE: Status = 7;
const VALUE_NOT_AVAILABLE: u64 = u64::MAX;

/// This process's memory on one GPU, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gpu {
    /// The number that `nvidia-smi` gives it, which `CUDA_VISIBLE_DEVICES` does not change.
    pub index: usize,
    /// At the last reading.
    pub bytes: u64,
    /// The highest reading.
    pub peak: u64,
    /// All the memory that the GPU has, or 0 if it does not say.
    pub capacity: u64,
}

/// This process's memory on all the GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GpuMemory {
    gpus: [Gpu; MOST_GPUS],
}

impl GpuMemory {
    /// Each GPU on which the process has held memory.
    pub fn used(&self) -> impl Iterator<Item = Gpu> {
        self.gpus.iter().copied().filter(|gpu| gpu.peak != 0)
    }

    /// The process's own GPU, which is the one where it has held the most. Memory on any other is often a context
    /// that was made before `cudaSetDevice`.
    pub fn own(&self) -> Option<Gpu> {
        self.used().max_by_key(|gpu| gpu.peak)
    }
}

/// `nvmlProcessInfo_v1_t`. Later versions only add what MIG needs.
#[derive(Clone, Copy)]
#[repr(C)]
struct ProcessInfo {
    pid: c_uint,
    bytes: u64,
}

// SAFETY: two integers.
unsafe impl Zeroable for ProcessInfo {}

struct Nvml {
    count: unsafe extern "C" fn(*mut c_uint) -> Status,
    device: unsafe extern "C" fn(c_uint, *mut *mut c_void) -> Status,
    processes: unsafe extern "C" fn(*mut c_void, *mut c_uint, *mut ProcessInfo) -> Status,
    /// It fills an `nvmlMemory_t`: the total, the free and the used bytes.
    memory: unsafe extern "C" fn(*mut c_void, *mut [u64; 3]) -> Status,
}

struct State {
    /// `None` if it is missing, and once the process is exiting.
    nvml: Option<Nvml>,
    seen: Option<GpuMemory>,
}

static STATE: Lock<State> = Lock::new(State { nvml: None, seen: None });

/// The process that first asked. Its forks must leave NVML and the lock alone. Relaxed: it guards no data.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Takes a reading. `None` where there is no NVML or no driver, and in a fork of a process that has asked.
///
/// The first call loads NVML, which can take a second. Never call it from inside the allocator.
pub fn gpu_memory() -> Option<GpuMemory> {
    let is_first = match OWNER.compare_exchange(0, process::id(), Relaxed, Relaxed) {
        Ok(_) => true,
        Err(owner) if owner == process::id() => false,
        Err(_) => return None,
    };
    let State { nvml, seen } = &mut *STATE.lock();
    if is_first {
        *nvml = Nvml::start();
    }
    if let Some(nvml) = nvml {
        nvml.update(seen.get_or_insert_default());
    }
    *seen
}

/// Ends the readings, before NVML's own destructors run under one. A driver that hangs does not keep the process.
extern "C" fn stop() {
    for _ in (0..200).take_while(|_| OWNER.load(Relaxed) == process::id()) {
        match STATE.try_lock() {
            Some(mut state) => return state.nvml = None,
            None => thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// # Safety
/// The library is open for good, and `F` is the pointer type of its function of that name.
unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
    // SAFETY: the library is open, and the name is terminated.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    // SAFETY: the caller gives the function's type.
    (!address.is_null()).then(|| unsafe { mem::transmute_copy(&address) })
}

impl Nvml {
    fn start() -> Option<Self> {
        // SAFETY: the name is terminated, and the library's constructors ask nothing of us.
        let library = unsafe { libc::dlopen(c"libnvidia-ml.so.1".as_ptr(), libc::RTLD_NOW) };
        if library.is_null() {
            return None;
        }
        // SAFETY: the library is never closed, and each type is the one that nvml.h gives that name.
        let (init, nvml) = unsafe {
            let nvml = Self {
                count: function(library, c"nvmlDeviceGetCount_v2")?,
                device: function(library, c"nvmlDeviceGetHandleByIndex_v2")?,
                processes: function(library, c"nvmlDeviceGetComputeRunningProcesses")?,
                memory: function(library, c"nvmlDeviceGetMemoryInfo")?,
            };
            (function::<extern "C" fn() -> Status>(library, c"nvmlInit_v2")?, nvml)
        };
        // SAFETY: `stop` takes nothing, and this code is never unloaded.
        (init() == SUCCESS && unsafe { libc::atexit(stop) } == 0).then_some(nvml)
    }

    /// A GPU that does not answer keeps its last reading. The count includes those that we may not ask.
    fn update(&self, seen: &mut GpuMemory) {
        let mut count = 0;
        // SAFETY: it writes one number.
        unsafe { (self.count)(&raw mut count) };
        for (index, gpu) in (0..count).zip(&mut seen.gpus) {
            let (mut device, mut memory) = (ptr::null_mut(), [0; 3]);
            // SAFETY: it writes one handle.
            if unsafe { (self.device)(index, &raw mut device) } != SUCCESS {
                continue;
            }
            let Some(bytes) = self.held_on(device) else { continue };
            // SAFETY: the handle is NVML's own, and the array is as large as the struct.
            if bytes > gpu.peak && unsafe { (self.memory)(device, &raw mut memory) } == SUCCESS {
                gpu.capacity = memory[0];
            }
            *gpu = Gpu { index: index as usize, bytes, peak: gpu.peak.max(bytes), ..*gpu };
        }
    }

    fn held_on(&self, device: *mut c_void) -> Option<u64> {
        // More processes may come between one call and the next.
        const SPARE: usize = 64;
        let (mut list, mut count) = (UnhookedVec::<ProcessInfo>::new(), 0);
        for _ in 0..3 {
            list.extend(count as usize + SPARE).ok()?;
            count = list.len().try_into().ok()?;
            // SAFETY: the handle is NVML's own, and the list has room for `count` entries.
            match unsafe { (self.processes)(device, &raw mut count, list.as_mut_ptr()) } {
                INSUFFICIENT_SIZE => continue,
                SUCCESS => {}
                _ => return None,
            }
            let pid = process::id();
            let ours = list.iter().take(count as usize).filter(|it| it.pid == pid).map(|it| it.bytes);
            return Some(ours.filter(|&bytes| bytes != VALUE_NOT_AVAILABLE).fold(0, u64::saturating_add));
        }
        None
    }
}
