//! How a pool gains memory and parts with it: whole regions, and loans from another pool.

use std::ops::Range;

use super::Pool;
use super::class::{Fit, UNIT};
use super::extents::Extents;
use super::span::{Span, State, Tenure};
use crate::space::{Failure, GRAIN, Region, Request};

/// What a span is made of.
#[derive(Clone)]
pub(crate) enum Memory {
    Region(&'static Region),
    /// Addresses from [`Pool::lend`].
    Loan(Range<usize>),
}

impl Memory {
    pub(crate) fn range(&self) -> Range<usize> {
        match self {
            Self::Region(region) => region.range(),
            Self::Loan(range) => range.clone(),
        }
    }
}

impl Pool {
    /// Adds a span. [`Tables::identify`](super::Tables::identify) gives `owner`, which is not 0, for
    /// its blocks.
    ///
    /// # Safety
    /// The memory holds no block, and no other pool will hand it out.
    pub(crate) unsafe fn add(&self, memory: &Memory, tenure: Tenure, owner: usize) -> Result<(), Failure> {
        let span = self.tables.claim_span(owner)?;
        span.region.set(if let Memory::Region(region) = memory { region.number() as u16 } else { 0 });
        span.set_tenure(tenure);
        let added = self.with_extents(|extents| extents.add(span, self.tables.units(memory.range())));
        added.inspect_err(|_| self.tables.vacate_span(span))
    }

    pub(super) fn region_of(&self, span: &Span) -> Option<&'static Region> {
        (span.region.get() != 0).then(|| self.tables.space.region(span.region.get().into()))
    }

    /// Whether it has no slab and no block. Sees every change made before under its locks.
    pub(crate) fn is_empty(&self) -> bool {
        self.extents.lock().taken == 0
    }

    /// The bytes in spans that are empty and free to go.
    pub(crate) fn releasable(&self) -> usize {
        let extents = self.extents.lock();
        let free_to_go =
            extents.spans().filter(|span| span.taken.get() == 0 && span.tenure() == Tenure::Transient);
        free_to_go.map(|span| span.units().len() * UNIT).sum()
    }

    pub(crate) fn could_take(&self, fit: Fit) -> bool {
        self.extents.lock().find(fit, usize::MAX).is_some()
    }

    /// Takes out the newest empty span that `chosen` accepts.
    pub(super) fn remove(&self, chosen: impl Fn(&Span) -> bool) -> Option<Memory> {
        let span = self.with_extents(|extents| {
            let span = extents.spans().rfind(|span| span.taken.get() == 0 && chosen(span))?;
            extents.remove(span);
            Some(span)
        })?;
        let memory =
            self.region_of(span).map_or(Memory::Loan(self.tables.addresses(span.units())), Memory::Region);
        self.tables.vacate_span(span);
        Some(memory)
    }

    /// Whether an extent could be taken now. If so, its span will wait for it.
    pub(crate) fn await_extent(&self, fit: Fit) -> bool {
        let extents = self.extents.lock();
        let span = extents.find(fit, usize::MAX).map(|(span, ..)| span);
        span.inspect(|span| {
            if span.tenure() == Tenure::Transient {
                span.set_tenure(Tenure::Awaited);
            }
        })
        .is_some()
    }

    /// Lends part of the oldest span, for another pool to manage.
    pub(crate) fn lend(&self, bytes: usize, align: usize) -> Option<Range<usize>> {
        let fit = Fit { units: bytes.div_ceil(UNIT), align: align.div_ceil(UNIT) };
        let start = self.with_extents(|extents| extents.take(fit, 1, State::Internal, None))?;
        Some(self.tables.addresses(start..start + fit.units))
    }

    /// # Safety
    /// The range came from this pool's `lend`, and is in no other pool any more.
    pub(crate) unsafe fn repay(&self, loan: Range<usize>) {
        self.with_extents(|extents| extents.vacate(extents.span(0), self.tables.units(loan)));
    }

    /// Grows the newest region in place until `fit` could be taken from it, if it is not pinned
    /// and stays within `largest`. The caller holds `reshaping`.
    pub(crate) fn extend_for(&self, fit: Fit, request: Request, largest: usize) -> bool {
        self.extend(request, |extents| {
            let span = extents.spans().last().filter(|_| fit.align_bytes() <= GRAIN)?;
            let end = span.units().end;
            let start = (end - span.free_at(&self.tables.tags, end - 1)).next_multiple_of(fit.align);
            Some((span, start.saturating_add(fit.units), largest))
        })
    }

    /// As `extend_for`, until the block at `address`, the last in its region, could be `units` long.
    pub(crate) fn extend_behind(
        &self,
        address: usize,
        units: usize,
        request: Request,
        largest: usize,
    ) -> bool {
        self.extend(request, |extents| {
            let start = self.tables.unit(address);
            let (span, end) = (extents.span_at(start), start + self.tables.tags[start].len());
            let is_last =
                end == span.units().end || end + span.free_at(&self.tables.tags, end) == span.units().end;
            // A region may be as large as its only block.
            let largest =
                if start == span.units().start { largest.max(units.saturating_mul(UNIT)) } else { largest };
            is_last.then_some((span, start.saturating_add(units), largest))
        })
    }

    /// `plan` gives the span, the unit that it must reach, and the bytes that it may grow to.
    fn extend(
        &self,
        request: Request,
        plan: impl FnOnce(&Extents) -> Option<(&'static Span, usize, usize)>,
    ) -> bool {
        let extended = || {
            let (span, end, largest) = plan(&self.extents.lock())?;
            let region = self.region_of(span).filter(|_| span.tenure() == Tenure::Transient)?;
            // Upkeep takes an empty span out only under `reshaping`, so this one stays.
            let room = largest.checked_next_multiple_of(GRAIN)?.checked_sub(region.range().len())?;
            let least =
                end.saturating_sub(span.units().end).checked_mul(UNIT).filter(|&least| least <= room)?;
            let request = Request { least, wanted: request.wanted.min(room), ..request };
            let added =
                self.tables.space.extend(region, request, |range| self.tables.cover(range).is_ok())?;
            self.with_extents(|extents| extents.extend(span, self.tables.units(added)));
            Some(())
        };
        extended().is_some()
    }
}
