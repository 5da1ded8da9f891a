//! However pages go, the next key is for the new ones.

use std::ops::Range;
use std::{mem, slice, thread};

use rdma_heap::io_uring::Ring;
use rdma_heap::{Access, RegistrationCache};
use rdma_heap_test_support::Fresh;

use crate::support::*;

/// Writes `stamp` with the CPU, and reads it back through a key.
#[track_caller]
fn assert_fresh(cache: &RegistrationCache<Ring>, pins: &mut Pins, memory: &mut [u8], stamp: u64) {
    memory[..8].copy_from_slice(&stamp.to_ne_bytes());
    assert_eq!(pins.peek(cache.register(memory).unwrap().source(), 0), stamp);
}

#[test]
fn every_way_of_losing_a_page_invalidates_its_entry() {
    alone_in(&[Setup::Malloc, Setup::Heap, Setup::OrdinaryUser], |_| {
        let mut pins = Pins::new();
        for (way, on_another_thread) in Pages::LOSSES.iter().flat_map(|way| [(way, false), (way, true)]) {
            let (cache, mut pages) = (watching().build(&pins.nic).unwrap(), Pages::new(2));
            assert_fresh(&cache, &mut pins, &mut pages[..page()], 1);
            assert_fresh(&cache, &mut pins, &mut pages[..page()], 2);
            assert_eq!(cache.stats().hits, 1);
            if on_another_thread {
                thread::scope(|scope| scope.spawn(|| way(&mut pages)).join().unwrap());
            } else {
                way(&mut pages);
            }
            assert_fresh(&cache, &mut pins, &mut pages[..page()], 3);
            assert_eq!((cache.stats().misses, cache.stats().invalidations), (2, 1));
        }
    });
}

#[test]
fn a_break_that_shrinks_and_grows_again_has_new_pages() {
    // With the heap as the allocator, nothing else moves the break.
    alone_in(&[Setup::Heap], |_| {
        let mut pins = Pins::new();
        let (cache, len) = (watching().build(&pins.nic).unwrap(), 4 * page());
        for stamp in 1..4 {
            // SAFETY: the bytes are ours until the break goes back.
            unsafe {
                let grown = slice::from_raw_parts_mut(libc::sbrk(len as isize).cast::<u8>(), len);
                assert_fresh(&cache, &mut pins, &mut grown[2 * page()..], stamp);
                libc::sbrk(-(len as isize));
            }
        }
        eventually("each entry was invalidated", || cache.stats().invalidations == 3);
    });
}

#[test]
fn an_unmapped_entry_is_unpinned_with_no_further_call() {
    alone(|| {
        let pins = Pins::new();
        let (cache, before, pages) = (watching().build(&pins.nic).unwrap(), pins.pinned(), Pages::new(4));
        drop(cache.register(&pages).unwrap());
        assert!(pins.pinned() > before);
        drop(pages);
        eventually("the pages were unpinned", || pins.pinned() == before);
    });
}

#[test]
fn a_forgotten_guard_never_makes_a_hit_stale() {
    alone_in(&[Setup::Malloc, Setup::Seccomp], |_| {
        let (mut pins, mut pages) = (Pins::new(), Pages::new(1));
        let (cache, before) = (watching().build(&pins.nic).unwrap(), pins.pinned());
        for (stamp, sharing) in (1..).zip([libc::MAP_SHARED, libc::MAP_PRIVATE, libc::MAP_SHARED]) {
            mem::forget(cache.register(&pages).unwrap());
            pages.map_over(0..1, sharing);
            assert_fresh(&cache, &mut pins, &mut pages, stamp);
        }
        // Nor one that was a hit on somebody else's promise.
        // SAFETY: the pages stay until the guard is dropped.
        let anchor = unsafe { cache.register_raw(pages.as_ptr(), page(), Access::LOCAL_READ) }.unwrap();
        mem::forget(cache.register(&pages).unwrap());
        drop(anchor);
        pages.map_over(0..1, libc::MAP_SHARED);
        assert_fresh(&cache, &mut pins, &mut pages, 9);
        drop(cache);
        assert_eq!(pins.pinned(), before);
    });
}

#[test]
fn a_hole_punched_in_shared_memory_has_no_entry_to_stale() {
    alone(|| {
        let (mut pins, mut pages) = (Pins::new(), Pages::new(1));
        let cache = watching().build(&pins.nic).unwrap();
        pages.map_over(0..1, libc::MAP_SHARED);
        assert_fresh(&cache, &mut pins, &mut pages, 1);
        pages.advise(0..1, libc::MADV_REMOVE);
        assert_fresh(&cache, &mut pins, &mut pages, 2);
    });
}

#[test]
fn a_mapping_that_was_watched_is_not_taken_on_trust_once_a_part_is_replaced() {
    alone(|| {
        let ((cache, _), mut pages) = (cache(), Pages::new(8));
        assert!(!is_hit(&cache, pages.part(0..1)));
        pages.map_over(3..4, libc::MAP_SHARED);
        pages.unmap_and_map(5..6);
        assert_eq!(
            [3, 3, 5, 5].map(|index| is_hit(&cache, pages.part(index..index + 1))),
            [false, false, false, true]
        );
        assert!(is_watched(pages.at(5)));
    });
}

#[test]
fn the_event_for_an_old_mapping_does_not_cost_its_successor_its_entry() {
    alone(|| {
        let ((cache, _), mut pages) = (cache(), Pages::new(1));
        for _ in 0..2000 {
            assert!(!is_hit(&cache, &pages) && is_hit(&cache, &pages));
            pages.unmap_and_map(0..1);
        }
    });
}

#[test]
fn two_caches_both_hear_of_one_unmapping() {
    alone(|| {
        let (caches, mut pages) = ([cache().0, cache().0], Pages::new(1));
        for _ in 0..2 {
            assert!(caches.iter().all(|cache| !is_hit(cache, &pages) && is_hit(cache, &pages)));
            pages.unmap_and_map(0..1);
        }
    });
}

#[test]
fn a_neighbours_unmapping_leaves_an_entry_alone() {
    alone(|| {
        let ((cache, _), mut pages) = (cache(), Pages::new(3));
        assert!(!is_hit(&cache, pages.part(1..2)));
        pages.unmap_and_map(0..1);
        pages.advise(2..3, libc::MADV_DONTNEED);
        assert!(is_hit(&cache, pages.part(1..2)));
    });
}

#[test]
fn invalidating_spares_a_held_key_but_never_serves_it_again() {
    alone(|| {
        let ((cache, device), pages) = (cache(), Pages::new(3));
        let held = cache.register(pages.part(0..1)).unwrap();
        (1..3).for_each(|index| assert!(!is_hit(&cache, pages.part(index..index + 1))));
        cache.invalidate(pages.at(1).wrapping_sub(1), 2);
        assert_eq!((cache.stats().invalidations, cache.stats().entries), (2, 2));
        assert_eq!([0, 1, 2].map(|index| is_hit(&cache, pages.part(index..index + 1))), [false, false, true]);
        device.check_source(&held.source()).unwrap();
        drop(held);
        assert_eq!(device.live().len(), 1 + 3);
        cache.invalidate(std::ptr::null(), usize::MAX);
        assert_eq!(device.live().len(), 1);
    });
}

#[test]
fn watching_does_not_get_in_the_owners_way() {
    alone(|| {
        let (cache, _) = cache();
        let mut mapping = memmap2::MmapMut::map_anon(8 * page()).unwrap();
        assert!(!is_hit(&cache, &mapping[3 * page()..4 * page()]));
        // The kernel can still fault a page in, and the mapping is still one piece.
        std::io::Read::read_exact(&mut std::fs::File::open("/dev/zero").unwrap(), &mut mapping).unwrap();
        // SAFETY: anonymous memory has no file to run past.
        unsafe { mapping.remap(64 * page(), memmap2::RemapOptions::new().may_move(true)) }.unwrap();
    });
}

/// Puts new private pages at `range` of these, by way of System V memory, so that there is no event.
fn replace_silently(pages: &mut Pages, range: Range<usize>) {
    let (start, len) = (pages.at(range.start).cast::<libc::c_void>(), range.len() * page());
    // SAFETY: the range is ours, and ends as private anonymous memory again.
    unsafe {
        let segment = libc::shmget(libc::IPC_PRIVATE, len, 0o600);
        assert_eq!(libc::shmat(segment, start, libc::SHM_REMAP), start);
        libc::shmctl(segment, libc::IPC_RMID, std::ptr::null_mut());
    }
    pages.map_over(range, libc::MAP_PRIVATE);
}

#[test]
fn a_mapping_that_is_replaced_with_no_event_never_hits() {
    alone(|| {
        let (mut pins, (other, _)) = (Pins::new(), cache());
        for (replaced, is_watched_anew) in [(0..16, false), (0..16, true), (3..4, false), (3..12, true)] {
            let (cache, mut pages) = (watching().build(&pins.nic).unwrap(), Pages::new(16));
            let mut send = |pages: &mut Pages, stamp: u64| {
                pages[3 * page()..][..8].copy_from_slice(&stamp.to_ne_bytes());
                assert_eq!(pins.peek(cache.register(pages.part(0..7)).unwrap().source(), 3 * page()), stamp);
            };
            send(&mut pages, 1);
            replace_silently(&mut pages, replaced);
            if is_watched_anew {
                assert!(!is_hit(&other, pages.part(10..11)));
            }
            send(&mut pages, 2);
            send(&mut pages, 3);
            pages.unmap_and_map(3..4);
            send(&mut pages, 4);
            assert_eq!(cache.stats().hits, 1);
        }
    });
}

#[test]
fn a_watched_mapping_that_moves_onto_a_silently_replaced_one_never_hits() {
    alone(|| {
        let mut pins = Pins::new();
        let (cache, mut pages) = (watching().build(&pins.nic).unwrap(), Pages::new(2));
        assert_fresh(&cache, &mut pins, &mut pages[..page()], 1);
        replace_silently(&mut pages, 0..1);
        pages.move_page(1, 0, 0);
        assert_fresh(&cache, &mut pins, &mut pages[..page()], 2);
    });
}

#[test]
fn a_guard_region_never_makes_a_default_cache_stale() {
    const INSTALL: i32 = 102;
    const REMOVE: i32 = 103;
    for hides_the_call in [false, true] {
        Fresh::new().case(hides_the_call).set("INITIAL", "2M").run(|| {
            if hides_the_call {
                fail_on_this_thread(libc::SYS_madvise, Some(page() as u32), libc::EINVAL);
            }
            let mut pins = Pins::new();
            // One that asks to watch changes nothing for one that does not.
            for is_beside_one in [false, true] {
                let _beside = is_beside_one.then(cache);
                let (cache, mut pages) = (RegistrationCache::new(&pins.nic).unwrap(), Pages::new(1));
                assert_fresh(&cache, &mut pins, &mut pages, 1);
                // SAFETY: the page is ours, and is not in use meanwhile.
                let advise = |advice| unsafe { libc::madvise(pages.at(0).cast(), page(), advice) == 0 };
                let is_offered = advise(INSTALL) && advise(REMOVE);
                assert_fresh(&cache, &mut pins, &mut pages, 2);
                assert!(is_offered || cache.stats().hits == 1, "a kernel without the call is watched");
            }
        });
    }
}
