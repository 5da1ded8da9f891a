//! A reliable connection to the peer, and waiting for its completions without missing the peer's death.

use std::time::{Duration, Instant};
use std::{hint, thread};

use ibverbs::{
    CompletionQueue, Gid, QueuePair, QueuePairEndpoint, ibv_qp_type, ibv_wc, ibv_wc_status as status,
};
use ibverbs_sys::ibv_gid;
use rdma_heap::Attachment;
use rdma_heap::ibverbs::Domain;
use rdma_heap::survey::{self, Route};
use rdma_heap_cli::bw::{DEEPEST, Options};

use crate::channel::Channel;
use crate::error::Result;
use crate::message::End;
use crate::{partition, protocol};

/// The receives that the server keeps posted: enough that a client at full depth never finds none.
pub(crate) const RECEIVES: u32 = 4 * DEEPEST;
/// The RDMA reads that a NIC has on the wire at once. Mellanox's allow no more.
const READS: u8 = 16;
/// How long to poll before sleeping between polls. Only a stalled or very large transfer takes longer.
const SPIN: Duration = Duration::from_millis(10);

const NO_PATH: &str = "TCP works between the two ends, so check that their GIDs can reach each other \
                       (--device, --gid-index), their partitions (--pkey-index) and MTUs, \
                       and for RoCE that no firewall drops UDP port 4791";

/// A device with the heap attached.
pub(crate) struct Port {
    pub(crate) route: Route,
    pub(crate) end: End,
    pub(crate) nic: Attachment,
    domain: Domain,
    /// `None` leaves queue pairs where the `ibverbs` crate puts them, at index 0.
    pkey_index: Option<u16>,
}

impl Port {
    pub(crate) fn open(options: &Options) -> Result<Self> {
        let route = survey::route(options.device.as_deref(), options.gid_index)?;
        if route.nic.iwarp || route.port.number != 1 {
            return Err(
                format!("bw runs on port 1 of an InfiniBand or RoCE device, and this is {route}").into()
            );
        }
        let (name, all) = (route.nic.name.as_bytes(), ibverbs::devices()?);
        let found = all.iter().find(|it| it.name().map(|it| it.to_bytes()) == Some(name));
        let domain = Domain::new(found.ok_or("the device has just been removed")?.open()?)?;
        let device =
            if options.relaxed_ordering { domain.verbs()?.with_relaxed_ordering() } else { domain.verbs() }?;
        let pkey_index = options.pkey_index.or(route.port.pkey_index.filter(|&index| index != 0));
        Ok(Self { end: End::from(&route), nic: rdma_heap::attach(device)?, route, domain, pkey_index })
    }

    pub(crate) fn completion_queue(&self) -> Result<CompletionQueue<'_>> {
        let queue = self.domain.context().create_cq(RECEIVES as i32, 0);
        Ok(queue.map_err(|error| self.refused("make a completion queue", error))?)
    }

    /// Makes a queue pair, and connects it to the peer's.
    pub(crate) fn connect<'a>(
        &'a self,
        completions: &'a CompletionQueue<'a>,
        channel: &mut Channel,
        theirs: &End,
    ) -> Result<Link<'a>> {
        let prepared = (self.domain.pd().create_qp(completions, completions, ibv_qp_type::IBV_QPT_RC))
            .set_gid_index(self.route.gid.index)
            // 1 stands for 256 bytes.
            .set_path_mtu(self.end.mtu.min(theirs.mtu).ilog2() - 7)
            .set_max_send_wr(DEEPEST)
            .set_max_recv_wr(RECEIVES)
            .set_max_rd_atomic(READS)
            .set_max_dest_rd_atomic(READS)
            .allow_remote_rw()
            // A second for each acknowledgement. A missing receive is tried again every 0.64 ms, for ever.
            .set_timeout(18)
            .set_min_rnr_timer(12)
            .set_rnr_retry(7)
            .build()
            .map_err(|error| self.refused("make a queue pair", error))?;
        let num = protocol::pair(channel, prepared.endpoint().num)?;
        // Not through `Gid::as_mut`, which makes a reference that may be misaligned.
        let gid = Gid::from(ibv_gid { raw: theirs.gid.octets() });
        let pair = prepared.handshake(QueuePairEndpoint { num, lid: theirs.lid, gid: Some(gid) });
        let pair = pair.map_err(|error| format!("{} cannot reach {theirs}: {error}. {NO_PATH}", self.end))?;
        if let Some(index) = self.pkey_index {
            partition::reconnect(&pair, index).map_err(|error| {
                format!(
                    "{} cannot use the partition at index {index}: {error}. Choose another with --pkey-index",
                    self.end
                )
            })?;
        }
        // A software device needs the CPU that we would spin on.
        let spin = if self.end.software { Duration::ZERO } else { SPIN };
        Ok(Link { pair, completions, spin, polled: [ibv_wc::default(); _] })
    }

    fn refused(&self, action: &str, error: std::io::Error) -> String {
        format!("{} could not {action}: {error}. Its queues count against `ulimit -l` too", self.end.device)
    }
}

/// Dropping it ends every transfer, so it must be dropped before the memory that they use.
pub(crate) struct Link<'a> {
    pub(crate) pair: QueuePair<'a>,
    completions: &'a CompletionQueue<'a>,
    spin: Duration,
    polled: [ibv_wc; 16],
}

impl Link<'_> {
    /// Waits for one or more completions, all of them good.
    #[inline]
    pub(crate) fn wait(&mut self, channel: &mut Channel) -> Result<&[ibv_wc]> {
        let mut since = None;
        let count = loop {
            match self.completions.poll(&mut self.polled)?.len() {
                0 => self.idle(since.get_or_insert_with(Instant::now).elapsed(), channel)?,
                count => break count,
            }
        };
        match self.polled[..count].iter().find_map(ibv_wc::error) {
            Some((status, vendor)) => {
                // If the peer has gone or given up, that is the better explanation.
                channel.check()?;
                Err(failure(status, vendor, &channel.peer).into())
            }
            None => Ok(&self.polled[..count]),
        }
    }

    /// Spins or sleeps between two polls. Fails if the peer has gone, or the timeout has passed.
    fn idle(&self, waited: Duration, channel: &mut Channel) -> Result {
        if waited < self.spin {
            hint::spin_loop();
            return Ok(());
        }
        if waited >= SPIN {
            channel.check()?;
            channel.send_heartbeat_if_due(Instant::now())?;
        }
        if waited > channel.timeout {
            let (peer, seconds) = (&channel.peer, channel.timeout.as_secs());
            return Err(format!(
                "no RDMA transfer with {peer} ended in {seconds} s. If it has not hung: {NO_PATH}"
            )
            .into());
        }
        thread::sleep(Duration::from_micros(20));
        Ok(())
    }
}

fn failure(status: status::Type, vendor: u32, peer: &str) -> String {
    match status {
        status::IBV_WC_RETRY_EXC_ERR => {
            format!("{peer} does not answer by RDMA (retries exceeded). {NO_PATH}")
        }
        status::IBV_WC_REM_ACCESS_ERR => format!("{peer} refused access to the memory that it had offered"),
        _ => format!(
            "a transfer with {peer} failed with ibv_wc_status {status}, vendor error {vendor:#x}. See `dmesg`"
        ),
    }
}
