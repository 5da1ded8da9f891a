//! Ending registrations of the heap.
//!
//! A key stays valid for as long as its block and its attachment live. So a registration ends only when its
//! grains are empty, as seen under their zone's lock, or when its attachment or its arena has gone, or when
//! the arena is revoked. Another library is promised less: its key lives as long as its hold and its block.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::table::{DeviceCall, KeyTable, Record, Stage};
use crate::device::Device;
use crate::error::Error;
use crate::os::{back_off, clock, memory, thread};
use crate::pool::{Pin, State, Zone};
use crate::registrar::reentry;

/// A registration of grains that were empty already is for blocks that are about to come.
const LEAST_LIFE_MS: u64 = 1000;

/// Why registrations should end, which decides which ones.
#[derive(Clone, Copy)]
pub(crate) enum Cause {
    /// Those that have been empty for longer than their grains are kept.
    Age,
    /// All that are empty, but the permanent ones.
    Trim,
    /// All that are empty in this zone, but the permanent ones.
    TrimZone(&'static Zone),
    /// All that are empty, and that nobody was promised.
    Shortage,
    /// The empty ones in this zone that have fewer grains than this, until as many grains have gone.
    Outgrown(&'static Zone, usize),
    /// All on which no library has a hold, empty or not.
    Unheld,
    /// All in a zone that is closed.
    Closing(&'static Zone),
    /// Those with remote rights in a zone that is revoked.
    Revoking(&'static Zone),
    /// All.
    Detach,
}

/// What came of one pass over an attachment's registrations.
pub(super) struct Withdrawn {
    /// Whether a later pass for [`Cause::Age`] may find more.
    pub(super) is_more_to_come: bool,
    /// The first refusal to deregister.
    pub(super) result: Result<(), Error>,
}

enum Verdict {
    Stays,
    StaysForNow,
    Goes,
}

impl Cause {
    fn concerns<D: Device>(self, record: &Record<D>) -> bool {
        let zone = record.zone;
        match self {
            Self::Revoking(chosen) => ptr::eq(chosen, zone) && record.access.is_remote(),
            Self::TrimZone(chosen) | Self::Outgrown(chosen, _) | Self::Closing(chosen) => {
                ptr::eq(chosen, zone)
            }
            Self::Age | Self::Trim | Self::Shortage | Self::Unheld | Self::Detach => true,
        }
    }

    /// Whether even a device that takes only the program's own calls must hear of it now. An arena trims its zone for an
    /// allocation of the program's, which would otherwise never end.
    fn cannot_wait<D: Device>(self, record: &Record<D>) -> bool {
        matches!(self, Self::Detach | Self::TrimZone(_)) || self.is_final() && record.access.is_remote()
    }

    /// Whether the caller counts on every registration concerned having ended.
    fn is_final(self) -> bool {
        matches!(self, Self::Closing(_) | Self::Revoking(_) | Self::Detach)
    }
}

impl<D: Device> KeyTable<D> {
    /// Ends the registrations that `cause` calls for. No lock is held while the device is called.
    pub(super) fn withdraw(&self, cause: Cause) -> Withdrawn {
        let is_left_to_program = thread::is_ours() && !self.registrar.limits.releases_in_background;
        let is_chosen = |it: &Record<D>| cause.concerns(it) && (!is_left_to_program || cause.cannot_wait(it));
        let (mut next_id, mut attempt, mut gone) = (0, 0, 0);
        let mut is_more_to_come = false;
        let mut result = Ok(());
        let most = if let Cause::Outgrown(_, len) = cause { len } else { usize::MAX };
        while gone < most && self.registrar.check_process().is_ok() {
            let mut records = self.records.lock();
            records.is_closed |= matches!(cause, Cause::Detach);
            let from = records.position(next_id);
            let Some(record) = records.list[from..].iter_mut().find(|it| is_chosen(it)) else {
                break;
            };
            next_id = record.id + 1;
            let &Stage::Live(_, since) = &record.stage else {
                // What another thread is about to free is as good as what we free ourselves.
                let is_leaving = matches!(record.stage, Stage::Deregistering);
                let waits = cause.is_final()
                    || is_leaving && matches!(cause, Cause::Shortage | Cause::Trim | Cause::TrimZone(_));
                if waits && !reentry::is_in_device() {
                    next_id = record.id;
                    drop(records);
                    back_off(&mut attempt);
                }
                continue;
            };
            let mut zone = record.zone.lock();
            match self.judge(record, since, &zone, cause) {
                Verdict::Stays => continue,
                Verdict::StaysForNow => {
                    is_more_to_come = true;
                    continue;
                }
                Verdict::Goes => {}
            }
            let (id, grains) = (record.id, record.grains.clone());
            gone += grains.len();
            let is_empty = !matches!(cause, Cause::Detach | Cause::Revoking(_) | Cause::Unheld);
            self.clear_slots(grains.clone());
            let is_held = is_empty && zone.begin_withdrawal(&grains);
            let stage = std::mem::replace(&mut record.stage, Stage::Deregistering);
            drop(zone);
            drop(records);

            let _call = DeviceCall::begin(self, id);
            if is_held {
                memory::announce_unmapping(self.global.space().addresses(grains));
            }
            if let Stage::Live(mut registration, _) = stage {
                let ended = registration.end_and(if is_empty { Pin::end_withdrawal } else { drop });
                result = result.and(ended);
            }
        }
        if !is_left_to_program || matches!(cause, Cause::Detach) {
            let all = matches!(cause, Cause::Trim | Cause::Shortage | Cause::Detach);
            is_more_to_come |= self.registrar.release_parked(all);
        }
        Withdrawn { is_more_to_come, result }
    }

    /// Whether an empty registration of the first region may end.
    /// A sparing attachment has no more of the first region than it uses, or has reserved.
    fn lets_first_region_go(&self, zone: &State, cause: Cause) -> bool {
        let is_awaited = matches!(cause, Cause::Age | Cause::Outgrown(..)) && self.has_reserved.load(Relaxed);
        self.terms.is_sparing(zone) && ptr::eq(zone.zone(), self.global.main.zone) && !is_awaited
    }

    /// Whether a live registration, made at the time `since`, ends for this cause.
    fn judge(&self, record: &Record<D>, since: u64, zone: &State, cause: Cause) -> Verdict {
        if cause.is_final() {
            return Verdict::Goes;
        }
        if matches!(cause, Cause::Unheld) {
            return if self.global.space().is_held(record.grains.clone()) {
                Verdict::Stays
            } else {
                Verdict::Goes
            };
        }
        let Some(kept_until) = zone.empty_until(&record.grains) else { return Verdict::Stays };
        let is_permanent =
            zone.permanent_grains().contains(&record.grains.start) && !self.lets_first_region_go(zone, cause);
        let is_wanted = match cause {
            Cause::Shortage => is_permanent && !self.terms.for_library,
            Cause::Age => is_permanent || zone.is_awaited(&record.grains),
            Cause::Outgrown(_, len) => {
                // Permanent grains that are registered piece by piece were promised no registration.
                let is_promised = is_permanent && (!self.terms.lazy || zone.policy.registers_whole);
                is_promised || zone.is_awaited(&record.grains) || record.grains.len() >= len
            }
            _ => is_permanent,
        };
        if is_wanted {
            Verdict::Stays
        } else if matches!(cause, Cause::Age) && clock::millis() < kept_until.max(since + LEAST_LIFE_MS) {
            Verdict::StaysForNow
        } else {
            Verdict::Goes
        }
    }
}
