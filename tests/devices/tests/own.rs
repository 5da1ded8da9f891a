//! A device of the program's own that behaves as UCX does: it adds rights, and its keys vary in length.

use std::collections::BTreeMap;
use std::io;
use std::ptr::NonNull;
use std::sync::Mutex;

use rdma_heap::{Access, Arena, Descriptor, Device, ErrorKind, Limits, RemoteKey, attach, attach_lazily};
use rdma_heap_test_support::assert_error;

const ADDED: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// Each registration's packed key, by its first address.
static PACKED: Mutex<BTreeMap<usize, Vec<u8>>> = Mutex::new(BTreeMap::new());

struct Generous;

#[derive(Clone, Copy, Default)]
struct Key(usize);

impl RemoteKey for Key {
    type Rkey = Vec<u8>;

    fn describe(&self, address: u64, length: u64) -> Descriptor<Vec<u8>> {
        Descriptor { address, length, rkey: PACKED.lock().unwrap()[&self.0].clone() }
    }
}

impl Device for Generous {
    type Key = Key;
    type Registration = usize;

    fn name(&self) -> &str {
        "generous"
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::new();
        limits.added_rights = ADDED;
        limits
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Key, usize)> {
        assert!(access.contains(ADDED), "peers would get more than {access:?}");
        let start = memory.addr().get();
        PACKED.lock().unwrap().insert(start, vec![7; memory.len().min(1000)]);
        Ok((Key(start), start))
    }

    unsafe fn deregister(&self, start: usize) -> io::Result<()> {
        PACKED.lock().unwrap().remove(&start);
        Ok(())
    }
}

#[test]
fn added_rights_reach_only_memory_that_was_meant_to_have_them() {
    let phrases = ["generous gives peers", "REMOTE_WRITE", "lazily"];
    assert_error(attach(Generous), ErrorKind::Unsupported, &phrases);
    let nic = attach_lazily(Generous).unwrap();
    let private = Arena::builder().build().unwrap().alloc_zeroed(64).unwrap();
    assert_error(nic.locate(&private), ErrorKind::Unsupported, &phrases);
    assert_error(
        nic.grant(vec![0u8; 64], Access::REMOTE_READ).map_err(Into::into),
        ErrorKind::Unsupported,
        &phrases,
    );
    let exposed = |access| Arena::builder().expose(&nic, access).build()?.alloc(64);
    assert_error(exposed(Access::REMOTE_WRITE), ErrorKind::Unsupported, &phrases);

    assert_eq!(exposed(ADDED).unwrap().descriptor(&nic).unwrap().rkey, [7; 1000]);
    let grant = nic.grant(vec![0u8; 300], ADDED).unwrap();
    assert_eq!(grant.descriptor().slice(100, 100).unwrap().rkey, [7; 300]);
}
