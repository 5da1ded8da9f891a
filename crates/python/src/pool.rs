//! A stable arena: building it, and taking memory from it at once or after a wait.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use indicatif::ProgressBar;
use pyo3::exceptions::{PyMemoryError, PyValueError};
use pyo3::prelude::*;
use rdma_heap::cuda::Gpu;
use rdma_heap::{Arena, ArenaBuilder, Attachment, Error, ErrorKind, Pages, Size};

use crate::error::raise;
use crate::memory::Memory;
use crate::progress::{self, TICK};
use crate::source::{Source, Taken};
use crate::streams::Streams;

/// A stable arena is a multiple of this.
const GRAIN: usize = 2 << 20;

/// Zeroing this much takes long enough to be worth giving up the GIL for.
const LONG_ZEROING: usize = 1 << 20;

#[pyclass(frozen, module = "rdma_heap._native")]
pub(crate) struct Pool {
    /// If it is on a GPU, or pinned for one.
    pub(crate) streams: Option<Arc<Streams>>,
    source: Source,
    _pinning: Option<Attachment<Gpu>>,
    /// If it is shared, how a forked child reaches this process.
    #[pyo3(get)]
    owner: Option<Py<PyAny>>,
    /// The arena's own count would have every tick of a wait in it.
    refusals: AtomicU64,
}

fn pages_named(name: &str) -> PyResult<Pages> {
    let all = [Pages::Auto, Pages::Transparent, Pages::Base, Pages::Huge2M, Pages::Huge1G];
    all.into_iter().find(|pages| pages.to_string().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
        PyValueError::new_err(format!("pages is one of auto, transparent, base, 2M and 1G, not {name:?}"))
    })
}

impl Pool {
    fn new_with(source: Source, gpu: Option<Gpu>, pinning: Option<Attachment<Gpu>>) -> Self {
        let streams = gpu.map(|gpu| Arc::new(Streams::new(gpu)));
        Self { streams, source, _pinning: pinning, owner: None, refusals: 0.into() }
    }

    fn on_gpu(builder: ArenaBuilder, gpu: Gpu) -> Result<Self, Error> {
        Ok(Self::new_with(Source::Gpu(builder.build_on(&gpu)?, gpu.clone()), Some(gpu), None))
    }

    fn on_host(
        builder: ArenaBuilder,
        is_shared: bool,
        gpu: Option<Gpu>,
        bar: ProgressBar,
    ) -> Result<Self, Error> {
        let moved = bar.clone();
        let builder = builder.on_progress(move |done, _| progress::advance(&moved, done));
        let source = match is_shared {
            true => Source::Shared(builder.shared().build()?),
            false => Source::Private(builder.build()?),
        };
        // Lazily, since a plain attachment would pin the other arenas too, whose blocks wait for no stream.
        let pinning = gpu.clone().map(rdma_heap::attach_lazily).transpose()?;
        if let Some(pinning) = &pinning {
            bar.set_message("pinning");
            source.host_ranges()?.iter().try_for_each(|range| range.key(pinning))?;
        }
        Ok(Self::new_with(source, gpu, pinning))
    }

    /// The GPU whose memory it is.
    pub(crate) fn gpu(&self) -> Option<usize> {
        if let Source::Gpu(_, gpu) = &self.source { Some(gpu.ordinal()) } else { None }
    }

    fn reclaim(&self, py: Python<'_>) -> PyResult<bool> {
        self.streams.as_ref().map_or(Ok(false), |streams| py.detach(|| streams.reclaim()).map_err(raise))
    }

    fn take_within(&self, py: Python<'_>, bytes: usize, seconds: f64) -> PyResult<Taken> {
        let (mut outcome, mut start) = (self.source.take(bytes, None), None);
        if let (Err(_), Some(streams)) = (&outcome, &self.streams) {
            streams.finish_due_frees();
            outcome = self.source.take(bytes, None);
        }
        loop {
            match outcome.as_ref().map_err(Error::kind) {
                Err(ErrorKind::ArenaFull | ErrorKind::TimedOut) => {}
                Err(ErrorKind::InvalidInput) => {
                    self.refusals.fetch_add(1, Relaxed);
                    return outcome.map_err(|error| PyMemoryError::new_err(error.to_string()));
                }
                _ => return outcome.map_err(raise),
            }
            let is_first = start.is_none();
            let left = seconds - start.get_or_insert_with(Instant::now).elapsed().as_secs_f64();
            if left > 0.0 {
                py.check_signals()?;
            }
            outcome = if (is_first || left > 0.0) && self.reclaim(py)? {
                self.source.take(bytes, None)
            } else if left > 0.0 {
                let tick = TICK.mul_f64((left / TICK.as_secs_f64()).min(1.0));
                py.detach(|| self.source.take(bytes, Some(tick)))
            } else {
                return Err(self.refuse(bytes, seconds));
            };
        }
    }

    fn refuse(&self, bytes: usize, waited: f64) -> PyErr {
        self.refusals.fetch_add(1, Relaxed);
        let (name, size, (in_use, _), _) = self.stats();
        let gaps = if in_use + bytes <= size { ", and the rest has no gap that large" } else { "" };
        let (when, fix) = match waited > 0.0 {
            true => (format!(" after {waited} s"), "wait longer"),
            false => (String::new(), "wait for that with timeout="),
        };
        let [bytes, in_use, size] = [bytes, in_use, size].map(Size);
        PyMemoryError::new_err(format!(
            "arena {name:?} has no room for {bytes}{when}: its blocks take {in_use} of {size}{gaps}. \
             Drop a block, {fix}, or make the arena larger."
        ))
    }
}

#[pymethods]
impl Pool {
    #[new]
    #[expect(clippy::too_many_arguments, reason = "they are those of `Arena`")]
    fn new(
        py: Python<'_>,
        size: usize,
        name: Option<&str>,
        owner: Option<Py<PyAny>>,
        block_size: Option<usize>,
        pages: Option<&str>,
        numa_node: Option<u32>,
        pinned_for: Option<usize>,
        on_gpu: Option<usize>,
        inherit: bool,
        progress: bool,
    ) -> PyResult<Self> {
        let size = size.next_multiple_of(GRAIN);
        let mut builder = Arena::builder().name(name.unwrap_or_default()).reserve(size).limit(size);
        if let Some(bytes) = block_size {
            builder = builder.block_size(bytes);
        }
        if let Some(name) = pages {
            builder = builder.pages(pages_named(name)?);
        }
        if let Some(node) = numa_node {
            builder = builder.numa_node(node);
        }
        if !inherit && on_gpu.is_none() {
            builder = builder.hide_from_children();
        }
        let is_shared = owner.is_some();
        let built = progress::run(py, size, progress, move |bar| match on_gpu {
            Some(ordinal) => Self::on_gpu(builder, Gpu::open(ordinal)?),
            None => Self::on_host(builder, is_shared, pinned_for.map(Gpu::open).transpose()?, bar),
        });
        let mut pool = built?.map_err(raise)?;
        pool.owner = owner;
        Ok(pool)
    }

    /// Waits up to `timeout` seconds for room.
    pub(crate) fn take(this: Bound<'_, Self>, nbytes: usize, zeroed: bool, timeout: f64) -> PyResult<Memory> {
        let (py, pool) = (this.py(), this.get());
        let taken = pool.take_within(py, nbytes, timeout)?;
        if zeroed {
            // SAFETY: it has just been taken, with that size.
            let zero = || unsafe { pool.source.zero(&taken, nbytes) };
            let is_long = nbytes >= LONG_ZEROING || pool.gpu().is_some();
            if is_long { py.detach(zero) } else { zero() }.map_err(raise)?;
        }
        Ok(Memory::own(this.unbind(), taken, nbytes))
    }

    /// The address and length of each.
    fn ranges(&self) -> PyResult<Vec<(usize, usize)>> {
        if let Source::Gpu(arena, _) = &self.source {
            return Ok(vec![(arena.address() as usize, arena.size())]);
        }
        let ranges = self.source.host_ranges().map_err(raise)?;
        Ok(ranges.iter().map(|range| (range.as_ptr().expose_provenance(), range.len())).collect())
    }

    fn fileno(&self) -> PyResult<RawFd> {
        match &self.source {
            Source::Shared(arena) => Ok(arena.fd().map_err(raise)?.as_raw_fd()),
            _ => Err(PyValueError::new_err("this arena is not shared")),
        }
    }

    /// Makes this the arena that `torch.rs` allocates from on its GPU.
    fn serve_torch(&self) -> PyResult<()> {
        let (Source::Gpu(arena, _), Some(streams)) = (&self.source, self.streams.clone()) else {
            return Err(PyValueError::new_err(
                "PyTorch can allocate only from an arena with device='cuda:0'",
            ));
        };
        // PyTorch allocates under a lock of its own, so this must not want the GIL.
        rdma_heap::internal::torch::serve(arena, move || _ = streams.reclaim()).map_err(raise)
    }

    /// In the order of the fields of `ArenaStats`.
    fn stats(&self) -> (String, usize, (usize, usize), u64) {
        let stats = self.source.stats();
        let in_use = (stats.in_use.current, stats.in_use.peak);
        (stats.name, stats.limit.unwrap_or(stats.held.current), in_use, self.refusals.load(Relaxed))
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // The memory must outlast the copies. A GPU that cannot be waited for is copying nothing of this process's.
        // A free that outlived the arena would leave a GPU's memory to a `trim` that never comes.
        if let Some(streams) = self.streams.as_ref().filter(|_| self.source.stats().in_use.current != 0) {
            Python::try_attach(|py| py.detach(|| streams.wait()));
        }
    }
}
