//! What pages this kernel offers, and which of them a range really got. No size is assumed.

use std::ffi::CStr;
use std::ops::Range;

use super::notice::Line;
use super::{file, maps};

/// The size of the kernel's ordinary pages.
pub(crate) fn base_size() -> usize {
    // SAFETY: takes no pointer.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

/// The size of a transparent huge page, or why this process gets none.
pub(crate) fn transparent_size() -> Result<usize, &'static str> {
    // Only 1 means off: a further bit says that ranges which ask, as ours do, are exempt.
    // SAFETY: takes no pointer.
    if unsafe { libc::prctl(libc::PR_GET_THP_DISABLE, 0usize, 0usize, 0usize, 0usize) } == 1 {
        return Err("they are off for this process (PR_SET_THP_DISABLE, perhaps from its parent)");
    }
    let size = file::number(c"/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    let size = size.ok_or("/sys/kernel/mm/transparent_hugepage is missing")?;
    if transparent_mode_is(size, "[never]") != Some(false) {
        return Err(
            "they are set to never in /sys/kernel/mm/transparent_hugepage; write madvise to its `enabled`",
        );
    }
    Ok(size)
}

/// Whether memory gets transparent huge pages without asking.
pub(crate) fn are_always_transparent() -> bool {
    transparent_size().is_ok_and(|size| transparent_mode_is(size, "[always]") == Some(true))
}

fn transparent_mode_is(size: usize, mode: &str) -> Option<bool> {
    let read = |path: &CStr| {
        file::find_line(path, |line| (!line.contains("[inherit]")).then(|| line.contains(mode)))
    };
    let own =
        Line::new(format_args!("/sys/kernel/mm/transparent_hugepage/hugepages-{}kB/enabled", size >> 10));
    read(own.as_c_str()).or_else(|| read(c"/sys/kernel/mm/transparent_hugepage/enabled"))
}

/// The pages of this size in the hugetlb pool that are free and promised to nobody.
pub(crate) fn hugetlb_available(page: usize) -> Option<usize> {
    let read = |name: &str| {
        file::number(
            Line::new(format_args!("/sys/kernel/mm/hugepages/hugepages-{}kB/{name}", page >> 10)).as_c_str(),
        )
    };
    Some(read("free_hugepages")?.saturating_sub(read("resv_hugepages")?))
}

/// Whether the machine has memory on more than one NUMA node.
pub(crate) fn has_several_nodes() -> bool {
    file::find_line(c"/sys/devices/system/node/has_memory", |nodes| Some(nodes.contains([',', '-'])))
        == Some(true)
}

/// The bytes of a range of whole pages that have a page now. One system call for each 512, and no file.
pub(crate) fn present_bytes(range: Range<usize>) -> usize {
    let (page, mut present) = (base_size(), 0);
    for start in range.clone().step_by(512 * page) {
        let (mut flags, len) = ([0u8; 512], (range.end - start).min(512 * page));
        // SAFETY: the kernel writes a byte for each page, or leaves the zeros if they are not mapped.
        unsafe { libc::mincore(std::ptr::without_provenance_mut(start), len, flags.as_mut_ptr()) };
        present += flags.iter().filter(|&flag| flag & 1 != 0).count();
    }
    present * page
}

/// The kernel's count of the bytes in `range` that are on huge pages. Takes a walk of the page tables.
pub(crate) fn huge_bytes(range: Range<usize>) -> Option<usize> {
    sum_smaps(&["AnonHugePages:", "ShmemPmdMapped:"], range)
}

/// The kernel's count of the bytes in `range` that are on pages of any size. Takes a walk of the page tables.
pub(crate) fn resident_bytes(range: Range<usize>) -> Option<usize> {
    sum_smaps(&["Rss:"], range)
}

/// Adds up the lines of `smaps` with these labels, and the hugetlb lines, for the mappings that begin in
/// `range`.
fn sum_smaps(labels: &[&str], range: Range<usize>) -> Option<usize> {
    let mut total = None;
    maps::find_detail(|mapping, line| {
        let total = total.get_or_insert(0);
        if range.contains(&mapping.start) {
            let mut labels = labels.iter().chain(&["Private_Hugetlb:", "Shared_Hugetlb:"]);
            *total += labels.find_map(|label| file::kilobytes(line, label)).unwrap_or(0);
        }
        (mapping.start >= range.end).then_some(())
    });
    total
}
