//! Who may do what to registered memory.

use std::{fmt, ops};

/// A set of rights, joined with `|`. The local device can always read.
///
/// ```
/// use rdma_heap::Access;
///
/// let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
/// assert!(access.is_remote() && access.contains(Access::LOCAL_WRITE));
/// assert!(!access.contains(Access::REMOTE_ATOMIC));
/// ```
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Access(u8);

impl Access {
    /// The local device reads the memory, as for a send.
    pub const LOCAL_READ: Self = Self(0);
    /// The local device also writes it, as for a receive.
    pub const LOCAL_WRITE: Self = Self(1);
    /// Peers write it. Includes `LOCAL_WRITE`, as verbs demands.
    pub const REMOTE_WRITE: Self = Self(2 | 1);
    /// Peers read it.
    pub const REMOTE_READ: Self = Self(4);
    /// Peers do atomic operations on it. Includes `LOCAL_WRITE`, as verbs demands.
    pub const REMOTE_ATOMIC: Self = Self(8 | 1);

    /// Whether every right in `other` is in `self`.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// Whether peers get any right.
    #[inline]
    pub const fn is_remote(self) -> bool {
        self.0 > Self::LOCAL_WRITE.0
    }

    /// `self | other`, for `const` code.
    #[inline]
    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The same rights as `ibv_access_flags`.
    pub(crate) const fn ibv_bits(self) -> u32 {
        self.0 as u32
    }
}

impl ops::BitOr for Access {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.contains(Self::LOCAL_WRITE) { "LOCAL_WRITE" } else { "LOCAL_READ" })?;
        let remote =
            [(Self::REMOTE_READ, "READ"), (Self::REMOTE_WRITE, "WRITE"), (Self::REMOTE_ATOMIC, "ATOMIC")];
        remote
            .iter()
            .filter(|(right, _)| self.contains(*right))
            .try_for_each(|(_, name)| write!(f, " | REMOTE_{name}"))
    }
}
