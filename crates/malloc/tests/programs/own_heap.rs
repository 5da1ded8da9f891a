//! A Rust program with an `RdmaHeap` of its own, run with `malloc` replaced: two heaps, through a fork.

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

unsafe extern "C" {
    safe fn malloc(size: usize) -> *mut u8;
    fn free(block: *mut u8);
    fn fork() -> i32;
    fn wait(status: *mut i32) -> i32;
}

fn use_both() {
    for size in (0..24).map(|shift| 1 << shift) {
        let (own, theirs) = (vec![1u8; size], malloc(size));
        assert!(rdma_heap::offset_of(own.as_ptr()).is_some() && rdma_heap::offset_of(theirs).is_none());
        // SAFETY: it came from `malloc`.
        unsafe { free(theirs) };
    }
}

fn main() {
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(use_both)));
    let mut status = 0;
    // SAFETY: there is no other thread, and `status` is a place for the child's.
    unsafe {
        let child = fork();
        use_both();
        assert!(child == 0 || wait(&mut status) == child && status == 0);
    }
}
