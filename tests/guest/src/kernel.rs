//! The guest kernel's own counts, which no bug of ours can fake, and its settings.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rdma_heap_test_support::is_fresh;

/// These tests change the kernel's settings, which must never happen on a real machine.
pub fn assert_in_guest() {
    assert!(
        std::env::var_os("RDMA_VM").is_some(),
        "this test runs only in the guest: use scripts/checks/guest"
    );
}

/// How many times any process has asked Soft-RoCE to register memory. Compare two readings.
pub fn registrations() -> u64 {
    calls("rxe_reg_user_mr")
}

/// How many registrations any process has undone, if only by exiting. Compare two readings.
pub fn deregistrations() -> u64 {
    calls("rxe_dereg_mr")
}

fn calls(function: &str) -> u64 {
    start_counting();
    let profile = fs::read_to_string("/sys/kernel/tracing/kprobe_profile").unwrap();
    let line = profile.lines().find_map(|line| line.trim().strip_prefix(function)).expect("a probe");
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Sets the probes, once in the guest's life, and lets an ordinary user read them.
pub(crate) fn start_counting() {
    assert_in_guest();
    let tracing = Path::new("/sys/kernel/tracing");
    if tracing.join("events/verbs").exists() {
        return;
    }
    let mut probes = fs::File::options().append(true).open(tracing.join("kprobe_events")).unwrap();
    probes
        .write_all(b"p:verbs/rxe_reg_user_mr rxe_reg_user_mr\np:verbs/rxe_dereg_mr rxe_dereg_mr\n")
        .unwrap();
    fs::write(tracing.join("events/verbs/enable"), "1").unwrap();
    for path in ["", "events", "kprobe_profile"] {
        fs::set_permissions(tracing.join(path), Permissions::from_mode(0o755)).unwrap();
    }
}

/// The bytes that this process has pinned.
pub fn pinned() -> usize {
    bytes("/proc/self/status", "VmPin:")
}

/// The bytes on a line such as `VmRSS:  2048 kB`.
pub fn bytes(path: &str, label: &str) -> usize {
    let text = fs::read_to_string(path).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(label)).expect(label);
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

/// A change to the guest, undone when this is dropped.
///
/// A [`fresh`](crate::fresh) process runs its test from the top. There a change does nothing, since
/// the first process has made it.
#[must_use]
pub struct Change(Option<Box<dyn FnOnce()>>);

impl Change {
    /// Writes `value` to a file of `/proc` or `/sys`.
    pub fn write(path: &str, value: &str) -> Self {
        let path = path.to_owned();
        Self::make(|| {
            let old = fs::read_to_string(&path).unwrap();
            // A file of choices shows the one in force in brackets.
            let old = old.split(['[', ']']).nth(1).unwrap_or(&old).to_owned();
            fs::write(&path, value).unwrap_or_else(|error| panic!("writing {value} to {path}: {error}"));
            move || fs::write(path, old).unwrap()
        })
    }

    /// Runs one shell command now, and the other at the end.
    pub fn shell(change: &str, undo: &str) -> Self {
        let run = |line: &str| {
            assert!(Command::new("sh").args(["-ec", line]).status().unwrap().success(), "{line}")
        };
        let undo = undo.to_owned();
        Self::make(|| {
            run(change);
            move || run(&undo)
        })
    }

    fn make<Undo: FnOnce() + 'static>(change: impl FnOnce() -> Undo) -> Self {
        assert_in_guest();
        Self((!is_fresh()).then(|| Box::new(change()) as _))
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        if let Some(undo) = self.0.take() {
            undo();
        }
    }
}
