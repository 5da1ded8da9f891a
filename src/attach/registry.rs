//! Every attachment, whatever its device, and what is done to them all.
//!
//! The list's lock is held only to step from one to the next, so no device waits for another.

use std::any::{Any, TypeId};
use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use super::slack::Slack;
use super::terms::{Asker, Terms};
use super::withdraw::{Cause, Withdrawn};
use crate::device::ranges::DeviceRange;
use crate::device::{Access, Limits};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::fork::NoFork;
use crate::os::{Essential, Lock, notice};
use crate::pool::{Claim, Purpose, State, Zone};
use crate::registrar::{Counters, TOTALS, reentry};

/// An attachment's `KeyTable`, whatever its device.
pub(super) trait AnyTable: Send + Sync {
    /// Finds or makes the registration for a range, as `KeyTable::cover` does, and gives its grains.
    fn cover_range(&self, range: &Range<usize>, asker: Asker) -> Result<Option<Range<usize>>, Error>;
    /// Ends the registrations that `cause` calls for.
    fn withdraw_for(&self, cause: Cause) -> Withdrawn;
    /// Registers all of an arena on a GPU, unless that has been done under this serial number.
    fn register_range(&self, memory: &DeviceRange, serial: u64) -> Result<(), Error>;
    /// Whether a thread is in one of the device's calls.
    fn is_busy(&self) -> bool;
    fn slack(&self) -> Slack;
    /// Clears every key, in a forked child.
    fn disown(&self);
}

/// Whose peers may reach an arena's memory.
#[derive(Clone)]
pub(crate) enum Audience {
    /// Those that may reach the heap.
    Everyone,
    /// Those of the attachments with these serial numbers, each with its own rights.
    Named(Arc<[(u64, Access)]>),
}

impl Audience {
    /// The rights that it names for the attachment with this serial number.
    pub(crate) fn rights_of(&self, serial: u64) -> Option<Access> {
        let Self::Named(names) = self else { return None };
        names.iter().find(|name| name.0 == serial).map(|name| name.1 | Access::LOCAL_WRITE)
    }

    /// The rights that an attachment registers an arena's memory with up front, if it does.
    fn access(&self, listing: &Listing, purpose: Purpose) -> Option<Access> {
        let unnamed = if purpose == Purpose::Exposed { Access::LOCAL_WRITE } else { listing.terms.access };
        self.rights_of(listing.serial).or(listing.registers_ahead(purpose).then_some(unnamed))
    }
}

/// One attachment in the registry.
#[derive(Clone)]
pub(crate) struct Listing {
    pub(crate) serial: u64,
    pub(super) identity: Option<(TypeId, u128)>,
    pub(super) terms: Terms,
    pub(crate) limits: Limits,
    pub(crate) numa_node: Option<u32>,
    pub(super) name: Arc<str>,
    pub(super) counters: Arc<Counters>,
    pub(super) table: Arc<dyn AnyTable>,
    pub(super) attached: Weak<dyn Any + Send + Sync>,
}

impl Listing {
    /// Whether it registers arenas' memory of this kind without being named or asked.
    pub(super) fn registers_ahead(&self, purpose: Purpose) -> bool {
        let is_barred =
            purpose == Purpose::ExposedLazily || purpose == Purpose::Local && self.limits.arenas_only;
        !self.terms.lazy && !is_barred
    }

    /// Registers a zone's grains before anyone asks for them. `next` gives the first that is wanted from a grain on.
    pub(super) fn register(
        &self,
        zone: &Zone,
        asker: Asker,
        next: fn(&State, usize) -> Option<usize>,
    ) -> Result<(), Error> {
        let mut from = 0;
        loop {
            let state = zone.lock();
            let Some((grain, range)) = next(&state, from).map(|grain| (grain, state.blocks_of(grain))) else {
                return Ok(());
            };
            drop(state);
            let covered = match self.table.cover_range(&range, asker) {
                // It has just been given back.
                Err(error) if error.kind() == ErrorKind::NotInHeap => None,
                covered => covered?,
            };
            // A block that straddles the end of that registration needs one more.
            from = covered.map_or(0, |grains| grains.end - 1).max(grain + 1);
        }
    }
}

pub(super) struct Registry {
    /// In order of their serial numbers.
    pub(super) listings: Vec<Listing>,
    pub(super) next_serial: u64,
}

/// A zone's lock may be taken inside it.
pub(super) static REGISTRY: Lock<Registry> = Lock::new(Registry { listings: Vec::new(), next_serial: 0 });

thread_local! {
    static VISITS: Cell<usize> = const { Cell::new(0) };
}

/// Whether this thread has an attachment's table in hand, other than through a handle.
pub(super) fn is_visiting() -> bool {
    VISITS.get() != 0
}

/// Calls `each` with every attachment, oldest first, with no lock held. It does not allocate.
pub(super) fn visit(mut each: impl FnMut(&Listing) -> Result<(), Error>) -> Result<(), Error> {
    struct Visit;
    impl Drop for Visit {
        fn drop(&mut self) {
            VISITS.set(VISITS.get() - 1);
        }
    }
    let _essential = Essential::begin();
    let _no_fork = NoFork::new();
    VISITS.set(VISITS.get() + 1);
    let _visit = Visit;
    let mut next_serial = 0;
    loop {
        let registry = REGISTRY.lock();
        let position = registry.listings.partition_point(|listing| listing.serial < next_serial);
        let Some(listing) = registry.listings.get(position).cloned() else { return Ok(()) };
        drop(registry);
        next_serial = listing.serial + 1;
        each(&listing)?;
    }
}

/// Ends registrations on every device. Returns whether a later call for `Age` may find more.
pub(crate) fn withdraw(cause: Cause) -> bool {
    let mut is_more_to_come = false;
    _ = visit(|listing| {
        let withdrawn = listing.table.withdraw_for(cause);
        is_more_to_come |= withdrawn.is_more_to_come;
        if let Err(error) = withdrawn.result {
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
    let serial_at_start = REGISTRY.lock().next_serial;
    // The grains that every device so far has registered around the claim.
    let mut covered: Option<Range<usize>> = None;
    let purpose = claim.pin().zone().lock().policy.purpose;
    let visited = visit(|listing| {
        let Some(access) = audience.access(listing, purpose) else { return Ok(()) };
        let asker = asker(access);
        match listing.table.cover_range(&claim.range, asker)? {
            Some(grains) => {
                let so_far = covered.take().unwrap_or(grains.clone());
                covered = Some(so_far.start.max(grains.start)..so_far.end.min(grains.end));
            }
            // It is being detached.
            None if asker != Asker::TryLocate => {}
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
    if registry.next_serial == serial_at_start {
        claim.pin().zone().lock().set_ready(covered.unwrap_or(ahead));
    }
    Ok(())
}

/// Registers a zone's permanent grains on its arena's audience, and marks them as ready.
pub(crate) fn make_reserve_ready(zone: &Zone, audience: &Audience) -> Result<(), Error> {
    let purpose = zone.lock().policy.purpose;
    let register = |listing: &Listing, access: Option<Access>| {
        let asker = access.map(|access| Asker::Arena { access, may_wait: true });
        asker.map_or(Ok(()), |asker| listing.register(zone, asker, State::next_permanent))
    };
    visit(|listing| register(listing, audience.rights_of(listing.serial)))?;
    // A new attachment is listed first and looks for ready grains second, so one of us sees the other.
    let mut state = zone.lock();
    let grains = state.permanent_grains();
    state.set_ready(grains);
    drop(state);
    visit(|listing| register(listing, audience.access(listing, purpose)))
}

/// What `ask` says of each attachment.
pub(crate) fn listings<T>(ask: impl Fn(&Listing) -> T) -> Vec<T> {
    let mut answers = Vec::new();
    _ = visit(|listing| {
        answers.push(ask(listing));
        Ok(())
    });
    answers
}

/// Whether some device [takes only arenas' memory](Limits::arenas_only).
pub(crate) fn has_a_gpu() -> bool {
    REGISTRY.lock().listings.iter().any(|listing| listing.limits.arenas_only)
}

/// Whether a registration for this audience might have to wait for another thread's.
pub(crate) fn is_any_busy(audience: &Audience, purpose: Purpose) -> bool {
    listings(|listing| audience.access(listing, purpose).is_some() && listing.table.is_busy()).contains(&true)
}

/// Registers an arena on a GPU on each attachment that it names, and that is not being detached.
pub(crate) fn register_named(memory: &DeviceRange) -> Result<(), Error> {
    visit(|it| {
        let named = memory.named.iter().find(|name| name.0 == it.serial);
        named
            .and_then(|_| it.attached.upgrade())
            .map_or(Ok(()), |_kept| it.table.register_range(memory, it.serial))
    })
}

/// The layers above that keep idle memory registered.
#[derive(Clone, Copy)]
pub(crate) enum IdleIn {
    Arenas,
    Caches,
}

static RELEASERS: [OnceLock<fn()>; 2] = [const { OnceLock::new() }; _];

/// Has `release` called whenever a device is short of room, to give up what that layer keeps idle. This is the
/// only way in which this layer calls those above it.
pub(crate) fn on_shortage(layer: IdleIn, release: fn()) {
    RELEASERS[layer as usize].get_or_init(|| release);
}

/// Ends the idle registrations of every kind on every device, since they share the memlock limit. Returns
/// whether any registration ended meanwhile.
pub(crate) fn make_room(global: &'static Global) -> bool {
    if reentry::is_in_device() {
        return false;
    }
    let ended = TOTALS.ended.load(Relaxed);
    for release in RELEASERS.iter().filter_map(OnceLock::get) {
        release();
    }
    global.give_up_freed_blocks();
    withdraw(Cause::Shortage);
    TOTALS.ended.load(Relaxed) != ended
}

/// Calls `each` with every attached device's name, counters and slack, under the registry's lock.
pub(crate) fn for_each_device(mut each: impl FnMut(&str, &Counters, Slack)) {
    let registry = REGISTRY.lock();
    for listing in &registry.listings {
        each(&listing.name, &listing.counters, listing.table.slack());
    }
}
