//! A global address space across two processes, as OpenSHMEM and Chapel have.
//!
//! Each process makes a fixed arena at the same offset in its heap. The same allocations then give the
//! same offsets, whatever else either has allocated, so one base address and one rkey, swapped once, name
//! every block of the peer's.

use std::process::ExitCode;
use std::sync::atomic::Ordering::SeqCst;

use rdma_heap::Size;
use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap::{Access, Arena, Descriptor, ExposedBuffer, RdmaHeap};
use verbs_examples::{Peer, Port, is_pattern, or_exit, pattern};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const OFFSET: usize = 1 << 30;
const SIZE: usize = 2 << 20;
const BLOCK: usize = 64 << 10;
const ADDITIONS: u64 = 100;

fn main() -> ExitCode {
    verbs_examples::run(|| {
        let port = Port::open_best()?;
        let nic = rdma_heap::attach(port.verbs()?)?;
        let mut peer = Peer::start()?;
        let link = port.connect(&mut peer)?;
        let (me, other) = (peer.rank(), 1 - peer.rank());

        // The two processes have different pasts.
        let _earlier: Vec<_> = (0..3 + 20 * me as usize).map(|n| vec![0u8; 1 + n * 100]).collect();

        let rights = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        let arena = Arena::builder().name("symmetric").fixed(OFFSET, SIZE).expose(&nic, rights).build()?;
        let counter = arena.alloc_zeroed(8)?;
        let inbox = arena.alloc_aligned(BLOCK, BLOCK)?;
        let mut shelf = arena.alloc_aligned(BLOCK, BLOCK)?;
        shelf.copy_in(0, &pattern(10 + me, BLOCK))?;

        // This is all that is ever swapped.
        let rkey = arena.descriptor(&nic)?.rkey;
        let [their_base, their_rkey] = peer.exchange([rdma_heap::base() as u64, rkey.into()])?;
        let offset = |block: &ExposedBuffer| rdma_heap::offset_of(block.as_ptr()).expect("it is in the heap");
        let theirs = |block: &ExposedBuffer| Descriptor {
            address: their_base + offset(block) as u64,
            length: block.len() as u64,
            rkey: their_rkey as u32,
        };

        // The local side of each transfer is an ordinary `Vec`.
        let (gift, mut fetched, mut old) = (pattern(me, BLOCK), vec![0u8; BLOCK], vec![0u64]);
        // SAFETY: each vector is left alone until its completion, or else the process ends here.
        or_exit(|| unsafe {
            link.rdma_write(nic.locate(&gift)?, theirs(&inbox), 0)?;
            link.wait()?;
            link.rdma_read(nic.locate_mut(&mut fetched)?, theirs(&shelf), 0)?;
            link.wait()?;
            for _ in 0..ADDITIONS {
                link.fetch_add(nic.locate_mut(&mut old)?, theirs(&counter), 1 + me, 0)?;
                link.wait()?;
            }
            Ok(())
        });
        peer.barrier()?;

        let mut received = vec![0; BLOCK];
        inbox.copy_out(0, &mut received)?;
        assert!(is_pattern(other, &received), "the peer's put");
        assert!(is_pattern(10 + other, &fetched), "our get");
        assert_eq!(counter.atomic_u64(0)?.load(SeqCst), ADDITIONS * (1 + other), "the peer's additions");
        assert_eq!(old[0], (ADDITIONS - 1) * (1 + me), "what our last addition found");
        // A block that is aligned to its size is found from any address inside it, here or there.
        assert_eq!((theirs(&inbox).address + 12_345) & !(BLOCK as u64 - 1), theirs(&inbox).address);

        peer.finish()?;
        if me == 0 {
            println!("heaps at {:p} and {their_base:#x}", rdma_heap::base());
            let [counter, inbox, shelf] = [&counter, &inbox, &shelf].map(offset);
            println!("in both: a counter at offset {counter:#x}, and blocks at {inbox:#x} and {shelf:#x}");
            println!("verified a put and a get of {}, and {ADDITIONS} fetch-and-adds, each way", Size(BLOCK));
        }
        Ok(())
    })
}
