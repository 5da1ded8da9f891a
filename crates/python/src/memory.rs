//! The bytes of one block: an arena's of this process, or another process's, on lease.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rdma_heap::ArenaView;

use crate::error::raise;
use crate::pool::Pool;
use crate::source::{Buffer, Taken};

#[pyclass(frozen, weakref, module = "rdma_heap._native")]
pub(crate) struct Memory {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    pub(crate) nbytes: usize,
    /// Where it is in its arena's file, if that is shared.
    #[pyo3(get)]
    pub(crate) offset: Option<usize>,
    /// The GPU whose memory it is.
    #[pyo3(get)]
    pub(crate) gpu: Option<usize>,
    /// No other memory of this process has had this number.
    #[pyo3(get)]
    serial: u64,
    keeper: Keeper,
}

enum Keeper {
    /// Each stream's handle has with it the object that keeps the stream alive.
    Own {
        buffer: Buffer,
        pool: Py<Pool>,
        streams: Mutex<Vec<(usize, Py<PyAny>)>>,
    },
    Leased {
        lease: Py<PyAny>,
        _mapping: Py<Mapping>,
    },
}

fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

impl Memory {
    pub(crate) fn own(pool: Py<Pool>, Taken { buffer, address, offset }: Taken, nbytes: usize) -> Self {
        let gpu = pool.get().gpu();
        let keeper = Keeper::Own { buffer, pool, streams: Mutex::default() };
        Self { address, nbytes, offset, gpu, serial: next_serial(), keeper }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }
}

#[pymethods]
impl Memory {
    #[getter]
    fn pool(&self) -> Option<&Py<Pool>> {
        if let Keeper::Own { pool, .. } = &self.keeper { Some(pool) } else { None }
    }

    #[getter]
    fn lease(&self) -> Option<&Py<PyAny>> {
        if let Keeper::Leased { lease, .. } = &self.keeper { Some(lease) } else { None }
    }

    /// It does nothing for pageable memory, which a copy has finished with when it returns.
    fn record_stream(&self, handle: usize, stream: Py<PyAny>) {
        if let Keeper::Own { streams, .. } = &self.keeper {
            let mut streams = streams.lock().unwrap_or_else(PoisonError::into_inner);
            if streams.iter().all(|&(recorded, _)| recorded != handle) {
                streams.push((handle, stream));
            }
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Keeper::Own { buffer, pool, streams } = &mut self.keeper
            && let Some(waiting) = &pool.get().streams
        {
            let streams = streams.get_mut().unwrap_or_else(PoisonError::into_inner);
            waiting.retire(buffer, streams.iter().map(|&(handle, _)| handle));
        }
    }
}

/// The whole of another process's shared arena.
#[pyclass(frozen, weakref, module = "rdma_heap._native")]
pub(crate) struct Mapping(ArenaView);

#[pymethods]
impl Mapping {
    #[new]
    fn new(fd: c_int) -> PyResult<Self> {
        // SAFETY: the caller has just received it, and closes it afterwards.
        ArenaView::map(unsafe { BorrowedFd::borrow_raw(fd) }).map(Self).map_err(raise)
    }

    fn memory(this: Bound<'_, Self>, offset: usize, nbytes: usize, lease: Py<PyAny>) -> PyResult<Memory> {
        let view = &this.get().0;
        if offset.saturating_add(nbytes) > view.size() {
            return Err(PyValueError::new_err(format!(
                "{nbytes} bytes at {offset} are not in the arena's file"
            )));
        }
        let address = view.as_ptr().expose_provenance() + offset;
        let keeper = Keeper::Leased { lease, _mapping: this.unbind() };
        Ok(Memory { address, nbytes, offset: Some(offset), gpu: None, serial: next_serial(), keeper })
    }
}
