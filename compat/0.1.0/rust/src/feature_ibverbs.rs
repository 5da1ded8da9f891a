//! The module `ibverbs`.

use ibverbs::{Context, ProtectionDomain, QueuePair};
use rdma_heap::ibverbs::{Domain, QueuePairExt, raw_pd};

use crate::prelude::*;

fn functions() {
    let _: fn(&Context, &ProtectionDomain<'_>) -> Result<*mut c_void, Error> = raw_pd;
    let _: fn(Context) -> Result<Domain, Error> = Domain::new;
    let _: fn(&Domain) -> &Context = Domain::context;
    let _: fn(&Domain) -> &ProtectionDomain<'_> = Domain::pd;
    let _: fn(&Domain) -> Result<Verbs, Error> = Domain::verbs;
}

fn posting<Q: QueuePairExt>() {
    let _: unsafe fn(&Q, Source<'_>, u64) -> Result<(), Error> = Q::send;
    let _: unsafe fn(&Q, Sink<'_>, u64) -> Result<(), Error> = Q::receive;
    let _: unsafe fn(&Q, Source<'_>, Descriptor, u64) -> Result<(), Error> = Q::rdma_write;
    let _: unsafe fn(&Q, Sink<'_>, Descriptor, u64) -> Result<(), Error> = Q::rdma_read;
    let _: unsafe fn(&Q, Sink<'_>, Descriptor, u64, u64) -> Result<(), Error> = Q::fetch_add;
    let _: unsafe fn(&Q, Sink<'_>, Descriptor, u64, u64, u64) -> Result<(), Error> = Q::compare_swap;
}

implements!([] Domain: Clone + Debug + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe);
implements!(['a] QueuePair<'a>: QueuePairExt);
