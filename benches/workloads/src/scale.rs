//! Workloads whose cost for one operation should not depend on how large they are.

use std::hint::black_box;
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use crate::micro::block;
use crate::{Random, Sample, time};

/// Allocates this many bytes in blocks of 256 KiB to 4 MiB, replaces each, and frees them all, in random orders.
/// No block is touched. An operation is one allocation and one free.
pub(crate) fn untouched(bytes: usize) -> Sample {
    let (mut random, mut sizes, mut total) = (Random(15), Vec::new(), 0);
    while total < bytes {
        sizes.push(random.between(18, 22));
        total += sizes[sizes.len() - 1];
    }
    let make = |size| black_box(Vec::<u8>::with_capacity(size));
    time(2 * sizes.len(), || {
        let mut blocks = Vec::from_iter(sizes.iter().map(|&size| make(size)));
        random.shuffle(&mut blocks);
        blocks.iter_mut().zip(&sizes).for_each(|(block, &size)| *block = make(size));
        random.shuffle(&mut blocks);
    })
}

pub(crate) struct Crowd {
    /// An operation is one allocation and one free, timed inside the threads.
    pub(crate) calls: Sample,
    /// An operation is one thread's start, work and exit.
    pub(crate) lives: Sample,
}

/// Starts threads one after another. Each makes 200 blocks of up to 64 KiB, keeps the last four, and waits until all
/// have started. Then they exit one after another.
pub(crate) fn crowd(count: usize) -> Crowd {
    const BLOCKS: usize = 200;
    let (done, is_done) = sync_channel(1);
    let mut in_calls = Duration::ZERO;
    let lives = time(count, || {
        let start = |seed| {
            let (done, (leave, may_leave)) = (done.clone(), sync_channel::<()>(0));
            let work = move || {
                let (mut random, mut kept, start) = (Random(seed), [const { None }; 4], Instant::now());
                (0..BLOCKS).for_each(|step| kept[step % 4] = Some(block(random.between(3, 16))));
                done.send(start.elapsed()).unwrap();
                may_leave.recv().unwrap_err();
            };
            let thread = std::thread::Builder::new().stack_size(128 << 10).spawn(work).unwrap();
            in_calls += is_done.recv().unwrap();
            (thread, leave)
        };
        for (thread, leave) in Vec::from_iter((0..count as u64).map(start)) {
            drop(leave);
            thread.join().unwrap();
        }
    });
    Crowd {
        calls: Sample { nanoseconds: in_calls.as_nanos() as f64 / (count * BLOCKS) as f64, ..lives },
        lives,
    }
}
