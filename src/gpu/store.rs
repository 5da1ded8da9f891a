//! What the handles and buffers of an arena on a GPU share: its memory, and which of that is free.
//!
//! The free extents are in the same tree as a zone's, whose nodes are in a side table on the host. There are no
//! slabs and no caches, so a buffer takes whole units and a free is final.
//!
//! If peers can reach it, each buffer is cleared as it is handed out. Places are then taken in turn, round the memory,
//! so that a late peer is unlikely to meet the next owner.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::memory::{Clear, DeviceMemory};
use crate::arena::ArenaStats;
use crate::attach::{self, Attachment, Audience};
use crate::device::ranges::{AnyRegistration, DeviceRange};
use crate::device::{Descriptor, Device, RemoteKey};
use crate::error::{Error, ErrorKind};
use crate::gauge::Usage;
use crate::os::{Table, Zeroable};
use crate::pool::{Node, Nodes, Tree, UNIT};
use crate::registrar::Registration;
use crate::size::Size;
use crate::space::Failure;

pub(super) struct Store {
    pub(super) name: Arc<str>,
    pub(super) keyed: Arc<DeviceRange>,
    /// It is leaked if a NIC may still reach it.
    memory: ManuallyDrop<DeviceMemory>,
    /// It has one exactly if peers can reach it.
    clear: Option<Box<Clear>>,
    /// What every buffer takes, if the arena is cut into equal blocks.
    block_size: Option<usize>,
    state: Mutex<State>,
    freed: Condvar,
    #[cfg(feature = "cuda")]
    pub(super) gpu: Option<crate::cuda::Gpu>,
}

struct State {
    /// In units from the memory's start.
    free: Tree<Table<Node>>,
    /// Where the search for a place begins.
    next: usize,
    in_use: Usage,
    refusals: u64,
    waiters: usize,
}

// SAFETY: a node is four atomic integers.
unsafe impl Zeroable for Node {}

impl Nodes for Table<Node> {
    fn at(&self, unit: usize) -> &Node {
        &self[unit]
    }
}

impl<D: Device> AnyRegistration for Registration<D> {
    fn key(&self) -> &dyn Any {
        &self.key
    }

    fn end(&mut self) -> Result<(), Error> {
        Registration::end(self)
    }
}

impl Store {
    /// Takes the memory over, and registers it on the attachments that are named.
    pub(super) fn new(
        name: Arc<str>,
        mut memory: DeviceMemory,
        audience: Audience,
        block_size: Option<usize>,
    ) -> Result<Self, Error> {
        const UNCLEARED: &str = "peers would see what was left in this arena's buffers. Give its memory a function \
                                 that clears it: `DeviceMemory::cleared_by`, or `clear` in C.";
        let named = if let Audience::Named(names) = audience { names } else { Arc::default() };
        let clear = match named.iter().any(|name| name.1.is_remote()) {
            true => Some(memory.clear.take().ok_or(Error::fixed(ErrorKind::InvalidInput, UNCLEARED))?),
            false => None,
        };
        let units = memory.range.len() / UNIT;
        let mut free = Tree::new(Table::new(units).map_err(Failure::SideTables)?);
        free.merge(0..units);
        // SAFETY: a `DeviceMemory` is what it says, and `drop` keeps it unless the range has closed. The rights are
        // those that the builder was given.
        let keyed = unsafe { DeviceRange::open(memory.range.clone(), memory.dma_buf.take(), named) }?;
        let store = Self {
            name,
            keyed,
            memory: ManuallyDrop::new(memory),
            clear,
            block_size,
            state: Mutex::new(State { free, next: 0, in_use: Usage::default(), refusals: 0, waiters: 0 }),
            freed: Condvar::new(),
            #[cfg(feature = "cuda")]
            gpu: None,
        };
        // A driver does not clear what this process has freed.
        store.clear.as_ref().map_or(Ok(()), |clear| clear(store.range().start as u64, units * UNIT))?;
        attach::register_named(&store.keyed)?;
        Ok(store)
    }

    pub(super) fn range(&self) -> Range<usize> {
        self.keyed.range.clone()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn units_for(&self, bytes: usize) -> usize {
        self.block_size.unwrap_or(bytes).div_ceil(UNIT).max(1)
    }

    /// The next free extent that has room for a buffer, and the buffer's units in it.
    fn place(&self, state: &State, bytes: usize, align: usize) -> Option<(Range<usize>, Range<usize>)> {
        let (base, units) = (self.range().start, self.units_for(bytes));
        let first_from = |mut from: usize| loop {
            let free = state.free.first_after(from, units)?;
            let start = ((base + free.start.max(from) * UNIT).checked_next_multiple_of(align)? - base) / UNIT;
            if start + units <= free.end {
                return Some((free, start..start + units));
            }
            from = free.end;
        };
        first_from(state.next).or_else(|| first_from(0))
    }

    /// Clears all that `take` gave for this many bytes, if peers can reach it.
    pub(super) fn clear(&self, address: usize, bytes: usize) -> Result<(), Error> {
        self.clear.as_ref().map_or(Ok(()), |clear| clear(address as u64, self.units_for(bytes) * UNIT))
    }

    /// Takes a place that fits, after waiting up to `timeout` for one. Gives its address.
    pub(super) fn take(&self, bytes: usize, align: usize, timeout: Duration) -> Option<usize> {
        let mut state = self.state();
        let mut place = self.place(&state, bytes, align);
        if place.is_none() && !timeout.is_zero() {
            state.waiters += 1;
            let waited = self.freed.wait_timeout_while(state, timeout, |state| {
                place = self.place(state, bytes, align);
                place.is_none()
            });
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
            state.waiters -= 1;
        }
        let (free, units) = place?;
        state.in_use = Usage::new(state.in_use.current + units.len() * UNIT, state.in_use.peak);
        state.free.carve(free, units.clone());
        state.next = if self.clear.is_some() { units.end } else { 0 };
        Some(self.range().start + units.start * UNIT)
    }

    /// Frees what `take` gave for this many bytes. In a forked child it does nothing.
    pub(super) fn give(&self, address: usize, bytes: usize) {
        if self.keyed.check_process().is_err() {
            return;
        }
        let (start, units) = ((address - self.range().start) / UNIT, self.units_for(bytes));
        let mut state = self.state();
        state.free.merge(start..start + units);
        state.in_use.current -= units * UNIT;
        if state.waiters != 0 {
            self.freed.notify_all();
        }
    }

    /// Refuses what no amount of freeing would make room for.
    pub(super) fn check_possible(&self, bytes: usize, align: usize) -> Result<(), Error> {
        self.keyed.check_process()?;
        let Range { start, end } = self.range();
        let room = start.checked_next_multiple_of(align).map_or(0, |first| end.saturating_sub(first));
        let misfits_block = |size| bytes > size || (start | (self.units_for(size) * UNIT)) & (align - 1) != 0;
        let problem = match self.block_size {
            _ if !align.is_power_of_two() => "the alignment must be a power of two".into(),
            Some(size) if misfits_block(size) => format!("its blocks are {size} bytes, from {start:#x} on"),
            _ if bytes.max(1) > room => format!("it has {}. Raise its reserve", Size(end - start)),
            _ => return Ok(()),
        };
        self.state().refusals += 1;
        let text =
            format_args!("arena {:?} can never hold {bytes} bytes aligned to {align}: {problem}.", self.name);
        Err(Error::new(ErrorKind::InvalidInput, text))
    }

    /// Counts a refusal for lack of room, and makes its error.
    pub(super) fn refuse(&self, kind: ErrorKind, bytes: usize) -> Error {
        let mut state = self.state();
        state.refusals += 1;
        let (name, in_use, size) = (&self.name, Size(state.in_use.current), Size(self.range().len()));
        drop(state);
        let text = format_args!(
            "arena {name:?} has no room for {} in one piece: its buffers take {in_use} of its {size}. Free some, \
             wait for the streams that frees are waiting for, or raise its reserve.",
            Size(bytes)
        );
        Error::new(kind, text)
    }

    pub(super) fn stats(&self) -> ArenaStats {
        let size = self.range().len();
        let state = self.keyed.check_process().ok().map(|()| self.state());
        let (in_use, refusals) = state.map(|state| (state.in_use, state.refusals)).unwrap_or_default();
        let (name, held) = (self.name.to_string(), Usage::new(size, size));
        ArenaStats { name, in_use, held, limit: Some(size), refusals }
    }

    /// What a peer needs to reach a part.
    pub(super) fn describe<D: Device<Key: RemoteKey>>(
        &self,
        on: &Attachment<D>,
        part: Range<usize>,
    ) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error> {
        const LOCAL: &str = "peers of this attachment have no right to this arena. Build it with `expose`, or \
                             make a grant of one buffer.";
        if !self.keyed.rights_on(on.serial()).is_remote() {
            return Err(Error::fixed(ErrorKind::NotRegistered, LOCAL));
        }
        Ok(on.key_of(&self.keyed)?.describe(part.start as u64, part.len() as u64))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.keyed.close() {
            // SAFETY: it is dropped nowhere else, and not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
