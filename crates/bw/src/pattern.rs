//! The data: bytes that both ends can work out from a round's seed.
//!
//! Memory that is to receive them is first filled with their complement, so that even one byte which
//! never arrives, or lands in the wrong slot, is seen.

use crate::error::Result;
use crate::message::Round;

fn words(round: &Round) -> impl Iterator<Item = u64> {
    let seed = round.seed;
    (0u64..).map(move |index| {
        let mixed = (seed << 32 ^ index).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        mixed ^ mixed >> 32
    })
}

/// Fills the round's slots as their source or as their destination.
pub(crate) fn fill(round: &Round, memory: &mut [u8], is_source: bool) {
    for (bytes, word) in memory[..round.span()].chunks_mut(8).zip(words(round)) {
        bytes.copy_from_slice(&if is_source { word } else { !word }.to_le_bytes()[..bytes.len()]);
    }
}

/// Fails if any byte of the round's slots is not what its source was filled with.
pub(crate) fn check(round: &Round, memory: &[u8]) -> Result {
    let mut pairs = memory[..round.span()].chunks(8).zip(words(round)).enumerate();
    let wrong = pairs.find_map(|(index, (bytes, word))| {
        bytes.iter().zip(word.to_le_bytes()).position(|(&got, due)| got != due).map(|at| index * 8 + at)
    });
    let Some(at) = wrong else { return Ok(()) };
    let (operation, size) = (round.operation, round.size);
    let advice = "Do not trust this path: look at `dmesg` and the device's counters at both ends";
    Err(format!("wrong data arrived: byte {} of a {operation} of {size} bytes. {advice}", at % size).into())
}

#[cfg(test)]
mod tests {
    use rdma_heap_cli::bw::Operation;

    use super::*;

    #[test]
    fn any_one_byte_that_did_not_arrive_is_seen() {
        let round = Round { operation: Operation::Write, size: 7, slots: 3, messages: 3, seed: 1 };
        let (mut sent, mut before) = ([0; 21], [0; 21]);
        fill(&round, &mut sent, true);
        fill(&round, &mut before, false);
        check(&round, &sent).unwrap();
        for at in 0..21 {
            let mut arrived = sent;
            arrived[at] = before[at];
            assert!(check(&round, &arrived).unwrap_err().to_string().contains(&format!("byte {} ", at % 7)));
        }
        sent.rotate_left(7);
        check(&round, &sent).unwrap_err();
    }
}
