//! Grants on Soft-RoCE, by registration and by window, with a peer's real transfers and the kernel's counts.

use std::collections::HashSet;

use rdma_heap::{Access, Descriptor, Device, Error, ErrorKind, RdmaHeap, RegistrationCache, Verbs};
use rdma_heap_guest_tests::{Result, Rig, assert_denied, fresh, in_child, is_pattern, kernel, pattern, port};
use rdma_heap_test_support::{Fresh, MIB, assert_error};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const READ: Access = Access::REMOTE_READ;
const WRITE: Access = Access::REMOTE_WRITE;

fn small_heap() -> Fresh {
    fresh().set("INITIAL", "4M")
}

fn windows(device: Verbs) -> std::result::Result<Verbs, Error> {
    // SAFETY: the only peer is the test, which writes nothing outside a window.
    unsafe { device.with_unbounded_memory_windows() }
}

fn both_ways(body: impl Fn(&Rig, bool)) {
    small_heap().run(|| {
        body(&Rig::new("rxe0"), false);
        body(&Rig::with("rxe0", windows), true);
    });
}

/// Reads over a new connection, since a refusal ends one.
fn read(rig: &Rig, remote: Descriptor) -> Result<Vec<u8>> {
    let mut bytes = vec![0; remote.length as usize];
    // SAFETY: they are bytes.
    unsafe { rig.port.loopback()?.read(rig.nic.locate_mut(&mut bytes)?, remote) }?;
    Ok(bytes)
}

fn write(rig: &Rig, remote: Descriptor, seed: u64) -> Result {
    let bytes = pattern(seed, remote.length as usize);
    // SAFETY: a key that allows it is a grant's, whose bytes nothing else is using.
    unsafe { rig.port.loopback()?.write(rig.nic.locate(&bytes)?, remote) }
}

#[test]
fn a_peer_is_refused_without_the_right_and_after_a_revoke_or_a_drop() {
    both_ways(|rig, by_window| {
        let readable = rig.nic.grant(pattern(1, 5000), READ).unwrap();
        let writable = rig.nic.grant(vec![0u8; 5000], WRITE).unwrap();
        assert_eq!([readable.is_window(), writable.is_window()], [by_window; 2]);
        let (from, to) = (readable.descriptor(), writable.descriptor());

        assert_denied(write(rig, from, 2));
        assert!(is_pattern(1, &read(rig, from).unwrap()));
        write(rig, to, 3).unwrap();
        assert_denied(read(rig, to).map(drop));

        drop(readable);
        let written = writable.revoke().unwrap();
        assert_denied(read(rig, from).map(drop));
        assert_denied(write(rig, to, 4));
        assert!(is_pattern(3, &written));
    });
}

#[test]
fn atomics_need_their_own_right() {
    use rdma_heap::ibverbs::QueuePairExt;
    both_ways(|rig, _| {
        let mut counter = vec![40u64];
        for (access, after) in [(READ | WRITE, 40), (Access::REMOTE_ATOMIC, 42)] {
            let (grant, wire) = (rig.nic.grant(counter, access).unwrap(), rig.port.loopback().unwrap());
            let mut old = vec![0u64];
            // SAFETY: `old` outlives the wait.
            unsafe { wire.near.fetch_add(rig.nic.locate_mut(&mut old).unwrap(), grant.descriptor(), 2, 0) }
                .unwrap();
            assert_eq!(wire.near.wait().is_ok(), after == 42);
            counter = grant.revoke().unwrap();
            assert_eq!(counter, [after]);
        }
    });
}

#[test]
fn by_registration_a_peer_is_refused_one_byte_outside() {
    small_heap().run(|| {
        let rig = Rig::new("rxe0");
        let grant = rig.nic.grant(pattern(1, 1001), READ | WRITE).unwrap();
        let whole = grant.descriptor();
        let (first, end) = (whole.address, whole.address + whole.length);
        for (address, length) in [(first - 1, 1), (end, 1), (end - 1, 2)] {
            assert_denied(read(&rig, Descriptor { address, length, ..whole }).map(drop));
            assert_denied(write(&rig, Descriptor { address, length, ..whole }, 2));
        }
        assert!(is_pattern(1, &read(&rig, whole).unwrap()));
    });
}

#[test]
fn soft_roce_fails_the_self_test_for_the_fault_that_it_has() {
    small_heap().run(|| {
        let refused = port("rxe0").verbs().unwrap().with_memory_windows();
        assert_error(
            refused,
            ErrorKind::Unsupported,
            &["rxe0", "self-test", "bounds", "Leave the option out"],
        );
        assert_eq!(kernel::pinned(), 0);

        let rig = Rig::with("rxe0", windows);
        let grant = rig.nic.grant(pattern(1, 1001), READ).unwrap();
        read(&rig, Descriptor { length: 1002, ..grant.descriptor() }).expect("Soft-RoCE now enforces bounds");
    });
}

#[test]
fn a_thousand_grants_by_window_register_nothing_and_repeat_no_key() {
    small_heap().run(|| {
        let rig = Rig::with("rxe0", windows);
        let (registrations, pinned) = (kernel::registrations(), kernel::pinned());
        let (mut keys, mut buffer, mut first) = (HashSet::new(), pattern(1, 4096), None);
        for turn in 0..1000 {
            let grant = rig.nic.grant(buffer, READ).unwrap();
            assert!(keys.insert(grant.descriptor().rkey), "grant {turn} has an old key");
            let first = *first.get_or_insert(grant.descriptor());
            // One window, used on and on, would have its first key again at these turns.
            if [128, 256].contains(&turn) {
                assert!(is_pattern(1, &read(&rig, grant.descriptor()).unwrap()));
                assert_denied(read(&rig, first).map(drop));
            }
            buffer = grant.revoke().unwrap();
        }
        assert_eq!((kernel::registrations(), kernel::pinned()), (registrations, pinned));
    });
}

#[test]
fn windows_of_several_threads_each_open_their_own_buffer() {
    small_heap().run(|| {
        let rig = Rig::with("rxe0", windows);
        let grant_many = |nic: &rdma_heap::Attachment, seed: u64| {
            let grant = |seed| (seed, nic.grant(pattern(seed, 100), READ).unwrap());
            (seed..seed + 20).map(grant).filter(|(seed, _)| seed % 4 == 0).collect::<Vec<_>>()
        };
        let nic = &rig.nic;
        let kept = std::thread::scope(|scope| {
            [0, 20, 40].map(|seed| scope.spawn(move || grant_many(nic, seed))).map(|it| it.join().unwrap())
        });
        for (seed, grant) in kept.iter().flatten() {
            assert!(grant.is_window() && is_pattern(*seed, &read(&rig, grant.descriptor()).unwrap()));
        }
    });
}

#[test]
fn a_bind_that_fails_spoils_neither_an_open_window_nor_the_next() {
    small_heap().run(|| {
        let rig = Rig::with("rxe0", windows);
        let open = rig.nic.grant(pattern(1, 100), READ).unwrap();
        let key = rig.nic.locate(open.get().unwrap()).unwrap().key();
        // SAFETY: the key does not cover these bytes, so the device refuses, and they are no secret anyway.
        let refused = unsafe { rig.nic.device().open_window(key, b"not the heap's"[..].into(), READ) };
        assert!(refused.unwrap_err().to_string().contains("the bind completed with"));

        let (remote, next) = (open.descriptor(), rig.nic.grant(pattern(2, 100), READ).unwrap());
        assert!(next.is_window() && is_pattern(2, &read(&rig, next.descriptor()).unwrap()));
        assert!(is_pattern(1, &read(&rig, remote).unwrap()));
        open.revoke().unwrap();
        assert_denied(read(&rig, remote).map(drop));
    });
}

#[test]
fn closed_windows_keep_neither_memory_nor_the_domain() {
    small_heap().run(|| {
        let objects = || {
            let listed =
                std::process::Command::new("rdma").args(["resource", "show", "rxe1"]).output().unwrap();
            assert!(listed.status.success() && !listed.stdout.is_empty());
            String::from_utf8(listed.stdout).unwrap()
        };
        let before = objects();
        let nic = rdma_heap::attach(windows(Verbs::open("rxe1").unwrap()).unwrap()).unwrap();
        let grant = nic.grant(vec![0u8; 24 * MIB], WRITE).unwrap();
        assert!(grant.is_window() && kernel::pinned() >= 28 * MIB && objects() != before);
        drop(grant);
        rdma_heap::trim();
        assert_eq!(kernel::pinned(), 4 * MIB);
        nic.detach().unwrap();
        assert_eq!((kernel::pinned(), objects()), (0, before));
    });
}

#[test]
fn read_only_memory_can_still_be_registered_on_a_device_with_windows() {
    small_heap().run(|| {
        let rig = Rig::with("rxe0", windows);
        let mapping = memmap2::MmapMut::map_anon(100).unwrap().make_read_only().unwrap();
        drop(RegistrationCache::new(&rig.nic).unwrap().register(&mapping).unwrap());
        let grant = rig.nic.grant(mapping, READ).unwrap();
        assert!(!grant.is_window() && read(&rig, grant.descriptor()).unwrap() == [0; 100]);
    });
}

#[test]
fn a_key_works_from_every_connection_of_its_domain_and_from_no_other_domain() {
    both_ways(|rig, _| {
        let grant = rig.nic.grant(pattern(1, 100), READ).unwrap();
        (0..2).for_each(|_| assert!(is_pattern(1, &read(rig, grant.descriptor()).unwrap())));
        assert_denied(read(&Rig::new("rxe0"), grant.descriptor()).map(drop));
    });
}

#[test]
fn a_forked_child_that_drops_everything_leaves_its_parents_grant_open() {
    both_ways(|rig, _| {
        let mut grant = Some(rig.nic.grant(pattern(1, 100), READ).unwrap());
        let mut device = Some(windows(rig.port.verbs().unwrap()).unwrap());
        in_child(|| {
            drop(grant.take());
            assert_error(device.take().unwrap().with_memory_windows(), ErrorKind::Forked, &[]);
        });
        let grant = grant.unwrap();
        assert!(is_pattern(1, &read(rig, grant.descriptor()).unwrap()));
        grant.revoke().unwrap();
        let nic = rdma_heap::attach(device.unwrap()).unwrap();
        assert!(nic.grant(vec![0u8; 8], READ).unwrap().is_window());
    });
}

#[test]
fn at_the_memlock_limit_idle_registrations_make_way_and_then_the_error_names_it() {
    small_heap().user(16 * MIB).run(|| {
        let rig = Rig::new("rxe0");
        let second = vec![0u8; 8 * MIB];
        rig.nic.locate(&vec![0u8; 8 * MIB]).unwrap();
        let _granted = rig.nic.grant(second, WRITE).unwrap();
        let refused = rig.nic.grant(vec![0u8; 8 * MIB], WRITE).map_err(Error::from);
        assert_error(refused, ErrorKind::Memlock, &["8 MiB", "ulimit"]);
    });
}
