//! Where an arena's pool gets its extents.
//!
//! It looks in up to three places, in this order:
//!
//! 1. Its *loan*: a reserve that was cut from the global zone in one piece.
//! 2. The global zone, as a *guest*. It may have the first region, whose registration is there anyway, and
//!    while it is small any other part. So a small arena costs what it uses, and not a whole grain.
//! 3. A zone of its own, which keeps a burst of buffers apart from the program's other blocks.

use std::ops::Range;

use super::class::{Fit, UNIT, UNITS_PER_GRAIN};
use super::tables::Tables;
use super::tree::Tree;
use super::zone::{Dirty, Want, Zone};
use crate::space::GRAIN;

/// An arena that holds no more than this may be a guest anywhere.
const SMALL_ARENA: usize = GRAIN;

pub(crate) struct Shares {
    /// The most units that its slabs and large blocks may have, and what they have.
    limit: usize,
    pub(super) taken: usize,
    /// Whether it takes only memory that is registered already.
    needs_ready: bool,
    /// The global zone, if any memory would do.
    host: Option<&'static Zone>,
    /// The units that it has as a guest.
    guest: usize,
    loan: Range<usize>,
    free_in_loan: Tree,
    pub(crate) own: Option<&'static Zone>,
}

impl Shares {
    pub(crate) fn new(
        tables: &'static Tables,
        limit: usize,
        host: Option<&'static Zone>,
        needs_ready: bool,
    ) -> Self {
        let free_in_loan = Tree::new(tables);
        Self {
            limit: limit / UNIT,
            taken: 0,
            needs_ready,
            host,
            guest: 0,
            loan: 0..0,
            free_in_loan,
            own: None,
        }
    }

    /// In bytes.
    pub(crate) fn held(&self) -> usize {
        (self.loan.len() + self.guest) * UNIT + self.own.map_or(0, Zone::held)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.taken == 0
    }

    /// Whether the limit lets its buffers have this much more.
    pub(crate) fn allows(&self, fit: Fit) -> bool {
        fit.units <= self.limit - self.taken
    }

    /// The global zone, and what to ask of it, if the arena may be its guest for this. At the heap's limit,
    /// an untidy request may have any part of it.
    pub(crate) fn as_guest(&self, want: &Want) -> Option<(&'static Zone, Want)> {
        let held = self.held().saturating_add(want.fit.bytes());
        let is_within_limit = held / UNIT <= self.limit.next_multiple_of(UNITS_PER_GRAIN);
        let permanent = want.tidy && held > SMALL_ARENA;
        self.host.filter(|_| is_within_limit).map(|host| (host, Want { permanent, is_rare: false, ..*want }))
    }

    pub(super) fn take(&mut self, want: &Want, mut dirty: Option<&mut Dirty>) -> Option<Range<usize>> {
        if !self.allows(want.fit) {
            return None;
        }
        let want = Want { ready: self.needs_ready, ..*want };
        let mut extent = self.take_from_loan(&want, dirty.as_deref_mut());
        let take_as_guest = |shares: &mut Self, dirty: Option<&mut Dirty>| {
            let (host, want) = shares.as_guest(&want)?;
            let extent = host.lock().take(&want, dirty)?;
            shares.guest += extent.len();
            Some(extent)
        };
        if extent.is_none() && want.tidy {
            extent = take_as_guest(self, dirty.as_deref_mut());
        }
        if extent.is_none() {
            extent = self.own.and_then(|own| own.lock().take(&want, dirty.as_deref_mut()));
        }
        if extent.is_none() && !want.tidy {
            extent = take_as_guest(self, dirty);
        }
        self.taken += if extent.is_some() { want.fit.units } else { 0 };
        extent
    }

    /// Whether `take` would succeed.
    pub(crate) fn has_room_for(&self, want: &Want) -> bool {
        self.place_in_loan(want).is_some()
            || self.zones_have_room_for(&Want { ready: self.needs_ready, ..*want })
    }

    /// With `ready` unset, whether there is a place that could be made ready.
    pub(crate) fn zones_have_room_for(&self, want: &Want) -> bool {
        self.as_guest(want).is_some_and(|(host, want)| host.lock().has_room_for(&want))
            || self.own.is_some_and(|own| own.lock().has_room_for(want))
    }

    fn place_in_loan(&self, want: &Want) -> Option<(Range<usize>, Range<usize>)> {
        let mut from = 0;
        while let Some(free) = self.free_in_loan.first_after(from, want.fit.units) {
            let start = free.start.next_multiple_of(want.fit.align);
            // Alignment is reckoned on offsets, and no loan is near offset 0.
            if start + want.fit.units <= free.end {
                return Some((free, start..start + want.fit.units));
            }
            from = free.end;
        }
        None
    }

    fn take_from_loan(&mut self, want: &Want, dirty: Option<&mut Dirty>) -> Option<Range<usize>> {
        let (free, extent) = self.place_in_loan(want)?;
        self.free_in_loan.carve(free, extent.clone());
        if let Some(dirty) = dirty {
            dirty.note(extent.clone());
        }
        Some(extent)
    }

    pub(super) fn is_in_loan(&self, unit: usize) -> bool {
        self.loan.contains(&unit)
    }

    /// `units` is what the extent counted for against the limit.
    pub(super) fn give(&mut self, zone: &'static Zone, extent: Range<usize>, units: usize) {
        self.taken -= units;
        if self.is_in_loan(extent.start) {
            return self.free_in_loan.merge(extent);
        }
        if self.host.is_some_and(|host| std::ptr::eq(host, zone)) {
            self.guest -= extent.len();
        }
        zone.lock().give(extent);
    }

    /// Cuts a reserve from the global zone. Returns whether it had room.
    pub(crate) fn borrow(&mut self, want: &Want) -> bool {
        debug_assert!(self.loan.is_empty());
        let want = Want { ready: self.needs_ready, ..*want };
        let Some(loan) = self.host.and_then(|host| host.lock().take(&want, None)) else { return false };
        self.loan = loan.clone();
        self.free_in_loan.insert(loan);
        true
    }

    /// Gives the loan back. The pool is empty.
    pub(crate) fn repay(&mut self) {
        debug_assert!(self.is_empty() && self.guest == 0);
        let loan = std::mem::take(&mut self.loan);
        if let Some(host) = self.host.filter(|_| !loan.is_empty()) {
            self.free_in_loan.set_len(loan.end, 0);
            host.lock().give(loan);
        }
    }
}
