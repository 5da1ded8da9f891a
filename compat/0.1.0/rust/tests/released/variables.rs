//! Each variable has its effect. The C programs have `NUMA_NODE` and `VIEWS`.

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, ErrorKind, Pages, attach, check_settings, stats};

use crate::{MIB, alone};

#[test]
fn initial_is_registered_by_attach() {
    alone(&[("INITIAL", "96M")], || {
        let nic = attach(TestDevice::new()).unwrap();
        assert!(nic.device().registered_bytes() >= 96 * MIB);
    });
}

#[test]
fn limit_holds_in_every_spelling() {
    for spelling in ["24M", "24m", "24MB", "24Mi", "24 MiB", "25165824", "0.0234375G"] {
        alone(&[("LIMIT", spelling)], || {
            assert_eq!(stats().limit, Some(24 * MIB));
            assert!(Vec::<u8>::new().try_reserve_exact(25 * MIB).is_err());
            assert!(Vec::<u8>::new().try_reserve_exact(4 * MIB).is_ok());
        });
    }
}

#[test]
fn largest_region_bounds_every_registration() {
    alone(&[("INITIAL", "4M"), ("LARGEST_REGION", "4M")], || {
        let nic = attach(TestDevice::new()).unwrap();
        let blocks: Vec<_> = (0..64).map(|_| vec![1u8; MIB]).collect();
        for block in &blocks {
            nic.device().check_source(&nic.locate(block).unwrap()).unwrap();
        }
        assert!(nic.device().live().iter().all(|registered| registered.len <= 4 * MIB));
    });
}

#[test]
fn pages_chooses_the_pages() {
    alone(&[("PAGES", "base")], || assert_eq!(stats().pages, Some(Pages::Base)));
}

#[test]
fn base_places_the_heap() {
    for spelling in ["0x200000000000", "32T"] {
        alone(&[("BASE", spelling)], || assert_eq!(rdma_heap::base().addr(), 32 << 40));
    }
}

#[test]
fn upkeep_decides_whether_a_thread_starts() {
    for value in ["0", "1"] {
        alone(&[("UPKEEP", value)], || {
            let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
            let before = threads();
            let _arena = Arena::builder().build().unwrap();
            assert_eq!(threads() > before, std::env::var("RDMA_HEAP_UPKEEP").unwrap() == "1");
        });
    }
}

#[test]
fn report_prints_at_exit() {
    let printed = |value| alone(&[("REPORT", value), ("PAGES", "base")], || check_settings().unwrap());
    assert_eq!(printed("0"), "");
    assert_ne!(printed("1"), "");
}

const NAMES: [&str; 8] =
    ["INITIAL", "LIMIT", "LARGEST_REGION", "PAGES", "BASE", "NUMA_NODE", "UPKEEP", "REPORT"];

#[test]
fn a_bad_value_is_reported_and_the_program_goes_on() {
    for name in NAMES {
        let errors = alone(&[(name, "nonsense")], || {
            assert_eq!(check_settings().unwrap_err().kind(), ErrorKind::InvalidInput);
        });
        assert!(errors.contains(name), "{errors}");
    }
}

#[test]
fn an_empty_variable_is_unset() {
    alone(&NAMES.map(|name| (name, "")), || check_settings().unwrap());
}
