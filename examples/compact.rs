//! A cache evicts all but a scattered twentieth of its values. Nearly every huge page still has one of them, so
//! nothing can go back until the cache moves the ones that `should_move` names.
//!
//!     cargo run --release --example compact               resident memory, with no device
//!     cargo run --release --example compact -- io_uring   pinned memory; needs 512 MiB of `ulimit -l`

use std::error::Error;
use std::time::{Duration, Instant};

use rdma_heap::{RdmaHeap, attach, io_uring::Ring, should_move};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const MIB: usize = 1 << 20;

/// Copies only the values that keep sparse memory, and returns how many they were.
fn compact(cache: &mut [Vec<u8>]) -> usize {
    let stragglers = cache.iter_mut().filter(|value| should_move(&value[..]));
    stragglers.map(|value| *value = value.clone()).count()
}

/// The kernel's count on a line of `/proc/self/status`.
fn kernel_count(label: &str) -> Result<usize, Box<dyn Error>> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line =
        status.lines().find_map(|line| line.strip_prefix(label)).ok_or("the kernel has no such count")?;
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? * 1024)
}

fn main() -> Result<(), Box<dyn Error>> {
    let (ring, label, word) = match std::env::args().nth(1).as_deref() {
        None => (None, "RssAnon:", "resident"),
        Some("io_uring") => (Some(attach(Ring::new(io_uring::IoUring::new(8)?)?)?), "VmPin:", "pinned"),
        Some(other) => return Err(format!("{other:?} is no device here. Name io_uring, or none.").into()),
    };
    let live = |cache: &[Vec<u8>]| cache.iter().map(Vec::len).sum::<usize>();
    let show = |when: &str, cache: &[Vec<u8>]| {
        kernel_count(label)
            .map(|held| println!("{when:<22}{:>4} MiB live, {:>4} MiB {word}", live(cache) / MIB, held / MIB))
    };

    let cache = Vec::from_iter((0..50_000).map(|key| vec![key as u8; 500 + key * 7919 % 15_000]));
    if let Some(ring) = &ring {
        cache.iter().try_for_each(|value| ring.locate(value).map(drop))?;
    }
    show("full", &cache)?;

    let mut cache = Vec::from_iter(cache.into_iter().step_by(20));
    cache.shrink_to_fit();
    rdma_heap::trim();
    show("after evicting 95%", &cache)?;

    let (moved, start) = (compact(&mut cache), Instant::now());
    let promised = 64 * MIB + live(&cache) * 3 / 2 + 16 * MIB;
    while kernel_count(label)? > promised {
        if start.elapsed() > Duration::from_secs(30) {
            return Err("the memory did not come back".into());
        }
        // A server goes on with its work meanwhile.
        cache[0] = cache[0].clone();
    }
    show(&format!("after moving {moved}"), &cache)
}
