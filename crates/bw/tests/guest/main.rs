//! `doctor` and `bw` against a real kernel and device. `scripts/checks/cli` builds both executables, and
//! runs these one at a time in the guest. Anywhere else they fail.

mod bw;
mod doctor;

use std::path::Path;
use std::process::{Child, Command, Stdio};

use rdma_heap_guest_tests::kernel;
use serde_json::Value;

/// Put before a command, to run it as an ordinary user.
const AS_USER: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

/// Starts a shell line whose last command is `exec`ed, in the folder of the two executables.
fn start(line: &str) -> Child {
    kernel::assert_in_guest();
    let folder = Path::new(env!("CARGO_BIN_EXE_rdma-heap-bw")).parent().unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-ec", line]).current_dir(folder).env("RDMA_HEAP_INITIAL", "2M");
    shell.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// The JSON that it printed, which must agree with its exit status.
#[track_caller]
fn finish(child: Child) -> Value {
    let output = child.wait_with_output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(output.status.code(), Some((report["ok"] != true).into()), "{output:?}");
    report
}

#[track_caller]
fn assert_has(value: &Value, phrases: &[&str]) {
    phrases
        .iter()
        .for_each(|phrase| assert!(value.to_string().contains(phrase), "no {phrase:?} in {value:#}"));
}
