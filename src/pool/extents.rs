//! A pool's spans, and the taking and giving of extents in them. Lives under the pool's lock.
//!
//! An extent comes from the oldest span that has room, so that the newest drain, and from the best
//! fit within that span.

use std::ops::Range;

use super::allowance::Allowance;
use super::bins::bin_of;
use super::class::{Fit, UNIT};
use super::grains::{self, Dirty};
use super::span::{Span, State, Tenure};
use super::tables::Tables;
use crate::space::{Failure, REGIONS};

const MOST_SPANS: usize = REGIONS / 4;

/// How many extents of one bin are tried before the next. All are, before the pool is called full.
const PATIENCE: usize = 4;

/// A bin in seven bits. Those of a gigabyte and more look alike, which costs only a closer look.
fn packed(bin: usize) -> u8 {
    bin.min(127) as u8
}

/// A span, a free extent in it, and the aligned start in that.
type Place = (&'static Span, Range<usize>, usize);

pub(super) struct Extents {
    pub(super) tables: &'static Tables,
    numbers: [u16; MOST_SPANS],
    /// Each span's largest bin in use, packed so that a search passes over many spans at a glance.
    largest: [u8; MOST_SPANS],
    count: usize,
    /// In units, as are the next two.
    pub(super) held: usize,
    pub(super) taken: usize,
    pub(super) limit: usize,
    pub(super) idle_grains: usize,
    /// The fewest idle grains since upkeep last came by: that many were not needed.
    pub(super) least_idle: usize,
    pub(super) allowance: Allowance,
    /// Set when a span falls empty or a grain idle.
    pub(super) loosened: Loosened,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Loosened {
    Nothing,
    Grain,
    Span,
}

impl Extents {
    pub(super) fn new(tables: &'static Tables, limit: usize) -> Self {
        Self {
            tables,
            numbers: [0; _],
            largest: [0; _],
            count: 0,
            held: 0,
            taken: 0,
            limit: limit / UNIT,
            idle_grains: 0,
            least_idle: 0,
            allowance: Allowance::default(),
            loosened: Loosened::Nothing,
        }
    }

    pub(super) fn span(&self, rank: usize) -> &'static Span {
        &self.tables.spans[self.numbers[rank % MOST_SPANS].into()]
    }

    /// Oldest first.
    pub(super) fn spans(&self) -> impl DoubleEndedIterator<Item = &'static Span> {
        (0..self.count).map(|rank| self.span(rank))
    }

    /// The span of the taken extent that begins on `unit`.
    pub(super) fn span_at(&self, unit: usize) -> &'static Span {
        &self.tables.spans[self.tables.tags[unit].span()]
    }

    pub(super) fn can_add(&self) -> bool {
        self.count < MOST_SPANS
    }

    pub(super) fn add(&mut self, span: &Span, units: Range<usize>) -> Result<(), Failure> {
        if !self.can_add() {
            return Err(Failure::Regions);
        }
        self.enlist(span, units.start..units.start);
        self.extend(span, units);
        Ok(())
    }

    /// Makes a span the newest. It has no extents yet.
    pub(super) fn enlist(&mut self, span: &Span, units: Range<usize>) {
        self.numbers[self.count % MOST_SPANS] = span.number.get();
        span.rank.set(self.count as u16);
        self.count += 1;
        span.set_units(units);
        span.age.set(0);
        span.idle_grains.set(0);
    }

    /// `units` follow the span's end.
    pub(super) fn extend(&mut self, span: &Span, units: Range<usize>) {
        self.held += units.len();
        span.set_units(span.units().start..units.end);
        span.merge(&self.tables.tags, units);
        self.index(span);
    }

    /// The span is empty.
    pub(super) fn remove(&mut self, span: &Span) {
        span.unlink(&self.tables.tags, span.units());
        self.held -= span.units().len();
        self.note_woken(span, span.idle_grains.get() as usize);
        self.count -= 1;
        for rank in span.rank.get().into()..self.count {
            self.numbers[rank] = self.numbers[rank + 1];
            self.span(rank).rank.set(rank as u16);
            self.index(self.span(rank));
        }
        self.largest[self.count % MOST_SPANS] = 0;
    }

    #[inline(always)]
    pub(super) fn index(&mut self, span: &Span) {
        self.largest[usize::from(span.rank.get()) % MOST_SPANS] = packed(span.largest_bin());
    }

    /// Looks among the oldest `spans`.
    #[inline(always)]
    pub(super) fn find(&self, fit: Fit, spans: usize) -> Option<Place> {
        // Alignment is reckoned on offsets, which holds for addresses only up to the heap's own.
        if fit.units > self.held || fit.align_bytes() > self.tables.space.size() {
            return None;
        }
        let (bin, spans) = (packed(bin_of(fit.units)), spans.min(self.count));
        self.search(fit, bin, spans, PATIENCE).or_else(|| self.search_all(fit, bin, spans))
    }

    #[cold]
    fn search_all(&self, fit: Fit, bin: u8, spans: usize) -> Option<Place> {
        self.search(fit, bin, spans, usize::MAX)
    }

    #[inline(always)]
    fn search(&self, fit: Fit, bin: u8, spans: usize, patience: usize) -> Option<Place> {
        let mut from = 0;
        loop {
            let rank = self.next_with(bin, from).filter(|&rank| rank < spans)?;
            if let Some((free, start)) = self.span(rank).find(&self.tables.tags, fit, patience) {
                return Some((self.span(rank), free, start));
            }
            from = rank + 1;
        }
    }

    /// The first span from rank `from` on that has an extent in `bin` or above.
    #[inline(always)]
    fn next_with(&self, bin: u8, from: usize) -> Option<usize> {
        const GLANCE: usize = 8;
        const ONES: u64 = u64::from_le_bytes([1; GLANCE]);
        let groups = self.largest.as_chunks::<GLANCE>().0;
        let (mut group, mut wanted) = (from / GLANCE, ONES << (from % GLANCE * 8 + 7));
        while group * GLANCE < self.count {
            // Eight comparisons in one subtraction: a byte keeps its top bit if it is `bin` or more.
            let enough =
                ((u64::from_le_bytes(*groups.get(group)?) | ONES << 7) - ONES * u64::from(bin)) & wanted;
            if enough != 0 {
                return Some(group * GLANCE + enough.trailing_zeros() as usize / 8);
            }
            (group, wanted) = (group + 1, ONES << 7);
        }
        None
    }

    /// As `take` for a block, but only from a free extent with room for it to grow `factor` times.
    pub(super) fn take_with_room(&mut self, fit: Fit, factor: usize) -> Option<usize> {
        let place = self.find(Fit { units: fit.units.saturating_mul(factor), ..fit }, usize::MAX)?;
        self.take_from(place, fit.units, State::Block, None)
    }

    /// Returns the extent's first unit.
    pub(super) fn take(
        &mut self,
        fit: Fit,
        spans: usize,
        state: State,
        dirty: Option<&mut Dirty>,
    ) -> Option<usize> {
        self.take_from(self.find(fit, spans)?, fit.units, state, dirty)
    }

    #[inline(always)]
    fn take_from(
        &mut self,
        (span, free, start): Place,
        units: usize,
        state: State,
        dirty: Option<&mut Dirty>,
    ) -> Option<usize> {
        if units > self.limit.saturating_sub(self.taken) {
            return None;
        }
        self.occupy(span, free, start..start + units, dirty);
        span.tag(&self.tables.tags[start], state, units);
        span.age.set(0);
        if span.tenure() == Tenure::Awaited {
            span.set_tenure(Tenure::Transient);
        }
        Some(start)
    }

    /// Returns the extent's length.
    pub(super) fn give(&mut self, start: usize) -> usize {
        let len = self.tables.tags[start].len();
        self.vacate(self.span_at(start), start..start + len);
        len
    }

    /// Makes a block `units` long where it is, if what follows it is free.
    pub(super) fn resize(&mut self, start: usize, units: usize) -> bool {
        let (span, tags) = (self.span_at(start), &self.tables.tags);
        let end = start + tags[start].len();
        match units.checked_sub(end - start) {
            Some(0) => {}
            Some(more) => {
                let free = if end < span.units().end { span.free_at(tags, end) } else { 0 };
                if more > free.min(self.limit.saturating_sub(self.taken)) {
                    return false;
                }
                self.occupy(span, end..end + free, end..end + more, None);
            }
            None => self.vacate(span, start + units..end),
        }
        span.tag(&tags[start], State::Block, units);
        true
    }

    /// Takes `part` out of the free extent `free`.
    #[inline(always)]
    pub(super) fn occupy(
        &mut self,
        span: &Span,
        free: Range<usize>,
        part: Range<usize>,
        dirty: Option<&mut Dirty>,
    ) {
        span.carve(&self.tables.tags, free, part.clone());
        self.index(span);
        span.taken.set(span.taken.get() + part.len() as u32);
        self.taken += part.len();
        if span.region.get() != 0 {
            let (woken, fresh) = grains::occupy(&self.tables.grains, part, dirty);
            self.note_woken(span, woken);
            self.allowance.note_fresh(fresh);
        } else if let Some(dirty) = dirty {
            // The grains of a loan are in its lender's accounts.
            dirty.note(part);
        }
    }

    pub(super) fn vacate(&mut self, span: &Span, units: Range<usize>) {
        span.merge(&self.tables.tags, units.clone());
        self.index(span);
        span.taken.set(span.taken.get() - units.len() as u32);
        self.taken -= units.len();
        if span.region.get() != 0 {
            self.note_idled(span, grains::vacate(&self.tables.grains, units));
        }
        if span.taken.get() == 0 && span.tenure() == Tenure::Transient {
            self.loosened = Loosened::Span;
        }
    }

    fn note_woken(&mut self, span: &Span, grains: usize) {
        span.idle_grains.set(span.idle_grains.get() - grains as u32);
        self.idle_grains -= grains;
        self.least_idle = self.least_idle.min(self.idle_grains);
    }

    pub(super) fn note_idled(&mut self, span: &Span, grains: usize) {
        span.idle_grains.set(span.idle_grains.get() + grains as u32);
        self.idle_grains += grains;
        if grains != 0 {
            self.loosened = self.loosened.max(Loosened::Grain);
        }
    }
}
