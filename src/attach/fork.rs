//! Attachments across `fork`.
//!
//! A child keeps none of its parent's attachments. It must not drop them either, since that would destroy the
//! parent's objects in the kernel.

use std::sync::atomic::Ordering::Relaxed;

use super::registry::REGISTRY;
use crate::os::fork::{self, Phase};
use crate::os::{UPKEEP, workers};
use crate::registrar::TOTALS;

pub(crate) fn watch_forks() {
    fork::watch(fork::Layer::Attach, around_fork);
}

fn around_fork(phase: Phase) {
    workers::around_fork(phase);
    phase.hold_and(&REGISTRY, |registry| {
        if phase.is_child() {
            for listing in registry.listings.drain(..) {
                listing.table.disown();
                std::mem::forget(listing);
            }
            TOTALS.bytes.set(0);
            TOTALS.live.store(0, Relaxed);
            UPKEEP.raise();
        }
    });
}
