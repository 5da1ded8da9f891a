//! A cache evicts all but a scattered twentieth of its values. Nearly every huge page still has one of them, so
//! nothing can go back until the cache moves the ones that `should_move` names.
//!
//!     cargo run --release --example compact               resident memory, with no device
//!     cargo run --release --example compact -- io_uring   pinned memory; needs 512 MiB of `ulimit -l`

use std::error::Error;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use io_uring::IoUring;
use rdma_heap::{RdmaHeap, attach, io_uring::Ring, should_move};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const MIB: usize = 1 << 20;

/// Copies only the values that keep sparse memory, and returns how many they were.
fn compact(cache: &mut Vec<Vec<u8>>) -> usize {
    // The table is a block too, and alone would keep its whole registration pinned.
    if should_move(&cache[..]) {
        let mut table = Vec::with_capacity(cache.len());
        table.append(cache);
        *cache = table;
    }
    let stragglers = cache.iter_mut().filter(|value| should_move(&value[..]));
    stragglers.map(|value| *value = value.clone()).count()
}

/// The kernel's count of resident bytes.
fn resident() -> Result<usize, Box<dyn Error>> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))
        .ok_or("the kernel has no such count")?;
    Ok(line.trim_end_matches("kB").trim().parse::<usize>()? * 1024)
}

/// The bytes in the kernel's list of a ring's buffers. `VmPin` will not do, since some kernels leave a ring's pins
/// out of it if the process has `CAP_IPC_LOCK`, as root does.
fn pinned(ring: &IoUring) -> Result<usize, Box<dyn Error>> {
    // The list is left out while another thread changes it.
    for _ in 0..1000 {
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", ring.as_raw_fd()))?;
        if let Some((_, list)) = info.split_once("UserBufs:").filter(|_| info.contains(": 0x")) {
            return Ok(list.lines().filter_map(|line| line.split_once('/')?.1.parse::<usize>().ok()).sum());
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Err("the kernel does not list the ring's buffers".into())
}

fn main() -> Result<(), Box<dyn Error>> {
    let (ring, word) = match std::env::args().nth(1).as_deref() {
        None | Some("none") => (None, "resident"),
        Some("io_uring") => (Some(IoUring::new(8)?), "pinned"),
        Some(other) => return Err(format!("{other:?} is no device here. Name io_uring, or none.").into()),
    };
    let device = ring.as_ref().map(|ring| attach(Ring::new(ring)?)).transpose()?;
    let kernel_count = || ring.as_ref().map_or_else(resident, pinned);
    let live = |cache: &[Vec<u8>]| cache.iter().map(Vec::len).sum::<usize>();
    let show = |when: &str, cache: &[Vec<u8>]| {
        kernel_count()
            .map(|held| println!("{when:<22}{:>4} MiB live, {:>4} MiB {word}", live(cache) / MIB, held / MIB))
    };

    // Standard output's buffer is made on first use and never moves, so it must not be made at the peak.
    _ = std::io::stdout();

    let cache = Vec::from_iter((0..50_000).map(|key| vec![key as u8; 500 + key * 7919 % 15_000]));
    if let Some(device) = &device {
        cache.iter().try_for_each(|value| device.locate(value).map(drop))?;
    }
    show("full", &cache)?;
    // Otherwise the wait below would prove nothing.
    if kernel_count()? < live(&cache) / 2 {
        return Err("the kernel's count leaves the values out".into());
    }

    let mut cache = Vec::from_iter(cache.into_iter().step_by(20));
    cache.shrink_to_fit();
    rdma_heap::trim();
    show("after evicting 95%", &cache)?;

    let (moved, start) = (compact(&mut cache), Instant::now());
    let promised = 64 * MIB + live(&cache) * 3 / 2 + 16 * MIB;
    while kernel_count()? > promised {
        if start.elapsed() > Duration::from_secs(30) {
            return Err("the memory did not come back".into());
        }
        // A server goes on with its work meanwhile.
        cache[0] = cache[0].clone();
    }
    show(&format!("after moving {moved}"), &cache)
}
