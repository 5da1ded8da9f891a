//! MPI's protection domain as a device of the heap's, whose registrations are watched for pages that the program drops.

use std::io;
use std::ops::Range;
use std::ptr::NonNull;

use rdma_heap::internal::views::HeapWatch;
use rdma_heap::{Access, Device, Keys, Limits, Verbs};

use crate::settings::{self, Views};

/// Its ended keys go into no quarantine: MPI's own do not, and each would cost a registration.
pub(super) struct Watched(pub(super) Verbs);

/// Whether views can be given. If only the kernel is in the way, that is said once.
pub(super) fn is_ready() -> bool {
    match settings::views() {
        Views::Off => false,
        Views::Unwatched => true,
        Views::Watched => {
            static IS_WATCHING: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
                let explain = |why: &_| {
                    say_once!(
                        "MPI registers its buffers one by one, since {why}. If the program never drops or replaces \
                         pages of its buffers, as with madvise, set RDMA_HEAP_VIEWS=unwatched."
                    )
                };
                HeapWatch::prepare().inspect_err(explain).is_ok()
            });
            *IS_WATCHING
        }
    }
}

/// Whether a range still has the pages that were registered.
pub(super) fn is_unchanged(range: &Range<usize>) -> bool {
    settings::views() == Views::Unwatched || HeapWatch::is_unchanged(range)
}

impl Device for Watched {
    type Key = Keys;
    type Registration = (<Verbs as Device>::Registration, Option<HeapWatch>);

    fn name(&self) -> &str {
        self.0.name()
    }

    fn limits(&self) -> Limits {
        self.0.limits()
    }

    fn numa_node(&self) -> Option<u32> {
        self.0.numa_node()
    }

    fn identity(&self) -> Option<u128> {
        self.0.identity()
    }

    unsafe fn register(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Keys, Self::Registration)> {
        let pages = memory.addr().get()..memory.addr().get() + memory.len();
        let watch = (settings::views() == Views::Watched).then(|| HeapWatch::begin(pages)).transpose();
        let watch = watch.map_err(|why| {
            io::Error::other(format!(
                "its pages cannot be watched ({why:?}): hugetlb pages need Linux 5.19, and libfabric needs \
                 FI_MR_CACHE_MONITOR=memhooks"
            ))
        })?;
        // SAFETY: the caller's conditions are the inner device's.
        let (keys, registration) = unsafe { self.0.register(memory, access) }?;
        Ok((keys, (registration, watch)))
    }

    unsafe fn deregister(&self, (registration, _watch): Self::Registration) -> io::Result<()> {
        // SAFETY: it came from the inner device.
        unsafe { self.0.deregister(registration) }
    }
}
