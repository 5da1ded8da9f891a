//! Three ways to get a program's buffer to the NIC. They differ in nothing else: each has the same
//! slots and the same number of messages in flight.

use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::ptr::NonNull;

use ibverbs::QueuePair;
use memmap2::MmapMut;
use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap::internal::system;
use rdma_heap::{Access, Attachment, Descriptor, Device, Verbs};
use rdma_heap_cli::bw::Operation;
use serde::Serialize;

use crate::error::Result;
use crate::message::Round;
use crate::pattern;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Method {
    /// The buffer is a `Vec` on the heap, and is looked up for each message.
    Heap,
    /// The buffer is ordinary memory, and is registered and deregistered for each message.
    Register,
    /// The buffer is ordinary memory, and each message is copied through registered memory.
    Bounce,
}

impl Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["heap", "register", "bounce"][*self as usize])
    }
}

/// The client's memory.
pub(crate) struct Buffers<'a> {
    nic: &'a Attachment,
    heap: Vec<u8>,
    /// Straight from the kernel, as `malloc` gets a large block.
    ordinary: MmapMut,
    /// Those of the messages in flight, oldest first.
    registered: VecDeque<<Verbs as Device>::Registration>,
    made_directly: u64,
}

impl<'a> Buffers<'a> {
    pub(crate) fn new(nic: &'a Attachment, bytes: usize) -> Result<Self> {
        let mut heap = Vec::new();
        heap.try_reserve_exact(bytes).map_err(|_| "the heap has no room for the buffers. Lower --size")?;
        heap.resize(bytes, 0);
        // If the heap had to grow, its new region is registered now and not in a measurement.
        nic.locate(&heap)?;
        Ok(Self {
            nic,
            heap,
            ordinary: MmapMut::map_anon(bytes)?,
            registered: VecDeque::new(),
            made_directly: 0,
        })
    }

    /// Every registration that this process has made.
    pub(crate) fn registrations(&self) -> u64 {
        rdma_heap::stats().registrations_made + self.made_directly
    }

    /// The buffer that the program would call its own.
    pub(crate) fn own(&mut self, method: Method) -> &mut [u8] {
        if method == Method::Heap { &mut self.heap } else { &mut self.ordinary }
    }

    pub(crate) fn prepare(&mut self, method: Method, round: &Round) {
        if method == Method::Bounce {
            pattern::fill(round, &mut self.heap, false);
        }
        pattern::fill(round, self.own(method), round.operation != Operation::Read);
    }

    /// Posts a message, whose slot in `remote` is the same as ours.
    ///
    /// # Safety
    /// No other message in flight has that slot. Until this one is passed to [`finish`](Self::finish),
    /// `self` outlives `pair` and is used for nothing but other messages.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        pair: &QueuePair<'_>,
        remote: Descriptor,
        method: Method,
        round: &Round,
        message: u64,
    ) -> Result {
        let (slot, is_read) = (round.slot(message), round.operation == Operation::Read);
        let remote = remote
            .slice(slot.start as u64, round.size as u64)
            .ok_or("the slot is outside the peer's memory")?;
        if method == Method::Bounce && !is_read {
            self.heap[slot.clone()].copy_from_slice(&self.ordinary[slot.clone()]);
        }
        let (source, sink) = match method {
            Method::Register => {
                let memory = NonNull::from(&mut self.ordinary[slot]);
                let access = if is_read { Access::LOCAL_WRITE } else { Access::LOCAL_READ };
                // SAFETY: the memory is ours, and stays mapped for as long as it is registered.
                let (keys, registration) = unsafe { self.nic.device().register(memory, access) }.map_err(|error| {
                    format!("cannot register a message of {} bytes: {error}. Lower --depth or --size, or raise `ulimit -l`", round.size)
                })?;
                self.registered.push_back(registration);
                self.made_directly += 1;
                // SAFETY: that registration covers it until `finish`.
                let (source, sink) = unsafe { system::segments(memory, keys) };
                (Some(source), Some(sink))
            }
            _ if is_read => (None, Some(self.nic.locate_mut(&mut self.heap[slot])?)),
            _ => (Some(self.nic.locate(&self.heap[slot])?), None),
        };
        // SAFETY: until `finish`, the caller keeps these buffers and leaves this slot alone, so the memory and its
        // key outlast the transfer and nothing else uses them.
        Ok(unsafe {
            match (round.operation, source, sink) {
                (Operation::Send, Some(source), _) => pair.send(source, message),
                (Operation::Write, Some(source), _) => pair.rdma_write(source, remote, message),
                (Operation::Read, _, Some(sink)) => pair.rdma_read(sink, remote, message),
                _ => unreachable!("each operation has the segment that it needs"),
            }
        }?)
    }

    /// Takes back the oldest message in flight, which has completed.
    #[inline]
    pub(crate) fn finish(&mut self, method: Method, round: &Round, message: u64) -> Result {
        if method == Method::Bounce && round.operation == Operation::Read {
            self.ordinary[round.slot(message)].copy_from_slice(&self.heap[round.slot(message)]);
        }
        self.deregister_oldest()
    }

    fn deregister_oldest(&mut self) -> Result {
        let Some(oldest) = self.registered.pop_front() else { return Ok(()) };
        // SAFETY: it came from this device, and has left the queue, so it is ended only once.
        let ended = unsafe { self.nic.device().deregister(oldest) };
        Ok(ended.map_err(|error| format!("cannot deregister a message: {error}"))?)
    }
}

impl Drop for Buffers<'_> {
    fn drop(&mut self) {
        while !self.registered.is_empty() {
            _ = self.deregister_oldest();
        }
    }
}
