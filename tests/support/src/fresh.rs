//! Running part of a test in a process of its own, since a process has one heap and reads its settings once.

use std::cell::Cell;
use std::ffi::OsStr;
use std::fmt::Debug;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{self, Command, ExitStatus};
use std::{env, fs, thread};

use crate::{assert_mentions, eventually, limits};

/// The variable that tells a fresh process which of its test's runs it is for, counting from 0.
const RUN: &str = "TEST_FRESH_RUN";
/// The exit status after a body that ran to its end. A test that was never found would give 0.
const RAN: i32 = 42;

/// Whether this process was started by a [`Fresh`].
pub fn is_fresh() -> bool {
    env::var_os(RUN).is_some()
}

/// A fresh process that has none of the user's settings, and a first region of 64 MiB whoever the user is.
pub fn alone() -> Fresh {
    let mut fresh = Fresh::new();
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RDMA_HEAP_")) {
        fresh.command.env_remove(name);
    }
    fresh.command.env("RDMA_HEAP_INITIAL", "64M");
    fresh
}

/// A new process for the test that is running on this thread.
///
/// That process runs the test from the top, passes over the test's earlier runs, and ends with the body of
/// this one. So whether a run is reached must not depend on what an earlier one returned.
pub struct Fresh {
    command: Command,
    /// Names the run if it fails.
    label: String,
}

impl Fresh {
    /// With this process's user and variables.
    #[expect(clippy::new_without_default, reason = "it is tied to the calling test")]
    pub fn new() -> Self {
        // An ordinary user can reach the program by this path, wherever it was built.
        let mut command = Command::new("/proc/self/exe");
        command.arg0(env::args_os().next().unwrap());
        command.args([
            thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
            "--include-ignored",
            "-q",
        ]);
        Self { command, label: String::new() }
    }

    /// Sets a variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.label += &format!("{name}={:?} ", value.as_ref());
        self.command.env(name, value);
        self
    }

    /// Sets `RDMA_HEAP_<name>`.
    pub fn set(self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env(&format!("RDMA_HEAP_{name}"), value)
    }

    /// Leaves the size of the first region to the heap.
    pub fn with_defaults(mut self) -> Self {
        self.command.env_remove("RDMA_HEAP_INITIAL");
        self
    }

    /// Starts the process in `folder`.
    pub fn in_folder(mut self, folder: &Path) -> Self {
        self.command.current_dir(folder);
        self
    }

    /// Says which of a test's cases this is, for the message of a failure.
    pub fn case(mut self, case: impl Debug) -> Self {
        self.label += &format!("{case:?} ");
        self
    }

    /// As the same user, who may pin only `bytes`, even if that user is root.
    pub fn with_memlock(self, bytes: usize) -> Self {
        self.before(move || limits::limit_memlock(bytes)).before(limits::drop_memlock_exemption)
    }

    /// As an ordinary user who may pin `memlock` bytes. Only root can ask for this.
    pub fn user(self, memlock: usize) -> Self {
        // The limit comes first, while the process may still raise it.
        self.before(move || limits::limit_memlock(memlock)).before(limits::become_nobody)
    }

    /// Runs `prepare` in the new process before the program starts. It may only make system calls.
    pub fn before(mut self, prepare: impl Fn() + Send + Sync + 'static) -> Self {
        let prepare = move || {
            prepare();
            Ok(())
        };
        // SAFETY: between `fork` and `exec` no lock may be taken, and every `prepare` makes only system calls.
        unsafe { self.command.pre_exec(prepare) };
        self
    }

    /// Runs `body` there, fails if it panics, and returns what the process wrote to standard error.
    ///
    /// Returns `None` in a process that is passing over this run on its way to a later one.
    #[track_caller]
    pub fn run(self, body: impl FnOnce()) -> Option<String> {
        self.run_until(ExitStatus::from_raw(RAN << 8), body)
    }

    /// Like [`run`](Self::run), for a process that must abort, in `body` or as it exits. It leaves no core file.
    #[track_caller]
    pub fn run_to_abort(self, body: impl FnOnce()) -> Option<String> {
        self.before(limits::forbid_core_files).run_until(ExitStatus::from_raw(libc::SIGABRT), body)
    }

    /// Like [`run`](Self::run), and standard error must be exactly one line, which has each of `phrases`.
    #[track_caller]
    pub fn run_saying(self, phrases: &[&str], body: impl FnOnce()) {
        if let Some(errors) = self.run(body) {
            assert_eq!(errors.lines().count(), 1, "{errors}");
            assert_mentions(&errors, phrases);
        }
    }

    /// Like [`run`](Self::run), and standard error must have each of `phrases`, on any number of lines.
    #[track_caller]
    pub fn run_mentioning(self, phrases: &[&str], body: impl FnOnce()) {
        if let Some(errors) = self.run(body) {
            assert_mentions(&errors, phrases);
        }
    }

    #[track_caller]
    fn run_until(mut self, end: ExitStatus, body: impl FnOnce()) -> Option<String> {
        thread_local!(static RUNS: Cell<u32> = const { Cell::new(0) });
        let run = RUNS.replace(RUNS.get() + 1).to_string();
        if let Ok(wanted) = env::var(RUN) {
            if wanted != run {
                return None;
            }
            wait_for_the_harness();
            body();
            process::exit(RAN);
        }
        let output = self.command.env(RUN, run).output().unwrap();
        let (status, errors) = (output.status, String::from_utf8_lossy(&output.stderr));
        print!("{}{errors}", String::from_utf8_lossy(&output.stdout));
        assert!(
            (status.code(), status.signal()) == (end.code(), end.signal()),
            "the fresh process {}ended with {status}",
            self.label
        );
        Some(errors.into())
    }
}

/// The harness's thread allocates a little after it has started the test's, which a test would count.
fn wait_for_the_harness() {
    let sleeps = || fs::read_to_string("/proc/self/stat").unwrap().contains(") S ");
    eventually("the harness waits", || sleeps() && sleeps());
}
