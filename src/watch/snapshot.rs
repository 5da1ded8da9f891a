//! The profile at one moment, and its text in the format of gperftools' heap profiler, which `pprof` reads.

use std::cmp::Reverse;
use std::io;
use std::os::unix::ffi::OsStrExt;

use super::disk::{Path, Text};
use super::memory_map::MemoryMap;
use super::profile::{Count, Moment};
use super::trace::Span;
use super::{Records, records, sampler};
use crate::os::{Errno, UnhookedVec, Zeroable};

/// The samples of one stack.
#[derive(Clone, Copy, Default)]
struct Row {
    key: usize,
    frames: Span,
    live: Count,
    ever: Count,
    /// By how many bytes it has grown of late.
    growth: usize,
}

// SAFETY: all its fields are integers.
unsafe impl Zeroable for Row {}

impl Row {
    fn estimate(&self) -> usize {
        let Count { blocks, bytes } = self.live;
        bytes.checked_div(blocks).map_or(0, |size| sampler::weight(size).saturating_mul(blocks))
    }
}

/// A copy, so that the lock is not held while a file is written.
pub(super) struct Snapshot {
    /// In the order of their keys.
    rows: UnhookedVec<Row>,
    frames: UnhookedVec<usize>,
}

impl Snapshot {
    pub(super) const fn empty() -> Self {
        Self { rows: UnhookedVec::new(), frames: UnhookedVec::new() }
    }

    pub(super) fn take(moment: Moment) -> Result<Self, Errno> {
        let mut this = Self::empty();
        {
            let Records { profile, traces, .. } = &mut *records();
            profile.forget_idle();
            for (key, held) in profile.rows(moment) {
                let frames = Span::append(&mut this.frames, traces.get(key.trace()))?;
                this.rows.append(&[Row {
                    key: key.0,
                    frames,
                    live: held.live,
                    ever: held.ever,
                    growth: 0,
                }])?;
            }
        }
        this.rows.sort_unstable_by_key(|row| row.key);
        Ok(this)
    }

    fn row(&self, key: usize) -> Row {
        self.rows
            .binary_search_by_key(&key, |row| row.key)
            .map_or_else(|_| Row::default(), |at| self.rows[at])
    }

    /// Works out each stack's growth. What it grew before `earlier` counts half.
    pub(super) fn follow(&mut self, earlier: &Self) {
        for row in self.rows.iter_mut() {
            let before = earlier.row(row.key);
            row.growth = row.estimate().saturating_sub(before.estimate()).saturating_add(before.growth / 2);
        }
    }

    /// Whether a tenth of the memory has come, gone or changed hands, and more than chance would explain.
    pub(super) fn differs_from(&self, other: &Self) -> bool {
        const NOISE_IN_SAMPLES: usize = 16;
        let beyond = |this: &Self, that: &Self| {
            let each =
                this.rows.iter().map(|row| row.estimate().saturating_sub(that.row(row.key).estimate()));
            each.fold(0, usize::saturating_add)
        };
        let least = (beyond(self, &Self::empty()) / 10).max(sampler::rate().saturating_mul(NOISE_IN_SAMPLES));
        beyond(self, other).max(beyond(other, self)) > least
    }

    /// Writes the file, whole or not at all. The stack that has grown most comes first.
    pub(super) fn write(&self, path: &Path, map: &mut MemoryMap) -> Result<(), Errno> {
        let mut text = Text::new();
        let counts = |text: &mut Text, live: Count, ever: Count| {
            write!(text, "{}: {} [{}: {}] @", live.blocks, live.bytes, ever.blocks, ever.bytes)
        };
        let sum = |part: fn(&Row) -> Count| self.rows.iter().map(part).fold(Count::default(), Count::plus);
        text.push(b"heap profile: ")?;
        counts(&mut text, sum(|row| row.live), sum(|row| row.ever))?;
        writeln!(text, " heap_v2/{}", sampler::rate())?;
        let first = self.rows.iter().min_by_key(|row| (row.live.blocks == 0, Reverse(row.growth)));
        let others = self.rows.iter().filter(|row| first.is_some_and(|first| first.key != row.key));
        for row in first.into_iter().chain(others) {
            counts(&mut text, row.live, row.ever)?;
            let frames = row.frames.of(&self.frames);
            // Readers want an address on every line. No code is at this one.
            let frames = if frames.is_empty() { &[1] } else { frames };
            frames.iter().try_for_each(|&frame| push_address(&mut text, frame))?;
            text.push(b"\n")?;
        }
        text.push(b"\nMAPPED_LIBRARIES:\n")?;
        text.push(map.current()?)?;
        path.replace(&text)
    }
}

/// Writes ` {address:#x}`. Addresses are most of a file, and `write!` takes five times the instructions.
fn push_address(text: &mut Text, address: usize) -> Result<(), Errno> {
    let mut word = *b" 0x0123456789abcdef";
    let end = 3 + (address | 1).ilog2() as usize / 4 + 1;
    for (place, digit) in word[3..end].iter_mut().rev().enumerate() {
        *digit = b"0123456789abcdef"[address >> (4 * place) & 15];
    }
    text.push(&word[..end])
}

/// Writes what is live now.
pub(crate) fn write_profile(path: &std::path::Path) -> io::Result<()> {
    let snapshot = Snapshot::take(Moment::Now);
    // Renaming would replace a device or a pipe, such as /dev/stdout, and not write to it.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it exists, and is not a plain file"));
    }
    let write = || snapshot?.write(&Path::of(&[path.as_os_str().as_bytes()])?, &mut MemoryMap::new());
    write().map_err(|Errno(errno)| io::Error::from_raw_os_error(errno))
}
