use std::hint::black_box;

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, attach, measure_stats, stats};
use rdma_heap_test_support::*;

#[test]
fn bytes_in_use_are_exact_whatever_the_caches_hold() {
    alone().run(|| {
        let mut blocks = Vec::with_capacity(3000);
        let before = stats().in_use.current;
        blocks.extend((0..3000).map(|n| Vec::<u8>::with_capacity([64, 1024, 64 * KIB][n % 3])));
        assert_eq!(stats().in_use.current - before, 1000 * (64 + 1024 + 64 * KIB));
        black_box(&mut blocks).clear();
        assert_eq!(stats().in_use.current, before);
        assert!(stats().in_use.peak >= 1000 * 65 * KIB);
    });
}

#[test]
fn memory_and_registrations_are_counted_with_their_peaks() {
    alone().run(|| {
        let nics = ["a", "b"].map(|name| attach(TestDevice::named(name)).unwrap());
        nics[0].locate(&vec![0u8; 100 * MIB]).unwrap();
        rdma_heap::trim();
        let stats = stats();
        assert_eq!((stats.committed.current, stats.committed.peak), (64 * MIB, 164 * MIB));
        assert_eq!((stats.registered.current, stats.registered.peak), (128 * MIB, 228 * MIB));
        assert_eq!((stats.registrations, stats.registrations_made), (2, 3));
        let json = serde_json::to_value(&stats).unwrap();
        assert_eq!(
            (&json["devices"][1]["name"], &json["devices"][0]["registered"]["peak"]),
            (&"b".into(), &(164 * MIB).into())
        );
    });
}

#[test]
fn huge_bytes_are_the_kernels_count() {
    alone().run(|| {
        assert_eq!(stats().huge, None);
        let _data = black_box(vec![1u8; 40 * MIB]);
        let (ours, rollup) = (
            measure_stats().huge.unwrap().current,
            std::fs::read_to_string("/proc/self/smaps_rollup").unwrap(),
        );
        let huge = rollup
            .lines()
            .filter(|line| line.starts_with("AnonHugePages") || line.starts_with("Private_Hugetlb"));
        let kernel: usize =
            huge.map(|line| line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * KIB).sum();
        // With transparent pages always on, a stack or a side table may have some too.
        assert!(ours <= kernel && kernel - ours <= 8 * MIB, "{ours} of {kernel}");
    });
}

#[test]
fn a_snapshot_makes_no_system_call() {
    let prepare =
        || (attach(TestDevice::new()).unwrap(), Arena::builder().reserve(MIB).build().unwrap(), stats());
    alone()
        .set("UPKEEP", "0")
        .run(|| assert_no_system_call(prepare, |_| assert_eq!(stats().arenas.len(), 1)));
}
