//! Choosing the heap's size and address. The address is always a multiple of the size.
//!
//! The addresses are not reserved: `ulimit -v`, `mlockall` and core dumps would all count them. They are
//! chosen far from where the kernel puts anything unasked, and mapped as they are needed.
//!
//! ```text
//! base                 base + size / 2      base + size
//! | fixed arenas       | everything else    | side tables | anchor
//! ```
//!
//! The anchor is one page that stays mapped, so that a second copy of this crate looks elsewhere.

use std::ops::Range;

use super::{Failure, GRAIN, TABLE_BYTES};
use crate::os::notice::once;
use crate::os::{Errno, limits, mappings, memory, pages};
use crate::size::Size;

/// The same on most machines, so that one `BASE` and one set of offsets serve a whole cluster.
const FULL_SIZE: usize = 1 << 40;

/// The pool numbers its 4 KiB units in 32 bits.
const LARGEST: usize = 8 << 40;
const SMALLEST: usize = 1 << 28;

/// How many places are tried for each size, on each side of the program.
const PLACES: usize = 8;

/// Finds free addresses for the heap, at `base` if it can. `size` is a power of two, and is halved until it fits.
pub(super) fn choose(size: Option<usize>, base: Option<usize>) -> Result<Range<usize>, Failure> {
    let mut size = size.unwrap_or_else(|| size_for(limits::ram()));
    if let Some(base) = base
        && take_chosen(base, size)
    {
        return Ok(base..base + size);
    }
    // A kernel with a small address space, or a sanitizer, may have no place for the first size.
    let mut errno = Errno(libc::ENOMEM);
    while size >= SMALLEST {
        for base in places(size) {
            match take(base, size) {
                Ok(()) => return Ok(base..base + size),
                Err(refusal) => errno = refusal,
            }
        }
        size /= 2;
    }
    Err(Failure::Window(errno))
}

fn size_for(ram: usize) -> usize {
    ram.saturating_mul(4).clamp(FULL_SIZE, LARGEST).next_power_of_two()
}

/// The addresses to try for a heap of this size.
///
/// The first are above the program, since Open MPI's OpenSHMEM registers every writable mapping below it as static
/// data. The kernel puts a program at two thirds of the addresses, and maps downwards from the top. Under
/// `ulimit -s unlimited` it maps down from a sixth of them, or up from a third. So it gets neither to just above the
/// program nor to just below a third, which is tried next.
fn places(size: usize) -> impl Iterator<Item = usize> {
    let on_the_stack = 0u8;
    let stack = (&raw const on_the_stack).addr();
    let (top, stride) = (stack.next_power_of_two(), 2 * size);
    // SAFETY: takes no pointer.
    let program = unsafe { libc::getauxval(libc::AT_PHDR) } as usize;
    // The gap is for the program's break, and for its data.
    let lowest = (program.max(top / 3 * 2) + top / 128).div_ceil(stride);
    // As random as the kernel has made the stack's address.
    let turns = (0..PLACES).map(move |turn| (turn + (stack >> 24)) % PLACES);
    let above =
        turns.clone().map(move |turn| lowest + turn).filter(move |slot| (slot + 1) * stride <= top / 8 * 7);
    let below = turns.map(move |turn| (top / 16 * 5 / stride).saturating_sub(turn));
    // ThreadSanitizer leaves a program only the lowest.
    above.chain(below).chain([1]).filter(|&slot| slot != 0).map(move |slot| slot * stride)
}

/// Takes the window by mapping its anchor, if nothing else is in it.
fn take(base: usize, size: usize) -> Result<(), Errno> {
    let end = base.checked_add(size + size / GRAIN * TABLE_BYTES).ok_or(Errno(libc::ENOMEM))?;
    // Mapping the window to see whether it is vacant would cost Valgrind a gigabyte. With no `/proc`, whatever is
    // there is found when the heap grows into it.
    if mappings::at_or_above(base).is_some_and(|mapping| mapping.range.start < end) {
        return Err(Errno(libc::EEXIST));
    }
    // A hint is let go both where it is taken and where there are no such addresses.
    memory::reserve_by_hint(end..end + pages::base_size()).map_err(|_| Errno(libc::ENOMEM))
}

/// Takes the window that the user chose. Returns `false`, after a notice, if it cannot.
fn take_chosen(base: usize, size: usize) -> bool {
    let problem = if base == 0 || !base.is_multiple_of(size) {
        "it must be a multiple of that size, and not 0"
    } else {
        match take(base, size) {
            Ok(()) => return true,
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
    use crate::size::GIB;

    #[test]
    fn the_size_is_a_power_of_two_above_ram() {
        assert_eq!(size_for(8 * GIB), FULL_SIZE);
        assert_eq!(size_for(768 * GIB), 4 * FULL_SIZE);
        assert_eq!(size_for(usize::MAX), LARGEST);
    }

    #[test]
    fn the_heap_cannot_be_taken_for_the_programs_static_data() {
        static DATA: u8 = 0;
        let size = size_for(0);
        assert!(places(size).next().unwrap() > (&raw const DATA).addr());
    }

    #[test]
    fn two_heaps_in_one_process_get_windows_apart() {
        let [one, other] = [(); 2].map(|()| choose(None, None).unwrap());
        assert!(one.start.abs_diff(other.start) >= 2 * one.len() && other.start.is_multiple_of(other.len()));
    }
}
