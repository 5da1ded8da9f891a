//! Pinned against live bytes over time, in a server that never falls idle. The pins are io_uring's, which are
//! real, and the count is the kernel's.
//!
//! Each line of output has the seconds, the live bytes and the pinned bytes.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rdma_heap::{Attachment, attach, io_uring::Ring, should_move};
use workloads::Random;

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

const MIB: usize = 1 << 20;
const TICK: Duration = Duration::from_millis(50);

struct Server {
    ring: Attachment<Ring>,
    /// The path of the kernel's report on the ring.
    fdinfo: String,
    values: Vec<Vec<u8>>,
    live: usize,
    random: Random,
    start: Instant,
    ticks: u32,
}

impl Server {
    fn make(&self, size: usize) -> Vec<u8> {
        let mut value = Vec::with_capacity(size);
        self.ring.locate_mut(value.spare_capacity_mut()).unwrap();
        value
    }

    /// The sum of the kernel's list of the ring's buffers. `VmPin` leaves them out for root.
    fn pinned(&self) -> usize {
        loop {
            let info = std::fs::read_to_string(&self.fdinfo).unwrap();
            // The list is left out while another thread changes it.
            if let Some((_, list)) = info.split_once("UserBufs:").filter(|_| info.contains(": 0x")) {
                let pinned =
                    list.lines().filter_map(|line| line.split_once('/')?.1.parse::<usize>().ok()).sum();
                assert!(pinned >= self.live, "the list has {pinned} bytes, but {} are located", self.live);
                return pinned;
            }
        }
    }

    fn add(&mut self, size: usize) {
        self.values.push(self.make(size));
        self.live += size;
    }

    fn evict(&mut self) {
        let which = self.random.below(self.values.len());
        self.live -= self.values.swap_remove(which).capacity();
    }

    /// Calls `step` on each tick for some seconds, with the part of them that will then have passed. Short
    /// requests fill the rest of the time.
    fn during(&mut self, seconds: u32, mut step: impl FnMut(&mut Self, f64)) {
        let ticks = seconds * (1000 / TICK.as_millis() as u32);
        for tick in 1..=ticks {
            step(self, f64::from(tick) / f64::from(ticks));
            self.ticks += 1;
            while self.start.elapsed() < TICK * self.ticks {
                let size = self.random.small();
                drop(self.make(size));
            }
            println!("{:.3} {} {}", self.start.elapsed().as_secs_f64(), self.live, self.pinned());
        }
    }

    /// Takes the live bytes evenly to `mebibytes`.
    fn ramp(&mut self, seconds: u32, mebibytes: usize, size: fn(&mut Random) -> usize) {
        let (from, to) = (self.live as f64, (mebibytes * MIB) as f64);
        self.during(seconds, |server, part| {
            let goal = (from + (to - from) * part) as usize;
            while server.live > goal {
                server.evict();
            }
            while server.live < goal {
                let size = size(&mut server.random);
                server.add(size);
            }
        });
    }

    /// Passes once over the values, and replaces those that are `chosen`.
    fn pass(&mut self, seconds: u32, chosen: fn(&Vec<u8>) -> bool) {
        let mut next = 0;
        self.during(seconds, |server, part| {
            while next < (server.values.len() as f64 * part) as usize {
                if chosen(&server.values[next]) {
                    server.values[next] = server.make(server.values[next].capacity());
                }
                next += 1;
            }
        });
    }

    /// Replaces all the values, in a random order, by as many bytes of another size.
    fn drift(&mut self, seconds: u32, size: usize) {
        let mut old = Vec::from_iter(self.values.drain(..));
        let (count, goal) = (old.len() as f64, self.live);
        self.during(seconds, |server, part| {
            while old.len() as f64 > count * (1.0 - part) {
                server.live -= old.swap_remove(server.random.below(old.len())).capacity();
                while server.live + size <= goal {
                    server.add(size);
                }
            }
        });
    }
}

fn main() {
    let ring = io_uring::IoUring::new(8).unwrap();
    let fdinfo = format!("/proc/self/fdinfo/{}", ring.as_raw_fd());
    let ring = attach(Ring::new(&ring).unwrap()).unwrap();
    let values = Vec::with_capacity(200_000);
    let mut server =
        Server { ring, fdinfo, values, live: 0, random: Random(1), start: Instant::now(), ticks: 0 };
    let mixed = |random: &mut Random| random.between(10, 17);
    match std::env::args().nth(1).as_deref() {
        Some("burst") => {
            server.ramp(1, 30, mixed);
            server.ramp(2, 600, mixed);
            server.ramp(1, 30, mixed);
            (0..5).for_each(|_| server.pass(1, |_| true));
        }
        Some("drift") => {
            server.ramp(1, 300, |_| 2000);
            [12_000, 200_000, 3000].into_iter().for_each(|size| server.drift(2, size));
            server.during(3, |_, _| {});
        }
        Some("cache") => {
            server.ramp(2, 600, mixed);
            server.ramp(1, 30, mixed);
            server.during(2, |_, _| {});
            server.pass(1, |value| should_move(value.as_ptr()));
            server.during(3, |_, _| {});
        }
        other => panic!("{other:?} is none of burst, drift and cache"),
    }
}
