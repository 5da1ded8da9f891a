//! Workloads whose live memory swings far beyond what a thread caches. An operation is the whole run.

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

/// Builds, walks and drops trees of up to four million nodes, beside one that stays.
pub(crate) fn trees() -> Sample {
    time(1, || {
        let lasting = tree(18);
        for (depth, times) in [(21, 2), (19, 4), (16, 32)] {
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
        for _ in 0..150_000 {
            let (buffer, goal) = &mut buffers[random.below(48)];
            buffer.extend_from_slice(&piece[..random.between(10, 16)]);
            if buffer.len() >= *goal {
                (*buffer, *goal) = (Vec::new(), random.between(16, 23));
            }
        }
        black_box(&buffers);
    })
}
