//! Sorting free extents by length: eight bins to each power of two, and a bitmap of those in use.

use crate::os::{Relaxed32, Relaxed64};

const BINS: usize = 256;
const WORDS: usize = BINS / 64;

/// The bin of a length below 2^32. Lengths below 16 have a bin each; bin 0 is never used.
#[inline]
pub(super) const fn bin_of(units: usize) -> usize {
    let shift = (units | 8).ilog2() - 3;
    ((shift as usize) << 3) + (units >> shift)
}

/// The length that begins a bin.
#[inline]
pub(super) const fn least_in(bin: usize) -> usize {
    let shift = (bin >> 3).saturating_sub(1);
    (bin - (shift << 3)) << shift
}

/// The least length, not below `units`, that begins a bin.
#[inline]
pub(super) const fn round_up(units: usize) -> usize {
    let step = 1 << ((units | 8).ilog2() - 3);
    (units + step - 1) & !(step - 1)
}

/// The heads of the lists. Their links are in the extents' tags.
pub(super) struct Bins {
    /// A bit for each word of `in_use` that is not zero.
    words_in_use: Relaxed32,
    in_use: [Relaxed64; WORDS],
    heads: [Relaxed32; BINS],
}

impl Bins {
    #[inline(always)]
    pub(super) fn head(&self, bin: usize) -> Option<u32> {
        (self.in_use[bin / 64 % WORDS].get() & 1 << (bin % 64) != 0).then(|| self.heads[bin % BINS].get())
    }

    #[inline(always)]
    pub(super) fn set_head(&self, bin: usize, head: Option<u32>) {
        let word = bin / 64 % WORDS;
        let bits = self.in_use[word].get() & !(1 << (bin % 64)) | u64::from(head.is_some()) << (bin % 64);
        self.in_use[word].set(bits);
        self.words_in_use.set(self.words_in_use.get() & !(1 << word) | u32::from(bits != 0) << word);
        self.heads[bin % BINS].set(head.unwrap_or(0));
    }

    /// The first bin in use from `bin` on, and its head.
    #[inline(always)]
    pub(super) fn next_in_use(&self, bin: usize) -> Option<(usize, u32)> {
        let mut word = bin / 64;
        let mut bits = self.in_use.get(word)?.get() & u64::MAX << (bin % 64);
        if bits == 0 {
            word = (self.words_in_use.get() & !1 << word).trailing_zeros() as usize;
            bits = self.in_use.get(word)?.get();
        }
        let found = word * 64 + bits.trailing_zeros() as usize;
        Some((found, self.heads[found % BINS].get()))
    }

    /// The last bin in use, or 0.
    #[inline(always)]
    pub(super) fn last_in_use(&self) -> usize {
        let word = (self.words_in_use.get() | 1).ilog2() as usize % WORDS;
        word * 64 + (self.in_use[word].get() | 1).ilog2() as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_follow_each_other_and_begin_where_round_up_says() {
        for units in 2..100_000 {
            assert_eq!(bin_of(units) - bin_of(units - 1), usize::from(round_up(units) == units));
            assert_eq!(least_in(bin_of(round_up(units))), round_up(units));
        }
        assert!(bin_of(u32::MAX as usize) < BINS);
    }
}
