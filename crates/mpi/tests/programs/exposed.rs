//! The MPI library with its whole heap exposed, so that the C tests can run on the global pool too.

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

#[used]
#[unsafe(link_section = ".init_array")]
static EXPOSE: extern "C" fn() = {
    extern "C" fn expose() {
        // SAFETY: every rank runs one of our tests, and only MPI uses the keys.
        unsafe { rdma_heap_mpi::expose_heap() }.unwrap();
    }
    expose
};
