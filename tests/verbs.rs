//! What `Verbs` does on any machine. The tests that need a device are in crates/guest-tests.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use rdma_heap::{ErrorKind, RdmaHeap, Verbs};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

#[test]
fn a_device_that_is_not_there_is_an_error_and_allocation_goes_on() {
    let error = Verbs::open("no such device").and_then(rdma_heap::attach).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::NoLibrary | ErrorKind::NoDevice), "{error}");
    assert!(vec![1u8; 1 << 20].iter().all(|&byte| byte == 1));
}

#[test]
fn a_library_that_cannot_be_loaded_is_named_with_the_fix() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("broken-libibverbs");
    // The loader reads its path only as a process starts, so the test runs itself again.
    if env::var_os("LD_LIBRARY_PATH").is_some_and(|path| path == folder) {
        let error = Verbs::open_default().unwrap_err();
        return println!("{:?}: {error}", error.kind());
    }
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("libibverbs.so.1"), "").unwrap();
    let mut again = Command::new(env::current_exe().unwrap());
    again.args(["a_library_that_cannot_be_loaded", "--nocapture"]).env("LD_LIBRARY_PATH", folder);
    let said = String::from_utf8(again.output().unwrap().stdout).unwrap();
    for phrase in ["NoLibrary", "broken-libibverbs/libibverbs.so.1", "apt install libibverbs1"] {
        assert!(said.contains(phrase), "{phrase:?} is not in: {said}");
    }
}
