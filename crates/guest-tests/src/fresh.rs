//! Running part of a test in a process of its own, since a process has one heap and reads its settings once.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitStatus};
use std::{env, thread};

/// Which of its test's calls to [`Fresh::run`] this process is for.
const CALL: &str = "GUEST_TEST_FRESH_CALL";
/// Tells a body that ran from a test that was never found.
const RAN: i32 = 42;
const NOBODY: u32 = 65534;

pub(crate) fn is_fresh() -> bool {
    env::var_os(CALL).is_some()
}

/// A new process for the test that is running on this thread.
///
/// That process runs the test from the top, passes over the test's earlier calls to [`run`](Self::run),
/// and ends with the body of this one.
pub struct Fresh(Command);

impl Fresh {
    /// As root, with this process's variables.
    #[expect(clippy::new_without_default, reason = "it is tied to the calling test")]
    pub fn new() -> Self {
        // An ordinary user can reach the program by this path, wherever it was built.
        let mut command = Command::new("/proc/self/exe");
        command.args([
            thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
            "--include-ignored",
            "-q",
        ]);
        Self(command)
    }

    /// Sets a variable.
    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    /// Runs as an ordinary user who may pin `memlock` bytes.
    pub fn user(self, memlock: usize) -> Self {
        let limit = libc::rlimit { rlim_cur: memlock as u64, rlim_max: memlock as u64 };
        // SAFETY: these are plain system calls. The limit is set while we may still raise it.
        unsafe {
            self.before_exec(move || {
                libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit)
                    | libc::setgroups(0, std::ptr::null())
                    | libc::setgid(NOBODY)
                    | libc::setuid(NOBODY)
            })
        }
    }

    /// Makes system calls, which give 0 if they work, in the new process before the program starts.
    ///
    /// # Safety
    /// As for [`CommandExt::pre_exec`].
    pub unsafe fn before_exec(mut self, calls: impl Fn() -> i32 + Send + Sync + 'static) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            self.0.pre_exec(move || if calls() == 0 { Ok(()) } else { Err(io::Error::last_os_error()) })
        };
        self
    }

    /// Runs `body` there, and fails the test if it panics.
    #[track_caller]
    pub fn run(self, body: impl FnOnce()) {
        self.run_saying(&[], body);
    }

    /// Like [`run`](Self::run), and the process must also print each of `phrases`.
    #[track_caller]
    pub fn run_saying(self, phrases: &[&str], body: impl FnOnce()) {
        self.run_until(ExitStatus::from_raw(RAN << 8), phrases, body);
    }

    /// Like [`run_saying`](Self::run_saying), for a process that must abort, in `body` or as it exits.
    #[track_caller]
    pub fn run_to_abort(self, phrases: &[&str], body: impl FnOnce()) {
        let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: it is a plain system call.
        let fresh = unsafe { self.before_exec(move || libc::setrlimit(libc::RLIMIT_CORE, &none)) };
        fresh.run_until(ExitStatus::from_raw(libc::SIGABRT), phrases, body);
    }

    #[track_caller]
    fn run_until(mut self, end: ExitStatus, phrases: &[&str], body: impl FnOnce()) {
        thread_local!(static CALLS: Cell<u32> = const { Cell::new(0) });
        let call = CALLS.replace(CALLS.get() + 1).to_string();
        match env::var(CALL) {
            Ok(wanted) if wanted == call => {
                body();
                process::exit(RAN)
            }
            Ok(_) => return,
            Err(_) => crate::kernel::start_counting(),
        }
        let (mut pipe, writer) = io::pipe().unwrap();
        let mut child =
            self.0.env(CALL, call).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        // The command holds the pipe's other end.
        drop(self);
        let mut output = Vec::new();
        pipe.read_to_end(&mut output).unwrap();
        let (status, output) = (child.wait().unwrap(), String::from_utf8_lossy(&output));
        print!("{output}");
        assert_eq!(
            (status.code(), status.signal()),
            (end.code(), end.signal()),
            "the fresh process failed: {status}"
        );
        phrases.iter().for_each(|phrase| assert!(output.contains(phrase), "it did not say {phrase:?}"));
    }
}
