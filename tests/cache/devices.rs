//! Devices that do awkward things inside their calls.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, CacheBuilder, Device, Keys, RegistrationCache};

use crate::support::*;

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Register(*mut u8),
    Deregister,
}

/// Runs a hook at the start of each call.
struct Hooked(TestDevice, Box<dyn Fn(Call) + Send + Sync>);

impl Device for Hooked {
    type Key = Keys;
    type Registration = Keys;

    fn name(&self) -> &str {
        "hooked"
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, access: Access) -> io::Result<(Keys, Keys)> {
        self.1(Call::Register(memory.as_ptr().cast()));
        // SAFETY: the inner device needs mapped memory to which `access` may be granted, and so does this one.
        unsafe { self.0.register(memory, access) }
    }

    unsafe fn deregister(&self, keys: Keys) -> io::Result<()> {
        self.1(Call::Deregister);
        // SAFETY: the registration came from our `register`, and so from the inner device.
        unsafe { self.0.deregister(keys) }
    }
}

fn hooked(
    builder: CacheBuilder,
    hook: impl Fn(Call) + Send + Sync + 'static,
) -> (RegistrationCache<Hooked>, TestDevice) {
    let device = TestDevice::new();
    (builder.build(&rdma_heap::attach(Hooked(device.clone(), Box::new(hook))).unwrap()).unwrap(), device)
}

#[test]
fn a_device_may_allocate_and_unmap_watched_memory_while_threads_grow_the_heap_and_evict() {
    alone_in(&[Setup::Malloc, Setup::Heap], |_| {
        let doomed = Arc::new(Mutex::new(Vec::<Pages>::new()));
        let theirs = doomed.clone();
        let (cache, device) = hooked(watching().max_entries(8), move |_| {
            let pages = theirs.lock().unwrap().pop();
            drop((pages, std::hint::black_box(vec![1u8; 200_000])));
        });
        thread::scope(|scope| {
            for seed in 0..4 {
                let (cache, device, doomed) = (&cache, &device, &doomed);
                scope.spawn(move || {
                    let (mut random, mut grown) = (Random(seed), Vec::new());
                    for _ in 0..300 {
                        let pages = Pages::new(2);
                        grown.push(vec![1u8; 1 + random.below(100_000)]);
                        for data in [&pages[..], &grown[random.below(grown.len())]] {
                            device.check_source(&cache.register(data).unwrap().source()).unwrap();
                        }
                        doomed.lock().unwrap().push(pages);
                    }
                });
            }
        });
        assert_ne!(cache.stats().invalidations, 0);
        drop(cache);
        assert_eq!(device.live(), []);
    });
}

#[test]
fn a_device_may_call_back_into_the_cache() {
    static CACHE: OnceLock<RegistrationCache<Hooked>> = OnceLock::new();
    alone(|| {
        let (cache, device) = hooked(watching().max_entries(1), |call| {
            if let Some(cache) = CACHE.get() {
                cache.invalidate(std::ptr::null(), cache.stats().entries);
                if call == Call::Deregister {
                    cache.flush();
                }
            }
        });
        let cache = CACHE.get_or_init(|| cache);
        Pages::new(2).chunks(page()).for_each(|page| drop(cache.register(page).unwrap()));
        eventually("both were deregistered", || device.live().len() == 1);
    });
}

#[test]
fn a_panic_in_the_device_leaves_the_cache_and_the_reaper_working() {
    static ARMED: AtomicBool = AtomicBool::new(false);
    alone(|| {
        let (cache, device) = hooked(watching(), |_| assert!(!ARMED.swap(false, Relaxed)));
        let mut pages = Pages::new(1);
        ARMED.store(true, Relaxed);
        assert!(catch_unwind(AssertUnwindSafe(|| cache.register(&pages).is_ok())).is_err());
        for panics in [true, false] {
            device.check_source(&cache.register(&pages).unwrap().source()).unwrap();
            ARMED.store(panics, Relaxed);
            pages.unmap_and_map(0..1);
            eventually("the reaper came", || !ARMED.load(Relaxed));
        }
        eventually("the second entry went", || device.deregistrations() == 1);
    });
}

#[test]
fn pages_that_go_during_their_registration_are_not_kept() {
    alone(|| {
        let pages = Pages::new(1);
        let address = pages.at(0).addr();
        let (cache, device) = hooked(watching(), move |call| match call {
            // SAFETY: the page is all zeros, and so reads the same afterwards.
            Call::Register(start) if start.addr() == address => unsafe {
                libc::madvise(start.cast(), page(), libc::MADV_DONTNEED);
            },
            _ => {}
        });
        drop(cache.register(&pages).unwrap());
        eventually("it was deregistered", || device.live().len() == 1);
    });
}

#[test]
fn a_stalled_device_holds_up_no_munmap_and_loses_no_event() {
    static GATE: Mutex<()> = Mutex::new(());
    static STALLED: AtomicBool = AtomicBool::new(false);
    alone(|| {
        let (stalling, _) = hooked(watching(), |call| {
            STALLED.fetch_or(call == Call::Deregister, Relaxed);
            drop(GATE.lock());
        });
        let ((cache, _), mut pages) = (cache(), Pages::new(4));
        drop(stalling.register(pages.part(0..1)).unwrap());
        let gate = GATE.lock();
        pages.advise(0..1, libc::MADV_DONTNEED);
        eventually("the reaper stalled", || STALLED.load(Relaxed));

        // With nobody to apply the events, a hit reads them for itself.
        assert_eq!([1, 2, 3].map(|index| is_hit(&cache, pages.part(index..index + 1))), [false; 3]);
        pages.advise(1..2, libc::MADV_DONTNEED);
        assert_eq!([2, 1].map(|index| is_hit(&cache, pages.part(index..index + 1))), [true, false]);
        // And when it has been overwritten, the worst is assumed.
        pages.advise(3..4, libc::MADV_DONTNEED);
        (0..5000).for_each(|_| pages.advise(0..1, libc::MADV_DONTNEED));
        assert!(!is_hit(&cache, pages.part(3..4)));
        drop(gate);
    });
}
