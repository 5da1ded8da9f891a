//! The heap's errors as Python's own.

use pyo3::PyErr;
use pyo3::exceptions::{PyMemoryError, PyPermissionError, PyRuntimeError, PyValueError};
use rdma_heap::{Error, ErrorKind};

pub(crate) fn raise(error: Error) -> PyErr {
    let text = error.to_string();
    match error.kind() {
        ErrorKind::InvalidInput => PyValueError::new_err(text),
        ErrorKind::OutOfMemory | ErrorKind::ArenaFull | ErrorKind::TimedOut | ErrorKind::Memlock => {
            PyMemoryError::new_err(text)
        }
        ErrorKind::PermissionDenied => PyPermissionError::new_err(text),
        _ => PyRuntimeError::new_err(text),
    }
}
