//! What a cache has done, and why it could not watch.

use std::fmt;

use crate::os::Errno;

/// A snapshot of a [`RegistrationCache`](super::RegistrationCache).
///
/// Local access to a registered region of the heap is neither a hit nor a miss: it needs no entry.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct CacheStats {
    /// Whether entries can outlive their guards at all.
    pub mode: CacheMode,
    /// Calls that an entry served.
    pub hits: u64,
    /// Calls that went to the device, adoptions apart.
    pub misses: u64,
    /// Entries that went for a cap, a full device or a flush.
    pub evictions: u64,
    /// Entries that were closed because their pages went, or by `invalidate`.
    pub invalidations: u64,
    /// Misses whose memory could not be watched, and whose entry therefore went with its guard.
    pub unwatchable: u64,
    /// The reason for the latest of those.
    pub last_unwatchable: Option<Unwatchable>,
    /// The cache's registrations now.
    pub entries: usize,
    /// Those of them that a guard or an adopted buffer holds.
    pub held: usize,
    /// The sum of their lengths, held or not.
    pub bytes: usize,
    /// The cap on watched entries.
    pub max_entries: usize,
    /// The cap on the sum of their lengths.
    pub max_bytes: usize,
}

/// How a cache treats foreign memory that it has not adopted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum CacheMode {
    /// Entries for private anonymous memory outlive their guards, and userfaultfd keeps them fresh.
    #[default]
    Watching,
    /// Every entry goes with its guard.
    Unwatched(Unwatchable),
}

/// Why memory is not watched. Its `Display` says what to change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Unwatchable {
    /// The cache was built with `watch(false)`, or with a cap of zero.
    Disabled,
    /// The device is not [keyed](crate::Limits::keyed), so an idle entry would catch unrelated transfers.
    UnkeyedDevice,
    /// The `userfaultfd` system call is forbidden or missing.
    Forbidden,
    /// The kernel's userfaultfd lacks something that the cache relies on.
    OldKernel,
    /// The kernel can drop pages with no event, and the cache was not built with
    /// [`watch(true)`](super::CacheBuilder::watch).
    GuardRegions,
    /// There was no descriptor, thread or memory to spare.
    NoResources,
    /// The program closed the cache's descriptor.
    Closed,
    /// The cache was made by the parent of this forked process.
    Forked,
    /// `/proc/self/maps` is unreadable, or shows nothing at the address.
    UnknownMapping,
    /// The mapping is shared, so its pages can go with no event.
    SharedMapping,
    /// The mapping is of a file, so its pages can go with no event.
    FileMapping,
    /// The CPU cannot read the mapping, as with a GPU's memory, whose driver reuses it with no event.
    DeviceMemory,
    /// Another userfaultfd watches the mapping.
    WatchedByAnother,
    /// The kernel does not watch this kind of mapping.
    Unsupported,
    /// Watching has kept many of the process's mappings from merging, and one more watch could add to them.
    TooManyMappings,
}

impl Unwatchable {
    /// From a failure to open a userfaultfd, or to watch a plain page with it.
    pub(super) fn from_setup(errno: Errno) -> Self {
        match errno.0 {
            libc::EINVAL => Self::OldKernel,
            libc::EMFILE | libc::ENFILE | libc::ENOMEM => Self::NoResources,
            _ => Self::Forbidden,
        }
    }
}

impl fmt::Display for Unwatchable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Disabled => "watching is turned off for this cache",
            Self::UnkeyedDevice => "this device finds registrations by address, so none may outlive its guard; adopt the buffer",
            Self::Forbidden => {
                "the userfaultfd system call is forbidden or missing; allow it and close_range in the seccomp profile \
                 (Docker's default blocks the first), and use a kernel with CONFIG_USERFAULTFD"
            }
            Self::OldKernel => {
                "this kernel's userfaultfd cannot prove an entry fresh; that needs write-protect mode and Linux \
                 5.15 (6.10 on arm64)"
            }
            Self::GuardRegions => {
                "this kernel's madvise(MADV_GUARD_INSTALL) drops pages with no event; adopt the buffer, or if the \
                 program never makes that call on it, ask for `watch(true)` (in C, rdma_heap_watch_foreign)"
            }
            Self::NoResources => "there was no descriptor, thread or memory to spare; see `ulimit -n` and `ulimit -u`",
            Self::Closed => "the program closed the cache's userfaultfd; make a new cache",
            Self::Forked => "the cache belongs to the parent of this forked process; attach again and make a new one",
            Self::UnknownMapping => "/proc/self/maps is unreadable or has nothing at that address; is /proc mounted?",
            Self::SharedMapping => "a shared mapping can lose its pages with no event; adopt it or hold a guard",
            Self::FileMapping => "a mapped file can lose its pages with no event; adopt it or hold a guard",
            Self::DeviceMemory => "a driver can reuse its device's memory with no event; hold a guard",
            Self::WatchedByAnother => "another userfaultfd watches the mapping; adopt it or hold a guard",
            Self::Unsupported => {
                "the kernel does not watch this kind of mapping (hugetlb needs Linux 5.19); adopt it or hold a guard"
            }
            Self::TooManyMappings => {
                "watching has split the process's memory into many mappings, which count against \
                 vm.max_map_count; allocate buffers before registering any, reuse them, or adopt them"
            }
        })
    }
}

impl fmt::Display for CacheMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Watching => f.write_str("watching with userfaultfd"),
            Self::Unwatched(reason) => write!(f, "not watching: {reason}"),
        }
    }
}
