//! The device and its queue pairs, on `sideway`. All of the example's `unsafe` is here: once to attach, and once to post.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use rdma_heap::survey::{self, Route};
use rdma_heap::{Attachment, Descriptor, Verbs};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{BasicCompletionQueue, PollCompletionQueueError, WorkCompletionStatus};
use sideway::ibverbs::device::{DeviceInfo, DeviceList};
use sideway::ibverbs::device_context::{DeviceContext, Mtu};
use sideway::ibverbs::protection_domain::ProtectionDomain;
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SetScatterGatherEntry,
    WorkRequestFlags,
};

use crate::Result;
use crate::channel::Channel;

/// A protection domain of `sideway`'s, with the heap attached.
#[derive(Clone)]
pub struct Device {
    pub nic: Attachment,
    context: Arc<DeviceContext>,
    domain: Arc<ProtectionDomain>,
    route: Route,
}

impl Device {
    /// `options` may turn on memory windows.
    pub fn open(options: impl FnOnce(Verbs) -> Verbs) -> Result<Self> {
        let route = survey::route(Some(&survey::best()?.name), None)?;
        let devices = DeviceList::new()?;
        let device = devices.iter().find(|device| device.name() == route.nic.name);
        let context = device.ok_or("the device has gone")?.open()?;
        let domain = context.alloc_pd()?;
        // SAFETY: `sideway` loads the shared libibverbs, and the `Arc` that we hand over keeps the domain.
        let verbs = unsafe { Verbs::from_raw_pd(domain.pd().as_ptr().cast(), domain.clone()) }?;
        Ok(Self { nic: rdma_heap::attach(options(verbs))?, context, domain, route })
    }
}

/// Where a queue pair is.
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub number: u32,
    pub lid: u16,
    pub gid: Ipv6Addr,
}

/// One end of a reliable connection, with at most one transfer under way.
///
/// The link owns that transfer's buffer, and the future that started it does not. So the future may be dropped at
/// any point.
pub struct Link {
    /// First: destroying it stops the transfer, and only then is the buffer freed.
    pair: BasicQueuePair,
    in_flight: Option<Vec<u8>>,
    completions: Arc<BasicCompletionQueue>,
    nic: Attachment,
}

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

impl Link {
    /// The other end makes the same call. `access` is the most that it may do here, given a key.
    pub async fn connect(device: &Device, channel: &mut Channel, access: AccessFlags) -> Result<Self> {
        let Route { port, gid, .. } = &device.route;
        let completions = device.context.create_cq_builder().setup_cqe(2).build()?;
        let mut pair = (device.domain.create_qp_builder())
            .setup_send_cq(completions.clone())
            .setup_recv_cq(completions.clone())
            .build()?;
        let step = |state| {
            let mut attributes = QueuePairAttribute::new();
            attributes.setup_state(state);
            attributes
        };
        pair.modify(
            step(QueuePairState::Init).setup_pkey_index(0).setup_port(port.number).setup_access_flags(access),
        )?;

        let ours = Endpoint { number: pair.qp_number(), lid: port.lid, gid: gid.address };
        channel.send(0, ours).await?;
        let (_, theirs) = channel.receive::<Endpoint>().await?;
        let mut path = AddressHandleAttribute::new();
        path.setup_port(port.number)
            .setup_dest_lid(theirs.lid)
            .setup_grh_src_gid_index(gid.index.try_into()?)
            .setup_grh_dest_gid(&theirs.gid.into())
            .setup_grh_hop_limit(64);
        pair.modify(
            step(QueuePairState::ReadyToReceive)
                .setup_address_vector(&path)
                .setup_path_mtu(Mtu::Mtu1024)
                .setup_dest_qp_num(theirs.number)
                .setup_rq_psn(0)
                .setup_max_dest_read_atomic(1)
                .setup_min_rnr_timer(12),
        )?;
        pair.modify(
            step(QueuePairState::ReadyToSend)
                .setup_sq_psn(0)
                .setup_max_read_atomic(1)
                .setup_timeout(18)
                .setup_retry_cnt(7)
                .setup_rnr_retry(7),
        )?;
        Ok(Self { pair, in_flight: None, completions, nic: device.nic.clone() })
    }

    pub async fn read(&mut self, remote: Descriptor) -> Result<Vec<u8>> {
        self.transfer(Direction::Read, vec![0; remote.length.try_into()?], remote).await
    }

    pub async fn write(&mut self, value: Vec<u8>, remote: Descriptor) -> Result {
        self.transfer(Direction::Write, value, remote).await.map(drop)
    }

    async fn transfer(
        &mut self,
        direction: Direction,
        mut buffer: Vec<u8>,
        remote: Descriptor,
    ) -> Result<Vec<u8>> {
        self.settle().await?;
        if buffer.is_empty() {
            return Ok(buffer);
        }
        let local = self.nic.locate_mut_async(&mut buffer).await?;
        let (lkey, address, len) = (local.lkey(), local.addr(), local.len().try_into()?);
        {
            let mut posting = self.pair.start_post_send();
            let request = posting.construct_wr(0, WorkRequestFlags::Signaled);
            let request = match direction {
                Direction::Read => request.setup_read(remote.rkey, remote.address),
                Direction::Write => request.setup_write(remote.rkey, remote.address),
            };
            // SAFETY: these are the buffer's bytes. It waits in `in_flight`, untouched, until the completion has come
            // or the queue pair has gone, and `nic` keeps its key valid as long.
            unsafe { request.setup_sge(lkey, address, len) };
            posting.post()?;
        }
        self.in_flight = Some(buffer);
        Ok(self.settle().await?.expect("it was just posted"))
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.is_some()
    }

    /// Waits for the transfer that is under way, if there is one, and returns its buffer.
    pub async fn settle(&mut self) -> Result<Option<Vec<u8>>> {
        while self.is_busy() {
            // A server in earnest would wait on a completion channel, through tokio's `AsyncFd`.
            tokio::time::sleep(Duration::from_millis(1)).await;
            let status = match self.completions.start_poll() {
                Ok(mut completions) => completions.next().map(|completion| completion.status()),
                Err(PollCompletionQueueError::CompletionQueueEmpty) => None,
                Err(error) => return Err(error.into()),
            };
            if let Some(status) = status {
                let buffer = self.in_flight.take();
                return match WorkCompletionStatus::from(status) {
                    WorkCompletionStatus::Success => Ok(buffer),
                    status => Err(Failed(status).into()),
                };
            }
        }
        Ok(None)
    }
}

/// A transfer that completed with an error. Its link is of no further use.
#[derive(Debug)]
pub struct Failed(pub WorkCompletionStatus);

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the transfer failed with {:?}", self.0)
    }
}

impl std::error::Error for Failed {}
