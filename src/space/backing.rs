//! Putting the right kind of pages at claimed addresses, and saying so when it is second best.

use std::ops::Range;

use super::{Failure, GRAIN};
use crate::os::memory::{self, Advice};
use crate::os::notice::once;
use crate::os::{Errno, pages};
use crate::settings::Pages;

/// Maps anonymous memory on the pages that were asked for, or for `Auto` on the best that there are.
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

    /// Maps a range that the caller has claimed, and returns the pages that it got. After an error,
    /// nothing of ours is there.
    pub(super) fn map(&self, range: Range<usize>, pages: Pages, node: Option<u32>) -> Result<Pages, Failure> {
        match (pages, self.transparent) {
            (Pages::Auto | Pages::Transparent, Ok(_)) => map_anonymous(range, Pages::Transparent, node),
            (Pages::Transparent, Err(why)) => Err(Failure::NoTransparent(why)),
            (Pages::Huge2M | Pages::Huge1G, _) => map_hugetlb(range, pages, node),
            (Pages::Base, _) => map_anonymous(range, Pages::Base, node),
            // Never the hugetlb pool: a forked child needs a second copy of its pages from there, and dies without.
            (Pages::Auto, Err(why)) => {
                once!(
                    Other,
                    "using base pages, since there are no transparent huge pages: {why}. RDMA_HEAP_PAGES=base \
                     chooses them without this line, and RDMA_HEAP_PAGES=2M chooses the hugetlb pool."
                );
                map_anonymous(range, Pages::Base, node)
            }
        }
    }
}

/// Maps side tables, on base pages.
pub(super) fn map_tables(range: Range<usize>) -> Result<(), Failure> {
    match map_anonymous(range, Pages::Base, None) {
        Err(Failure::Commit { errno, .. }) => Err(Failure::SideTables(errno)),
        result => result.map(drop),
    }
}

/// Maps base pages or transparent huge pages.
///
/// Access comes last. After `mlockall` that is when the pages are faulted in, and they should be of the right size
/// and on the right node.
fn map_anonymous(range: Range<usize>, pages: Pages, node: Option<u32>) -> Result<Pages, Failure> {
    let explain = |errno| match errno {
        Errno(libc::EEXIST) => Failure::Foreign,
        Errno(libc::EAGAIN) => Failure::Locked { wanted: range.len() },
        _ => Failure::Commit { wanted: range.len(), errno },
    };
    memory::reserve(range.clone()).map_err(explain)?;
    prefer_node(range.clone(), node);
    if pages == Pages::Base {
        // A kernel that refuses has no transparent huge pages to keep off.
        _ = memory::advise(range.clone(), Advice::BasePages);
    } else if let Err(errno) = memory::advise(range.clone(), Advice::HugePages) {
        once!(
            Other,
            "the kernel refused to put a region on transparent huge pages ({errno}); it may get base pages."
        );
    }
    if let Err(errno) = memory::make_writable(range.clone()) {
        // SAFETY: just mapped, and shown to nobody.
        _ = unsafe { memory::unmap(range.clone()) };
        return Err(explain(errno));
    }
    Ok(pages)
}

/// Maps pages of the hugetlb pool. Every one is faulted in here, where a shortage is an error and not a `SIGBUS`.
fn map_hugetlb(range: Range<usize>, pages: Pages, node: Option<u32>) -> Result<Pages, Failure> {
    let (wanted, page) = (range.len(), pages.hugetlb_size().unwrap_or(GRAIN));
    let explain = |errno| match pages::hugetlb_available(page) {
        _ if errno == Errno(libc::EEXIST) => Failure::Foreign,
        _ if errno == Errno(libc::EAGAIN) => Failure::Locked { wanted },
        None => Failure::NoHugetlb { page },
        Some(free) if free < wanted / page => Failure::HugetlbPool { wanted, page, free },
        Some(_) => Failure::HugetlbDenied { wanted, page, errno },
    };
    memory::map_hugetlb(range.clone(), page).map_err(explain)?;
    prefer_node(range.clone(), node);
    if let Err(errno) = memory::populate(range.clone()) {
        // SAFETY: just mapped, and shown to nobody.
        _ = unsafe { memory::unmap(range) };
        return Err(explain(errno));
    }
    Ok(pages)
}

/// Asks for pages from `node`, if there is one. A refusal gets a notice, and is no error.
pub(super) fn prefer_node(range: Range<usize>, node: Option<u32>) {
    if let Some(node) = node
        && let Err(errno) = memory::prefer_node(range, node)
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
