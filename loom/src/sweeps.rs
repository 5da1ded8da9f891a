//! A sweeper empties a thread's stacks while that thread pops, pushes and takes its slow path.
//!
//! The stacks and the gate are the real ones, called in the order that `global::cache` and `global::maintain`
//! call them.

use std::rc::Rc;

use loom::thread::spawn;

use crate::gate::{Busy, Gate};
use crate::os::{Lock, barrier, fork::Phase};
use crate::pool::{Budget, Class};
use crate::stacks::Stacks;

struct Cache {
    stacks: Stacks,
    gate: Gate,
    pool: Lock<Vec<usize>>,
}

impl Cache {
    /// An open cache that holds the blocks 1 and 2, and is this deep.
    fn stocked(depth: usize) -> Rc<Self> {
        // SAFETY: both are `Zeroable`.
        let (stacks, gate) = unsafe { std::mem::zeroed() };
        let cache = Self { stacks, gate, pool: Lock::default() };
        cache.gate.around_fork(Phase);
        drop(cache.pool.lock());
        // The first time makes every atomic.
        for depth in [4, depth] {
            cache.gate.shut(|| cache.stacks.close(&Budget));
            (0..depth / 2).for_each(|_| cache.deepen());
            [1, 2].into_iter().for_each(|block| cache.add(&cache.enter(), block));
        }
        cache.pool.lock().clear();
        Rc::new(cache)
    }

    fn start_afresh(&self) {
        self.stacks.close(&Budget);
        self.empty();
        self.stacks.reset();
    }

    fn enter(&self) -> Busy<'_> {
        self.gate.enter(|| self.start_afresh())
    }

    fn deepen(&self) {
        // SAFETY: the owner has the lock of an open gate.
        self.gate.while_open(|| self.start_afresh(), || _ = unsafe { self.stacks.deepen(Class, &Budget, 0) });
    }

    fn add(&self, _: &Busy<'_>, block: usize) {
        // SAFETY: the owner has passed the gate.
        unsafe { self.stacks.overflow(Class, block, |older| self.pool.lock().extend(older)) };
    }

    fn empty(&self) {
        // SAFETY: the callers have the gate's lock.
        unsafe { self.stacks.take_all(|_, blocks| self.pool.lock().extend(blocks)) };
    }

    fn sweep(&self) {
        self.gate.shut(|| self.stacks.close(&Budget));
        barrier::heavy();
        self.gate.sweep_if_shut(|| self.empty());
    }

    fn pop(&self) -> Option<usize> {
        // SAFETY: each test has one owner.
        unsafe { self.stacks.pop(Class) }
    }

    /// Returns the block if it was refused.
    fn push(&self, block: usize) -> Option<usize> {
        // SAFETY: each test has one owner.
        (!unsafe { self.stacks.push(Class, block) }).then_some(block)
    }
}

/// Checks that the blocks from 1 to `count` each end in one place. `owner` returns those that it is left with.
fn beside_a_sweep(count: usize, owner: fn(&Cache) -> Vec<Option<usize>>) {
    sweep_beside(4, count, owner);
}

fn sweep_beside(depth: usize, count: usize, owner: fn(&Cache) -> Vec<Option<usize>>) {
    loom::model(move || {
        let cache = Cache::stocked(depth);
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
        cache.add(&cache.enter(), 3);
        vec![cache.pop()]
    });
}

#[test]
fn a_stack_that_deepens_does_not_open_itself_to_a_pop_during_a_sweep() {
    sweep_beside(2, 2, |cache| {
        cache.deepen();
        vec![cache.pop()]
    });
}
