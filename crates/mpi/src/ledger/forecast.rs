//! What a rank would have registered with other flags, worked out from what it did register.

use std::collections::BTreeSet;
use std::ffi::c_uint;

use super::blocks::Place;
use super::{Origin, Tally};

const GRAIN: usize = 2 << 20;
/// The grains that the heap registers for a request, beyond a pool's own.
const WIDENING: usize = 8;
/// The heap registers the rest of a large block only while it has about this much beyond what MPI asked for.
const SURPLUS_IN_BLOCKS: usize = 24 << 20;

/// The flags of `rdma-heap run` that bring more buffers to the heap.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Flags {
    pub(crate) malloc: bool,
    pub(crate) windows: bool,
}

impl Flags {
    /// From the fewest to the most.
    pub(crate) const ALL: [Self; 4] = [
        Self { malloc: false, windows: false },
        Self { malloc: true, windows: false },
        Self { malloc: false, windows: true },
        Self { malloc: true, windows: true },
    ];

    pub(crate) fn contains(self, other: Self) -> bool {
        self.malloc >= other.malloc && self.windows >= other.windows
    }

    pub(crate) fn command(self) -> &'static str {
        match (self.malloc, self.windows) {
            (false, false) => "rdma-heap run",
            (true, false) => "rdma-heap run --malloc",
            (false, true) => "rdma-heap run --windows",
            (true, true) => "rdma-heap run --malloc --windows",
        }
    }
}

/// A registration that would have been a view, with some flags.
pub(super) struct Servable {
    pub(super) needs: Flags,
    /// Which of the heap's pools would have the memory, and about where.
    pub(super) pool: Origin,
    pub(super) place: Place,
    pub(super) domain: (usize, c_uint),
    pub(super) is_mpis_pool: bool,
}

/// The heap's registrations under one set of flags.
pub(super) struct Forecast {
    /// Each domain's registered grains.
    covered: BTreeSet<((usize, c_uint), Origin, usize)>,
    /// The bytes of the requests that those cover.
    asked: usize,
    pub(super) saved: Tally,
    /// The part of that which was the program's own buffers, after start-up.
    pub(super) saved_steadily: Tally,
}

impl Forecast {
    pub(super) const fn new() -> Self {
        Self { covered: BTreeSet::new(), asked: 0, saved: Tally::ZERO, saved_steadily: Tally::ZERO }
    }

    /// Saves a registration if an earlier one would have covered it, and otherwise widens it.
    pub(super) fn serve(&mut self, request: &Servable, cost: Tally, is_steady: bool) {
        let Place { range, block_len } = &request.place;
        let grains = range.start / GRAIN..range.end.div_ceil(GRAIN);
        let key = |grain| (request.domain, request.pool, grain);
        if grains.clone().all(|grain| self.covered.contains(&key(grain))) {
            self.asked += range.len();
            self.saved += cost;
            if is_steady && !request.is_mpis_pool {
                self.saved_steadily += cost;
            }
            return;
        }
        let is_mostly_unasked = *block_len > 2 * GRAIN * grains.len();
        if is_mostly_unasked && self.covered.len() * GRAIN > SURPLUS_IN_BLOCKS + self.asked {
            return;
        }
        self.asked += range.len();
        let end = if request.is_mpis_pool {
            grains.end + WIDENING
        } else {
            grains.end.max(grains.start + WIDENING)
        };
        self.covered.extend((grains.start..end).map(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_buffer_in_each_stretch_of_each_domain_costs_a_registration() {
        let mut forecast = Forecast::new();
        for domain in [(1, 7), (2, 7)] {
            for place in (0..40).map(|mib| Place::whole(mib << 20..(mib + 1) << 20)) {
                let request = Servable {
                    needs: Flags::ALL[1],
                    pool: Origin::Malloc,
                    place,
                    domain,
                    is_mpis_pool: false,
                };
                forecast.serve(&request, Tally { count: 1, nanos: 10 }, true);
            }
        }
        assert_eq!((forecast.saved.count, forecast.saved_steadily.nanos), (74, 740));
    }
}
