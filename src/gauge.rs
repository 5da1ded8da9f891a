//! A count that remembers its peak.
//!
//! Relaxed throughout: it is a statistic, and guards no other data.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// It has a cache line to itself, so that its writers do not slow the readers of what is beside it.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Gauge {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl Gauge {
    pub(crate) const fn new() -> Self {
        Self { now: AtomicUsize::new(0), peak: AtomicUsize::new(0) }
    }

    pub(crate) fn add(&self, amount: usize) {
        let before = self.now.fetch_add(amount, Relaxed);
        self.raise_peak(before.wrapping_add(amount));
    }

    pub(crate) fn sub(&self, amount: usize) {
        self.now.fetch_sub(amount, Relaxed);
    }

    pub(crate) fn set(&self, value: usize) {
        self.now.store(value, Relaxed);
        self.raise_peak(value);
    }

    fn raise_peak(&self, value: usize) {
        if value > self.peak.load(Relaxed) {
            self.peak.fetch_max(value, Relaxed);
        }
    }

    pub(crate) fn now(&self) -> usize {
        self.now.load(Relaxed)
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }
}

/// A number of bytes, and the most that it has been.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Usage {
    /// Now.
    pub current: usize,
    /// The most so far.
    pub peak: usize,
}

impl Usage {
    pub(crate) fn new(current: usize, peak: usize) -> Self {
        Self { current, peak: peak.max(current) }
    }
}

impl From<&Gauge> for Usage {
    fn from(gauge: &Gauge) -> Self {
        Self::new(gauge.now(), gauge.peak())
    }
}
