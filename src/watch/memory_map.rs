//! The memory map that ends a profile: the kernel's, with the lines that `libraries` has kept. Nothing here
//! allocates.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use super::disk::{Path, Text};
use super::records;
use crate::os::maps::{DELETED, KERNEL_MAP, Line, hex, lines};
use crate::os::objects::HEAD;
use crate::os::{Errno, file};

/// Those that end in this path, which spares reading the numbers of the rest.
fn lines_with<'a>(map: &'a [u8], path: &[u8]) -> impl Iterator<Item = Line<'a>> {
    let has_path = |line: &&[u8]| {
        let line = line.trim_ascii_end();
        line.strip_suffix(DELETED).unwrap_or(line).ends_with(path.trim_ascii_end())
    };
    map.split_inclusive(|&byte| byte == b'\n').filter(has_path).filter_map(Line::parse)
}

/// The mapping that has this address, and where its file's first byte is mapped, if it is.
pub(super) fn around(map: &[u8], address: usize) -> Option<(Range<usize>, Option<usize>)> {
    let (mut path, mut header) = (&b""[..], None);
    for line in lines(map) {
        // Some linkers have several segments begin in the file's first page.
        header =
            header.filter(|_| line.path == path).or(line.begins_a_file().then_some(line.addresses.start));
        path = line.path;
        if line.addresses.contains(&address) {
            return Some((line.addresses, header));
        }
    }
    None
}

/// Differs between builds of a library.
pub(super) fn fingerprint(head: &[u8; HEAD]) -> usize {
    let mut hasher = DefaultHasher::new();
    hasher.write(head);
    hasher.finish() as usize
}

/// Whether a file is at the path, and is another build than the one that ran.
fn is_replaced(path: &[u8], expected: usize) -> bool {
    let mut head = [0; HEAD];
    let is_read =
        Path::of(&[path]).is_ok_and(|path| path.read_start(&mut head).is_ok_and(|it| it.len() == HEAD));
    is_read && fingerprint(&head) != expected
}

/// The map for a profile. Making it opens each kept library, so that is done again only when the code has changed.
pub(super) struct MemoryMap {
    text: Text,
    made_from: Option<u64>,
}

impl MemoryMap {
    pub(super) const fn new() -> Self {
        Self { text: Text::new(), made_from: None }
    }

    pub(super) fn current(&mut self) -> Result<&[u8], Errno> {
        let kept = records().code.libraries.kept()?;
        let (now, mut hasher) = (file::read(KERNEL_MAP)?, DefaultHasher::new());
        kept.hash(&mut hasher);
        lines(&now)
            .filter(|line| line.is_code() && !line.path.is_empty())
            .for_each(|line| line.text.hash(&mut hasher));
        if self.made_from.take() != Some(hasher.finish()) {
            self.text.clear();
            merge(&now, &kept, &mut self.text)?;
        }
        self.made_from = Some(hasher.finish());
        Ok(&self.text)
    }
}

/// Writes the kernel's lines for code and for where files begin, with those kept lines that they lack. Each of `kept` is
/// a fingerprint, a space and a line.
///
/// Readers need lines that do not overlap. A kept line wins over whatever has its addresses now, since the stacks
/// mean the kept one.
fn merge(now: &[u8], kept: &[u8], out: &mut Text) -> Result<(), Errno> {
    let (mut wanted, mut added) = (Text::new(), Text::new());
    let is_stack = |line: &Line| line.path == b"[stack]";
    for line in
        lines(now).filter(|line| line.is_code() || line.begins_a_file() && line.path.starts_with(b"/"))
    {
        wanted.push(line.text)?;
    }
    for record in kept.split_inclusive(|&byte| byte == b'\n') {
        let mut parts = record.splitn(2, |&byte| byte == b' ');
        let (Some(fingerprint), Some(old)) = (parts.next().and_then(hex), parts.next().and_then(Line::parse))
        else {
            continue;
        };
        let is_same =
            |line: Line| line.is_code() && (line.first_byte(), line.path) == (old.first_byte(), old.path);
        if is_replaced(old.path, fingerprint) {
            let text = old.text.trim_ascii_end();
            [text.strip_suffix(DELETED).unwrap_or(text), DELETED, b"\n"]
                .iter()
                .try_for_each(|it| added.push(it))?;
        } else if !lines_with(&wanted, old.path).any(is_same) {
            added.push(old.text)?;
        }
    }
    for line in lines(&wanted)
        .filter(|line| !is_stack(line) && !lines(&added).any(|old| old.overlaps(&line.addresses)))
    {
        out.push(line.text)?;
    }
    out.push(&added)?;
    // A reader takes a map that reaches the stack to be whole, so that line comes last.
    lines_with(now, b"[stack]").filter(is_stack).try_for_each(|line| out.push(line.text))
}

#[cfg(test)]
mod tests {
    use super::{Text, merge};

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
        let mut text = Text::new();
        merge(now, kept, &mut text).unwrap();
        assert_eq!(text.escape_ascii().to_string(), merged.escape_ascii().to_string());
    }
}
