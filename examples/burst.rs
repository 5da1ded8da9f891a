//! A rank posts 57,500 sends at once. An MPI library's pool grows to hold them and stays that size;
//! an arena gives the memory back, or never takes it. Memory is the kernel's count of resident bytes.
//!
//!     cargo run --release --example burst             no device
//!     cargo run --release --example burst -- verbs    attached to the default NIC
//!     cargo run --release --example burst -- io_uring attached to a ring: real pins, with no NIC
//!
//! Attached, it pins 4.6 GB. Sizes after the device (`none 800 8000`) replace the three usual ones.

use std::collections::VecDeque;
use std::error::Error;
use std::sync::{Barrier, mpsc};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rdma_heap::{Arena, Buffer, Verbs, attach, io_uring::Ring};

type Outcome = Result<(), Box<dyn Error>>;

const SENDS: usize = 57_500;
const THREADS: usize = 4;
const MIB: usize = 1 << 20;

fn resident() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let anonymous =
        status.lines().filter(|line| line.starts_with("RssAnon:") || line.starts_with("HugetlbPages:"));
    anonymous.filter_map(|line| line.split_whitespace().nth(1)?.parse::<usize>().ok()).sum::<usize>() * 1024
}

fn megabytes(bytes: usize) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

fn require(holds: bool, what: &str) -> Outcome {
    if holds { Ok(()) } else { Err(format!("not so: {what}").into()) }
}

/// Posts them all, completes them out of order on threads that then sit idle, and watches.
fn unlimited(size: usize) -> Outcome {
    let (arena, before) = (Arena::builder().build()?, resident());
    let mut shares: [Vec<Buffer>; THREADS] = Default::default();
    for send in 0..SENDS {
        let share = &mut shares[send % THREADS];
        share.push(arena.alloc_zeroed(size)?);
        let last = share.len() - 1;
        share.swap(last, send.wrapping_mul(2_654_435_761) % (last + 1));
    }
    let peak = arena.stats().held.peak.max(resident().saturating_sub(before));
    let barrier = &Barrier::new(THREADS + 1);
    let waited = thread::scope(|scope| {
        for share in shares {
            scope.spawn(move || (drop(share), barrier.wait(), barrier.wait()));
        }
        barrier.wait();
        let freed = Instant::now();
        while resident() > before + 8 * MIB && freed.elapsed() < Duration::from_secs(30) {
            sleep(Duration::from_millis(10));
        }
        let waited = freed.elapsed();
        barrier.wait();
        waited
    });
    let (ratio, kept) = (peak as f64 / (SENDS * size) as f64, resident().saturating_sub(before));
    println!(
        "{size:>6} bytes: peak {}, {ratio:.3} of the payload; {} left {waited:.1?} after the last free",
        megabytes(peak),
        megabytes(kept)
    );
    require(size != 8000 || ratio <= 1.10, "the peak is within 1.10 of the payload")?;
    require(kept <= 8 * MIB, "the memory came back")
}

/// The same sends through 32 MiB, while another thread completes them when the sender stalls.
fn limited(size: usize) -> Outcome {
    let arena = Arena::builder().limit(32 * MIB).build()?;
    let (post, posted) = mpsc::channel::<Buffer>();
    let completer = thread::spawn(move || {
        let mut in_flight = VecDeque::new();
        loop {
            match posted.recv_timeout(Duration::from_millis(1)) {
                Ok(buffer) => in_flight.push_back(buffer),
                Err(mpsc::RecvTimeoutError::Timeout) => drop(in_flight.drain(..in_flight.len().div_ceil(2))),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    });
    for _ in 0..SENDS {
        let mut buffer = arena.alloc_timeout(size, Duration::from_secs(30))?;
        buffer.resize(size, 0)?;
        post.send(buffer)?;
    }
    drop(post);
    completer.join().or(Err("the completing thread panicked"))?;
    let peak = arena.stats().held.peak;
    println!(
        "{:>13} with a limit of 32 MiB all were sent, holding at most {:.1} MiB",
        "",
        peak as f64 / MIB as f64
    );
    require(peak <= 32 * MIB, "the limit held")
}

fn repeated() -> Outcome {
    let arena = Arena::builder().build()?;
    let burst = || (0..SENDS).map(|_| arena.alloc(8000)).collect::<Result<Vec<_>, _>>().map(drop);
    burst()?;
    let after_first = rdma_heap::stats().registrations_made;
    for _ in 0..20 {
        sleep(Duration::from_millis(100));
        burst()?;
    }
    let further = rdma_heap::stats().registrations_made - after_first;
    println!("20 more bursts of 8000 bytes, 100 ms apart: {further} further registrations");
    require(further == 0, "a repeated burst is not registered again")
}

fn run(sizes: &[usize]) -> Outcome {
    for &size in sizes {
        unlimited(size)?;
        limited(size)?;
        rdma_heap::trim();
    }
    repeated()
}

fn main() -> Outcome {
    let device = std::env::args().nth(1).unwrap_or("none".into());
    let given = std::env::args().skip(2).map(|size| size.parse()).collect::<Result<Vec<usize>, _>>()?;
    let sizes = if given.is_empty() { &[800, 8000, 80_000][..] } else { &given };
    println!("{SENDS} sends at once; device: {device}");
    match device.as_str() {
        "none" => run(sizes),
        "verbs" => attach(Verbs::open_best()?).map(|_attached| run(sizes))?,
        "io_uring" => attach(Ring::new(io_uring::IoUring::new(8)?)?).map(|_attached| run(sizes))?,
        _ => Err(format!("{device:?} is not one of none, verbs and io_uring").into()),
    }
}
