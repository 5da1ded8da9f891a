//! Reliable, connected queue pairs on the `ibverbs` crate.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, ops, thread};

use ibverbs::{
    CompletionQueue, Gid, QueuePair, QueuePairEndpoint, ibv_access_flags as flags, ibv_qp_type, ibv_wc,
    ibv_wc_status as status,
};
use ibverbs_sys::ibv_gid;
use rdma_heap::ibverbs::{Domain, QueuePairExt};
use rdma_heap::survey::{self, Route};
use rdma_heap::{Descriptor, Sink, Source, Verbs};

use crate::{Peer, Result, TIMEOUT, give_up};

/// The requests that may be outstanding on each queue of a [`Link`].
const DEPTH: u32 = 256;

/// A protection domain on a device, and the address that its queue pairs start from.
pub struct Port {
    /// The device, port and GID that were chosen.
    pub route: Route,
    /// The protection domain.
    pub domain: Domain,
}

impl Port {
    /// Opens the device that `Verbs::open_best` would, with its most routable GID.
    pub fn open_best() -> Result<Self> {
        Self::open(None, None)
    }

    /// Opens a device, choosing whatever is left as `None`.
    pub fn open(device: Option<&str>, gid_index: Option<u32>) -> Result<Self> {
        let route = match device {
            Some(_) => survey::route(device, gid_index)?,
            None => survey::route(Some(&survey::best()?.name), gid_index)?,
        };
        let name = &route.nic.name;
        if route.nic.iwarp || route.port.number != 1 {
            return Err(format!(
                "the ibverbs crate connects only on port 1 of InfiniBand or RoCE, not {route}"
            )
            .into());
        }
        let devices = ibverbs::devices()?;
        let device =
            devices.iter().find(|device| device.name().is_some_and(|it| it.to_bytes() == name.as_bytes()));
        let domain = Domain::new(device.ok_or_else(|| format!("{name} has gone"))?.open()?)?;
        Ok(Self { route, domain })
    }

    /// What to attach.
    pub fn verbs(&self) -> Result<Verbs> {
        Ok(self.domain.verbs()?)
    }

    /// Connects to the other process, which makes the same call.
    pub fn connect(&self, peer: &mut Peer) -> Result<Link> {
        let link = self.link(|ours| {
            let gid = ours.gid.unwrap_or_default();
            let [num, lid, high, low] =
                peer.exchange([ours.num.into(), ours.lid.into(), gid.subnet_prefix(), gid.interface_id()])?;
            // Not through `Gid::as_mut`, which makes a reference that may be misaligned.
            let gid = Gid::from(ibv_gid { raw: (u128::from(high) << 64 | u128::from(low)).to_be_bytes() });
            Ok(QueuePairEndpoint { num: num as u32, lid: lid as u16, gid: Some(gid) })
        })?;
        // Nothing may be sent until both ends are ready for it.
        peer.barrier()?;
        Ok(link)
    }

    /// Connects two queue pairs of this process, both in this domain.
    pub fn loopback(&self) -> Result<Loopback> {
        self.loopback_to(self)
    }

    /// Connects two queue pairs of this process, with the far one in the domain of `other`.
    pub fn loopback_to(&self, other: &Self) -> Result<Loopback> {
        let mut far = None;
        let near = self.link(|near_end| {
            let mut far_end = near_end;
            far = Some(other.link(|end| {
                far_end = end;
                Ok(near_end)
            })?);
            Ok(far_end)
        })?;
        Ok(Loopback { near, far: far.expect("made while the near end was connecting") })
    }

    /// Makes a queue pair, and connects it to the end that `exchange` gives for its own.
    fn link(&self, exchange: impl FnOnce(QueuePairEndpoint) -> Result<QueuePairEndpoint>) -> Result<Link> {
        let domain = Arc::new(self.domain.clone());
        // SAFETY: the link keeps the domain, and drops it after the queues that borrow from it.
        let kept = unsafe { &*Arc::as_ptr(&domain) };
        let completions = Arc::new(kept.context().create_cq(2 * DEPTH as i32, 0)?);
        // SAFETY: the link keeps the completion queue, and drops it after the queue pair that borrows from it.
        let queue = unsafe { &*Arc::as_ptr(&completions) };
        let prepared = kept
            .pd()
            .create_qp(queue, queue, ibv_qp_type::IBV_QPT_RC)
            .set_gid_index(self.route.gid.index)
            .set_max_send_wr(DEPTH)
            .set_max_recv_wr(DEPTH)
            // The queue pair allows everything, so that the keys alone decide.
            .set_access(flags::IBV_ACCESS_LOCAL_WRITE | flags::IBV_ACCESS_REMOTE_ATOMIC)
            .allow_remote_rw()
            // A second for each acknowledgement, and no end to waiting for a receive to be posted.
            .set_timeout(18)
            .set_rnr_retry(7)
            .build()?;
        let theirs = exchange(prepared.endpoint())?;
        Ok(Link { pair: prepared.handshake(theirs)?, completions, _domain: domain })
    }
}

/// One end of a connection: a queue pair, to post on through [`QueuePairExt`], and its completions.
pub struct Link {
    pair: QueuePair<'static>,
    completions: Arc<CompletionQueue<'static>>,
    _domain: Arc<Domain>,
}

impl ops::Deref for Link {
    type Target = QueuePair<'static>;

    fn deref(&self) -> &Self::Target {
        &self.pair
    }
}

impl Link {
    /// The next completion, good or bad, if there is one yet.
    pub fn poll(&self) -> Option<ibv_wc> {
        let mut slot = [ibv_wc::default()];
        self.completions.poll(&mut slot).unwrap_or_else(|error| give_up(error)).first().copied()
    }

    /// Waits for the next completion. It sleeps between polls, since a software device needs the CPU.
    pub fn wait(&self) -> std::result::Result<ibv_wc, Failed> {
        let start = Instant::now();
        loop {
            match self.poll() {
                Some(completion) => return Failed::check(completion),
                None if start.elapsed() > TIMEOUT => give_up(format_args!("no completion in {TIMEOUT:?}")),
                None => thread::sleep(Duration::from_micros(50)),
            }
        }
    }
}

/// A work request that completed with an error. Its queue pair is of no further use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failed {
    /// One of `ibverbs::ibv_wc_status`.
    pub status: status::Type,
}

impl Failed {
    /// Passes a good completion through.
    pub fn check(completion: ibv_wc) -> std::result::Result<ibv_wc, Self> {
        completion.error().map_or(Ok(completion), |(status, _)| Err(Self { status }))
    }
}

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.status {
            status::IBV_WC_LOC_PROT_ERR => "local protection error",
            status::IBV_WC_REM_ACCESS_ERR => "remote access error",
            status::IBV_WC_RETRY_EXC_ERR => "the peer did not answer",
            status::IBV_WC_WR_FLUSH_ERR => "the queue pair had already failed",
            _ => "see enum ibv_wc_status",
        };
        write!(f, "a work request failed with status {} ({cause})", self.status)
    }
}

impl std::error::Error for Failed {}

/// Both ends of a connection, with transfers that return only when they are over.
///
/// A failed transfer gives a [`Failed`], and needs a new `Loopback` after it.
pub struct Loopback {
    /// The end that sends, reads and writes.
    pub near: Link,
    /// The end that receives, and whose domain holds the remote memory.
    pub far: Link,
}

impl Loopback {
    /// Sends `source` into `sink`, and gives the number of bytes that arrived.
    ///
    /// # Safety
    /// The source's bytes are valid for the sink's type.
    pub unsafe fn send(&self, source: Source<'_>, sink: Sink<'_>) -> Result<usize> {
        // SAFETY: both stay borrowed until the transfer is over.
        unsafe {
            self.far.receive(sink, 0)?;
            self.near.send(source, 0).unwrap_or_else(|error| give_up(error));
        }
        self.near.wait()?;
        Ok(self.far.wait()?.len())
    }

    /// Writes `source` into `remote`.
    ///
    /// # Safety
    /// If the key allows the write, nothing else is using that memory, and the bytes are valid there.
    pub unsafe fn write(&self, source: Source<'_>, remote: Descriptor) -> Result {
        // SAFETY: it stays borrowed until the transfer is over.
        unsafe { self.near.rdma_write(source, remote, 0)? };
        Ok(self.near.wait().map(drop)?)
    }

    /// Fills `sink` from `remote`.
    ///
    /// # Safety
    /// The remote bytes are valid for the sink's type.
    pub unsafe fn read(&self, sink: Sink<'_>, remote: Descriptor) -> Result {
        // SAFETY: it stays borrowed until the transfer is over.
        unsafe { self.near.rdma_read(sink, remote, 0)? };
        Ok(self.near.wait().map(drop)?)
    }
}
