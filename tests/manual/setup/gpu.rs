let (nic, gpu) = (attach(testing::TestDevice::new())?, {
    stand_ins::stand_in::State::InitStatus.get();
    cuda::Gpu::open(0)?
});
let (buffer, stream) = (Arena::builder().reserve(len).build_on(&gpu)?.alloc(len)?, std::ptr::null_mut::<std::ffi::c_void>());
let tensor = buffer.address() as *const u8;
