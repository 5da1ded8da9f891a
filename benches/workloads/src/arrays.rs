//! The array kernels of HPC codes, where what counts is where the allocator puts the arrays. An operation is the
//! whole run, first touch included. `c/arrays.c` has the same three in C.

use std::hint::black_box;

use crate::{Random, Sample, time};

fn timed(kernel: impl FnOnce() -> f64) -> Sample {
    let mut result = 0.0;
    let sample = time(1, || result = kernel());
    Sample { result, ..sample }
}

/// The collision step of a lattice-Boltzmann code, which reads 19 arrays and writes 19 more in step.
pub(crate) fn streams() -> Sample {
    const CELLS: usize = 66 * 66 * 66;
    let lattice = || -> [Vec<f64>; 19] { std::array::from_fn(|speed| vec![1.0 + speed as f64; CELLS]) };
    timed(|| {
        let (mut from, mut to) = (lattice(), lattice());
        for _ in 0..6 {
            for cell in 0..CELLS {
                let mean = from.iter().map(|speed| speed[cell]).sum::<f64>() / 19.0;
                for (to, from) in to.iter_mut().zip(&from) {
                    to[cell] = from[cell] + 0.25 * (mean - from[cell]);
                }
            }
            std::mem::swap(&mut from, black_box(&mut to));
        }
        from[3][CELLS / 2]
    })
}

/// A wave in a cube, by a seven-point stencil over five fields.
pub(crate) fn stencil() -> Sample {
    const SIDE: usize = 128;
    const PLANE: usize = SIDE * SIDE;
    timed(|| {
        let [mut before, mut now, mut next, speed, damping] =
            [1.0, 1.0, 1.0, 0.1, 0.99].map(|value| black_box(vec![value; SIDE * PLANE]));
        let middle = (SIDE / 2) * (PLANE + SIDE + 1);
        now[middle] = 2.0;
        for _ in 0..20 {
            for at in PLANE..(SIDE - 1) * PLANE {
                let around: f64 = [1, SIDE, PLANE].iter().map(|step| now[at - step] + now[at + step]).sum();
                next[at] =
                    now[at] + damping[at] * (now[at] - before[at]) + speed[at] * (around - 6.0 * now[at]);
            }
            (before, now, next) = (now, next, before);
        }
        now[middle]
    })
}

/// Array expressions as NumPy or Fortran evaluates them, with a new array of 256 KiB to 32 MiB for each term.
pub(crate) fn temporaries() -> Sample {
    fn zip(left: &[f64], right: &[f64], term: impl Fn(f64, f64) -> f64) -> Vec<f64> {
        black_box(left.iter().zip(right).map(|(&left, &right)| term(left, right)).collect())
    }
    let mut random = Random(14);
    let step = |_| {
        let len = random.between(15, 22);
        let (zeros, ramp) = (black_box(vec![0.0; len]), Vec::from_iter((0..len as u32).map(f64::from)));
        let product = zip(&zip(&zeros, &ramp, |a, b| a + b), &ramp, |a, b| a * b);
        zip(&product, &ramp, |a, b| a - b)[len / 2]
    };
    timed(|| (0..20).map(step).sum())
}
