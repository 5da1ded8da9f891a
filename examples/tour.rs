//! A walk round the heap on any Linux machine: no NIC, no root. The device is the test device, which
//! moves no data but checks every key as a NIC would.
//!
//!     cargo run --example tour

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, Error, RdmaHeap, RegistrationCache};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const MIB: usize = 1 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!(
        "1. The heap is {} GiB of addresses at {:p}, aligned to that size.",
        rdma_heap::size() >> 30,
        rdma_heap::base()
    );

    let nic = rdma_heap::attach(TestDevice::named("test-device"))?;
    let device = nic.device();
    println!("2. Attached to a test device, not a NIC. Registrations: {}.", device.registrations());

    for size in (1..=1000).map(|n| n * 100) {
        let message = vec![7u8; size];
        device.check_source(&nic.locate(&message)?)?;
    }
    println!("3. Located 1000 new Vecs, each with a valid key. Registrations: {}.", device.registrations());

    let on_the_stack = [1u8; 64];
    println!("4. A stack array is not ours: {}", nic.locate(&on_the_stack).unwrap_err());
    let cache = RegistrationCache::new(&nic)?;
    device.check_source(&cache.register(&on_the_stack)?.source())?;
    println!("   Through the cache it has a key too.");

    let sends = Arena::builder().name("sends").limit(4 * MIB).build()?;
    let mut posted = Vec::new();
    let refusal: Error = loop {
        match sends.alloc_zeroed(8000) {
            Ok(buffer) => posted.push(buffer),
            Err(error) => break error,
        }
    };
    println!("5. An arena gave {} buffers, and then: {refusal}", posted.len());
    posted.truncate(100);

    let large = vec![1u8; 200 * MIB];
    device.check_source(&nic.locate(&large)?)?;
    println!(
        "6. A Vec of 200 MiB got a region of its own. Registered: {} MiB.",
        device.registered_bytes() / MIB
    );
    drop(large);
    rdma_heap::trim();
    println!(
        "   Freed and trimmed, the region is gone. Registered: {} MiB.",
        device.registered_bytes() / MIB
    );

    println!("\n{}", rdma_heap::measure_stats());
    Ok(())
}
