//! The heap beside the rest of the process: its limits, its hooks and its dumps.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, attach, stats, trim};
use rdma_heap_test_support::*;

#[test]
fn under_an_address_limit_the_heap_and_malloc_can_each_have_most_of_it() {
    alone().before(|| limit_addresses(3 * GIB)).run(|| {
        let _nic = attach(TestDevice::new()).unwrap();
        for _ in 0..2 {
            drop(black_box(memmap2::MmapMut::map_anon(2300 * MIB).unwrap()));
            Vec::<u8>::new().try_reserve_exact(2300 * MIB).unwrap();
            trim();
        }
        let fixed = Arena::builder().fixed(100 * GIB, 4 * MIB).build().unwrap();
        assert_eq!(rdma_heap::offset_of(fixed.alloc(1).unwrap().as_ptr()), Some(100 * GIB));
        assert!(rdma_heap::base().addr().is_multiple_of(rdma_heap::size()));
    });
}

/// `gcore` writes every mapping, and `mlockall` counts every one.
#[test]
fn the_heap_maps_little_more_than_it_uses() {
    alone().run(|| {
        let (_nic, _arena) = (attach(TestDevice::new()).unwrap(), Arena::builder().build().unwrap());
        drop(black_box(Vec::<u8>::with_capacity(2 * GIB)));
        trim();
        // Most of this is the first region, and glibc's 64 MiB for each thread.
        assert!(status("VmSize:") < 500 * MIB, "{} MiB", status("VmSize:") / MIB);
    });
}

#[test]
fn memory_that_something_else_mapped_inside_the_heap_is_left_alone() {
    alone().run(|| {
        let first = vec![1u8; 64 * MIB];
        let place = first.as_ptr().wrapping_add(80 * MIB).cast_mut().cast();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: the flag replaces nothing, and the page is ours if the call succeeds.
        let foreign = unsafe {
            assert_eq!(libc::mmap(place, 4096, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0), place);
            &mut *place.cast::<u8>()
        };
        *foreign = 7;
        drop(black_box(vec![vec![1u8; 10 * MIB]; 20]));
        trim();
        assert_eq!(*foreign, 7);
    });
}

#[test]
fn under_mlockall_the_heap_says_which_limit_is_in_its_way() {
    alone().with_defaults().with_memlock(8 << 20).run_saying(&["mlockall", "ulimit -l"], || {
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
        drop(black_box(vec![1u8; 3 * MIB]));
        assert!(Vec::<u8>::new().try_reserve_exact(20 * MIB).is_err());
        assert!(status("VmPTE:") < MIB && status("VmLck:") < 8 * MIB);
    });
}

/// The range that the hook below watches, until it hears of it.
static CACHED: AtomicUsize = AtomicUsize::new(0);

/// As MVAPICH2's registration cache does, this hooks `munmap` and nothing else.
#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: *mut c_void, len: usize) -> c_int {
    if (start.addr()..start.addr() + len).contains(&CACHED.load(SeqCst)) {
        CACHED.store(0, SeqCst);
    }
    // SAFETY: it is the caller's own request.
    unsafe { libc::syscall(libc::SYS_munmap, start, len) as c_int }
}

#[test]
fn a_hook_on_munmap_hears_of_every_page_that_goes() {
    for how in ["unmapped", "purged", "purged between blocks", "zeroed", "moved"] {
        alone().case(how).run(|| {
            let _filler = (how != "purged").then(|| Vec::<u8>::with_capacity(60 * MIB));
            let size = if how == "purged between blocks" { 6 * MIB } else { 40 * MIB };
            let [_before, mut block, _after] = [6 * MIB, size, 6 * MIB].map(|size| vec![7u8; size]);
            CACHED.store(block[3 * MIB..].as_ptr().addr(), SeqCst);
            match how {
                "zeroed" => {
                    drop(block);
                    drop(black_box(vec![0u8; size]));
                }
                "moved" => block.reserve_exact(MIB * 10),
                "purged between blocks" => {
                    let _upkeep = Arena::builder().build().unwrap();
                    drop(block);
                    eventually("upkeep purges it", || CACHED.load(SeqCst) == 0);
                    assert!(stats().committed.current > 64 * MIB, "it was unmapped, and not purged");
                }
                _ => (drop(block), trim()).1,
            }
            assert_eq!(CACHED.load(SeqCst), 0);
        });
    }
}

#[test]
fn a_huge_request_that_is_refused_leaves_nothing_mapped() {
    let limit = || {
        let limit = libc::rlimit { rlim_cur: 8 << 30, rlim_max: 8 << 30 };
        // SAFETY: the call reads one `rlimit`.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
    };
    alone().before(limit).run(|| {
        let before = status("VmSize:");
        for size in [20 * GIB, 100 * GIB] {
            assert!(Vec::<u8>::new().try_reserve_exact(size).is_err());
        }
        assert!(status("VmSize:") < before + 16 * MIB);
    });
}
