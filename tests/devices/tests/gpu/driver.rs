//! The driver, as a program's own CUDA code calls it.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use cudarc::driver::result::{self, stream::StreamKind};
use cudarc::driver::sys::{self, CUdeviceptr, CUresult, CUstream};
use rdma_heap_test_support::{MIB, alone};

/// Runs `test` in a process of its own, with the heap's default settings, and with GPU 0's context current.
#[track_caller]
pub fn with_context(test: impl FnOnce()) {
    alone().with_defaults().run(|| {
        result::init().unwrap();
        // SAFETY: the driver gave us the device, and the context is never released.
        unsafe {
            let context = result::primary_ctx::retain(result::device::get(0).unwrap()).unwrap();
            result::ctx::set_current(context).unwrap();
        }
        test();
    });
}

pub fn is_pinned(byte: *const u8) -> bool {
    let (mut attribute, mut value) = (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 0u32);
    let mut output = (&raw mut value).cast();
    // SAFETY: there is one attribute, and room for its value.
    unsafe { sys::cuPointerGetAttributes(1, &mut attribute, &mut output, byte.addr() as u64) }
        .result()
        .unwrap();
    value == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32
}

pub fn pins_read_only_memory() -> bool {
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED;
    // SAFETY: the driver gave us the device.
    unsafe { result::device::get_attribute(result::device::get(0).unwrap(), attribute) }.unwrap() != 0
}

/// Device memory that is not freed unless the test does that.
pub fn malloc(len: usize) -> CUdeviceptr {
    // SAFETY: only the driver touches it.
    unsafe { result::malloc_sync(len) }.unwrap()
}

pub fn free(address: CUdeviceptr) {
    // SAFETY: the tests free only what they are done with.
    unsafe { result::free_sync(address) }.unwrap();
}

/// Addresses for [`map_page`].
pub fn reserve(len: usize) -> CUdeviceptr {
    let mut address = 0;
    // SAFETY: it writes one address.
    unsafe { sys::cuMemAddressReserve(&mut address, len, 0, 0, 0) }.result().unwrap();
    address
}

/// Puts 2 MiB of new memory at a reserved address, as PyTorch's expandable segments do.
pub fn map_page(address: CUdeviceptr) {
    let location = sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
    let properties = sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
        location,
        win32HandleMetaData: ptr::null_mut(),
        // SAFETY: they are integers.
        allocFlags: unsafe { std::mem::zeroed() },
    };
    let rights =
        sys::CUmemAccessDesc { location, flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    let mut handle = 0;
    // SAFETY: each reads or writes what it is given, and the mapping keeps the memory.
    unsafe {
        sys::cuMemCreate(&mut handle, 2 * MIB, &properties, 0).result().unwrap();
        sys::cuMemMap(address, 2 * MIB, 0, handle, 0).result().unwrap();
        sys::cuMemSetAccess(address, 2 * MIB, &rights, 1).result().unwrap();
        sys::cuMemRelease(handle).result().unwrap();
    }
}

pub fn remap_page(address: CUdeviceptr) {
    // SAFETY: nothing is using the memory.
    unsafe { sys::cuMemUnmap(address, 2 * MIB) }.result().unwrap();
    map_page(address);
}

/// An attribute of an address that takes 8 bytes at most.
pub fn attribute(which: sys::CUpointer_attribute, address: CUdeviceptr) -> Result<u64, CUresult> {
    let mut value = 0u64;
    // SAFETY: there is room for the value.
    let status = unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), which, address) };
    status.result().map(|()| value).map_err(|error| error.0)
}

/// A stream, and device memory for its copies. Both last as long as the process.
pub struct Lane {
    pub stream: CUstream,
    pub memory: CUdeviceptr,
}

impl Lane {
    pub fn new(len: usize) -> Self {
        Self::on(malloc(len))
    }

    /// A new stream, whose copies go to and from this address.
    pub fn on(memory: CUdeviceptr) -> Self {
        Self { stream: result::stream::create(StreamKind::NonBlocking).unwrap(), memory }
    }

    /// Copies `data` to the GPU, waits, and gives the status of the copy's call.
    pub fn upload(&self, data: &[u8]) -> CUresult {
        // SAFETY: the driver checks the device's side, and we wait while `data` is borrowed.
        let status =
            unsafe { sys::cuMemcpyHtoDAsync_v2(self.memory, data.as_ptr().cast(), data.len(), self.stream) };
        self.wait();
        status
    }

    pub fn download(&self, data: &mut [u8]) {
        // SAFETY: the driver checks the device's side, and we wait while `data` is borrowed.
        unsafe { result::memcpy_dtoh_async(data, self.memory, self.stream) }.unwrap();
        self.wait();
    }

    pub fn wait(&self) {
        // SAFETY: the stream is never destroyed.
        unsafe { result::stream::synchronize(self.stream) }.unwrap();
    }

    /// Checks that `data` goes to the GPU and comes back whole.
    #[track_caller]
    pub fn round_trip(&self, data: &mut [u8]) {
        let pattern = |index: usize| (index % 251) as u8;
        data.iter_mut().enumerate().for_each(|(index, byte)| *byte = pattern(index));
        assert_eq!(self.upload(data), CUresult::CUDA_SUCCESS);
        data.fill(0);
        self.download(data);
        assert!(data.iter().enumerate().all(|(index, &byte)| byte == pattern(index)));
    }

    /// Keeps the stream busy until the flag is set. After half a second it sets the flag itself.
    pub fn hold(&self) -> Arc<AtomicBool> {
        unsafe extern "C" fn wait_for(flag: *mut c_void) {
            // SAFETY: `hold` gave this call a count of its own.
            let (flag, start) = (unsafe { Arc::from_raw(flag.cast::<AtomicBool>()) }, Instant::now());
            while !flag.load(SeqCst) && start.elapsed() < Duration::from_millis(500) {
                std::thread::sleep(Duration::from_millis(1));
            }
            flag.store(true, SeqCst);
        }
        let flag = Arc::new(AtomicBool::new(false));
        let argument = Arc::into_raw(flag.clone()).cast_mut().cast();
        // SAFETY: the function makes no call to the driver.
        unsafe { sys::cuLaunchHostFunc(self.stream, Some(wait_for), argument) }.result().unwrap();
        flag
    }

    /// Whether a copy to the GPU, and then one from it, use `data` after their calls have returned.
    pub fn defers_copies_of(&self, data: &mut [u8]) -> [bool; 2] {
        data.fill(1);
        let (start, len, mut arrived) = (data.as_mut_ptr(), data.len(), [0]);
        // SAFETY: each copy is waited for while `data` is borrowed. A deferred one is held up while we touch the bytes.
        unsafe {
            let held = self.hold();
            sys::cuMemcpyHtoDAsync_v2(self.memory, start.cast(), len, self.stream).result().unwrap();
            start.write_volatile(2);
            held.store(true, SeqCst);
            self.download(&mut arrived);

            start.write_volatile(3);
            let held = self.hold();
            sys::cuMemcpyDtoHAsync_v2(start.cast(), self.memory, len, self.stream).result().unwrap();
            let on_return = start.read_volatile();
            held.store(true, SeqCst);
            self.wait();
            [arrived == [2], on_return == 3]
        }
    }

    /// Runs `work` while this thread captures a graph in the strictest mode. Gives how the capture ended.
    pub fn capturing(&self, work: impl FnOnce()) -> CUresult {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
        // SAFETY: the stream is never destroyed.
        unsafe { sys::cuStreamBeginCapture_v2(self.stream, mode) }.result().unwrap();
        work();
        // SAFETY: it writes one pointer.
        unsafe { sys::cuStreamEndCapture(self.stream, &mut ptr::null_mut()) }
    }
}
