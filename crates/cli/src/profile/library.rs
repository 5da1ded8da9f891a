//! Naming the code in one executable or shared library, from its symbols and its debug information.
//!
//! A name is given only if the symbol's own extent holds the address. In a stripped library, the nearest symbol
//! before a static function is some other function's.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use addr2line::Loader;
use object::{Object, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};

use super::names::{demangled, printable};

const DEBUG_FOLDER: &str = "/usr/lib/debug";

type Elf<'a> = object::File<'a, &'a ReadCache<File>>;

pub(super) struct Library {
    /// The bytes of the file that each segment of code has, and the address of the first.
    code: Vec<(Range<u64>, u64)>,
    /// In the order of their addresses, with one name for each.
    symbols: Vec<(Range<u64>, String)>,
    debug: Option<Loader>,
}

/// A function that was running, whether it was called or inlined.
#[derive(Default)]
pub(super) struct Call {
    pub function: Option<String>,
    /// `FILE:LINE`
    pub source: Option<String>,
    /// The bytes of its code, if it has a symbol and was not inlined.
    pub length: Option<u64>,
}

impl Library {
    pub fn open(path: &Path) -> io::Result<Self> {
        let cache = open_file(path)?;
        let elf = Elf::parse(&cache).map_err(|_| io::Error::other("it is not a program or a library"))?;
        let segments = elf.segments().filter(|segment| segment.permissions().executable());
        let code = segments.map(|segment| (extent(segment.file_range()), segment.address())).collect();

        let mut symbols = functions(&elf);
        let mut debug = debug_information(path, &elf);
        for candidate in debug_files(path, &elf) {
            if let Ok(cache) = open_file(&candidate)
                && let Ok(other) = Elf::parse(&cache)
                && belongs_to(&candidate, &other, &elf)
            {
                symbols.extend(functions(&other));
                debug = debug.or_else(|| debug_information(&candidate, &other));
                break;
            }
        }
        // Of a function's aliases, `MPI_Isend` is better known than `PMPI_Isend`, and `strdup` than `__GI___strdup`.
        symbols.sort_by_key(|(range, name)| {
            (range.start, name.starts_with('_'), name.len(), Reverse(range.end))
        });
        symbols.dedup_by_key(|(range, _)| range.start);
        Ok(Self { code, symbols, debug })
    }

    /// The address, as the symbols count it, of an offset in the file. There is none unless code is there.
    pub fn address(&self, offset: u64) -> Option<u64> {
        let (range, first) = self.code.iter().find(|(range, _)| range.contains(&offset))?;
        first.checked_add(offset - range.start)
    }

    /// The functions at an address, innermost first. There is at least one, and all but the last were inlined.
    pub fn calls(&self, address: u64) -> Vec<Call> {
        let mut calls = Vec::new();
        if let Some(Ok(mut frames)) = self.debug.as_ref().map(|debug| debug.find_frames(address)) {
            while let Ok(Some(frame)) = frames.next() {
                let name = frame.function.as_ref().and_then(|function| function.raw_name().ok());
                let place = frame.location.and_then(|location| location.file.zip(location.line));
                calls.push(Call {
                    function: name.as_ref().map(Cow::as_ref).map(demangled),
                    source: place.map(|(file, line)| printable(format!("{file}:{line}"))),
                    length: None,
                });
            }
        }
        let mut outermost = calls.pop().unwrap_or_default();
        let after = self.symbols.partition_point(|(range, _)| range.start <= address);
        if let Some((range, name)) =
            self.symbols[..after].last().filter(|(range, _)| range.contains(&address))
        {
            (outermost.function, outermost.length) = (Some(demangled(name)), Some(range.end - range.start));
        }
        calls.push(outermost);
        calls
    }
}

/// The path comes from a profile, and opening a pipe or a device could wait for ever.
fn open_file(path: &Path) -> io::Result<ReadCache<File>> {
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    File::open(path).map(ReadCache::new)
}

fn extent((start, length): (u64, u64)) -> Range<u64> {
    start..start.saturating_add(length)
}

fn functions(elf: &Elf) -> Vec<(Range<u64>, String)> {
    let symbols = elf.symbols().chain(elf.dynamic_symbols());
    symbols
        .filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined() && symbol.size() > 0)
        .filter_map(|symbol| {
            let name = String::from_utf8_lossy(symbol.name_bytes().ok().filter(|name| !name.is_empty())?);
            Some((extent((symbol.address(), symbol.size())), name.into_owned()))
        })
        .collect()
}

fn debug_information(path: &Path, elf: &Elf) -> Option<Loader> {
    elf.section_by_name(".debug_info")?;
    // Distributions move what several debug files have in common to one more file.
    let link = elf.gnu_debugaltlink().ok().flatten();
    let common = link.map(|(name, _)| path.with_file_name("").join(OsStr::from_bytes(name)));
    Loader::new_with_sup(path, common.filter(|common| common.is_file())).ok()
}

/// Where a debugger would look for a separate debug file.
fn debug_files(path: &Path, elf: &Elf) -> Vec<PathBuf> {
    let mut candidates = Vec::new();
    if let Ok(Some([first, rest @ ..])) = elf.build_id() {
        let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
        candidates.push(format!("{DEBUG_FOLDER}/.build-id/{first:02x}/{rest}.debug").into());
    }
    if let (Ok(Some((name, _))), Some(folder)) = (elf.gnu_debuglink(), path.parent()) {
        let mirrored = Path::new(DEBUG_FOLDER).join(folder.strip_prefix("/").unwrap_or(folder));
        let folders = [folder.into(), folder.join(".debug"), mirrored];
        candidates.extend(folders.map(|folder| folder.join(OsStr::from_bytes(name))));
    }
    candidates
}

/// Whether a debug file is of this very build. That of another would give wrong names.
fn belongs_to(path: &Path, debug: &Elf, elf: &Elf) -> bool {
    match (elf.build_id(), elf.gnu_debuglink()) {
        (Ok(Some(id)), _) => debug.build_id() == Ok(Some(id)),
        (_, Ok(Some((_, wanted)))) => checksum(path).is_ok_and(|found| found == wanted),
        _ => false,
    }
}

fn checksum(path: &Path) -> io::Result<u32> {
    let (mut reader, mut hasher) = (BufReader::new(File::open(path)?), crc32fast::Hasher::new());
    while !reader.fill_buf()?.is_empty() {
        hasher.update(reader.buffer());
        reader.consume(reader.buffer().len());
    }
    Ok(hasher.finalize())
}
