//! Threads that do what a task must not block for.
//!
//! There are a few at most, however many jobs come at once, and none while there is no work.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use super::fork::{NoFork, Phase};
use super::{Essential, Lock, thread};

const MOST_WORKERS: usize = 4;

/// Returns whether it is done. If not, it was waiting for another thread, and is tried again later.
type Job = Box<dyn FnMut() -> bool + Send>;

struct Queue {
    jobs: VecDeque<Job>,
    workers: usize,
}

static QUEUE: Lock<Queue> = Lock::new(Queue { jobs: VecDeque::new(), workers: 0 });

/// Queues a [job](Job), and starts a worker if there are fewer than the most. It fails only if there is none at all.
pub(crate) fn submit(job: impl FnMut() -> bool + Send + 'static) -> io::Result<()> {
    let (_essential, _no_fork) = (Essential::begin(), NoFork::new());
    let job = Box::new(job);
    let mut queue = QUEUE.lock();
    if queue.workers < MOST_WORKERS {
        match thread::spawn("rdma-heap-work", work) {
            Ok(()) => queue.workers += 1,
            Err(error) if queue.workers == 0 => return Err(error),
            Err(_) => {}
        }
    }
    queue.jobs.push_back(job);
    Ok(())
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
pub(crate) fn around_fork(phase: Phase) {
    phase.hold_and(&QUEUE, |queue| {
        if phase.is_child() {
            std::mem::forget(std::mem::replace(queue, Queue { jobs: VecDeque::new(), workers: 0 }));
        }
    });
}
