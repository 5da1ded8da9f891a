//! The heap's statistics, for `_stats.py`.

use pyo3::prelude::*;
use rdma_heap::Usage;

type Pair = (usize, usize);

/// The bytes in use, committed and on huge pages, and the table of all the figures.
#[pyfunction]
pub(crate) fn stats(py: Python<'_>) -> (Pair, Pair, Option<Pair>, String) {
    let (stats, pair) = (py.detach(rdma_heap::measure_stats), |usage: Usage| (usage.current, usage.peak));
    (pair(stats.in_use), pair(stats.committed), stats.huge.map(pair), stats.to_string())
}
