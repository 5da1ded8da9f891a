//! Holds memory through the standard library's containers, which the profile must see past.

use std::collections::HashMap;
use std::hint::black_box;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

struct Index(HashMap<u32, u64>);

impl Index {
    #[inline(never)]
    fn build() -> Self {
        Self(black_box((0..1 << 20).map(|key| (key, 0)).collect()))
    }
}

#[inline(never)]
fn load_rows() -> Vec<Vec<u8>> {
    let mut rows = Vec::new();
    for _ in 0..1 << 16 {
        rows.push(vec![1; 1024]);
    }
    rows
}

fn main() {
    let (index, rows) = (Index::build(), load_rows());
    black_box((&index.0, &rows));
}
