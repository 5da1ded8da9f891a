//! What `Verbs` does on any machine. The tests that need a device are in tests/guest.

use std::fs;
use std::path::Path;

use rdma_heap::{ErrorKind, RdmaHeap, Verbs};
use rdma_heap_test_support::{Fresh, assert_error};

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
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("libibverbs.so.1"), "").unwrap();
    // The loader reads its path only as a process starts.
    Fresh::new().env("LD_LIBRARY_PATH", folder).run(|| {
        let phrases = ["broken-libibverbs/libibverbs.so.1", "apt install libibverbs1"];
        assert_error(Verbs::open_best(), ErrorKind::NoLibrary, &phrases);
    });
}
