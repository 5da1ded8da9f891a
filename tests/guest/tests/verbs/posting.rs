//! Every operation of `QueuePairExt`, and the `ibverbs` domain under it.

use rdma_heap::ibverbs::{QueuePairExt, raw_pd};
use rdma_heap::{Access, Descriptor, ErrorKind, ExposedAttachment, RemoteKey};
use rdma_heap_guest_tests::kernel::Change;
use rdma_heap_guest_tests::{Loopback, Port, Rig, assert_denied, fresh, is_pattern, pattern, port};
use rdma_heap_test_support::{assert_error, eventually};

use crate::preallocated;

fn exposed() -> (Loopback, ExposedAttachment) {
    let (port, access) = (port("rxe0"), Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
    // SAFETY: the only peer is the test, which touches only what it has set aside.
    let nic = unsafe { rdma_heap::attach_exposed(port.verbs().unwrap(), access) }.unwrap();
    (port.loopback().unwrap(), nic)
}

#[test]
fn rdma_writes_and_reads_reach_an_exposed_heap() {
    preallocated("8M").run(|| {
        let (wire, nic) = exposed();
        let (message, mut target, mut copy) = (pattern(1, 70_000), vec![0u8; 70_000], vec![0u8; 70_000]);
        let remote = nic.descriptor_mut(&mut target).unwrap();
        // SAFETY: all three are bytes, and nothing else is using them.
        unsafe {
            wire.write(nic.locate(&message).unwrap(), remote).unwrap();
            wire.read(nic.locate_mut(&mut copy).unwrap(), remote).unwrap();
        }
        assert!(is_pattern(1, &target) && is_pattern(1, &copy));
    });
}

#[test]
fn a_heap_that_is_not_exposed_refuses_peers() {
    preallocated("8M").run(|| {
        let Rig { nic, port, .. } = Rig::new("rxe0");
        let (mut secret, mut other) = (pattern(1, 64), vec![0u8; 64]);
        let sink = nic.locate_mut(&mut secret).unwrap();
        let remote = sink.key().describe(sink.addr(), 64);
        // SAFETY: both are bytes, and nothing else is using them.
        unsafe {
            assert_denied(port.loopback().unwrap().write(nic.locate(&other).unwrap(), remote));
            assert_denied(port.loopback().unwrap().read(nic.locate_mut(&mut other).unwrap(), remote));
        }
        assert!(is_pattern(1, &secret) && other == [0; 64]);
    });
}

#[test]
fn atomics_change_the_word_and_give_its_old_value() {
    preallocated("8M").run(|| {
        let (wire, nic) = exposed();
        let (mut word, mut old) = (Box::new([40u64]), Box::new([0u64]));
        let remote = nic.descriptor_mut(&mut word[..]).unwrap();
        // With no value to expect, it is an addition.
        for (expected, operand, before, after) in
            [(None, 2, 40, 42), (Some(41), 7, 42, 42), (Some(42), 7, 42, 7)]
        {
            let sink = nic.locate_mut(&mut old[..]).unwrap();
            // SAFETY: both words are left alone until the completion.
            unsafe {
                match expected {
                    None => wire.near.fetch_add(sink, remote, operand, 9).unwrap(),
                    Some(expected) => wire.near.compare_swap(sink, remote, expected, operand, 9).unwrap(),
                }
            }
            assert_eq!(wire.near.wait().unwrap().wr_id(), 9);
            assert_eq!((old[0], word[0]), (before, after));
        }
    });
}

#[test]
fn a_request_that_cannot_work_is_refused_and_the_connection_lives() {
    preallocated("8M").run(|| {
        let (wire, nic) = exposed();
        let (near, mut words) = (&wire.near, vec![0u64; 4]);
        let remote = nic.descriptor(&words[..2]).unwrap();
        let askew = Descriptor { address: remote.address + 1, ..remote };
        let invalid = |result, phrase| assert_error(result, ErrorKind::InvalidInput, &[phrase]);
        // SAFETY: none of them is posted.
        unsafe {
            invalid(near.rdma_write(nic.locate(&words).unwrap(), remote, 0), "32 bytes");
            invalid(near.rdma_read(nic.locate_mut(&mut words).unwrap(), remote, 0), "only 16");
            invalid(near.fetch_add(nic.locate_mut(&mut words).unwrap(), remote, 1, 0), "given 32");
            invalid(
                near.compare_swap(nic.locate_mut(&mut words[..1]).unwrap(), askew, 0, 1, 0),
                "multiple of 8",
            );
        }
        let (message, mut received) = (pattern(1, 100), vec![0u8; 100]);
        // SAFETY: both are bytes, and nothing else is using them.
        unsafe { wire.send(nic.locate(&message).unwrap(), nic.locate_mut(&mut received).unwrap()) }.unwrap();
        assert_eq!(received, message);

        // SAFETY: they are empty.
        let full = (0..10_000)
            .try_for_each(|id| unsafe { near.receive(nic.locate_mut::<u8>(&mut []).unwrap(), id) });
        assert_error(full, ErrorKind::Device, &["full"]);
    });
}

#[test]
fn a_raw_domain_comes_only_with_its_own_context() {
    fresh().run(|| {
        let (ours, other) = (port("rxe0").domain, port("rxe1").domain);
        assert_eq!(raw_pd(ours.context(), ours.pd()).unwrap(), ours.verbs().unwrap().raw_pd());
        assert_error(raw_pd(other.context(), ours.pd()), ErrorKind::InvalidInput, &["another context"]);
    });
}

#[test]
fn a_gid_after_holes_in_the_table_carries_traffic() {
    // Each address takes the next index. Removing all but the last leaves the table as a container sees it.
    let _holes = Change::shell(
        "ip link add holes0 type veth peer name holes1; ip link set holes0 up; ip link set holes1 up
         rdma link add holes type rxe netdev holes0
         gids=/sys/class/infiniband/holes/ports/1/gids
         for i in 1 2 3 4 5; do
             ip address add 198.51.100.$i/32 dev holes0; until grep -q 640$i $gids/$i; do sleep 0.1; done
         done
         for i in 1 2 3 4; do ip address del 198.51.100.$i/32 dev holes0; done",
        "rdma link delete holes; ip link delete holes0",
    );
    preallocated("8M").run(|| {
        eventually("the holes are there", || port("holes").route.port.gids.len() == 2);
        let rig = Rig::new("holes");
        assert_eq!(rig.port.route.gid.to_string(), "5 (RoCE v2, 198.51.100.5)");
        rig.carry(1, 5000);
        let error = Port::open(Some("holes"), Some(3)).err().unwrap().to_string();
        assert!(
            error.contains("no GID at index 3") && error.contains("5 (RoCE v2, 198.51.100.5)"),
            "{error}"
        );
    });
}
