//! Registering on other threads, for tasks that must not block.

use std::future::poll_fn;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use super::table::KeyTable;
use super::terms::Asker;
use crate::device::Device;
use crate::error::{Error, ErrorKind};
use crate::os::fork::NoFork;
use crate::os::{Essential, Lock, workers};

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

/// Queues a job for the range.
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
    workers::submit(job).map_err(|error| {
        let text = format_args!(
            "no thread could be started to register ({error}). Check `ulimit -u`, or call `locate`."
        );
        Error::new(ErrorKind::OutOfMemory, text).with_errno(error.raw_os_error())
    })?;
    Ok(outcome)
}
