//! Ending peers' access to a zone that still has blocks in it.
//!
//! A registration has one life for both of its keys, so the local ones end too. The memory is then registered
//! again by need, with local rights.

use super::registry;
use super::withdraw::Cause;
use crate::error::{Error, ErrorKind};
use crate::pool::Zone;

/// Why a device whose limits lack `ends_keys` cannot revoke, and the cure.
pub(crate) const KEYS_LINGER: &str = "Its keys go on working after they are closed, because it caches them. Turn \
                                      that off: FI_MR_CACHE_MAX_COUNT=0 for libfabric's verbs provider, or \
                                      FI_CXI_PROV_KEY_CACHE=0 for cxi.";

/// Ends the zone's registrations that have remote rights, on every device. Returns `Ok` only when no peer can
/// reach the zone, now or later.
pub(crate) fn revoke(zone: &'static Zone) -> Result<(), Error> {
    zone.lock().revoke();
    // One device's refusal is no reason to leave the others open.
    let mut result = Ok(());
    registry::visit(|listing| {
        let ended = listing.table.withdraw_for(Cause::Revoking(zone)).result;
        if result.is_ok() {
            result = ended;
        }
        Ok(())
    })?;
    result?;
    if zone.lock().has_lingering_keys() {
        let text = format_args!("peers may still reach this arena through one of its devices. {KEYS_LINGER}");
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    let left = zone.lock().remote_pins();
    if left != 0 {
        let text = format_args!(
            "peers can still reach this arena: a device refused earlier to end {left} of its registrations. \
             Close those peers' connections."
        );
        return Err(Error::new(ErrorKind::Device, text));
    }
    Ok(())
}
