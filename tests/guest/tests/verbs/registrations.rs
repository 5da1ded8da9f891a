//! How often memory is registered, and that every key that `locate` gives is the right one.

use rdma_heap::{Device, ErrorKind, Verbs};
use rdma_heap_guest_tests::{Rig, fresh, is_pattern, kernel, pattern, port, while_threads_allocate};
use rdma_heap_test_support::{MIB, assert_error, eventually};

use crate::preallocated;

#[test]
fn a_preallocated_heap_registers_once_for_2000_messages() {
    for pages in ["transparent", "2M"] {
        preallocated("64M").set("PAGES", pages).run(|| {
            let before = kernel::registrations();
            let rig = Rig::new("rxe0");
            for message in 0..2000 {
                let len =
                    if message % 500 == 0 { 3 * MIB } else { 1 + message * 7919 % (1 << (message % 16)) };
                rig.carry(message as u64, len);
            }
            assert_eq!((kernel::registrations() - before, kernel::pinned()), (1, 64 * MIB));
            assert_eq!(rdma_heap::stats().registrations_made, 1);
            assert_eq!(crate::pages::huge(), 64 * MIB);
        });
    }
}

#[test]
fn a_heap_grown_to_a_gigabyte_registers_at_most_40_times_and_gives_it_back() {
    fresh().run(|| {
        let before = kernel::registrations();
        let rig = Rig::new("rxe0");
        // Locating each block at once pins each region as soon as it exists, which is the worst case.
        let grow = |seed| {
            let mut block = vec![0; MIB / 2];
            rig.nic.locate(&block).unwrap();
            if seed % 32 == 0 {
                rig.carry_into(seed, &mut block[MIB / 2 - 100..]);
            }
            block
        };
        let blocks: Vec<_> = (0..2048).map(grow).collect();
        let registrations = kernel::registrations() - before;
        println!("{registrations} registrations");
        assert!((2..=40).contains(&registrations) && kernel::pinned() >= 1024 * MIB);
        drop(blocks);
        eventually("only the first region is pinned", || kernel::pinned() == 64 * MIB);
        rig.carry(0, MIB);
    });
}

#[test]
fn a_region_that_is_released_and_taken_again_gets_a_key_for_its_new_pages() {
    fresh().set("INITIAL", "4M").run(|| {
        let rig = Rig::new("rxe0");
        for seed in 0..5 {
            rig.carry_into(seed, &mut vec![0; 16 * MIB][9 * MIB..][..5000]);
            rdma_heap::trim();
            assert_eq!(kernel::pinned(), 4 * MIB);
        }
    });
}

#[test]
fn reserving_registers_ahead_and_try_locate_never_registers() {
    fresh().set("INITIAL", "4M").run(|| {
        let rig = Rig::new("rxe0");
        let (unregistered, before) = (vec![0u8; 8 * MIB], kernel::registrations());
        assert_error(rig.nic.try_locate(&unregistered), ErrorKind::NotRegistered, &["reserve"]);
        assert_eq!(kernel::registrations(), before);
        rig.nic.reserve(32 * MIB).unwrap();
        let before = kernel::registrations();
        rig.carry_into(1, &mut vec![0; 30 * MIB][29 * MIB..][..5000]);
        assert_eq!(kernel::registrations(), before);
    });
}

#[test]
fn odd_ranges_get_the_right_key_or_an_error() {
    preallocated("8M").run(|| {
        let rig = Rig::new("rxe0");
        let mut block = vec![0u8; MIB];
        rig.carry_into(1, &mut block[MIB / 2..][..1]);
        assert!(block.iter().enumerate().all(|(at, &byte)| byte == 0 || at == MIB / 2));
        rig.carry_into(2, &mut Vec::new());
        rig.carry_into(3, &mut block[MIB..]);

        static FIXED: [u8; 64] = [1; 64];
        assert_error(rig.nic.locate(&FIXED), ErrorKind::NotInHeap, &[]);
        assert_error(rig.nic.locate_mut(&mut [0u8; 64]), ErrorKind::NotInHeap, &[]);
    });
}

#[test]
fn two_devices_each_have_their_own_keys_for_one_heap() {
    preallocated("16M").run(|| {
        let before = kernel::registrations();
        let (first, second) = (Rig::new("rxe0"), Rig::new("rxe1"));
        assert_eq!((kernel::registrations() - before, kernel::pinned()), (2, 32 * MIB));

        let across = first.port.loopback_to(&second.port).unwrap();
        let (message, mut arrived) = (pattern(1, 100_000), vec![0; 100_000]);
        let (source, sink) =
            (first.nic.locate(&message).unwrap(), second.nic.locate_mut(&mut arrived).unwrap());
        // SAFETY: both are bytes.
        unsafe { across.send(source, sink) }.unwrap();
        assert!(is_pattern(1, &arrived));

        drop(first);
        assert_eq!(kernel::pinned(), 16 * MIB);
        second.carry(2, 5000);
    });
}

#[test]
fn attaching_one_domain_twice_shares_its_registration() {
    preallocated("16M").run(|| {
        let before = kernel::registrations();
        let rig = Rig::new("rxe0");
        let again = rdma_heap::attach(rig.port.verbs().unwrap()).unwrap();
        assert_eq!(kernel::registrations() - before, 1);
        again.detach().expect_err("the first handle is left");
        rig.carry(1, 5000);
        rig.nic.detach().unwrap();
        assert_eq!(kernel::pinned(), 0);
    });
}

#[test]
fn the_attachment_keeps_the_ibverbs_domain_alive() {
    preallocated("16M").run(|| {
        // The port, and with it our only handle on the domain, goes at the end of this line.
        let nic = rdma_heap::attach(port("rxe1").verbs().unwrap()).unwrap();
        assert_eq!((nic.device().name(), kernel::pinned()), ("rxe1", 16 * MIB));
        std::thread::spawn(|| nic.detach().unwrap()).join().unwrap();
        assert_eq!(kernel::pinned(), 0);
    });
}

#[test]
fn relaxed_ordering_reaches_the_kernel() {
    const TRACE: &str = "/sys/kernel/tracing/trace";
    // The access flags are the fifth argument, and the flag is bit 20.
    let _probe = kernel::Change::shell(
        "cd /sys/kernel/tracing; echo 'p:flags/reg rxe_reg_user_mr access=$arg5:x32' >>kprobe_events
         echo 1 >events/flags/enable; : >trace",
        "cd /sys/kernel/tracing; echo 0 >events/flags/enable; echo -:flags/reg >>kprobe_events",
    );
    preallocated("16M").run(|| {
        Rig::with("rxe0", Verbs::with_relaxed_ordering).carry(1, 100_000);
        Rig::new("rxe0").carry(2, 100_000);
        let trace = std::fs::read_to_string(TRACE).unwrap();
        let flags: Vec<_> = trace.lines().filter_map(|line| Some(line.split_once("access=")?.1)).collect();
        assert_eq!(flags, ["0x100001", "0x1"]);
    });
}

#[test]
fn devices_come_and_go_while_threads_allocate() {
    fresh().set("INITIAL", "4M").run(|| {
        let before = (kernel::registrations(), kernel::deregistrations());
        let come_and_go = |name| {
            for seed in 0..10 {
                let rig = Rig::new(name);
                rig.carry_into(seed, &mut vec![0; 6 * MIB][5 * MIB..][..5000]);
                rdma_heap::trim();
                rig.carry(seed, 5000);
            }
        };
        while_threads_allocate(4, || {
            std::thread::scope(|scope| {
                ["rxe0", "rxe1"].into_iter().for_each(|name| _ = scope.spawn(move || come_and_go(name)))
            });
        });
        assert_eq!(kernel::pinned(), 0);
        assert_eq!(kernel::registrations() - before.0, kernel::deregistrations() - before.1);
    });
}
