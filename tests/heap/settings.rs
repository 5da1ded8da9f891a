use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rdma_heap::Size;
use rdma_heap::internal::VARIABLES;
use rdma_heap::testing::TestDevice;
use rdma_heap::{ErrorKind, Pages, Settings, check_settings, measure_stats, stats};
use rdma_heap_test_support::*;

#[test]
fn every_spelling_of_a_size_is_binary() {
    for spelling in ["2M", "2m", "2MB", "2Mi", "2MiB", "2 MiB", "2097152", " 2048k\r\n", "0.001953125G"] {
        let first_region = || rdma_heap::attach(TestDevice::new()).unwrap().device().registered_bytes();
        let errors = alone().set("INITIAL", spelling).run(|| assert_eq!(first_region(), 2 * MIB));
        assert!(errors.is_none_or(|errors| errors.is_empty()));
    }
}

#[test]
fn a_bad_value_is_refused_by_name_and_value_and_the_program_runs() {
    let sizes = ["-1", "2X", "1,5G", "99999999999999999999", "9999999T", "2 2M", "1.5", "1e9", "M"]
        .map(|value| ("LIMIT", value));
    let others = [
        ("LIMIT", "4096"),
        ("PAGES", "4M"),
        ("BASE", "0xZZ"),
        ("NUMA_NODE", "-1"),
        ("UPKEEP", "2"),
        ("REPORT", "all"),
    ];
    for (name, value) in sizes.into_iter().chain(others) {
        alone().set(name, value).run_saying(&[&format!("RDMA_HEAP_{name}=\"{value}\"")], || {
            assert_eq!(vec![1u8; 100 * MIB][MIB], 1);
            assert_mentions(&check_settings().unwrap_err(), &[name, value]);
        });
    }
}

#[test]
fn a_bad_value_is_printed_as_text() {
    alone().set("LIMIT", OsStr::from_bytes(b"1\n\x1b[2J%s\xff")).run_saying(&[r"1\n\x1b[2J%s\xff"], || ());
    alone().set("LIMIT", "x".repeat(5000)).run_saying(&["xxx...", "ignored"], || ());
}

proptest! {
    #![proptest_config(Config { cases: 20_000, rng_seed: RngSeed::Fixed(26), failure_persistence: None, ..Config::default() })]

    #[test]
    fn what_a_parser_accepts_it_can_read_back(text in "[0-9]{0,22}[.,eE_ -]?[0-9]{0,22} ?[kKmMgGtTpPeEx]?i?[bB]?|0x[0-9a-f]{0,18}|\\PC{0,12}") {
        for variable in &VARIABLES {
            if let Ok(settings) = (variable.apply)(Settings::new(), &text) {
                let shown = (variable.show)(&settings).unwrap();
                prop_assert!((variable.apply)(Settings::new(), &shown).is_ok(), "{shown}");
            }
        }
    }

    #[test]
    fn a_size_is_exact_or_too_large(number: u64, shift in 0..64u32, unit in 0..6usize) {
        let number = number >> shift;
        let exact = u128::from(number) << (10 * unit);
        let parsed = Size::parse(&format!("{number}{}", ["", "K", "MB", "Gi", " TiB", "p"][unit]));
        prop_assert_eq!(parsed.ok().map(|size| size.0 as u128), (exact <= isize::MAX as u128).then_some(exact));
    }
}

#[test]
fn base_places_the_heap() {
    alone().set("BASE", "0x200000000000").run(|| {
        check_settings().unwrap();
        assert_eq!(rdma_heap::base().addr(), 0x2000_0000_0000);
    });
}

#[test]
fn a_base_that_cannot_be_had_says_why() {
    let elsewhere = || {
        assert_eq!(check_settings().unwrap_err().kind(), ErrorKind::InvalidInput);
        assert!(rdma_heap::base().addr().is_multiple_of(rdma_heap::size()));
    };
    alone().set("BASE", "0x200000001000").run_saying(&["0x200000001000", "multiple"], elsewhere);
    alone().set("BASE", "0x4000000000000000").run_saying(&["no such addresses"], elsewhere);
}

#[test]
fn the_limit_is_hard_and_the_heap_goes_on_after_it() {
    alone().set("INITIAL", "8M").set("LIMIT", "101M").run_saying(&["RDMA_HEAP_LIMIT", "101 MiB"], || {
        let mut blocks = Vec::with_capacity(200);
        loop {
            let mut block = Vec::<u8>::new();
            let Ok(()) = block.try_reserve_exact(MIB) else { break };
            blocks.push(block);
        }
        let count = blocks.len();
        drop(blocks);
        assert!(count >= 95 && stats().committed.peak <= 101 * MIB, "{count}");
        assert!(Vec::<u8>::new().try_reserve_exact(80 * MIB).is_ok());
    });
}

#[test]
fn an_initial_size_that_cannot_be_had_does_not_abort() {
    alone()
        .set("INITIAL", "100T")
        .run_saying(&["RDMA_HEAP_INITIAL=100 TiB"], || assert!(check_settings().is_err()));
    alone().set("INITIAL", "1G").set("LIMIT", "33M").run_saying(
        &["INITIAL (1 GiB)", "LIMIT (33 MiB)"],
        || {
            assert_eq!(stats().committed.current, 32 * MIB);
        },
    );
}

#[test]
fn a_small_address_space_limit_still_runs() {
    alone().before(with_512_mib_of_addresses).run_saying(&["ulimit -v"], || {
        assert!(rdma_heap::base().addr().is_multiple_of(rdma_heap::size()));
        assert!(Vec::<u8>::new().try_reserve(GIB).is_err());
        let threads = [1u8, 2, 3, 4].map(|n| std::thread::spawn(move || vec![vec![n; 25 * KIB]; 1024]));
        let blocks = threads.map(|thread| thread.join().unwrap());
        assert_eq!(blocks.map(|blocks| blocks[1023][0]), [1, 2, 3, 4]);
    });
}

fn without_transparent_pages() {
    // SAFETY: takes no pointer.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize) }, 0);
}

#[test]
fn with_transparent_pages_off_the_fallback_is_reported_and_counted_by_the_kernel() {
    alone().before(without_transparent_pages).run_saying(&["PR_SET_THP_DISABLE"], || {
        let data = std::hint::black_box(vec![1u8; 32 * MIB]);
        let stats = measure_stats();
        let expected = if stats.pages == Some(Pages::Huge2M) { 64 * MIB } else { 0 };
        assert_eq!((stats.huge.unwrap().current, stats.notices.len(), data[0]), (expected, 1, 1));
    });
}

#[test]
fn base_pages_are_base_pages() {
    alone().set("PAGES", "base").run(|| {
        let _data = std::hint::black_box(vec![1u8; 32 * MIB]);
        assert_eq!((measure_stats().huge.unwrap().current, stats().pages), (0, Some(Pages::Base)));
    });
}

#[test]
fn a_refused_mbind_is_reported_and_not_fatal() {
    let refuse = || fail_on_this_thread(libc::SYS_mbind, None, libc::EPERM);
    let goes_on = || assert!(vec![1u8; 100 * MIB][5] == 1 && check_settings().is_err());
    alone().set("NUMA_NODE", "0").before(refuse).run_saying(&["NUMA node 0", "not permitted"], goes_on);
    alone().set("NUMA_NODE", "1000").run_saying(&["NUMA node 1000"], goes_on);
}
