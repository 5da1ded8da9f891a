//! How much to register at once.
//!
//! A NIC caches few keys, so a large and busy heap should have few registrations. But sending a little should
//! pin a little. So a block's registration is widened by 16 MiB, or by an eighth of what is pinned already.
//!
//! Nor is it widened by more than an eighth of its own zone. A zone does not reopen a registration that is large
//! beside it, so one among many would otherwise abandon each in turn, and pin more all the time.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::terms::Asker;
use crate::device::Device;
use crate::os::limits;
use crate::registrar::{Registrar, refusal};
use crate::space::GRAIN;

/// A block of more grains than this is likely to have its registration to itself.
pub(super) const LARGEST_SHARING_BLOCK: usize = 4;

/// An MPI's own pools of buffers have up to this many grains.
const LARGEST_POOL: usize = 24;

/// Whether a library may be asking about one of its own pools, which it registers whole. A pool stays, so widening it
/// keeps nothing more registered for long.
fn is_like_a_pool(block: &Range<usize>, request: &Range<usize>) -> bool {
    block.len() <= LARGEST_POOL && request.len() + 2 * GRAIN > block.len() * GRAIN
}

/// What a device has room for at one moment. Sizes are in grains.
pub(super) struct Room {
    widening: usize,
    /// The most that the device takes at once, and the most that widening may make.
    pub(super) longest: usize,
    widest: usize,
    /// The memlock limit and what is pinned, if there is a limit.
    memlock: Option<(usize, usize)>,
    has_registrations_to_spare: bool,
}

impl Room {
    /// Measures the room for a zone with `open` grains and this `least` widening, which takes system calls. A sparing
    /// attachment widens by no more than it has pinned, so it doubles until it is like any other.
    pub(super) fn of<D: Device>(
        registrar: &Registrar<D>,
        open: usize,
        least: usize,
        largest_region: usize,
        is_sparing: bool,
    ) -> Self {
        let (device, counters) = (registrar.limits, &registrar.counters);
        let memlock = if device.pins { limits::memlock() } else { None };
        let pinned = counters.bytes.now() / GRAIN;
        let least = if is_sparing { least.min(pinned) } else { least };
        Self {
            widening: least.max(pinned.min(open) / 8),
            longest: device.max_len / GRAIN,
            widest: device.max_len.min(largest_region) / GRAIN,
            memlock: memlock.map(|limit| (limit.soft / GRAIN, refusal::pinned().div_ceil(GRAIN))),
            has_registrations_to_spare: counters.live.load(Relaxed) < device.max_registrations / 2,
        }
    }

    /// Whether the grains could be registered if nothing else were.
    pub(super) fn ever_fits(&self, grains: &Range<usize>) -> bool {
        grains.len() <= self.longest && self.memlock.is_none_or(|(limit, _)| grains.len() <= limit)
    }

    /// The most grains that a block's registration should have. For a large block it is a multiple of its
    /// own, so that more like it would fill the rest.
    pub(super) fn widest(&self, block: &Range<usize>, request: &Range<usize>, asker: Asker) -> usize {
        let widest = match block.len() {
            ..=2 => self.widening,
            len if matches!(asker, Asker::Library { .. }) && is_like_a_pool(block, request) => {
                len + self.widening
            }
            len @ ..=LARGEST_SHARING_BLOCK if !matches!(asker, Asker::Arena { .. }) => {
                self.widening / len * len
            }
            len => len + self.widening / len * len,
        };
        widest.min(self.widest).min(self.left_of_half_the_limit(asker))
    }

    /// Whether the cache may leave these grains registered. It must be able to register any other value
    /// afterwards, and they stay for as long as any block in them lives.
    pub(super) fn spares_the_cache(&self, grains: &Range<usize>) -> bool {
        let fits = self.ever_fits(grains) && grains.len() <= self.left_of_half_the_limit(Asker::Cache);
        fits && self.has_registrations_to_spare
    }

    fn left_of_half_the_limit(&self, asker: Asker) -> usize {
        // A value may straddle one grain more than its size suggests.
        let margin = usize::from(asker == Asker::Cache);
        self.memlock.map_or(usize::MAX, |(limit, pinned)| (limit / 2).saturating_sub(pinned + margin))
    }
}
