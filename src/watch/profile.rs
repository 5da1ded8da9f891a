//! The sampled blocks that are live, and for each stack what it holds now and what it held at the peak.
//!
//! A new peak copies nothing. It only gets a new number, and a tally notes what it held then just before its
//! next change. So a tally that has not changed since the peak still holds the same.
//!
//! The tallies of stacks that hold nothing at either moment are added together, but for the busiest. So the records
//! grow with what is live, and not with every stack that a recursive program has ever had.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::map::Map;
use super::sampler;
use super::trace::TraceId;
use crate::os::{Errno, UnhookedVec, Zeroable, clock};

/// This many tallies that hold nothing stay apart, for `pprof -alloc_space`.
const IDLE_TALLIES: usize = 128;

/// The live samples, counted by some bits of their addresses. It spares most frees the lock, under which it is
/// written. A count that reaches the maximum stays there.
static FILTER: [AtomicU8; 1 << 16] = [const { AtomicU8::new(0) }; _];

#[inline(always)]
fn filter(address: usize) -> &'static AtomicU8 {
    &FILTER[usize::from((address >> 4 ^ address >> 20) as u16)]
}

fn count_in_filter(address: usize, change: i8) {
    let count = filter(address).load(Relaxed);
    if count != u8::MAX {
        filter(address).store(count.wrapping_add_signed(change), Relaxed);
    }
}

/// Relaxed: whoever frees a block has seen all that its allocation did.
#[inline(always)]
pub(crate) fn may_be_sampled(address: usize) -> bool {
    filter(address).load(Relaxed) != 0
}

#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub(super) blocks: usize,
    pub(super) bytes: usize,
}

impl Count {
    pub(super) fn plus(self, other: Self) -> Self {
        Self { blocks: self.blocks + other.blocks, bytes: self.bytes.saturating_add(other.bytes) }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Moment {
    Peak,
    Now,
}

/// The samples of one stack at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Row {
    pub(super) live: Count,
    pub(super) ever: Count,
}

// SAFETY: all its fields are integers.
unsafe impl Zeroable for Row {}

#[derive(Clone, Copy, Default)]
struct Tally {
    now: Row,
    /// The row as it was at the peak of this number.
    at_peak: Row,
    peak: u64,
}

// SAFETY: all its fields are integers.
unsafe impl Zeroable for Tally {}

impl Tally {
    fn before_change(&mut self, peak: u64) -> &mut Row {
        if self.peak != peak {
            (self.at_peak, self.peak) = (self.now, peak);
        }
        &mut self.now
    }

    fn at(&self, moment: Moment, peak: u64) -> Row {
        if moment == Moment::Peak && self.peak == peak { self.at_peak } else { self.now }
    }
}

#[derive(Clone, Copy)]
struct Sample {
    tally: usize,
    size: usize,
}

// SAFETY: two integers.
unsafe impl Zeroable for Sample {}

/// A reader scales a row by its mean size, which is wrong for a mix of sizes on both sides of the rate. So such
/// sizes get a row for each power of two. The result is from 1 to 8.
fn band(size: usize) -> usize {
    let sixteenths = size.saturating_mul(16) / sampler::rate().max(1);
    1 + sixteenths.checked_ilog2().map_or(0, |log| log as usize + 1).min(7)
}

/// A stack's id, with a [`band`] in its low byte.
#[derive(Clone, Copy)]
pub(super) struct Key(pub(super) usize);

impl Key {
    const BAND: usize = 0xFF;

    pub(super) fn trace(self) -> TraceId {
        TraceId(self.0 & !Self::BAND)
    }
}

/// The highest estimate of the live bytes so far.
#[derive(Clone, Copy)]
pub(super) struct Peak {
    pub(super) bytes: usize,
    /// When it was, by [`clock::millis`].
    pub(super) millis: u64,
    pub(super) number: u64,
    /// The estimate with which a forked child began.
    pub(super) inherited: usize,
}

pub(super) struct Profile {
    samples: Map<Sample>,
    tallies: Map<Tally>,
    /// Of the live bytes.
    estimate: usize,
    peak: Peak,
}

impl Profile {
    pub(super) const fn new() -> Self {
        let peak = Peak { bytes: 0, millis: 0, number: 0, inherited: 0 };
        Self { samples: Map::new(), tallies: Map::new(), estimate: 0, peak }
    }

    pub(super) fn add(&mut self, address: usize, size: usize, trace: TraceId) -> Result<(), Errno> {
        // A block that was resized is still here.
        self.remove(address);
        debug_assert_eq!(trace.0 & Key::BAND, 0);
        let (key, block) = (trace.0 | band(size), Count { blocks: 1, bytes: size });
        let tally = self.tallies.get_or_insert(key, Tally::default())?;
        self.samples.get_or_insert(address, Sample { tally: key, size })?;
        count_in_filter(address, 1);
        let row = tally.before_change(self.peak.number);
        *row = Row { live: row.live.plus(block), ever: row.ever.plus(block) };
        self.estimate = self.estimate.saturating_add(sampler::weight(size));
        if self.estimate > self.peak.bytes {
            self.make_this_the_peak();
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, address: usize) {
        let Some(Sample { tally, size }) = self.samples.remove(address) else { return };
        count_in_filter(address, -1);
        self.estimate = self.estimate.saturating_sub(sampler::weight(size));
        if let Some(tally) = self.tallies.get_mut(tally) {
            let live = &mut tally.before_change(self.peak.number).live;
            debug_assert!(live.blocks != 0 && live.bytes >= size);
            *live = Count { blocks: live.blocks - 1, bytes: live.bytes - size };
        }
    }

    fn make_this_the_peak(&mut self) {
        self.peak =
            Peak { bytes: self.estimate, millis: clock::millis(), number: self.peak.number + 1, ..self.peak };
    }

    pub(super) fn begin_child(&mut self) {
        self.make_this_the_peak();
        self.peak.inherited = self.estimate;
    }

    pub(super) fn peak(&self) -> Peak {
        self.peak
    }

    pub(super) fn rows(&self, moment: Moment) -> impl Iterator<Item = (Key, Row)> {
        let rows =
            self.tallies.iter().map(move |(key, tally)| (Key(key), tally.at(moment, self.peak.number)));
        rows.filter(|(_, row)| row.ever.blocks != 0)
    }

    pub(super) fn traces(&self) -> impl Iterator<Item = TraceId> {
        self.tallies.iter().map(|(key, _)| Key(key).trace())
    }

    /// Adds the idle tallies to those of the empty stack, so the sums of what was ever allocated stay right. Without
    /// memory it does less.
    pub(super) fn forget_idle(&mut self) {
        let (peak, mut idle) = (self.peak.number, UnhookedVec::new());
        for (key, tally) in self.tallies.iter().filter(|&(key, _)| key > Key::BAND) {
            if tally.now.live.blocks == 0 && tally.at(Moment::Peak, peak).live.blocks == 0 {
                _ = idle.append(&[[tally.now.ever.bytes, key]]);
            }
        }
        let Some(excess) = idle.len().checked_sub(IDLE_TALLIES) else { return };
        for &[_, key] in idle.select_nth_unstable(excess).0.iter() {
            let old = self.tallies.get(key).unwrap_or_default();
            let Ok(rest) = self.tallies.get_or_insert(key & Key::BAND, Tally::default()) else { return };
            let now = rest.before_change(peak);
            now.ever = now.ever.plus(old.now.ever);
            rest.at_peak.ever = rest.at_peak.ever.plus(old.at(Moment::Peak, peak).ever);
            self.tallies.remove(key);
        }
    }
}
