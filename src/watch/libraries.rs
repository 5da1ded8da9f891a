//! The libraries that sampled stacks pass through, so that their code keeps its names after `dlclose`.
//!
//! A reader learns the file of each address from the one memory map that ends a profile. By then a library may
//! have gone, and another may have its addresses: Open MPI loads and unloads dozens. So when a stack first meets a
//! library, the library gets a *place* in the profile for good, and its lines of the kernel's map are kept. The
//! place is where it is loaded, or spare addresses if those are another library's place.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;

use super::map::Map;
use super::memory_map::{self, KERNEL_MAP};
use crate::os::objects::Object;
use crate::os::{Errno, UnhookedVec, Zeroable, file};

/// No process has code from here up.
const FIRST_SPARE: usize = 1 << 56;

/// A multiple of every page size. It keeps the rounded lines of two places apart.
const GAP: usize = 2 << 20;

#[derive(Clone, Copy)]
struct Place {
    start: usize,
    end: usize,
}

// SAFETY: two integers.
unsafe impl Zeroable for Place {}

pub(super) struct Libraries {
    /// By name and length, so a library that is loaded again and again has one place.
    places: Map<Place>,
    next_spare: usize,
    /// The lines of the kernel's map that were their code, moved to their places.
    lines: UnhookedVec<u8>,
}

impl Libraries {
    pub(super) const fn new() -> Self {
        Self { places: Map::new(), next_spare: FIRST_SPARE, lines: UnhookedVec::new() }
    }

    /// What to add to an address in `library`, with wrapping, to get its address in the profile.
    pub(super) fn shift(&mut self, library: &Object) -> Result<usize, Errno> {
        let (start, end, len) = (library.addresses.start, library.addresses.end, library.addresses.len());
        let mut hasher = DefaultHasher::new();
        (library.name, len).hash(&mut hasher);
        let key = hasher.finish() as usize | 1;
        if let Some(place) = self.places.get_mut(key) {
            return Ok(place.start.wrapping_sub(start));
        }

        let kernel_map = file::read_unhooked(KERNEL_MAP)?;
        let mut place = Place { start, end };
        if self.places.iter().any(|(_, other)| other.start < end && start < other.end) {
            place = Place { start: self.next_spare, end: self.next_spare + len };
            self.next_spare = place.end.next_multiple_of(GAP) + GAP;
        }
        self.places.get_or_insert(key, place)?;

        let shift = place.start.wrapping_sub(start);
        for line in memory_map::lines(&kernel_map) {
            if line.is_code && line.overlaps(&library.addresses) {
                self.keep(&line, shift)?;
            }
        }
        Ok(shift)
    }

    fn keep(&mut self, line: &memory_map::Line, shift: usize) -> Result<(), Errno> {
        const ADDRESSES: usize = "0123456789abcdef-0123456789abcdef".len();
        let (start, end) = (line.addresses.start.wrapping_add(shift), line.addresses.end.wrapping_add(shift));
        let mut room = self.lines.extend(ADDRESSES + line.after_addresses.len())?;
        let written =
            write!(room, "{start:016x}-{end:016x}").and_then(|()| room.write_all(line.after_addresses));
        debug_assert!(written.is_ok() && room.is_empty());
        Ok(())
    }

    /// A copy, which outlasts the lock.
    pub(super) fn lines(&self) -> Result<UnhookedVec<u8>, Errno> {
        let mut copy = UnhookedVec::new();
        copy.extend(self.lines.len())?.copy_from_slice(&self.lines);
        Ok(copy)
    }
}
