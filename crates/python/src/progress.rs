//! A long start, which shows a bar and which Ctrl-C can end.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{panic, thread};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// How long a wait goes without looking for Ctrl-C.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// A start that is shorter than this shows nothing.
const QUIET: Duration = Duration::from_millis(500);

/// Moves the bar of [`run`], or ends the work by unwinding if nobody waits for it any more.
pub(crate) fn advance(bar: &ProgressBar, bytes: usize) {
    if bar.is_finished() {
        panic::resume_unwind(Box::new("cancelled"));
    }
    bar.set_position(bytes as u64);
}

/// Runs `work` on another thread, with a bar to move. If a signal's handler raises, this returns at once.
pub(crate) fn run<T: Send + 'static>(
    py: Python<'_>,
    bytes: usize,
    is_shown: bool,
    work: impl FnOnce(ProgressBar) -> T + Send + 'static,
) -> PyResult<T> {
    let style =
        ProgressStyle::with_template("rdma-heap: {msg} {wide_bar} {bytes} of {total_bytes}, {eta} left");
    let bar = ProgressBar::with_draw_target(Some(bytes as u64), ProgressDrawTarget::hidden())
        .with_style(style.expect("the template is valid"))
        .with_message("taking pages")
        .with_finish(ProgressFinish::AndClear);
    let ((sender, mut receiver), workers_bar) = (mpsc::channel(), bar.clone());
    thread::Builder::new()
        .name("rdma-heap-start".into())
        .spawn(move || _ = sender.send(work(workers_bar)))?;

    let mut show_at = is_shown.then(|| Instant::now() + QUIET);
    let outcome = loop {
        let receiver = &mut receiver;
        match py.detach(move || receiver.recv_timeout(TICK)) {
            Ok(result) => break Ok(result),
            Err(RecvTimeoutError::Disconnected) => {
                break Err(PyRuntimeError::new_err("the arena's start panicked"));
            }
            Err(RecvTimeoutError::Timeout) => {}
        }
        if let Err(error) = py.check_signals() {
            break Err(error);
        }
        if show_at.take_if(|time| *time <= Instant::now()).is_some() {
            // This draws only on a terminal.
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        bar.tick();
    };
    bar.finish_and_clear();
    bar.set_draw_target(ProgressDrawTarget::hidden());
    outcome
}
