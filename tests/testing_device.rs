//! The test device must catch what a NIC would, or the tests that rest on it prove nothing.

use std::io;
use std::ptr::NonNull;

use rdma_heap::testing::{Fault, TestDevice};
use rdma_heap::{Access, Descriptor, Device, Keys, Limits};

static MEMORY: [u8; 4096] = [0; _];

fn start() -> u64 {
    MEMORY.as_ptr() as u64
}

fn register(device: &TestDevice, len: usize, access: Access) -> io::Result<Keys> {
    // SAFETY: the test device never touches the memory.
    unsafe { device.register(NonNull::from(&MEMORY[..len]), access) }.map(|(keys, _)| keys)
}

fn deregister(device: &TestDevice, keys: Keys) -> io::Result<()> {
    // SAFETY: the keys are this device's.
    unsafe { device.deregister(keys) }
}

fn errno<T: std::fmt::Debug>(result: io::Result<T>) -> i32 {
    result.unwrap_err().raw_os_error().unwrap()
}

#[test]
fn one_byte_past_either_end_is_out_of_bounds() {
    let device = TestDevice::new();
    let lkey = register(&device, 100, Access::LOCAL_WRITE).unwrap().lkey;
    let check = |address, len| device.check_local(address, len, lkey, Access::LOCAL_WRITE);
    assert_eq!([check(start(), 100), check(start() + 99, 1), check(0, 0)], [Ok(()); 3]);
    for (address, len) in [(start() - 1, 2), (start(), 101), (start() + 100, 1), (u64::MAX, usize::MAX)] {
        assert_eq!(check(address, len), Err(Fault::OutOfBounds(device.live()[0])));
    }
}

#[test]
fn a_right_that_was_not_granted_is_denied() {
    let device = TestDevice::new();
    let keys = register(&device, 100, Access::REMOTE_READ).unwrap();
    let remote = Descriptor { address: start(), length: 100, rkey: keys.rkey };
    let denied = Err(Fault::AccessDenied(device.live()[0]));
    assert_eq!(device.check_remote(&remote, Access::REMOTE_READ), Ok(()));
    assert_eq!(device.check_remote(&remote, Access::REMOTE_WRITE), denied);
    assert_eq!(device.check_local(start(), 100, keys.lkey, Access::LOCAL_READ), Ok(()));
    assert_eq!(device.check_local(start(), 100, keys.lkey, Access::LOCAL_WRITE), denied);
}

#[test]
fn the_key_that_ended_last_goes_to_the_next_registration() {
    let device = TestDevice::new();
    let take = || register(&device, 100, Access::REMOTE_READ).unwrap();
    let [first, second] = [take(), take()];
    [first, second].into_iter().for_each(|keys| deregister(&device, keys).unwrap());
    assert_eq!([take(), take()], [second, first]);
    assert_eq!(device.live()[0].keys, second);
}

#[test]
fn stale_foreign_and_swapped_keys_are_unknown() {
    let (device, other) = (TestDevice::new().with_unique_keys(), TestDevice::named("other"));
    let stale = register(&device, 100, Access::REMOTE_READ).unwrap();
    deregister(&device, stale).unwrap();
    let [keys, foreign] = [&device, &other].map(|device| register(device, 100, Access::REMOTE_READ).unwrap());
    for lkey in [stale.lkey, foreign.lkey, keys.rkey, 0] {
        assert_eq!(device.check_local(start(), 1, lkey, Access::LOCAL_READ), Err(Fault::UnknownKey));
    }
    let swapped = Descriptor { address: start(), length: 1, rkey: keys.lkey };
    assert_eq!(device.check_remote(&swapped, Access::REMOTE_READ), Err(Fault::UnknownKey));
}

#[test]
fn limits_are_enforced_as_well_as_reported() {
    let mut limits = Limits::new();
    (limits.max_len, limits.max_registrations) = (1000, 2);
    let device = TestDevice::new().with_limits(limits).with_max_bytes(1500);
    assert_eq!(device.limits(), limits);
    let take = |len| register(&device, len, Access::LOCAL_WRITE);
    assert_eq!(errno(take(1001)), libc::EINVAL);
    let first = take(1000).unwrap();
    assert_eq!(errno(take(501)), libc::ENOMEM);
    take(1).unwrap();
    assert_eq!(errno(take(1)), libc::ENOMEM);
    deregister(&device, first).unwrap();
    take(1000).unwrap();
    assert_eq!((device.registrations(), device.deregistrations(), device.registered_bytes()), (3, 1, 1001));
}

#[test]
fn injected_failures_run_out_and_clones_see_it_all() {
    let device = TestDevice::new();
    let watcher = device.clone();
    assert_eq!(watcher.identity(), device.identity());
    watcher.fail_registrations(2, libc::EIO);
    assert_eq!([(); 2].map(|()| errno(register(&device, 1, Access::LOCAL_READ))), [libc::EIO; 2]);
    let keys = register(&device, 1, Access::LOCAL_READ).unwrap();
    watcher.fail_deregistrations(1, libc::EBUSY);
    assert_eq!(errno(deregister(&device, keys)), libc::EBUSY);
    assert_eq!((watcher.registrations(), watcher.deregistrations(), watcher.live()[0].keys), (1, 0, keys));
}
