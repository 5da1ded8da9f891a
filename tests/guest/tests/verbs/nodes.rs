//! A thread that is bound to a NUMA node gets that node's memory, by the kernel's word. The guest has a node for
//! each of its two CPUs.

use std::sync::mpsc;

use rdma_heap_guest_tests::*;
use rdma_heap_test_support::*;

/// A size for each kind of cache, and one for none.
const SIZES: [usize; 5] = [200, 9000, 200_000, 2 * MIB, 20 * MIB];

fn bind_to(cpu: usize) {
    let mask = 1u64 << cpu;
    // SAFETY: the kernel reads as many bytes as we say.
    let status =
        unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&mask), &raw const mask) };
    assert_eq!(status, 0);
}

fn node_of(block: &[u8]) -> usize {
    let (page, mut node) = (block.as_ptr(), -1);
    // SAFETY: with no list of nodes it moves nothing, and writes one integer.
    let status = unsafe { libc::syscall(libc::SYS_move_pages, 0, 1, &raw const page, 0, &raw mut node, 0) };
    assert_eq!(status, 0);
    node.try_into().unwrap()
}

fn on<T: Send>(cpu: usize, work: impl FnOnce() -> T + Send) -> T {
    let bound = || {
        bind_to(cpu);
        work()
    };
    std::thread::scope(|scope| scope.spawn(bound).join().unwrap())
}

fn local_block(size: usize, node: usize) -> Vec<u8> {
    let mut block = Vec::with_capacity(size);
    block.push(1);
    assert_eq!(node_of(&block), node, "a block of {size} bytes");
    block
}

fn local_blocks(node: usize) -> Vec<Vec<u8>> {
    let sizes = SIZES.iter().flat_map(|&size| vec![size; (MIB / size).clamp(2, 500)]);
    sizes.map(|size| local_block(size, node)).collect()
}

#[test]
fn what_one_node_has_freed_is_not_given_to_the_other() {
    fresh().run(|| [0, 1, 0, 1].into_iter().for_each(|node| on(node, || drop(local_blocks(node)))));
}

#[test]
fn a_thread_does_not_reuse_what_it_frees_for_the_other_node() {
    fresh().run(|| {
        let (rig, before) = (Rig::new("rxe0"), rdma_heap::stats().in_use.current);
        let mut blocks = on(0, || local_blocks(0));
        for node in [1, 0, 1] {
            on(node, || {
                for block in &mut blocks {
                    let size = std::mem::take(block).capacity();
                    *block = local_block(size, node);
                }
            });
        }
        blocks.iter().for_each(|block| _ = rig.nic.locate(block).unwrap());
        drop(blocks);
        assert!(rdma_heap::stats().in_use.current < before + MIB / 4);
    });
}

#[test]
fn a_thread_that_is_bound_again_follows() {
    fresh().run(|| {
        on(0, || {
            drop(local_blocks(0));
            bind_to(1);
            drop(local_block(4 * MIB, 1));
            drop(local_blocks(1));
        });
    });
}

#[test]
fn a_nodes_memory_comes_back_from_threads_that_idle() {
    fresh().run(|| {
        let rig = Rig::new("rxe0");
        let (before, (done, is_done)) = (kernel::pinned(), mpsc::channel());
        let blocks = on(0, || local_blocks(0));
        blocks.iter().for_each(|block| _ = rig.nic.locate(block).unwrap());
        assert!(kernel::pinned() > before + 40 * MIB);
        std::thread::spawn(move || {
            bind_to(1);
            drop(blocks);
            done.send(()).unwrap();
            loop {
                std::thread::park();
            }
        });
        is_done.recv().unwrap();
        eventually("node 0's memory is unpinned", || kernel::pinned() == before);
    });
}

#[test]
fn a_reserve_serves_the_threads_of_every_node() {
    fresh().run(|| {
        let rig = Rig::new("rxe0");
        on(1, || {
            drop(local_blocks(1));
            let earlier = local_block(5000, 1);
            rig.nic.reserve(100 * MIB).unwrap();
            rig.nic.try_locate(&earlier).unwrap();
            let blocks = SIZES.map(|size| vec![1u8; size]);
            blocks.iter().for_each(|block| _ = rig.nic.try_locate(block).unwrap());
        });
    });
}

#[test]
fn a_node_that_cannot_grow_borrows_from_the_first_region() {
    fresh().run(|| {
        on(1, || {
            drop(local_block(200, 1));
            limit_addresses(kernel::bytes("/proc/self/status", "VmSize:") + 4 * MIB);
            let blocks = Vec::from_iter((0..20).map(|_| vec![1u8; MIB]));
            assert!(blocks.iter().all(|block| rdma_heap::offset_of(block.as_ptr()).is_some()));
        });
    });
}

#[test]
fn with_no_upkeep_one_nodes_traffic_brings_back_what_the_other_left() {
    fresh().run(|| {
        let resident = || kernel::bytes("/proc/self/status", "RssAnon:");
        let before = resident();
        on(0, || (0..3).for_each(|_| drop(Vec::from_iter((0..30).map(|_| vec![1u8; 2 * MIB])))));
        on(1, || {
            eventually("node 0's pages are gone", || {
                (0..100).for_each(|_| drop(std::hint::black_box(Box::new(1u8))));
                resident() < before + 26 * MIB
            })
        });
    });
}

/// A device that does nothing, on a node.
struct Near(u32);

impl rdma_heap::Device for Near {
    type Key = ();
    type Registration = ();

    fn name(&self) -> &str {
        "near"
    }

    fn numa_node(&self) -> Option<u32> {
        Some(self.0)
    }

    unsafe fn register(&self, _: std::ptr::NonNull<[u8]>, _: rdma_heap::Access) -> std::io::Result<((), ())> {
        Ok(((), ()))
    }

    unsafe fn deregister(&self, (): ()) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_tier_is_on_the_nodes_that_it_names_or_else_near_its_device() {
    fresh().run(|| {
        let grains_on_node_1 = |nodes: &[u32]| {
            let tier = rdma_heap::Arena::builder()
                .reserve(8 * MIB)
                .limit(8 * MIB)
                .numa_nodes(nodes)
                .build()
                .unwrap();
            let mut whole = tier.alloc(8 * MIB).unwrap();
            whole.resize(8 * MIB, 0).unwrap();
            whole.chunks(2 * MIB).map(node_of).sum::<usize>()
        };
        on(0, || {
            assert_eq!([&[][..], &[1], &[0, 1]].map(grains_on_node_1), [0, 4, 2]);
            let _nic = rdma_heap::attach_lazily(Near(1)).unwrap();
            assert_eq!([&[][..], &[0]].map(grains_on_node_1), [4, 0]);
        });
    });
}
