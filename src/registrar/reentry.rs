//! Whether this thread is inside a device's call.
//!
//! A device may allocate and free, and so come back into this crate. Such a call must never wait for a
//! registration, because the one that it would wait for may be its own thread's.

use std::cell::Cell;

use crate::error::{Error, ErrorKind};

thread_local! {
    static IS_IN_DEVICE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a device's call for the heap. It must then wait for no registration.
pub(crate) fn is_in_device() -> bool {
    IS_IN_DEVICE.get()
}

/// Sets what [`is_in_device`] answers, and returns what it answered before.
pub(crate) fn replace_in_device(is_in_device: bool) -> bool {
    IS_IN_DEVICE.replace(is_in_device)
}

pub(crate) fn refuse_if_in_device() -> Result<(), Error> {
    const NESTED: &str = "a device called back into the heap for something that needs a registration. Inside \
                          `register` and `deregister`, allocate and free only.";
    if is_in_device() { Err(Error::fixed(ErrorKind::InvalidInput, NESTED)) } else { Ok(()) }
}
