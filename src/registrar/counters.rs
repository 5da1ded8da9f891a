//! Counts of registrations, for each device and over all of them.
//!
//! They are relaxed, since they feed statistics and estimates of room, and no memory is reached through them.

use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::gauge::Gauge;

/// Counts of registrations, of heap and foreign memory alike.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) bytes: Gauge,
    pub(crate) live: AtomicUsize,
    pub(crate) made: AtomicU64,
    pub(crate) ended: AtomicU64,
    pub(crate) failed: AtomicU64,
}

/// Over all devices, past and present.
pub(crate) static TOTALS: Counters = Counters {
    bytes: Gauge::new(),
    live: AtomicUsize::new(0),
    made: AtomicU64::new(0),
    ended: AtomicU64::new(0),
    failed: AtomicU64::new(0),
};
