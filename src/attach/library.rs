//! The calls with which another library, such as an MPI, uses the heap's keys in place of its own registrations.
//!
//! Such a library keeps a key after the call. So it gets a [`Hold`] too, and the registration lasts while both
//! the hold and the block do. `surplus` limits what is registered for it.

use std::ops::Range;

use super::attachment::Attachment;
use super::terms::Asker;
use super::withdraw::Cause;
use crate::device::Device;
use crate::error::{Error, ErrorKind};
use crate::os::Essential;
use crate::os::fork::NoFork;
use crate::registrar::reentry;
use crate::space::Hold;

impl<D: Device> Attachment<D> {
    /// The key for a range that is not empty, and a hold on its grains, for a library that will keep both. It
    /// has keys for `keyed` bytes already. `None` means that it should register the range itself.
    pub(crate) fn key_and_hold(
        &self,
        range: Range<usize>,
        keyed: usize,
    ) -> Result<Option<(D::Key, Hold)>, Error> {
        // The request comes from a device that is registering the heap, and must have a key of its own.
        if reentry::is_in_device() {
            return Ok(None);
        }
        match self.attached.table.cover(&range, Asker::Library { keyed }) {
            // It spans freed memory that has just gone, or two registrations.
            Err(error) if error.kind() == ErrorKind::NotInHeap => Ok(None),
            covered => Ok(covered?.and_then(|covered| Some((covered.key, covered.hold?)))),
        }
    }

    /// Ends the registrations on which no library has a hold, though blocks live in them.
    ///
    /// # Safety
    /// Its keys are got from [`key_and_hold`](Self::key_and_hold) alone, and used only while their holds live.
    pub(crate) unsafe fn withdraw_unheld(&self) -> Result<(), Error> {
        let _essential = Essential::begin();
        let _no_fork = NoFork::new();
        if reentry::is_in_device() { Ok(()) } else { self.attached.table.withdraw(Cause::Unheld).result }
    }
}
