//! What threads have cached comes back with no help from them.

use std::ffi::c_void;
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::mpsc;

use rdma_heap::{stats, trim};
use rdma_heap_test_support::*;

use crate::lean_nic;

/// Starts a thread that fills its cache with about 6 MiB and then sleeps. Returns whether it could.
fn idle_thread(seed: u64) -> bool {
    let (done, is_done) = mpsc::channel();
    std::thread::spawn(move || {
        let (mut random, mut is_ok) = (Random(seed), true);
        for _ in 0..6 {
            for block in &mut [const { Vec::<u8>::new() }; 500] {
                is_ok &= block.try_reserve_exact(32 + random.size(17)).is_ok();
            }
        }
        done.send(is_ok).unwrap();
        loop {
            std::thread::park();
        }
    });
    is_done.recv().unwrap()
}

#[test]
fn idle_threads_do_not_make_the_heap_grow() {
    for is_attached in [false, true] {
        alone().set("INITIAL", "2M").case(is_attached).run(|| {
            let _nic = is_attached.then(lean_nic);
            assert!((0..200).all(idle_thread));
            assert!(stats().in_use.peak < 64 * MIB, "{}", stats());
        });
    }
}

#[test]
fn idle_threads_give_up_everything_before_anyone_is_refused() {
    alone().set("INITIAL", "2M").set("LIMIT", "32M").run(|| {
        assert!((0..50).all(idle_thread));
        Vec::<u8>::new().try_reserve_exact(22 * MIB).unwrap();
    });
}

#[test]
fn trim_and_upkeep_empty_the_cache_of_a_thread_that_sleeps() {
    for has_upkeep in [false, true] {
        alone().set("INITIAL", "2M").case(has_upkeep).run(|| {
            let _nic = has_upkeep.then(lean_nic);
            assert!(idle_thread(1) && stats().committed.current > 6 * MIB);
            if !has_upkeep {
                trim();
            }
            eventually("its blocks go", || stats().committed.current <= 4 * MIB);
        });
    }
}

/// A block that was handed out twice, or swept while in use, would lose its stamp.
#[test]
fn sweeps_race_with_the_fast_path_and_lose_no_block() {
    alone().run(|| {
        let (is_done, before) = (AtomicBool::new(false), stats().in_use.current);
        std::thread::scope(|scope| {
            for number in 0..4u64 {
                let is_done = &is_done;
                scope.spawn(move || {
                    let (mut random, mut kept) = (Random(number), [const { None::<Box<[u64; 4]>> }; 8]);
                    for stamp in (number << 60..).take_while(|_| !is_done.load(Relaxed)) {
                        let which = random.below(kept.len());
                        match kept[which].take() {
                            Some(block) => {
                                assert!(*black_box(&*block) == [block[0]; 4] && block[0] >> 60 == number)
                            }
                            None => kept[which] = Some(black_box(Box::new([stamp; 4]))),
                        }
                    }
                });
            }
            (0..20_000).for_each(|_| trim());
            is_done.store(true, Relaxed);
        });
        eventually("every block is back", || stats().in_use.current <= before + 2 * KIB);
    });
}

#[test]
fn a_thread_that_first_allocates_in_its_last_destructor_leaves_no_cache_behind() {
    static KEY: AtomicU32 = AtomicU32::new(0);
    extern "C" fn destructor(rounds_left: *mut c_void) {
        if rounds_left.addr() > 1 {
            // SAFETY: the key exists, and the value is only a number.
            unsafe { libc::pthread_setspecific(KEY.load(Relaxed), rounds_left.wrapping_byte_sub(1)) };
        } else {
            drop(black_box(vec![vec![1u8; 3000]; 30]));
        }
    }
    extern "C" fn thread(_: *mut c_void) -> *mut c_void {
        // SAFETY: the key exists. POSIX promises four rounds, and glibc makes just those.
        unsafe { libc::pthread_setspecific(KEY.load(Relaxed), std::ptr::without_provenance(4)) };
        std::ptr::null_mut()
    }
    alone().run(|| {
        // SAFETY: writes one key. It is younger than the heap's, so its destructor runs after ours.
        assert_eq!(unsafe { libc::pthread_key_create(KEY.as_ptr(), Some(destructor)) }, 0);
        let churn = |threads| {
            for _ in 0..threads {
                let mut id = 0;
                // SAFETY: the function takes no argument, and the thread is joined once.
                unsafe {
                    assert_eq!(
                        libc::pthread_create(&mut id, std::ptr::null(), thread, std::ptr::null_mut()),
                        0
                    );
                    libc::pthread_join(id, std::ptr::null_mut());
                }
            }
            resident()
        };
        let (early, late) = (churn(100), churn(3000));
        assert!(late <= early + 4 * MIB, "{early} to {late}");
    });
}

#[test]
fn without_membarrier_the_heap_says_so_and_goes_on() {
    let forbid = || fail_on_this_thread(libc::SYS_membarrier, None, libc::EPERM);
    alone().before(forbid).run_saying(&["membarrier", "seccomp"], || {
        assert!((0..5).all(idle_thread));
        trim();
    });
}

#[test]
fn large_blocks_that_threads_kept_for_reuse_come_back_when_they_idle() {
    alone().with_defaults().run(|| {
        let nic = lean_nic();
        let before = nic.device().registered_bytes();
        let (done, is_done) = mpsc::sync_channel(16);
        for _ in 0..16 {
            let (nic, done) = (nic.clone(), done.clone());
            std::thread::spawn(move || {
                (0..20).for_each(|_| crate::locate_whole(&nic, &mut Vec::with_capacity(12 * MIB)));
                done.send(()).unwrap();
                loop {
                    std::thread::park();
                }
            });
            is_done.recv().unwrap();
        }
        assert!(stats().in_use.current < MIB, "what is cached is not in use");
        eventually("they are unpinned", || nic.device().registered_bytes() == before);
    });
}

#[test]
fn a_large_block_that_is_kept_while_upkeep_sleeps_comes_back() {
    alone().with_defaults().set("INITIAL", "2M").run(|| {
        let nic = lean_nic();
        let before = nic.device().registered_bytes();
        for _ in 0..4 {
            let mut block = Vec::with_capacity(16 * MIB);
            crate::locate_whole(&nic, &mut block);
            std::thread::sleep(std::time::Duration::from_millis(1500));
        }
        eventually("it is unpinned", || nic.device().registered_bytes() == before);
    });
}
