//! The mappings that watching adds to a process are capped, and its watches go with their entries.

use std::{ptr, slice};

use rdma_heap::testing::TestDevice;
use rdma_heap::{RegistrationCache, Unwatchable};

use crate::support::*;

/// The blocks of an allocator that maps each one beside the last, and writes its header.
struct Blocks {
    space: Pages,
    used: usize,
}

impl Blocks {
    fn new(most: usize) -> Self {
        let space = Pages::new(most);
        // SAFETY: the pages are ours, and each is mapped again before it is borrowed.
        assert_eq!(unsafe { libc::mprotect(space.at(0).cast(), most * page(), libc::PROT_NONE) }, 0);
        Self { space, used: 0 }
    }

    fn allocate(&mut self) -> &[u8] {
        self.space.map_over(self.used..self.used + 1, libc::MAP_PRIVATE);
        // SAFETY: just mapped, and not borrowed.
        unsafe { self.space.at(self.used).write(1) };
        self.used += 1;
        // SAFETY: the page has just been mapped, and stays while `self` is borrowed.
        unsafe { slice::from_raw_parts(self.space.at(self.used - 1), page()) }
    }
}

fn malloc_blocks_level_off(size: usize, registrations: usize) {
    alone(|| {
        let ((cache, _), before) = (cache(), mappings());
        for _ in 0..6000 {
            // SAFETY: the block is never freed, and these bytes of it are written first.
            let block = unsafe {
                let block = ptr::NonNull::new(libc::malloc(size)).unwrap().cast::<u8>();
                block.write_bytes(1, 64);
                slice::from_raw_parts(block.as_ptr(), 64)
            };
            (0..registrations).for_each(|_| drop(cache.register(block).unwrap()));
        }
        assert!(mappings() < before + 1536, "{} from {before}", mappings());
        assert_eq!(cache.stats().last_unwatchable, Some(Unwatchable::TooManyMappings));
    });
}

#[test]
fn malloc_blocks_with_mappings_of_their_own_do_not_use_up_the_mappings() {
    malloc_blocks_level_off(256 << 10, 1);
}

#[test]
fn nor_do_blocks_that_make_an_arena_grow_and_are_sent_more_than_once() {
    malloc_blocks_level_off(100 << 10, 5);
}

#[test]
fn the_cap_on_mappings_holds_whatever_the_cap_on_entries() {
    alone(|| {
        for (max_entries, most) in [(8, 256), (usize::MAX, 1536)] {
            let builder = watching().max_entries(max_entries);
            let ((cache, _), mut blocks) = (cache_with(builder, TestDevice::new()), Blocks::new(4000));
            let before = mappings();
            (0..4000).for_each(|_| assert!(!is_hit(&cache, blocks.allocate())));
            assert!(mappings() < before + most, "{} from {before}", mappings());
        }
    });
}

#[test]
fn at_the_cap_a_buffer_that_is_used_again_is_still_kept_and_freeing_lifts_the_cap() {
    alone(|| {
        let ((cache, _), mut blocks) = (cache(), Blocks::new(2001));
        (0..2000).for_each(|_| assert!(!is_hit(&cache, blocks.allocate())));
        let reused = blocks.allocate();
        assert!(!is_hit(&cache, reused) && !is_hit(&cache, &Pages::new(1)));
        assert!((0..16).any(|_| is_hit(&cache, reused)));
        // With the watches ended, the unmapping has no event.
        cache.flush();
        drop(blocks);
        eventually("a new buffer was kept at once", || {
            let pages = Pages::new(1);
            drop(cache.register(&pages).unwrap());
            let is_kept = is_hit(&cache, &pages);
            cache.invalidate(pages.as_ptr(), pages.len());
            is_kept
        });
    });
}

#[test]
fn mappings_that_were_apart_anyway_do_not_count_against_the_cap() {
    alone(|| {
        let (cache, _) = cache_with(watching().max_entries(4000), TestDevice::new());
        let (fenced, mut striped) = ((0..2000).map(|_| Pages::new(1)).collect::<Vec<_>>(), Pages::new(2000));
        (0..2000).step_by(2).for_each(|index| striped.advise(index..index + 1, libc::MADV_DONTDUMP));
        for buffer in fenced.iter().map(|pages| &pages[..]).chain(striped.chunks(page())) {
            assert!(!is_hit(&cache, buffer) && is_hit(&cache, buffer));
        }
    });
}

#[test]
fn holes_that_the_program_fills_in_a_watched_mapping_end_the_watching_at_the_cap() {
    alone(|| {
        let ((cache, _), mut pages) = (cache(), Pages::new(2000));
        pages.fill(1);
        (0..2000).step_by(2).for_each(|index| assert!(!is_hit(&cache, pages.part(index..index + 1))));
        for index in (1..2000).step_by(2) {
            pages.map_over(index..index + 1, libc::MAP_PRIVATE);
            pages[index * page()] = 1;
        }
        eventually("nothing was watched", || cache.stats().entries == 0 && !is_watched(pages.at(0)));
        assert!(!is_hit(&cache, pages.part(0..1)) && !is_hit(&cache, pages.part(0..1)));
        assert_eq!(cache.stats().last_unwatchable, Some(Unwatchable::TooManyMappings));
    });
}

#[test]
fn a_watch_goes_with_the_last_entry_in_its_mapping_however_that_goes() {
    type Way = fn(&mut Option<RegistrationCache<TestDevice>>, &mut Pages);
    let ways: [Way; 5] = [
        |cache, _| *cache = None,
        |cache, _| cache.as_ref().unwrap().flush(),
        |cache, pages| cache.as_ref().unwrap().invalidate(pages.at(0), 1),
        |cache, _| drop(cache.as_ref().unwrap().register(&Pages::new(1)).unwrap()),
        |_, pages| pages.advise(0..1, libc::MADV_DONTNEED),
    ];
    alone(|| {
        for way in ways {
            let (cache, _) = cache_with(watching().max_entries(1), TestDevice::new());
            let mut pages = Pages::new(4);
            assert!(!is_hit(&cache, pages.part(0..1)) && is_watched(pages.at(3)));
            let mut cache = Some(cache);
            way(&mut cache, &mut pages);
            eventually("the watch ended", || !is_watched(pages.at(0)) && !is_watched(pages.at(3)));
        }
    });
}

#[test]
fn a_watch_stays_for_another_caches_entry_and_begins_again_for_a_new_one() {
    alone(|| {
        let ((first, _), (second, _), mut pages) = (cache(), cache(), Pages::new(8));
        for _ in 0..2 {
            assert!(!is_hit(&first, pages.part(0..1)) && !is_hit(&second, pages.part(7..8)));
            first.flush();
            assert!(is_watched(pages.at(0)) && is_hit(&second, pages.part(7..8)));
            pages.advise(7..8, libc::MADV_DONTNEED);
            assert!(!is_hit(&second, pages.part(7..8)));
            second.flush();
            assert!(!is_watched(pages.at(0)));
        }
    });
}

#[test]
fn a_part_that_is_cut_off_from_every_entry_loses_its_watch() {
    alone(|| {
        let ((cache, _), mut pages) = (cache(), Pages::new(5));
        assert!(!is_hit(&cache, pages.part(0..1)));
        pages.map_over(2..3, libc::MAP_SHARED);
        eventually("the far part was let go", || !is_watched(pages.at(4)));
        assert!(is_hit(&cache, pages.part(0..1)));
    });
}

#[test]
fn a_mapping_that_has_grown_or_moved_loses_its_watch_in_one_piece() {
    alone(|| {
        for moves in [false, true] {
            let ((cache, _), pages) = (cache(), Pages::new(16));
            let (from, to) = (pages.at(0), pages.at(if moves { 8 } else { 0 }));
            let flags = if moves { libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED } else { 0 };
            // SAFETY: the pages are ours, and only those that are mapped are borrowed.
            unsafe {
                assert_eq!(libc::munmap(pages.at(2).cast(), 14 * page()), 0);
                assert!(!is_hit(&cache, slice::from_raw_parts(from, page())));
                assert_eq!(libc::mremap(from.cast(), 2 * page(), 4 * page(), flags, to).cast(), to);
                assert!(is_watched(to.add(3 * page())));
                cache.flush();
                assert!(!is_watched(to) && !is_watched(to.add(3 * page())));
                assert_eq!(libc::mremap(to.cast(), 4 * page(), 6 * page(), 0).cast(), to);
            }
            // Another thread may have mapped something in the holes.
            std::mem::forget(pages);
        }
    });
}
