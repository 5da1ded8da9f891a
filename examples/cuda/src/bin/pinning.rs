//! Times getting and freeing a pinned buffer, from an arena and from `cuMemHostAlloc`.
//!
//! ```sh
//! cargo run --release -p cuda-example --bin pinning [MIB...]
//! ```
//!
//! The first buffer of a new arena needs new pages, faulted in and pinned. A later one of the same size finds them.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use cudarc::driver::result;
use rdma_heap::{Arena, cuda::Gpu};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const ROUNDS: usize = 5;

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result {
    let sizes = std::env::args().skip(1).map(|text| text.parse::<std::num::NonZeroU16>().map(|it| it.get()));
    let mut sizes: Vec<_> =
        sizes.collect::<std::result::Result<_, _>>().map_err(|_| "each argument is MiB, from 1 to 65535")?;
    if sizes.is_empty() {
        sizes = vec![2, 256, 2048];
    }
    let gpu = rdma_heap::attach(Gpu::open(0)?)?;
    // SAFETY: the context lasts as long as `gpu`.
    unsafe { result::ctx::set_current(gpu.device().raw_context().cast()) }?;

    println!("ms, median of {ROUNDS}  cuMemHostAlloc  cuMemFreeHost  new arena  used arena  dropping it");
    for mebibytes in sizes {
        let len = usize::from(mebibytes) << 20;
        let mut times: [Vec<Duration>; 5] = Default::default();
        for _ in 0..ROUNDS {
            let [driver_alloc, driver_free, first, again, closing] = &mut times;
            // SAFETY: nothing uses the memory, and it is freed once.
            unsafe {
                let memory = timed(driver_alloc, || result::malloc_host(len, 0))?;
                timed(driver_free, || result::free_host(memory))?;
            }
            let arena = Arena::builder().build()?;
            drop(timed(first, || arena.alloc(len))?);
            let mut buffer = timed(again, || arena.alloc(len))?;
            gpu.try_locate_mut(buffer.spare_capacity_mut())?;
            timed(closing, || {
                drop((buffer, arena));
                rdma_heap::trim();
            });
        }
        let [a, b, c, d, e] = times.map(median_in_ms);
        println!("{mebibytes:11} MiB {a:15.3} {b:14.3} {c:10.3} {d:11.4} {e:12.3}");
    }
    Ok(())
}

fn timed<T>(times: &mut Vec<Duration>, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = work();
    times.push(start.elapsed());
    result
}

fn median_in_ms(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}
