//! One protection domain with the heap attached, one shared receive queue and one completion queue, for
//! any number of connections.
//!
//! A posted buffer belongs to its work request: it travels as the `wr_id`, and comes back with the completion.

use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use ibverbs_sys::*;
use rdma_heap::{Attachment, Buffer, Verbs};

use crate::Result;
use crate::cm::{Id, check};

/// The receives that may be posted at once, and the sends on each connection.
pub const DEPTH: u32 = 64;

pub struct Queues {
    nic: Attachment,
    receives: *mut ibv_srq,
    completions: *mut ibv_cq,
}

/// A completion, with the buffer that its work request owned.
pub enum Done {
    Sent(Buffer),
    Received { buffer: Buffer, connection: u32 },
}

/// Frees a protection domain once the heap has finished with it.
struct Domain(*mut ibv_pd);

// SAFETY: any thread may free a domain.
unsafe impl Send for Domain {}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: the heap drops its owner only after deregistering.
        unsafe { ibv_dealloc_pd(self.0) };
    }
}

impl Queues {
    /// Makes them on the device that librdmacm chose for `id`, with room for this many connections.
    pub fn new(id: &Id<'_>, connections: usize) -> Result<Self> {
        if id.device().is_null() {
            return Err("that address does not belong to one RDMA device".into());
        }
        // SAFETY: librdmacm keeps the device open.
        let pd = unsafe { ibv_alloc_pd(id.device()) };
        check("ibv_alloc_pd", !pd.is_null())?;
        // SAFETY: the domain lives until its owner is dropped. With `sideway`, pass `pd.pd()` and the `Arc`.
        let nic = rdma_heap::attach(unsafe { Verbs::from_raw_pd(pd.cast(), Domain(pd)) }?)?;

        let attr = ibv_srq_attr { max_wr: DEPTH, max_sge: 1, srq_limit: 0 };
        let entries = (connections as i32 + 1) * DEPTH as i32;
        // SAFETY: the domain and the device are alive.
        unsafe {
            let receives = ibv_create_srq(pd, &mut ibv_srq_init_attr { attr, ..Default::default() });
            check("ibv_create_srq", !receives.is_null())?;
            let completions = ibv_create_cq(id.device(), entries, ptr::null_mut(), ptr::null_mut(), 0);
            check("ibv_create_cq", !completions.is_null())?;
            Ok(Self { nic, receives, completions })
        }
    }

    /// Gives `id` a queue pair on these queues, and returns its number.
    ///
    /// # Safety
    /// `id` is dropped before `self`.
    pub unsafe fn join(&self, id: &Id<'_>) -> io::Result<u32> {
        let attributes = ibv_qp_init_attr {
            send_cq: self.completions,
            recv_cq: self.completions,
            srq: self.receives,
            cap: ibv_qp_cap { max_send_wr: DEPTH, max_send_sge: 1, ..Default::default() },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 1,
            ..Default::default()
        };
        // SAFETY: `self` owns the domain and the queues, and outlives `id`, as this requires. The queue pair is
        // read only once it has been made.
        unsafe { id.create_qp(self.nic.device().raw_pd().cast(), attributes).map(|()| (*id.qp()).qp_num) }
    }

    /// Offers the buffer's whole capacity to whichever connection next has a message.
    pub fn receive(&self, mut buffer: Buffer) -> Result {
        buffer.clear();
        let sink = self.nic.locate_mut(buffer.spare_capacity_mut())?;
        let mut entry = ibv_sge { addr: sink.addr(), length: sink.len().try_into()?, lkey: sink.lkey() };
        let mut request = ibv_recv_wr {
            wr_id: buffer.into_wr_id(),
            next: ptr::null_mut(),
            sg_list: &mut entry,
            num_sge: 1,
        };
        // SAFETY: the queue is alive, and the request owns its memory.
        unsafe {
            let post = (*(*self.receives).context).ops.post_srq_recv.ok_or("no shared receive queues")?;
            posted(post(self.receives, &mut request, &mut ptr::null_mut()), request.wr_id)
        }
    }

    /// Sends the buffer's contents, which are not empty, on a connection that has joined.
    pub fn send(&self, id: &Id<'_>, buffer: Buffer) -> Result {
        let source = self.nic.locate(&buffer[..])?;
        let mut entry =
            ibv_sge { addr: source.addr(), length: source.len().try_into()?, lkey: source.lkey() };
        let (wr_id, opcode) = (buffer.into_wr_id(), ibv_wr_opcode::IBV_WR_SEND);
        let mut request =
            ibv_send_wr { wr_id, sg_list: &mut entry, num_sge: 1, opcode, ..Default::default() };
        // SAFETY: the queue pair is alive, and the request owns its memory.
        unsafe {
            let post = (*id.device()).ops.post_send.ok_or("no send queues")?;
            posted(post(id.qp(), &mut request, &mut ptr::null_mut()), wr_id)
        }
    }

    /// The next completion, if there is one.
    pub fn poll(&self) -> Result<Option<Done>> {
        let mut completion = ibv_wc::default();
        // SAFETY: the queue is alive, and there is room for one completion.
        match unsafe {
            (*(*self.completions).context).ops.poll_cq.map(|poll| poll(self.completions, 1, &mut completion))
        } {
            Some(0) => return Ok(None),
            Some(1) => {}
            _ => return Err("the completion queue has failed".into()),
        }
        // SAFETY: each request carried a buffer, and completes once.
        let mut buffer = unsafe { Buffer::from_wr_id(completion.wr_id()) };
        // Only a receive is posted empty. One that failed stays so, and still has to be replaced.
        if !buffer.is_empty() {
            return Ok(Some(Done::Sent(buffer)));
        }
        if completion.is_valid() {
            // SAFETY: the NIC has written this many bytes.
            unsafe { buffer.set_len(completion.len()) };
        }
        Ok(Some(Done::Received { buffer, connection: completion.qp_num }))
    }

    /// Waits for the next message, and frees the buffers of sends on the way.
    pub fn next_message(&self) -> Result<Buffer> {
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(120) {
            match self.poll()? {
                Some(Done::Received { buffer, .. }) => return Ok(buffer),
                Some(Done::Sent(buffer)) => drop(buffer),
                None => thread::sleep(Duration::from_micros(100)),
            }
        }
        Err("the server did not reply".into())
    }
}

/// Takes the buffer back from a request that was refused.
///
/// # Safety
/// `wr_id` is a buffer's, and `status` is that of posting it.
unsafe fn posted(status: i32, wr_id: u64) -> Result {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: there will be no completion.
    drop(unsafe { Buffer::from_wr_id(wr_id) });
    Err(format!("posting failed: {}", io::Error::from_raw_os_error(status)).into())
}

/// A shared receive queue cannot be flushed, so the buffers still in it are left to the end of the process.
impl Drop for Queues {
    fn drop(&mut self) {
        // SAFETY: the queue pairs that joined have gone.
        unsafe {
            ibv_destroy_srq(self.receives);
            ibv_destroy_cq(self.completions);
        }
    }
}
