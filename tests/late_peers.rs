//! A peer that is late with a revoked descriptor, on devices that give its key to the next registration.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use rdma_heap::testing::TestDevice;
use rdma_heap::{
    Access, Arena, Attachment, Descriptor, Device, ErrorKind, Keys, Limits, RdmaHeap, RegistrationCache,
    attach, attach_lazily, trim,
};
use rdma_heap_test_support::{MIB, alone, assert_error};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const WRITE: Access = Access::REMOTE_WRITE;

/// Lets a peer write some memory, shuts it out again, and gives the descriptor that it had. `meanwhile` runs in between.
type Lending = fn(&Attachment<TestDevice>, meanwhile: &dyn Fn()) -> Descriptor;

const LENDINGS: [Lending; 4] = [
    |nic, meanwhile| {
        let grant = nic.grant(vec![0u8; 128 << 10], WRITE).unwrap();
        meanwhile();
        grant.descriptor()
    },
    |nic, meanwhile| {
        let arena = Arena::builder().limit(64 << 10).expose(nic, WRITE).build().unwrap();
        let descriptor = arena.alloc(64).unwrap().descriptor(nic).unwrap();
        meanwhile();
        arena.revoke().unwrap();
        descriptor
    },
    |nic, meanwhile| {
        let arena = Arena::builder().limit(64 << 10).expose(nic, WRITE).build().unwrap();
        let buffer = arena.alloc(64).unwrap();
        meanwhile();
        buffer.descriptor(nic).unwrap()
    },
    |nic, meanwhile| {
        let (cache, mut inbox) = (RegistrationCache::builder().watch(false).build(nic).unwrap(), [0u8; 64]);
        // SAFETY: the bytes outlive the guard, and there is no peer.
        let held = unsafe { cache.register_raw(inbox.as_mut_ptr(), 64, WRITE) }.unwrap();
        meanwhile();
        held.descriptor().unwrap()
    },
];

#[test]
fn a_revoked_descriptor_reaches_nothing_that_is_lent_later() {
    alone().run(|| {
        for (lend, attaches_anew) in LENDINGS.into_iter().flat_map(|lend| [(lend, false), (lend, true)]) {
            let (device, mut revoked) = (TestDevice::new(), Vec::<Descriptor>::with_capacity(20));
            let kept = (!attaches_anew).then(|| attach_lazily(device.clone()).unwrap());
            for round in 0..20 {
                let nic = attach_lazily(device.clone()).unwrap();
                let check =
                    || revoked.iter().for_each(|late| _ = device.check_remote(late, WRITE).unwrap_err());
                revoked.push(lend(&nic, &check));
                if round % 7 == 0 {
                    trim();
                }
            }
            assert_eq!(revoked.iter().map(|late| late.rkey).collect::<HashSet<_>>().len(), 20);
            drop(kept);
            assert_eq!(device.live(), []);
        }
    });
}

#[test]
fn parking_costs_one_small_registration_for_each_grant_and_gives_way_to_the_devices_limits() {
    alone().run(|| {
        let mut limits = Limits::new();
        limits.max_registrations = 80;
        let device = TestDevice::new().with_limits(limits);
        let nic = attach_lazily(device.clone()).unwrap();
        (0..500).for_each(|_| drop(nic.grant(vec![0u8; MIB], WRITE).unwrap()));
        assert_eq!((device.registrations(), device.live().len()), (999, 10));
        assert!(device.registered_bytes() < MIB && device.live().iter().all(|it| !it.access.is_remote()));
        trim();
        assert_eq!(device.live(), []);
    });
}

/// Which stack serves a length and some rights.
type Class = fn(usize, Access) -> usize;

/// Keeps ended keys on a stack for each class, and notes each key that it opens to peers.
#[derive(Clone)]
struct Stacks {
    class: Class,
    state: Arc<Mutex<StacksState>>,
}

#[derive(Default)]
struct StacksState {
    stacks: BTreeMap<usize, Vec<u32>>,
    keys: u32,
    opened: Vec<u32>,
}

impl Stacks {
    fn take(&self, len: usize, access: Access) -> (Keys, (usize, u32)) {
        let (class, mut state) = ((self.class)(len, access), self.state.lock().unwrap());
        state.keys += 1;
        let key = state.stacks.entry(class).or_default().pop().unwrap_or(state.keys);
        if access.is_remote() && len == LEN {
            state.opened.push(key);
        }
        (Keys { lkey: key, rkey: key }, (class, key))
    }
}

impl Device for Stacks {
    type Key = Keys;
    type Registration = (usize, u32);

    fn name(&self) -> &str {
        "stacks"
    }

    fn limits(&self) -> Limits {
        let mut limits = Limits::new();
        limits.has_windows = (self.class)(0, WRITE) == WINDOWS;
        limits
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Keys, (usize, u32))> {
        Ok(self.take(memory.len(), access))
    }

    unsafe fn open_window(
        &self,
        _: Keys,
        _: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Keys, (usize, u32))> {
        Ok(self.take(0, access))
    }

    unsafe fn deregister(&self, (class, key): (usize, u32)) -> io::Result<()> {
        self.state.lock().unwrap().stacks.entry(class).or_default().push(key);
        Ok(())
    }
}

const LEN: usize = 20 << 10;
/// A device has windows if this is its class for no bytes, which is then theirs.
const WINDOWS: usize = usize::MAX;

fn stacks(class: Class) -> Attachment<Stacks> {
    attach(Stacks { class, state: Arc::default() }).unwrap()
}

#[test]
fn a_revoked_key_opens_nothing_even_for_a_moment_however_the_driver_sorts_its_keys() {
    alone().set("INITIAL", "2M").run(|| {
        let drivers: [(Class, Access); 3] = [
            (|len, _| len.next_power_of_two(), WRITE),
            (|_, access| access.contains(Access::REMOTE_ATOMIC).into(), Access::REMOTE_ATOMIC),
            (|len, _| if len == 0 { WINDOWS } else { 0 }, WRITE),
        ];
        for (class, access) in drivers {
            let (nic, mut buffer, mut rkeys) = (stacks(class), vec![0u8; LEN], HashSet::new());
            for _ in 0..40 {
                let grant = nic.grant(buffer, access).unwrap();
                assert!(rkeys.insert(grant.descriptor().rkey));
                buffer = grant.revoke().unwrap();
            }
            let opened = nic.device().state.lock().unwrap().opened.clone();
            assert!(opened.len() >= 39 && opened.iter().collect::<HashSet<_>>().len() == opened.len());
        }
    });
}

#[test]
fn a_key_that_cannot_be_parked_is_refused() {
    alone().run(|| {
        let nic = stacks(|_, access| access.is_remote().into());
        let buffer = nic.grant(vec![7u8; LEN], WRITE).unwrap().revoke().unwrap();
        let refused = nic.grant(buffer, WRITE).unwrap_err();
        assert_eq!(refused.buffer, [7; LEN]);
        assert_error(Err::<(), _>(refused.error), ErrorKind::Device, &["just lost", "10 s"]);
    });
}
