//! What the memory view says of the memory that a device pins.

use rdma_heap::testing::TestDevice;
use rdma_heap::{DeviceStats, should_move};
use rdma_heap_test_support::{KIB, MIB, alone};

fn device() -> DeviceStats {
    rdma_heap::trim();
    rdma_heap::stats().devices.remove(0)
}

#[test]
fn sparse_bytes_are_those_that_moving_gives_back() {
    alone().set("INITIAL", "2M").set("UPKEEP", "0").run(|| {
        let nic = rdma_heap::attach(TestDevice::new()).unwrap();
        let sent = |value: Vec<u8>| {
            nic.locate(&value).unwrap();
            value
        };
        let is_about = |bytes: usize, truth: usize| (truth..truth + 2 * MIB).contains(&bytes);
        let mut values: Vec<_> = (0..32 * KIB).map(|_| sent(vec![1; 8 * KIB])).collect();
        let dense = device();
        assert!(is_about(dense.live, 256 * MIB) && dense.sparse == 0, "{dense:?}");

        let mut turn = 0;
        values.retain(|_| {
            turn += 1;
            turn % 16 == 0
        });
        let thinned = device();
        assert!(is_about(thinned.live, 16 * MIB) && thinned.sparse > 200 * MIB, "{thinned:?}");
        let stats = rdma_heap::stats();
        let (shown, json) = (&stats.devices[0], &serde_json::to_value(&stats).unwrap()["devices"][0]);
        assert!(json["live"] == shown.live && json["sparse"] == shown.sparse);
        let full = format!(" {}% ", 100 * shown.live / shown.registered.current);
        assert!(stats.to_string().lines().last().unwrap().contains(&full), "{stats}");
        println!("{stats}");

        values.iter_mut().filter(|it| should_move(&it[..])).for_each(|it| *it = sent(it.clone()));
        let moved = device();
        assert!(is_about(moved.live, 16 * MIB) && moved.registered.current < 64 * MIB, "{moved:?}");
        assert!(moved.sparse < thinned.sparse / 8, "{moved:?}");
    });
}
