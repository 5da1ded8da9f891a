//! What the manual of 0.1.0 promised. No test depends on a message's wording or on how the heap is laid out.

#![allow(deprecated, reason = "a deprecated item still works")]

mod json;
mod promises;
mod variables;

use std::process::Command;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

const MIB: usize = 1 << 20;

/// Runs `test` in a process of its own, since a process has one heap and reads its variables once.
/// Returns its standard error. In that process this does not return.
fn alone(variables: &[(&str, &str)], test: impl FnOnce()) -> String {
    const PASSED: i32 = 42;
    if std::env::var_os("RELEASED_CHILD").is_some() {
        test();
        std::process::exit(PASSED);
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env_clear()
        .env("RELEASED_CHILD", "1")
        .envs(variables.iter().map(|(name, value)| (format!("RDMA_HEAP_{name}"), value)))
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(PASSED), "with {variables:?}: {errors}");
    errors
}
