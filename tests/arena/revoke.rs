use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Device, ErrorKind, Keys, attach, attach_lazily};
use rdma_heap_test_support::*;

fn lets_peers_in(device: &TestDevice) -> bool {
    device.live().iter().any(|live| live.access.is_remote())
}

#[test]
fn every_rkey_ends_on_every_device_and_no_other_arenas_does() {
    let nics = [attach(TestDevice::new()).unwrap(), attach_lazily(TestDevice::new()).unwrap()];
    let both = Arena::builder().expose(&nics[0], Access::REMOTE_READ).expose(&nics[1], Access::REMOTE_READ);
    let (arena, other) = (both.clone().reserve(4 * MIB).build().unwrap(), both.build().unwrap());
    let (buffers, bystander) =
        ([64, MIB, 5 * MIB, 30 * MIB].map(|len| arena.alloc(len).unwrap()), other.alloc(64).unwrap());
    let given = nics.each_ref().map(|nic| buffers.each_ref().map(|buffer| buffer.descriptor(nic).unwrap()));
    let kept = nics.each_ref().map(|nic| bystander.descriptor(nic).unwrap());
    // This one is cached, and would be handed out again with no look at the arena.
    drop(arena.alloc(64).unwrap());

    arena.revoke().unwrap();
    for ((nic, given), kept) in nics.iter().zip(given).zip(kept) {
        assert!(given.iter().all(|old| nic.device().check_remote(old, Access::REMOTE_READ).is_err()));
        nic.device().check_remote(&kept, Access::REMOTE_READ).unwrap();
        assert_eq!(buffers[0].descriptor(nic).unwrap_err().kind(), ErrorKind::Revoked);
    }
    for len in [64, MIB, 100 * MIB] {
        assert_eq!(arena.alloc(len).unwrap_err().kind(), ErrorKind::Revoked);
    }
}

#[test]
fn a_revoked_buffer_is_plain_memory_that_no_attachment_exposes_again() {
    alone().run(|| {
        let nic = attach_lazily(TestDevice::new()).unwrap();
        // SAFETY: the test device has no peers.
        let open = unsafe { rdma_heap::attach_exposed(TestDevice::new(), Access::REMOTE_WRITE) }.unwrap();
        let arena = Arena::builder().fixed(GIB, 4 * MIB).expose(&nic, Access::REMOTE_WRITE).build().unwrap();
        let upload = arena.alloc_copy(b"upload").unwrap().into_buffer().expect_err("peers can write it");
        arena.revoke().unwrap();
        assert_eq!(arena.descriptor(&nic).unwrap_err().kind(), ErrorKind::Revoked);

        let (start, source) = (upload.as_ptr().cast_const(), upload.source(&nic, ..).unwrap());
        // A second call leaves the new local key alone.
        arena.revoke().unwrap();
        nic.device().check_source(&source).unwrap();
        let mut plain = upload.into_buffer().unwrap();
        assert_eq!((&plain[..], plain.as_ptr()), (&b"upload"[..], start));
        for nic in [&nic, &open] {
            let sink = nic.locate_mut(&mut plain).unwrap();
            nic.device().check_sink(&sink).unwrap();
            let covers = |live: &&rdma_heap::testing::Registered| live.keys == sink.key();
            assert_eq!(nic.device().live().iter().find(covers).unwrap().access, Access::LOCAL_WRITE);
        }
        drop((arena, plain));
        assert!(nic.device().live().is_empty());
    });
}

#[test]
fn a_device_that_refuses_keeps_the_buffers_exposed_but_not_the_other_devices() {
    let [stubborn, willing] = [(); 2].map(|()| attach_lazily(TestDevice::new()).unwrap());
    let both =
        Arena::builder().expose(&stubborn, Access::REMOTE_WRITE).expose(&willing, Access::REMOTE_WRITE);
    let arena = both.build().unwrap();
    let buffer = arena.alloc(64).unwrap();
    stubborn.device().fail_deregistrations(1, libc::EBUSY);
    assert_eq!(arena.revoke().unwrap_err().raw_os_error(), Some(libc::EBUSY));
    assert!(lets_peers_in(stubborn.device()) && !lets_peers_in(willing.device()));
    assert_mentions(&arena.revoke().unwrap_err(), &["can still reach", "1 of its"]);
    assert!(buffer.into_buffer().is_err());
}

#[test]
fn a_child_cannot_claim_to_have_ended_its_parents_keys() {
    alone().run(|| {
        let nic = attach_lazily(TestDevice::new()).unwrap();
        let arena = Arena::builder().expose(&nic, Access::REMOTE_WRITE).build().unwrap();
        assert_eq!(in_fork(|| assert_eq!(arena.revoke().unwrap_err().kind(), ErrorKind::Forked)), 0);
    });
}

#[test]
fn no_rkey_outlives_a_revocation_that_races_with_growth() {
    for seed in 0..100 {
        let nic = attach_lazily(TestDevice::new()).unwrap();
        let arena = Arena::builder().pages(rdma_heap::Pages::Base).limit(8 * MIB);
        let arena = arena.expose(&nic, Access::REMOTE_WRITE).build().unwrap();
        let grow = |mut random: Random| {
            let mut held = Vec::new();
            loop {
                match arena.alloc(random.size(20)) {
                    Ok(buffer) => held.extend(buffer.source(&nic, ..).is_ok().then_some(buffer)),
                    Err(error) if error.kind() == ErrorKind::ArenaFull => held.clear(),
                    Err(error) => return (error.kind(), held),
                }
            }
        };
        thread::scope(|scope| {
            let threads = [0, 1000].map(|offset| scope.spawn(move || grow(Random(seed + offset))));
            thread::sleep(Duration::from_micros(seed * 30));
            arena.revoke().unwrap();
            assert!(!lets_peers_in(nic.device()));
            for (kind, held) in threads.map(|thread| thread.join().unwrap()) {
                assert_eq!(kind, ErrorKind::Revoked);
                held.iter().for_each(|it| nic.device().check_source(&it.source(&nic, ..).unwrap()).unwrap());
                assert!(!lets_peers_in(nic.device()));
            }
        });
    }
}

#[test]
fn a_revocation_waits_for_a_device_that_is_being_detached() {
    struct Slow(TestDevice, Arc<Barrier>, Arc<AtomicBool>);
    impl Device for Slow {
        type Key = Keys;
        type Registration = Keys;

        fn name(&self) -> &str {
            "slow"
        }

        unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Keys, Keys)> {
            // SAFETY: the test device touches no memory.
            unsafe { self.0.register(memory, access) }
        }

        unsafe fn deregister(&self, keys: Keys) -> io::Result<()> {
            self.1.wait();
            eventually("the revocation begins", || self.2.load(SeqCst));
            thread::sleep(Duration::from_millis(100));
            // SAFETY: the keys came from this device.
            unsafe { self.0.deregister(keys) }
        }
    }

    let (device, is_detaching, is_revoking) =
        (TestDevice::new(), Arc::new(Barrier::new(2)), Arc::<AtomicBool>::default());
    let nic = attach_lazily(Slow(device.clone(), is_detaching.clone(), is_revoking.clone())).unwrap();
    let arena = Arena::builder().expose(&nic, Access::REMOTE_WRITE).build().unwrap();
    let _buffer = arena.alloc(64).unwrap();
    let detaching = thread::spawn(|| nic.detach());
    is_detaching.wait();
    is_revoking.store(true, SeqCst);
    arena.revoke().unwrap();
    assert!(!lets_peers_in(&device));
    detaching.join().unwrap().unwrap();
}
