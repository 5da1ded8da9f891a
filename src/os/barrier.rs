//! A fence in two halves, of which one thread pays for both.
//!
//! A thread that stores, calls [`light`] and loads, and another that stores, calls [`heavy`] and loads,
//! cannot both miss the other's store. The light half costs no instruction.

use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use rustix::thread::{MembarrierCommand, membarrier};

use super::Errno;

/// Call it once, before [`heavy`]. It is quickest while the process has one thread, and children inherit it.
pub(crate) fn prepare() {
    // A failure shows again, and is reported, when the barrier is first needed.
    _ = membarrier(MembarrierCommand::RegisterPrivateExpedited);
}

/// The cheap half. It only keeps the compiler from moving the load before the store.
#[inline(always)]
pub(crate) fn light() {
    compiler_fence(SeqCst);
}

/// Has every running thread of this process execute a full fence. Needs Linux 4.14.
pub(crate) fn heavy() -> Result<(), Errno> {
    Ok(membarrier(MembarrierCommand::PrivateExpedited)?)
}
