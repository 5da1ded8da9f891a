//! The two things that decide what is registered: the attachment's terms, and who is asking.

use crate::device::Access;
use crate::pool::State;

/// How an attachment treats the heap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Terms {
    /// For all memory but an exposed arena's.
    pub(crate) access: Access,
    /// It registers memory only when asked about it, or when an exposed arena names it.
    pub(crate) lazy: bool,
    /// It is lazy, and answers for another library: so it registers exposed arenas too, with `access`.
    pub(crate) for_library: bool,
}

impl Terms {
    /// Whether it registers as little of a zone as it can. It may be one of hundreds, a tenant each.
    pub(super) fn is_sparing(self, zone: &State) -> bool {
        self.lazy && !self.for_library && !zone.is_exposed()
    }
}

/// Who is asking, which decides how far to go for them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asker {
    /// `try_locate`: it registers nothing and waits for nothing.
    TryLocate,
    /// `locate`: anything, down to the slice alone.
    Locate,
    /// `locate_async`, on a worker, which has other things to do than wait for another thread.
    Worker,
    /// The cache, which can register the bytes for a moment instead, and must be left the room to.
    Cache,
    /// Another library, which keeps the key and can register for itself. It has keys for this many bytes.
    Library { keyed: usize },
    /// A new attachment, or `reserve`, for whatever blocks there are.
    Attach,
    /// An arena, for blocks that must never miss. It alone says what rights exposed memory gets. One
    /// that may not wait for another thread gets `NotRegistered`.
    Arena { access: Access, may_wait: bool },
    /// `reserve`: these grains and no others.
    Reserve,
}
