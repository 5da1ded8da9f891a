//! Streams three buffers to a GPU and back, so that one goes up while another comes down.
//!
//! ```sh
//! cargo run --release -p cuda-example [MIB_IN_EACH_BUFFER]
//! ```
//!
//! Copies overlap only from pinned memory. It times `Vec`s, which are pageable, an arena's buffers, the driver's
//! own pinned memory, and managed memory, which overlaps when the driver sees fit.

use std::ops::DerefMut;
use std::process::ExitCode;
use std::time::Instant;

use cudarc::driver::result::{self, DriverError, stream::StreamKind};
use cudarc::driver::sys::{self, CUdevice_attribute, CUdeviceptr, CUmemAttach_flags, CUstream};
use rdma_heap::{Arena, cuda::Gpu};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const BUFFERS: usize = 3;
const ROUNDS: usize = 4;
const CU_DEVICE_CPU: i32 = -1;

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result {
    let len = match std::env::args().nth(1).map_or(Ok(2048), |text| text.parse::<u16>()) {
        Ok(mebibytes @ 1..) => usize::from(mebibytes) << 20,
        _ => return Err("the argument is the MiB in each buffer, from 1 to 65535".into()),
    };
    // First, since `cudarc` panics where there is no driver.
    let gpu = rdma_heap::attach(Gpu::open(0)?)?;
    // SAFETY: the context lasts as long as `gpu`.
    unsafe { result::ctx::set_current(gpu.device().raw_context().cast()) }?;
    let device = result::device::get(0)?;
    println!("{BUFFERS} buffers of {} MiB, to and from {}", len >> 20, result::device::get_name(device)?);

    let streams = each(|_| result::stream::create(StreamKind::NonBlocking))?;
    report("pageable", copy(&mut vec![vec![0; len]; BUFFERS], &streams)?);

    let arena = Arena::builder().build()?;
    let mut buffers =
        (0..BUFFERS).map(|_| arena.alloc_zeroed(len)).collect::<std::result::Result<Vec<_>, _>>()?;
    report("rdma-heap", copy(&mut buffers, &streams)?);
    drop((buffers, arena));

    // SAFETY: each slice is all of one allocation, which is written before it is borrowed, and freed after its last use.
    unsafe {
        let mut buffers = each(|_| {
            let start = result::malloc_host(len, 0)?.cast::<u8>();
            start.write_bytes(0, len);
            Ok(std::slice::from_raw_parts_mut(start, len))
        })?;
        report("cuMemHostAlloc", copy(&mut buffers, &streams)?);
        each(|index| result::free_host(buffers[index].as_mut_ptr().cast()))?;
    }

    let prefetches = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
    // SAFETY: the driver gave us this device.
    match unsafe { result::device::get_attribute(device, prefetches) }? {
        0 => println!("managed        this GPU cannot prefetch managed memory"),
        _ => report("managed", migrate(len, device, &streams)?),
    }
    Ok(())
}

/// Copies each buffer up and down on its own stream, and gives the bytes moved in a second.
fn copy(buffers: &mut [impl DerefMut<Target = [u8]>], streams: &[CUstream]) -> Result<f64> {
    for (index, buffer) in buffers.iter_mut().enumerate() {
        buffer.fill(mark(index));
    }
    let len = buffers[0].len();
    // SAFETY: the two sides have one length, and we wait for the copies before touching or freeing either.
    unsafe {
        let twins = each(|_| result::malloc_sync(len))?;
        let speed = timed(len, |index| {
            result::memcpy_htod_async(twins[index], &buffers[index], streams[index])?;
            result::memcpy_dtoh_async(&mut buffers[index], twins[index], streams[index])
        })?;
        for (index, buffer) in buffers.iter_mut().enumerate() {
            buffer.fill(0);
            result::memcpy_dtoh_async(buffer, twins[index], streams[index])?;
            result::ctx::synchronize()?;
            if buffer.iter().any(|&byte| byte != mark(index)) {
                return Err(format!("buffer {index} came back changed").into());
            }
            result::free_sync(twins[index])?;
        }
        Ok(speed)
    }
}

/// The same traffic in managed memory, whose pages move instead of being copied.
fn migrate(len: usize, device: sys::CUdevice, streams: &[CUstream]) -> Result<f64> {
    // SAFETY: each range is allocated, and we wait for the prefetches before freeing it.
    unsafe {
        let buffers: Vec<CUdeviceptr> = each(|index| {
            let buffer = result::malloc_managed(len, CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL)?;
            std::ptr::with_exposed_provenance_mut::<u8>(buffer as usize).write_bytes(mark(index), len);
            Ok(buffer)
        })?;
        let speed = timed(len, |index| {
            sys::cuMemPrefetchAsync(buffers[index], len, device, streams[index]).result()?;
            sys::cuMemPrefetchAsync(buffers[index], len, CU_DEVICE_CPU, streams[index]).result()
        })?;
        each(|index| result::free_sync(buffers[index]))?;
        Ok(speed)
    }
}

/// Queues every buffer's round trip `ROUNDS` times, after one round to warm up.
fn timed(
    len: usize,
    mut round_trip: impl FnMut(usize) -> std::result::Result<(), DriverError>,
) -> Result<f64> {
    let mut rounds = |count| -> Result<f64> {
        let start = Instant::now();
        let queued = (0..count * BUFFERS).try_for_each(|step| round_trip(step % BUFFERS));
        // Even after an error, what was queued must end before its memory does.
        result::ctx::synchronize().and(queued)?;
        Ok((2 * count * BUFFERS * len) as f64 / start.elapsed().as_secs_f64())
    };
    rounds(1).and_then(|_| rounds(ROUNDS))
}

fn each<T>(make: impl FnMut(usize) -> std::result::Result<T, DriverError>) -> Result<Vec<T>> {
    Ok((0..BUFFERS).map(make).collect::<std::result::Result<_, _>>()?)
}

fn mark(index: usize) -> u8 {
    index as u8 + 1
}

fn report(memory: &str, bytes_per_second: f64) {
    println!("{memory:<14} {:6.1} GB/s, both directions together", bytes_per_second / 1e9);
}
