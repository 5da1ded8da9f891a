//! The memory map that ends a profile, from which a reader learns the file of each address.
//!
//! Code that was unloaded is not in the kernel's map any more, although stacks still have its addresses. Open MPI
//! unloads its transports in `MPI_Finalize`, so the MPI library has the map of code remembered just before that.

use std::ops::Range;
use std::sync::OnceLock;
use std::{fs, io};

use super::Mode;
use crate::os::Essential;

/// Not /proc/self, which is empty once the first thread has exited.
const KERNEL_MAP: &str = "/proc/thread-self/maps";

/// The lines of the kernel's map that were code when it was remembered.
static REMEMBERED: OnceLock<Vec<u8>> = OnceLock::new();

struct Line<'a> {
    text: &'a [u8],
    addresses: Range<u64>,
    is_code: bool,
}

impl<'a> Line<'a> {
    /// A line begins as `7f00-7f80 r-xp`. The path at its end need not be UTF-8.
    fn parse(text: &'a [u8]) -> Option<Self> {
        let mut fields = text.split(|&byte| byte == b' ');
        let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
        let addresses = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        Some(Self { text, addresses, is_code: fields.next()?.contains(&b'x') })
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.addresses.start < other.addresses.end && other.addresses.start < self.addresses.end
    }
}

fn lines(map: &[u8]) -> impl Iterator<Item = Line<'_>> {
    map.split_inclusive(|&byte| byte == b'\n').filter_map(Line::parse)
}

fn join<'a>(lines: impl Iterator<Item = Line<'a>>) -> Vec<u8> {
    lines.flat_map(|line| line.text).copied().collect()
}

/// Keeps the names of the code that is loaded now for later profiles. Only the first call counts.
pub(crate) fn remember_loaded_code() {
    if !Mode::Profiling.is_on() {
        return;
    }
    let _essential = Essential::begin();
    if let Ok(map) = fs::read(KERNEL_MAP) {
        _ = REMEMBERED.set(join(lines(&map).filter(|line| line.is_code)));
    }
}

/// The kernel's map, with the remembered code put back.
pub(super) fn read() -> io::Result<Vec<u8>> {
    let now = fs::read(KERNEL_MAP)?;
    Ok(match REMEMBERED.get() {
        Some(remembered) => merge(&now, remembered),
        None => now,
    })
}

/// Readers need lines that do not overlap. Code that is there now wins over remembered code, and that over data.
fn merge(now: &[u8], remembered: &[u8]) -> Vec<u8> {
    let (mut kept, mut data): (Vec<_>, Vec<_>) = lines(now).partition(|line| line.is_code);
    let unloaded: Vec<_> =
        lines(remembered).filter(|old| !kept.iter().any(|code| code.overlaps(old))).collect();
    data.retain(|data| !unloaded.iter().any(|old| old.overlaps(data)));
    kept.extend(unloaded);
    kept.extend(data);
    kept.sort_by_key(|line| line.addresses.start);
    join(kept.into_iter())
}

#[cfg(test)]
mod tests {
    use super::merge;

    #[test]
    fn unloaded_code_comes_back_unless_other_code_has_its_place() {
        let remembered = b"1000-2000 r-xp 0 /stays\n\
                           3000-4000 r-xp 0 /gone \xff\n\
                           5000-6000 r-xp 0 /under-data\n\
                           7000-8000 r-xp 0 /under-code\n";
        let now = b"1000-2000 r-xp 0 /stays\n\
                    2000-3000 rw-p 0 /stays\n\
                    4000-5800 rw-p 0\n\
                    7800-9000 r-xp 0 /new\n\
                    f000-10000 rw-p 0 [stack]\n";
        let merged = b"1000-2000 r-xp 0 /stays\n\
                       2000-3000 rw-p 0 /stays\n\
                       3000-4000 r-xp 0 /gone \xff\n\
                       5000-6000 r-xp 0 /under-data\n\
                       7800-9000 r-xp 0 /new\n\
                       f000-10000 rw-p 0 [stack]\n";
        assert_eq!(merge(now, remembered).escape_ascii().to_string(), merged.escape_ascii().to_string());
    }
}
