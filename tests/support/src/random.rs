//! Seeded numbers, so that a failure can be repeated.

/// SplitMix64, from a seed.
pub struct Random(pub u64);

impl Random {
    /// From 0 to `bound - 1`.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (mixed ^ mixed >> 31) as usize % bound
    }

    /// From 1 to `2^bits`, with each power of two as likely as the next.
    pub fn size(&mut self, bits: usize) -> usize {
        let bound = 2 << self.below(bits);
        1 + self.below(bound)
    }

    /// Puts `items` in a random order.
    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last + 1)));
    }
}
