//! Choosing the heap's size and address. The address is always a multiple of the size.

use std::ops::Range;

use super::{Failure, GRAIN};
use crate::os::notice::once;
use crate::os::{Errno, limits, memory};
use crate::size::Size;

/// The same on most machines, so that one `BASE` and one set of offsets serve a whole cluster.
pub(super) const FULL_SIZE: usize = 1 << 40;

/// The pool numbers its 4 KiB units in 32 bits.
const LARGEST: usize = 8 << 40;
const SMALLEST: usize = 2 * GRAIN;

pub(super) fn reserve(size: Option<usize>, base: Option<usize>) -> Result<Range<usize>, Failure> {
    let mut size = size.unwrap_or_else(|| choose_size(limits::ram(), limits::addresses_left()));
    if let Some(base) = base
        && place(base, size)
    {
        return Ok(base..base + size);
    }
    // A kernel with a small address space, or a tool such as Valgrind, may refuse the first size.
    loop {
        match memory::reserve_aligned(size) {
            Ok(start) => return Ok(start..start + size),
            Err(_) if size > SMALLEST => size /= 2,
            Err(errno) => return Err(Failure::Reserve { size, errno }),
        }
    }
}

fn choose_size(ram: usize, addresses_left: Option<usize>) -> usize {
    let ample = ram.saturating_mul(4).clamp(FULL_SIZE, LARGEST).next_power_of_two();
    // Under `ulimit -v`, stacks, libraries and `malloc` need their share.
    addresses_left.map_or(ample, |left| ample.min(1 << (left / 4 * 3).max(SMALLEST).ilog2()))
}

fn place(base: usize, size: usize) -> bool {
    let problem = if base == 0 || !base.is_multiple_of(size) {
        "it must be a multiple of that size, and not 0"
    } else {
        match memory::reserve_at(base, size) {
            Ok(_) => return true,
            Err(Errno(libc::EEXIST)) => "something else is mapped in that range (see /proc/PID/maps)",
            Err(_) => "the kernel gives this process no such addresses",
        }
    };
    let size = Size(size);
    once!(
        Setting,
        "RDMA_HEAP_BASE={base:#x} cannot place a heap of {size}: {problem}. The heap is elsewhere. \
         0x200000000000 is usually free."
    );
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::{GIB, MIB};

    #[test]
    fn the_size_is_a_power_of_two_above_ram_and_within_the_address_limit() {
        assert_eq!(choose_size(8 * GIB, None), FULL_SIZE);
        assert_eq!(choose_size(768 * GIB, None), 4 * FULL_SIZE);
        assert_eq!(choose_size(usize::MAX, None), LARGEST);
        assert_eq!(choose_size(8 * GIB, Some(500 * MIB)), 256 * MIB);
        assert_eq!(choose_size(8 * GIB, Some(0)), SMALLEST);
    }
}
