//! The race that the probe closes. `munmap` frees an address before its event is read, so another thread
//! can map that address and ask for a key while the old entry is still there.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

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
        let cache = RegistrationCache::new(&pins.nic).unwrap();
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

/// Seccomp takes the probe out: it gives the kernel's answer for "nothing is pending", without asking.
#[test]
fn without_the_probe_the_same_race_gives_stale_hits() {
    alone(|| {
        let mut pins = Pins::new();
        let cache = RegistrationCache::new(&pins.nic).unwrap();
        let write_protect = libc::_IOWR::<[u64; 3]>(0xAA, 0x06) as u32;
        fail_on_this_thread(libc::SYS_ioctl, Some(write_protect), libc::EINVAL);
        let enough = |counts: &Counts| counts.races >= 3000 && counts.stale != 0 || counts.races == 300_000;
        assert_ne!(race(&cache, &mut pins, enough).stale, 0);
    });
}
