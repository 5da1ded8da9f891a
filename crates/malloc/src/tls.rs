//! Keeping this library's thread-locals away from the loader.
//!
//! On x86-64, a shared library finds each one through `__tls_get_addr`. After a `dlopen`, glibc's brings the
//! thread's table up to date with `malloc`, `realloc` and `free`, which would call it again without end.
//!
//! So the library has its own, which no other sees. Its initial-exec relocation makes the loader put all our
//! thread-locals in the static block, at one distance from every thread's pointer. AArch64 uses descriptors,
//! which do the same by themselves for a library that is loaded with the program.

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .tbss.rdma_heap_anchor, \"awT\", @nobits",
    "rdma_heap_anchor: .zero 1",
    ".popsection",
    ".pushsection .text.rdma_heap_tls, \"ax\", @progbits",
    ".globl __tls_get_addr",
    ".hidden __tls_get_addr",
    ".type __tls_get_addr, @function",
    "__tls_get_addr:",
    ".cfi_startproc",
    // The anchor's address, less its offset in our block, plus the offset that was asked for.
    "movq %fs:0, %rax",
    "addq rdma_heap_anchor@gottpoff(%rip), %rax",
    "subq $rdma_heap_anchor@dtpoff, %rax",
    "addq 8(%rdi), %rax",
    "ret",
    ".cfi_endproc",
    ".size __tls_get_addr, . - __tls_get_addr",
    ".popsection",
    options(att_syntax),
);
