//! Giving up a handle, and telling the caller when that does not end the attachment.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::attachment::Attachment;
use super::lifetime::Attached;
use crate::device::Device;
use crate::error::{Error, ErrorKind};
use crate::os::notice;

impl<D: Device> Attachment<D> {
    /// Drops this handle. If it is the last, deregisters everything and reports what a drop cannot.
    ///
    /// Clones, caches, their guards and grants are handles too. While one is left nothing is deregistered, and
    /// if peers then still have access, one line on standard error says so. To be sure that they have none,
    /// call [`try_detach`](Self::try_detach).
    ///
    /// ```
    /// let device = rdma_heap::testing::TestDevice::new();
    /// let nic = rdma_heap::attach(device.clone())?;
    /// assert!(device.registered_bytes() > 0);
    /// nic.detach()?;
    /// assert_eq!(device.registered_bytes(), 0);
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the device refuses to deregister. That memory is then never released.
    pub fn detach(self) -> Result<(), Error> {
        match self.into_last() {
            Ok(last) => last.close(),
            Err(remains) => {
                if remains.open_to_peers != 0 {
                    notice::once!(Other, "detach: {}", remains.error());
                }
                Ok(())
            }
        }
    }

    /// Like [`detach`](Self::detach), but succeeds only if this was the last handle. After `Ok`, no key of this
    /// attachment works. The handle is dropped either way.
    ///
    /// ```
    /// # use rdma_heap::{Access, testing::TestDevice};
    /// let nic = rdma_heap::attach(TestDevice::new())?;
    /// let grant = nic.grant(vec![7u8; 64], Access::REMOTE_READ)?;
    /// assert!(nic.clone().try_detach().is_err());
    /// drop(grant);
    /// nic.try_detach()?;
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if a clone, a cache, a guard or a grant keeps the device
    /// attached. [`Device`](ErrorKind::Device) if the device refuses to end a key, or has refused before to end
    /// one that peers can use.
    pub fn try_detach(self) -> Result<(), Error> {
        let registrar = self.registrar().clone();
        registrar.check_process()?;
        self.into_last().map_err(|remains| remains.error())?.close()?;
        match registrar.open_to_peers.load(Relaxed) {
            0 => Ok(()),
            keys => {
                let text = format_args!(
                    "{} is detached, but had refused to end {keys} of the keys that peers can use. Destroy their \
                     queue pairs to shut them out.",
                    registrar.name
                );
                Err(Error::new(ErrorKind::Device, text))
            }
        }
    }

    /// Gives up this handle. Returns what the handles shared if it was the last, and otherwise what is left.
    fn into_last(self) -> Result<Attached<D>, Remains> {
        let remains = Remains {
            name: self.registrar().name.clone(),
            handles: Arc::strong_count(&self.attached) - 1,
            open_to_peers: self.registrar().open_to_peers.load(Relaxed),
        };
        Arc::into_inner(self.attached).ok_or(remains)
    }
}

/// What was left of an attachment when one handle went.
struct Remains {
    name: Arc<str>,
    handles: usize,
    open_to_peers: usize,
}

impl Remains {
    fn error(&self) -> Error {
        let Self { name, handles, open_to_peers } = self;
        let text = format_args!(
            "{name} is still attached (other handles: {handles}; keys that peers can use: {open_to_peers}). Drop \
             every clone, cache, guard and grant first."
        );
        Error::new(ErrorKind::InvalidInput, text)
    }
}
