//! Revoking an exposed arena, after which its buffers are plain memory.
//!
//! A revoked arena hands out no more buffers. That is what lets one become a [`Buffer`], which may leave its
//! bytes uninitialised, as those of an [`ExposedBuffer`] never are.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::buffer::Buffer;
use super::exposed::{ExposedArena, ExposedBuffer};
use super::kind::sealed::FromBlock;
use crate::attach;
use crate::error::{Error, ErrorKind};
use crate::os::Essential;

impl ExposedArena {
    /// Ends every rkey of the arena now, on every attachment. Its buffers keep their bytes.
    ///
    /// From then on, allocating and asking for a descriptor fail with [`Revoked`](ErrorKind::Revoked), and so
    /// does whoever is waiting for room. **The local keys end too**, so let your own transfers complete first.
    /// Later ones register the memory again, with local rights.
    ///
    /// ```
    /// use rdma_heap::{Access, Arena, testing::TestDevice};
    ///
    /// let nic = rdma_heap::attach_lazily(TestDevice::new())?;
    /// let session = Arena::builder().expose(&nic, Access::REMOTE_WRITE).build()?;
    /// let upload = session.alloc_zeroed(4096)?;
    /// let descriptor = upload.descriptor(&nic)?;
    ///
    /// session.revoke()?;
    /// assert!(nic.device().check_remote(&descriptor, Access::REMOTE_WRITE).is_err());
    /// assert_eq!(upload.into_buffer().unwrap(), [0; 4096]);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a device refuses to deregister. Its peers then keep their access, and every later call fails too.
    /// [`Forked`](ErrorKind::Forked) in a child, which cannot end its parent's keys.
    pub fn revoke(&self) -> Result<(), Error> {
        const FORKED: &str = "this arena was built by the parent of this forked process. Revoke it there.";
        let _essential = Essential::begin();
        let store = &self.store;
        if !store.process.is_current() {
            return Err(Error::fixed(ErrorKind::Forked, FORKED));
        }
        attach::refuse_if_in_device()?;
        // Made now if need be, or a thread that is growing the arena could make and register it after us.
        let zone = store.own_zone()?;
        store.revocation.has_begun.store(true, Relaxed);
        // Pressed for good, so that no cache hands out another block.
        std::mem::forget(store.press());
        let ended = attach::revoke(zone);
        // Release: whoever sees this also sees the caches shut, and peers' last writes.
        store.revocation.is_complete.fetch_or(ended.is_ok(), Release);
        // Each waiter that leaves wakes the next.
        store.wake(1);
        ended
    }
}

impl ExposedBuffer {
    /// The same bytes as a plain [`Buffer`], with no copy, once the arena has been [revoked](ExposedArena::revoke).
    ///
    /// # Errors
    /// This buffer, while peers can reach it. That is always so in a [shared](super::ArenaBuilder::shared) arena.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        let store = self.block.store();
        // Acquire: pairs with `revoke`.
        if store.file.is_some() || !store.revocation.is_complete.load(Acquire) {
            return Err(self);
        }
        let len = self.len();
        let mut buffer = Buffer::from_block(self.block, len);
        // SAFETY: an exposed buffer's bytes are all initialised, and nothing else can write them any more.
        unsafe { buffer.set_len(len) };
        Ok(buffer)
    }
}
