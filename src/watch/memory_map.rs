//! The memory map that ends a profile: the kernel's, with the lines that `libraries` has kept.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::os::objects::HEAD;

/// The kernel's mark after the path of a file that is no longer there.
const DELETED: &[u8] = b" (deleted)";

/// Not /proc/self, which is empty once the first thread has exited.
pub(super) const KERNEL_MAP: &CStr = c"/proc/thread-self/maps";

pub(super) struct Line<'a> {
    text: &'a [u8],
    pub(super) addresses: Range<usize>,
    pub(super) after_addresses: &'a [u8],
    pub(super) is_code: bool,
    /// Without [`DELETED`].
    path: &'a [u8],
    /// The address that the file's first byte would have, which is the same for all the pieces into which
    /// `mprotect` cuts a mapping.
    first_byte: usize,
}

fn hex(digits: &[u8]) -> Option<usize> {
    usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

impl<'a> Line<'a> {
    /// A line is as `7f00-7f80 r-xp 00001000 fe:00 5482677    /path`. The path need not be UTF-8, or be there.
    fn parse(text: &'a [u8]) -> Option<Self> {
        let mut fields = text.strip_suffix(b"\n")?.splitn(6, |&byte| byte == b' ');
        let range = fields.next()?;
        let mut ends = range.split(|&byte| byte == b'-');
        let addresses = hex(ends.next()?)?..hex(ends.next()?)?;
        let is_code = fields.next()?.contains(&b'x');
        let first_byte = addresses.start.wrapping_sub(hex(fields.next()?)?);
        let path = fields.nth(2).unwrap_or_default().trim_ascii_start();
        let path = path.strip_suffix(DELETED).unwrap_or(path);
        Some(Self { text, addresses, after_addresses: text.get(range.len()..)?, is_code, path, first_byte })
    }

    pub(super) fn overlaps(&self, other: &Range<usize>) -> bool {
        self.addresses.start < other.end && other.start < self.addresses.end
    }
}

/// Does not allocate.
pub(super) fn lines(map: &[u8]) -> impl Iterator<Item = Line<'_>> {
    map.split_inclusive(|&byte| byte == b'\n').filter_map(Line::parse)
}

/// Differs between builds of a library.
pub(super) fn fingerprint(head: &[u8; HEAD]) -> usize {
    let mut hasher = DefaultHasher::new();
    hasher.write(head);
    hasher.finish() as usize
}

/// Whether a file is at the path, and is another build than the one that ran.
fn is_replaced(path: &[u8], expected: usize) -> bool {
    let (path, mut head) = (Path::new(OsStr::from_bytes(path)), [0; HEAD]);
    let is_read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut head)).is_ok();
    is_read && fingerprint(&head) != expected
}

/// Adds to the kernel's map those kept lines that it lacks. Each of `kept` is a fingerprint, a space and a line.
///
/// Readers need lines that do not overlap. A kept line wins over whatever has its addresses now, since the stacks
/// mean the kept one.
pub(super) fn merge(now: &[u8], kept: &[u8]) -> Vec<u8> {
    let mut current: Vec<_> = lines(now).collect();
    let (mut added, mut added_lines) = (Vec::new(), Vec::new());
    for record in kept.split_inclusive(|&byte| byte == b'\n') {
        let mut parts = record.splitn(2, |&byte| byte == b' ');
        let (Some(fingerprint), Some(old)) = (parts.next().and_then(hex), parts.next().and_then(Line::parse))
        else {
            continue;
        };
        let is_same =
            |line: &Line| line.is_code && (line.first_byte, line.path) == (old.first_byte, old.path);
        if is_replaced(old.path, fingerprint) {
            let text = old.text.trim_ascii_end();
            added.extend([text.strip_suffix(DELETED).unwrap_or(text), DELETED, b"\n"].concat());
        } else if current.iter().any(is_same) {
            continue;
        } else {
            added.extend(old.text);
        }
        added_lines.push(old);
    }
    current.retain(|line| !added_lines.iter().any(|old| old.overlaps(&line.addresses)));

    // A reader takes a map that reaches the stack to be whole, so that line comes after ours.
    let stack = current.iter().position(|line| line.path == b"[stack]").unwrap_or(current.len());
    let mut texts: Vec<_> = current.iter().map(|line| line.text).collect();
    texts.insert(stack, &added);
    texts.concat()
}

#[cfg(test)]
mod tests {
    use super::merge;

    #[test]
    fn kept_code_comes_back_before_the_stack_unless_it_is_still_in_place() {
        let kept = b"0 1000-3000 r-xp 1000 fe:00 1 /split\n\
                     0 4000-5000 r-xp 0 fe:00 2 /gone \xff\n\
                     0 6000-7000 r-xp 0 fe:00 3 /under-data\n\
                     0 8000-9000 r-xp 0 fe:00 4 /under-code-with-its-inode\n\
                     0 a000-b000 r-xp 0 fe:00 5 /bin/sh\n\
                     0 100000-101000 r-xp 0 fe:00 4 /moved\n";
        let now = b"1000-2000 r-xp 1000 fe:00 1 /split (deleted)\n\
                    2000-3000 rwxp 2000 fe:00 1 /split (deleted)\n\
                    5000-6800 rw-p 0 00:00 0\n\
                    8000-9000 r-xp 0 fe:00 4 /moved\n\
                    a000-b000 r-xp 0 fe:00 5 /bin/sh\n\
                    f000-10000 rw-p 0 00:00 0    [stack]\n";
        let merged = b"1000-2000 r-xp 1000 fe:00 1 /split (deleted)\n\
                       2000-3000 rwxp 2000 fe:00 1 /split (deleted)\n\
                       4000-5000 r-xp 0 fe:00 2 /gone \xff\n\
                       6000-7000 r-xp 0 fe:00 3 /under-data\n\
                       8000-9000 r-xp 0 fe:00 4 /under-code-with-its-inode\n\
                       a000-b000 r-xp 0 fe:00 5 /bin/sh (deleted)\n\
                       100000-101000 r-xp 0 fe:00 4 /moved\n\
                       f000-10000 rw-p 0 00:00 0    [stack]\n";
        assert_eq!(merge(now, kept).escape_ascii().to_string(), merged.escape_ascii().to_string());
    }
}
