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
pub const CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED: c_uint = 712;
pub const CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED: c_uint = 713;
pub const CUDA_ERROR_NOT_SUPPORTED: c_uint = 801;

pub const CU_MEMHOSTREGISTER_PORTABLE: c_uint = 1;
pub const CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
pub const CU_MEMHOSTREGISTER_READ_ONLY: c_uint = 8;

pub const CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED: c_uint = 99;

pub const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
pub const CU_POINTER_ATTRIBUTE_IS_MANAGED: c_uint = 8;

pub const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;

pub const CU_MEMORYTYPE_HOST: c_uint = 1;
pub const CU_MEMORYTYPE_DEVICE: c_uint = 2;
