//! The checked mode sees what the NIC writes.

use rdma_heap::Arena;
use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap_guest_tests::{Rig, fresh};
use rdma_heap_test_support::{Fresh, MIB, assert_mentions};

const REPORT: [&str; 4] = [
    "write after free: the block of 4096 bytes",
    "from byte 0 to byte 11",
    "\"too late\"",
    "It was freed by",
];

fn checked() -> Fresh {
    fresh().set("CHECK", "1").set("INITIAL", "8M")
}

#[track_caller]
fn expect_report(body: impl FnOnce()) {
    if let Some(errors) = checked().run_to_abort(body) {
        assert_mentions(&errors, &REPORT);
    }
}

/// Frees a buffer while a receive into it is posted, and then has a message arrive.
fn receive_too_late(rig: &Rig, mut inbox: impl AsMut<[u8]>) {
    let (Rig { wire, nic, .. }, message) = (rig, b"too late now".to_vec());
    // SAFETY: this is the fault under test. The quarantine keeps the memory from any other use.
    unsafe { wire.far.receive(nic.locate_mut(inbox.as_mut()).unwrap(), 0) }.unwrap();
    drop(inbox);
    // SAFETY: the message outlives its completion.
    unsafe { wire.near.send(nic.locate(&message).unwrap(), 0) }.unwrap();
    wire.near.wait().unwrap();
    assert_eq!(wire.far.wait().unwrap().len(), message.len());
}

#[test]
fn a_receive_into_a_freed_vec_is_reported_at_exit() {
    expect_report(|| receive_too_late(&Rig::new("rxe0"), vec![0u8; 4096]));
}

#[test]
fn a_receive_into_a_freed_buffer_is_reported_before_it_is_used_again() {
    expect_report(|| {
        let (rig, arena) = (Rig::new("rxe0"), Arena::builder().limit(MIB).build().unwrap());
        receive_too_late(&rig, arena.alloc_zeroed(4096).unwrap());
        (0..256).for_each(|_| drop(arena.alloc(4096).unwrap()));
        // SAFETY: takes no pointer. It skips the look at exit.
        unsafe { libc::_exit(0) };
    });
}

#[test]
fn transfers_that_finish_first_are_not_reported() {
    checked().run(|| {
        let rig = Rig::new("rxe0");
        (0..20).for_each(|seed| rig.carry(seed, 1 << seed));
    });
}
