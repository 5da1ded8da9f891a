//! What is mapped at an address, from `PROCMAP_QUERY` (Linux 6.11) or else the text of the same file.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};

use super::file::{self, File};
use super::maps::{self, Line};
use super::memory::{self, Advice};
use super::pagemap::PageMap;
use super::{Errno, pages};

/// The file that the kernel puts behind anonymous hugetlb pages. No path leads to it.
const ANONYMOUS_HUGETLB: &[u8] = b"/anon_hugepage";

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub(crate) range: Range<usize>,
    pub(crate) readable: bool,
    pub(crate) writable: bool,
    pub(crate) shared: bool,
    pub(crate) anonymous: bool,
}

/// `struct procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    name_size: u32,
    build_id_size: u32,
    name: u64,
    build_id: u64,
}

impl From<Line<'_>> for Mapping {
    fn from(line: Line<'_>) -> Self {
        Self {
            readable: line.rights.contains(&b'r'),
            writable: line.rights.contains(&b'w'),
            shared: line.rights.contains(&b's'),
            anonymous: !line.has_file || line.is_deleted && line.path == ANONYMOUS_HUGETLB,
            range: line.addresses,
        }
    }
}

impl Mapping {
    /// Whether `next` starts where this ends, and nothing that we can see keeps the two from being one.
    pub(crate) fn could_merge_with(&self, next: &Self) -> bool {
        let kind = |it: &Self| (it.anonymous && !it.shared).then_some((it.readable, it.writable));
        self.range.end == next.range.start && kind(self).is_some() && kind(self) == kind(next)
    }
}

/// The mapping that holds `address`. `None` if nothing is there, or `/proc` cannot be read.
pub(crate) fn at(address: usize) -> Option<Mapping> {
    at_or_above(address).filter(|mapping| mapping.range.start <= address)
}

/// The lowest mapping that ends above `address`.
pub(crate) fn at_or_above(address: usize) -> Option<Mapping> {
    query(address).ok().or_else(|| scan(address))
}

/// Calls `each` with every mapping, from the lowest. Takes about a millisecond for each thousand.
pub(crate) fn for_each(mut each: impl FnMut(Mapping)) {
    maps::find(|line| {
        each(line.into());
        None::<()>
    });
}

/// Asks the kernel for [`at_or_above`] with one `ioctl`. That fails before Linux 6.11.
fn query(address: usize) -> Result<Mapping, Errno> {
    const COVERING_OR_NEXT: u64 = 0x10;
    let map = File::open(maps::KERNEL_MAP)?;
    let mut name = [0u8; libc::PATH_MAX as usize];
    let mut query = Query {
        size: size_of::<Query>() as u64,
        query_flags: COVERING_OR_NEXT,
        address: address as u64,
        name_size: name.len() as u32,
        name: name.as_mut_ptr().expose_provenance() as u64,
        ..Query::default()
    };
    // SAFETY: the kernel writes the query, and a name no longer than we say.
    Errno::check(unsafe {
        libc::ioctl(map.as_fd().as_raw_fd(), libc::_IOWR::<Query>(b'f'.into(), 17), &mut query)
    })?;
    // The size counts a terminator.
    let name = name.get(..query.name_size.saturating_sub(1) as usize);
    let deleted = name.and_then(|name| name.strip_suffix(maps::DELETED));
    Ok(Mapping {
        range: query.start as usize..query.end as usize,
        readable: query.flags & 1 != 0,
        writable: query.flags & 2 != 0,
        shared: query.flags & 8 != 0,
        anonymous: (query.device, query.inode) == ([0, 0], 0) || deleted == Some(ANONYMOUS_HUGETLB),
    })
}

/// Finds [`at_or_above`] by reading every line before it.
fn scan(address: usize) -> Option<Mapping> {
    maps::find(|line| (line.addresses.end > address).then(|| line.into()))
}

/// The size of the pages at `address`, which is the base size unless they are hugetlb pages. Slow.
pub(crate) fn page_size(address: usize) -> Option<usize> {
    maps::find_detail(|mapping, line| {
        file::kilobytes(line, "KernelPageSize:").filter(|_| mapping.contains(&address))
    })
}

/// Calls `each` with the whole pages that `range` has in each mapping, and whether they are marked `MADV_DONTFORK`.
/// Slow.
pub(crate) fn for_each_part(range: &Range<usize>, mut each: impl FnMut(Range<usize>, bool)) {
    let mut page = pages::base_size();
    maps::find_detail(|mapping, line| {
        page = file::kilobytes(line, "KernelPageSize:").unwrap_or(page);
        let flags = line.strip_prefix("VmFlags:")?;
        let part =
            mapping.start.max(range.start / page * page)..mapping.end.min(range.end.next_multiple_of(page));
        if !part.is_empty() {
            each(part, flags.split_whitespace().any(|flag| flag == "dc"));
        }
        (mapping.end >= range.end).then_some(())
    });
}

/// The mappings at the two ends of a range, if they are private and may never have been written.
///
/// After `ibv_fork_init`, libibverbs splits off what it registers, to hide it from children. If the pin then
/// gives that piece the mapping's first private page, Linux 6.1 does not merge it back when it is shown
/// again. It does merge the other pieces into that one, when it is they that change.
pub(crate) struct Unwritten {
    /// The pages that are to be registered.
    pages: Range<usize>,
    mappings: [Option<Range<usize>>; 2],
}

impl Unwritten {
    /// Call it before the device registers `range`, which is not empty.
    pub(crate) fn around(range: &Range<usize>) -> Self {
        let page = pages::base_size();
        let pages = range.start / page * page..range.end.next_multiple_of(page);
        let pagemap = PageMap::open();
        let find = |address| {
            // This spares most calls the look-up, which is slow before Linux 6.11.
            if pagemap.has_private_page(address) {
                return None;
            }
            at(address).filter(|mapping| !mapping.shared).map(|mapping| mapping.range)
        };
        let (first, last_page) = (find(pages.start), pages.end - page);
        let is_same = last_page == pages.start || first.as_ref().is_some_and(|it| it.contains(&last_page));
        let last = if is_same { None } else { find(last_page) };
        Self { pages, mappings: [first, last] }
    }

    /// Makes each mapping that the device has split one piece again, which children can see. Call it while
    /// the registered piece is still hidden, and no child can be made.
    pub(crate) fn rejoin(self) {
        for whole in self.mappings.into_iter().flatten() {
            // A split anywhere else is the program's own doing.
            let piece = whole.start.max(self.pages.start)..whole.end.min(self.pages.end);
            if piece != whole && at(piece.start).is_some_and(|now| now.range == piece) {
                _ = memory::advise(whole.clone(), Advice::HideFromChild);
                _ = memory::advise(whole, Advice::KeepInChild);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_cannot_pass_for_anonymous_memory() {
        let anonymous = |rest: &str| {
            Mapping::from(Line::parse(format!("1000-2000 rw-p 00000000 {rest}").as_bytes()).unwrap())
                .anonymous
        };
        assert!(anonymous("00:00 0 "));
        assert!(anonymous("00:00 0          [heap]"));
        assert!(anonymous("00:0f 1234       /anon_hugepage (deleted)"));
        assert!(!anonymous("00:01 0          /SYSV00000000 (deleted)"));
        assert!(!anonymous("fe:01 77         /tmp/a /anon_hugepage (deleted)"));
    }

    #[test]
    fn old_and_new_kernels_get_the_same_answers() {
        static CONSTANT: u8 = 1;
        let local = 0u8;
        for find in [at_or_above, scan] {
            let kind = |byte: *const u8| {
                let found = find(byte.addr()).unwrap();
                found.range.contains(&byte.addr()).then_some((found.writable, found.shared, found.anonymous))
            };
            assert_eq!(kind(&CONSTANT), Some((false, false, false)));
            assert_eq!(kind(&local), Some((true, false, true)));
            assert_eq!(kind(std::ptr::null()), None);
        }
        assert_eq!(at(0), None);
        assert_eq!(page_size((&raw const local).addr()), Some(pages::base_size()));
    }
}
