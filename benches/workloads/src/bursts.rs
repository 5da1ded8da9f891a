//! Workloads whose live memory swings far beyond what a thread caches. An operation is the whole run.

use std::collections::HashMap;
use std::hint::black_box;

use crate::{Random, Sample, time};

/// 16 bytes.
struct Node([Option<Box<Node>>; 2]);

fn tree(depth: u32) -> Box<Node> {
    Box::new(Node([(); 2].map(|()| depth.checked_sub(1).map(tree))))
}

fn count(node: &Node) -> usize {
    1 + node.0.iter().flatten().map(|child| count(child)).sum::<usize>()
}

/// Builds, walks and drops trees of up to two million nodes, beside one that stays.
pub(crate) fn trees() -> Sample {
    time(1, || {
        let lasting = tree(17);
        for (depth, times) in [(20, 2), (18, 3), (15, 16)] {
            (0..times).for_each(|_| _ = black_box(count(&tree(depth))));
        }
        black_box(lasting);
    })
}

/// Appends to one of 48 buffers at random, and drops it when it has reached its own length, of up to 8 MiB.
pub(crate) fn buffers() -> Sample {
    let (mut random, piece) = (Random(11), vec![1u8; 1 << 16]);
    let mut buffers = Vec::from_iter((0..48).map(|_| (Vec::<u8>::new(), random.between(16, 23))));
    time(1, || {
        for _ in 0..50_000 {
            let (buffer, goal) = &mut buffers[random.below(48)];
            buffer.extend_from_slice(&piece[..random.between(10, 16)]);
            if buffer.len() >= *goal {
                (*buffer, *goal) = (Vec::new(), random.between(16, 23));
            }
        }
        black_box(&buffers);
    })
}

/// A store of up to 64 MiB, whose new values drift in size from 100 bytes to 25 KiB and back. It evicts at random.
pub(crate) fn store() -> Sample {
    const BUDGET: usize = 64 << 20;
    let (mut random, mut live) = (Random(13), 0);
    let (mut values, mut keys) = (HashMap::new(), Vec::new());
    let mut fresh_keys = 0u64..;
    time(1, || {
        for usual in [100, 400, 1600, 6400, 25_600, 6400, 1600, 400] {
            for key in fresh_keys.by_ref().take((2 * BUDGET / usual).min(100_000)) {
                let value = vec![key as u8 | 1; usual / 2 + random.below(usual)];
                live += value.len();
                values.insert(key, value);
                keys.push(key);
                while live > BUDGET {
                    live -= values.remove(&keys.swap_remove(random.below(keys.len()))).unwrap().len();
                }
            }
        }
        black_box(&values);
    })
}
