//! The client. Any of its futures may be dropped at any point, and the connection goes on working.

use std::net::SocketAddr;
use std::time::Duration;

use rdma_heap::Descriptor;
use sideway::ibverbs::AccessFlags;
use tokio::net::TcpStream;

use crate::channel::{Channel, Reply, Request};
use crate::link::{Device, Link};
use crate::{LARGEST_VALUE, Result};

pub const LEASE: Duration = Duration::from_secs(120);

pub struct Client {
    channel: Channel,
    pub link: Link,
    /// The number of the latest request.
    number: u64,
}

impl Client {
    pub async fn connect(device: &Device, server: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(server).await.map_err(|error| format!("{server}: {error}"))?;
        let mut channel = Channel::new(stream)?;
        let link = Link::connect(device, &mut channel, AccessFlags::LocalWrite).await?;
        Ok(Self { channel, link, number: 0 })
    }

    pub async fn get(&mut self, key: u64) -> Result<Option<Vec<u8>>> {
        let Some(remote) = self.lease(key, LEASE).await? else { return Ok(None) };
        let value = self.link.read(remote).await?;
        self.command(Request::Done).await?;
        Ok(Some(value))
    }

    pub async fn put(&mut self, key: u64, value: Vec<u8>) -> Result {
        match self
            .ask(Request::Put { key, len: value.len() as u64, lease_ms: LEASE.as_millis() as u64 })
            .await?
        {
            Reply::Lease(remote) => self.link.write(value, remote).await?,
            reply => return Err(format!("the server answered a PUT with {reply:?}").into()),
        }
        self.command(Request::Done).await
    }

    /// The first half of a GET.
    pub async fn lease(&mut self, key: u64, time: Duration) -> Result<Option<Descriptor>> {
        match self.ask(Request::Get { key, lease_ms: time.as_millis() as u64 }).await? {
            Reply::Lease(remote) if remote.length <= LARGEST_VALUE => Ok(Some(remote)),
            Reply::NotFound => Ok(None),
            reply => Err(format!("the server answered a GET with {reply:?}").into()),
        }
    }

    pub async fn command(&mut self, request: Request) -> Result {
        match self.ask(request).await? {
            Reply::Ok => Ok(()),
            reply => Err(format!("the server answered {request:?} with {reply:?}").into()),
        }
    }

    pub async fn ask(&mut self, request: Request) -> Result<Reply> {
        // A request ends the lease, so a transfer that was left under way must finish first.
        self.link.settle().await?;
        self.number += 1;
        self.channel.send(self.number, request).await?;
        self.next_reply().await
    }

    /// Passes over the replies to requests that were cancelled.
    pub async fn next_reply(&mut self) -> Result<Reply> {
        loop {
            let (number, reply) = self.channel.receive().await?;
            if number == self.number {
                return Ok(reply);
            }
        }
    }
}
