//! What an extent must be like, and where it may be.

use super::class::{Class, Fit};

/// How particular to be about a place. A caller that finds none tries the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Placing {
    /// Tidily, and only in grains that are open.
    Open,
    /// By the rules that let memory be cut apart and drained.
    Tidy,
    /// In any free units.
    Anywhere,
}

/// What an extent is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Large,
    /// An arena's reserve.
    Loan,
    Slab {
        class: Class,
        /// Its pool has no other of this class.
        is_first: bool,
    },
}

#[derive(Clone, Copy)]
pub(crate) struct Want {
    pub(crate) fit: Fit,
    pub(crate) kind: Kind,
    pub(crate) placing: Placing,
    /// Only where every device that should has registered it.
    pub(crate) ready: bool,
    /// Only where some device has registered it.
    pub(crate) registered: bool,
    /// Only in the permanent grains.
    pub(crate) permanent: bool,
    /// Only at the front of a free extent that is this many units longer.
    pub(crate) room: usize,
    /// A grain that is draining is opened only if it lies below this unit.
    pub(crate) opens_below: usize,
}

impl Want {
    /// For a large block.
    #[inline]
    pub(crate) fn new(fit: Fit, placing: Placing) -> Self {
        let opens_below = if placing == Placing::Open { 0 } else { usize::MAX };
        Self {
            fit,
            kind: Kind::Large,
            placing,
            ready: false,
            registered: false,
            permanent: false,
            room: 0,
            opens_below,
        }
    }

    pub(crate) fn slab(class: Class, placing: Placing) -> Self {
        Self { kind: Kind::Slab { class, is_first: false }, ..Self::new(Fit::slab(class), placing) }
    }

    #[inline]
    pub(crate) fn is_tidy(&self) -> bool {
        self.placing != Placing::Anywhere
    }
}
