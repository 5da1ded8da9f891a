//! An arena at its limit. A lost wake-up leaves a thread waiting for ever, which loom calls a deadlock.
//!
//! The shards and the waiters are the real ones, called in the order that an arena calls them.

use std::rc::Rc;
use std::task::{Wake, Waker};

use loom::sync::{Condvar, Mutex};
use loom::thread::{JoinHandle, spawn};

use crate::os::fork::Phase;
use crate::os::sync::{Ordering::SeqCst, fence};
use crate::pool::{Class, Placing, Pool, new_shard};
use crate::shard::{Locked, Shard};
use crate::waiters::{Need, Waiter, Waiters};

const SMALL: Need = Need { align: 1, bytes: 1 };
/// More than the arena's one block.
const LARGE: Need = Need { align: 1, bytes: 2 };

loom::thread_local!(static CHOICE: std::cell::Cell<usize> = std::cell::Cell::new(0));

#[derive(Default)]
struct Bell(Mutex<bool>, Condvar);

impl Wake for Bell {
    fn wake(self: std::sync::Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}

struct Arena {
    shards: [Box<Shard>; 2],
    waiters: Waiters,
    pool: Box<Pool>,
}

impl Arena {
    /// An arena with one block, and that block, taken through shard 0, which is now open.
    fn full() -> (Rc<Self>, usize) {
        let pool = Box::new(Pool::with(&[]));
        let arena = Self { shards: [(); 2].map(|()| new_shard(&pool)), waiters: Waiters::default(), pool };
        arena.waiters.around_fork(Phase);
        arena.pool.free.lock().push(7);
        let block = arena.take().unwrap();
        (Rc::new(arena), block)
    }

    fn own(&self) -> &Shard {
        &self.shards[CHOICE.with(std::cell::Cell::get)]
    }

    fn open(&self) -> Option<Locked<'_>> {
        let mut shard = self.own().try_lock()?;
        // SAFETY: the pool is boxed, and outlives every use of the shard.
        unsafe { shard.open(&self.pool, || !self.waiters.is_pressed()) }.then_some(shard)
    }

    fn take(&self) -> Option<usize> {
        let mut one = [0];
        match self.open() {
            Some(mut shard) => shard.take_small(Class, Placing::Tidy),
            None => (self.pool.take_blocks(Class, &mut one, None) != 0).then_some(one[0]),
        }
    }

    fn free(&self, block: usize) {
        if !self.own().push(Class, block) {
            self.give(block, true);
        }
    }

    /// A block in a grain that is draining comes straight here, and may not be kept.
    fn give(&self, block: usize, may_keep: bool) {
        match may_keep.then(|| self.open()).flatten() {
            // SAFETY: blocks are only numbers here.
            Some(mut shard) => unsafe { shard.give_small(Class, block) },
            // SAFETY: blocks are only numbers here.
            None => unsafe { self.pool.give_blocks(Class, &[block]) },
        }
        self.waiters.wake(Some(SMALL.bytes));
    }

    fn press(&self) -> Waiter<'_> {
        let waiter = self.waiters.press();
        fence(SeqCst);
        self.shards.iter().for_each(|shard| shard.lock().empty());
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
            CHOICE.with(|choice| choice.set(shard));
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
            CHOICE.with(|choice| choice.set(freer));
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
