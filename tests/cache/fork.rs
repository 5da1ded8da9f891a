//! A forked child, and the parent that it leaves behind.

use std::io::{self, Read};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use rdma_heap::{CacheMode, ErrorKind, RegistrationCache, Unwatchable};

use crate::support::*;

/// Runs `body` in a child, and `meanwhile` here.
fn fork(body: impl FnOnce(), meanwhile: impl FnOnce()) {
    let with_deadline = || {
        extend_deadline();
        body();
    };
    assert_eq!(run_forked(with_deadline, meanwhile), 0, "the child failed");
}

#[test]
fn a_child_uses_none_of_its_parents_entries_and_leaves_them_alone() {
    alone_in(&[Setup::Malloc, Setup::Heap], |_| {
        let (mut pins, mut pages) = (Pins::new(), Pages::new(1));
        let cache = watching().build(&pins.nic).unwrap();
        drop(cache.register(&pages).unwrap());
        let mut inherited = Some((cache.adopt(memmap2::MmapMut::map_anon(8).unwrap()).unwrap(), cache));
        let child = || {
            let (adopted, cache) = inherited.take().unwrap();
            for data in [&pages[..], &adopted] {
                assert_eq!(cache.register(data).unwrap_err().kind(), ErrorKind::Forked);
            }
            assert_eq!(cache.stats().mode, CacheMode::Unwatched(Unwatchable::Forked));
            assert_eq!(RegistrationCache::new(cache.attachment()).unwrap_err().kind(), ErrorKind::Forked);
            cache.flush();
        };
        fork(child, || ());
        let (adopted, cache) = inherited.unwrap();
        pages[..8].fill(1);
        assert_eq!(pins.peek(cache.register(&pages).unwrap().source(), 0), u64::from_ne_bytes([1; 8]));
        assert_eq!(pins.peek(cache.register(&adopted).unwrap().source(), 0), 0);
        assert_eq!(cache.stats().hits, 2);
    });
}

#[test]
fn a_child_does_not_hold_up_its_parents_munmap_and_can_watch_for_itself() {
    alone(|| {
        let ((parents, _), pages) = (cache(), std::cell::RefCell::new(Pages::new(1)));
        assert!(!is_hit(&parents, &pages.borrow()));
        let (mut reader, mut writer) = io::pipe().unwrap();
        let child = || {
            assert_eq!(userfaultfds(), [0; 0]);
            reader.read_exact(&mut [0]).unwrap();
            let ((own, _), mut pages) = (cache(), pages.borrow_mut());
            for _ in 0..2 {
                assert!(!is_hit(&own, &pages) && is_hit(&own, &pages));
                pages.unmap_and_map(0..1);
            }
        };
        fork(child, || {
            pages.borrow_mut().unmap_and_map(0..1);
            io::Write::write_all(&mut writer, &[0]).unwrap();
        });
    });
}

/// `fork` takes `malloc`'s locks, and a thread that has one may be waiting for the monitor.
#[test]
fn forking_while_threads_free_watched_memory_never_deadlocks() {
    alone_in(&[Setup::Malloc, Setup::Heap], |_| {
        let (mut cache, stop) = (Some(cache().0), &AtomicBool::new(false));
        thread::scope(|scope| {
            for seed in 0..3 {
                let cache = cache.clone().unwrap();
                scope.spawn(move || {
                    let mut random = Random(seed);
                    while !stop.load(Relaxed) {
                        let blocks = [(); 4].map(|()| vec![1u8; 1 + random.below(100_000)]);
                        blocks.iter().for_each(|block| drop(cache.register(block).unwrap()));
                        drop(cache.register(&Pages::new(1)).unwrap());
                    }
                });
            }
            for _ in 0..100 {
                fork(|| assert_eq!(cache.take().unwrap().stats().entries, 0), || ());
            }
            stop.store(true, Relaxed);
        });
    });
}

#[test]
fn a_child_that_skips_the_fork_handlers_ends_none_of_its_parents_keys_or_watches() {
    alone(|| {
        let (mut pins, mut pages) = (Pins::new(), Pages::new(1));
        let (pinning, (cache, _)) = (watching().build(&pins.nic).unwrap(), cache());
        drop(pinning.register(&pages).unwrap());
        let grant = cache.attachment().grant(vec![0u8; 64], rdma_heap::Access::REMOTE_READ).unwrap();
        let pinned = pins.pinned();
        // SAFETY: the cache's threads are asleep, and the child never returns into the test harness.
        let child = unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) } as i32;
        if child == 0 {
            extend_deadline();
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                assert_eq!(grant.revoke().unwrap_err().kind(), ErrorKind::Forked);
                assert_eq!(pinning.register(&pages).unwrap_err().kind(), ErrorKind::Forked);
                pinning.flush();
                drop((pinning, cache, pins));
                // The descriptors that it has inherited would watch its parent's memory.
                let (own, _) = crate::support::cache();
                for _ in 0..2 {
                    assert!(!is_hit(&own, &pages) && is_hit(&own, &pages));
                    pages.unmap_and_map(0..1);
                }
                own.flush();
            }));
            // SAFETY: takes no pointer.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: writes one `int`.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        assert!(pins.pinned() == pinned && is_watched(pages.as_ptr()));
        pages[..8].fill(1);
        assert_eq!(pins.peek(pinning.register(&pages).unwrap().source(), 0), u64::from_ne_bytes([1; 8]));
        assert_eq!(pinning.stats().hits, 1);
    });
}
