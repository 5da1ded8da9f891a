//! Every attachment, whatever its device, and what is done to them all.
//!
//! The list's lock is held only to step from one to the next, so no device waits for another.

use std::any::{Any, TypeId};
use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use super::cover::Asker;
use super::registrar::{Counters, TOTALS};
use super::slack::Slack;
use super::table::{self, KeyTable};
use super::withdraw::Cause;
use super::{Terms, slot::Slot};
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::fork::{self, NoFork, Phase};
use crate::os::{Essential, Lock, UPKEEP, notice};
use crate::pool::Claim;

/// A [`KeyTable`], whatever its device.
pub(super) trait Member: Send + Sync {
    /// As [`KeyTable::cover`], and gives the registration's grains.
    fn cover_range(&self, range: &Range<usize>, asker: Asker) -> Result<Option<Range<usize>>, Error>;
    fn withdraw_for(&self, cause: Cause) -> (bool, Result<(), Error>);
    /// Whether a thread is in one of the device's calls.
    fn is_busy(&self) -> bool;
    fn slack(&self) -> Slack;
    /// Clears every key, in a forked child.
    fn disown(&self);
}

impl<D: Device> Member for KeyTable<D> {
    fn cover_range(&self, range: &Range<usize>, asker: Asker) -> Result<Option<Range<usize>>, Error> {
        Ok(self.cover(range, asker)?.map(|covered| covered.grains))
    }

    fn withdraw_for(&self, cause: Cause) -> (bool, Result<(), Error>) {
        self.withdraw(cause)
    }

    fn is_busy(&self) -> bool {
        self.registrar.is_busy()
            || self.records.lock().list.iter().any(|it| !matches!(it.stage, table::Stage::Live(..)))
    }

    fn slack(&self) -> Slack {
        Slack::of(self)
    }

    fn disown(&self) {
        self.slots.entries().for_each(|(_, slot)| Slot::clear(slot));
    }
}

/// Which attachments an arena's memory is registered on.
#[derive(Clone)]
pub(crate) enum Audience {
    Everyone,
    /// Those with these serial numbers, each with its own rights.
    Named(Arc<[(u64, Access)]>),
}

impl Audience {
    /// The rights that an attachment registers such memory with up front, if it does.
    fn access(&self, entry: &Entry) -> Option<Access> {
        match self {
            Self::Everyone => (!entry.terms.lazy).then_some(entry.terms.access),
            Self::Named(names) => {
                names.iter().find(|name| name.0 == entry.serial).map(|name| name.1 | Access::LOCAL_WRITE)
            }
        }
    }
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) serial: u64,
    pub(super) identity: Option<(TypeId, u128)>,
    pub(super) terms: Terms,
    pub(super) name: Arc<str>,
    pub(super) counters: Arc<Counters>,
    pub(super) member: Arc<dyn Member>,
    pub(super) handle: Weak<dyn Any + Send + Sync>,
}

pub(super) struct Registry {
    /// In order of their serial numbers.
    pub(super) entries: Vec<Entry>,
    pub(super) next_serial: u64,
}

/// A zone's lock may be taken inside it.
pub(super) static REGISTRY: Lock<Registry> = Lock::new(Registry { entries: Vec::new(), next_serial: 0 });

thread_local! {
    static VISITS: Cell<usize> = const { Cell::new(0) };
}

/// Whether this thread has an attachment's table in hand, other than through a handle.
pub(super) fn is_visiting() -> bool {
    VISITS.get() != 0
}

/// Calls `each` with every attachment, oldest first, with no lock held. It does not allocate.
pub(super) fn visit(mut each: impl FnMut(&Entry) -> Result<(), Error>) -> Result<(), Error> {
    struct Visit;
    impl Drop for Visit {
        fn drop(&mut self) {
            VISITS.set(VISITS.get() - 1);
        }
    }
    let (_essential, _no_fork, _visit) = (Essential::begin(), NoFork::new(), Visit);
    VISITS.set(VISITS.get() + 1);
    let mut next_serial = 0;
    loop {
        let registry = REGISTRY.lock();
        let position = registry.entries.partition_point(|entry| entry.serial < next_serial);
        let Some(entry) = registry.entries.get(position).cloned() else { return Ok(()) };
        drop(registry);
        next_serial = entry.serial + 1;
        each(&entry)?;
    }
}

/// Ends registrations on every device. Returns whether a later call for `Age` may find more.
pub(crate) fn withdraw(cause: Cause) -> bool {
    let mut is_more_to_come = false;
    _ = visit(|entry| {
        let (is_more_here, result) = entry.member.withdraw_for(cause);
        is_more_to_come |= is_more_here;
        if let Err(error) = result {
            notice::once!(Other, "{error}");
        }
        Ok(())
    });
    is_more_to_come
}

/// Registers claimed memory on an arena's audience, and marks it as ready for the arena's blocks. With no
/// device to ask, `ahead` is marked. If it returns with nothing marked, the caller claims afresh.
pub(crate) fn make_ready(
    claim: &Claim,
    audience: &Audience,
    ahead: Range<usize>,
    asker: impl Fn(Access) -> Asker,
) -> Result<(), Error> {
    let (attachments, mut covered) = (REGISTRY.lock().next_serial, None::<Range<usize>>);
    let visited = visit(|entry| {
        let Some(access) = audience.access(entry) else { return Ok(()) };
        let asker = asker(access);
        match entry.member.cover_range(&claim.range, asker)? {
            Some(grains) => {
                let so_far = covered.take().unwrap_or(grains.clone());
                covered = Some(so_far.start.max(grains.start)..so_far.end.min(grains.end));
            }
            // It is being detached.
            None if asker != Asker::Peek => {}
            None => {
                return Err(Error::fixed(ErrorKind::NotRegistered, "the arena must register more memory."));
            }
        }
        Ok(())
    });
    match visited {
        // Another registration has put a fence through the claim.
        Err(error) if error.kind() == ErrorKind::NotInHeap => return Ok(()),
        visited => visited?,
    }
    // A new attachment is listed first and looks for ready grains second, so one of us sees the other.
    let registry = REGISTRY.lock();
    if registry.next_serial == attachments {
        claim.pin().zone().lock().set_ready(covered.unwrap_or(ahead));
    }
    Ok(())
}

/// Whether a registration for this audience might have to wait for another thread's.
pub(crate) fn is_any_busy(audience: &Audience) -> bool {
    let mut is_busy = false;
    _ = visit(|entry| {
        is_busy |= audience.access(entry).is_some() && entry.member.is_busy();
        Ok(())
    });
    is_busy
}

/// The layers above that keep idle memory registered.
#[derive(Clone, Copy)]
pub(crate) enum Keeper {
    Arenas,
    Caches,
}

static KEEPERS: [OnceLock<fn()>; 2] = [const { OnceLock::new() }; _];

/// Has `let_go` called whenever a device is short of room.
pub(crate) fn on_shortage(keeper: Keeper, let_go: fn()) {
    KEEPERS[keeper as usize].get_or_init(|| let_go);
}

/// Ends the idle registrations of every kind on every device, since they share the memlock limit. Returns
/// whether any registration ended meanwhile.
pub(crate) fn make_room(global: &'static Global) -> bool {
    if table::is_in_device() {
        return false;
    }
    let ended = TOTALS.ended.load(Relaxed);
    KEEPERS.iter().filter_map(OnceLock::get).for_each(|let_go| let_go());
    global.give_up_freed_blocks();
    withdraw(Cause::Shortage);
    TOTALS.ended.load(Relaxed) != ended
}

/// Each attached device's name, counters and slack.
pub(crate) fn for_each_device(mut each: impl FnMut(&str, &Counters, Slack)) {
    REGISTRY.lock().entries.iter().for_each(|entry| each(&entry.name, &entry.counters, entry.member.slack()));
}

pub(crate) fn watch_forks() {
    fork::watch(fork::Layer::Attach, around_fork);
}

/// The child keeps none of its parent's attachments, and must not drop them.
fn around_fork(phase: Phase) {
    super::workers::around_fork(phase);
    phase.hold_and(&REGISTRY, |registry| {
        if phase.is_child() {
            for entry in registry.entries.drain(..) {
                entry.member.disown();
                std::mem::forget(entry);
            }
            TOTALS.bytes.set(0);
            TOTALS.live.store(0, Relaxed);
            UPKEEP.raise();
        }
    });
}
