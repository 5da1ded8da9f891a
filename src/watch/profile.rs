//! The sampled blocks that are live, and for each stack what it holds now and what it held at the peak.
//!
//! A new peak copies nothing. It only gets a new number, and a tally notes what it held then just before its
//! next change. So a tally that has not changed since the peak still holds the same.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::map::Map;
use super::sampler;
use super::trace::TraceId;
use crate::os::{Errno, Zeroable};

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
    pub(super) trace: TraceId,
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

pub(super) struct Profile {
    samples: Map<Sample>,
    tallies: Map<Tally>,
    /// The estimate of the live bytes, and the most that it has been.
    estimate: usize,
    highest: usize,
    peaks: u64,
}

impl Profile {
    pub(super) const fn new() -> Self {
        Self { samples: Map::new(), tallies: Map::new(), estimate: 0, highest: 0, peaks: 0 }
    }

    pub(super) fn add(&mut self, address: usize, size: usize, trace: TraceId) -> Result<(), Errno> {
        // A block that was resized is still here.
        self.remove(address);
        let (key, block) = (trace.number() << 8 | band(size), Count { blocks: 1, bytes: size });
        let tally = self.tallies.get_or_insert(key, Tally::default())?;
        self.samples.get_or_insert(address, Sample { tally: key, size })?;
        count_in_filter(address, 1);
        let row = tally.before_change(self.peaks);
        *row = Row { trace, live: row.live.plus(block), ever: row.ever.plus(block) };
        self.estimate = self.estimate.saturating_add(sampler::weight(size));
        if self.estimate > self.highest {
            self.make_this_the_peak();
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, address: usize) {
        let Some(Sample { tally, size }) = self.samples.remove(address) else { return };
        count_in_filter(address, -1);
        self.estimate = self.estimate.saturating_sub(sampler::weight(size));
        if let Some(tally) = self.tallies.get_mut(tally) {
            let live = &mut tally.before_change(self.peaks).live;
            debug_assert!(live.blocks != 0 && live.bytes >= size);
            *live = Count { blocks: live.blocks - 1, bytes: live.bytes - size };
        }
    }

    pub(super) fn make_this_the_peak(&mut self) {
        self.highest = self.estimate;
        self.peaks += 1;
    }

    pub(super) fn rows(&self, moment: Moment) -> impl Iterator<Item = Row> {
        let has_changed = move |tally: &Tally| moment == Moment::Peak && tally.peak == self.peaks;
        let rows = self.tallies.iter().map(move |(_, it)| if has_changed(&it) { it.at_peak } else { it.now });
        rows.filter(|row| row.ever.blocks != 0)
    }
}
