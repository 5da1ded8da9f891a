//! Ending an attachment, with proof that no key of it is left.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::attachment::Attachment;
use crate::device::Device;
use crate::error::{Error, ErrorKind};

impl<D: Device> Attachment<D> {
    /// Deregisters everything. After `Ok`, no key of this attachment works.
    ///
    /// This must be the last handle: clones, caches, their guards and grants are handles too. It is dropped
    /// either way. To give up one handle of several, just drop it.
    ///
    /// ```
    /// use rdma_heap::{Access, testing::TestDevice};
    ///
    /// let device = TestDevice::new();
    /// let nic = rdma_heap::attach(device.clone())?;
    /// let grant = nic.grant(vec![7u8; 64], Access::REMOTE_READ)?;
    /// assert!(nic.clone().detach().is_err());
    ///
    /// drop(grant);
    /// nic.detach()?;
    /// assert_eq!(device.registered_bytes(), 0);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if another handle keeps the device attached.
    /// [`Device`](ErrorKind::Device) if the device refuses to end a key, or has refused before to end one that
    /// peers can use; that memory is never released. [`Forked`](ErrorKind::Forked) in a child, whose parent's keys
    /// go on working.
    pub fn detach(self) -> Result<(), Error> {
        let registrar = self.registrar().clone();
        registrar.check_process()?;
        let (name, others) = (&registrar.name, Arc::strong_count(&self.attached) - 1);
        let Some(last) = Arc::into_inner(self.attached) else {
            let text = format_args!(
                "{name} is still attached (other handles: {others}; keys that peers can use: {}). Drop every \
                 clone, cache, guard and grant first.",
                registrar.open_to_peers.load(Relaxed)
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        };
        last.close()?;
        match registrar.open_to_peers.load(Relaxed) {
            0 => Ok(()),
            keys => {
                let cause = registrar.left_open.get();
                let why = cause.map_or_else(String::new, |cause| format!(" {cause}"));
                let text = format_args!(
                    "{name} is detached, but had refused to end {keys} of the keys that peers can use. Destroy \
                     their queue pairs to shut them out.{why}"
                );
                Err(Error::new(ErrorKind::Device, text).with_errno(cause.and_then(Error::raw_os_error)))
            }
        }
    }
}
