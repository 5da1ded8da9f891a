//! Opening a GPU. It is one test in a process of its own, because the driver starts only once.

use rdma_heap::ErrorKind;
use rdma_heap::cuda::Gpu;
use rdma_heap_device_tests::stand_in::State;
use rdma_heap_test_support::assert_error;

#[test]
fn each_reason_for_having_no_gpu_has_its_own_message() {
    for (status, kind, phrase) in [
        (100, ErrorKind::NoDevice, "CUDA_VISIBLE_DEVICES"),
        (34, ErrorKind::NoLibrary, "the toolkit's stub"),
        (9999, ErrorKind::Device, "cuInit failed with an unknown error (9999)"),
    ] {
        let _failing = State::InitStatus.set(status);
        assert_error(Gpu::open(0), kind, &[phrase]);
    }
    for ordinal in [2, 1 << 32] {
        assert_error(Gpu::open(ordinal), ErrorKind::NoDevice, &[&format!("no cuda:{ordinal}"), "sees 2"]);
    }
    let unable = State::CannotRegister.set(1);
    assert_error(Gpu::open(1), ErrorKind::Unsupported, &["cuda:1", "cuMemHostAlloc"]);
    drop(unable);

    let gpu = Gpu::open(1).unwrap();
    assert_eq!(State::Retained1.get(), 1);
    drop(gpu);
    assert_eq!(State::Retained1.get(), 0);
}
