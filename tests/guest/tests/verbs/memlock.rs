//! An ordinary user, whose pinned memory is limited, and a device whose registrations are.

use std::io;
use std::ptr::NonNull;

use rdma_heap::{Access, Device, ErrorKind, Keys, Limits, Verbs};
use rdma_heap_guest_tests::{Rig, fresh, is_pattern, kernel, pattern};
use rdma_heap_test_support::{MIB, assert_error};

use crate::preallocated;

#[test]
fn too_low_a_limit_gives_the_numbers_and_every_fix() {
    preallocated("64M").user(8 * MIB).run(|| {
        let attached = rdma_heap::attach(Verbs::open_best().unwrap());
        let numbers = ["rxe0", "pin 64 MiB", "0 bytes pinned", "limit is 8 MiB", "hard limit: 8 MiB"];
        let fixes = ["ulimit -l", "LimitMEMLOCK", "--ulimit memlock", "PropagateResourceLimitsExcept"];
        assert_error(attached, ErrorKind::Memlock, &[&numbers[..], &fixes].concat());
        assert_eq!(kernel::pinned(), 0);
        assert!(is_pattern(1, &pattern(1, 16 * MIB)));
    });
}

#[test]
fn below_the_least_region_no_setting_is_offered() {
    fresh().user(MIB).run(|| {
        let text = rdma_heap::attach(Verbs::open_best().unwrap()).unwrap_err().to_string();
        assert!(text.contains("No setting helps") && !text.contains("RDMA_HEAP_"), "{text}");
    });
}

#[test]
fn a_small_program_works_under_the_default_limit_and_survives_passing_it() {
    fresh().user(8 * MIB).run(|| {
        let rig = Rig::new("rxe0");
        rig.carry(1, 100_000);
        rig.carry(2, MIB);
        let large = vec![1u8; 16 * MIB];
        assert_error(rig.nic.locate(&large), ErrorKind::Memlock, &["limit is 8 MiB"]);
        rig.carry(3, 100_000);
    });
}

#[test]
fn a_second_device_that_does_not_fit_says_why_and_leaks_nothing() {
    preallocated("64M").user(100 * MIB).run(|| {
        let rig = Rig::new("rxe0");
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let second = rdma_heap::attach(Verbs::open("rxe1").unwrap());
        assert_error(second, ErrorKind::Memlock, &["rxe1", "64 MiB pinned", "100 MiB", "Each device counts"]);
        assert_eq!((kernel::pinned(), descriptors()), (64 * MIB, before));
        rig.carry(1, 100_000);
    });
}

/// Soft-RoCE takes 1 GiB at once, which is slow to reach here, so this claims less for it.
struct Small(Verbs);

impl Device for Small {
    type Key = Keys;
    type Registration = <Verbs as Device>::Registration;

    fn name(&self) -> &str {
        self.0.name()
    }

    fn limits(&self) -> Limits {
        let mut limits = self.0.limits();
        limits.max_len = 32 * MIB;
        limits
    }

    unsafe fn register(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Keys, Self::Registration)> {
        // SAFETY: the inner device needs mapped memory to which `access` may be granted, and so does this one.
        unsafe { self.0.register(memory, access) }
    }

    unsafe fn deregister(&self, registration: Self::Registration) -> io::Result<()> {
        // SAFETY: the registration came from our `register`, and so from the inner device.
        unsafe { self.0.deregister(registration) }
    }
}

#[test]
fn a_first_region_too_long_for_the_device_is_registered_whole_in_pieces() {
    preallocated("64M").run(|| {
        let before = kernel::registrations();
        let _nic = rdma_heap::attach(Small(Verbs::open_best().unwrap())).unwrap();
        assert_eq!((kernel::registrations() - before, kernel::pinned()), (2, 64 * MIB));
    });
}
