//! Taking stacks where an unwinder could hang or crash, and forgetting those that hold nothing.

use std::ffi::{c_int, c_void};
use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rdma_heap_test_support::{KIB, MIB, Random, alone, eventually};

use crate::reader::{Profile, at, block, files_in, folder, leak, profiled, profiles_of, site};

#[test]
fn a_stack_is_taken_while_another_thread_holds_the_loaders_lock() {
    static IS_HELD: AtomicBool = AtomicBool::new(false);
    unsafe extern "C" fn hold(_: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        let start = Instant::now();
        IS_HELD.store(true, SeqCst);
        while IS_HELD.load(SeqCst) && start.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_millis(1));
        }
        IS_HELD.store(false, SeqCst);
        1
    }
    let body = || {
        // SAFETY: the callback uses none of its arguments.
        let holder =
            std::thread::spawn(|| unsafe { libc::dl_iterate_phdr(Some(hold), std::ptr::null_mut()) });
        eventually("the lock is held", || IS_HELD.load(SeqCst));
        site::<0>(&mut || leak(64 * MIB, 64 * MIB));
        assert!(IS_HELD.swap(false, SeqCst), "the allocation waited for the loader");
        holder.join().unwrap();
    };
    if let Some([_, exit]) = profiles_of(|run| run.set("CHECK", "1"), body) {
        exit.assert_split(&[(at::<0>(), 64 * MIB)]);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_stack_goes_through_a_signal_and_ends_at_a_wrong_table() {
    // SAFETY: it keeps to the calling convention, and only its table is wrong.
    #[unsafe(naked)]
    extern "C" fn calls_with_a_wrong_table(function: extern "C" fn(c_int)) {
        std::arch::naked_asm!(
            ".cfi_startproc",
            "push rbp",
            "movabs rbp, 0x7fffffffffff0000",
            ".cfi_def_cfa rbp, 16",
            "call rdi",
            "pop rbp",
            "ret",
            ".cfi_endproc",
        )
    }
    extern "C" fn allocate(_: c_int) {
        site::<0>(&mut || leak(64 * MIB, 64 * MIB));
    }
    let body = || {
        // SAFETY: the signal is raised by this thread, while it is not in the allocator.
        site::<1>(&mut || unsafe {
            libc::signal(libc::SIGUSR1, allocate as *const () as usize);
            libc::raise(libc::SIGUSR1);
        });
        site::<2>(&mut || calls_with_a_wrong_table(allocate));
    };
    let Some([_, exit]) = profiles_of(|run| run, body) else { return };
    exit.assert_split(&[(at::<0>(), 128 * MIB), (at::<1>(), 64 * MIB), (at::<2>(), 0)]);
}

/// Runs `work` under one of a million stacks.
fn descend(path: usize, depth: usize, work: &mut dyn FnMut()) {
    let Some(depth) = depth.checked_sub(1) else { return work() };
    black_box([site::<8>, site::<9>][path >> depth & 1])(&mut || descend(path, depth, work));
}

fn anonymous_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * KIB
}

#[test]
fn stacks_that_hold_nothing_take_no_memory_and_no_lines() {
    const STACKS: usize = 60_000;
    let folder = folder();
    let body = || {
        site::<0>(&mut || drop(block(256 * MIB)));
        site::<1>(&mut || leak(8 * MIB, 8 * MIB));
        let (mut random, before) = (Random(1), anonymous_bytes());
        (0..STACKS).for_each(|_| descend(random.below(1 << 20), 20, &mut || drop(block(MIB))));
        let growth = anonymous_bytes().saturating_sub(before);
        assert!(growth < 12 * MIB, "{growth} bytes");
    };
    if profiled().set("PROFILE_RATE", "16K").run(body).is_some() {
        let [exit, peak] = &files_in(&folder, ".heap")[..] else { panic!() };
        Profile::read(peak).assert_split(&[(at::<0>(), 256 * MIB), (at::<1>(), 0)]);
        Profile::read(exit).assert_split(&[(at::<0>(), 0), (at::<1>(), 8 * MIB)]);
        let text = std::fs::read_to_string(exit).unwrap();
        let ever: usize = text.split(['[', ':']).nth(3).unwrap().parse().unwrap();
        assert!(text.len() < 256 * KIB && ever > STACKS, "{} bytes, {ever} blocks", text.len());
    }
}

#[test]
fn the_checked_mode_keeps_a_blocks_stack_while_it_forgets_others() {
    /// Each copy is another place in the code, and so gives other stacks within the few frames that are kept.
    #[inline(never)]
    fn fan(path: usize, depth: usize) {
        macro_rules! calls {
            ($($turn:literal)*) => {$(if path % 8 == $turn { fan(path / 8, depth - 1); black_box($turn); })*};
        }
        if depth == 0 {
            return drop(block(32 * KIB));
        }
        calls!(0 1 2 3 4 5 6 7);
    }
    let body = || {
        let old = std::mem::ManuallyDrop::new(block(100));
        (0..8usize.pow(4)).for_each(|path| fan(path, black_box(4)));
        // SAFETY: the checked mode ends the process at the second free, before it touches anything.
        (0..2).for_each(|_| drop(black_box(unsafe { std::ptr::read(&*old) })));
    };
    if let Some(report) = alone().set("CHECK", "1").run_to_abort(body) {
        assert!(report.contains("It was allocated by") && report.contains("It was freed by"), "{report}");
    }
}
