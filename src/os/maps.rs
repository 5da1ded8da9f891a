//! The text of the kernel's `maps` and `smaps` files. Nothing here allocates.

use std::ffi::CStr;
use std::ops::Range;

use super::file;

/// Not /proc/self, which is empty once the first thread has exited.
pub(crate) const KERNEL_MAP: &CStr = c"/proc/thread-self/maps";

/// The kernel's mark after the path of a file that is no longer there.
pub(crate) const DELETED: &[u8] = b" (deleted)";

/// One mapping, as in `7f00-7f80 r-xp 00001000 fe:00 5482677    /path`.
pub(crate) struct Line<'a> {
    pub(crate) text: &'a [u8],
    pub(crate) addresses: Range<usize>,
    pub(crate) after_addresses: &'a [u8],
    pub(crate) rights: &'a [u8],
    offset: usize,
    /// Whether it has a device or an inode.
    pub(crate) has_file: bool,
    /// Without [`DELETED`]. It need not be UTF-8, and may be empty.
    pub(crate) path: &'a [u8],
    pub(crate) is_deleted: bool,
}

pub(crate) fn hex(digits: &[u8]) -> Option<usize> {
    usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

impl<'a> Line<'a> {
    /// `text` may end with its newline.
    pub(crate) fn parse(text: &'a [u8]) -> Option<Self> {
        let mut fields = text.strip_suffix(b"\n").unwrap_or(text).splitn(6, |&byte| byte == b' ');
        let range = fields.next()?;
        let mut ends = range.split(|&byte| byte == b'-');
        let addresses = hex(ends.next()?)?..hex(ends.next()?)?;
        let (rights, offset) = (fields.next()?, hex(fields.next()?)?);
        let has_file = (fields.next()?, fields.next()?) != (b"00:00", b"0");
        let name = fields.next().unwrap_or_default().trim_ascii_start();
        let (path, is_deleted) = name.strip_suffix(DELETED).map_or((name, false), |path| (path, true));
        let after_addresses = text.get(range.len()..)?;
        Some(Self { text, addresses, after_addresses, rights, offset, has_file, path, is_deleted })
    }

    pub(crate) fn is_code(&self) -> bool {
        self.rights.contains(&b'x')
    }

    /// The address that the file's first byte would have, which is the same for all the pieces into which `mprotect`
    /// cuts a mapping.
    pub(crate) fn first_byte(&self) -> usize {
        self.addresses.start.wrapping_sub(self.offset)
    }

    pub(crate) fn begins_a_file(&self) -> bool {
        !self.path.is_empty() && self.offset == 0
    }

    pub(crate) fn overlaps(&self, other: &Range<usize>) -> bool {
        self.addresses.start < other.end && other.start < self.addresses.end
    }
}

/// The lines of a map that has been read whole.
pub(crate) fn lines(map: &[u8]) -> impl Iterator<Item = Line<'_>> {
    map.split_inclusive(|&byte| byte == b'\n').filter_map(Line::parse)
}

/// Calls `each` with every mapping, from the lowest, until it returns `Some`. A very long path is cut short.
pub(super) fn find<T>(mut each: impl FnMut(Line<'_>) -> Option<T>) -> Option<T> {
    file::find_line(KERNEL_MAP, |text| each(Line::parse(text.as_bytes())?))
}

/// Calls `each` with every detail of `smaps`, such as `Rss: 4 kB`, and the addresses of the mapping that it is about,
/// until it returns `Some`. Slow: the kernel walks the page tables.
pub(super) fn find_detail<T>(mut each: impl FnMut(&Range<usize>, &str) -> Option<T>) -> Option<T> {
    let mut mapping = 0..0;
    file::find_line(c"/proc/thread-self/smaps", |text| {
        let Some(line) = Line::parse(text.as_bytes()) else { return each(&mapping, text) };
        mapping = line.addresses;
        None
    })
}
