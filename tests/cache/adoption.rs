//! Buffers that the cache has been handed.

use std::thread;

use memmap2::{Mmap, MmapMut};
use rdma_heap::{Access, Error, ErrorKind};

use crate::support::*;

#[test]
fn any_part_of_a_mapped_file_is_a_hit_until_it_is_given_back() {
    alone(|| {
        let (cache, device) = cache();
        // SAFETY: a running program's file cannot be written.
        let file = unsafe { Mmap::map(&std::fs::File::open("/proc/self/exe").unwrap()) }.unwrap();
        let adopted = cache.adopt(file).unwrap();
        assert!(adopted.chunks(4001).all(|part| is_hit(&cache, part)));
        cache.flush();
        assert!(is_hit(&cache, &adopted));
        let file = adopted.give_back();
        assert!(device.live().len() == 1 && !is_hit(&cache, &file));
    });
}

#[test]
fn a_hit_makes_no_probe_even_where_a_watched_entry_would_serve() {
    alone(|| {
        let (cache, _) = cache();
        let (buffer, watched) = (MmapMut::map_anon(64 * page()).unwrap(), Pages::new(1));
        assert!(!is_hit(&cache, &buffer[..8]) && !is_hit(&cache, &watched));
        let adopted = cache.adopt(buffer).unwrap();
        fail_on_this_thread(libc::SYS_ioctl, None, libc::EPERM);
        assert!(is_hit(&cache, &adopted[..8]));
        assert!(!is_hit(&cache, &watched), "a probe that fails proves nothing");
    });
}

#[test]
fn only_a_mutable_adoption_serves_a_write() {
    alone(|| {
        let (cache, device) = cache();
        let mut writable = cache.adopt_mut(vec![1u32; 1000]).unwrap();
        device.check_sink(&cache.register_mut(&mut writable[5..]).unwrap().sink()).unwrap();
        assert_eq!(cache.stats().misses, 0);
        let mut readable = cache.adopt(Box::<[u8]>::from([1; 1000])).unwrap();
        device.check_sink(&cache.register_mut(&mut readable).unwrap().sink()).unwrap();
        assert_eq!(cache.stats().misses, 1);
    });
}

#[test]
fn a_refused_buffer_comes_back() {
    alone(|| {
        let (cache, device) = cache();
        device.fail_registrations(1, libc::EIO);
        let refused = cache.adopt(vec![1u8, 2, 3]).unwrap_err();
        assert_eq!(refused.buffer, [1, 2, 3]);
        assert_eq!(Error::from(refused).kind(), ErrorKind::Device);
    });
}

#[test]
fn a_raw_guard_makes_unwatchable_memory_hit_for_as_long_as_it_lives() {
    alone(|| {
        let ((cache, device), mut pages) = (cache(), Pages::new(4));
        pages.map_over(0..4, libc::MAP_SHARED);
        // SAFETY: the pages outlive the guard.
        let whole = unsafe { cache.register_raw(pages.as_ptr(), pages.len(), Access::LOCAL_READ) }.unwrap();
        let part = cache.register(pages.part(1..2)).unwrap();
        assert_eq!(part.source().key(), whole.key());
        drop(whole);
        device.check_source(&part.source()).unwrap();
        assert!(!is_hit(&cache, pages.part(1..2)));
        drop(part);
        assert_eq!(device.live().len(), 1);
    });
}

#[test]
fn threads_that_hit_while_others_adopt_and_give_back_never_miss() {
    const THREADS: u64 = 4;
    const HITS: u64 = 100_000;
    alone(|| {
        let (cache, device) = cache();
        let adopt = |random: &mut Random| cache.adopt(vec![0u8; 1 + random.below(3000)]).unwrap();
        let lasting: Vec<_> = (0..2000).map(|seed| adopt(&mut Random(seed))).collect();
        thread::scope(|scope| {
            for seed in 0..THREADS {
                let (cache, device, lasting, adopt) = (&cache, &device, &lasting, &adopt);
                scope.spawn(move || {
                    let (mut random, mut passing) = (Random(seed), Vec::new());
                    for _ in 0..HITS {
                        let buffer = &lasting[random.below(lasting.len())];
                        let held = cache.register(&buffer[random.below(buffer.len())..]).unwrap();
                        device.check_source(&held.source()).unwrap();
                        match random.below(1000) {
                            0 => passing.clear(),
                            1..200 => passing.push(adopt(&mut random)),
                            _ => {}
                        }
                    }
                });
            }
        });
        let stats = cache.stats();
        assert_eq!((stats.hits, stats.misses, stats.entries), (THREADS * HITS, 0, lasting.len()));
    });
}
