//! Who is short of an arena's memory, and waking them when some is freed.
//!
//! A waiter *presses* (so that frees go to the pool), empties the caches, arms its waker, and only
//! then looks in the pool. A free gives to the pool and only then looks for waiters. Both go through
//! the pool's lock, so at least one of them sees the other.
//!
//! A free wakes the oldest of the waiters that need least, and a waiter that leaves does the same. If that
//! one finds no room, nor would one that needs more. There are two exceptions, which are woken as well: a
//! waiter for the size of block that was freed in a slab, and one that needs another alignment. So a waiter is
//! polled a few times, however long the queue is.

use std::collections::BTreeMap;
use std::task::Waker;

use crate::os::Lock;
use crate::os::fork::Phase;
use crate::os::sync::AtomicUsize;
use crate::os::sync::Ordering::Relaxed;

/// Waiters with the same need can use the same free blocks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Need {
    pub(super) align: usize,
    pub(super) bytes: usize,
}

/// A waiter's place in the queue: by need, and then by age.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ticket {
    need: Need,
    number: u64,
}

#[derive(Default)]
pub(super) struct Waiters {
    /// Relaxed: the locks of the shards and the pool order it.
    pressure: AtomicUsize,
    queue: Lock<Queue>,
}

#[derive(Default)]
struct Queue {
    issued: u64,
    /// The tickets up to this one were issued before a fork. Their waiters may not have come along.
    inherited: u64,
    armed: BTreeMap<Ticket, Waker>,
}

impl Waiters {
    /// Whether anyone is short of memory, so that no cache may keep a block.
    pub(super) fn is_pressed(&self) -> bool {
        self.pressure.load(Relaxed) != 0
    }

    /// Marks the arena as pressed for as long as the result lives. The caller empties the caches next.
    pub(super) fn press(&self) -> Waiter<'_> {
        self.pressure.fetch_add(1, Relaxed);
        Waiter { waiters: self, ticket: None }
    }

    /// Wakes those who may now find room. A slab may have a free block of `block` bytes. Call it after giving
    /// memory to the pool, with no lock held: a waker may run anything.
    pub(super) fn wake(&self, block: Option<usize>) {
        let mut least = Need { align: 0, bytes: 0 };
        while let Some(woken) = self.wake_first(least, |_| true) {
            if let Some(bytes) = block.filter(|&bytes| bytes > woken.bytes) {
                let exactly = Need { bytes, ..woken };
                self.wake_first(exactly, |need| need == exactly);
            }
            least = Need { align: woken.align + 1, bytes: 0 };
        }
    }

    /// Wakes the first waiter from `least` on, if its need is `wanted`.
    fn wake_first(&self, least: Need, wanted: impl Fn(Need) -> bool) -> Option<Need> {
        if !self.is_pressed() {
            return None;
        }
        loop {
            let mut queue = self.queue.lock();
            let (&ticket, _) = queue.armed.range(Ticket { need: least, number: 0 }..).next()?;
            if !wanted(ticket.need) {
                return None;
            }
            let waker = queue.armed.remove(&ticket)?;
            let will_pass_it_on = ticket.number > queue.inherited;
            drop(queue);
            waker.wake();
            if will_pass_it_on {
                return Some(ticket.need);
            }
        }
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold_and(&self.queue, |queue| {
            if phase.is_child() {
                queue.inherited = queue.issued;
            }
        });
    }
}

/// Keeps the arena pressed. When it is dropped, it passes on any wake-up that it was sent.
pub(super) struct Waiter<'a> {
    waiters: &'a Waiters,
    ticket: Option<Ticket>,
}

impl Waiter<'_> {
    /// Asks for one wake-up. A waiter that asks again keeps its place.
    pub(super) fn arm(&mut self, need: Need, waker: &Waker) {
        let waker = waker.clone();
        let mut queue = self.waiters.queue.lock();
        queue.issued += 1;
        // A ticket from before a fork is given up for a new one.
        let inherited = self.ticket.take_if(|ticket| ticket.number <= queue.inherited);
        let stale = inherited.and_then(|ticket| queue.armed.remove(&ticket));
        let ticket = *self.ticket.get_or_insert(Ticket { need, number: queue.issued });
        let replaced = queue.armed.insert(ticket, waker);
        // Dropping a waker may run anything, so the lock goes first.
        drop(queue);
        drop(stale);
        drop(replaced);
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.waiters.pressure.fetch_sub(1, Relaxed);
        if let Some(ticket) = self.ticket {
            let unused = self.waiters.queue.lock().armed.remove(&ticket);
            drop(unused);
            self.waiters.wake(Some(ticket.need.bytes));
        }
    }
}
