//! Who is short of an arena's memory, and waking them when some is freed.
//!
//! A waiter *presses* (so that frees go to the pool), empties the caches, arms its waker, and only
//! then looks in the pool. A free gives to the pool and only then looks for waiters. Both go through
//! the pool's lock, so at least one of them sees the other.
//!
//! A free wakes the oldest waiter for each size, and a waiter that leaves wakes the next in turn.
//! So no size is stuck behind another, and a long queue is not woken whole for one buffer.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::task::Waker;

use crate::os::Lock;
use crate::os::fork::Phase;
use crate::os::sync::AtomicUsize;
use crate::os::sync::Ordering::Relaxed;

/// The bytes that a waiter needs, and its place in the queue.
type Ticket = (usize, u64);

#[derive(Default)]
pub(super) struct Waiters {
    /// Relaxed: the locks of the shards and the pool order it.
    pressure: AtomicUsize,
    queue: Lock<Queue>,
}

#[derive(Default)]
struct Queue {
    issued: u64,
    armed: BTreeMap<Ticket, Waker>,
}

impl Waiters {
    pub(super) fn is_pressed(&self) -> bool {
        self.pressure.load(Relaxed) != 0
    }

    /// The caller empties the caches next.
    pub(super) fn press(&self) -> Waiter<'_> {
        self.pressure.fetch_add(1, Relaxed);
        Waiter { waiters: self, ticket: None }
    }

    /// Call it after giving memory to the pool, with no lock held: a waker may run anything.
    pub(super) fn wake(&self) {
        let mut after = Unbounded;
        while self.is_pressed() {
            let mut queue = self.queue.lock();
            let Some(ticket) = queue.armed.range((after, Unbounded)).next().map(|(&ticket, _)| ticket) else {
                return;
            };
            let waker = queue.armed.remove(&ticket);
            drop(queue);
            waker.into_iter().for_each(Waker::wake);
            after = Excluded((ticket.0, u64::MAX));
        }
    }

    pub(super) fn around_fork(&self, phase: Phase) {
        phase.hold(&self.queue);
    }
}

pub(super) struct Waiter<'a> {
    waiters: &'a Waiters,
    ticket: Option<Ticket>,
}

impl Waiter<'_> {
    /// Asks for one wake-up. A waiter that asks again keeps its place.
    pub(super) fn arm(&mut self, bytes: usize, waker: &Waker) {
        let waker = waker.clone();
        let mut queue = self.waiters.queue.lock();
        queue.issued += 1;
        let ticket = *self.ticket.get_or_insert((bytes, queue.issued));
        let replaced = queue.armed.insert(ticket, waker);
        drop((queue, replaced));
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.waiters.pressure.fetch_sub(1, Relaxed);
        if let Some(ticket) = self.ticket {
            let unused = self.waiters.queue.lock().armed.remove(&ticket);
            drop(unused);
            self.waiters.wake();
        }
    }
}
