use std::cell::RefCell;
use std::ffi::c_void;
use std::hint::black_box;
use std::sync::Barrier;
use std::sync::mpsc::sync_channel;
use std::thread;

use rdma_heap::stats;
use rdma_heap_test_support::*;

#[test]
fn threads_whose_destructors_allocate_come_and_go_and_the_heap_levels_off() {
    struct Late(Vec<String>);
    impl Drop for Late {
        fn drop(&mut self) {
            black_box(self.0.concat());
        }
    }
    thread_local!(static LATE: RefCell<Late> = const { RefCell::new(Late(Vec::new())) });
    extern "C" fn later(block: *mut c_void) {
        // SAFETY: it is the box that the thread stored.
        drop((
            unsafe { Box::from_raw(block.cast::<[u8; 200]>()) },
            black_box(vec![1u8; 50 * KIB]),
            black_box(Box::new(1)),
        ));
    }
    alone().run(|| {
        let mut key = 0;
        // SAFETY: writes one key. It is younger than the heap's, so its destructor runs after ours.
        assert_eq!(unsafe { libc::pthread_key_create(&mut key, Some(later)) }, 0);
        let churn = |rounds| {
            for _ in 0..rounds {
                let work = move || {
                    LATE.with_borrow_mut(|late| late.0 = (0..40).map(|n| "x".repeat(n * 30)).collect());
                    // SAFETY: `later` takes the box back.
                    unsafe { libc::pthread_setspecific(key, Box::into_raw(Box::new([0u8; 200])).cast()) };
                };
                [(); 4].map(|()| thread::spawn(work)).into_iter().for_each(|thread| thread.join().unwrap());
            }
            (stats().in_use.current, resident(), mappings())
        };
        let (early, late) = (churn(250), churn(2250));
        assert!(
            late.0 <= early.0 + 16 * KIB && late.1 <= early.1 + 6 * MIB && late.2 <= early.2 + 16,
            "{early:?} {late:?}"
        );
    });
}

#[test]
fn sixteen_producers_and_one_consumer_level_off() {
    alone().run(|| {
        const QUEUE: usize = 4096;
        let (sender, receiver) = sync_channel::<Vec<u8>>(QUEUE);
        for seed in 0..16 {
            let (sender, mut random) = (sender.clone(), Random(seed));
            thread::spawn(move || {
                (0..40_000).for_each(|n| sender.send(vec![n as u8; 1 + random.below(KIB)]).unwrap())
            });
        }
        drop(sender);
        assert!(receiver.into_iter().all(|block| block[0] == block[block.len() - 1]));
        // A thread caches at most 3.5 MiB in these classes, and a producer half of that.
        assert!(stats().in_use.peak < 2 * QUEUE * KIB + 16 * 2 * MIB, "{}", stats());
    });
}

#[test]
fn blocks_swapped_between_threads_keep_their_contents() {
    let slots: Vec<_> = (0..2000).map(|_| std::sync::Mutex::new(vec![0u8])).collect();
    thread::scope(|scope| {
        for mut random in (0..8).map(Random) {
            let slots = &slots;
            scope.spawn(move || {
                for n in 0..30_000 {
                    let bits = if n % 64 == 0 { 21 } else { 12 };
                    let mut block = vec![n as u8; random.size(bits)];
                    block.resize(random.size(bits), n as u8);
                    let old =
                        std::mem::replace(&mut *slots[random.below(slots.len())].lock().unwrap(), block);
                    assert!(old[1..] == old[..old.len() - 1]);
                    if n % 5000 == 0 {
                        rdma_heap::trim();
                    }
                }
            });
        }
    });
}

/// CPUs fetch the lines near those in use, so threads whose tables lay side by side would slow each other down.
#[test]
fn new_threads_first_blocks_begin_a_page_apart() {
    alone().with_defaults().run(|| {
        for size in [1100, 1500, 2500, 3000] {
            let both_have_one = Barrier::new(2);
            let address = || {
                let table = black_box(vec![1u8; size]);
                both_have_one.wait();
                table.as_ptr().addr()
            };
            let [a, b] =
                thread::scope(|scope| [(); 2].map(|()| scope.spawn(address)).map(|it| it.join().unwrap()));
            assert!(a.abs_diff(b) >= 4 * KIB, "blocks of {size} bytes are at {a:#x} and {b:#x}");
        }
    });
}
