//! Using the heap with the [`ibverbs`] crate, release 0.9.2.
//!
//! That crate registers only memory of its own, and hides its handles. [`Domain`] lets the heap attach
//! to one of its protection domains, and [`QueuePairExt`] posts our segments on its queue pairs.
//!
//! ```no_run
//! use rdma_heap::ibverbs::{Domain, QueuePairExt};
//!
//! #[global_allocator]
//! static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let context = ibverbs::devices()?.get(0).ok_or("no device")?.open()?;
//! let domain = Domain::new(context)?;
//! let nic = rdma_heap::attach(domain.verbs()?)?;
//!
//! let cq = domain.context().create_cq(16, 0)?;
//! let qp = domain.pd().create_qp(&cq, &cq, ibverbs::ibv_qp_type::IBV_QPT_RC).build()?;
//! # let peer = qp.endpoint();
//! let qp = qp.handshake(peer)?;
//!
//! let message = b"hello".to_vec();
//! // SAFETY: `message` and `nic` are left alone until the completion has been polled.
//! unsafe { qp.send(nic.locate(&message)?, 1)? };
//! while cq.poll(&mut [Default::default()])?.is_empty() {}
//! # Ok(()) }
//! ```

mod gid_table;
mod layout;
mod post;

use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use ::ibverbs::{Context, ProtectionDomain};
pub use layout::{raw_pd, raw_qp};
pub use post::QueuePairExt;

use super::verbs::refused;
use crate::os::fork::Process;
use crate::{Error, Verbs};

/// A [`Context`] and a [`ProtectionDomain`] in it, owned together.
///
/// A `ProtectionDomain` borrows its context, and panics if it is dropped with memory still registered,
/// whereas an attachment may last for any time. So the attachment holds a clone of this, and both are
/// released with the last clone, though never by a forked child.
#[derive(Clone)]
pub struct Domain(Arc<Owned>);

struct Owned {
    parts: ManuallyDrop<Parts>,
    process: Process,
}

/// Dropped in this order, since the first really borrows from the second.
struct Parts {
    pd: ProtectionDomain<'static>,
    context: Arc<Context>,
}

impl Domain {
    /// Makes a protection domain in `context`.
    ///
    /// It also mends the context's GID table. `ibverbs` closes up the holes in it, and then panics on
    /// any index after the first hole, which in a container may be every index. Here each hole gets a
    /// zero GID, so that `set_gid_index` takes the index that the kernel shows. To do that, it opens the
    /// device again in place of `context`.
    ///
    /// # Errors
    /// If the device refuses.
    pub fn new(context: Context) -> Result<Self, Error> {
        let context = Arc::new(gid_table::without_holes(context)?);
        // SAFETY: the context stays where it is until after the domain has gone, and `pd` lends the
        // domain out only with the lifetime of `self`.
        let pd = unsafe { &*Arc::as_ptr(&context) }.alloc_pd();
        let pd = pd.map_err(|error| refused("the device", "make a protection domain", &error))?;
        Ok(Self(Arc::new(Owned {
            parts: ManuallyDrop::new(Parts { pd, context }),
            process: Process::current(),
        })))
    }

    /// For making completion queues.
    pub fn context(&self) -> &Context {
        &self.0.parts.context
    }

    /// For making queue pairs.
    pub fn pd(&self) -> &ProtectionDomain<'_> {
        &self.0.parts.pd
    }

    /// The device to attach. It keeps the domain alive.
    ///
    /// # Errors
    /// If the device does not answer.
    pub fn verbs(&self) -> Result<Verbs, Error> {
        // SAFETY: the clone keeps the domain alive.
        unsafe { Verbs::from_raw_pd(raw_pd(self.context(), self.pd())?, self.clone()) }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: this is their last use.
            unsafe { ManuallyDrop::drop(&mut self.parts) };
        }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain").finish_non_exhaustive()
    }
}
