//! The crate's own paths, for comparing one commit with another: `cargo bench`.
//! `scripts/bench` sets them beside other allocators and caches.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, RdmaHeap, RegistrationCache, attach};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const SIZES: [usize; 4] = [64, 8000, 256 << 10, 4 << 20];

fn heap(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("heap");
    for size in SIZES {
        let block = move || black_box(Vec::<u8>::with_capacity(size));
        group.bench_function(BenchmarkId::new("pair", size), |bencher| bencher.iter(block));
        group.bench_function(BenchmarkId::new("batch of 32", size), |bencher| {
            bencher.iter(|| [(); 32].map(|()| block()))
        });
    }
}

fn arena(criterion: &mut Criterion) {
    let (mut group, arena) = (criterion.benchmark_group("arena"), Arena::builder().build().unwrap());
    for size in SIZES {
        group.bench_function(BenchmarkId::new("pair", size), |bencher| {
            bencher.iter(|| arena.alloc(black_box(size)).unwrap())
        });
    }
}

fn locate(criterion: &mut Criterion) {
    let (nic, data) = (attach(TestDevice::new()).unwrap(), vec![0u8; 4096]);
    criterion
        .bench_function("locate", |bencher| bencher.iter(|| nic.locate(black_box(&data)).unwrap().lkey()));
}

fn cache(criterion: &mut Criterion) {
    let cache = RegistrationCache::builder().watch(true).build(&attach(TestDevice::new()).unwrap()).unwrap();
    let map = || memmap2::MmapMut::map_anon(1 << 20).unwrap();
    let (ours, adopted, watched) = (vec![0u8; 4096], cache.adopt(map()).unwrap(), map());
    let mut group = criterion.benchmark_group("cache hit");
    for (name, data) in [("heap", &ours[..]), ("adopted", &adopted[..]), ("watched", &watched[..])] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| cache.register(black_box(data)).unwrap().source().lkey())
        });
    }
}

criterion_group!(paths, heap, arena, locate, cache);
criterion_main!(paths);
