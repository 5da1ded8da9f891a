//! Registering free memory ahead of its use.
//!
//! The memory is claimed first, so that it cannot be released while the device registers it.

use std::alloc::Layout;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::table::KeyTable;
use super::terms::Asker;
use crate::device::Device;
use crate::error::{Error, ErrorKind};
use crate::os::Essential;
use crate::os::fork::{NoFork, Process};
use crate::pool::{Fit, Want, Zone};
use crate::registrar::reentry;
use crate::size::{MIB, Size};
use crate::space::GRAIN;

/// This much of what is in use is registered along with any reserve.
const LEAST_IN_USE: usize = 16 * MIB;

impl<D: Device> KeyTable<D> {
    /// Does the work of `Attachment::reserve`.
    pub(super) fn reserve(&self, bytes: usize) -> Result<(), Error> {
        self.registrar.check_process()?;
        let Ok(layout) = Layout::from_size_align(bytes, 1) else {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("{} is more than can be reserved.", Size(bytes)),
            ));
        };
        reentry::refuse_if_in_device()?;
        self.has_reserved.store(true, Relaxed);
        let (global, fit, process) = (self.global, Fit::block(layout), Process::current());
        // The reserve is in the main home, and must serve every thread.
        global.measure_out();
        // Free blocks in the slabs that there are will be used before the reserve is.
        let mut is_all_registered = true;
        for zone in global.home_zones() {
            is_all_registered &= self.register_what_is_in_use(zone, bytes.max(LEAST_IN_USE))?;
        }
        if bytes == 0 {
            return Ok(());
        }
        loop {
            let claim = global.grow_for(&global.main, fit, |placing| {
                global.main.zone.lock().claim(&Want::new(fit, placing), process)
            })?;
            let _essential = Essential::begin();
            let _no_fork = NoFork::new();
            match self.register_in_parts(claim.range.clone()) {
                // Another registration has put a fence through the claim.
                Err(error) if error.kind() == ErrorKind::NotInHeap => continue,
                registered => registered?,
            }
            global.main.zone.lock().reserve(
                global.space().grains_of(&claim.range),
                bytes,
                !is_all_registered,
            );
            return Ok(());
        }
    }

    /// Registers a range in one part, unless the device takes less than that at once.
    fn register_in_parts(&self, mut range: Range<usize>) -> Result<(), Error> {
        let longest = (self.registrar.limits.max_len / GRAIN * GRAIN).max(GRAIN);
        while !range.is_empty() {
            let end = range.end.min((range.start / GRAIN * GRAIN).saturating_add(longest));
            self.cover(&(range.start..end), Asker::Reserve)?;
            range.start = end;
        }
        Ok(())
    }

    /// Registers a zone's grains that hold blocks, unless more than `most` bytes of them need it.
    /// Returns whether they are all registered now.
    fn register_what_is_in_use(&self, zone: &'static Zone, most: usize) -> Result<bool, Error> {
        let next_unregistered = |mut from: usize| {
            let state = zone.lock();
            loop {
                let grain = state.next_used(from)?;
                if self.slots.get(grain).is_none_or(|slot| slot.is_clear()) {
                    return Some((grain, state.blocks_of(grain)));
                }
                from = grain + 1;
            }
        };
        let unregistered =
            || std::iter::successors(next_unregistered(0), |(grain, _)| next_unregistered(grain + 1));
        if unregistered().nth(most / GRAIN).is_some() {
            return Ok(false);
        }
        let mut from = 0;
        while let Some((grain, range)) = next_unregistered(from) {
            match self.cover(&range, Asker::Attach) {
                // It has just been freed and given back.
                Err(error) if error.kind() == ErrorKind::NotInHeap => {}
                // The reserve comes first.
                Err(error) if error.is_shortage() => return Ok(false),
                covered => drop(covered?),
            }
            from = grain + 1;
        }
        Ok(true)
    }
}
