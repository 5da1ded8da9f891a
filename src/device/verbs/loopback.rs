//! A queue pair of our own, connected to itself. Binding a memory window takes a queue pair that is ready to send.
//!
//! It has one request under way at a time. After any failure it is of no further use.

use std::ffi::{c_int, c_void};
use std::time::{Duration, Instant};
use std::{io, ptr};

use super::context::{Context, check, check_pointer};
use super::domain::Domain;
use super::gid::Gid;
use super::library::QueueCalls;
use super::{ffi, refused, survey, without_windows};
use crate::device::Access;
use crate::device::padded::Padded;
use crate::error::Error;
use crate::os::back_off;

/// Far longer than the queue pair's own retries, so it passes only on a device that has hung.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Its owner drops it before its domain, and only in the process that made it.
pub(super) struct Loopback {
    calls: &'static QueueCalls,
    context: *mut ffi::Context,
    completions: *mut c_void,
    pub(super) pair: *mut ffi::Qp,
}

// SAFETY: libibverbs lets any thread use or destroy a queue pair and a completion queue.
unsafe impl Send for Loopback {}

impl Loopback {
    /// Makes one, ready to send. `access` is what requests that arrive on it may do, given a key.
    pub(super) fn new(domain: &Domain, access: Access) -> Result<Self, Error> {
        let context = &*domain.context;
        let calls = context.library.queues.as_ref().map_err(Error::clone)?;
        let (path, pkey_index) = path_to_itself(context)?;
        let explain = |error| refused(&context.name, "make a queue pair for memory windows", &error);
        // SAFETY: the context is open, and a completion queue needs no channel.
        let completions = unsafe { (calls.create_cq)(context.raw, 2, ptr::null_mut(), ptr::null_mut(), 0) };
        let completions = check_pointer(completions).map_err(explain)?;
        let mut this = Self { calls, context: context.raw, completions, pair: ptr::null_mut() };

        let mut wanted = Padded::new(ffi::QpInitAttr::default());
        let it = &mut wanted.value;
        (it.send_cq, it.recv_cq, it.qp_type, it.sq_sig_all) = (completions, completions, ffi::IBV_QPT_RC, 1);
        (it.max_send_wr, it.max_recv_wr, it.max_send_sge, it.max_recv_sge) = (2, 1, 1, 1);
        // SAFETY: the domain and the completion queue are alive, and are of one context.
        this.pair =
            check_pointer(unsafe { (calls.create_qp)(domain.raw, wanted.as_mut_ptr()) }).map_err(explain)?;
        this.connect(path, pkey_index, access).map_err(explain)?;
        Ok(this)
    }

    /// Takes the queue pair through its states to ready-to-send, with itself as its peer.
    fn connect(&mut self, path: ffi::AhAttr, pkey_index: u16, access: Access) -> io::Result<()> {
        use ffi::*;
        const STEPS: [(c_int, c_int); 3] = [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
            (
                IBV_QPS_RTR,
                (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN)
                    | (IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            ),
            (
                IBV_QPS_RTS,
                IBV_QP_SQ_PSN
                    | IBV_QP_MAX_QP_RD_ATOMIC
                    | IBV_QP_TIMEOUT
                    | IBV_QP_RETRY_CNT
                    | IBV_QP_RNR_RETRY,
            ),
        ];
        let mut attributes = Padded::new(QpAttr::default());
        let it = &mut attributes.value;
        // SAFETY: the queue pair is alive.
        it.dest_qp_num = unsafe { (*self.pair).qp_num };
        (it.port_num, it.qp_access_flags, it.path_mtu) = (path.port_num, access.ibv_bits(), IBV_MTU_256);
        // A second for each acknowledgement.
        (it.max_rd_atomic, it.max_dest_rd_atomic, it.timeout, it.retry_cnt) = (1, 1, 18, 7);
        (it.ah_attr, it.pkey_index) = (path, pkey_index);
        for (state, fields) in STEPS {
            attributes.value.qp_state = state;
            // SAFETY: the queue pair is alive, and the call reads one `ibv_qp_attr`.
            check(unsafe {
                (self.calls.modify_qp)(self.pair, attributes.as_mut_ptr(), IBV_QP_STATE | fields)
            })?;
        }
        Ok(())
    }

    /// Waits for the request that was posted, and returns its `ibv_wc_status`.
    pub(super) fn wait(&mut self) -> io::Result<c_int> {
        // SAFETY: the context is open while our domain lives.
        let poll = unsafe { (*self.context).poll_cq }.ok_or(io::ErrorKind::Unsupported)?;
        let (mut completion, start, mut attempt) = (Padded::new(ffi::Wc::default()), Instant::now(), 0);
        loop {
            // Read first, so that a process that was stopped for long still polls once more.
            let is_late = start.elapsed() > TIMEOUT;
            // SAFETY: the queue is alive, and there is room for one completion.
            match unsafe { poll(self.completions, 1, completion.as_mut_ptr()) } {
                0 if is_late => return Err(io::Error::from_raw_os_error(libc::ETIMEDOUT)),
                0 => back_off(&mut attempt),
                1 => return Ok(completion.value.status),
                _ => return Err(io::Error::other("its completion queue has failed")),
            }
        }
    }
}

/// The address and the partition by which the first active port reaches itself.
fn path_to_itself(context: &Context) -> Result<(ffi::AhAttr, u16), Error> {
    const LIMITED: &str =
        "is a full member of no partition, so it cannot reach itself to bind memory windows";
    let number = context.active_port()?;
    let port = &survey::describe(context)?.ports[usize::from(number) - 1];
    let gid = Gid::pick(&port.gids, None)?;
    let mut path = ffi::AhAttr::default();
    (path.dgid, path.sgid_index, path.hop_limit) = (gid.address.octets(), gid.index as u8, 1);
    // RoCE needs the global header, and InfiniBand accepts it.
    (path.dlid, path.is_global, path.port_num) = (port.lid, 1, number);
    Ok((path, port.pkey_index.ok_or_else(|| without_windows(&context.name, LIMITED))?))
}

impl Drop for Loopback {
    fn drop(&mut self) {
        if !self.pair.is_null() {
            // SAFETY: it is ours, and this is its last use.
            unsafe { (self.calls.destroy_qp)(self.pair) };
        }
        // SAFETY: the completion queue is ours, and this is its last use. The call fails, and changes nothing, if the
        // queue pair is still there.
        unsafe { (self.calls.destroy_cq)(self.completions) };
    }
}
