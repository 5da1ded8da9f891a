//! What only this crate has: `locate`, arenas, the cache, and memory that is pinned already.
//!
//! Look-ups never reach the device, so it is the test device. Pins are io_uring's, which are real.

use std::hint::black_box;
use std::ptr::NonNull;

use ours::{buffer, ring};
use rdma_heap::testing::TestDevice;
use rdma_heap::{Access, Arena, Attachment, Device, Limits, RegistrationCache, attach};
use workloads::messages::Load;
use workloads::{Random, Sample, micro, number, pages_apart, time, visits};

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

const MIB: usize = 1 << 20;

fn nic() -> Attachment<TestDevice> {
    let mut limits = Limits::new();
    limits.pins = false;
    attach(TestDevice::new().with_limits(limits)).unwrap()
}

/// Times `visit` over `buffers` in a random order, after one pass that registers them.
fn each_of(buffers: &[&[u8]], passes: usize, visit: impl Fn(&[u8]) -> u32) -> Sample {
    let order: Vec<_> = visits(buffers.len()).into_iter().map(|buffer| buffers[buffer]).collect();
    let pass = || _ = black_box(order.iter().map(|buffer| visit(buffer)).fold(0, u32::wrapping_add));
    pass();
    time(passes * order.len(), || (0..passes).for_each(|_| pass()))
}

fn locate(regions: usize) -> Sample {
    let nic = nic();
    let own_region =
        |_| Arena::builder().pages(rdma_heap::Pages::Base).build().unwrap().alloc_zeroed(4096).unwrap();
    let buffers: Vec<_> = (0..regions).map(own_region).collect();
    // The handle is opaque on each call, so that nothing is hoisted out of the loop.
    each_of(&Vec::from_iter(buffers.iter().map(|buffer| &buffer[..])), 200, |buffer| {
        black_box(&nic).locate(buffer).unwrap().lkey()
    })
}

fn cache_hit(entries: usize, adopt: bool) -> Sample {
    let cache = RegistrationCache::builder().watch(true).max_entries(4 * entries + 64).build(&nic()).unwrap();
    let (mut maps, mut adopted) = (pages_apart(entries), Vec::new());
    if adopt {
        adopted.extend(maps.drain(..).map(|map| cache.adopt(map).unwrap()));
    }
    let buffers: Vec<_> =
        maps.iter().map(|map| &map[..4096]).chain(adopted.iter().map(|map| &map[..4096])).collect();
    let sample = each_of(&buffers, if adopt { 20 } else { 2 }, |buffer| {
        cache.register(buffer).unwrap().source().lkey()
    });
    assert!(cache.stats().misses <= entries as u64, "these were not hits: {:?}", cache.stats());
    sample
}

fn arena() -> Sample {
    const BUFFERS: usize = 10_000_000;
    let (nic, arena) = (nic(), Arena::builder().limit(64 * MIB).build().unwrap());
    time(BUFFERS, || {
        for _ in 0..BUFFERS {
            let mut buffer = arena.alloc(black_box(4096)).unwrap();
            black_box(nic.locate_mut(buffer.spare_capacity_mut()).unwrap().lkey());
        }
    })
}

/// Small blocks from an arena, with a device attached.
fn small_in_arena(name: &str) -> Sample {
    let (_nic, arena) = (attach(TestDevice::new()).unwrap(), Arena::builder().build().unwrap());
    micro::small(name, |size| buffer(&arena, size))
}

/// Makes this many arenas, replaces a located buffer of up to 128 KiB in each 20 times, and drops them in a random
/// order. It gives the time for one replacement, and for the rest of one arena's life.
fn arenas(count: usize) -> [Sample; 2] {
    const TURNS: usize = 20;
    let (nic, mut random, mut calls) = (nic(), Random(16), Sample::default());
    let located = |arena: &Arena, size| {
        let mut buffer = arena.alloc(size).unwrap();
        black_box(nic.locate_mut(buffer.spare_capacity_mut()).unwrap().lkey());
        buffer
    };
    let whole = time(count, || {
        let arenas = (0..count).map(|_| Arena::builder().build().unwrap());
        let mut arenas = Vec::from_iter(arenas.map(|arena| (located(&arena, 4096), arena)));
        calls = time(TURNS * count, || {
            for turn in 0..TURNS * count {
                let (buffer, arena) = &mut arenas[turn % count];
                *buffer = located(arena, random.between(10, 17));
            }
        });
        random.shuffle(&mut arenas);
    });
    [calls, Sample { nanoseconds: whole.nanoseconds - TURNS as f64 * calls.nanoseconds, ..whole }]
}

fn pinned_from_heap() -> Sample {
    const BUFFERS: usize = 2_000_000;
    let disk = attach(ring()).unwrap();
    time(BUFFERS, || {
        (0..BUFFERS).for_each(|_| {
            _ = black_box(disk.locate_mut(&mut Box::<[u8]>::new_uninit_slice(MIB)).unwrap().key())
        })
    })
}

fn pinned_per_message() -> Sample {
    const BUFFERS: usize = 5000;
    let ring = ring();
    // SAFETY: the block is live from before its registration until after it.
    let cycle = |_| unsafe {
        let block = NonNull::new(libc::malloc(MIB).cast::<u8>()).unwrap();
        ring.deregister(
            ring.register(NonNull::slice_from_raw_parts(block, MIB), Access::LOCAL_WRITE).unwrap().1,
        )
        .unwrap();
        libc::free(block.as_ptr().cast());
    };
    time(BUFFERS, || (0..BUFFERS).for_each(cycle))
}

/// Builds and pins a stable arena.
fn tier(size: usize) -> Sample {
    let (disk, mut tier) = (attach(ring()).unwrap(), None);
    let sample = time(1, || tier = Some(Arena::builder().reserve(size).limit(size).build().unwrap()));
    let pinned = tier.unwrap().ranges().unwrap().into_iter().filter(|range| range.key(&disk).is_ok());
    assert_eq!(pinned.map(|range| range.len()).sum::<usize>(), size);
    sample
}

/// Maps as much, with this advice, and has the ring pin it.
fn mapped_tier(size: usize, advice: memmap2::Advice) -> Sample {
    let (ring, mut kept) = (ring(), None);
    time(1, || {
        let map = kept.insert(memmap2::MmapMut::map_anon(size).unwrap());
        map.advise(advice).unwrap();
        for piece in map.chunks_mut(ring.limits().max_len) {
            // SAFETY: the piece is mapped, and its key is never used.
            unsafe { ring.register(NonNull::from(piece), Access::LOCAL_WRITE) }.unwrap();
        }
    })
}

fn main() {
    workloads::with_arguments(|words| {
        let sample = match *words {
            ["heap", "messages", ref load @ ..] => Load::parse(load).time(ours::heap_messages()),
            ["arena", "messages", ref load @ ..] => Load::parse(load).time(ours::arena_messages()),
            ["small", name] => small_in_arena(name),
            ["arena-calls", count] => arenas(number(count))[0],
            ["arena-lives", count] => arenas(number(count))[1],
            ["locate", regions] => locate(number(regions)),
            ["adopted", entries] => cache_hit(number(entries), true),
            ["watched"] => cache_hit(1, false),
            ["arena"] => arena(),
            ["pinned"] => pinned_from_heap(),
            ["pinned-per-message"] => pinned_per_message(),
            ["tier", mib] => tier(number(mib) * MIB),
            ["mapped-tier", mib] => mapped_tier(number(mib) * MIB, memmap2::Advice::Normal),
            ["advised-tier", mib] => mapped_tier(number(mib) * MIB, memmap2::Advice::HugePage),
            _ => panic!("no workload is called {words:?}"),
        };
        println!("{sample}");
    });
}
