//! What the test binaries share: a process to oneself, the kernel's counts, and seeded numbers.

#![allow(dead_code, reason = "each test binary uses its own part")]

mod seccomp;
mod task;

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::time::{Duration, Instant};

#[allow(unused_imports, reason = "each test binary uses its own part")]
pub use {seccomp::fail_on_this_thread, task::*};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;

/// Runs the calling test again in a fresh process, since a process has only one heap.
pub struct Alone {
    command: Command,
    label: String,
}

pub fn alone() -> Alone {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--include-ignored"]);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"RDMA_HEAP_"))
    {
        command.env_remove(name);
    }
    // A default first region is then 64 MiB for root and for any other user alike.
    command.env("RDMA_HEAP_INITIAL", "64M");
    Alone { command, label: String::new() }
}

impl Alone {
    /// Sets `RDMA_HEAP_<name>`.
    pub fn set(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.label += &format!("{name}={:?} ", value.as_ref());
        self.command.env(format!("RDMA_HEAP_{name}"), value);
        self
    }

    /// Sets a variable that is not the heap's.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn in_folder(mut self, folder: &std::path::Path) -> Self {
        self.command.current_dir(folder);
        self
    }

    /// Leaves the size of the first region to the heap.
    pub fn with_defaults(mut self) -> Self {
        self.command.env_remove("RDMA_HEAP_INITIAL");
        self
    }

    /// As a user who may pin `bytes`. Root gives up its exemption from the limit.
    pub fn with_memlock(self, bytes: u64) -> Self {
        const CAP_IPC_LOCK: usize = 14;
        // SAFETY: the first call reads one `rlimit`, and the second takes no pointer.
        self.before(move || unsafe {
            assert_eq!(
                libc::setrlimit(libc::RLIMIT_MEMLOCK, &libc::rlimit { rlim_cur: bytes, rlim_max: bytes }),
                0
            );
            libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK);
        })
    }

    /// Tells apart two runs of one test that have the same variables.
    pub fn case(mut self, case: impl std::fmt::Debug) -> Self {
        self.label += &format!("{case:?} ");
        self
    }

    /// Runs `prepare` in the new process before the heap exists. It may only make system calls.
    pub fn before(mut self, prepare: impl Fn() + Send + Sync + 'static) -> Self {
        let prepare = move || {
            prepare();
            Ok(())
        };
        // SAFETY: the callers make only system calls.
        unsafe { self.command.pre_exec(prepare) };
        self
    }

    /// Returns what the process wrote to standard error. In that process, it runs `body` and exits,
    /// or returns `None` if this is not the run that the process is for.
    pub fn run(mut self, body: impl FnOnce()) -> Option<String> {
        const MARK: &str = "the body ran to its end";
        if let Ok(wanted) = std::env::var("TEST_RUN") {
            if wanted == self.label {
                // The harness's thread allocates a little after starting this one, which would be counted.
                let sleeps = || std::fs::read_to_string("/proc/self/stat").unwrap().contains(") S ");
                eventually("the harness waits", || sleeps() && sleeps());
                body();
                println!("{MARK}");
                std::process::exit(0);
            }
            return None;
        }
        let output = self.command.env("TEST_RUN", &self.label).output().unwrap();
        let (out, errors) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(
            output.status.success() && out.contains(MARK),
            "{}{}\n{out}{errors}",
            self.label,
            output.status
        );
        print!("{out}");
        Some(errors.into())
    }

    /// As [`run`](Self::run), for a process that must abort, in `body` or as it exits. It leaves no core file.
    pub fn run_to_abort(self, body: impl FnOnce()) -> Option<String> {
        if std::env::var_os("TEST_RUN").is_some() {
            return self.run(body);
        }
        let none = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: reads one `rlimit`.
        let mut run = self.before(move || _ = unsafe { libc::setrlimit(libc::RLIMIT_CORE, &none) });
        let output = run.command.env("TEST_RUN", &run.label).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{}{}\n{errors}", run.label, output.status);
        Some(errors.into())
    }

    /// Also expects the heap to have said exactly one thing, with all these words in it.
    pub fn run_saying(self, words: &[&str], body: impl FnOnce()) {
        if let Some(errors) = self.run(body) {
            assert_eq!(errors.lines().count(), 1, "{errors}");
            assert_mentions(&errors, words);
        }
    }
}

#[track_caller]
pub fn assert_mentions(text: &dyn std::fmt::Display, words: &[&str]) {
    let text = text.to_string();
    words.iter().for_each(|word| assert!(text.contains(word), "{word:?} is not in: {text}"));
}

/// The number in a line of `/proc/self/status`, in bytes if it is in kB.
pub fn status(label: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let text = status.lines().find_map(|line| line.strip_prefix(label)).unwrap_or("0").trim();
    text.strip_suffix(" kB")
        .map_or_else(|| text.parse().unwrap(), |number| number.parse::<usize>().unwrap() * KIB)
}

/// The kernel's count of this process's anonymous memory.
pub fn resident() -> usize {
    status("RssAnon:") + status("HugetlbPages:")
}

pub fn mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

/// Waits for something that must happen, however loaded the machine is.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "never happened: {what}\n{}", rdma_heap::stats());
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Runs `body` in a forked child, and returns its wait status: 0 if `body` returned.
pub fn in_fork(body: impl FnOnce()) -> i32 {
    // SAFETY: the child runs `body` and exits, and the parent waits for it.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(60);
            libc::_exit(std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err().into());
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
        status
    }
}

/// Runs `body` in a forked child that the kernel kills at its first system call.
#[track_caller]
pub fn assert_no_system_call<T>(prepare: impl FnOnce() -> T, body: impl FnOnce(&T)) {
    let status = in_fork(|| {
        let prepared = prepare();
        seccomp::filter(libc::SYS_exit_group, None, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_KILL_PROCESS);
        body(&prepared);
        std::mem::forget(prepared);
    });
    assert_eq!(status, 0, "{} is SIGSYS", libc::SIGSYS);
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        (mixed ^ mixed >> 31) as usize % bound
    }

    /// From 1 to `2^bits`, with each power of two as likely as the next.
    pub fn size(&mut self, bits: usize) -> usize {
        let bound = 2 << self.below(bits);
        1 + self.below(bound)
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last + 1)));
    }
}

/// For [`Alone::before`]: as under `ulimit -v`.
pub fn with_512_mib_of_addresses() {
    limit_addresses(512 * MIB);
}

pub fn limit_addresses(bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as u64, rlim_max: bytes as u64 };
    // SAFETY: reads one `rlimit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}
