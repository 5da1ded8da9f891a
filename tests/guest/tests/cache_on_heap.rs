//! The registration cache on Soft-RoCE, with the heap as the global allocator.

use std::ptr::NonNull;
use std::sync::Mutex;
use std::{hint, io, thread};

use memmap2::MmapMut;
use rdma_heap::{Access, Device, Keys, RdmaHeap, RegistrationCache, Verbs};
use rdma_heap_guest_tests::*;
use rdma_heap_test_support::*;

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

/// Sends `message` into a new `Vec`, with both keys from the cache, and compares.
fn send<D: Device<Key = Keys>>(cache: &RegistrationCache<D>, link: &Loopback, message: &[u8]) {
    let mut inbox = vec![0u8; message.len()];
    // SAFETY: any bytes are valid bytes.
    unsafe {
        link.send(cache.register(message).unwrap().source(), cache.register_mut(&mut inbox).unwrap().sink())
    }
    .unwrap();
    assert!(inbox == message, "the wrong bytes arrived");
}

#[test]
fn the_heap_costs_no_registration_unless_its_region_cannot_be_pinned() {
    fresh().user(8 * MIB).run(|| {
        // Under this limit the cache leaves only the first region registered. This puts the messages' slab there.
        let first = pattern(0, 5000);
        let port = port("rxe0");
        let cache = RegistrationCache::new(&rdma_heap::attach(port.verbs().unwrap()).unwrap()).unwrap();
        let link = port.loopback().unwrap();
        send(&cache, &link, &first);
        let before = (kernel::registrations(), kernel::pinned());
        send(&cache, &link, &pattern(1, 5000));
        assert_eq!(kernel::registrations(), before.0);

        let large = pattern(2, 16 * MIB);
        assert!(cache.attachment().locate(&large).is_err());
        send(&cache, &link, &large[9 * MIB + 1..][..5000]);
        assert_eq!((cache.stats().misses, kernel::pinned()), (1, before.1));
    });
}

/// In each call, allocates and frees, and unmaps memory that the cache watches.
struct Untidy(Verbs);

static DOOMED: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

fn churn() {
    let doomed = DOOMED.lock().unwrap().pop();
    drop((doomed, hint::black_box(Vec::<u8>::with_capacity(300_000))));
}

impl Device for Untidy {
    type Key = Keys;
    type Registration = <Verbs as Device>::Registration;

    fn name(&self) -> &str {
        self.0.name()
    }

    unsafe fn register(
        &self,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(Keys, Self::Registration)> {
        churn();
        // SAFETY: the inner device needs mapped memory to which `access` may be granted, and so does this one.
        unsafe { self.0.register(memory, access) }
    }

    unsafe fn deregister(&self, region: Self::Registration) -> io::Result<()> {
        churn();
        // SAFETY: the registration came from our `register`, and so from the inner device.
        unsafe { self.0.deregister(region) }
    }
}

#[test]
fn a_device_that_allocates_and_unmaps_does_not_deadlock_four_threads_that_grow_and_evict() {
    fresh().set("INITIAL", "2M").run(|| {
        let port = port("rxe0");
        let nic = rdma_heap::attach(Untidy(port.verbs().unwrap())).unwrap();
        let cache = RegistrationCache::builder().max_entries(4).build(&nic).unwrap();
        thread::scope(|scope| {
            for link in [(); 4].map(|()| port.loopback().unwrap()) {
                let cache = &cache;
                scope.spawn(move || {
                    let mut kept = Vec::new();
                    for seed in 0..25 {
                        let [mut lasting, doomed] = [(); 2].map(|()| MmapMut::map_anon(1000).unwrap());
                        let grown = pattern(seed, 100_000);
                        lasting.copy_from_slice(&grown[..1000]);
                        [&lasting, &doomed, &grown[..1000]]
                            .iter()
                            .for_each(|message| send(cache, &link, message));
                        DOOMED.lock().unwrap().push(doomed);
                        kept.push((lasting, grown));
                    }
                });
            }
        });
        let stats = cache.stats();
        assert!(stats.evictions != 0 && stats.invalidations != 0, "{stats:?}");
    });
}
