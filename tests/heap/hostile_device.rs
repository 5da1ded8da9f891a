//! Devices that fail, panic, lie, or call back into the heap.

use std::hint::black_box;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Device, ErrorKind, attach, stats, trim};
use rdma_heap_test_support::*;

/// Runs a closure in `register` (with `true`) and in `deregister`.
struct Meddler<F>(F);

impl<F: Fn(bool) + Send + Sync + 'static> Device for Meddler<F> {
    type Key = usize;
    type Registration = ();

    fn name(&self) -> &str {
        "meddler"
    }

    fn identity(&self) -> Option<u128> {
        Some(1)
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, _: Access) -> io::Result<(usize, ())> {
        (self.0)(true);
        Ok((memory.addr().get(), ()))
    }

    unsafe fn deregister(&self, (): ()) -> io::Result<()> {
        (self.0)(false);
        Ok(())
    }
}

#[test]
fn a_device_may_allocate_and_free_while_threads_grow_the_heap() {
    alone().set("INITIAL", "2M").run(|| {
        let nic =
            attach(Meddler(|_| drop(black_box((vec![0u8; 9 * MIB], vec![vec![0u8; 100]; 5000]))))).unwrap();
        std::thread::scope(|scope| {
            for mut random in (0..4).map(Random) {
                let nic = &nic;
                scope.spawn(move || {
                    for _ in 0..100 {
                        let block = vec![0u8; random.size(24)];
                        assert!(nic.locate(&block).unwrap().key() <= block.as_ptr().addr());
                        drop((block, Arena::builder().reserve(3 * MIB).build().unwrap()));
                        trim();
                    }
                });
            }
        });
    });
}

#[test]
fn a_device_that_calls_back_for_a_registration_gets_an_error_and_no_deadlock() {
    alone().run(|| {
        let other = std::sync::Mutex::new(Some((
            attach(TestDevice::new()).unwrap(),
            Arena::builder().reserve(MIB).build().unwrap(),
        )));
        let meddle = move |_| {
            assert_mentions(&attach(TestDevice::new()).unwrap_err(), &["called back"]);
            trim();
            drop((stats(), other.lock().unwrap().take()));
            assert_eq!(in_fork(|| drop(black_box(vec![1u8; MIB]))), 0);
        };
        drop(attach(Meddler(meddle)).unwrap());
        assert!(stats().devices.is_empty() && stats().arenas.is_empty() && stats().registrations == 0);
    });
}

#[test]
fn a_panic_in_register_leaves_the_heap_usable() {
    static ARMED: AtomicBool = AtomicBool::new(false);
    alone().run(|| {
        let nic = attach(Meddler(|_| assert!(!ARMED.swap(false, Relaxed), "planned"))).unwrap();
        let large = vec![0u8; 100 * MIB];
        ARMED.store(true, Relaxed);
        assert!(catch_unwind(AssertUnwindSafe(|| nic.locate(&large).is_ok())).is_err());
        assert!(nic.locate(&large).is_ok());
    });
}

#[test]
fn a_panic_in_deregister_keeps_the_pages_and_upkeep_goes_on() {
    static ARMED: AtomicBool = AtomicBool::new(true);
    alone().run(|| {
        let nic =
            attach(Meddler(|registering| assert!(registering || !ARMED.swap(false, Relaxed), "planned")))
                .unwrap();
        let address = nic.locate(&vec![7u8; 100 * MIB]).unwrap().as_ptr();
        eventually("upkeep tries", || !ARMED.load(Relaxed));
        nic.locate(&vec![1u8; 100 * MIB]).unwrap();
        eventually("upkeep releases the next", || stats().registrations == 2);
        // SAFETY: the device may still reach it, so it must still be there.
        assert_eq!(unsafe { address.read_volatile() }, 7);
    });
}

#[test]
fn a_failed_deregistration_is_reported_and_its_pages_are_never_dropped() {
    alone().set("UPKEEP", "0").run_saying(&["refused to deregister 100 MiB", "stays pinned"], || {
        let nic = attach(TestDevice::new()).unwrap();
        let address = nic.locate(&vec![7u8; 100 * MIB]).unwrap().as_ptr();
        nic.device().fail_deregistrations(2, libc::EBUSY);
        trim();
        trim();
        // SAFETY: the device may still reach it, so it must still be there.
        assert_eq!(unsafe { address.read_volatile() }, 7);
        assert_eq!(nic.detach().unwrap_err().raw_os_error(), Some(libc::EBUSY));
    });
}

#[test]
fn a_failed_registration_leaks_nothing_and_can_be_tried_again() {
    alone().run(|| {
        let _arena = Arena::builder().reserve(100 * MIB).build().unwrap();
        let tight = TestDevice::new().with_max_bytes(80 * MIB);
        assert!(attach(tight.clone()).is_err());
        assert!(tight.registrations() == 1 && tight.live().is_empty() && stats().devices.is_empty());

        let (nic, large) = (attach(TestDevice::new()).unwrap(), vec![0u8; 100 * MIB]);
        nic.device().fail_registrations(1, libc::EIO);
        let error = nic.locate(&large).unwrap_err();
        assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::Device, Some(libc::EIO)));
        nic.device().check_source(&nic.locate(&large).unwrap()).unwrap();
    });
}

#[test]
fn one_identity_shares_registrations_but_never_across_types() {
    alone().run(|| {
        let quiet = |_| ();
        let same = [attach(Meddler(quiet)).unwrap(), attach(Meddler(quiet)).unwrap()];
        assert_eq!(stats().registrations, 1);
        let other_type = attach(Meddler(|_| ())).unwrap();
        assert_eq!(stats().registrations, 2);
        drop((same, other_type));
        assert_eq!(stats().registrations, 0);
    });
}

#[test]
fn a_forgotten_attachment_keeps_working_for_upkeep() {
    alone().run(|| {
        let device = TestDevice::new();
        let nic = attach(device.clone()).unwrap();
        nic.locate(&vec![0u8; 100 * MIB]).unwrap();
        std::mem::forget(nic);
        eventually("the empty region goes", || device.live().len() == 1);
    });
}
