//! The stand-in's rules for device memory and events, put to the driver with no help from the heap.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::fd::FromRawFd;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;

use cudarc::driver::result;
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{self, CUdeviceptr};
use rdma_heap_test_support::{MIB, in_fork};

use crate::driver::{Lane, attribute, free, malloc, map_page, remap_page, reserve, with_context};

const PAGE: u64 = 2 * MIB as u64;

fn identity(address: CUdeviceptr) -> [u64; 2] {
    [CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID]
        .map(|it| attribute(it, address).unwrap())
}

/// The start and the size of the allocation, and then of the mapping.
fn extents(address: CUdeviceptr) -> [u64; 4] {
    [
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
        CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
    ]
    .map(|it| attribute(it, address).unwrap())
}

fn new_event() -> sys::CUevent {
    result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).unwrap()
}

#[test]
fn a_large_allocation_is_on_a_page_boundary_and_faults_on_the_cpu() {
    with_context(|| {
        let address = malloc(2 * MIB);
        let mut ends = [0; 2];
        // SAFETY: the kernel checks the address, and there is room for the two descriptors.
        let written = unsafe {
            libc::pipe(ends.as_mut_ptr());
            libc::write(ends[1], ptr::without_provenance(address as usize), 1)
        };
        assert_eq!((address % PAGE, written), (0, -1));
        // SAFETY: this is the fault under test, in a child that dies of it.
        let touch = || {
            _ = unsafe {
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
                ptr::with_exposed_provenance::<u8>(address as usize).read_volatile()
            }
        };
        assert_eq!(libc::WTERMSIG(in_fork(touch)), libc::SIGSEGV);
    });
}

#[test]
fn a_freed_address_comes_again_under_another_identity() {
    with_context(|| {
        let first = malloc(4 * MIB);
        let before = identity(first);
        assert_eq!(
            (identity(first + PAGE), extents(first + PAGE)),
            (before, [first, 2 * PAGE, first, 2 * PAGE])
        );
        free(first);
        assert_eq!(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, first), Err(CUDA_ERROR_INVALID_VALUE));
        assert_eq!(malloc(4 * MIB), first);
        assert_ne!(identity(first)[0], before[0]);
    });
}

#[test]
fn each_mapping_of_a_reservation_has_an_extent_and_an_identity_of_its_own() {
    with_context(|| {
        let start = reserve(8 * MIB);
        [start, start + PAGE].into_iter().for_each(map_page);
        assert_eq!(extents(start + PAGE + 100), [start, 4 * PAGE, start + PAGE, PAGE]);
        let before = identity(start);
        remap_page(start);
        assert_ne!(identity(start), before);
    });
}

#[test]
fn only_memory_from_cu_mem_alloc_has_a_context_and_takes_sync_memops() {
    with_context(|| {
        let mapped = reserve(2 * MIB);
        map_page(mapped);
        let outcomes = [malloc(MIB), mapped].map(|address| {
            // SAFETY: it reads one integer.
            let status = unsafe {
                sys::cuPointerSetAttribute(
                    ptr::from_ref(&1u32).cast(),
                    CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                    address,
                )
            };
            (attribute(CU_POINTER_ATTRIBUTE_CONTEXT, address).is_ok_and(|it| it != 0), status)
        });
        assert_eq!(outcomes, [(true, CUDA_SUCCESS), (false, CUDA_ERROR_NOT_SUPPORTED)]);
    });
}

#[test]
fn a_dma_buf_is_of_whole_pages_and_exists_where_the_attribute_says() {
    fn size_of_export(address: CUdeviceptr, len: usize) -> Result<u64, CUresult> {
        let (mut file, kind) = (-1, sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
        // SAFETY: it writes one descriptor, which is then ours.
        unsafe {
            let status = sys::cuMemGetHandleForAddressRange((&raw mut file).cast(), address, len, kind, 0);
            status.result().map_err(|error| error.0)?;
            Ok(File::from_raw_fd(file).seek(SeekFrom::End(0)).unwrap())
        }
    }
    with_context(|| {
        let which = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED;
        // SAFETY: the driver gave us the device.
        let is_supported =
            unsafe { result::device::get_attribute(result::device::get(0).unwrap(), which) } == Ok(1);
        let (address, small) = (malloc(4 * MIB), malloc(100));
        let sizes =
            [(address, 4 * MIB), (address + 65536, 65536), (address + 100, 65536), (small & !4095, 4096)]
                .map(|(address, len)| size_of_export(address, len));
        match is_supported {
            true => assert_eq!(sizes, [Ok(2 * PAGE), Ok(65536), Err(CUDA_ERROR_INVALID_VALUE), Ok(4096)]),
            false => assert_eq!(sizes[0], Err(CUDA_ERROR_NOT_SUPPORTED)),
        }
    });
}

#[test]
fn an_event_is_ready_when_the_work_before_it_is_over() {
    with_context(|| {
        let (lane, event) = (Lane::new(MIB), new_event());
        let held = lane.hold();
        // SAFETY: the event and the stream are never destroyed.
        unsafe {
            sys::cuEventRecord(event, lane.stream).result().unwrap();
            assert_eq!(sys::cuEventQuery(event), CUDA_ERROR_NOT_READY);
            held.store(true, SeqCst);
            lane.wait();
            assert_eq!(sys::cuEventQuery(event), CUDA_SUCCESS);
        }
    });
}

#[test]
fn allocating_or_asking_about_an_event_spoils_a_capture() {
    with_context(|| {
        let (lane, event) = (Lane::new(MIB), new_event());
        // SAFETY: the event and the stream are never destroyed, and the other call writes one address.
        let calls: [&dyn Fn() -> CUresult; 2] = unsafe {
            sys::cuEventRecord(event, lane.stream).result().unwrap();
            [&|| sys::cuEventQuery(event), &|| sys::cuMemAlloc_v2(&mut 0, MIB)]
        };
        let outcomes = calls.map(|call| Lane::on(0).capturing(|| _ = call()));
        assert_eq!(outcomes, [CUDA_ERROR_STREAM_CAPTURE_INVALIDATED; 2]);
    });
}
