//! `rdma_heap._native`: what the Python package cannot do in Python.
//!
//! Users see only the classes in the `rdma_heap` folder, which check their arguments. `_native.pyi` has the types of
//! what is here.
//!
//! Every [`Memory`](memory::Memory) is made and dropped under the GIL, and no lock that a forked child takes is
//! held while the GIL is released. So `os.fork` finds none of those taken.

mod error;
mod progress;
mod source;
mod streams;

mod memory;
mod pool;

mod dlpack;
mod numpy;
mod stats;
mod tensor;
mod torch;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rdma_heap::Size;

/// Reads a size as the heap's variables do.
#[pyfunction]
fn parse_size(text: &str) -> PyResult<usize> {
    let size = Size::parse(text).map_err(|problem| PyValueError::new_err(format!("{text:?} {problem}")))?;
    Ok(size.0)
}

/// Writes a size as the heap's messages do.
#[pyfunction]
fn format_size(bytes: usize) -> String {
    Size(bytes).to_string()
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::{
        format_size,
        memory::{Mapping, Memory},
        numpy::{numpy_handler, numpy_memory, set_numpy_handler},
        parse_size,
        pool::Pool,
        stats::stats,
        tensor::Tensor,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
