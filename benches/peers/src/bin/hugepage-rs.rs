//! The `large` workload on `hugepage-rs`, which cannot be the global allocator.

use std::alloc::Layout;
use std::ptr::NonNull;

struct Block(NonNull<u8>, Layout);

impl Block {
    fn new(size: usize) -> Self {
        let layout = Layout::from_size_align(size, 1).unwrap();
        // SAFETY: the size is not zero, and the block is checked for null.
        let block = unsafe { NonNull::new(hugepage_rs::alloc(layout)).inspect(|block| block.write(1)) };
        Self(block.expect("the hugetlb pool ran out"), layout)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: allocated with this layout.
        unsafe { hugepage_rs::dealloc(self.0.as_ptr(), self.1) }
    }
}

fn main() {
    println!("{}", workloads::micro::replace_large(256, 24, 2000, Block::new));
}
