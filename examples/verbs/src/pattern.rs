//! Message contents that a receiver can check, byte for byte, from a seed.

fn word(seed: u64, index: usize) -> [u8; 8] {
    (seed.wrapping_add(1) << 32 ^ index as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes()
}

/// A fresh `Vec` of `len` bytes that depend on `seed` and on their place.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(index, bytes)| *bytes = word(seed, index));
    rest.copy_from_slice(&word(seed, len / 8)[..len % 8]);
    bytes
}

/// Whether `bytes` are what [`pattern`] makes of `seed`.
pub fn is_pattern(seed: u64, bytes: &[u8]) -> bool {
    let (words, rest) = bytes.as_chunks();
    words.iter().enumerate().all(|(index, bytes)| *bytes == word(seed, index))
        && word(seed, words.len()).starts_with(rest)
}
