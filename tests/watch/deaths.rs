//! Profiles of processes that never reach `exit`, and what keeping them on disk must not do to a program.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use rdma_heap_test_support::{MIB, eventually, in_fork};

use crate::reader::{Profile, at, block, files_in, folder, leak, profiled, site};

/// Waits until a peak on disk has this many bytes under the function.
fn wait_for_peak(folder: &Path, function: *const (), bytes: usize) {
    let has_it = |file: &std::path::PathBuf| Profile::read(file).under(function) as usize == bytes;
    eventually("the peak is on disk", || files_in(folder, "peak.heap").iter().any(has_it));
}

fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn a_process_that_aborts_leaves_its_peak_and_no_sign_of_an_exit() {
    let folder = folder();
    let body = || {
        site::<0>(&mut || leak(256 * MIB, 256 * MIB));
        wait_for_peak(&folder, at::<0>(), 256 * MIB);
        // Too little to wake the writer, and freed before its next round.
        site::<1>(&mut || drop(block(32 * MIB)));
        wait_for_peak(&folder, at::<1>(), 32 * MIB);
        std::process::abort();
    };
    if profiled().run_to_abort(body).is_some() {
        let timeline = fs::read_to_string(&files_in(&folder, "timeline")[0]).unwrap();
        assert!(timeline.contains("\nat ") && !timeline.contains("\nexit"), "{timeline}");
        assert!(files_in(&folder, "exit.heap").is_empty());
    }
}

#[test]
fn a_forked_worker_keeps_a_peak_of_its_own_on_disk() {
    let folder = folder();
    profiled().run(|| {
        site::<0>(&mut || leak(64 * MIB, 64 * MIB));
        let worker = || {
            site::<1>(&mut || leak(64 * MIB, 64 * MIB));
            wait_for_peak(&folder, at::<1>(), 64 * MIB);
        };
        assert_eq!(in_fork(worker), 0);
        assert_eq!(files_in(&folder, "timeline").len(), 2);
    });
}

#[test]
fn another_process_with_the_same_pid_keeps_its_files() {
    let folder = folder();
    profiled().run(|| {
        let child = || {
            let theirs =
                ["timeline", "exit.heap"].map(|end| folder.join(format!("pid-{}.{end}", std::process::id())));
            theirs.iter().for_each(|file| fs::write(file, "theirs").unwrap());
            site::<1>(&mut || leak(64 * MIB, 64 * MIB));
            wait_for_peak(&folder, at::<1>(), 64 * MIB);
            assert!(theirs.iter().all(|file| fs::read(file).unwrap() == b"theirs"));
        };
        assert_eq!(in_fork(child), 0);
    });
}

/// The kernel lets only a process with one thread enter a user namespace.
#[test]
fn a_small_wrapper_gets_no_thread() {
    profiled().set("PROFILE_RATE", "1K").run(|| {
        let wrapper = || {
            leak(1000, 100_000);
            assert_eq!(threads(), 1);
        };
        assert_eq!(in_fork(wrapper), 0);
    });
}

#[test]
fn the_writer_takes_none_of_the_programs_descriptors() {
    let folder = folder();
    profiled().run(|| {
        let lowest = || File::open("/dev/null").unwrap().as_raw_fd();
        let before = lowest();
        for _ in 0..4 {
            leak(64 * MIB, 64 * MIB);
            (0..20_000).for_each(|_| assert_eq!(lowest(), before));
        }
        site::<0>(&mut || leak(256 * MIB, 256 * MIB));
        wait_for_peak(&folder, at::<0>(), 256 * MIB);
    });
}

#[test]
fn a_process_at_rest_rewrites_no_profile() {
    let folder = folder();
    profiled().set("PROFILE_RATE", "64M").run(|| {
        site::<0>(&mut || drop(block(2048 * MIB)));
        wait_for_peak(&folder, at::<0>(), 2048 * MIB);
        let file = &files_in(&folder, "peak.heap")[0];
        fs::remove_file(file).unwrap();
        drop(block(1024 * MIB));
        sleep(Duration::from_millis(1200));
        assert!(!file.exists());
    });
}
