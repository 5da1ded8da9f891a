//! Registering on other threads, for tasks that must not block.
//!
//! There are a few threads at most, however many tasks miss at once, and none while there is no work.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::table::KeyTable;
use super::terms::Asker;
use crate::device::Device;
use crate::error::{Error, ErrorKind};
use crate::os::fork::{NoFork, Phase};
use crate::os::{Essential, Lock, thread};

const MOST_WORKERS: usize = 4;

/// Returns whether it is done. If not, it was waiting for another thread, and is tried again later.
type Job = Box<dyn FnMut() -> bool + Send>;

struct Queue {
    jobs: VecDeque<Job>,
    workers: usize,
}

static QUEUE: Lock<Queue> = Lock::new(Queue { jobs: VecDeque::new(), workers: 0 });

/// What a task and its job share.
struct Outcome<K> {
    result: Option<Result<K, Error>>,
    waker: Option<Waker>,
}

/// The key for a range. The job touches no byte of it, so the task may be cancelled and its block freed.
pub(super) async fn cover<D: Device>(table: &Arc<KeyTable<D>>, range: Range<usize>) -> Result<D::Key, Error> {
    let outcome = submit(Arc::downgrade(table), range)?;
    poll_fn(|context| {
        let _no_fork = NoFork::new();
        let waker = context.waker().clone();
        table.registrar.check_process()?;
        let mut outcome = outcome.lock();
        let old_waker = outcome.waker.replace(waker);
        let result = outcome.result.take();
        // Dropping a waker may run anything, so the lock goes first.
        drop(outcome);
        drop(old_waker);
        result.map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

/// Queues a job for the range, and starts a worker if there are fewer than the most.
fn submit<D: Device>(
    table: Weak<KeyTable<D>>,
    range: Range<usize>,
) -> Result<Arc<Lock<Outcome<D::Key>>>, Error> {
    let _essential = Essential::begin();
    let outcome = Arc::new(Lock::new(Outcome { result: None, waker: None }));
    let shared = Arc::downgrade(&outcome);
    let job = move || {
        // Before the table is in hand: a detach waits for the table, and a fork for the detach.
        let no_fork = NoFork::new();
        // A task that was cancelled needs nothing.
        let (Some(outcome), Some(table)) = (shared.upgrade(), table.upgrade()) else { return true };
        let panicked = Error::fixed(ErrorKind::Device, "a device panicked while it registered memory.");
        let covered = catch_unwind(AssertUnwindSafe(|| table.cover(&range, Asker::Worker)));
        // The waker may detach, which waits for the table to be let go.
        drop(table);
        drop(no_fork);
        let Some(result) = covered.unwrap_or(Err(panicked)).transpose() else { return false };
        let mut outcome = outcome.lock();
        outcome.result = Some(result.map(|covered| covered.key));
        let waker = outcome.waker.take();
        drop(outcome);
        if let Some(waker) = waker {
            waker.wake();
        }
        true
    };

    let _no_fork = NoFork::new();
    let mut queue = QUEUE.lock();
    if queue.workers < MOST_WORKERS {
        match thread::spawn("rdma-heap-pin", work) {
            Ok(()) => queue.workers += 1,
            Err(_) if queue.workers != 0 => {}
            Err(error) => {
                let text = format_args!(
                    "no thread could be started to register ({error}). Check `ulimit -u`, or call `locate`."
                );
                return Err(Error::new(ErrorKind::OutOfMemory, text).with_errno(error.raw_os_error()));
            }
        }
    }
    queue.jobs.push_back(Box::new(job));
    Ok(outcome)
}

/// A worker's life: it runs jobs until the queue is empty, and sleeps briefly when all of them are waiting.
fn work() {
    let mut waiting_in_a_row = 0;
    loop {
        let mut queue = QUEUE.lock();
        let Some(mut job) = queue.jobs.pop_front() else {
            queue.jobs = VecDeque::new();
            queue.workers -= 1;
            return;
        };
        let others = queue.jobs.len();
        drop(queue);
        // A waker that panics has said why, and must not take the other jobs with it.
        if catch_unwind(AssertUnwindSafe(&mut job)).unwrap_or(true) {
            waiting_in_a_row = 0;
            continue;
        }
        QUEUE.lock().jobs.push_back(job);
        waiting_in_a_row += 1;
        if waiting_in_a_row > others {
            waiting_in_a_row = 0;
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// A child has no workers, and no use for their jobs.
pub(super) fn around_fork(phase: Phase) {
    phase.hold_and(&QUEUE, |queue| {
        if phase.is_child() {
            std::mem::forget(std::mem::replace(queue, Queue { jobs: VecDeque::new(), workers: 0 }));
        }
    });
}
