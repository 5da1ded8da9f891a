//! Polling futures by hand, with no runtime.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Counts its wake-ups, and unparks the thread that made it.
pub struct Task(AtomicUsize, Thread);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
        self.1.unpark();
    }
}

impl Task {
    /// A task of this thread.
    pub fn new() -> Arc<Self> {
        Arc::new(Self(AtomicUsize::new(0), thread::current()))
    }

    /// Polls once, with this task as the waker.
    pub fn poll<F: Future>(self: &Arc<Self>, future: Pin<&mut F>) -> Poll<F::Output> {
        future.poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }

    /// Whether it has been woken since the last time of asking.
    pub fn was_woken(&self) -> bool {
        self.0.swap(0, SeqCst) != 0
    }
}

/// Polls again only when woken, so that a lost wake-up is a failure.
pub fn block_on<F: Future>(future: F) -> F::Output {
    let (task, mut future) = (Task::new(), pin!(future));
    loop {
        if let Poll::Ready(output) = task.poll(future.as_mut()) {
            return output;
        }
        let start = Instant::now();
        while !task.was_woken() {
            assert!(start.elapsed() < Duration::from_secs(60), "a wake-up was lost");
            thread::park_timeout(Duration::from_secs(1));
        }
    }
}
