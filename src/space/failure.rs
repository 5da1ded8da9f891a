//! Why there is no memory. A value that can be made and printed without allocating.

use std::fmt;

use super::REGIONS;
use crate::os::Errno;
use crate::size::{GIB, Size};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Failure {
    Reserve { size: usize, errno: Errno },
    SideTables(Errno),
    Limit { wanted: usize, held: usize, limit: usize },
    Addresses { wanted: usize, heap: usize },
    Occupied { offset: usize, len: usize, heap: usize },
    Regions,
    Commit { wanted: usize, errno: Errno },
    NoTransparent(&'static str),
    NoHugetlb { page: usize },
    HugetlbPool { wanted: usize, page: usize, free: usize },
    HugetlbDenied { wanted: usize, page: usize, errno: Errno },
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Reserve { size, errno } => {
                write!(f, "even {} of addresses cannot be reserved ({errno}). Raise `ulimit -v`.", Size(size))
            }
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
            Self::Addresses { wanted, heap } => write!(
                f,
                "the heap spans {} of addresses and has no free, aligned run of {}. Ask for less, \
                 or raise `ulimit -v` if it is set.",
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
            Self::Regions => write!(
                f,
                "the heap has all the regions that it can track ({REGIONS}, and a quarter of that in \
                 one pool). Use fewer arenas, or raise RDMA_HEAP_LARGEST_REGION."
            ),
            Self::Commit { wanted, errno } => write!(
                f,
                "the kernel refused {} ({errno}). Check free memory, `ulimit -d`, \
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
