//! A program that closes descriptors which are not its own, as daemons do, and opens others in their place.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;

use rdma_heap::{CacheMode, Unwatchable};

use crate::support::*;

/// Puts `file` at each of these numbers.
fn replace(numbers: &[i32], file: i32) {
    for &number in numbers {
        // SAFETY: it is not safe, but programs do it.
        assert_eq!(unsafe { libc::dup2(file, number) }, number);
    }
}

#[test]
fn a_file_that_takes_the_monitors_number_loses_no_data_and_nothing_hangs() {
    alone(|| {
        for taken in [0..1, 1..2, 0..2] {
            let before = userfaultfds();
            let ((cache, _), mut pages) = (cache(), Pages::new(1));
            assert!(!is_hit(&cache, &pages));
            let ours = Vec::from_iter(userfaultfds().into_iter().filter(|number| !before.contains(number)));
            let (mut reader, mut writer) = io::pipe().unwrap();
            replace(&ours[taken.clone()], reader.as_raw_fd());
            writer.write_all(&[7; 100]).unwrap();
            // SAFETY: takes no pointer.
            let is_open = |&number: &i32| unsafe { libc::fcntl(number, libc::F_GETFD) } != -1;
            assert_eq!(run_forked(|| assert!(ours[taken].iter().all(is_open)), || ()), 0);

            pages.unmap_and_map(0..1);
            assert!(!is_hit(&cache, &pages) && !is_hit(&cache, &pages));
            assert_eq!(cache.stats().mode, CacheMode::Unwatched(Unwatchable::Closed));
            drop(writer);
            assert_eq!(reader.read_to_end(&mut Vec::new()).unwrap(), 100);
        }
    });
}

#[test]
fn after_closing_every_descriptor_pages_are_unpinned_and_a_new_cache_works() {
    alone(|| {
        let ((cache, device), mut pages) = (cache(), Pages::new(1));
        assert!(!is_hit(&cache, &pages));
        // SAFETY: nothing of the test's is open.
        assert_eq!(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) }, 0);
        pages.unmap_and_map(0..1);
        eventually("the entry went", || device.live().len() == 1);
        let (new, _) = crate::support::cache();
        assert!(!is_hit(&new, &pages) && is_hit(&new, &pages) && !is_hit(&cache, &pages));
    });
}

/// An epoll descriptor answers the probe with the same `EINVAL` as a quiet userfaultfd.
#[test]
fn another_files_answer_is_never_taken_for_the_probes() {
    alone(|| {
        let ((cache, _), pages) = (cache(), Pages::new(1));
        assert!(!is_hit(&cache, &pages) && is_hit(&cache, &pages));
        // SAFETY: takes no pointer.
        replace(&userfaultfds(), unsafe { libc::epoll_create1(0) });
        assert!(!is_hit(&cache, &pages));
    });
}

#[test]
fn the_monitor_keeps_none_of_the_programs_files_open() {
    alone(|| {
        let (mut reader, writer) = io::pipe().unwrap();
        let _watching = cache();
        drop(writer);
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
    });
}
