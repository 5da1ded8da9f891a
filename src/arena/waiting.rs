//! Waiting for room in an arena, as a thread or as a task.
//!
//! A task never registers on its own thread. Nor does a thread with a timeout, while a device is at work for
//! someone else and might keep it waiting. A background thread grows the arena for them.

use std::alloc::Layout;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::block::Block;
use super::growth::Effort;
use super::open::OpenStore;
use super::store::{Round, Store};
use super::waiters::Need;
use crate::attach;
use crate::error::{Error, ErrorKind};
use crate::os::Essential;
use crate::pool::{Class, Fit, Placing, UNIT};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn need_of(layout: Layout) -> Need {
    let class = Class::of(layout.size(), layout.align());
    Need { align: layout.align().max(UNIT), bytes: class.map_or(Fit::block(layout).bytes(), Class::size) }
}

impl OpenStore {
    fn take_at_once(&self, layout: Layout) -> Option<Block> {
        if let Some(block) = self.take_cached(layout) {
            return Some(block);
        }
        let block = self.take(layout, Placing::Tidy)?;
        self.share_what_is_left(layout);
        Some(block)
    }

    pub(super) fn alloc_timeout(&self, layout: Layout, timeout: Duration) -> Result<Block, Error> {
        if let Some(block) = self.take_at_once(layout) {
            return Ok(block);
        }
        let _essential = Essential::begin();
        let start = Instant::now();
        let effort = || {
            if attach::is_any_busy(&self.plan.audience, self.plan.purpose()) {
                Effort::NoDevice
            } else {
                Effort::NoWaiting
            }
        };
        if let Some(block) = self.take_or_grow(layout, effort())? {
            return Ok(block);
        }
        let mut waiter = self.press();
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let first_round = self.background.lock().rounds;
        loop {
            waiter.arm(need_of(layout), &waker);
            let effort = effort();
            let outcome = match self.grow_and_take(layout, effort) {
                Ok(Some(block)) => return Ok(block),
                Err(error) if effort == Effort::NoWaiting && error.kind() != ErrorKind::NotRegistered => {
                    Err(error)
                }
                Ok(None) if effort == Effort::NoWaiting => Ok(None),
                Ok(None) | Err(_) => self.take_or_grow_later(layout, first_round),
            };
            match outcome {
                Ok(Some(block)) => return Ok(block),
                Ok(None) => {}
                Err(error) => {
                    self.count_refusal();
                    return Err(error);
                }
            }
            let Some(left) = timeout.checked_sub(start.elapsed()) else { return Err(self.time_out(layout)) };
            thread::park_timeout(left);
        }
    }

    /// Counts a timeout, and makes its error.
    fn time_out(&self, layout: Layout) -> Error {
        const REGISTERING: &str = "the arena timed out while its memory was being registered, since the device \
                                   was busy. Try again, wait longer, or give the arena a reserve.";
        let full = self.refuse(ErrorKind::TimedOut, layout);
        if self.background.lock().is_running { Error::fixed(ErrorKind::TimedOut, REGISTERING) } else { full }
    }

    pub(super) async fn alloc_async(&self, layout: Layout) -> Result<Block, Error> {
        if let Some(block) = self.take_at_once(layout) {
            return Ok(block);
        }
        self.check_possible(layout)?;
        let mut waiter = self.press();
        let first_round = self.background.lock().rounds;
        poll_fn(|context| {
            let _essential = Essential::begin();
            waiter.arm(need_of(layout), context.waker());
            match self.take_or_grow_later(layout, first_round) {
                Ok(Some(block)) => Poll::Ready(Ok(block)),
                Ok(None) => Poll::Pending,
                Err(error) => {
                    self.count_refusal();
                    Poll::Ready(Err(error))
                }
            }
        })
        .await
    }

    /// Takes a block if one is ready. Otherwise the caller, who is armed, will be woken: by a free, or by the
    /// background thread, which this starts if it could help. Fails if growth by no more than `layout` has
    /// failed since `first_round`.
    fn take_or_grow_later(&self, layout: Layout, first_round: u64) -> Result<Option<Block>, Error> {
        let changes = self.changes.load(Relaxed);
        if let Some(block) = self.take(layout, Placing::Tidy) {
            return Ok(Some(block));
        }
        self.check_usable()?;
        let could_grow = self.could_grow(layout);
        let background = self.background.lock();
        let is_no_smaller = |round: &&Round| {
            round.number >= first_round
                && round.layout.size() <= layout.size()
                && round.layout.align() <= layout.align()
        };
        let last = background.last.as_ref().filter(is_no_smaller).map(|it| (it.changes, it.outcome.clone()));
        drop(background);
        let is_tidy_out_of_reach = !could_grow
            || last.as_ref().is_some_and(|(_, outcome)| !matches!(outcome, Ok(Some(Placing::Tidy))));
        if is_tidy_out_of_reach && let Some(block) = self.take(layout, Placing::Anywhere) {
            return Ok(Some(block));
        }
        match last {
            Some((_, Err(error))) => Err(error),
            Some((seen, Ok(None))) if seen == changes => Ok(None),
            _ if could_grow => {
                self.grow_in_background(layout)?;
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    /// Sees that a thread is growing the arena, and will wake the waiters when it is done.
    fn grow_in_background(&self, layout: Layout) -> Result<(), Error> {
        let mut background = self.background.lock();
        if background.is_running {
            return Ok(());
        }
        background.is_running = true;
        drop(background);
        // Not a handle: the arena must be able to close, and its keys to die, while this thread runs.
        let store = Arc::clone(self);
        let started = crate::os::workers::submit(move || {
            let changes = store.changes.load(Relaxed);
            let grow = || {
                store.grow(layout, Effort::FaultIn, |placing| {
                    store.has_room_for(layout, placing).then_some(placing)
                })
            };
            let panicked = Error::fixed(ErrorKind::Device, "a device panicked while the arena grew.");
            let outcome = catch_unwind(AssertUnwindSafe(grow)).unwrap_or(Err(panicked));
            store.finish_if_unused();
            store.end_round(layout, changes, outcome);
            true
        });
        let Err(error) = started else { return Ok(()) };
        let text = format_args!(
            "no thread could be started to grow the arena ({error}). Check `ulimit -u`, or give it a reserve."
        );
        let error = Error::new(ErrorKind::OutOfMemory, text).with_errno(error.raw_os_error());
        self.end_round(layout, 0, Err(error.clone()));
        Err(error)
    }
}

impl Store {
    /// Whether `take` would succeed, or there is no point to going on since the arena has closed.
    fn has_room_for(&self, layout: Layout, placing: Placing) -> bool {
        let has_room = |want| self.pool().shares().has_room_for(&want);
        self.is_closing() || self.want_for(layout, placing).is_some_and(has_room)
    }

    /// Records how a run of the background thread ended, and wakes the waiters.
    fn end_round(&self, layout: Layout, changes: u64, outcome: Result<Option<Placing>, Error>) {
        let mut background = self.background.lock();
        background.last = Some(Round { number: background.rounds, layout, changes, outcome });
        background.rounds += 1;
        background.is_running = false;
        drop(background);
        self.waiters.wake(Class::of(layout.size(), layout.align()).map(Class::size));
    }
}
