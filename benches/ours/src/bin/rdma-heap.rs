//! The workloads, on this crate. `attached` before a workload's name attaches a device first.

#[global_allocator]
static HEAP: rdma_heap::RdmaHeap = rdma_heap::RdmaHeap::new();

fn main() {
    workloads::with_arguments(|words| {
        let ["attached", workload @ ..] = words else { return workloads::run(words) };
        let ring = rdma_heap::attach(ours::ring()).unwrap();
        match workload {
            ["stalls"] => workloads::stalls::print(|value| _ = std::hint::black_box(ring.try_locate(value))),
            _ => workloads::run(workload),
        }
    });
}
