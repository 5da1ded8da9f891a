//! Everything after the inlined look-up: a hit on watched memory, or else choosing what to register and
//! for how long it may be kept.

use std::ops::Range;
use std::sync::Arc;

use super::entries::Entries;
use super::entry::{EntryHold, Scope};
use super::index::Reuse;
use super::monitor::{Monitor, Subscription};
use super::ranges::overlap;
use super::stats::Unwatchable;
use crate::attach::{Asker, Attachment};
use crate::device::{self, Access, Device, Identity};
use crate::error::{Error, ErrorKind};
use crate::os::{Essential, pages};
use crate::registrar::{Registration, exact};

/// What the clones of a cache, and its guards, share.
pub(super) struct Shared<D: Device> {
    pub(super) subscription: Option<Subscription>,
    pub(super) entries: Arc<Entries<D>>,
    pub(super) nic: Attachment<D>,
    /// The heap's reservation, which is never watched.
    pub(super) heap: Range<usize>,
    pub(super) monitor: Result<&'static Monitor, Unwatchable>,
    pub(super) keeps_remote: bool,
}

/// What keeps the caller's pages in place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum KeptBy {
    /// A borrow, which ends early if the guard is forgotten.
    Borrow,
    /// The contract of an `unsafe` call, until the guard is dropped.
    Contract,
    /// The guard's holder owns the memory, which therefore needs no watching.
    Ownership,
}

/// A key, and the hold that keeps it valid, unless it is the heap's own or for no bytes.
pub(super) type Found<K> = (K, Option<EntryHold<K>>);

fn widen(range: &Range<usize>, page: usize) -> Range<usize> {
    range.start / page * page..range.end.next_multiple_of(page)
}

const BORROWED: &str = "this device finds memory by its address, so a borrowed guard that was forgotten would catch \
                        whatever came to be there. Hand the buffer over, with `register_owned` or `adopt`.";

impl<D: Device> Shared<D> {
    /// Whether such a guard may hold an entry. With no key, an entry is harmless only while its memory lasts.
    #[inline]
    pub(super) fn may_hold(&self, kept_by: KeptBy) -> bool {
        kept_by != KeptBy::Borrow || self.nic.registrar().limits.keyed
    }

    /// The key for a range: the heap's own, an entry's, or that of a new registration.
    ///
    /// # Safety
    /// As for [`register_raw`](super::RegistrationCache::register_raw), and the range does not wrap.
    #[inline(never)]
    pub(super) unsafe fn find_or_make(
        &self,
        range: Range<usize>,
        access: Access,
        kept_by: KeptBy,
    ) -> Result<Found<D::Key>, Error> {
        self.nic.registrar().check_process()?;
        if range.is_empty() {
            return Ok((D::Key::default(), None));
        }
        if overlap(&range, &self.heap) && !access.is_remote() {
            // SAFETY: the range does not wrap, and the caller keeps live any block that it is in.
            match unsafe { self.nic.key(range.start, range.len(), Asker::Cache) } {
                Ok(key) => return Ok((key, None)),
                Err(error) if error.kind() == ErrorKind::NotInHeap => return Err(error),
                // A lasting registration does not fit, but one of the caller's bytes may.
                Err(_) => {}
            }
        }
        if !self.may_hold(kept_by) {
            return Err(Error::fixed(ErrorKind::InvalidInput, BORROWED));
        }
        if !access.is_remote()
            && let Some(arena) = device::ranges::find(&range)?
        {
            return Ok((self.nic.key_of(&arena)?, None));
        }
        // An adoption needs an entry of its own to anchor.
        if kept_by != KeptBy::Ownership
            && let Some(hold) = self.find(&Scope::new(range.clone(), access))
        {
            return Ok((hold.key(), Some(hold)));
        }
        // SAFETY: the range is not empty, and the caller keeps its pages and may grant `access` to them.
        unsafe { self.make(range, access, kept_by) }
    }

    /// Takes a hold on an entry that serves `wanted`, or else counts a miss.
    fn find(&self, wanted: &Scope) -> Option<EntryHold<D::Key>> {
        let mut fresh = None;
        if let Some(hold) = self.entries.table.find_any(wanted, &mut fresh) {
            return Some(hold);
        }
        let identity = Identity::of(&wanted.range);
        // Without the lock, a look-up can overlook an entry that is being moved.
        self.entries.edit(|editor| {
            let on_gpu = identity.and_then(|identity| editor.find_on_gpu(wanted, identity));
            let found = on_gpu.or_else(|| self.entries.table.find_any(wanted, &mut fresh));
            if found.is_none() && identity.is_some() {
                editor.close_freed_on_gpu();
            }
            editor.index.stats.misses += u64::from(found.is_none());
            found
        })?
    }

    /// Registers a range and makes its entry, which is watched if it can be.
    ///
    /// # Safety
    /// As for [`find_or_make`](Self::find_or_make), and the range is not empty.
    #[cold]
    unsafe fn make(
        &self,
        range: Range<usize>,
        access: Access,
        kept_by: KeptBy,
    ) -> Result<Found<D::Key>, Error> {
        let _essential = Essential::begin();
        let limits = self.nic.registrar().limits;
        // Peers must lose their rights with the guard, since nothing would tell us that a GPU's memory was freed.
        let may_keep = kept_by != KeptBy::Ownership
            && !access.is_remote()
            && self.monitor.err() != Some(Unwatchable::Disabled);
        let identity = Identity::of(&range).filter(|_| may_keep);
        let worth_watching = kept_by != KeptBy::Ownership
            && identity.is_none()
            && !overlap(&range, &self.heap)
            && (!access.is_remote() || self.keeps_remote)
            && (range.len() <= self.entries.table.caps.bytes || self.monitor.is_err());
        let watch = if worth_watching {
            Some(self.monitor.and_then(|monitor| monitor.watch(&range, &self.heap)))
        } else {
            None
        };
        // A whole page is pinned anyway, so its other bytes may as well be hits. Never more than that: the
        // event for a neighbour's `madvise` comes before its pages go, and we could pin them in between.
        let whole = widen(&range, pages::base_size());
        let fits = whole.len() <= limits.max_len;
        let range = if matches!(watch, Some(Ok(_))) && !access.is_remote() && fits { whole } else { range };
        // SAFETY: the caller keeps the pages and may grant `access`. The range has grown only within those pages,
        // and only for local rights, which let nobody else in.
        let registration = unsafe { self.register(range, access) }?;

        let key = registration.key;
        let watched = self.entries.edit(|editor| {
            match watch {
                Some(Ok(lease)) => {
                    if editor.admit(&Scope::new(registration.range.clone(), access), lease.since) {
                        return Ok(editor.insert(registration, access, Reuse::Watched(lease)));
                    }
                    editor.leases.push(lease);
                }
                Some(Err(reason)) => {
                    editor.index.stats.unwatchable += 1;
                    editor.index.stats.last_unwatchable = Some(reason);
                }
                None => {
                    let granted = Scope::new(registration.range.clone(), access);
                    if let Some(identity) = identity.filter(|_| editor.make_room(&granted)) {
                        return Ok(editor.insert(registration, access, Reuse::Identified(identity)));
                    }
                }
            }
            Err(registration)
        });
        let is_shareable = kept_by == KeptBy::Contract && !access.is_remote() && limits.keyed;
        let reuse = if kept_by == KeptBy::Ownership || is_shareable { Reuse::Anchored } else { Reuse::Never };
        let hold = match watched {
            Some(Ok(hold)) => Some(hold),
            // In an edit of its own, which deregisters nothing: if a device panicked in this one, the entry
            // would be left anchored to a guard that was never made.
            Some(Err(registration)) => self.entries.edit(|editor| editor.insert(registration, access, reuse)),
            None => None,
        };
        // There is no hold only if the device forked, and this is the child.
        self.nic.registrar().check_process()?;
        Ok((key, hold))
    }

    /// Registers exactly this range.
    ///
    /// # Safety
    /// As for [`Device::register`].
    unsafe fn register(&self, range: Range<usize>, access: Access) -> Result<Registration<D>, Error> {
        // SAFETY: the range is mapped, and the caller may grant `access` to it.
        exact::register(&range, access, || unsafe { self.register_evicting(range.clone(), access) })
    }

    /// Registers a range. While the device is full, it evicts idle entries and tries again.
    ///
    /// # Safety
    /// As for [`Device::register`].
    unsafe fn register_evicting(
        &self,
        range: Range<usize>,
        access: Access,
    ) -> Result<Registration<D>, Error> {
        let is_full =
            |error: &Error| error.kind() == ErrorKind::Memlock || error.raw_os_error() == Some(libc::ENOMEM);
        // As much as we need, then more, and at last everything, for as long as other threads take the room.
        let mut evictions =
            [1, 4].map(|times| range.len().saturating_mul(times)).into_iter().chain([usize::MAX; 8]);
        let mut may_ask_others = true;
        loop {
            let mark = self.entries.deregistered();
            // SAFETY: the range is mapped and not empty, and the caller may grant `access` to it.
            let error = match unsafe { self.nic.registrar().register(range.clone(), access) } {
                Err(error) if is_full(&error) => error,
                result => return result,
            };
            if let Some(bytes) = evictions.next()
                && self.entries.evict_and_wait(bytes, mark)
            {
                continue;
            }
            if !may_ask_others {
                return Err(error);
            }
            // Empty registrations of the heap, and other caches' entries, may be what is in the way.
            may_ask_others = false;
            // The error's message may be the one block in a registration that is otherwise empty.
            drop(error);
            self.nic.make_room();
        }
    }
}

/// A forked child leaks its parent's entries: another thread may have been half-way through a change.
impl<D: Device> Drop for Shared<D> {
    fn drop(&mut self) {
        if !self.entries.process.is_current() {
            std::mem::forget(self.subscription.take());
            std::mem::forget(self.entries.clone());
        }
    }
}
