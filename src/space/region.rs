//! One region's entry in the region table.

use std::ops::Range;

use super::pins::{Exclusion, Pins};
use crate::os::fork::Process;
use crate::os::{Relaxed8, Relaxed16, RelaxedUsize, UPKEEP, Zeroable};
use crate::settings::Pages;

/// Whose a region is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Global,
    LocalArena,
    /// An exposed or specially placed arena's, which answers to that arena's limit alone.
    ApartArena,
}

impl Purpose {
    /// Whether it counts against the heap's limit.
    pub(super) fn is_local(self) -> bool {
        self != Self::ApartArena
    }
}

pub(crate) struct Region {
    pub(crate) pins: Pins,
    start: RelaxedUsize,
    end: RelaxedUsize,
    /// What keeps its addresses claimed: the region itself, and any outside holders.
    pub(super) holds: RelaxedUsize,
    number: Relaxed16,
    purpose: Relaxed8,
    pages: Relaxed8,
    /// Non-zero once pinning has faulted in pages that its pool knows nothing of.
    pub(crate) prefaulted: Relaxed8,
}

// SAFETY: every field is an atomic integer.
unsafe impl Zeroable for Region {}

impl Region {
    pub(super) fn claim(&self, number: usize, range: Range<usize>, purpose: Purpose) {
        self.set_range(range);
        self.holds.set(1);
        self.number.set(number as u16);
        self.purpose.set(purpose as u8);
        self.prefaulted.set(0);
    }

    pub(super) fn open(&self, pages: Pages) {
        self.pages.set(pages as u8);
        self.pins.open();
    }

    pub(super) fn set_range(&self, range: Range<usize>) {
        self.start.set(range.start);
        self.end.set(range.end);
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.holds.get() == 0
    }

    pub(super) fn was_ever_used(&self) -> bool {
        self.number.get() != 0
    }

    pub(crate) fn number(&self) -> usize {
        self.number.get().into()
    }

    /// Fixed while it is pinned.
    pub(crate) fn range(&self) -> Range<usize> {
        self.start.get()..self.end.get()
    }

    pub(crate) fn purpose(&self) -> Purpose {
        [Purpose::Global, Purpose::LocalArena, Purpose::ApartArena][usize::from(self.purpose.get()) % 3]
    }

    /// What it really got: never `Auto`.
    pub(crate) fn pages(&self) -> Pages {
        Pages::ALL[usize::from(self.pages.get()) % Pages::ALL.len()]
    }

    /// A hugetlb page that was dropped may not be there to fault in again, which would be `SIGBUS`.
    pub(crate) fn is_purgeable(&self) -> bool {
        self.pages().hugetlb_size().is_none()
    }

    pub(super) fn holds_all(&self, range: &Range<usize>) -> bool {
        self.range().contains(&range.start) && range.end <= self.range().end
    }

    /// Keeps pins off while its range changes, which it may only if nothing pins or holds it.
    pub(super) fn exclude_if_malleable(&self) -> Option<Exclusion<'_>> {
        self.pins.exclude().filter(|_| self.holds.get() == 1 && self.is_purgeable())
    }

    /// Keeps the region's pages where they are. Every registration of heap memory holds one.
    pub(crate) fn pin(&'static self) -> Option<Pin> {
        self.pins.pin().then(|| Pin { region: self, process: Process::current() })
    }
}

pub(crate) struct Pin {
    region: &'static Region,
    process: Process,
}

impl Pin {
    pub(crate) fn region(&self) -> &'static Region {
        self.region
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        if self.process.is_current() && self.region.pins.unpin() {
            // Its idle pages may go now.
            UPKEEP.raise();
        }
    }
}
