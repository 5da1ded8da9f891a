//! Whether this thread is inside a device's call.
//!
//! A device may allocate and free, and so come back into this crate. Such a call must never wait for a
//! registration, because the one that it would wait for may be its own thread's.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, ErrorKind};

thread_local! {
    static IS_IN_DEVICE: Cell<bool> = const { Cell::new(false) };
    static REGISTER_DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Whether this thread is inside a device's call for the heap. It must then wait for no registration.
pub(crate) fn is_in_device() -> bool {
    IS_IN_DEVICE.get()
}

/// Sets what [`is_in_device`] answers, and returns what it answered before.
pub(super) fn replace_in_device(is_in_device: bool) -> bool {
    IS_IN_DEVICE.replace(is_in_device)
}

pub(crate) fn refuse_if_in_device() -> Result<(), Error> {
    const NESTED: &str = "a device called back into the heap for something that needs a registration. Inside \
                          `register` and `deregister`, allocate and free only.";
    if is_in_device() { Err(Error::fixed(ErrorKind::InvalidInput, NESTED)) } else { Ok(()) }
}

/// Whether this thread is inside a device's `register`, for the heap, the cache or a grant.
pub(crate) fn is_registering() -> bool {
    REGISTER_DEPTH.get() != 0
}

/// Counts this thread as inside a device's `register` until it is dropped, even if the device panics.
///
/// The count is relaxed: it only tells a caller with a timeout whether to leave the device to another thread.
pub(super) struct Registering<'a>(&'a AtomicUsize);

impl<'a> Registering<'a> {
    pub(super) fn begin(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        REGISTER_DEPTH.set(REGISTER_DEPTH.get() + 1);
        Self(count)
    }
}

impl Drop for Registering<'_> {
    fn drop(&mut self) {
        REGISTER_DEPTH.set(REGISTER_DEPTH.get() - 1);
        self.0.fetch_sub(1, Relaxed);
    }
}
