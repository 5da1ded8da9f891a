//! The sizes that cacheable extents come in: eight to each power of two.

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_follow_each_other_and_begin_where_round_up_says() {
        for units in 2..100_000 {
            assert_eq!(bin_of(units) - bin_of(units - 1), usize::from(round_up(units) == units));
            assert_eq!(least_in(bin_of(round_up(units))), round_up(units));
        }
    }
}
