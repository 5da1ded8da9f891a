//! Why there is no memory. A value that can be made and printed without allocating.

use std::fmt;

use crate::os::{Errno, pages};
use crate::settings::Pages;
use crate::size::{GIB, Size};

/// Sizes are in bytes. Each variant is explained by its message, below.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Failure {
    Window(Errno),
    SideTables(Errno),
    Limit { wanted: usize, held: usize, limit: usize },
    Fragmented { wanted: usize, held: usize, in_use: usize, limit: usize },
    Addresses { wanted: usize, heap: usize },
    Occupied { offset: usize, len: usize, heap: usize },
    Foreign,
    NoFile(Errno),
    FileClosed,
    FileSize { wanted: usize, limit: usize },
    Locked { wanted: usize },
    Commit { wanted: usize, errno: Errno },
    NoTransparent(&'static str),
    NoHugetlb { page: usize },
    HugetlbPool { wanted: usize, page: usize, free: usize },
    HugetlbDenied { wanted: usize, page: usize, errno: Errno },
}

impl Failure {
    /// Why the kernel would not map `wanted` bytes on these pages, or fault them in.
    pub(crate) fn of_mapping(errno: Errno, wanted: usize, pages: Pages) -> Self {
        match (errno.0, pages.hugetlb_size()) {
            (libc::EEXIST, _) => Self::Foreign,
            (libc::EBADF, _) => Self::FileClosed,
            (libc::EAGAIN, _) => Self::Locked { wanted },
            (_, None) => Self::Commit { wanted, errno },
            (_, Some(page)) => match pages::hugetlb_available(page) {
                None => Self::NoHugetlb { page },
                Some(free) if free < wanted / page => Self::HugetlbPool { wanted, page, free },
                Some(_) => Self::HugetlbDenied { wanted, page, errno },
            },
        }
    }

    /// Blames fragmentation for a refusal at the limit, if that is far above the bytes `in_use`.
    pub(crate) fn given_use(self, in_use: usize, asked: usize) -> Self {
        match self {
            Self::Limit { wanted, held, limit } if in_use.saturating_add(asked) <= limit / 4 * 3 => {
                Self::Fragmented { wanted, held, in_use, limit }
            }
            other => other,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Window(errno) => write!(
                f,
                "the kernel gave no addresses for the heap ({errno}). Check `ulimit -v`, and `ulimit -l` if \
                 the program calls mlockall."
            ),
            Self::SideTables(errno) => write!(
                f,
                "the kernel gave no memory for the heap's own tables ({errno}). Check `ulimit -v`, \
                 vm.overcommit_memory and vm.max_map_count."
            ),
            Self::Limit { wanted, held, limit } => write!(
                f,
                "the heap holds {} and needs {} more, but its limit is {}. Raise RDMA_HEAP_LIMIT.",
                Size(held),
                Size(wanted),
                Size(limit)
            ),
            Self::Fragmented { wanted, held, in_use, limit } => write!(
                f,
                "the heap is fragmented: it holds {} for {} in use and needs {} more, but its limit is {}. \
                 Copy the blocks that `should_move` names, or raise RDMA_HEAP_LIMIT.",
                Size(held),
                Size(in_use),
                Size(wanted),
                Size(limit)
            ),
            Self::Addresses { wanted, heap } => write!(
                f,
                "the heap spans {} of addresses and has no free, aligned run of {}. Ask for less.",
                Size(heap),
                Size(wanted)
            ),
            Self::Occupied { offset, len, heap } => write!(
                f,
                "the {} at offset {offset:#x} are in use, or outside this heap of {}. Choose a free \
                 offset in the lower half of the heap.",
                Size(len),
                Size(heap)
            ),
            Self::Foreign => f.write_str("something else is mapped inside the heap; see /proc/PID/maps."),
            Self::NoFile(errno) => write!(
                f,
                "the kernel gave no file for a shared arena (memfd_create: {errno}). Check `ulimit -n`, and the \
                 container's seccomp profile."
            ),
            Self::FileClosed => {
                f.write_str("the program has closed a shared arena's file. Leave it out of `close_range`.")
            }
            Self::FileSize { wanted, limit } => write!(
                f,
                "a shared arena needs a file of {}, but `ulimit -f` is {}. Raise that, or lower the arena's limit.",
                Size(wanted),
                Size(limit)
            ),
            Self::Locked { wanted } => write!(
                f,
                "the program has called mlockall(MCL_FUTURE), so all memory counts against the memlock limit, \
                 which has no room for {} more. Raise `ulimit -l`, or leave MCL_FUTURE out.",
                Size(wanted)
            ),
            Self::Commit { wanted, errno } => write!(
                f,
                "the kernel refused {} ({errno}). Check free memory, `ulimit -v`, `ulimit -d`, \
                 vm.overcommit_memory and vm.max_map_count.",
                Size(wanted)
            ),
            Self::NoTransparent(why) => {
                write!(f, "transparent huge pages were asked for, but {why}. Or choose RDMA_HEAP_PAGES=auto.")
            }
            Self::NoHugetlb { page } => write!(
                f,
                "this kernel has no hugetlb pages of {}; /sys/kernel/mm/hugepages lists its sizes.",
                Size(page)
            ),
            Self::HugetlbPool { wanted, page, free } => write!(
                f,
                "the hugetlb pool has {free} free pages of {}, and {} are needed. Raise \
                 /sys/kernel/mm/hugepages/hugepages-{}kB/nr_hugepages.",
                Size(page),
                wanted / page,
                page >> 10
            ),
            Self::HugetlbDenied { wanted, page, errno } => write!(
                f,
                "the hugetlb pool has pages, but this process was denied {} of them ({errno}). Raise \
                 its cgroup's hugetlb.{}.max (in Kubernetes, the hugepages limit).",
                Size(wanted),
                if page == GIB { "1GB" } else { "2MB" }
            ),
        }
    }
}
