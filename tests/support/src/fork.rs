//! Running part of a test in a forked child.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::seccomp;

/// Runs `body` in a forked child and `meanwhile` here. Returns the child's wait status: 0 if `body` returned.
///
/// The child ends without running exit handlers. Here, what `body` owns is dropped once the child has ended.
#[must_use]
pub fn run_forked(body: impl FnOnce(), meanwhile: impl FnOnce()) -> i32 {
    // SAFETY: the heap and `malloc` both work in a child, which never returns into the test harness.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "fork: {}", std::io::Error::last_os_error());
    if child == 0 {
        let has_failed = catch_unwind(AssertUnwindSafe(body)).is_err();
        // SAFETY: takes no pointer.
        unsafe { libc::_exit(has_failed.into()) };
    }
    meanwhile();
    let mut status = -1;
    // SAFETY: writes one `int`.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    status
}

/// Runs `body` in a forked child, which is killed after a minute. Returns its wait status: 0 if `body` returned.
#[must_use]
pub fn in_fork(body: impl FnOnce()) -> i32 {
    let with_deadline = || {
        // SAFETY: takes no pointer.
        unsafe { libc::alarm(60) };
        body();
    };
    run_forked(with_deadline, || ())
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
