//! Keeping a key that peers have lost from opening anything else for a while.
//!
//! A peer may be late with a descriptor. Drivers give an ended key to the next registration (mlx5 keeps a stack of them
//! for each size class), and the next buffer is often at the same address. So before memory gets remote rights, each
//! revoked key that the device would hand out is *parked*: it is taken by a registration that lets no peer in.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use memmap2::MmapMut;

use super::{Registrar, Registration};
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::os::fork::{NoFork, Process};
use crate::os::{Essential, Lock, UPKEEP, clock, limits, pages};
use crate::pool::Pin;
use crate::size::MIB;

/// How long a key stays out of use. A NIC retries a request for a few seconds.
const TERM_MS: u64 = 10_000;
/// The most keys in quarantine for one domain. The oldest leave early.
const MOST_KEYS: usize = 4096;
/// The most that parking pins on one attachment.
const MOST_BYTES: usize = 64 * MIB;
/// Parking takes at most this fraction of the memlock limit, and of the device's registrations.
const SHARE: usize = 8;
/// How often the device may offer a revoked key that parking has missed.
const ATTEMPTS: usize = 16;

/// The keys that one domain's peers have lost lately. They outlive the attachment, since the domain may too.
#[derive(Default)]
struct Revoked {
    /// By the order of revoking.
    keys: BTreeMap<u64, RevokedKey>,
    order_of: BTreeMap<u64, u64>,
    next_order: u64,
    /// How many of them are loose.
    loose: usize,
}

struct RevokedKey {
    rkey: u64,
    since_ms: u64,
    /// The device may give it to a registration.
    is_loose: bool,
}

impl Revoked {
    fn add(&mut self, rkey: u64, is_loose: bool, now_ms: u64) {
        if let Some(&earlier) = self.order_of.get(&rkey) {
            self.forget(earlier);
        }
        self.keys.insert(self.next_order, RevokedKey { rkey, since_ms: now_ms, is_loose });
        self.order_of.insert(rkey, self.next_order);
        self.next_order += 1;
        self.loose += usize::from(is_loose);
        self.expire(now_ms);
    }

    fn forget(&mut self, order: u64) {
        if let Some(key) = self.keys.remove(&order) {
            self.order_of.remove(&key.rkey);
            self.loose -= usize::from(key.is_loose);
        }
    }

    fn expire(&mut self, now_ms: u64) {
        while let Some((&order, oldest)) = self.keys.first_key_value()
            && (self.keys.len() > MOST_KEYS || now_ms >= oldest.since_ms + TERM_MS)
        {
            self.forget(order);
        }
        debug_assert!(self.keys.len() == self.order_of.len() && self.loose <= self.keys.len());
    }

    /// Gives the key's place in the order, if it is in quarantine.
    fn set_loose(&mut self, rkey: u64, is_loose: bool) -> Option<u64> {
        let order = *self.order_of.get(&rkey)?;
        let was_loose = std::mem::replace(&mut self.keys.get_mut(&order)?.is_loose, is_loose);
        self.loose = self.loose + usize::from(is_loose) - usize::from(was_loose);
        Some(order)
    }
}

type Domain = (Process, TypeId, u128);

/// Like the other locks here, it is taken only under a `NoFork`, and never across a device's call.
static DOMAINS: Lock<Vec<(Domain, Arc<Lock<Revoked>>)>> = Lock::new(Vec::new());

pub(super) struct Quarantine<D: Device> {
    revoked: Arc<Lock<Revoked>>,
    /// By their keys' order. Each refers to the registrar, so they are all released when it is detached.
    parked: Lock<Parked<D>>,
}

struct Parked<D: Device> {
    registrations: BTreeMap<u64, Registration<D>>,
    bytes: usize,
}

impl<D: Device> Parked<D> {
    fn take(&mut self, order: u64) -> Option<Registration<D>> {
        self.registrations.remove(&order).inspect(|taken| self.bytes -= taken.range.len())
    }
}

impl<D: Device> Quarantine<D> {
    pub(super) fn of(device: &D) -> Self {
        let _no_fork = NoFork::new();
        let revoked = device.identity().map_or_else(Arc::default, |identity| {
            let (domain, now_ms) = ((Process::current(), TypeId::of::<D>(), identity), clock::millis());
            let mut domains = DOMAINS.lock();
            domains.retain(|((process, ..), revoked)| {
                let has_keys = || {
                    let mut revoked = revoked.lock();
                    revoked.expire(now_ms);
                    !revoked.keys.is_empty()
                };
                process.is_current() && (Arc::strong_count(revoked) > 1 || has_keys())
            });
            let position = domains.iter().position(|(other, _)| *other == domain).unwrap_or_else(|| {
                domains.push((domain, Arc::default()));
                domains.len() - 1
            });
            domains[position].1.clone()
        });
        Self { revoked, parked: Lock::new(Parked { registrations: BTreeMap::new(), bytes: 0 }) }
    }

    /// Call it before the registration ends, since another thread may be offered its key at once.
    pub(super) fn admit(&self, rkey: u64) {
        self.revoked.lock().add(rkey, true, clock::millis());
    }

    fn has_loose_keys(&self) -> bool {
        let mut revoked = self.revoked.lock();
        revoked.expire(clock::millis());
        revoked.loose != 0
    }
}

/// A page that holds nothing, on which a key can be parked cheaply.
fn spare_page() -> Option<Range<usize>> {
    static PAGE: OnceLock<Option<MmapMut>> = OnceLock::new();
    let page = PAGE.get_or_init(|| MmapMut::map_anon(pages::base_size()).ok()).as_ref()?;
    let start = page.as_ptr().expose_provenance();
    Some(start..start + page.len())
}

impl<D: Device> Registrar<D> {
    /// Registers memory with remote rights, under a key that no peer has lost lately.
    ///
    /// # Safety
    /// As for `register_pinned`. The caller holds a `NoFork`.
    pub(super) unsafe fn register_for_peers(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
        pin: Option<Pin>,
    ) -> Result<Registration<D>, Error> {
        // SAFETY: the caller's promises are passed on.
        let registration = unsafe { self.register_until_unknown(range, access, pin) };
        self.release_parked(false);
        registration
    }

    /// # Safety
    /// As for [`register_for_peers`](Self::register_for_peers).
    unsafe fn register_until_unknown(
        self: &Arc<Self>,
        range: Range<usize>,
        access: Access,
        mut pin: Option<Pin>,
    ) -> Result<Registration<D>, Error> {
        for _ in 0..ATTEMPTS {
            // SAFETY: the range is mapped.
            unsafe { self.park_loose_keys(&range, access) }?;
            // SAFETY: the range is mapped, and pinned if it is the heap's. The caller may grant `access`.
            let mut registration = unsafe { self.register_once(range.clone(), access, pin.take()) }?;
            self.check_process()?;
            let rkey = self.device().reusable_rkey(&registration.key);
            if rkey.is_none_or(|rkey| self.quarantine.revoked.lock().set_loose(rkey, true).is_none()) {
                registration.reusable_rkey = rkey;
                return Ok(registration);
            }
            // Another thread has just revoked this key, or the device keeps its keys in another order.
            if let Err(refusal) = registration.end_and(|unused| pin = Some(unused)) {
                // The memory is open for good, which its owner must hear when it takes the memory back.
                registration.refusal = Some(refusal.into());
                return Ok(registration);
            }
        }
        let text = format_args!(
            "{} offered a key that peers have just lost, {ATTEMPTS} times over, and a late peer could use it. Try \
             again in {} s, or keep the memory in one exposed arena.",
            self.name,
            TERM_MS / 1000
        );
        Err(Error::new(ErrorKind::Device, text))
    }

    /// Parks revoked keys until the device's next key for `range` is not one of them.
    ///
    /// # Safety
    /// The range is mapped, and writable if `access` allows writing.
    unsafe fn park_loose_keys(self: &Arc<Self>, range: &Range<usize>, access: Access) -> Result<(), Error> {
        let only = |right| if access.contains(right) { right } else { Access::LOCAL_READ };
        // A driver may keep keys apart by size, and by whether they allow atomics. Only the range itself is sure to be
        // of the right size, but a device that adds rights would let peers in there.
        let places = [
            spare_page().map(|page| (page, only(Access::REMOTE_ATOMIC))),
            (!self.limits.added_rights.is_remote()).then(|| (range.clone(), only(Access::LOCAL_WRITE))),
        ];
        for (place, rights) in places.into_iter().flatten() {
            while self.quarantine.has_loose_keys() {
                // SAFETY: the place is mapped. Peers get no right but to the spare page, which nothing reads. The key
                // is never used, so it does not matter if the pages go.
                let holder = unsafe { self.register_once(place.clone(), rights, None) }?;
                self.check_process()?;
                let rkey = self.device().reusable_rkey(&holder.key);
                let order = rkey.and_then(|rkey| self.quarantine.revoked.lock().set_loose(rkey, false));
                let Some(order) = order else { break };
                let mut parked = self.quarantine.parked.lock();
                // A device may give all its registrations one key, which cannot be parked.
                if parked.registrations.contains_key(&order) {
                    break;
                }
                parked.bytes += holder.range.len();
                parked.registrations.insert(order, holder);
                UPKEEP.raise();
            }
        }
        Ok(())
    }

    /// Ends the parking that has served its term or is over the limits, or else `all` of it, in which case the keys
    /// stay in quarantine. Returns whether any is left.
    pub(crate) fn release_parked(&self, all: bool) -> bool {
        let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
        if self.check_process().is_err() || self.quarantine.parked.lock().registrations.is_empty() {
            return false;
        }
        let memlock = limits::memlock().map_or(usize::MAX, |limit| limit.soft);
        let (most_bytes, most) = (MOST_BYTES.min(memlock / SHARE), self.limits.max_registrations / SHARE);
        while self.check_process().is_ok() {
            let (mut parked, mut revoked) = (self.quarantine.parked.lock(), self.quarantine.revoked.lock());
            revoked.expire(clock::millis());
            let Some((&oldest, _)) = parked.registrations.first_key_value() else { break };
            let order = if all || !revoked.keys.contains_key(&oldest) {
                oldest
            } else if parked.bytes > most_bytes || parked.registrations.len() > most {
                // One that could never fit must not push all the others out.
                let newest = parked.registrations.last_key_value();
                let order = newest.filter(|(_, it)| it.range.len() > most_bytes).map_or(oldest, |it| *it.0);
                revoked.forget(order);
                order
            } else {
                return true;
            };
            if let Some(rkey) = revoked.keys.get(&order).map(|key| key.rkey) {
                revoked.set_loose(rkey, true);
            }
            let holder = parked.take(order);
            drop((parked, revoked));
            drop(holder);
        }
        false
    }

    /// Whether peers have lately lost this key, which a new window has.
    pub(crate) fn was_revoked(&self, key: &D::Key) -> bool {
        let (rkey, _no_fork) = (self.device().reusable_rkey(key), NoFork::new());
        let mut revoked = self.quarantine.revoked.lock();
        revoked.expire(clock::millis());
        rkey.is_some_and(|rkey| revoked.order_of.contains_key(&rkey))
    }

    /// For a window that is about to close. Its key goes back to the device's windows, so there is nothing to park.
    pub(crate) fn revoke_window_key(&self, key: &D::Key) {
        if let Some(rkey) = self.device().reusable_rkey(key) {
            self.quarantine.revoked.lock().add(rkey, false, clock::millis());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_leaves_after_its_term_or_when_too_many_have_followed_it() {
        let mut revoked = Revoked::default();
        revoked.add(7, true, 0);
        revoked.add(8, true, 0);
        revoked.add(7, true, 1);
        revoked.expire(TERM_MS);
        assert!(revoked.set_loose(8, false).is_none() && revoked.loose == 1);
        assert!(revoked.set_loose(7, false).is_some() && revoked.loose == 0);
        (100..100 + MOST_KEYS as u64).for_each(|rkey| revoked.add(rkey, true, TERM_MS));
        assert!(revoked.set_loose(7, true).is_none() && revoked.loose == MOST_KEYS);
    }
}
