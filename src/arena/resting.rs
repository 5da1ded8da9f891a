//! The freed buffers of an arena that peers or other processes can reach, which are used again oldest first.
//!
//! A peer may be late with a descriptor. The longer its buffer rests, the less likely it is to be someone else's by then.
//! Resting never costs the arena memory or a refusal: before it opens any more memory, it lets the oldest go.

use crate::os::fork::Phase;
use crate::os::{Lock, RelaxedUsize, UnhookedVec, Zeroable};
use crate::pool::{CLASSES, Class, Pool};
use crate::size::MIB;

/// This much may rest, and an eighth of what the arena has taken, in an arena that is small or has only its reserve.
pub(super) const MOST_RESTING: usize = 16 * MIB;

/// In place of that, in any other arena and after a round of maintenance, so that memory can go back.
const AT_REST: usize = MIB;

/// Bounds the memory of the queues themselves.
const MOST_BUFFERS: usize = 1 << 16;

pub(super) struct Resting {
    queues: Lock<Queues>,
    /// Written under the lock.
    bytes: RelaxedUsize,
}

/// One queue for each class, and a last one for large buffers. A link is a place in `entries` plus one, or 0 for none.
struct Queues {
    entries: UnhookedVec<Entry>,
    oldest: [u32; CLASSES + 1],
    newest: [u32; CLASSES + 1],
    vacant: u32,
    len: usize,
    freed: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    address: usize,
    size: usize,
    /// How many buffers had been freed before it.
    number: u64,
    newer: u32,
}

// SAFETY: integers.
unsafe impl Zeroable for Entry {}

fn queue_of(class: Option<Class>) -> usize {
    class.map_or(CLASSES, Class::index)
}

impl Queues {
    fn entry(&mut self, link: u32) -> Option<&mut Entry> {
        self.entries.get_mut((link as usize).checked_sub(1)?)
    }

    /// Returns whether there was memory for the entry.
    fn push(&mut self, queue: usize, entry: Entry) -> bool {
        if self.vacant == 0 && self.entries.extend(1).is_ok() {
            self.vacant = self.entries.len() as u32;
        }
        let link = self.vacant;
        let Some(place) = self.entry(link) else { return false };
        self.vacant = std::mem::replace(place, Entry { newer: 0, ..entry }).newer;
        match self.entry(self.newest[queue]) {
            Some(newest) => newest.newer = link,
            None => self.oldest[queue] = link,
        }
        self.newest[queue] = link;
        self.len += 1;
        true
    }

    fn pop(&mut self, queue: usize) -> Option<Entry> {
        let (link, vacant) = (self.oldest[queue], self.vacant);
        let place = self.entry(link)?;
        let entry = *place;
        place.newer = vacant;
        (self.vacant, self.oldest[queue]) = (link, entry.newer);
        if entry.newer == 0 {
            self.newest[queue] = 0;
        }
        self.len -= 1;
        Some(entry)
    }

    /// The queue that has the oldest buffer of all.
    fn oldest_queue(&self) -> Option<usize> {
        let queues = (0..=CLASSES).filter(|&queue| self.oldest[queue] != 0);
        queues.min_by_key(|&queue| self.entries[self.oldest[queue] as usize - 1].number)
    }
}

/// Each call that takes a pool needs the one that the buffers are of. They go back to it under the lock, so whoever finds
/// nothing resting finds them there.
impl Resting {
    pub(super) fn new() -> Self {
        let queues = Queues {
            entries: UnhookedVec::new(),
            oldest: [0; _],
            newest: [0; _],
            vacant: 0,
            len: 0,
            freed: 0,
        };
        Self { queues: Lock::new(queues), bytes: RelaxedUsize::default() }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.get()
    }

    /// # Safety
    /// The buffer is the pool's, of this class and size, and unused.
    pub(super) unsafe fn add(
        &self,
        pool: &Pool,
        address: usize,
        class: Option<Class>,
        size: usize,
        is_small: bool,
    ) {
        let mut queues = self.queues.lock();
        queues.freed += 1;
        let entry = Entry { address, size, number: queues.freed, newer: 0 };
        if pool.tables.is_draining(address) || !queues.push(queue_of(class), entry) {
            // SAFETY: the caller gives it up, and it is in no queue.
            return unsafe { pool.give_block(address, class) };
        }
        self.bytes.set(self.bytes() + size);
        let most = if is_small { MOST_RESTING } else { AT_REST } + pool.taken() / 8;
        // The newest two always rest, however large they are.
        self.release_while(&mut queues, pool, |queues| {
            queues.len > MOST_BUFFERS || queues.len > 2 && self.bytes() > most
        });
    }

    /// The oldest buffer of a class.
    pub(super) fn take(&self, class: Class) -> Option<usize> {
        let mut queues = self.queues.lock();
        let entry = queues.pop(class.index())?;
        self.bytes.set(self.bytes() - entry.size);
        Some(entry.address)
    }

    /// Gives the pool the oldest buffers, up to `count`. Returns whether there were any.
    pub(super) fn release_oldest(&self, pool: &Pool, count: usize) -> bool {
        let mut queues = self.queues.lock();
        let before = queues.len;
        self.release_while(&mut queues, pool, |queues| before - queues.len < count);
        before != 0
    }

    pub(super) fn has_too_much_for_a_round(&self, pool: &Pool) -> bool {
        self.bytes() > AT_REST + pool.taken() / 8
    }

    pub(super) fn trim(&self, pool: &Pool) {
        self.release_while(&mut self.queues.lock(), pool, |_| self.has_too_much_for_a_round(pool));
    }

    /// Gives the pool those in grains that have begun to drain. New buffers go there last anyway.
    pub(super) fn release_draining(&self, pool: &Pool) {
        let mut queues = self.queues.lock();
        for queue in 0..=CLASSES {
            let last = queues.newest[queue];
            let mut is_last = last == 0;
            while !is_last {
                is_last = queues.oldest[queue] == last;
                let Some(entry) = queues.pop(queue) else { break };
                if pool.tables.is_draining(entry.address) || !queues.push(queue, entry) {
                    self.release(pool, queue, entry);
                }
            }
        }
    }

    fn release_while(&self, queues: &mut Queues, pool: &Pool, goes_on: impl Fn(&Queues) -> bool) {
        while goes_on(queues)
            && let Some(queue) = queues.oldest_queue()
            && let Some(entry) = queues.pop(queue)
        {
            self.release(pool, queue, entry);
        }
    }

    fn release(&self, pool: &Pool, queue: usize, entry: Entry) {
        self.bytes.set(self.bytes() - entry.size);
        // SAFETY: `add` was given the buffer for this pool, in the class of its queue, and it has just left that.
        unsafe { pool.give_block(entry.address, Class::new(queue)) };
    }

    /// Whether it is the last of its kind that was freed.
    pub(super) fn just_freed(&self, address: usize, class: Option<Class>) -> bool {
        let mut queues = self.queues.lock();
        let newest = queues.newest[queue_of(class)];
        queues.entry(newest).is_some_and(|entry| entry.address == address)
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.queues);
    }
}
