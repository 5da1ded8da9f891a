//! Where an arena's pool gets its extents.
//!
//! It looks in up to three places, in this order:
//!
//! 1. Its *loan*: a reserve that was cut from its host in one piece.
//! 2. A zone of its own, if it needs particular memory or its reserve is too large for a loan.
//! 3. Its *host*, a zone that it shares as a *guest*, if any memory would do. So such an arena costs only what it uses.

use std::ops::Range;

use super::class::{Fit, UNIT, UNITS_PER_GRAIN};
use super::tables::Tables;
use super::tree::Tree;
use super::want::{Kind, Want};
use super::zone::{State, Zone};

/// An extent, and the units after it that are lent along with it.
pub(super) struct Taken {
    pub(super) extent: Range<usize>,
    pub(super) lent: Range<usize>,
}

impl Taken {
    pub(super) fn from(zone: &mut State, want: &Want, most_lent: usize) -> Option<Self> {
        let extent = zone.take(want)?;
        Some(Self { lent: zone.lend(extent.end, most_lent, want), extent })
    }
}

pub(crate) struct Shares {
    /// The most units that its slabs, large blocks and shards' pieces may have, and what they have.
    limit: usize,
    taken: usize,
    /// Whether it takes only memory that is registered already.
    needs_ready: bool,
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

    /// The zone that most of its blocks are in.
    pub(super) fn zone(&self) -> Option<&'static Zone> {
        self.own.or(self.host)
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

    /// The units by which what it holds may still grow. That may pass the limit by less than a grain.
    fn room_to_hold(&self) -> usize {
        self.limit.next_multiple_of(UNITS_PER_GRAIN).saturating_sub(self.held() / UNIT)
    }

    /// The host, if the arena may be its guest for this.
    pub(crate) fn host_for(&self, fit: Fit) -> Option<&'static Zone> {
        self.host.filter(|_| fit.units <= self.room_to_hold())
    }

    pub(super) fn take(&mut self, want: &Want, most_lent: usize) -> Option<Taken> {
        let most_lent = most_lent.min((self.limit - self.taken).checked_sub(want.fit.units)?);
        let want = Want { ready: self.needs_ready, ..*want };
        let taken = self.take_from_loan(&want, most_lent);
        let taken = taken.or_else(|| Taken::from(&mut self.own?.lock(), &want, most_lent));
        let taken = taken.or_else(|| self.take_as_guest(&want, most_lent))?;
        self.taken += want.fit.units + taken.lent.len();
        debug_assert!(self.taken <= self.limit);
        Some(taken)
    }

    fn take_as_guest(&mut self, want: &Want, most_lent: usize) -> Option<Taken> {
        let host = self.host_for(want.fit)?;
        let taken = Taken::from(&mut host.lock(), want, most_lent.min(self.room_to_hold() - want.fit.units))?;
        self.guest += taken.extent.len() + taken.lent.len();
        Some(taken)
    }

    /// Whether `take` would succeed.
    pub(crate) fn has_room_for(&self, want: &Want) -> bool {
        self.place_in_loan(want).is_some()
            || self.zones_have_room_for(&Want { ready: self.needs_ready, ..*want })
    }

    /// With `ready` unset, whether there is a place that could be made ready.
    pub(crate) fn zones_have_room_for(&self, want: &Want) -> bool {
        [self.own, self.host_for(want.fit)].into_iter().flatten().any(|zone| zone.lock().has_room_for(want))
    }

    /// A free extent of the loan, and the place in it.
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

    fn take_from_loan(&mut self, want: &Want, most_lent: usize) -> Option<Taken> {
        let (free, extent) = self.place_in_loan(want)?;
        let lent = extent.end..free.end.min(extent.end + most_lent);
        self.free_in_loan.carve(free, extent.start..lent.end);
        Some(Taken { extent, lent })
    }

    /// `units` is what the extent counted for against the limit.
    pub(super) fn give(&mut self, zone: &'static Zone, extent: Range<usize>, kind: Kind, units: usize) {
        self.taken -= units;
        debug_assert_eq!(self.loan.contains(&extent.start), self.loan.contains(&(extent.end - 1)));
        if self.loan.contains(&extent.start) {
            return self.free_in_loan.merge(extent);
        }
        if self.host.is_some_and(|host| std::ptr::eq(host, zone)) {
            self.guest -= extent.len();
        }
        zone.lock().give(extent, kind);
    }

    /// Cuts a reserve from the host, if it has room.
    pub(super) fn borrow(&mut self, want: &Want) -> Option<Range<usize>> {
        debug_assert!(self.loan.is_empty() && want.kind == Kind::Loan);
        self.loan = self.host?.lock().take(&Want { ready: self.needs_ready, ..*want })?;
        self.free_in_loan.insert(self.loan.clone());
        Some(self.loan.clone())
    }

    /// Gives the loan back. The pool is empty.
    pub(crate) fn repay(&mut self) {
        debug_assert!(self.is_empty() && self.guest == 0);
        let loan = std::mem::take(&mut self.loan);
        if let Some(host) = self.host.filter(|_| !loan.is_empty()) {
            self.free_in_loan.set_len(loan.end, 0);
            host.lock().give(loan, Kind::Loan);
        }
    }
}
