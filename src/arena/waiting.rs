//! Waiting for room in an arena, as a thread or as a task.

use std::alloc::Layout;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::block::Block;
use super::store::{Handle, Look};
use crate::attach::Session;
use crate::error::{Error, ErrorKind};
use crate::pool::Fit;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Requests with the same key can use the same free blocks.
fn queue_key(layout: Layout) -> usize {
    let size = crate::pool::Class::of(layout.size(), layout.align())
        .map_or(Fit::block(layout).bytes(), |class| class.size());
    size.wrapping_shl(6) | layout.align().ilog2() as usize
}

impl Handle {
    pub(super) fn alloc_timeout(&self, layout: Layout, timeout: Duration) -> Result<Block, Error> {
        if let Some(block) = self.take_cached(layout) {
            return Ok(block);
        }
        let start = Instant::now();
        if let Some(block) = self.take_or_grow(layout)? {
            return Ok(block);
        }
        let (mut waiter, waker) = (self.press(), Waker::from(Arc::new(Unpark(thread::current()))));
        loop {
            waiter.arm(queue_key(layout), &waker);
            match self.last_look(layout) {
                Look::Found(block) => return Ok(block),
                Look::MustGrow => {
                    if let Some(block) = self.grow_and_take(layout).inspect_err(|_| self.count_refusal())? {
                        return Ok(block);
                    }
                }
                Look::Full => {}
            }
            let left = timeout
                .checked_sub(start.elapsed())
                .ok_or_else(|| self.refuse(ErrorKind::TimedOut, layout))?;
            thread::park_timeout(left);
        }
    }

    pub(super) async fn alloc_async(&self, layout: Layout) -> Result<Block, Error> {
        if let Some(block) = self.take_cached(layout).or_else(|| self.take(layout)) {
            return Ok(block);
        }
        self.check_possible(layout)?;
        let (mut waiter, first_round) = (self.press(), self.background.lock().rounds);
        poll_fn(|context| {
            waiter.arm(queue_key(layout), context.waker());
            match self.last_look(layout) {
                Look::Found(block) => Poll::Ready(Ok(block)),
                Look::Full => Poll::Pending,
                Look::MustGrow => match self.grow_in_background(Fit::block(layout), first_round) {
                    Ok(()) => Poll::Pending,
                    Err(error) => {
                        self.count_refusal();
                        Poll::Ready(Err(error))
                    }
                },
            }
        })
        .await
    }

    /// Sees that a thread is growing the arena, and will wake the waiters when it is done. Fails if
    /// growth by no more than `fit` has failed since `first_round`.
    fn grow_in_background(&self, fit: Fit, first_round: u64) -> Result<(), Error> {
        let mut background = self.background.lock();
        if let Some((round, units, error)) = &background.failure
            && *round >= first_round
            && *units <= fit.units
        {
            return Err(error.clone());
        }
        if std::mem::replace(&mut background.is_running, true) {
            return Ok(());
        }
        drop(background);
        let arena = self.clone();
        let started = crate::os::thread::spawn("rdma-heap-grow", move || {
            let grow = || {
                let session = Session::enter()?;
                if arena.pool.could_take(fit) { Ok(true) } else { arena.grow(&session, fit, true) }
            };
            let panicked = Error::fixed(ErrorKind::Device, "a device panicked while the arena grew.");
            arena.end_round(fit, catch_unwind(AssertUnwindSafe(grow)).unwrap_or(Err(panicked)).err());
        });
        started.map_err(|error| {
            let text = format_args!("no thread could be started to grow the arena ({error}). Check `ulimit -u`, or give it a reserve.");
            let error = Error::new(ErrorKind::OutOfMemory, text).with_errno(error.raw_os_error());
            self.end_round(fit, Some(error.clone()));
            error
        })
    }

    fn end_round(&self, fit: Fit, error: Option<Error>) {
        let mut background = self.background.lock();
        background.failure = error.map(|error| (background.rounds, fit.units, error));
        background.rounds += 1;
        background.is_running = false;
        drop(background);
        self.waiters.wake();
    }
}
