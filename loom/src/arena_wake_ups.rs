//! An arena at its limit. A lost wake-up leaves a thread waiting for ever, which loom calls a deadlock.
//!
//! The shards and the waiters are the real ones, called in the order that an arena calls them.

use std::rc::Rc;
use std::task::{Wake, Waker};

use loom::sync::{Condvar, Mutex};
use loom::thread::{JoinHandle, spawn};

use crate::os::{fork::Phase, thread};
use crate::pool::{Class, Pool, Shape};
use crate::shards::Shards;
use crate::waiters::{Need, Waiter, Waiters};

const SMALL: Need = Need { align: 1, bytes: 1 };
/// More than the arena's one block.
const LARGE: Need = Need { align: 1, bytes: 2 };

#[derive(Default)]
struct Bell(Mutex<bool>, Condvar);

impl Wake for Bell {
    fn wake(self: std::sync::Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}

struct Arena {
    shards: Shards,
    waiters: Waiters,
    pool: Pool,
}

impl Arena {
    /// An arena with one block, and that block, taken through shard 0, which is now open.
    fn full() -> (Rc<Self>, usize) {
        let arena =
            Self { shards: Shards::new(2).unwrap(), waiters: Waiters::default(), pool: Pool::default() };
        arena.shards.around_fork(Phase);
        arena.waiters.around_fork(Phase);
        assert_eq!(arena.shards.bytes(), 0);
        arena.pool.0.lock().push(7);
        let block = arena.take().unwrap();
        (Rc::new(arena), block)
    }

    fn take(&self) -> Option<usize> {
        self.shards.refill(&self.pool, Class, true, || self.waiters.is_pressed())
    }

    fn free(&self, block: usize) {
        if !self.shards.home().push(Class, block) {
            self.give(block, true);
        }
    }

    /// A block in a grain that is draining comes straight here, and may not be kept.
    fn give(&self, block: usize, may_keep: bool) {
        let is_pressed = || self.waiters.is_pressed();
        // SAFETY: blocks are only numbers here.
        unsafe { self.shards.give(&self.pool, block, Shape::Small(Class), may_keep, is_pressed) };
        self.waiters.wake(Some(SMALL.bytes));
    }

    fn press(&self) -> Waiter<'_> {
        let waiter = self.waiters.press();
        // SAFETY: blocks are only numbers here.
        unsafe { self.shards.drain(&self.pool) };
        waiter
    }

    fn wait_for_block(&self) -> usize {
        let (mut waiter, bell) = (self.press(), std::sync::Arc::new(Bell::default()));
        loop {
            waiter.arm(SMALL, &Waker::from(bell.clone()));
            if let Some(block) = self.take() {
                return block;
            }
            let mut rung = bell.0.lock().unwrap();
            while !std::mem::take(&mut *rung) {
                rung = bell.1.wait(rung).unwrap();
            }
        }
    }

    fn on_shard(self: &Rc<Self>, shard: usize, work: impl FnOnce(&Self) + 'static) -> JoinHandle<()> {
        let arena = self.clone();
        spawn(move || {
            thread::set_number(shard);
            work(&arena);
        })
    }
}

#[test]
fn a_free_reaches_a_waiter_from_an_open_or_a_shut_shard() {
    for (freer, waiter) in [(0, 0), (0, 1), (1, 0)] {
        loom::model(move || {
            let (arena, block) = Arena::full();
            let waiting = arena.on_shard(waiter, |arena| assert_eq!(arena.wait_for_block(), 7));
            thread::set_number(freer);
            arena.free(block);
            waiting.join().unwrap();
        });
    }
}

#[test]
fn one_block_gets_round_two_waiters() {
    crate::bounded(3, || {
        let (arena, block) = Arena::full();
        let waiting = [0, 1].map(|shard| arena.on_shard(shard, |arena| arena.free(arena.wait_for_block())));
        arena.free(block);
        waiting.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_waiter_that_gives_up_does_not_take_the_wake_up_with_it() {
    crate::bounded(3, || {
        let (arena, block) = Arena::full();
        let quitter = arena.on_shard(1, |arena| arena.press().arm(SMALL, Waker::noop()));
        let waiting = arena.on_shard(1, |arena| assert_eq!(arena.wait_for_block(), 7));
        arena.free(block);
        quitter.join().unwrap();
        waiting.join().unwrap();
    });
}

#[test]
fn a_free_in_a_draining_grain_reaches_the_waiter_behind_one_that_needs_more() {
    loom::model(|| {
        let (arena, block) = Arena::full();
        let mut hopeless = arena.press();
        hopeless.arm(LARGE, Waker::noop());
        let waiting = arena.on_shard(1, |arena| assert_eq!(arena.wait_for_block(), 7));
        arena.give(block, false);
        waiting.join().unwrap();
    });
}
