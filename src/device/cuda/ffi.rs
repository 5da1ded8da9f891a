//! The constants of the CUDA driver's API that we use, under their names in `cuda.h`.
//!
//! They are plain integers, since a newer driver may give results that no enum of ours could hold.

use std::ffi::c_uint;

pub const CUDA_SUCCESS: c_uint = 0;
pub const CUDA_ERROR_INVALID_VALUE: c_uint = 1;
pub const CUDA_ERROR_OUT_OF_MEMORY: c_uint = 2;
pub const CUDA_ERROR_DEINITIALIZED: c_uint = 4;
pub const CUDA_ERROR_STUB_LIBRARY: c_uint = 34;
pub const CUDA_ERROR_NO_DEVICE: c_uint = 100;
pub const CUDA_ERROR_NOT_READY: c_uint = 600;
pub const CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED: c_uint = 712;
pub const CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED: c_uint = 713;
pub const CUDA_ERROR_NOT_SUPPORTED: c_uint = 801;

pub const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
pub const CU_MEMHOSTREGISTER_READ_ONLY: c_uint = 8;

pub const CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED: c_uint = 99;
pub const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: c_uint = 116;

pub const CU_POINTER_ATTRIBUTE_CONTEXT: c_uint = 1;
pub const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
pub const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: c_uint = 6;
pub const CU_POINTER_ATTRIBUTE_BUFFER_ID: c_uint = 7;
pub const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_uint = 8;
pub const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;
pub const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: c_uint = 11;
pub const CU_POINTER_ATTRIBUTE_RANGE_SIZE: c_uint = 12;
pub const CU_POINTER_ATTRIBUTE_MAPPING_SIZE: c_uint = 18;
pub const CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: c_uint = 19;
pub const CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID: c_uint = 20;

pub const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: c_uint = 1;

pub const CU_EVENT_DISABLE_TIMING: c_uint = 2;

pub const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub const CU_STREAM_CAPTURE_STATUS_NONE: c_uint = 0;
pub const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;

pub const CU_MEMORYTYPE_HOST: c_uint = 1;
pub const CU_MEMORYTYPE_DEVICE: c_uint = 2;
