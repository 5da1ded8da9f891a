//! Tests that need a larger guest and a newer kernel than the rest.

use rdma_heap::Verbs;
use rdma_heap_guest_tests::kernel::{self, Change};
use rdma_heap_guest_tests::{Rig, fresh};
use rdma_heap_test_support::MIB;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

#[test]
#[ignore = "run scripts/checks/guest --large"]
fn one_page_of_a_gigabyte_is_one_registration() {
    const POOL: &str = "/sys/kernel/mm/hugepages/hugepages-1048576kB";
    let _pool = Change::write(&format!("{POOL}/nr_hugepages"), "1");
    fresh().set("PAGES", "1G").run(|| {
        let before = kernel::registrations();
        let rig = Rig::new("rxe0");
        rig.carry_into(1, &mut vec![0; 200 * MIB][199 * MIB..]);
        assert_eq!(std::fs::read_to_string(format!("{POOL}/free_hugepages")).unwrap(), "0\n");
        assert_eq!((kernel::registrations() - before, kernel::pinned()), (1, 1024 * MIB));
        assert!(Vec::<u8>::new().try_reserve(1024 * MIB).is_err(), "the pool has no second page");
    });
}

#[test]
#[ignore = "run scripts/checks/guest --large"]
fn a_first_region_longer_than_soft_roce_takes_is_registered_in_pieces() {
    fresh().set("INITIAL", "2G").set("LARGEST_REGION", "2G").run(|| {
        let before = kernel::registrations();
        let rig = Rig::new("rxe0");
        rig.carry(1, MIB);
        assert_eq!((kernel::registrations() - before, kernel::pinned()), (2, 2048 * MIB));
    });
}

#[test]
#[ignore = "run scripts/checks/guest --large"]
fn on_demand_paging_pins_nothing_and_so_passes_the_memlock_limit() {
    fresh().set("INITIAL", "256M").user(8 * MIB).run(|| {
        let before = kernel::registrations();
        let rig = Rig::with("rxe0", Verbs::with_on_demand_paging);
        // Whole pages only: Soft-RoCE's own on-demand paging (Linux 7.3) drops the offset within a page.
        (12..22).for_each(|seed| rig.carry(seed, 1 << seed));
        rig.carry_into(1, &mut vec![0; 200 * MIB][199 * MIB..]);
        assert_eq!((kernel::registrations() - before, kernel::pinned()), (1, 0));
        assert!(kernel::bytes("/proc/self/status", "VmRSS:") < 128 * MIB, "untouched pages stay untouched");
    });
}
