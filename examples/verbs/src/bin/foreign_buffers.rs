//! Sends memory that the heap did not allocate, with no copy: a file mapped by `memmap2`, and a buffer of
//! huge pages from `hugepage-rs`. Needs a NIC, and one free page in the hugetlb pool.

use std::alloc::Layout;
use std::fs::File;
use std::{process, slice};

use memmap2::Mmap;
use rdma_heap::{RdmaHeap, RegistrationCache};
use verbs_examples::{Port, Result, pattern};

#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();

const MESSAGE: usize = 64 << 10;
const MESSAGES: usize = 16;

fn main() -> process::ExitCode {
    verbs_examples::run(|| {
        let port = Port::open_best()?;
        let nic = rdma_heap::attach(port.verbs()?)?;
        // This program makes no guard regions, so the cache may watch its memory on any kernel.
        let (cache, link) = (RegistrationCache::builder().watch(true).build(&nic)?, port.loopback()?);
        println!("{}; {}", port.route, cache.stats().mode);

        // The call is the same for any memory.
        let mut received = vec![0u8; MESSAGE];
        let mut send = |message: &[u8]| -> Result {
            let held = cache.register(message)?;
            // SAFETY: any bytes are valid bytes.
            let len = unsafe { link.send(held.source(), nic.locate_mut(&mut received)?) }?;
            if received[..len] == *message { Ok(()) } else { Err("the wrong bytes arrived".into()) }
        };

        // A file's pages can go with no event, so the cache adopts the mapping, and every part is a hit.
        // SAFETY: nothing can write the file of a running program.
        let file = cache.adopt(unsafe { Mmap::map(&File::open("/proc/self/exe")?) }?)?;
        let parts = file.chunks(MESSAGE).take(MESSAGES);
        parts.clone().try_for_each(&mut send)?;
        let first = cache.stats();
        println!("mapped file: {} messages, {} hits, {} misses", parts.len(), first.hits, first.misses);
        drop(file.give_back());

        // Private anonymous memory stays its owner's. The cache watches it, and sees it go.
        with_huge_pages(|buffer| {
            (0..MESSAGES).try_for_each(|round| {
                buffer.copy_from_slice(&pattern(round as u64, MESSAGE));
                send(buffer)
            })
        })?;
        let second = cache.stats();
        let (hits, misses) = (second.hits - first.hits, second.misses - first.misses);
        println!("huge pages: {MESSAGES} messages, {hits} hits, {misses} misses");
        second.last_unwatchable.inspect(|reason| println!("they were not kept: {reason}"));
        Ok(())
    })
}

fn with_huge_pages(work: impl FnOnce(&mut [u8]) -> Result) -> Result {
    let layout = Layout::new::<[u8; MESSAGE]>();
    // SAFETY: the layout is not empty.
    let block = unsafe { hugepage_rs::alloc(layout) };
    if block.is_null() {
        return Err("the hugetlb pool has no free page; as root, raise `sysctl vm.nr_hugepages`".into());
    }
    // SAFETY: a new mapping is zeroed, and this one is freed after its only borrow.
    unsafe {
        let result = work(slice::from_raw_parts_mut(block, MESSAGE));
        hugepage_rs::dealloc(block, layout);
        result
    }
}
