//! Putting the right kind of pages at claimed addresses, and saying so when it is second best.

use std::ops::Range;

use super::{Failure, GRAIN, MapRequest};
use crate::os::memory::{self, Advice};
use crate::os::notice::once;
use crate::os::{Errno, pages};
use crate::settings::Pages;

/// Chooses the pages that were asked for, or for `Auto` the best that there are.
pub(super) struct Mapper {
    /// The size of a transparent huge page, or why there are none.
    transparent: Result<usize, &'static str>,
}

impl Mapper {
    pub(super) fn new() -> Self {
        Self { transparent: pages::transparent_size() }
    }

    /// The alignment for a region of `len` bytes.
    ///
    /// Where huge pages are larger than a grain, only a region that can hold one is aligned for it. A smaller region
    /// is never rounded up, so a small heap stays small.
    pub(super) fn alignment(&self, len: usize) -> usize {
        self.transparent.ok().filter(|&huge| huge <= len).unwrap_or(GRAIN)
    }

    /// The pages to map. They are never `Auto`.
    pub(super) fn choose(&self, pages: Pages) -> Result<Pages, Failure> {
        match (pages, self.transparent) {
            (Pages::Auto | Pages::Transparent, Ok(_)) => Ok(Pages::Transparent),
            (Pages::Transparent, Err(why)) => Err(Failure::NoTransparent(why)),
            // Never the hugetlb pool: a forked child needs a second copy of its pages from there, and dies without.
            (Pages::Auto, Err(why)) => {
                once!(
                    Other,
                    "using base pages, since there are no transparent huge pages: {why}. RDMA_HEAP_PAGES=base \
                     chooses them without this line, and RDMA_HEAP_PAGES=2M chooses the hugetlb pool."
                );
                Ok(Pages::Base)
            }
            _ => Ok(pages),
        }
    }
}

/// Maps side tables, on base pages. Little of them is ever touched.
pub(super) fn map_tables(range: Range<usize>) -> Result<(), Failure> {
    let mapped =
        memory::reserve_uncounted(range.clone()).and_then(|()| open(range.clone(), Pages::Base, false));
    mapped.map_err(|errno| match Failure::of_mapping(errno, range.len(), Pages::Base) {
        Failure::Commit { errno, .. } => Failure::SideTables(errno),
        failure => failure,
    })
}

/// Maps a range that the caller has claimed. After an error, nothing of ours is there.
pub(super) fn map(range: Range<usize>, pages: Pages, request: &MapRequest) -> Result<(), Failure> {
    let mapped = match (request.file, pages.hugetlb_size()) {
        (Some(backing), _) => backing.file.map(range.start - backing.start, range.clone()),
        (None, Some(page)) => memory::map_hugetlb(range.clone(), page),
        (None, None) if request.is_stable => memory::reserve_uncounted(range.clone()),
        (None, None) => memory::reserve(range.clone()),
    };
    let opened = mapped.and_then(|()| {
        prefer_nodes(range.clone(), request.source.numa_node.as_slice());
        // Hugetlb pages are faulted in at once, where a shortage is an error and not a `SIGBUS`.
        open(range.clone(), pages, pages.hugetlb_size().is_some() && !request.is_stable)
    });
    opened.map_err(|errno| Failure::of_mapping(errno, range.len(), pages))
}

/// Makes a new mapping usable, or else removes it.
///
/// Access comes after the advice. After `mlockall` that is when the pages are faulted in, and they should be of the
/// right size and on the right node.
fn open(range: Range<usize>, pages: Pages, faults_in: bool) -> Result<(), Errno> {
    if pages == Pages::Base {
        // A kernel that refuses has no transparent huge pages to keep off.
        _ = memory::advise(range.clone(), Advice::BasePages);
    } else if pages == Pages::Transparent
        && let Err(errno) = memory::advise(range.clone(), Advice::HugePages)
    {
        once!(
            Other,
            "the kernel refused to put a region on transparent huge pages ({errno}); it may get base pages."
        );
    }
    memory::make_writable(range.clone())
        .and_then(|()| if faults_in { memory::populate(range.clone()) } else { Ok(()) })
        // SAFETY: just mapped, and shown to nobody.
        .inspect_err(|_| _ = unsafe { memory::unmap(range) })
}

/// Asks for pages from these nodes in turn, if there are any. A refusal gets a notice, and is no error.
pub(crate) fn prefer_nodes(range: Range<usize>, nodes: &[u32]) {
    if let [node, ..] = nodes
        && let Err(errno) = memory::prefer_nodes(range, nodes)
    {
        once!(
            Setting,
            "memory cannot be placed on NUMA node {node} (mbind: {errno}), and goes where the kernel puts it. \
             See /sys/devices/system/node for the nodes; a container needs CAP_SYS_NICE."
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::MIB;

    #[test]
    fn huge_pages_of_512_mib_do_not_inflate_a_small_region() {
        let mapper = Mapper { transparent: Ok(512 * MIB) };
        assert_eq!(mapper.alignment(64 * MIB), GRAIN);
        assert_eq!(mapper.alignment(1024 * MIB), 512 * MIB);
    }
}
