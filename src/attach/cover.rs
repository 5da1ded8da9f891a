//! Finding or making the registration for a range of the heap, when its slot has no key.
//!
//! What is registered is cut to size at this moment. The sizes are tried from the most generous down, for as
//! long as the device is short of room, and idle registrations go before any size is given up.

use std::ops::Range;

use super::table::{self, Call, KeyTable, Record, Records, Stage};
use super::withdraw::Cause;
use super::{library, prefault, refusal, registry, sizing};
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::os::fork::{NoFork, Process};
use crate::os::{Essential, back_off, clock};
use crate::pool::{Pin, State};
use crate::space::{Failure, Hold};

/// Who is asking, which decides how far to go for them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Asker {
    /// `try_locate`: it registers nothing and waits for nothing.
    Peek,
    /// `locate`: anything, down to the slice alone.
    Locate,
    /// The same from a worker, which has other things to do than wait for another thread.
    Worker,
    /// The cache, which can register the bytes for a moment instead, and must be left the room to.
    Cache,
    /// Another library, which keeps the key and can register for itself. It has keys for this many bytes.
    Library { keyed: usize },
    /// A new attachment, or `reserve`, for whatever blocks there are.
    Attach,
    /// An arena, for blocks that must never miss. It alone says what rights exposed memory gets. One
    /// that may not wait for another thread gets `NotRegistered`.
    Arena { access: Access, may_wait: bool },
    /// `reserve`: these grains and no others.
    Reserve,
}

/// The sizes of a registration, from the largest.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cut {
    /// All of the zone's permanent grains.
    Permanent,
    /// The block's grains, and their neighbours.
    Wide,
    Block,
    Slice,
}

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
    Register(Plan),
}

struct Plan {
    id: u64,
    cut: Cut,
    pin: Pin,
    access: Access,
    range: Range<usize>,
    /// How many grains the block has, and whether the range has fewer of them.
    block_len: usize,
    could_slice: bool,
}

const UNNAMED: &str = "this memory is in an arena that is exposed on other attachments only. Name this one too, \
                       with `expose`, when you build the arena.";

/// How often one size is tried again because something idle went, while other threads take the room.
const RETRIES: usize = 3;

fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl<D: Device> KeyTable<D> {
    /// `None` means that the asker would have had to register or wait, and may not. The range is not empty,
    /// and need not be a live block: the answer is then of no use, but does no harm.
    pub(super) fn cover(&self, range: &Range<usize>, asker: Asker) -> Result<Option<Covered<D::Key>>, Error> {
        let _essential = Essential::begin();
        let _no_fork = (asker != Asker::Peek).then(NoFork::new);
        let (mut cut, mut retries, mut attempt) = (Cut::Permanent, RETRIES, 0);
        loop {
            self.registrar.check_process()?;
            let plan = match self.next_step(range, asker, cut)? {
                Some(Step::Found(covered)) => return Ok(Some(covered)),
                Some(Step::Register(plan)) => plan,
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
            let smaller = self.smaller_cut(&plan, asker);
            cut = plan.cut;
            let Err(error) = self.register(plan) else { continue };
            let is_too_long = error.kind() == ErrorKind::Unsupported && error.raw_os_error().is_none();
            if asker == Asker::Cache || !(error.is_shortage() || is_too_long) {
                return Err(error);
            }
            if !error.is_shortage() || retries == 0 {
                (cut, retries) = (smaller.ok_or(error)?, RETRIES);
                continue;
            }
            // Its message may be the one block in a registration that is otherwise empty.
            drop(error);
            if registry::make_room(self.global) {
                retries -= 1;
            } else {
                // With nothing smaller to try, one more refusal gives the error again.
                (cut, retries) = smaller.map_or((cut, 0), |smaller| (smaller, RETRIES));
            }
        }
    }

    fn smaller_cut(&self, plan: &Plan, asker: Asker) -> Option<Cut> {
        let is_widened = plan.range.len() > plan.block_len * crate::space::GRAIN;
        match plan.cut {
            Cut::Permanent => self.terms.for_library.then_some(Cut::Wide),
            Cut::Wide if is_widened => Some(Cut::Block),
            Cut::Wide | Cut::Block => {
                (plan.could_slice && matches!(asker, Asker::Locate | Asker::Worker)).then_some(Cut::Slice)
            }
            Cut::Slice => None,
        }
    }

    /// Tries no larger a size than `largest`.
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
            let block = zone.block_grains(range).ok_or(Error::not_in_heap(range.start, range.len(), true))?;
            let slice = zone.whole_pages(tables.space.grains_of(range));
            match self.find(&records, &zone, range, (&block, &slice), largest == Cut::Slice) {
                Some(Step::Found(mut covered)) => {
                    covered.hold = matches!(asker, Asker::Library { .. }).then(|| tables.space.hold(slice));
                    return Ok(Some(Step::Found(covered)));
                }
                _ if asker == Asker::Peek || records.is_closed => return Ok(None),
                Some(wait) => return table::refuse_if_in_device().map(|()| Some(wait)),
                None => table::refuse_if_in_device()?,
            }
            if zone.is_exposed() && !self.terms.for_library && !matches!(asker, Asker::Arena { .. }) {
                return Err(Error::fixed(ErrorKind::NotRegistered, UNNAMED));
            }
            let is_sparing = self.terms.is_sparing(&zone);
            let Some(room) = &room else {
                // That takes system calls, so not under the locks.
                drop((zone, records));
                let largest = self.global.settings.largest_region;
                let room = room.insert(sizing::Room::of(&self.registrar, largest, is_sparing));
                if let Asker::Library { keyed } = asker {
                    let (reach, registered) =
                        (room.widest(&block, asker), self.registrar.counters.bytes.now());
                    budget =
                        Some(library::Budget::new(&tables.space, range, (&block, reach), registered, keyed));
                }
                continue;
            };

            let permanent = zone.permanent_grains();
            let is_whole = permanent.contains(&block.start)
                && !is_sparing
                && (!self.terms.lazy || zone.profile.registers_whole);
            let could_slice = slice.len() < block.len();
            let is_hopeless =
                could_slice && matches!(asker, Asker::Locate | Asker::Worker) && !room.ever_fits(&block);
            let (cut, grains) = match largest {
                Cut::Permanent if is_whole => (Cut::Permanent, permanent),
                _ if is_hopeless || largest == Cut::Slice => (Cut::Slice, slice),
                _ if asker == Asker::Reserve || largest == Cut::Block => (Cut::Block, block.clone()),
                _ => {
                    let (most, gap) = (room.widest(&block, asker), gap(&records, &block));
                    let core = if budget.is_some() {
                        library::with_older(&zone, &block, most, &gap)
                    } else {
                        block.clone()
                    };
                    (Cut::Wide, zone.widen(&core, most, &gap))
                }
            };
            // Whoever sets the size of the permanent grains asks for them to be pinned.
            let grains = match budget.as_ref().filter(|_| cut != Cut::Permanent) {
                Some(budget) => budget.narrow(&zone, &block, grains),
                None => Some(grains),
            };
            let Some(grains) = grains else { return Ok(None) };
            if asker == Asker::Cache && !room.spares_the_cache(&grains) {
                return Ok(None);
            }
            let Some(mut pin) = zone.pin(grains.clone(), true, Process::current()) else {
                return Ok(Some(Step::Wait));
            };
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
            return Ok(Some(Step::Register(Plan {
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

    /// Looks for a registration that serves the range. If that is live, its key goes into the slots that may
    /// have it.
    fn find(
        &self,
        records: &Records<D>,
        zone: &State,
        range: &Range<usize>,
        (block, slice): (&Range<usize>, &Range<usize>),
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
                        // SAFETY: slots are written only under the lock on the records, which we hold.
                        self.slots
                            .get(grain)
                            .inspect(|slot| unsafe { slot.publish(registration.key, record.grains.end) });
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

    fn register(&self, Plan { id, pin, access, range, block_len, .. }: Plan) -> Result<(), Error> {
        let call = Call::begin(self, id);
        self.slots.cover(self.global.space().grains_of(&range)).map_err(Failure::SideTables)?;
        if block_len > sizing::LARGEST_SHARING_BLOCK {
            // A buffer that grows step by step fits none of the registrations that it had before.
            registry::withdraw(Cause::Outgrown(pin.zone(), block_len));
        }
        let limits = self.registrar.limits;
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
