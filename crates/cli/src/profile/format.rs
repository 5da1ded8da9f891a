//! Reading one profile, in gperftools' text format for sampled heaps.
//!
//! A profile is at most 1 GiB. Of the stacks that hold nothing, all but the busiest 128 are added together. A library that
//! took an unloaded one's addresses is listed from 2^56 up.
//!
//! A file that is read is whole: its stacks add up to its first line, and its memory map reaches the stack.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rdma_heap::Size;

use super::names::printable;

/// Room for a million different stacks of the greatest depth, all live at once.
const LARGEST_FILE: usize = 1 << 30;
/// Enough to see that a file is no profile.
const BEGINNING: u64 = 4096;
const DEEPEST_STACK: usize = 1024;
/// More than any address space. Sums of what is below it cannot overflow.
pub(super) const MOST_BYTES: u64 = 1 << 57;
const PATH_MAX: usize = 4096;
const NAME_MAX: usize = 255;
const HEADER: &str = "heap profile: N: BYTES [N: BYTES] @ heap_v2/RATE";
const MAP_HEADING: &[u8] = b"MAPPED_LIBRARIES:";

pub(super) struct Profile {
    /// The mean number of bytes between samples.
    pub rate: u64,
    pub stacks: Vec<Stack>,
    /// In the order of their addresses.
    pub mappings: Vec<Mapping>,
}

pub(super) struct Stack {
    pub samples: u64,
    /// An estimate of all that the stack held, sampled or not.
    pub bytes: u64,
    /// The variance of that estimate.
    pub variance: f64,
    /// Return addresses, innermost first.
    pub addresses: Vec<u64>,
}

pub(super) struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    pub is_code: bool,
    pub path: PathBuf,
}

/// The profile, and when it was written.
pub(super) fn read(path: &Path) -> Result<(Profile, SystemTime), String> {
    let shown = printable(path);
    let too_large = || format!("{shown} is not read, since a profile is at most {}", Size(LARGEST_FILE));
    let unreadable = |error| format!("cannot read {shown}: {error}");
    let file = File::open(path).map_err(unreadable)?;
    let metadata = file.metadata().map_err(unreadable)?;
    if metadata.len() > LARGEST_FILE as u64 {
        return Err(too_large());
    }
    // A pipe does not tell its length.
    let mut text = Vec::new();
    (&file).take(BEGINNING).read_to_end(&mut text).map_err(unreadable)?;
    if String::from_utf8_lossy(&text).contains("heap profile:") {
        file.take(LARGEST_FILE as u64).read_to_end(&mut text).map_err(unreadable)?;
    }
    if text.len() > LARGEST_FILE {
        return Err(too_large());
    }
    let profile = parse(&text).map_err(|(line, problem)| format!("{shown}:{line}: {problem}"))?;
    Ok((profile, metadata.modified().map_err(unreadable)?))
}

/// Reads a profile's text. The error is a line's number, and what is wrong there.
fn parse(text: &[u8]) -> Result<Profile, (usize, String)> {
    if text.starts_with(b"\xff\xfe") || text.starts_with(b"\xfe\xff") {
        return Err((1, "the file was saved as UTF-16. Save it as UTF-8".into()));
    }
    if text.starts_with(b"\x1f\x8b") {
        return Err((1, "the file is compressed. Unpack it with gunzip".into()));
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii_end();
    let last = text.split(|&byte| byte == b'\n').count();
    let numbered = (1..).zip(text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii));
    let mut lines = numbered.filter(|(_, line)| !line.is_empty());
    let cut_short = |lack: &str| {
        let fix = "Copy it again, or see whether the disk was full";
        (last, format!("the file is cut short: it ends before {lack}. {fix}"))
    };

    let (first, line) = lines.next().ok_or((1, "the file is empty".into()))?;
    if line.contains(&b'\r') && line.starts_with(b"heap profile:") {
        return Err((
            first,
            "the lines end in carriage returns alone. Save the file with Unix line ends".into(),
        ));
    }
    let (total, rate) = header(line).ok_or_else(|| {
        (first, format!("this is not a sampled heap profile: it begins {}, not \"{HEADER}\"", quote(line)))
    })?;

    let (mut stacks, mut sampled, mut estimated) = (Vec::new(), (0, 0), 0);
    loop {
        let (number, line) = lines.next().unwrap_or((last, b""));
        if line == MAP_HEADING {
            break;
        }
        if number == last {
            return Err(cut_short("its memory map"));
        }
        let ((samples, bytes), addresses) = stack(line).ok_or_else(|| {
            (
                number,
                format!("{} is damaged: a stack is \"N: BYTES [N: BYTES] @ 0xADDRESS ...\"", quote(line)),
            )
        })?;
        if addresses.len() > DEEPEST_STACK {
            return Err((number, format!("the stack has more than {DEEPEST_STACK} frames")));
        }
        if samples == 0 && bytes != 0 {
            return Err((number, format!("the stack is damaged: it has {bytes} bytes in no blocks")));
        }
        let estimate = estimate(samples, bytes, rate);
        sampled = (sampled.0 + samples, sampled.1 + bytes);
        estimated += estimate.min(MOST_BYTES);
        if estimated.max(sampled.0) >= MOST_BYTES {
            return Err((number, "the stack is damaged: it holds more than any machine has".into()));
        }
        if estimate != 0 {
            // Each sample stands for an equal part, and is uncertain as far as it might have been missed.
            let variance = estimate as f64 * estimate.saturating_sub(bytes) as f64 / samples as f64;
            stacks.push(Stack { samples, bytes: estimate, variance, addresses });
        }
    }
    if sampled != total {
        let ((blocks, bytes), (found_blocks, found_bytes)) = (total, sampled);
        let problem = format!(
            "the file is damaged: this line says {blocks} blocks and {bytes} bytes, \
             but the stacks add up to {found_blocks} and {found_bytes}"
        );
        return Err((first, problem));
    }

    let mut mappings = Vec::new();
    for (number, line) in lines {
        match mapping(line) {
            Some(mapping) => mappings.push(mapping),
            None if number == last => return Err(cut_short("the end of its memory map")),
            None => return Err((number, format!("{} is not a line of a memory map", quote(line)))),
        }
    }
    mappings.sort_by_key(|mapping| mapping.start);
    let profile = Profile { rate, stacks, mappings };
    // Every process has a stack, and it lies above its code.
    profile.stack_end().ok_or_else(|| cut_short("the [stack] line of its memory map"))?;
    Ok(profile)
}

impl Profile {
    /// The index of the mapping that has this address.
    pub fn mapping_at(&self, address: u64) -> Option<usize> {
        let after = self.mappings.partition_point(|mapping| mapping.start <= address);
        after.checked_sub(1).filter(|&index| address < self.mappings[index].end)
    }

    /// The executable. It is not always the lowest code: `ulimit -s unlimited` puts libraries below it.
    pub fn program(&self) -> Option<&Path> {
        let code = self.mappings.iter().filter(|mapping| mapping.is_code && mapping.path.is_absolute());
        let is_library = |path: &Path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            name.trim_end_matches(" (deleted)").split('.').skip(1).any(|part| part == "so")
        };
        code.map(|mapping| &*mapping.path).min_by_key(|path| is_library(path))
    }

    /// Where the stack ends. The kernel picks it at random for each program that is started, and `fork` keeps it.
    pub fn stack_end(&self) -> Option<u64> {
        self.mappings.iter().find(|mapping| mapping.path == Path::new("[stack]")).map(|mapping| mapping.end)
    }
}

/// All the bytes that these samples stand for.
///
/// A block of `size` bytes is sampled with a chance of `1 - exp(-size / rate)`. This divides by that chance
/// for the stack's mean block, as `pprof` does.
fn estimate(samples: u64, bytes: u64, rate: u64) -> u64 {
    if bytes == 0 || rate <= 1 {
        return bytes;
    }
    let size = bytes as f64 / samples as f64;
    (bytes as f64 / -(-size / rate as f64).exp_m1()) as u64
}

/// The live blocks and bytes, and the rate.
fn header(line: &[u8]) -> Option<((u64, u64), u64)> {
    let (live, rest) = counts(str::from_utf8(line).ok()?.strip_prefix("heap profile:")?)?;
    Some((live, number(rest.trim().strip_prefix("heap_v2/")?)?))
}

fn stack(line: &[u8]) -> Option<((u64, u64), Vec<u64>)> {
    let (live, rest) = counts(str::from_utf8(line).ok()?)?;
    let words = rest.split_ascii_whitespace().take(DEEPEST_STACK + 1);
    let addresses = words.map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    Some((live, addresses.collect::<Option<_>>()?))
}

/// Reads `N: BYTES [N: BYTES] @`. Returns the first pair, which is what was live, and the rest of the text.
fn counts(text: &str) -> Option<((u64, u64), &str)> {
    let pair = |text: &str| {
        let (blocks, bytes) = text.split_once(':')?;
        Some((number(blocks)?, number(bytes)?))
    };
    let (pairs, rest) = text.split_once('@')?;
    let (live, ever) = pairs.trim_end().strip_suffix(']')?.split_once('[')?;
    pair(ever)?;
    Some((pair(live)?, rest))
}

fn number(text: &str) -> Option<u64> {
    text.trim().parse().ok().filter(|&number| number <= i64::MAX as u64)
}

/// Reads `START-END RIGHTS OFFSET DEVICE INODE [PATH]`. The path may have any bytes, spaces among them.
fn mapping(line: &[u8]) -> Option<Mapping> {
    let mut rest = line;
    let mut field = || {
        let (word, after) =
            rest.split_at(rest.iter().position(u8::is_ascii_whitespace).unwrap_or(rest.len()));
        rest = after.trim_ascii_start();
        str::from_utf8(word).ok()
    };
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), rights, offset) = (field()?.split_once('-')?, field()?, field()?);
    let (device, inode) = (field()?, field()?);
    if rights.len() != 4 || !device.contains(':') || inode.parse::<u64>().is_err() {
        return None;
    }
    // Each frame in the mapping may get a copy of its name. The kernel writes a line feed as four bytes.
    if rest.len() > 4 * PATH_MAX || rest.rsplit(|&byte| byte == b'/').next()?.len() > 4 * NAME_MAX {
        return None;
    }
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        offset: hex(offset)?,
        is_code: rights.contains('x'),
        path: OsStr::from_bytes(rest).into(),
    })
}

fn quote(line: &[u8]) -> String {
    let start = &line[..line.len().min(60)];
    format!("\"{}{}\"", printable(OsStr::from_bytes(start)), if start == line { "" } else { "..." })
}
