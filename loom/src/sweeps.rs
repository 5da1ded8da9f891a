//! A sweeper empties a thread's stacks while that thread pops, pushes and takes its slow path.
//!
//! The stacks and the gate are the real ones, called in the order that `global::cache` and `global::sweep`
//! call them.

use std::rc::Rc;

use loom::thread::spawn;

use crate::gate::{Busy, Gate};
use crate::os::{Lock, barrier, fork::Phase};
use crate::pool::{Class, Thrift};
use crate::stacks::Stacks;

struct Cache {
    stacks: Stacks,
    gate: Gate,
    pool: Lock<Vec<usize>>,
}

impl Cache {
    /// An open cache that holds the blocks 1 and 2, and has room for two more.
    fn stocked(is_diverted: bool) -> Rc<Self> {
        // SAFETY: both are `Zeroable`.
        let (stacks, gate) = unsafe { std::mem::zeroed() };
        let cache = Self { stacks, gate, pool: Lock::default() };
        cache.gate.around_fork(Phase);
        drop(cache.pool.lock());
        let busy = cache.enter();
        cache.stacks.countdown.set(100);
        if is_diverted {
            cache.stacks.divert();
        }
        cache.stacks.deepen(Class, Thrift::NONE);
        cache.stock(&busy, &[1, 2]);
        drop(busy);
        Rc::new(cache)
    }

    fn enter(&self) -> Busy<'_> {
        self.gate.enter(|| {
            self.empty();
            self.stacks.open();
        })
    }

    fn stock(&self, _: &Busy<'_>, blocks: &[usize]) {
        self.stacks.deepen(Class, Thrift::NONE);
        let add = |slots: &mut [usize], len: usize| {
            slots[len..][..blocks.len()].copy_from_slice(blocks);
            len + blocks.len()
        };
        // SAFETY: the owner has passed the gate.
        unsafe { self.stacks.edit(Class, add) };
    }

    fn empty(&self) {
        self.stacks.close();
        // SAFETY: the callers have the gate's lock.
        unsafe { self.stacks.take_all(|_, blocks| self.pool.lock().extend(blocks)) };
    }

    fn sweep(&self) {
        self.gate.shut(|| self.stacks.close());
        barrier::heavy();
        self.gate.sweep_if_shut(|| self.empty());
    }

    fn pop(&self) -> Option<usize> {
        // SAFETY: each test has one owner.
        unsafe { self.stacks.pop(Class, 1) }
    }

    /// Returns the block if it was refused.
    fn push(&self, block: usize) -> Option<usize> {
        // SAFETY: each test has one owner.
        (!unsafe { self.stacks.push(Class, block) }).then_some(block)
    }
}

/// Checks that the blocks from 1 to `count` each end in one place. `owner` returns those that it is left with.
fn beside_a_sweep(count: usize, owner: fn(&Cache) -> Vec<Option<usize>>) {
    sweep_beside(false, count, owner);
}

fn sweep_beside(is_diverted: bool, count: usize, owner: fn(&Cache) -> Vec<Option<usize>>) {
    loom::model(move || {
        let cache = Cache::stocked(is_diverted);
        let theirs = cache.clone();
        let sweeper = spawn(move || theirs.sweep());
        let mut seen = Vec::from_iter(owner(&cache).into_iter().flatten());
        sweeper.join().unwrap();
        cache.sweep();
        seen.extend(cache.pool.lock().iter());
        seen.sort();
        assert_eq!(seen, Vec::from_iter(1..=count));
    });
}

#[test]
fn a_block_goes_to_the_pop_or_to_the_sweeper() {
    beside_a_sweep(2, |cache| vec![cache.pop(), cache.pop(), cache.pop()]);
}

#[test]
fn a_push_that_was_under_way_is_not_lost() {
    beside_a_sweep(3, |cache| vec![cache.push(3), cache.pop()]);
    beside_a_sweep(3, |cache| vec![cache.pop(), cache.push(3)]);
}

#[test]
fn the_slow_path_and_the_sweeper_take_turns() {
    beside_a_sweep(3, |cache| {
        cache.stock(&cache.enter(), &[3]);
        vec![cache.pop()]
    });
}

#[test]
fn a_diverted_pop_and_the_sweeper_never_get_the_same_block() {
    sweep_beside(true, 2, |cache| vec![cache.pop(), cache.pop()]);
}
