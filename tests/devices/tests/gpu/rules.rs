//! Each rule that the stand-in keeps, put to the driver with no help from the heap.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use cudarc::driver::result;
use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::{self, CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_READ_ONLY};
use memmap2::MmapMut;
use rdma_heap_test_support::{MIB, alone, in_fork};

use crate::driver::{Lane, is_pinned, pins_read_only_memory, with_context};

/// Memory that stays mapped, as a registration needs.
fn map(len: usize) -> &'static mut [u8] {
    &mut Box::leak(Box::new(MmapMut::map_anon(len).unwrap()))[..]
}

fn pin_with(memory: *const [u8], flags: u32) -> CUresult {
    // SAFETY: the tests unmap nothing.
    unsafe {
        sys::cuMemHostRegister_v2(memory.cast_mut().cast(), memory.len(), CU_MEMHOSTREGISTER_PORTABLE | flags)
    }
}

fn pin(memory: &[u8]) -> CUresult {
    pin_with(memory, 0)
}

fn unpin(memory: &[u8]) -> CUresult {
    // SAFETY: no copy is using it.
    unsafe { sys::cuMemHostUnregister(memory.as_ptr().cast_mut().cast()) }
}

#[test]
fn nothing_works_before_cu_init_or_in_a_forked_child() {
    // SAFETY: it writes one integer.
    let count = || unsafe { sys::cuDeviceGetCount(&mut 0) };
    alone().run(|| assert_eq!(count(), CUDA_ERROR_NOT_INITIALIZED));
    with_context(|| {
        let child = || assert_eq!([count(), result::init().unwrap_err().0], [CUDA_ERROR_NOT_INITIALIZED; 2]);
        assert_eq!(in_fork(child), 0);
    });
}

#[test]
fn pinning_and_unpinning_need_a_current_context() {
    with_context(|| {
        let (pinned, pageable) = (&*map(MIB), &*map(MIB));
        assert_eq!(pin(pinned), CUDA_SUCCESS);
        let statuses = thread::spawn(|| [pin(pageable), unpin(pinned)]).join().unwrap();
        assert_eq!(statuses, [CUDA_ERROR_INVALID_CONTEXT; 2]);
    });
}

#[test]
fn a_byte_is_pinned_only_once() {
    with_context(|| {
        let memory = map(8 * MIB);
        assert_eq!(pin(&memory[2 * MIB..5 * MIB]), CUDA_SUCCESS);
        let overlaps = [2..5, 3..4, 1..3, 4..6, 1..6].map(|it| pin(&memory[it.start * MIB..it.end * MIB]));
        assert_eq!(overlaps, [CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED; 5]);
    });
}

#[test]
fn the_other_bytes_of_a_pinned_page_stay_pageable_and_can_be_pinned() {
    with_context(|| {
        let (lane, memory) = (Lane::new(MIB), map(MIB));
        assert_eq!(pin(&memory[1000..5000]), CUDA_SUCCESS);
        let pinned = [999, 1000, 4999, 5000].map(|offset| is_pinned(&memory[offset]));
        let deferred = [0..1000, 5000..6000].map(|range| lane.defers_copies_of(&mut memory[range]));
        assert_eq!(
            (pinned, deferred, pin(&memory[5000..6000])),
            ([false, true, true, false], [[false; 2]; 2], CUDA_SUCCESS)
        );
    });
}

#[test]
fn device_and_managed_memory_cannot_be_pinned() {
    with_context(|| {
        // SAFETY: nothing reads it.
        let managed = unsafe { result::malloc_managed(MIB, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL) };
        let statuses = [Lane::new(MIB).memory, managed.unwrap()].map(|address| {
            pin_with(std::ptr::slice_from_raw_parts(std::ptr::without_provenance(address as usize), MIB), 0)
        });
        assert_eq!(statuses, [CUDA_ERROR_INVALID_VALUE; 2]);
    });
}

#[test]
fn read_only_memory_needs_the_flag() {
    with_context(|| {
        let constant = Box::leak(Box::new(MmapMut::map_anon(MIB).unwrap().make_read_only().unwrap()));
        let with_flag = if pins_read_only_memory() { CUDA_SUCCESS } else { CUDA_ERROR_NOT_SUPPORTED };
        assert_eq!(
            [pin(constant), pin_with(&constant[..], CU_MEMHOSTREGISTER_READ_ONLY)],
            [CUDA_ERROR_INVALID_VALUE, with_flag]
        );
    });
}

#[test]
fn pinning_or_unpinning_spoils_a_capture() {
    with_context(|| {
        let (pinned, pageable) = (map(MIB), map(MIB));
        assert_eq!(pin(pinned), CUDA_SUCCESS);
        let outcomes = [(pin as fn(&[u8]) -> CUresult, pageable), (unpin, pinned)].map(|(call, memory)| {
            let mut status = CUDA_SUCCESS;
            let ended = Lane::new(MIB).capturing(|| status = call(memory));
            (status, ended)
        });
        assert_eq!(
            outcomes,
            [(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED); 2]
        );
    });
}

#[test]
fn unpinning_takes_the_first_address() {
    with_context(|| {
        let memory = map(2 * MIB);
        assert_eq!(pin(memory), CUDA_SUCCESS);
        assert_eq!(
            [unpin(&memory[MIB..]), unpin(memory), unpin(memory)],
            [CUDA_ERROR_INVALID_VALUE, CUDA_SUCCESS, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED]
        );
    });
}

#[test]
fn unpinning_waits_for_unrelated_work() {
    with_context(|| {
        let (lane, memory, other) = (Lane::new(MIB), map(MIB), map(MIB));
        assert_eq!([pin(memory), pin(other)], [CUDA_SUCCESS; 2]);
        let is_over = lane.hold();
        // SAFETY: the memory is never unmapped, and nothing writes it.
        unsafe { result::memcpy_htod_async(lane.memory, other, lane.stream) }.unwrap();
        assert_eq!((unpin(memory), is_over.load(SeqCst)), (CUDA_SUCCESS, true));
    });
}

#[test]
fn a_copy_is_inside_one_registration_or_touches_none() {
    with_context(|| {
        let (lane, memory) = (Lane::new(8 * MIB), map(8 * MIB));
        assert_eq!([pin(&memory[2 * MIB..4 * MIB]), pin(&memory[4 * MIB..6 * MIB])], [CUDA_SUCCESS; 2]);
        let upload = |range: std::ops::Range<usize>| lane.upload(&memory[range.start * MIB..range.end * MIB]);
        assert_eq!([0..2, 2..4, 5..6].map(upload), [CUDA_SUCCESS; 3]);
        assert_eq!([3..5, 5..7, 1..3].map(upload), [CUDA_ERROR_INVALID_VALUE; 3]);
    });
}

#[test]
fn only_copies_of_pinned_memory_happen_after_their_calls() {
    with_context(|| {
        let (lane, pinned, pageable) = (Lane::new(4 * MIB), map(4 * MIB), map(4 * MIB));
        assert_eq!(pin(pinned), CUDA_SUCCESS);
        let deferred = [pinned, pageable]
            .map(|memory| [4096, 4 * MIB].map(|len| lane.defers_copies_of(&mut memory[..len])));
        assert_eq!(deferred, [[[true; 2]; 2], [[false; 2]; 2]]);
    });
}

#[test]
fn a_registration_ends_with_its_context() {
    with_context(|| {
        let memory = map(MIB);
        assert_eq!(pin(memory), CUDA_SUCCESS);
        // SAFETY: nothing of the context's is used afterwards.
        unsafe { sys::cuDevicePrimaryCtxReset_v2(result::device::get(0).unwrap()) }.result().unwrap();
        assert!(!is_pinned(memory.as_ptr()));
    });
}
