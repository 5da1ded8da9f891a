//! Sorting free extents by length: eight bins to each power of two, and a bitmap of those in use.

use crate::os::{Relaxed32, Relaxed64};

pub(super) const BINS: usize = 256;

/// The bin of a length below 2^32. Lengths below 16 have a bin each; bin 0 is never used.
#[inline]
pub(super) const fn bin_of(units: usize) -> usize {
    let shift = (units | 8).ilog2() - 3;
    ((shift as usize) << 3) + (units >> shift)
}

/// The least length, not below `units`, that begins a bin.
#[inline]
pub(super) const fn round_up(units: usize) -> usize {
    let step = 1 << ((units | 8).ilog2() - 3);
    (units + step - 1) & !(step - 1)
}

/// The heads of the lists. Their links are in the extents' tags.
pub(super) struct Bins {
    in_use: [Relaxed64; BINS / 64],
    heads: [Relaxed32; BINS],
}

impl Bins {
    pub(super) fn head(&self, bin: usize) -> Option<u32> {
        (self.in_use[bin % BINS / 64].get() & 1 << (bin % 64) != 0).then(|| self.heads[bin % BINS].get())
    }

    pub(super) fn set_head(&self, bin: usize, head: Option<u32>) {
        let word = &self.in_use[bin % BINS / 64];
        word.set(word.get() & !(1 << (bin % 64)) | u64::from(head.is_some()) << (bin % 64));
        self.heads[bin % BINS].set(head.unwrap_or(0));
    }

    /// The first bin in use from `bin` on.
    pub(super) fn next_in_use(&self, bin: usize) -> Option<usize> {
        let mut mask = u64::MAX << (bin % 64);
        (bin / 64..BINS / 64).find_map(|word| {
            let bits = self.in_use[word].get() & std::mem::replace(&mut mask, u64::MAX);
            (bits != 0).then(|| word * 64 + bits.trailing_zeros() as usize)
        })
    }

    /// The last bin in use, or 0.
    pub(super) fn last_in_use(&self) -> usize {
        let last = |(word, bits): (usize, &Relaxed64)| Some(word * 64 + bits.get().checked_ilog2()? as usize);
        self.in_use.iter().enumerate().rev().find_map(last).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_follow_each_other_and_begin_where_round_up_says() {
        for units in 2..100_000 {
            assert_eq!(bin_of(units) - bin_of(units - 1), usize::from(round_up(units) == units));
        }
        assert!(bin_of(u32::MAX as usize) < BINS);
    }
}
