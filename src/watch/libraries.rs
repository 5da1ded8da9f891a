//! The libraries that sampled stacks pass through, so that their code keeps its names after `dlclose`.
//!
//! A reader learns the file of each address from the one memory map that ends a profile. By then a library may
//! have gone, and another may have its addresses: Open MPI loads and unloads dozens. So when a stack first meets a
//! library, the library gets a *place* in the profile for good, and its lines of the kernel's map are kept. The
//! place is where it is loaded, or spare addresses if those are another library's place.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::ops::Range;

use super::map::Map;
use super::memory_map;
use crate::os::maps::{self, KERNEL_MAP, Line};
use crate::os::objects::HEAD;
use crate::os::{Errno, UnhookedVec, Zeroable, file};

/// No process has code from here up.
const FIRST_SPARE: usize = 1 << 56;

/// Moves an address above every place, where it has no name.
const TO_NOWHERE: usize = 1 << 60;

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
    /// By path, length and build, so a library that is loaded again and again has one place.
    places: Map<Place>,
    /// The lines of the kernel's map that were their code, moved to their places. Each has the fingerprint of its
    /// library in front, as `memory_map::merge` takes them.
    kept: UnhookedVec<u8>,
}

impl Libraries {
    pub(super) const fn new() -> Self {
        Self { places: Map::new(), kept: UnhookedVec::new() }
    }

    /// What to add to an address of code that has no place. It must not get the name of a library that had that address.
    pub(super) fn shift_of_nameless(&self, address: usize) -> usize {
        if self.is_taken(&(address..address.saturating_add(1))) { TO_NOWHERE } else { 0 }
    }

    /// What to add to the addresses of a loaded library, with wrapping, to get those of its place. Fails if there is no
    /// descriptor or memory to spare.
    pub(super) fn place(&mut self, addresses: Range<usize>, head: &[u8; HEAD]) -> Result<usize, Errno> {
        let (kernel_map, fingerprint) = (file::read(KERNEL_MAP)?, memory_map::fingerprint(head));
        let code = || maps::lines(&kernel_map).filter(|line| line.is_code() && line.overlaps(&addresses));
        let mut hasher = DefaultHasher::new();
        (code().next().map(|line| line.path), addresses.len(), fingerprint).hash(&mut hasher);
        let key = hasher.finish() as usize | 1;
        if let Some(place) = self.places.get_mut(key) {
            return Ok(place.start.wrapping_sub(addresses.start));
        }

        let start = if self.is_taken(&addresses) { self.next_spare() } else { addresses.start };
        let (place, shift) =
            (Place { start, end: start + addresses.len() }, start.wrapping_sub(addresses.start));
        let mut lines = UnhookedVec::new();
        code().try_for_each(|line| append(&mut lines, fingerprint, &line, shift))?;
        // A place and its lines exist together or not at all.
        self.places.get_or_insert(key, place)?;
        self.kept.append(&lines).inspect_err(|_| _ = self.places.remove(key))?;
        Ok(shift)
    }

    fn next_spare(&self) -> usize {
        self.places
            .iter()
            .map(|(_, place)| place.end.next_multiple_of(GAP) + GAP)
            .fold(FIRST_SPARE, usize::max)
    }

    fn is_taken(&self, addresses: &Range<usize>) -> bool {
        self.places.iter().any(|(_, place)| place.start < addresses.end && addresses.start < place.end)
    }

    /// A copy, which outlasts the lock.
    pub(super) fn kept(&self) -> Result<UnhookedVec<u8>, Errno> {
        let mut copy = UnhookedVec::new();
        copy.append(&self.kept)?;
        Ok(copy)
    }
}

fn append(lines: &mut UnhookedVec<u8>, fingerprint: usize, line: &Line, shift: usize) -> Result<(), Errno> {
    let (start, end) = (line.addresses.start.wrapping_add(shift), line.addresses.end.wrapping_add(shift));
    let mut numbers = [0; 3 * 16 + 2];
    let written = write!(numbers.as_mut_slice(), "{fingerprint:016x} {start:016x}-{end:016x}");
    debug_assert!(written.is_ok());
    lines.append(&numbers)?;
    lines.append(line.after_addresses)
}
