//! Putting the right kind of pages behind reserved addresses, and saying so when it is second best.

use std::ops::Range;

use super::{Failure, GRAIN};
use crate::os::memory::{self, Advice, HugetlbError};
use crate::os::notice::once;
use crate::os::pages;
use crate::settings::Pages;

pub(super) struct Backer {
    /// The size of a transparent huge page, or why there are none.
    transparent: Result<usize, &'static str>,
}

pub(super) struct Refusal {
    pub(super) failure: Failure,
    /// Whether the range is a bare reservation, as it was. If not, it must never be used again.
    pub(super) range_is_clean: bool,
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self { failure, range_is_clean: true }
    }
}

impl Backer {
    pub(super) fn new() -> Self {
        Self { transparent: pages::transparent_size() }
    }

    /// Where huge pages are larger than a grain, only a region that can hold one is aligned for it.
    /// A smaller region is never rounded up, so a small heap stays small.
    pub(super) fn alignment(&self, len: usize) -> usize {
        self.transparent.ok().filter(|&huge| huge <= len).unwrap_or(GRAIN)
    }

    /// Backs a range that the caller has just claimed, and returns the pages that it got.
    pub(super) fn back(
        &self,
        range: Range<usize>,
        pages: Pages,
        node: Option<u32>,
    ) -> Result<Pages, Refusal> {
        match (pages, self.transparent) {
            (Pages::Auto | Pages::Transparent, Ok(_)) => anonymous(range, Pages::Transparent, node),
            (Pages::Transparent, Err(why)) => Err(Failure::NoTransparent(why).into()),
            (Pages::Huge2M | Pages::Huge1G, _) => hugetlb(range, pages, node),
            (Pages::Base, _) => anonymous(range, Pages::Base, node),
            (Pages::Auto, Err(why)) => match hugetlb(range.clone(), Pages::Huge2M, node) {
                Ok(pages) => {
                    once!(
                        Other,
                        "using the hugetlb pool, not transparent huge pages: {why}. RDMA_HEAP_PAGES=2M chooses this."
                    );
                    Ok(pages)
                }
                Err(Refusal { failure, range_is_clean: true }) => {
                    once!(
                        Other,
                        "using base pages, which RDMA_HEAP_PAGES=base chooses without this line. \
                         No transparent huge pages: {why}. Also {failure}"
                    );
                    anonymous(range, Pages::Base, node)
                }
                Err(refusal) => Err(refusal),
            },
        }
    }
}

fn anonymous(range: Range<usize>, pages: Pages, node: Option<u32>) -> Result<Pages, Refusal> {
    memory::make_writable(range.clone()).map_err(|errno| Failure::Commit { wanted: range.len(), errno })?;
    place(range.clone(), node);
    if pages == Pages::Base {
        // A kernel that refuses has no transparent huge pages to keep off.
        _ = memory::advise(range, Advice::BasePages);
    } else if let Err(errno) = memory::advise(range, Advice::HugePages) {
        once!(
            Other,
            "the kernel refused to put a region on transparent huge pages ({errno}); it may get base pages."
        );
    }
    Ok(pages)
}

/// Every page is faulted in here, where a shortage is an error and not a `SIGBUS`.
fn hugetlb(range: Range<usize>, pages: Pages, node: Option<u32>) -> Result<Pages, Refusal> {
    let (wanted, page) = (range.len(), pages.hugetlb_size().unwrap_or(GRAIN));
    let explain = |errno| match pages::hugetlb_available(page) {
        None => Failure::NoHugetlb { page },
        Some(free) if free < wanted / page => Failure::HugetlbPool { wanted, page, free },
        Some(_) => Failure::HugetlbDenied { wanted, page, errno },
    };
    // SAFETY: the range was just claimed, and holds nothing.
    match unsafe { memory::map_hugetlb(range.clone(), page) } {
        Ok(()) => {}
        Err(HugetlbError::Refused(errno)) => return Err(explain(errno).into()),
        Err(HugetlbError::RangeLost(errno)) => {
            return Err(Refusal { failure: explain(errno), range_is_clean: false });
        }
    }
    place(range.clone(), node);
    memory::populate(range.clone()).map(|()| pages).map_err(|errno| {
        // SAFETY: as above.
        let range_is_clean = unsafe { memory::decommit(range) }.is_ok();
        Refusal { failure: explain(errno), range_is_clean }
    })
}

fn place(range: Range<usize>, node: Option<u32>) {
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
        let backer = Backer { transparent: Ok(512 * MIB) };
        assert_eq!(backer.alignment(64 * MIB), GRAIN);
        assert_eq!(backer.alignment(1024 * MIB), 512 * MIB);
    }
}
