//! Everything after the inlined look-up: a hit on watched memory, or else choosing what to register and
//! for how long it may be kept.

use std::ops::Range;

use super::books::Tenure;
use super::slot::{Claim, Request};
use super::{Shared, overlap};
use crate::attach::{Asker, Registration, exact};
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::os::{Essential, pages};

/// What keeps the caller's pages in place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Promise {
    /// A borrow, which ends early if the guard is forgotten.
    Borrow,
    /// The contract of an `unsafe` call, until the guard is dropped.
    Contract,
    /// The guard's holder owns the memory, which therefore needs no watching.
    Ownership,
}

/// A key, and the hold that keeps it valid, unless it is the heap's own or for no bytes.
pub(super) type Found<K> = (K, Option<Claim<K>>);

fn widen(range: &Range<usize>, page: usize) -> Range<usize> {
    range.start / page * page..range.end.next_multiple_of(page)
}

impl<D: Device> Shared<D> {
    /// # Safety
    /// As for [`register_raw`](super::RegistrationCache::register_raw), and the range does not wrap.
    #[inline(never)]
    pub(super) unsafe fn find_or_make(
        &self,
        range: Range<usize>,
        access: Access,
        promise: Promise,
    ) -> Result<Found<D::Key>, Error> {
        self.nic.registrar().check_process()?;
        if range.is_empty() {
            return Ok((D::Key::default(), None));
        }
        if overlap(&range, &self.heap) && !access.is_remote() {
            // SAFETY: the caller keeps the block.
            match unsafe { self.nic.key(range.start, range.len(), Asker::Cache) } {
                Ok(key) => return Ok((key, None)),
                Err(error) if error.kind() == ErrorKind::NotInHeap => return Err(error),
                // A lasting registration does not fit, but one of the caller's bytes may.
                Err(_) => {}
            }
        }
        match (promise != Promise::Ownership).then(|| self.find(&Request::new(range.clone(), access))) {
            Some(Some(claim)) => Ok((claim.key(), Some(claim))),
            // SAFETY: the caller's promise.
            _ => unsafe { self.make(range, access, promise) },
        }
    }

    fn find(&self, request: &Request) -> Option<Claim<D::Key>> {
        let mut fresh = None;
        self.entries.find_any(request, &mut fresh).or_else(|| {
            // Without the lock, a look-up can overlook an entry that is being moved.
            self.entries.edit(|editor| {
                let found = self.entries.find_any(request, &mut fresh);
                editor.books.stats.misses += u64::from(found.is_none());
                found
            })?
        })
    }

    /// # Safety
    /// As for [`find_or_make`](Self::find_or_make), and the range is not empty.
    #[cold]
    unsafe fn make(
        &self,
        range: Range<usize>,
        access: Access,
        promise: Promise,
    ) -> Result<Found<D::Key>, Error> {
        #[cfg(feature = "cuda")]
        crate::device::cuda::refuse_gpu_memory(range.start)?;
        let (_essential, limits) = (Essential::begin(), self.nic.registrar().limits);
        let worth_watching = promise != Promise::Ownership
            && !overlap(&range, &self.heap)
            && (!access.is_remote() || self.keeps_remote)
            && (range.len() <= self.entries.caps.bytes || self.monitor.is_err());
        let watch = worth_watching.then(|| self.monitor?.watch(&range, &self.heap));
        // A whole page is pinned anyway, so its other bytes may as well be hits. Never more than that: the
        // event for a neighbour's `madvise` comes before its pages go, and we could pin them in between.
        let whole = widen(&range, pages::base_size());
        let fits = whole.len() <= limits.max_len;
        let range = if matches!(watch, Some(Ok(_))) && !access.is_remote() && fits { whole } else { range };
        // SAFETY: the caller's promise, which for local rights extends to the rest of its pages.
        let registration = unsafe { self.register(range, access) }?;

        let key = registration.key;
        let watched = self.entries.edit(|editor| {
            match watch {
                Some(Ok(lease)) => {
                    if editor.admit(&Request::new(registration.range.clone(), access), lease.since) {
                        return Ok(editor.insert(registration, access, Tenure::Watched(lease)));
                    }
                    editor.leases.push(lease);
                }
                Some(Err(reason)) => {
                    editor.books.stats.unwatchable += 1;
                    editor.books.stats.last_unwatchable = Some(reason);
                }
                None => {}
            }
            Err(registration)
        });
        let is_shareable = promise == Promise::Contract && !access.is_remote() && limits.keyed;
        let tenure =
            if promise == Promise::Ownership || is_shareable { Tenure::Anchored } else { Tenure::Private };
        // In an edit of its own, which deregisters nothing: if a device panicked in this one, the entry
        // would be left anchored to a guard that was never made.
        let insert = |registration| self.entries.edit(|editor| editor.insert(registration, access, tenure));
        let claim = watched.and_then(|watched| watched.map_or_else(insert, Some));
        // There is none only if the device forked, and this is the child.
        self.nic.registrar().check_process().map(|()| (key, claim))
    }

    /// # Safety
    /// As for [`Device::register`].
    unsafe fn register(&self, range: Range<usize>, access: Access) -> Result<Registration<D>, Error> {
        // SAFETY: the range is mapped, and the caller may grant `access` to it.
        exact::register(&range, access, || unsafe { self.register_evicting(range.clone(), access) })
    }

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
            let mark = self.entries.departed();
            // SAFETY: the caller's promise.
            match unsafe { self.nic.registrar().register(range.clone(), access) } {
                Err(error)
                    if is_full(&error)
                        && evictions.next().is_some_and(|bytes| self.entries.make_way(bytes, mark)) => {}
                // Empty registrations of the heap, and other caches' entries, may be what is in the way.
                Err(error) if is_full(&error) && may_ask_others => {
                    may_ask_others = false;
                    // Its message may be the one block in a registration that is otherwise empty.
                    drop(error);
                    self.nic.make_room();
                }
                result => return result,
            }
        }
    }
}
