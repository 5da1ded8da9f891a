//! Our declarations, held against libfabric's headers and against the bindings that `cudarc` made from `cuda.h`.

// The declarations are private to the crate, so they are compiled again here.
#[path = "../../../src/device/cuda/ffi.rs"]
mod cuda;

use cudarc::driver::sys;
use rdma_heap_device_tests::fabric::ffi::*;
use rdma_heap_test_support::{constants, fields, header};

#[test]
fn every_libfabric_layout_and_constant_is_the_headers() {
    let claims = [
        fields!(Fid, "fid": fclass, context, ops),
        fields!(Ops, "fi_ops": size, close, bind, control),
        fields!(FidDomain, "fid_domain": fid, ops, mr),
        fields!(OpsMr, "fi_ops_mr": size, reg, regattr),
        fields!(MrAttr, "fi_mr_attr": mr_iov, iov_count, access, offset, requested_key),
        fields!(FidMr, "fid_mr": fid, mem_desc, key),
        fields!(Info, "fi_info": next, caps, mode, domain_attr, fabric_attr),
        fields!(DomainAttr, "fi_domain_attr": domain, name, threading, control_progress, mr_mode, mr_key_size),
        fields!(FabricAttr, "fi_fabric_attr": fabric, name, prov_name),
        constants!(FI_READ, FI_WRITE, FI_RECV, FI_SEND, FI_REMOTE_READ, FI_REMOTE_WRITE, FI_LOCAL_MR),
        constants!(FI_MR_BASIC, FI_MR_SCALABLE, FI_MR_LOCAL, FI_MR_RAW, FI_MR_VIRT_ADDR, FI_MR_ALLOCATED),
        constants!(FI_MR_PROV_KEY, FI_MR_MMU_NOTIFY, FI_MR_RMA_EVENT, FI_MR_ENDPOINT, FI_MR_HMEM),
        constants!(FI_MR_COLLECTIVE, FI_CLASS_DOMAIN, FI_THREAD_DOMAIN, FI_PROGRESS_MANUAL),
        constants!(FI_ERRNO_OFFSET, FI_ENOKEY, FI_CLASS_EP, FI_ENABLE, FI_THREAD_SAFE),
    ];
    assert!(header::compiler_agrees("rdma/fi_domain.h", &claims.concat()));
}

#[test]
fn every_cuda_constant_is_the_bindings() {
    macro_rules! agree {
        ($($place:ident)::+ => $($name:ident),+) => {{
            use $($place)::+ as theirs;
            $(assert_eq!(cuda::$name, theirs::$name as u32, stringify!($name));)+
        }};
    }
    agree!(sys::CUresult => CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_OUT_OF_MEMORY);
    agree!(sys::CUresult => CUDA_ERROR_DEINITIALIZED, CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE);
    agree!(sys::CUresult => CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    agree!(sys::CUresult => CUDA_ERROR_NOT_SUPPORTED, CUDA_ERROR_NOT_READY);
    agree!(cudarc::driver::sys => CU_MEMHOSTREGISTER_PORTABLE, CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_READ_ONLY);
    agree!(sys::CUdevice_attribute => CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED);
    agree!(sys::CUdevice_attribute => CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED);
    agree!(sys::CUpointer_attribute => CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
    agree!(sys::CUpointer_attribute => CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, CU_POINTER_ATTRIBUTE_BUFFER_ID);
    agree!(sys::CUpointer_attribute => CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    agree!(sys::CUpointer_attribute => CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
    agree!(sys::CUpointer_attribute => CU_POINTER_ATTRIBUTE_MAPPING_SIZE, CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR);
    agree!(sys::CUpointer_attribute => CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID);
    agree!(sys::CUmemRangeHandleType => CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD);
    agree!(sys::CUstream_flags => CU_STREAM_NON_BLOCKING);
    agree!(sys::CUevent_flags => CU_EVENT_DISABLE_TIMING);
    agree!(sys::CUstreamCaptureStatus => CU_STREAM_CAPTURE_STATUS_NONE);
    agree!(sys::CUstreamCaptureMode => CU_STREAM_CAPTURE_MODE_RELAXED);
    agree!(sys::CUmemorytype => CU_MEMORYTYPE_HOST, CU_MEMORYTYPE_DEVICE);
}
