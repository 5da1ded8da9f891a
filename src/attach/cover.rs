//! Finding or making the registration for a range of the heap, when its slot has no key.
//!
//! What is registered is cut to size at this moment. The sizes are tried from the most generous down, for as
//! long as the device is short of room, and idle registrations go before any size is given up.
//!
//! The grains are chosen, pinned and recorded under the locks, and the device is called with none held.

use std::ops::Range;

use super::table::{DeviceCall, KeyTable, Record, Records, Stage};
use super::terms::Asker;
use super::withdraw::Cause;
use super::{registry, sizing, surplus};
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::os::fork::{NoFork, Process};
use crate::os::{Essential, back_off, clock};
use crate::pool::{Pin, Purpose, State, User};
use crate::prefault;
use crate::registrar::{reentry, refusal};
use crate::space::{Failure, Hold};

/// The sizes of a registration, from the largest.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cut {
    /// All of the zone's permanent grains, or as many as the device takes at once.
    Permanent,
    /// The block's grains, and their neighbours.
    Wide,
    /// The block's grains alone.
    Block,
    /// Only the grains of the range that was asked about.
    Slice,
}

/// The registration that serves a range.
pub(super) struct Covered<K> {
    pub(super) key: K,
    pub(super) grains: Range<usize>,
    /// For a [`Library`](Asker::Library).
    pub(super) hold: Option<Hold>,
}

enum Step<K> {
    Found(Covered<K>),
    /// Another thread is at work on those grains.
    Wait,
    Register(Pending),
}

/// A registration that is pinned and recorded, and that the device has yet to be asked for.
struct Pending {
    id: u64,
    cut: Cut,
    pin: Pin,
    access: Access,
    range: Range<usize>,
    /// How many grains the block has.
    block_len: usize,
    /// Whether the range that was asked about lies in fewer.
    could_slice: bool,
}

/// How often one size is tried again because something idle went, while other threads take the room.
const RETRIES: usize = 3;

fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl<D: Device> KeyTable<D> {
    /// Finds the registration that serves a range, or makes one.
    ///
    /// `None` means that the asker would have had to register or wait, and may not. The range is not empty,
    /// and need not be a live block: the answer is then of no use, but does no harm.
    pub(super) fn cover(&self, range: &Range<usize>, asker: Asker) -> Result<Option<Covered<D::Key>>, Error> {
        let _essential = Essential::begin();
        let _no_fork = if asker == Asker::TryLocate { None } else { Some(NoFork::new()) };
        let (mut cut, mut retries, mut attempt) = (Cut::Permanent, RETRIES, 0);
        loop {
            self.registrar.check_process()?;
            let pending = match self.next_step(range, asker, cut)? {
                Some(Step::Found(covered)) => return Ok(Some(covered)),
                Some(Step::Register(pending)) => pending,
                Some(Step::Wait) if matches!(asker, Asker::Arena { may_wait: false, .. }) => {
                    return Err(Error::fixed(
                        ErrorKind::NotRegistered,
                        "another thread is registering this.",
                    ));
                }
                Some(Step::Wait) if asker != Asker::Worker => {
                    back_off(&mut attempt);
                    continue;
                }
                Some(Step::Wait) | None => return Ok(None),
            };
            let smaller = self.smaller_cut(&pending, asker);
            cut = pending.cut;
            let Err(error) = self.register(pending) else { continue };
            let is_too_long = error.kind() == ErrorKind::Unsupported && error.raw_os_error().is_none();
            if asker == Asker::Cache || !(error.is_shortage() || is_too_long) {
                return Err(error);
            }
            if !error.is_shortage() || retries == 0 {
                let Some(smaller) = smaller else { return Err(error) };
                (cut, retries) = (smaller, RETRIES);
                continue;
            }
            // Its message may be the one block in a registration that is otherwise empty.
            drop(error);
            if registry::make_room(self.global) {
                retries -= 1;
            } else if let Some(smaller) = smaller {
                (cut, retries) = (smaller, RETRIES);
            } else {
                // With nothing smaller to try, one more refusal gives the error again.
                retries = 0;
            }
        }
    }

    /// The size to try next if the device refuses this one.
    fn smaller_cut(&self, pending: &Pending, asker: Asker) -> Option<Cut> {
        let is_widened = pending.range.len() > pending.block_len * crate::space::GRAIN;
        match pending.cut {
            Cut::Permanent => self.terms.for_library.then_some(Cut::Wide),
            Cut::Wide if is_widened => Some(Cut::Block),
            Cut::Wide | Cut::Block => {
                (pending.could_slice && matches!(asker, Asker::Locate | Asker::Worker)).then_some(Cut::Slice)
            }
            Cut::Slice => None,
        }
    }

    /// Looks for a registration of the range, and failing that chooses, pins and records one of no larger a size
    /// than `largest`. `None` means that the asker may not have one made.
    fn next_step(
        &self,
        range: &Range<usize>,
        asker: Asker,
        largest: Cut,
    ) -> Result<Option<Step<D::Key>>, Error> {
        let (mut room, mut budget) = (None, None);
        loop {
            let mut records = self.records.lock();
            records.list.make_room().map_err(Failure::SideTables)?;
            let tables = self.global.tables;
            let Some(mut zone) = tables.lock_zone_at(range.start).filter(|zone| !zone.is_closed()) else {
                return Err(Error::not_in_heap(range.start, range.len(), false));
            };
            refusal::check_purpose(self.registrar.limits, zone.policy.purpose)?;
            let mut block =
                zone.block_grains(range).ok_or(Error::not_in_heap(range.start, range.len(), true))?;
            // A device without keys finds a registration by its address, so it can have no byte in two.
            let must_end_cleanly = !self.registrar.limits.keyed;
            let slice = zone.whole_pages(tables.space.grains_of(range));
            match self.find(&records, &zone, range, &block, &slice, largest == Cut::Slice) {
                Some(Step::Found(mut covered)) => {
                    if matches!(asker, Asker::Library { .. }) {
                        covered.hold = Some(tables.space.hold(slice));
                    }
                    return Ok(Some(Step::Found(covered)));
                }
                _ if asker == Asker::TryLocate || records.is_closed => return Ok(None),
                Some(wait) => {
                    reentry::refuse_if_in_device()?;
                    return Ok(Some(wait));
                }
                None => reentry::refuse_if_in_device()?,
            }
            // Until its arena has had it registered with peers' rights, it holds no block, and must get no lesser key.
            let is_guarded = zone.policy.purpose == Purpose::Exposed && zone.is_exposed();
            if is_guarded
                && !matches!(asker, Asker::Arena { .. })
                && zone.next_ready(block.start) != Some(block.start)
            {
                return Err(Error::not_in_heap(range.start, range.len(), false));
            }
            if must_end_cleanly {
                block = zone.to_clean_ends(block);
            }
            let is_for_library = matches!(asker, Asker::Library { .. });
            let part =
                is_for_library.then(|| part_for_library(&block, &slice, gap(&records, &slice))).flatten();
            let is_sparing = self.terms.is_sparing(&zone);
            let Some(room) = &room else {
                // Measuring the room takes system calls. So it is done with no lock, and then we look again.
                let (open, least) = (zone.open_grains(), zone.least_widening());
                drop(zone);
                drop(records);
                let largest = self.global.settings.largest_region;
                let room = room.insert(sizing::Room::of(&self.registrar, open, least, largest, is_sparing));
                if let Asker::Library { keyed } = asker {
                    let (core, registered) =
                        (part.as_ref().unwrap_or(&block), self.registrar.counters.bytes.now());
                    let reach = room.widest(core, range, asker);
                    budget = Some(surplus::Budget::new(&tables.space, range, core, reach, registered, keyed));
                }
                continue;
            };

            let part = part.zip(budget.as_ref()).map(|(part, it)| it.up_to_untouched(&zone, &slice, part));
            let (most, mut gap) = (room.widest(&block, range, asker), gap(&records, &block));
            // The library's peers reach all of the registration, and small blocks hold the program's pointers.
            let hides_slabs = is_for_library && zone.policy.user == User::Home;
            if hides_slabs {
                let Some(clear) = zone.without_slabs(&block, most, &gap) else { return Ok(None) };
                gap = clear;
            }
            let is_stable = zone.policy.stable.is_some();
            let is_whole =
                is_stable || !is_sparing && !hides_slabs && (!self.terms.lazy || zone.policy.registers_whole);
            let is_permanent = largest == Cut::Permanent && zone.permanent_grains().contains(&block.start);
            let piece = (is_whole && is_permanent).then(|| zone.piece(&block, &gap, room.longest)).flatten();
            let could_slice = slice.len() < block.len() && !must_end_cleanly;
            let is_hopeless =
                could_slice && matches!(asker, Asker::Locate | Asker::Worker) && !room.ever_fits(&block);
            let (cut, grains) = match piece {
                Some(piece) => (Cut::Permanent, piece),
                _ if part.is_some() => (Cut::Slice, part.clone().unwrap_or(slice)),
                _ if is_hopeless || largest == Cut::Slice => (Cut::Slice, slice),
                _ if asker == Asker::Reserve || largest == Cut::Block => (Cut::Block, block.clone()),
                _ => {
                    let core = if budget.is_some() {
                        surplus::with_older(&zone, &block, most, &gap)
                    } else {
                        block.clone()
                    };
                    (Cut::Wide, zone.widen(&core, most, &gap))
                }
            };
            // Whoever sets the size of the permanent grains asks for them to be pinned.
            let grains = match budget.as_ref().filter(|_| cut != Cut::Permanent) {
                Some(budget) => budget.narrow(&zone, part.as_ref().unwrap_or(&block), grains),
                None => Some(grains),
            };
            let Some(grains) = grains else { return Ok(None) };
            if asker == Asker::Cache && !room.spares_the_cache(&grains) {
                return Ok(None);
            }
            let Some(mut pin) = zone.pin(grains.clone(), true, Process::current()) else {
                return Ok(Some(Step::Wait));
            };
            // A shard may have put a block across an end before the fence was up.
            if must_end_cleanly && zone.to_clean_ends(grains.clone()) != grains {
                drop((zone, records));
                return Ok(Some(Step::Wait));
            }
            if hides_slabs {
                zone.bar_slabs(&mut pin);
            }
            if is_stable && cut == Cut::Permanent {
                zone.keep_seams(&grains, room.longest);
            }
            let access = self.choose_rights(&mut zone, &mut pin, asker);
            let (id, range) = (records.next_id, zone.addresses(grains.clone()));
            let part_of = (cut == Cut::Slice).then(|| block.clone());
            records.next_id += 1;
            records.list.push(Record {
                id,
                zone: zone.zone(),
                grains,
                part_of,
                access,
                stage: Stage::Registering,
            });
            return Ok(Some(Step::Register(Pending {
                id,
                cut,
                pin,
                access,
                range,
                block_len: block.len(),
                could_slice,
            })));
        }
    }

    /// The rights of a new registration. If they are remote, its pin is counted.
    fn choose_rights(&self, zone: &mut State, pin: &mut Pin, asker: Asker) -> Access {
        let access = match asker {
            _ if zone.is_revoked() => Access::LOCAL_WRITE,
            Asker::Arena { access, .. } => access,
            _ if zone.is_exposed() && !self.terms.for_library => Access::LOCAL_WRITE,
            _ => self.terms.access,
        };
        if access.is_remote() {
            zone.count_as_remote(pin, self.registrar.limits.ends_keys);
        }
        access
    }

    /// Looks for a registration that serves the range. If that is live, its key goes into the slots that may
    /// have it.
    fn find(
        &self,
        records: &Records<D>,
        zone: &State,
        range: &Range<usize>,
        block: &Range<usize>,
        slice: &Range<usize>,
        takes_any_part: bool,
    ) -> Option<Step<D::Key>> {
        let is_part = |record: &Record<D>| record.part_of.as_ref() == Some(block);
        let serves = |record: &&Record<D>| {
            contains(&record.grains, block)
                || (takes_any_part || is_part(record)) && contains(&record.grains, slice)
        };
        let mut step = None;
        for record in records.list.iter().filter(serves).filter(|record| !record.is_revoked(zone)) {
            match &record.stage {
                Stage::Live(registration, _) => {
                    let whole = zone.covered_whole(&record.grains, is_part(record).then_some(range.start));
                    // Revoking clears slots under live blocks, whose readers may still be at the old key.
                    for grain in whole.filter(|_| !zone.is_revoked()) {
                        let Some(slot) = self.slots.get(grain) else { continue };
                        // SAFETY: slots are written only under the lock on the records, which we hold.
                        unsafe { slot.publish(registration.key, record.grains.end) };
                    }
                    return Some(Step::Found(Covered {
                        key: registration.key,
                        grains: record.grains.clone(),
                        hold: None,
                    }));
                }
                Stage::Registering => step = Some(Step::Wait),
                Stage::Deregistering => {}
            }
        }
        step
    }

    /// Has the device register it. On success its record goes live, and otherwise the record is removed.
    fn register(&self, pending: Pending) -> Result<(), Error> {
        let Pending { id, pin, access, range, block_len, .. } = pending;
        let call = DeviceCall::begin(self, id);
        self.slots.cover(self.global.space().grains_of(&range)).map_err(Failure::SideTables)?;
        if block_len > sizing::LARGEST_SHARING_BLOCK {
            // A buffer that grows step by step fits none of the registrations that it had before.
            registry::withdraw(Cause::Outgrown(pin.zone(), block_len));
        }
        let limits = self.registrar.limits;
        let reserve = pin.zone().lock().reserve_from(range.start);
        reserve.filter(|_| limits.pins).map_or(Ok(()), prefault::check_room_for)?;
        // A registration that is going to fail should not first make all of it resident.
        if limits.pins && range.len() <= limits.max_len && refusal::over_memlock(range.len()).is_none() {
            pin.promote();
            prefault::prepare(range.clone(), pin.pages());
        }
        // SAFETY: the pin keeps the pages there. Remote access comes only from an exposed arena, whose
        // buffers are never plain slices, or from an `unsafe` attach.
        let registration = unsafe { self.registrar.register_pinned(range, access, Some(pin)) }?;
        self.registrar.check_process()?;

        let mut records = self.records.lock();
        let position = records.position(id);
        if records.is_closed || records.list[position].zone.lock().is_closed() {
            // Whoever closed it could not wait for us, or is waiting for this.
            drop(records);
            drop(registration);
        } else {
            records.list[position].stage = Stage::Live(registration, clock::millis());
            drop(records);
            call.keep();
        }
        Ok(())
    }
}

/// The few grains of a `gap` around a slice that another library may get, if its block has many more.
fn part_for_library(block: &Range<usize>, slice: &Range<usize>, gap: Range<usize>) -> Option<Range<usize>> {
    const STEP: usize = 4;
    let start = (slice.start / STEP * STEP).max(block.start).max(gap.start);
    let end = slice.end.next_multiple_of(STEP).min(block.end).min(gap.end);
    (block.len() > slice.len() + 2 * STEP).then_some(start..end)
}

/// The grains around a block's that no registration has.
fn gap<D: Device>(records: &Records<D>, block: &Range<usize>) -> Range<usize> {
    let mut gap = 0..usize::MAX;
    for Record { grains, .. } in records.list.iter().filter(|it| !matches!(it.stage, Stage::Deregistering)) {
        if grains.start < block.start {
            gap.start = gap.start.max(grains.end.min(block.start));
        }
        if grains.end > block.end {
            gap.end = gap.end.min(grains.start.max(block.end));
        }
    }
    gap
}
