//! How much of what a device pins holds nothing, for the statistics.

use super::table::{KeyTable, Stage};
use crate::device::Device;

/// In bytes. Memory under two registrations counts twice, as it does among the bytes that are registered.
#[derive(Clone, Copy, Default)]
pub(crate) struct Slack {
    /// In no block.
    pub(crate) free: usize,
    /// The registrations that are draining, and have blocks.
    pub(crate) sparse: usize,
}

impl Slack {
    /// Adds up an attachment's slack. It takes no zone's lock, so threads that allocate do not wait for it.
    pub(super) fn of<D: Device>(table: &KeyTable<D>) -> Self {
        let (tables, mut slack) = (table.global.tables, Self::default());
        let records = table.records.lock();
        for record in records.list.iter() {
            let Stage::Live(registration, _) = &record.stage else { continue };
            let live: usize = record.grains.clone().map(|grain| tables.live_in(grain)).sum();
            slack.free += registration.range.len().saturating_sub(live);
            if live != 0 && table.global.should_move(registration.range.start) {
                slack.sparse += registration.range.len();
            }
        }
        slack
    }
}
