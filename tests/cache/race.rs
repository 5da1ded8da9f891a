//! The race that the probe closes. `munmap` frees an address before its event is read, so another thread
//! can map that address and ask for a key while the old entry is still there.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use rdma_heap::RegistrationCache;
use rdma_heap::io_uring::Ring;

use crate::support::*;

#[derive(Debug, Default)]
struct Counts {
    rounds: u64,
    /// Rounds in which the key was asked for before `munmap` had returned.
    races: u64,
    stale: u64,
}

/// Each round caches a page, has another thread unmap it, maps it again as soon as the kernel allows, and
/// reads the new page through the key.
fn race(cache: &RegistrationCache<Ring>, pins: &mut Pins, done: impl Fn(&Counts) -> bool) -> Counts {
    let (mut pages, mut random, mut counts) = (Pages::new(1), Random(7), Counts::default());
    let (address, unmapped) = (pages.at(0).expose_provenance(), &AtomicU64::new(0));
    thread::scope(|scope| {
        let (order, orders) = std::sync::mpsc::channel();
        scope.spawn(move || {
            for round in orders {
                // SAFETY: the other thread leaves the page alone until it has mapped it again.
                let status = unsafe { libc::munmap(std::ptr::with_exposed_provenance_mut(address), page()) };
                assert_eq!(status, 0);
                unmapped.store(round, SeqCst);
            }
        });
        while !done(&counts) {
            while unmapped.load(SeqCst) != counts.rounds {
                thread::yield_now();
            }
            counts.rounds += 1;
            if counts.rounds % 1024 == 0 {
                extend_deadline();
            }
            drop(cache.register(&pages).unwrap());
            order.send(counts.rounds).unwrap();
            while pages.fill_hole(0..1).is_err() {
                thread::yield_now();
            }
            pages[..8].copy_from_slice(&counts.rounds.to_ne_bytes());
            // Sweeps across the moments at which the monitor reads the event and the reaper applies it.
            (0..random.below(4) * random.below(64)).for_each(|_| std::hint::spin_loop());
            counts.races += u64::from(unmapped.load(SeqCst) != counts.rounds);
            counts.stale +=
                u64::from(pins.peek(cache.register(&pages).unwrap().source(), 0) != counts.rounds);
        }
    });
    eprintln!("{counts:?}; {:?}", cache.stats());
    counts
}

fn no_stale_hit_in(races: u64) {
    alone(|| {
        let mut pins = Pins::new();
        let cache = watching().build(&pins.nic).unwrap();
        assert_eq!(race(&cache, &mut pins, |counts| counts.races == races).stale, 0);
        assert_eq!(cache.stats().unwatchable, 0, "there was no entry to go stale");
    });
}

#[test]
fn an_address_that_is_mapped_again_before_its_event_is_read_never_hits() {
    no_stale_hit_in(3000);
}

#[test]
#[ignore = "takes minutes"]
fn nor_does_it_in_a_million_races() {
    no_stale_hit_in(1_000_000);
}

/// Runs `body` while other threads each repeat `work`.
fn among_threads(threads: usize, work: impl Fn() + Sync, body: impl FnOnce()) {
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    work();
                }
            });
        }
        let outcome = catch_unwind(AssertUnwindSafe(body));
        stop.store(true, SeqCst);
        outcome.unwrap_or_else(|panic| resume_unwind(panic));
    });
}

/// Their probes answer the racing call's wait, and their flushes end watches around it.
#[test]
fn nor_does_it_while_other_threads_probe_and_end_watches() {
    alone(|| {
        let (mut pins, (other, _), pages) = (Pins::new(), cache(), Pages::new(1));
        let cache = watching().build(&pins.nic).unwrap();
        let probe_and_flush = || {
            (0..16).for_each(|_| drop(other.register(&pages).unwrap()));
            other.flush();
            thread::sleep(Duration::from_micros(20));
        };
        among_threads(1, probe_and_flush, || {
            assert_eq!(race(&cache, &mut pins, |counts| counts.races == 500).stale, 0);
        });
    });
}

#[test]
fn a_watch_that_ends_as_an_entry_is_made_never_leaves_that_entry_unwatched() {
    alone(|| {
        let (mut pins, mut pages) = (Pins::new(), Pages::new(8));
        let (cache, (other, _)) = (watching().build(&pins.nic).unwrap(), cache());
        among_threads(
            1,
            || other.flush(),
            || {
                for stamp in 1..=1000u64 {
                    pages[..8].copy_from_slice(&stamp.to_ne_bytes());
                    assert_eq!(pins.peek(cache.register(pages.part(0..1)).unwrap().source(), 0), stamp);
                    pages.advise(0..1, libc::MADV_DONTNEED);
                }
            },
        );
        assert_eq!((cache.stats().hits, cache.stats().unwatchable), (0, 0));
    });
}

#[test]
fn an_unchanged_buffer_hits_while_other_threads_free_watched_memory() {
    alone(|| {
        let ((cache, _), (other, _), pages) = (cache(), cache(), Pages::new(1));
        let frees = AtomicU64::new(0);
        let free = || {
            drop(other.register(&Pages::new(1)).unwrap());
            frees.fetch_add(1, SeqCst);
        };
        assert!(!is_hit(&cache, &pages));
        among_threads(3, free, || {
            // One call for each free at most, so that calls made while those threads have no CPU do not count.
            let missed = (0..300).filter(|_| {
                let before = frees.load(SeqCst);
                eventually("there was another free", || frees.load(SeqCst) != before);
                !is_hit(&cache, &pages)
            });
            // The wait has a limit, which a very busy machine can pass.
            let misses = missed.count();
            assert!(misses < 60, "{misses} of 300 calls missed");
        });
    });
}

#[test]
fn a_change_that_never_ends_makes_a_call_miss_and_not_hang() {
    alone(|| {
        let ((cache, _), pages) = (cache(), Pages::new(1));
        assert!(!is_hit(&cache, &pages));
        fail_on_this_thread(libc::SYS_ioctl, Some(PROBE as u32), libc::EAGAIN);
        (0..20).for_each(|_| assert!(!is_hit(&cache, &pages)));
    });
}

/// `UFFDIO_CONTINUE`.
const PROBE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xAA, 0x07);

thread_local! {
    static SKIPS_PROBE: Cell<bool> = const { Cell::new(false) };
}

/// Stands in front of libc's, so that a thread can get the answer "watched, and nothing pending" without asking.
#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(descriptor: i32, request: libc::Ioctl, argument: *mut i64) -> i32 {
    // SAFETY: the probe's argument is four words. Any other request goes to the kernel as it is.
    unsafe {
        if request != PROBE || !SKIPS_PROBE.get() {
            return libc::syscall(libc::SYS_ioctl, descriptor, request, argument) as i32;
        }
        *argument.add(3) = -i64::from(libc::EINVAL);
        *libc::__errno_location() = libc::EINVAL;
    }
    -1
}

#[test]
fn without_the_probe_the_same_race_gives_stale_hits() {
    alone(|| {
        let mut pins = Pins::new();
        let cache = watching().build(&pins.nic).unwrap();
        SKIPS_PROBE.set(true);
        let enough = |counts: &Counts| counts.races >= 3000 && counts.stale != 0 || counts.races == 300_000;
        assert_ne!(race(&cache, &mut pins, enough).stale, 0);
    });
}
