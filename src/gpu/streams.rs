//! Frees that wait for a stream.
//!
//! Each records an event, which one thread polls. A host function in the stream would hold the stream up, and may
//! not call CUDA, as dropping an arena's last buffer does.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{ptr, thread};

use crate::cache::AdoptError;
use crate::device::cuda::Gpu;
use crate::device::cuda::driver::Driver;
use crate::device::cuda::ffi::*;
use crate::error::{Error, ErrorKind};
use crate::os::{self, Essential, notice};

const POLL_PERIOD: Duration = Duration::from_micros(200);

/// A point in a stream.
struct Event {
    raw: *mut c_void,
    context: *mut c_void,
    /// It keeps the context, if that is its own.
    gpu: Gpu,
}

// SAFETY: any thread may use an event and its context.
unsafe impl Send for Event {}

struct Free {
    event: Event,
    stream: usize,
    buffer: Box<dyn Send>,
}

struct Inbox {
    frees: Vec<Free>,
    has_thread: bool,
}

/// Never held across a call to the driver. A forked child takes neither lock.
static INBOX: Mutex<Inbox> = Mutex::new(Inbox { frees: Vec::new(), has_thread: false });
static ARRIVED: Condvar = Condvar::new();
/// By context and stream, so only the first of each need be polled. Held until the buffers that were due are gone.
static QUEUES: Mutex<BTreeMap<(usize, usize), VecDeque<Free>>> = Mutex::new(BTreeMap::new());
/// Raised under `INBOX`, and lowered with Release once a buffer has been dropped.
static PENDING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_FREEING: Cell<bool> = const { Cell::new(false) };
}

fn inbox() -> MutexGuard<'static, Inbox> {
    INBOX.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    /// Drops `buffer` once the work that is now in `stream` has finished, and returns at once.
    ///
    /// It is for a [`GpuBuffer`](crate::GpuBuffer), a pinned [`Buffer`](crate::Buffer), or anything that owns one. For
    /// several streams, give each a clone of one `Arc`. The drop happens on a thread of ours, or in a call that needs
    /// the room, so it must not wait for the program.
    ///
    /// ```no_run
    /// # let stream = std::ptr::null_mut();
    /// let gpu = rdma_heap::cuda::Gpu::open(0)?;
    /// let scratch = rdma_heap::Arena::builder().reserve(1 << 30).build_on(&gpu)?.alloc(1 << 20)?;
    /// // Launch a kernel on `stream` that uses `scratch.address()`, and then:
    /// // SAFETY: the stream has not been destroyed.
    /// unsafe { gpu.free_after(scratch, stream) }?;
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the stream is being captured, since the graph may run at any time.
    /// The error has the buffer, which the stream may still be using.
    ///
    /// # Safety
    /// `stream` is a live `CUstream` of any GPU, whose context lasts until the free, or a default stream of this one.
    pub unsafe fn free_after<B: Send + 'static>(
        &self,
        buffer: B,
        stream: *mut c_void,
    ) -> Result<(), AdoptError<B>> {
        let _essential = Essential::begin();
        let ready = self.driver().check_process().and_then(|()| start_thread());
        // SAFETY: the stream is live, and its context outlasts the event.
        let event = match ready.and_then(|()| unsafe { Event::record(self, stream) }) {
            Ok(event) => event,
            Err(error) => return Err(AdoptError { error, buffer }),
        };
        let mut inbox = inbox();
        inbox.frees.push(Free { event, stream: stream.addr(), buffer: Box::new(buffer) });
        if PENDING.fetch_add(1, Relaxed) == 0 {
            ARRIVED.notify_one();
        }
        Ok(())
    }

    /// Does the frees whose streams have got that far, and says how many still wait, on any GPU.
    pub fn pending_frees(&self) -> usize {
        finish_due_frees();
        PENDING.load(Acquire)
    }
}

impl Event {
    /// Marks the end of what is now in a stream.
    ///
    /// # Safety
    /// The stream is live, and its context outlasts the result.
    unsafe fn record(gpu: &Gpu, stream: *mut c_void) -> Result<Self, Error> {
        const CAPTURING: &str = "a free cannot wait for a stream that is being captured, since the graph may run \
                                 at any time. Keep the buffer for as long as the graph.";
        let (driver, mut capture) = (gpu.driver(), CU_STREAM_CAPTURE_STATUS_NONE);
        let mut event = Self { raw: ptr::null_mut(), context: ptr::null_mut(), gpu: gpu.clone() };
        // SAFETY: the stream is live, and each call writes one word.
        unsafe {
            gpu.call("cuStreamIsCapturing", || (driver.is_capturing)(stream, &mut capture))?;
            if capture != CU_STREAM_CAPTURE_STATUS_NONE {
                return Err(Error::fixed(ErrorKind::InvalidInput, CAPTURING));
            }
            gpu.call("cuStreamGetCtx", || (driver.stream_context)(stream, &mut event.context))?;
        }
        // SAFETY: the context is the stream's, as an event's must be. The first call writes one word.
        let status = unsafe {
            driver.in_context(event.context, || {
                match (driver.create_event)(&mut event.raw, CU_EVENT_DISABLE_TIMING) {
                    CUDA_SUCCESS => (driver.record_event)(event.raw, stream),
                    failure => failure,
                }
            })
        };
        driver.check("cuEventRecord", status).map(|()| event)
    }

    fn status(&self) -> u32 {
        let driver = self.gpu.driver();
        // SAFETY: the event and its context are live.
        unsafe { driver.in_context(self.context, || (driver.query_event)(self.raw)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let driver = self.gpu.driver();
        if !self.raw.is_null() {
            // SAFETY: the event and its context are live, and the event is not used again.
            unsafe { driver.in_context(self.context, || (driver.destroy_event)(self.raw)) };
        }
    }
}

fn start_thread() -> Result<(), Error> {
    let poll = || {
        loop {
            drop(ARRIVED.wait_while(inbox(), |_| PENDING.load(Relaxed) == 0));
            thread::sleep(POLL_PERIOD);
            finish_due_frees();
        }
    };
    let mut inbox = inbox();
    if !inbox.has_thread {
        os::thread::stay_loaded();
        os::thread::spawn("rdma-heap-frees", poll).map_err(|error| {
            let text =
                format_args!("no thread could be started to wait for streams ({error}). Check `ulimit -u`.");
            Error::new(ErrorKind::OutOfMemory, text)
        })?;
        inbox.has_thread = true;
    }
    Ok(())
}

/// Drops each buffer whose stream has got that far. It returns only when those are gone, whichever thread drops them.
pub(super) fn finish_due_frees() {
    if PENDING.load(Acquire) == 0 || Driver::started().is_none() || IS_FREEING.replace(true) {
        return;
    }
    let _essential = Essential::begin();
    let mut queues = QUEUES.lock().unwrap_or_else(PoisonError::into_inner);
    let arrived = std::mem::take(&mut inbox().frees);
    for free in arrived {
        queues.entry((free.event.context.addr(), free.stream)).or_default().push_back(free);
    }
    queues.retain(|_, queue| {
        while let Some(status) = queue.front().map(|free| free.event.status())
            && status != CUDA_ERROR_NOT_READY
            && let Some(free) = queue.pop_front()
        {
            free.finish(status);
            PENDING.fetch_sub(1, Release);
        }
        !queue.is_empty()
    });
    IS_FREEING.set(false);
}

impl Free {
    /// Drops the buffer, unless the driver could not say that the stream is done with it.
    fn finish(self, status: u32) {
        if status == CUDA_SUCCESS {
            // The panic has been printed, and the other frees must go on.
            _ = catch_unwind(AssertUnwindSafe(|| drop(self.buffer)));
            return;
        }
        std::mem::forget(self.buffer);
        if status != CUDA_ERROR_DEINITIALIZED {
            let cause = self.event.gpu.driver().name(status);
            notice::once!(
                Other,
                "a buffer is never freed, since the stream that it waited for failed with {cause}"
            );
        }
    }
}
