//! Posting segments on a queue pair. A request that could only fail, and take the queue pair down with
//! it, is refused before it is posted.

use std::ffi::{c_uint, c_void};
use std::ptr;

use ::ibverbs::QueuePair;

use super::layout::raw_qp;
use crate::device::verbs::request::{self, Atomic, Rdma, RecvWr, SendWr, Sge, Target};
use crate::device::verbs::{check, ffi};
use crate::device::{Descriptor, Sink, Source};
use crate::error::{Error, ErrorKind};

/// Posts segments on a connected [`QueuePair`]. Each request makes one completion, with its `wr_id`.
///
/// # Safety
/// The transfer goes on after the call has returned, and so after the segment's borrow has ended. Until
/// its completion has been polled or the queue pair destroyed:
/// - the memory stays allocated, and the attachment or guard that gave the segment stays alive;
/// - nothing writes to a source, and nothing reads or writes a sink.
///
/// The segment is from this queue pair's protection domain, and whatever arrives in a sink must be valid
/// for the type that is there.
///
/// # Errors
/// [`InvalidInput`](ErrorKind::InvalidInput) for a segment over 2 GiB or one that does not fit its
/// remote memory, and [`Device`](ErrorKind::Device) if the queue refuses it, with `ENOMEM` if it is full.
pub trait QueuePairExt: sealed::Sealed {
    /// Sends `source` to the peer's next receive.
    ///
    /// # Safety
    /// See [the trait](Self#safety).
    unsafe fn send(&self, source: Source<'_>, wr_id: u64) -> Result<(), Error>;

    /// Offers `sink` to the peer's next send.
    ///
    /// # Safety
    /// See [the trait](Self#safety).
    unsafe fn receive(&self, sink: Sink<'_>, wr_id: u64) -> Result<(), Error>;

    /// Writes `source` at the start of `remote`.
    ///
    /// # Safety
    /// See [the trait](Self#safety).
    unsafe fn rdma_write(&self, source: Source<'_>, remote: Descriptor, wr_id: u64) -> Result<(), Error>;

    /// Fills `sink` from the start of `remote`.
    ///
    /// # Safety
    /// See [the trait](Self#safety).
    unsafe fn rdma_read(&self, sink: Sink<'_>, remote: Descriptor, wr_id: u64) -> Result<(), Error>;

    /// Adds `amount` to the aligned `u64` at the start of `remote`. Its old value goes to the 8 bytes of `old`.
    ///
    /// # Safety
    /// See [the trait](Self#safety).
    unsafe fn fetch_add(
        &self,
        old: Sink<'_>,
        remote: Descriptor,
        amount: u64,
        wr_id: u64,
    ) -> Result<(), Error>;

    /// Stores `new` in the aligned `u64` at the start of `remote`, if that is `expected`. Its old value goes
    /// to the 8 bytes of `old`.
    ///
    /// # Safety
    /// See [the trait](Self#safety).
    unsafe fn compare_swap(
        &self,
        old: Sink<'_>,
        remote: Descriptor,
        expected: u64,
        new: u64,
        wr_id: u64,
    ) -> Result<(), Error>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for super::QueuePair<'_> {}
}

impl QueuePairExt for QueuePair<'_> {
    #[inline]
    unsafe fn send(&self, source: Source<'_>, wr_id: u64) -> Result<(), Error> {
        let entry = entry(source.addr(), source.len(), source.lkey())?;
        // SAFETY: the entry is the source's, which the caller keeps registered and unwritten until the completion.
        unsafe { post_send(self, &entry, request::IBV_WR_SEND, Target { none: [0; 4] }, wr_id) }
    }

    #[inline]
    unsafe fn receive(&self, sink: Sink<'_>, wr_id: u64) -> Result<(), Error> {
        let entry = entry(sink.addr(), sink.len(), sink.lkey())?;
        let mut request = RecvWr { wr_id, next: 0, sg_list: &entry, num_sge: (entry.length != 0).into() };
        // SAFETY: `post_recv` takes an `ibv_recv_wr`, and is done with it and its entry on return. The caller keeps
        // the sink until the completion.
        unsafe { post(self, |context| (*context).post_recv, (&raw mut request).cast()) }
    }

    #[inline]
    unsafe fn rdma_write(&self, source: Source<'_>, remote: Descriptor, wr_id: u64) -> Result<(), Error> {
        let entry = entry(source.addr(), source.len(), source.lkey())?;
        // SAFETY: the entry is the source's, which the caller keeps registered and unwritten until the completion.
        unsafe { post_send(self, &entry, request::IBV_WR_RDMA_WRITE, rdma(&entry, remote)?, wr_id) }
    }

    #[inline]
    unsafe fn rdma_read(&self, sink: Sink<'_>, remote: Descriptor, wr_id: u64) -> Result<(), Error> {
        let entry = entry(sink.addr(), sink.len(), sink.lkey())?;
        // SAFETY: the entry is the sink's, which the caller keeps registered and untouched until the completion.
        unsafe { post_send(self, &entry, request::IBV_WR_RDMA_READ, rdma(&entry, remote)?, wr_id) }
    }

    #[inline]
    unsafe fn fetch_add(
        &self,
        old: Sink<'_>,
        remote: Descriptor,
        amount: u64,
        wr_id: u64,
    ) -> Result<(), Error> {
        let entry = entry(old.addr(), old.len(), old.lkey())?;
        let target = atomic(&entry, remote, amount, 0)?;
        // SAFETY: the entry is the 8 bytes of `old`, which the caller keeps registered and untouched until the
        // completion.
        unsafe { post_send(self, &entry, request::IBV_WR_ATOMIC_FETCH_AND_ADD, target, wr_id) }
    }

    #[inline]
    unsafe fn compare_swap(
        &self,
        old: Sink<'_>,
        remote: Descriptor,
        expected: u64,
        new: u64,
        wr_id: u64,
    ) -> Result<(), Error> {
        let entry = entry(old.addr(), old.len(), old.lkey())?;
        let target = atomic(&entry, remote, expected, new)?;
        // SAFETY: the entry is the 8 bytes of `old`, which the caller keeps registered and untouched until the
        // completion.
        unsafe { post_send(self, &entry, request::IBV_WR_ATOMIC_CMP_AND_SWP, target, wr_id) }
    }
}

#[cold]
fn invalid(message: std::fmt::Arguments<'_>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

/// The scatter entry for a segment, unless it is too long for one message.
#[inline]
fn entry(addr: u64, len: usize, lkey: u32) -> Result<Sge, Error> {
    if len > 1 << 31 {
        return Err(invalid(format_args!(
            "a message is at most 2 GiB, and this one is {len} bytes; split it"
        )));
    }
    Ok(Sge { addr, length: len as u32, lkey })
}

/// The remote side of a read or a write, if the local side fits in it.
#[inline]
fn rdma(local: &Sge, remote: Descriptor) -> Result<Target, Error> {
    if u64::from(local.length) > remote.length {
        return Err(invalid(format_args!(
            "the segment is {} bytes, but the remote memory is only {}; shorten the segment",
            local.length, remote.length
        )));
    }
    Ok(Target { rdma: Rdma { remote_addr: remote.address, rkey: remote.rkey } })
}

/// The remote side of an atomic operation, if both sides have the size and alignment that it needs.
#[inline]
fn atomic(old: &Sge, remote: Descriptor, compare_add: u64, swap: u64) -> Result<Target, Error> {
    if old.length != 8 || remote.length < 8 || !remote.address.is_multiple_of(8) {
        return Err(invalid(format_args!(
            "an atomic operation needs a sink of 8 bytes, and 8 remote bytes at a multiple of 8; \
             it was given {} bytes, and {} at {:#x}",
            old.length, remote.length, remote.address
        )));
    }
    Ok(Target { atomic: Atomic { remote_addr: remote.address, compare_add, swap, rkey: remote.rkey } })
}

/// Posts one signalled request on the send queue.
///
/// # Safety
/// The memory of `entry` stays allocated and registered until the completion, and nothing else uses it in a way that
/// races with the transfer.
#[inline]
unsafe fn post_send(
    qp: &QueuePair<'_>,
    entry: &Sge,
    opcode: c_uint,
    wr: Target,
    wr_id: u64,
) -> Result<(), Error> {
    let mut request = SendWr {
        wr_id,
        next: 0,
        sg_list: entry,
        // Some NICs take an entry of length zero to mean 2 GiB.
        num_sge: (entry.length != 0).into(),
        opcode,
        send_flags: request::IBV_SEND_SIGNALED,
        imm_data: 0,
        wr,
        qp_type: [0; 7],
    };
    // SAFETY: `post_send` takes an `ibv_send_wr`, and is done with it and its entry on return. The caller keeps the
    // memory until the completion.
    unsafe { post(qp, |context| (*context).post_send, (&raw mut request).cast()) }
}

/// Does what the header's inline `ibv_post_send` and `ibv_post_recv` do.
///
/// # Safety
/// `request` is a valid work request for the function that `queue` reads from a live context.
#[inline]
unsafe fn post(
    qp: &QueuePair<'_>,
    queue: impl FnOnce(*const ffi::Context) -> ffi::Post,
    request: *mut c_void,
) -> Result<(), Error> {
    let (qp, mut failed) = (raw_qp(qp), ptr::null_mut());
    // SAFETY: an `ibv_qp` starts with its context, and any thread may post on it.
    let status = unsafe { queue(*qp.cast()).map_or(libc::EOPNOTSUPP, |post| post(qp, request, &mut failed)) };
    check(status).map_err(|error| {
        let message = match error.raw_os_error() {
            Some(libc::ENOMEM) => "the work queue is full; poll completions first, or make the queue deeper",
            _ => {
                "the queue pair refused the request; it must be connected, and of a type with this operation"
            }
        };
        Error::fixed(ErrorKind::Device, message).with_errno(error.raw_os_error())
    })
}
