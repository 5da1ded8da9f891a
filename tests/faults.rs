//! Makes each system call and device call fail in turn, and checks that the heap gives an error or a
//! reported fallback, leaks nothing, and goes on working.
//!
//! This program defines `mmap` and the others itself, so the crate's calls reach them unchanged. Its
//! global allocator is the system's, so that the test survives a heap that is refused everything.

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicIsize, Ordering::SeqCst};

use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, RdmaHeap, RegistrationCache, attach, stats, trim};
use rdma_heap_test_support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Mmap,
    Mprotect,
    Madvise,
    ThreadStart,
    Register,
    Deregister,
}

/// For each call, how many more succeed before one fails.
static COUNTDOWNS: [AtomicIsize; 6] = [const { AtomicIsize::new(isize::MAX) }; 6];

fn fails(call: Call) -> bool {
    COUNTDOWNS[call as usize].fetch_sub(1, SeqCst) == 0
}

macro_rules! stand_in_front {
    ($($call:ident: fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $failure:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the next definition is libc's, which has this signature.
            unsafe {
                // A new thread's own start-up maps its signal stack, and aborts if it cannot.
                if libc::gettid() == TESTED_THREAD.load(SeqCst) as i32 && fails(Call::$call) {
                    *libc::__errno_location() = libc::ENOMEM;
                    return $failure;
                }
                let real = libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast());
                std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> $result>(real)($($argument),*)
            }
        }
    )*};
}

static TESTED_THREAD: AtomicIsize = AtomicIsize::new(0);

stand_in_front! {
    Mmap: fn mmap(at: *mut c_void, len: usize, protection: c_int, flags: c_int, file: c_int, offset: i64) -> *mut c_void = libc::MAP_FAILED;
    Mprotect: fn mprotect(at: *mut c_void, len: usize, protection: c_int) -> c_int = -1;
    Madvise: fn madvise(at: *mut c_void, len: usize, advice: c_int) -> c_int = -1;
    ThreadStart: fn pthread_create(thread: *mut c_void, attributes: *const c_void, run: *const c_void, argument: *mut c_void) -> c_int = libc::EAGAIN;
}

struct Flaky(TestDevice);

impl rdma_heap::Device for Flaky {
    type Key = rdma_heap::Keys;
    type Registration = <TestDevice as rdma_heap::Device>::Registration;

    fn name(&self) -> &str {
        "flaky"
    }

    unsafe fn register(
        &self,
        memory: std::ptr::NonNull<[u8]>,
        access: Access,
    ) -> std::io::Result<(Self::Key, Self::Registration)> {
        self.0.fail_registrations(fails(Call::Register).into(), libc::ENOMEM);
        // SAFETY: the inner device needs mapped memory to which `access` may be granted, and so does this one.
        unsafe { self.0.register(memory, access) }
    }

    unsafe fn deregister(&self, registration: Self::Registration) -> std::io::Result<()> {
        self.0.fail_deregistrations(fails(Call::Deregister).into(), libc::EBUSY);
        // SAFETY: the registration came from our `register`, and so from the inner device.
        unsafe { self.0.deregister(registration) }
    }
}

static HEAP: RdmaHeap = RdmaHeap::new();

/// A zeroed block that is checked, dirtied, and freed on drop.
struct Block(*mut u8, Layout);

impl Block {
    fn new(size: usize) -> Result<Self, String> {
        let layout = Layout::from_size_align(size, 16).unwrap();
        // SAFETY: the size is not zero, and the block is checked for null.
        unsafe {
            let block = HEAP.alloc_zeroed(layout);
            if block.is_null() {
                return stats().notices.pop().map_or_else(|| panic!("null, and no notice"), Err);
            }
            (0..size).step_by(MIB).for_each(|at| assert_eq!(block.add(at).replace(1), 0));
            Ok(Self(block, layout))
        }
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the block is live and was zeroed.
        unsafe { std::slice::from_raw_parts(self.0, self.1.size()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: allocated with this layout.
        unsafe { HEAP.dealloc(self.0, self.1) }
    }
}

/// Goes through every path that makes a call: start, growth, purge, release, attach, arenas, cache.
fn scenario(device: &TestDevice) -> Result<(), Box<dyn std::error::Error>> {
    let mut blocks =
        [100, 3 * MIB, 5 * MIB, 40 * MIB, MIB].map(Block::new).into_iter().collect::<Result<Vec<_>, _>>()?;
    blocks.remove(3);
    trim();
    let nic = attach(Flaky(device.clone()))?;
    blocks.iter().try_for_each(|block| {
        nic.locate(block.bytes()).map(|source| device.check_source(&source).unwrap())
    })?;
    let local = Arena::builder().reserve(MIB).build()?;
    let exposed = Arena::builder().expose(&nic, Access::REMOTE_WRITE).build()?;
    let buffers = (local.alloc_zeroed(6 * MIB)?, exposed.alloc_zeroed(100)?);
    device.check_remote(&buffers.1.descriptor(&nic)?, Access::REMOTE_WRITE)?;
    let (cache, foreign) = (RegistrationCache::new(&nic)?, vec![1u8; 100]);
    device.check_source(&cache.register(&foreign)?.source())?;
    drop((cache, buffers, local, exposed, blocks));
    trim();
    Ok(nic.detach()?)
}

fn fail_in_turn(call: Call) {
    const NOT_REACHED: &str = "that many calls are never made";
    for turn in 0.. {
        let errors = alone().set("INITIAL", "2M").case(turn).run(|| {
            let (device, countdown) = (TestDevice::new(), &COUNTDOWNS[call as usize]);
            // SAFETY: takes no pointer.
            TESTED_THREAD.store(unsafe { libc::gettid() } as isize, SeqCst);
            countdown.store(turn, SeqCst);
            let outcome = scenario(&device);
            if countdown.swap(isize::MAX, SeqCst) >= 0 {
                outcome.unwrap();
                return eprintln!("{NOT_REACHED}");
            }
            // An error names its cause.
            outcome
                .inspect_err(|error| {
                    assert!(
                        ["errno", "os error"].iter().any(|word| error.to_string().contains(word)),
                        "{error}"
                    )
                })
                .ok();
            scenario(&device).unwrap();
            eventually("all is released", || {
                trim();
                let (stats, stuck) = (stats(), usize::from(call == Call::Deregister));
                let is_bare =
                    stats.in_use.current == 0 && stats.arenas.is_empty() && stats.devices.is_empty();
                is_bare
                    && device.live().len() == stuck
                    && stats.registrations == stuck
                    && (stuck != 0 || stats.committed.current <= 64 * MIB)
            });
        });
        if errors.is_some_and(|errors| errors.contains(NOT_REACHED)) {
            return assert!(turn >= 3, "only {turn} calls were seen");
        }
    }
}

#[test]
fn each_mmap_fails_in_turn() {
    fail_in_turn(Call::Mmap);
}

#[test]
fn each_mprotect_fails_in_turn() {
    fail_in_turn(Call::Mprotect);
}

#[test]
fn each_madvise_fails_in_turn() {
    fail_in_turn(Call::Madvise);
}

#[test]
fn each_thread_start_fails_in_turn() {
    fail_in_turn(Call::ThreadStart);
}

#[test]
fn each_registration_fails_in_turn() {
    fail_in_turn(Call::Register);
}

#[test]
fn each_deregistration_fails_in_turn() {
    fail_in_turn(Call::Deregister);
}
