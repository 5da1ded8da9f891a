//! Sends fresh `Vec`s through the `mpi` crate with one registration for each 16 MiB, and across a `trim`.
//!
//! ```sh
//! cargo build && RDMA_HEAP_REPORT=1 mpiexec -n 2 target/debug/rdma-heap-mpi-example
//! ```

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

/// Sends the last `len` bytes of a new `Vec` from rank 0 to rank 1, and keeps the `Vec`.
fn transfer(world: &SimpleCommunicator, capacity: usize, len: usize, byte: u8) -> Vec<u8> {
    let mut data = vec![u8::MAX; capacity];
    let message = &mut data[capacity - len..];
    if world.rank() == 0 {
        message.fill(byte);
        world.process_at_rank(1).send(message);
    } else {
        world.process_at_rank(0).receive_into(message);
        assert!(message.iter().all(|&got| got == byte), "message {byte} is wrong");
    }
    data
}

/// The kernel's count for both ranks, if a probe on the driver is keeping one, as in the test guest.
fn kernel_registrations(world: &SimpleCommunicator) -> Option<u64> {
    world.barrier();
    let profile = std::fs::read_to_string("/sys/kernel/tracing/kprobe_profile");
    world.barrier();
    profile.ok()?.split_whitespace().nth(1)?.parse().ok()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // SAFETY: both ranks run this program, and only MPI uses the keys.
    unsafe { rdma_heap_mpi::expose_heap() }?;
    let universe = mpi::initialize().ok_or("MPI is already initialised")?;
    let world = universe.world();
    if world.size() != 2 {
        return Err("run this with two ranks".into());
    }

    let fresh = |number: u8| {
        let len = (256 << 10) + 4000 * usize::from(number);
        transfer(&world, len, len, number)
    };
    let _warm_up: Vec<_> = (1..=8).map(fresh).collect();
    let before = kernel_registrations(&world);
    let _all_at_different_addresses: Vec<_> = (9..=48).map(fresh).collect();
    if let (Some(before), Some(after), 0) = (before, kernel_registrations(&world), world.rank()) {
        println!("40 fresh Vecs took {} registrations", after - before);
    }

    // Each is too large for the first region, so `trim` releases its memory while MPI still has keys.
    rdma_heap::trim();
    let committed = rdma_heap::stats().committed.current;
    for number in 101..=104 {
        drop(transfer(&world, 80 << 20, 1 << 20, number));
        rdma_heap::trim();
        assert_eq!(rdma_heap::stats().committed.current, committed);
    }
    if world.rank() == 1 {
        println!("the data was right across 4 trims");
    }
    Ok(())
}
