//! Memory with a shape and a type, which is the base class of `Block`.
//!
//! A tensor never changes, is in C order, and is no larger than its memory. Each export holds a reference to it.

use std::ffi::{CString, c_int};
use std::ptr;

use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::dlpack;
use crate::memory::Memory;

#[pyclass(frozen, subclass, module = "rdma_heap._native")]
pub(crate) struct Tensor {
    #[pyo3(get, name = "_memory")]
    pub(crate) memory: Py<Memory>,
    pub(crate) shape: Box<[isize]>,
    /// In bytes.
    pub(crate) strides: Box<[isize]>,
    /// The bytes that it spans.
    #[pyo3(get)]
    nbytes: isize,
    /// The bytes in one element.
    #[pyo3(get)]
    pub(crate) itemsize: u8,
    pub(crate) dlpack_code: u8,
    /// As the `struct` module writes it.
    format: CString,
}

/// The strides and the size in bytes, unless a length is negative or they overflow.
fn lay_out(shape: &[isize], itemsize: u8) -> Option<(Box<[isize]>, isize)> {
    let (mut strides, mut span) = (vec![0; shape.len()], isize::from(itemsize));
    for (stride, &length) in strides.iter_mut().zip(shape).rev() {
        *stride = span;
        span = span.checked_mul(length).filter(|_| length >= 0)?;
    }
    Some((strides.into(), span))
}

#[pymethods]
impl Tensor {
    #[new]
    fn new(
        memory: Py<Memory>,
        shape: Vec<isize>,
        itemsize: u8,
        dlpack_code: u8,
        format: &str,
    ) -> PyResult<Self> {
        let fits = |(_, nbytes): &(_, isize)| itemsize > 0 && nbytes.unsigned_abs() <= memory.get().nbytes;
        let Some((strides, nbytes)) = lay_out(&shape, itemsize).filter(fits) else {
            let nbytes = memory.get().nbytes;
            return Err(PyValueError::new_err(format!(
                "a shape of {shape:?} does not fit in {nbytes} bytes"
            )));
        };
        let format = CString::new(format)?;
        Ok(Self { memory, shape: shape.into(), strides, nbytes, itemsize, dlpack_code, format })
    }

    /// The length of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    fn _capsule(this: Bound<'_, Self>, versioned: bool) -> PyResult<Bound<'_, PyAny>> {
        if versioned {
            dlpack::export::<dlpack::Versioned>(this)
        } else {
            dlpack::export::<dlpack::Legacy>(this)
        }
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        // SAFETY: the interpreter gives us the view to fill.
        let view = unsafe { &mut *view };
        view.obj = ptr::null_mut();
        let (tensor, asks) = (this.get(), |request| flags & request == request);
        if let Some(gpu) = tensor.memory.get().gpu {
            return Err(PyBufferError::new_err(format!(
                "this block is on cuda:{gpu}, where the CPU cannot read it. Use torch.from_dlpack(block)."
            )));
        }
        let long_dimensions = tensor.shape.iter().filter(|&&length| length > 1).count();
        if asks(ffi::PyBUF_F_CONTIGUOUS) && long_dimensions > 1 && tensor.nbytes > 0 {
            return Err(PyBufferError::new_err("a block is in C order, not Fortran order"));
        }
        let if_asked = |request, values: &[isize]| match asks(request) && !values.is_empty() {
            true => values.as_ptr().cast_mut(),
            false => ptr::null_mut(),
        };
        view.buf = tensor.memory.get().start().cast();
        view.len = tensor.nbytes;
        view.itemsize = tensor.itemsize.into();
        view.readonly = 0;
        view.ndim = if asks(ffi::PyBUF_ND) { tensor.shape.len() as c_int } else { 1 };
        view.format =
            if asks(ffi::PyBUF_FORMAT) { tensor.format.as_ptr().cast_mut() } else { ptr::null_mut() };
        view.shape = if_asked(ffi::PyBUF_ND, &tensor.shape);
        view.strides = if_asked(ffi::PyBUF_STRIDES, &tensor.strides);
        view.suboffsets = ptr::null_mut();
        view.internal = ptr::null_mut();
        view.obj = this.into_ptr();
        Ok(())
    }
}
