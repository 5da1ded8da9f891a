//! Whether peers can reach a zone.
//!
//! A registration with remote rights counts from before the device is asked until it has let go, and for good
//! if it fails to. None is begun in a revoked zone. So a count of zero there means that no peer gets in again.

use super::pins::Pin;
use super::policy::Purpose;
use super::state::State;

impl State {
    /// Whether its rights are its arena's to give, and not any attachment's.
    pub(crate) fn is_exposed(&self) -> bool {
        matches!(self.policy.purpose, Purpose::Exposed | Purpose::ExposedLazily) && !self.is_revoked()
    }

    /// Marks the zone so that no registration with remote rights is begun in it again.
    pub(crate) fn revoke(&mut self) {
        self.remote.is_revoked = true;
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.remote.is_revoked
    }

    /// Records that peers can reach a pin's grains until it is dropped. `key_ends` is whether their access ends then.
    pub(crate) fn count_as_remote(&mut self, pin: &mut Pin, key_ends: bool) {
        debug_assert!(!pin.is_remote && !self.is_revoked());
        pin.is_remote = true;
        self.remote.pins += 1;
        self.remote.has_lingering_keys |= !key_ends;
    }

    /// Whether a peer may have a key that works even after its registration has ended.
    pub(crate) fn has_lingering_keys(&self) -> bool {
        self.remote.has_lingering_keys
    }

    /// The registrations through which peers can reach it.
    pub(crate) fn remote_pins(&self) -> usize {
        self.remote.pins
    }
}
