//! An arena as NumPy's allocator, by the handler of NEP 49.
//!
//! NumPy keeps the handler's capsule in each array that it allocated, so the handler outlives them. It may call the
//! handler without the GIL, and while an exception is being raised, so the handler takes the GIL and runs no Python.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::memory::Memory;
use crate::pool::Pool;

/// The place of `PyDataMem_SetHandler` in NumPy's table of functions, in 1.22 and every release since.
const SET_HANDLER: usize = 304;

/// The memory of NumPy's arrays, by its address.
static ARRAYS: Mutex<BTreeMap<usize, Py<Memory>>> = Mutex::new(BTreeMap::new());

fn arrays(_: Python<'_>) -> MutexGuard<'static, BTreeMap<usize, Py<Memory>>> {
    ARRAYS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `PyDataMem_Handler`, version 1. Its context, which each function is given, is a reference to the pool.
#[repr(C)]
struct Handler {
    name: [u8; 127],
    version: u8,
    pool: Py<Pool>,
    malloc: unsafe extern "C" fn(*mut ffi::PyObject, usize) -> *mut u8,
    calloc: unsafe extern "C" fn(*mut ffi::PyObject, usize, usize) -> *mut u8,
    realloc: unsafe extern "C" fn(*mut ffi::PyObject, *mut u8, usize) -> *mut u8,
    free: extern "C" fn(*mut ffi::PyObject, *mut u8, usize),
}

/// Gives null for any failure, which NumPy raises as a `MemoryError`.
///
/// # Safety
/// `pool` is a live handler's context.
unsafe fn allocate(pool: *mut ffi::PyObject, bytes: usize, zeroed: bool) -> *mut u8 {
    let start = Python::try_attach(|py| {
        // SAFETY: the handler holds a reference to its pool.
        let pool = unsafe { Bound::from_borrowed_ptr(py, pool).cast_into_unchecked() };
        let memory = Py::new(py, Pool::take(pool, bytes, zeroed, 0.0).ok()?).ok()?;
        let start = memory.get().start();
        let earlier = arrays(py).insert(start.addr(), memory);
        debug_assert!(earlier.is_none(), "one block was given to two arrays");
        Some(start)
    });
    start.flatten().unwrap_or(ptr::null_mut())
}

unsafe extern "C" fn malloc(pool: *mut ffi::PyObject, bytes: usize) -> *mut u8 {
    // SAFETY: NumPy passes the context.
    unsafe { allocate(pool, bytes, false) }
}

unsafe extern "C" fn calloc(pool: *mut ffi::PyObject, count: usize, size: usize) -> *mut u8 {
    // SAFETY: NumPy passes the context.
    unsafe { allocate(pool, count.saturating_mul(size), true) }
}

unsafe extern "C" fn realloc(pool: *mut ffi::PyObject, old: *mut u8, bytes: usize) -> *mut u8 {
    let old_bytes = Python::try_attach(|py| arrays(py).get(&old.addr()).map(|memory| memory.get().nbytes));
    // SAFETY: NumPy passes the context.
    let new = unsafe { allocate(pool, bytes, false) };
    if let (Some(Some(old_bytes)), false) = (old_bytes, new.is_null()) {
        // SAFETY: they are two live blocks, each at least that long.
        unsafe { ptr::copy_nonoverlapping(old, new, old_bytes.min(bytes)) };
        free(pool, old, old_bytes);
    }
    new
}

extern "C" fn free(_: *mut ffi::PyObject, start: *mut u8, _: usize) {
    Python::try_attach(|py| {
        let memory = arrays(py).remove(&start.addr());
        // Not under the lock.
        drop(memory);
    });
}

/// A handler that allocates from the pool.
#[pyfunction]
pub(crate) fn numpy_handler(pool: Bound<'_, Pool>) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn delete(capsule: *mut ffi::PyObject) {
        // SAFETY: the capsule owns its box, and has the name that it was made with.
        let handler = unsafe { ffi::PyCapsule_GetPointer(capsule, c"mem_handler".as_ptr()) };
        // SAFETY: no array has the handler any more.
        Python::try_attach(|_| drop(unsafe { Box::from_raw(handler.cast::<Handler>()) }));
    }

    let (py, mut name) = (pool.py(), [0; _]);
    name[..9].copy_from_slice(b"rdma_heap");
    let handler = Box::new(Handler { name, version: 1, pool: pool.unbind(), malloc, calloc, realloc, free });
    // SAFETY: the name is static, and the call gives a new reference or sets an error.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(Box::into_raw(handler).cast(), c"mem_handler".as_ptr(), Some(delete));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

/// Sets the handler of this thread or task, and gives the one before. `table` is the `_ARRAY_API` of NumPy.
#[pyfunction]
pub(crate) fn set_numpy_handler<'py>(
    table: Bound<'py, PyCapsule>,
    handler: Bound<'py, PyCapsule>,
) -> PyResult<Bound<'py, PyAny>> {
    type SetHandler = unsafe extern "C" fn(*mut ffi::PyObject) -> *mut ffi::PyObject;
    handler.pointer_checked(Some(c"mem_handler"))?;
    let functions = table.pointer_checked(None)?.cast::<*const c_void>();
    // SAFETY: the table has that function there. It gives a new reference, or sets an error.
    unsafe {
        let set_handler = functions.add(SET_HANDLER).cast::<SetHandler>().read();
        Bound::from_owned_ptr_or_err(table.py(), set_handler(handler.as_ptr()))
    }
}

/// The memory of NumPy's arrays in shared arenas.
#[pyfunction]
pub(crate) fn numpy_memory(py: Python<'_>) -> Vec<Py<Memory>> {
    arrays(py)
        .values()
        .filter(|memory| memory.get().offset.is_some())
        .map(|memory| memory.clone_ref(py))
        .collect()
}
