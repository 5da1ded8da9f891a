//! A count that remembers its peak.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct Gauge {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl Gauge {
    pub(crate) const fn new() -> Self {
        Self { now: AtomicUsize::new(0), peak: AtomicUsize::new(0) }
    }

    pub(crate) fn add(&self, amount: usize) {
        self.note(self.now.fetch_add(amount, Relaxed).wrapping_add(amount));
    }

    pub(crate) fn sub(&self, amount: usize) {
        self.now.fetch_sub(amount, Relaxed);
    }

    pub(crate) fn set(&self, value: usize) {
        self.now.store(value, Relaxed);
        self.note(value);
    }

    fn note(&self, value: usize) {
        if value > self.peak.load(Relaxed) {
            self.peak.fetch_max(value, Relaxed);
        }
    }

    pub(crate) fn now(&self) -> usize {
        self.now.load(Relaxed)
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed).max(self.now())
    }
}
