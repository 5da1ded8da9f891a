//! Exporting a tensor by DLPack, in the layouts of `dlpack.h` from before and since version 1.
//!
//! A consumer renames the capsule, and later calls the deleter, on any thread. If the capsule dies under its first
//! name, nobody took it, and it calls the deleter itself.

use std::ffi::{CStr, c_void};
use std::ptr;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::tensor::Tensor;

/// Pinned memory is the CPU's too: most consumers refuse `kDLCUDAHost`, and PyTorch asks the driver what is pinned.
const CPU: i32 = 1;
const CUDA: i32 = 2;

/// `DLTensor`.
#[repr(C)]
pub(crate) struct Description {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements.
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
pub(crate) struct Legacy {
    description: Description,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub(crate) struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    description: Description,
}

pub(crate) trait Header {
    const CAPSULE: &CStr;

    fn new(description: Description) -> Self;
}

impl Header for Legacy {
    const CAPSULE: &CStr = c"dltensor";

    fn new(description: Description) -> Self {
        Self { description, context: ptr::null_mut(), deleter: delete }
    }
}

impl Header for Versioned {
    const CAPSULE: &CStr = c"dltensor_versioned";

    fn new(description: Description) -> Self {
        // Version 1.1 added the 8-bit floats.
        Self { version: [1, 1], context: ptr::null_mut(), deleter: delete, flags: 0, description }
    }
}

/// A header, and what its pointers point into. The header is first, so the two have one address.
#[repr(C)]
struct Export<H> {
    header: H,
    _strides: Vec<i64>,
    _tensor: Py<Tensor>,
}

pub(crate) fn export<H: Header>(this: Bound<'_, Tensor>) -> PyResult<Bound<'_, PyAny>> {
    let (py, tensor) = (this.py(), this.get());
    let strides: Vec<_> =
        tensor.strides.iter().map(|&bytes| bytes as i64 / i64::from(tensor.itemsize)).collect();
    let header = H::new(Description {
        data: tensor.memory.get().start().cast(),
        device: tensor.memory.get().gpu.map_or([CPU, 0], |gpu| [CUDA, gpu as i32]),
        ndim: tensor.shape.len() as i32,
        code: tensor.dlpack_code,
        bits: tensor.itemsize * 8,
        lanes: 1,
        // The heap is only for 64-bit machines.
        shape: tensor.shape.as_ptr().cast(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    });
    let export = Box::into_raw(Box::new(Export { header, _strides: strides, _tensor: this.unbind() }));
    // SAFETY: the name is static, and the call gives a new reference or sets an error.
    let capsule = unsafe {
        let capsule = ffi::PyCapsule_New(export.cast(), H::CAPSULE.as_ptr(), Some(delete_if_unused::<H>));
        Bound::from_owned_ptr_or_err(py, capsule)
    };
    // SAFETY: with no capsule, nobody else has the export.
    capsule.inspect_err(|_| unsafe { delete::<H>(export.cast()) })
}

/// # Safety
/// The header came from [`export`], and is not used again.
unsafe extern "C" fn delete<H>(header: *mut H) {
    // SAFETY: it is the start of the box that `export` made. Once the interpreter has gone, that is left alone.
    Python::try_attach(|_| drop(unsafe { Box::from_raw(header.cast::<Export<H>>()) }));
}

unsafe extern "C" fn delete_if_unused<H: Header>(capsule: *mut ffi::PyObject) {
    // SAFETY: a capsule that still has its first name owns its header. Neither call sets an error then.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, H::CAPSULE.as_ptr()) != 0 {
            delete::<H>(ffi::PyCapsule_GetPointer(capsule, H::CAPSULE.as_ptr()).cast());
        }
    }
}
