//! Every attachment and every arena's region, and the one lock under which they meet.

use std::any::Any;
use std::cell::Cell;
use std::sync::{Arc, Weak};

use super::registrar::Counters;
use crate::device::Access;
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::fork::{self, Delay, Phase};
use crate::os::{Lock, UPKEEP};
use crate::pool::{Memory, Patience, Pool};
use crate::space::{Pin, Region};

/// An attachment, whatever its device.
pub(super) trait Member: Send + Sync {
    /// Registers the pinned region, unless it is already.
    fn admit(&self, session: &Session, pin: Pin, access: Access) -> Result<(), Error>;
    /// Clears the region's key and deregisters it, if it is registered.
    fn withdraw(&self, session: &Session, region: usize);
    /// Clears every key, in a forked child.
    fn disown(&self);
}

/// How an attachment treats the heap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Terms {
    /// For every region but an exposed arena's.
    pub(crate) access: Access,
    /// It registers a region only when asked about it, and then any region, with `access`.
    pub(crate) lazy: bool,
}

/// Which attachments an arena's regions are registered on.
#[derive(Clone)]
pub(crate) enum Audience {
    Everyone,
    /// Those with these serial numbers, each with its own rights.
    Named(Arc<[(u64, Access)]>),
}

impl Audience {
    /// The rights that an attachment registers such a region with up front, if it does.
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
    pub(super) identity: Option<u128>,
    pub(super) terms: Terms,
    pub(super) name: Arc<str>,
    pub(super) counters: Arc<Counters>,
    pub(super) member: Arc<dyn Member>,
    pub(super) handle: Weak<dyn Any + Send + Sync>,
}

struct Lists {
    entries: Vec<Entry>,
    arena_regions: Vec<(&'static Region, Audience)>,
    /// Regions that left their pool while something still had them pinned.
    orphans: Vec<&'static Region>,
}

/// Changed only in a session, and never held across a device call.
static LISTS: Lock<Lists> =
    Lock::new(Lists { entries: Vec::new(), arena_regions: Vec::new(), orphans: Vec::new() });
static SESSION: Lock<()> = Lock::new(());

thread_local! {
    static IN_SESSION: Cell<bool> = const { Cell::new(false) };
}

/// The right to register and deregister whole regions. One thread at a time has it.
///
/// It is held across device calls, so `alloc`, `dealloc` and a `locate` that hits never ask for it.
pub(crate) struct Session {
    guard: Option<crate::os::Guard<'static, ()>>,
    _no_fork: Delay,
}

impl Session {
    /// Fails inside a device's own call, where waiting would be a deadlock.
    pub(crate) fn enter() -> Result<Self, Error> {
        const NESTED: &str = "a device called back into the heap for something that needs a registration. Inside \
                              `register` and `deregister`, allocate and free only.";
        if IN_SESSION.get() { Err(Error::fixed(ErrorKind::InvalidInput, NESTED)) } else { Ok(Self::join()) }
    }

    /// For dropping things, which cannot be refused: shares this thread's session if it has one.
    pub(crate) fn join() -> Self {
        let no_fork = Delay::new();
        Self { guard: (!IN_SESSION.replace(true)).then(|| SESSION.lock()), _no_fork: no_fork }
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        LISTS.lock().entries.clone()
    }

    /// Lists a new attachment, and registers on it the arenas' regions that it should have.
    pub(super) fn enrol(&self, entry: Entry) -> Result<(), Error> {
        let regions = {
            let mut lists = LISTS.lock();
            lists.entries.push(entry.clone());
            lists.arena_regions.clone()
        };
        regions.iter().try_for_each(|(region, audience)| self.offer(&entry, region, audience))
    }

    pub(super) fn strike(&self, serial: u64) {
        let mut lists = LISTS.lock();
        let entry =
            lists.entries.iter().position(|entry| entry.serial == serial).map(|at| lists.entries.remove(at));
        // Dropping the entry may drop its device.
        drop((lists, entry));
    }

    fn offer(&self, entry: &Entry, region: &'static Region, audience: &Audience) -> Result<(), Error> {
        match audience.access(entry).and_then(|access| Some((region.pin()?, access))) {
            Some((pin, access)) => entry.member.admit(self, pin, access),
            None => Ok(()),
        }
    }

    /// Registers an arena's new region on its audience, present and future. After an error the
    /// caller releases it.
    pub(crate) fn admit(&self, region: &'static Region, audience: &Audience) -> Result<(), Error> {
        self.entries().iter().try_for_each(|entry| self.offer(entry, region, audience))?;
        LISTS.lock().arena_regions.push((region, audience.clone()));
        Ok(())
    }

    pub(super) fn is_exposed(&self, region: &Region) -> bool {
        let is_named = |(listed, audience): &(&Region, _)| {
            std::ptr::eq(*listed, region) && matches!(audience, Audience::Named(_))
        };
        LISTS.lock().arena_regions.iter().any(is_named)
    }

    /// Gives memory back: a loan to the global pool; a region, deregistered, to the kernel.
    ///
    /// # Safety
    /// It holds no block, and is in no pool.
    pub(crate) unsafe fn release(&self, global: &Global, memory: Memory) {
        match memory {
            // SAFETY: the caller's promise. Only the global pool lends.
            Memory::Loan(range) => unsafe { global.pool.repay(range) },
            Memory::Region(region) => {
                LISTS.lock().arena_regions.retain(|(listed, _)| !std::ptr::eq(*listed, region));
                self.entries().iter().for_each(|entry| entry.member.withdraw(self, region.number()));
                // SAFETY: the caller's promise.
                if !unsafe { global.pool.tables.release_unpinned(region) } {
                    LISTS.lock().orphans.push(region);
                }
            }
        }
    }

    /// Releases a pool's empty spans.
    pub(crate) fn release_empty(&self, global: &Global, pool: &Pool, patience: Patience) {
        while let Some(memory) = pool.retire(patience) {
            // SAFETY: a retired span is empty and out of its pool.
            unsafe { self.release(global, memory) };
        }
    }

    /// Tries again to release the regions that were still pinned.
    pub(crate) fn release_orphans(&self, global: &Global) {
        let orphans = std::mem::take(&mut LISTS.lock().orphans);
        // SAFETY: `release` had them before, with the same promise.
        orphans.into_iter().for_each(|region| unsafe { self.release(global, Memory::Region(region)) });
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.guard.is_some() {
            IN_SESSION.set(false);
        }
    }
}

/// Whether the region is an arena's that is exposed, but names no attachment.
pub(crate) fn is_exposed_lazily(region: &Region) -> bool {
    LISTS.lock().arena_regions.iter().any(|(listed, audience)| {
        std::ptr::eq(*listed, region) && matches!(audience, Audience::Named(names) if names.is_empty())
    })
}

/// Each attached device's name and counters.
pub(crate) fn for_each_device(mut each: impl FnMut(&str, &Counters)) {
    LISTS.lock().entries.iter().for_each(|entry| each(&entry.name, &entry.counters));
}

pub(crate) fn watch_forks() {
    fork::watch(fork::Layer::Attach, around_fork);
}

/// The child keeps none of its parent's attachments, and must not drop them.
fn around_fork(phase: Phase) {
    phase.hold_and(&LISTS, |lists| {
        if phase.is_child() {
            for entry in lists.entries.drain(..) {
                entry.member.disown();
                std::mem::forget(entry);
            }
            let totals = &super::TOTALS;
            totals.bytes.set(0);
            totals.live.store(0, std::sync::atomic::Ordering::Relaxed);
            UPKEEP.raise();
        }
    });
}
