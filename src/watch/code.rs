//! What is known of the code that stacks have passed through: the object that has it, and its unwind rules.
//!
//! A library may be unloaded at any time, and another may take its addresses. So what is kept of one is checked once in
//! each walk of a stack, while a frame on that stack keeps it loaded.

use std::ops::Range;

use super::libraries::Libraries;
use super::map::Map;
use super::memory_map;
use super::unwind::Rule;
use crate::os::maps::KERNEL_MAP;
use crate::os::objects::{HEAD, Loader, Object, is_readable};
use crate::os::{UnhookedVec, Zeroable, clock, file};

/// Where the loader cannot be asked, a mapping that is no object is looked up again after this long.
const RECHECK_MS: u64 = 1000;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
enum Kind {
    Library,
    Program,
    Generated,
}

struct Known {
    /// It has no addresses if this entry is vacant.
    object: Object,
    kind: Kind,
    head: [u8; HEAD],
    found_at_ms: u64,
    /// The last walk in which it was seen to be still there.
    walk: u64,
    /// What to add to its addresses for the profile, once it has a place there.
    shift: usize,
    is_placed: bool,
}

// SAFETY: integers, `false` and the first variant of a `u8` enum.
unsafe impl Zeroable for Known {}

impl Known {
    /// # Safety
    /// A frame of this thread's is at `address`.
    unsafe fn still_has(&self, address: usize) -> bool {
        // SAFETY: it is called once the first page is known to be readable.
        let has_same_head = || unsafe { self.object.head() } == &self.head;
        match (self.kind, Loader::get()) {
            (Kind::Program, _) => true,
            (Kind::Library, Some(loader)) => {
                // SAFETY: the frame keeps whatever is there loaded.
                let found = unsafe { loader.object_at(address) };
                found == Some(self.object) && has_same_head()
            }
            (Kind::Library, None) => is_readable(self.object.start) && has_same_head(),
            (Kind::Generated, loader) => loader.is_none() && clock::millis() < self.found_at_ms + RECHECK_MS,
        }
    }
}

pub(super) struct Code {
    known: UnhookedVec<Known>,
    /// By the address of the instruction. They are all of objects in `known`.
    rules: Map<Rule>,
    walk: u64,
    /// The addresses and the index of the entry that this walk used last.
    last: (Range<usize>, usize),
    pub(super) libraries: Libraries,
}

impl Code {
    pub(super) const fn new() -> Self {
        Self {
            known: UnhookedVec::new(),
            rules: Map::new(),
            walk: 0,
            last: (0..0, 0),
            libraries: Libraries::new(),
        }
    }

    pub(super) fn begin_walk(&mut self) {
        self.walk += 1;
        self.last = (0..0, 0);
    }

    /// How to unwind from this instruction.
    ///
    /// # Safety
    /// A frame of this thread's is there, and has been since [`begin_walk`](Self::begin_walk).
    #[inline(always)]
    pub(super) unsafe fn rule(&mut self, address: usize) -> Rule {
        // SAFETY: the caller's conditions are that function's.
        let Some(known) = (unsafe { self.look_up(address) }) else { return Rule::FOR_GENERATED_CODE };
        self.rules.get(address).unwrap_or_else(|| {
            // SAFETY: the frame keeps the object loaded.
            let rule = unsafe { Rule::at(address, self.known[known].object.unwind_index) };
            // Without memory it is only worked out again.
            _ = self.rules.get_or_insert(address, rule);
            rule
        })
    }

    /// What to add to this address, with wrapping, to get its address in the profile. See [`Libraries`].
    ///
    /// # Safety
    /// As for [`rule`](Self::rule).
    #[inline(always)]
    pub(super) unsafe fn shift(&mut self, address: usize) -> usize {
        // SAFETY: the caller's conditions are that function's.
        if let Some(known) = unsafe { self.look_up(address) }.map(|index| &mut self.known[index]) {
            if !known.is_placed
                && let Ok(shift) = self.libraries.place(known.object.addresses(), &known.head)
            {
                (known.shift, known.is_placed) = (shift, true);
            }
            if known.is_placed {
                return known.shift;
            }
        }
        self.libraries.shift_of_nameless(address)
    }

    /// The index of the program or library that has this address.
    ///
    /// # Safety
    /// As for [`rule`](Self::rule).
    #[inline(always)]
    unsafe fn look_up(&mut self, address: usize) -> Option<usize> {
        // SAFETY: the caller's conditions are that function's.
        if self.last.0.contains(&address) { Some(self.last.1) } else { unsafe { self.search(address) } }
    }

    /// # Safety
    /// As for [`rule`](Self::rule).
    #[inline(never)]
    unsafe fn search(&mut self, address: usize) -> Option<usize> {
        self.last = (0..0, 0);
        let has = |known: &Known| known.object.addresses().contains(&address);
        // SAFETY: the caller has a frame there.
        let is_current = |known: &Known| known.walk == self.walk || unsafe { known.still_has(address) };
        let index = match self.known.iter().position(has) {
            Some(index) if is_current(&self.known[index]) => index,
            // SAFETY: the caller has a frame there.
            _ => unsafe { self.learn(address) }?,
        };
        let known = &mut self.known[index];
        known.walk = self.walk;
        if known.kind == Kind::Generated {
            return None;
        }
        self.last = (known.object.addresses(), index);
        Some(index)
    }

    /// # Safety
    /// A frame of this thread's is at `address`.
    #[cold]
    #[inline(never)]
    unsafe fn learn(&mut self, address: usize) -> Option<usize> {
        // SAFETY: the caller has a frame there.
        let (object, kind) = unsafe { find(address) }?;
        for old in
            self.known.iter_mut().filter(|old| old.object.start < object.end && object.start < old.object.end)
        {
            if old.kind == Kind::Library {
                self.rules = Map::new();
            }
            old.object = Object::default();
        }
        let vacant = self.known.iter().position(|known| known.object.end == 0);
        let index = vacant.or_else(|| self.known.extend(1).is_ok().then(|| self.known.len() - 1))?;
        // SAFETY: the frame keeps the library loaded.
        let head = if kind == Kind::Library { *unsafe { object.head() } } else { [0; _] };
        let (found_at_ms, is_placed) = (clock::millis(), kind == Kind::Program);
        self.known[index] = Known { object, kind, head, found_at_ms, walk: self.walk, shift: 0, is_placed };
        Some(index)
    }
}

/// # Safety
/// A frame of this thread's is at `address`.
unsafe fn find(address: usize) -> Option<(Object, Kind)> {
    let has = |object: &Object| object.addresses().contains(&address);
    if let Some(program) = Object::program().filter(has) {
        return Some((program, Kind::Program));
    }
    if let Some(loader) = Loader::get() {
        // SAFETY: the frame keeps whatever is there loaded.
        return Some((unsafe { loader.object_at(address) }?, Kind::Library));
    }
    let (mapping, header) = memory_map::around(&file::read(KERNEL_MAP).ok()?, address)?;
    // SAFETY: the header is of the file that has the frame.
    Some(match header.and_then(|header| unsafe { Object::with_header_at(header) }).filter(has) {
        Some(library) => (library, Kind::Library),
        None => (Object { start: mapping.start, end: mapping.end, ..Object::default() }, Kind::Generated),
    })
}
