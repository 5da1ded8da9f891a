//! Which pages the heap gets, and where, when the kernel is short of them or set against them.

use rdma_heap::ErrorKind;
use rdma_heap_guest_tests::kernel::Change;
use rdma_heap_guest_tests::{Rig, fresh, is_pattern, pattern};
use rdma_heap_test_support::{Fresh, MIB, assert_error};

use crate::preallocated;

/// Whether a line of `smaps` or `numa_maps` starts a mapping of the heap's. `None` if it starts none.
fn starts_in_heap(line: &str) -> Option<bool> {
    let address = usize::from_str_radix(line.split([' ', '-']).next()?, 16).ok()?;
    Some(rdma_heap::offset_of(address as *const u8).is_some())
}

/// The kernel's count of the heap's bytes on huge pages, which the statistics must also give.
pub fn huge() -> usize {
    let (mut inside, mut kilobytes) = (false, 0);
    for line in std::fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        inside = starts_in_heap(line).unwrap_or(inside);
        if inside && (line.starts_with("AnonHugePages:") || line.starts_with("Private_Hugetlb:")) {
            kilobytes += line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap();
        }
    }
    assert_eq!(rdma_heap::measure_stats().huge.unwrap().current, kilobytes << 10);
    kilobytes << 10
}

fn without_transparent_pages(fresh: Fresh) -> Fresh {
    fresh.before(|| {
        // SAFETY: takes no pointer.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1usize, 0usize, 0usize, 0usize) }, 0)
    })
}

/// A cgroup that allows only `max` of the hugetlb pool.
fn cgroup(max: &str) -> Change {
    let make = format!(
        "cd /sys/fs/cgroup; echo +hugetlb >cgroup.subtree_control; mkdir few; echo {max} >few/hugetlb.2MB.max"
    );
    Change::shell(&make, "rmdir /sys/fs/cgroup/few")
}

fn in_cgroup(fresh: Fresh) -> Fresh {
    let join = || {
        // SAFETY: the path is terminated, and one byte is written from a string of one.
        unsafe {
            let file =
                libc::open(c"/sys/fs/cgroup/few/cgroup.procs".as_ptr(), libc::O_WRONLY | libc::O_CLOEXEC);
            assert_eq!(libc::write(file, c"0".as_ptr().cast(), 1), 1);
        }
    };
    fresh.before(join)
}

#[test]
fn with_transparent_pages_off_the_hugetlb_pool_is_used_only_if_asked_for() {
    let with = |fresh: Fresh, mentions: &[&str], on_huge_pages| {
        without_transparent_pages(fresh).case(on_huge_pages).run_mentioning(mentions, || {
            Rig::new("rxe0").carry(1, MIB);
            assert_eq!(huge(), on_huge_pages);
        })
    };
    with(preallocated("16M"), &["base pages", "RDMA_HEAP_PAGES=2M"], 0);
    with(preallocated("16M").set("PAGES", "2M"), &[], 16 * MIB);
}

#[test]
fn a_named_page_size_fails_cleanly_at_the_cgroups_limit() {
    let _cgroup = cgroup("16M");
    in_cgroup(fresh().set("PAGES", "2M").set("INITIAL", "8M")).run(|| {
        let rig = Rig::new("rxe0");
        assert_error(rig.nic.reserve(32 * MIB), ErrorKind::OutOfMemory, &["hugetlb.2MB.max"]);
        assert!(Vec::<u8>::new().try_reserve(32 * MIB).is_err());
        rig.carry(1, MIB);
    });
}

#[test]
fn a_pool_that_runs_out_midway_is_never_a_sigbus() {
    let _pool = Change::write("/proc/sys/vm/nr_hugepages", "12");
    fresh().set("INITIAL", "8M").set("PAGES", "2M").run_mentioning(&["RDMA_HEAP_PAGES=auto"], || {
        let rig = Rig::new("rxe0");
        assert!(std::hint::black_box(&mut Vec::<u8>::new()).try_reserve(32 * MIB).is_err());
        assert_error(rig.nic.reserve(32 * MIB), ErrorKind::OutOfMemory, &["hugepages-2048kB/nr_hugepages"]);
        rig.carry(1, MIB);
    });
}

#[test]
fn strict_overcommit_refuses_only_what_cannot_be_had() {
    let _strict = Change::write("/proc/sys/vm/overcommit_memory", "2");
    fresh().run(|| {
        let rig = Rig::new("rxe0");
        assert!(Vec::<u8>::new().try_reserve(16 << 30).is_err());
        std::thread::scope(|scope| {
            for seed in 0..4 {
                scope.spawn(move || assert!(is_pattern(seed, &pattern(seed, 25 * MIB)[..MIB])));
            }
        });
        rig.carry_into(1, &mut vec![0; 100 * MIB][99 * MIB..]);
    });
}

/// The bytes of the heap on each of the guest's two NUMA nodes.
fn bytes_by_node() -> [usize; 2] {
    let maps = std::fs::read_to_string("/proc/self/numa_maps").unwrap();
    let in_heap = |line: &&str| starts_in_heap(line).unwrap();
    let field = |line: &str, name| {
        line.split(' ').find_map(|word| word.strip_prefix(name)?.parse().ok()).unwrap_or(0)
    };
    let on = |node| {
        maps.lines()
            .filter(in_heap)
            .map(|line| (field(line, node) * field(line, "kernelpagesize_kB=")) << 10)
            .sum()
    };
    ["N0=", "N1="].map(on)
}

#[test]
fn a_preallocated_heap_lies_wholly_on_the_chosen_node() {
    // 256 MiB is enough to be faulted in by two threads, and the guest has one CPU on each node.
    for (node, pages, size) in [(1, "transparent", 256), (0, "transparent", 32), (1, "2M", 32)] {
        let fresh = preallocated(&format!("{size}M")).set("PAGES", pages);
        fresh.set("NUMA_NODE", node.to_string()).run(|| {
            rdma_heap::check_settings().unwrap();
            Rig::new("rxe0").carry(1, 5000);
            let bytes = bytes_by_node();
            assert_eq!((bytes[node], bytes[1 - node]), (size * MIB, 0));
        });
    }
}

#[test]
fn a_refused_placement_is_reported_and_not_fatal() {
    preallocated("8M").set("NUMA_NODE", "5").run_mentioning(&["NUMA node 5"], || {
        assert_error(rdma_heap::check_settings(), ErrorKind::InvalidInput, &["mbind"]);
        Rig::new("rxe0").carry(1, 5000);
    });
}
