//! The memory map that ends a profile: the kernel's, with the lines that `libraries` has kept.

use std::ffi::CStr;
use std::ops::Range;

/// Not /proc/self, which is empty once the first thread has exited.
pub(super) const KERNEL_MAP: &CStr = c"/proc/thread-self/maps";

pub(super) struct Line<'a> {
    pub(super) text: &'a [u8],
    pub(super) addresses: Range<usize>,
    pub(super) after_addresses: &'a [u8],
    pub(super) is_code: bool,
    /// The device, the inode, and the address that the file's first byte would have. The pieces into which
    /// `mprotect` cuts a mapping all have the same.
    source: (&'a [u8], &'a [u8], usize),
}

impl<'a> Line<'a> {
    /// A line begins as `7f00-7f80 r-xp 00001000 fe:00 5482677`. The path at its end need not be UTF-8.
    fn parse(text: &'a [u8]) -> Option<Self> {
        let hex = |digits: &[u8]| usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
        let mut fields = text.split(u8::is_ascii_whitespace);
        let range = fields.next()?;
        let mut ends = range.split(|&byte| byte == b'-');
        let addresses = hex(ends.next()?)?..hex(ends.next()?)?;
        let is_code = fields.next()?.contains(&b'x');
        let first_byte = addresses.start.wrapping_sub(hex(fields.next()?)?);
        let source = (fields.next()?, fields.next()?, first_byte);
        Some(Self { text, addresses, after_addresses: text.get(range.len()..)?, is_code, source })
    }

    pub(super) fn overlaps(&self, other: &Range<usize>) -> bool {
        self.addresses.start < other.end && other.start < self.addresses.end
    }
}

/// Does not allocate.
pub(super) fn lines(map: &[u8]) -> impl Iterator<Item = Line<'_>> {
    map.split_inclusive(|&byte| byte == b'\n').filter_map(Line::parse)
}

/// Readers need lines that do not overlap. A kept line wins over whatever has its addresses now, since the stacks
/// mean the kept one. Where the code is still in place, the kernel's line stays: it knows if the file was deleted.
pub(super) fn merge(now: &[u8], kept: &[u8]) -> Vec<u8> {
    let mut merged: Vec<_> = lines(now).collect();
    let is_in_place = |old: &Line| merged.iter().any(|line| line.is_code && line.source == old.source);
    let missing: Vec<_> = lines(kept).filter(|old| !is_in_place(old)).collect();
    merged.retain(|line| !missing.iter().any(|old| old.overlaps(&line.addresses)));
    // A reader takes a map that reaches the stack to be whole.
    let stack = merged.iter().rposition(|line| line.text.ends_with(b" [stack]\n")).unwrap_or(merged.len());
    merged.splice(stack..stack, missing);
    merged.iter().flat_map(|line| line.text).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::merge;

    #[test]
    fn kept_code_comes_back_before_the_stack_unless_it_is_still_in_place() {
        let kept = b"1000-3000 r-xp 1000 fe:00 1 /split\n\
                     4000-5000 r-xp 0 fe:00 2 /gone \xff\n\
                     6000-7000 r-xp 0 fe:00 3 /under-data\n\
                     8000-9000 r-xp 0 fe:00 4 /under-code\n\
                     100000-101000 r-xp 0 fe:00 5 /moved\n";
        let now = b"1000-2000 r-xp 1000 fe:00 1 /split (deleted)\n\
                    2000-3000 rwxp 2000 fe:00 1 /split (deleted)\n\
                    5000-6800 rw-p 0 00:00 0\n\
                    8000-9000 r-xp 0 fe:00 5 /moved\n\
                    f000-10000 rw-p 0 00:00 0 [stack]\n";
        let merged = b"1000-2000 r-xp 1000 fe:00 1 /split (deleted)\n\
                       2000-3000 rwxp 2000 fe:00 1 /split (deleted)\n\
                       4000-5000 r-xp 0 fe:00 2 /gone \xff\n\
                       6000-7000 r-xp 0 fe:00 3 /under-data\n\
                       8000-9000 r-xp 0 fe:00 4 /under-code\n\
                       100000-101000 r-xp 0 fe:00 5 /moved\n\
                       f000-10000 rw-p 0 00:00 0 [stack]\n";
        assert_eq!(merge(now, kept).escape_ascii().to_string(), merged.escape_ascii().to_string());
    }
}
