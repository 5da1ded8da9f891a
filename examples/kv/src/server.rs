//! The server. It posts nothing: it lends a value to a client for a while, and the client moves the bytes.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rdma_heap::{Access, Attachment, Grant, Grantable};
use sideway::ibverbs::AccessFlags;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, timeout_at};

use crate::channel::{Channel, Reply, Request};
use crate::link::{Device, Link};
use crate::store::Store;
use crate::{LARGEST_VALUE, Result};

const LONGEST_LEASE_MS: u64 = 120_000;

/// Dropping one ends the client's access, and only then lets go of the value. So a task that fails, or is aborted,
/// or loses its client, has nothing to clean up.
enum Lease {
    Get(Grant<Arc<Vec<u8>>>),
    Put(u64, Grant<Vec<u8>>),
}

enum End {
    Disconnected,
    Stop,
}

/// Serves until a client says to stop. Then it ends every connection, and with it every lease.
pub async fn serve(listener: std::net::TcpListener, device: &Device, store: Store) -> Result {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let (store, mut connections) = (Arc::new(Mutex::new(store)), JoinSet::new());
    loop {
        tokio::select! {
            accepted = listener.accept() => {
                connections.spawn(converse(accepted?.0, device.clone(), store.clone()));
            }
            Some(ended) = connections.join_next() => match ended? {
                Ok(End::Stop) => break,
                Ok(End::Disconnected) => {}
                Err(error) => eprintln!("server: dropped a client: {error}"),
            },
        }
    }
    connections.shutdown().await;
    Ok(())
}

async fn converse(stream: TcpStream, device: Device, store: Arc<Mutex<Store>>) -> Result<End> {
    let mut channel = Channel::new(stream)?;
    let _link =
        Link::connect(&device, &mut channel, AccessFlags::RemoteRead | AccessFlags::RemoteWrite).await?;
    let store = || store.lock().expect("no holder panics");
    // With the number of its request, and when it runs out.
    let mut lease = None::<(Lease, u64, Instant)>;
    loop {
        let received = match lease {
            None => channel.receive().await,
            Some((_, number, deadline)) => match timeout_at(deadline, channel.receive()).await {
                Ok(received) => received,
                Err(_) => {
                    lease = None;
                    channel.send(number, Reply::Expired).await?;
                    continue;
                }
            },
        };
        let (number, request) = match received {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(End::Disconnected),
            received => received?,
        };
        let previous = lease.take().map(|(lease, ..)| lease).filter(|_| request == Request::Done);
        let until = |ms: u64| Instant::now() + Duration::from_millis(ms.min(LONGEST_LEASE_MS));
        let reply = match request {
            Request::Get { key, lease_ms } => {
                let value = store().get(key);
                match value {
                    Some(value) => {
                        let grant = lend(&device.nic, value, Access::REMOTE_READ).await?;
                        let reply = Reply::Lease(grant.descriptor());
                        lease = Some((Lease::Get(grant), number, until(lease_ms)));
                        reply
                    }
                    None => Reply::NotFound,
                }
            }
            Request::Put { len, .. } if len > LARGEST_VALUE => Reply::TooLarge,
            Request::Put { key, len, lease_ms } => {
                let grant = lend(&device.nic, vec![0u8; len as usize], Access::REMOTE_WRITE).await?;
                let reply = Reply::Lease(grant.descriptor());
                lease = Some((Lease::Put(key, grant), number, until(lease_ms)));
                reply
            }
            Request::Done => match previous {
                Some(Lease::Get(grant)) => grant.revoke().map(|_| Reply::Ok)?,
                Some(Lease::Put(key, grant)) => {
                    store().put(key, grant.revoke()?);
                    Reply::Ok
                }
                None => Reply::Expired,
            },
            Request::Shrink { keep } => shrink(&mut store(), keep as usize),
            Request::Stop => {
                channel.send(number, Reply::Ok).await?;
                return Ok(End::Stop);
            }
        };
        channel.send(number, reply).await?;
    }
}

/// Pinning a large value takes a while, so it is done off the runtime's thread. If this future is dropped, so is
/// the grant.
async fn lend<B: Grantable>(nic: &Attachment, buffer: B, access: Access) -> Result<Grant<B>> {
    let nic = nic.clone();
    Ok(spawn_blocking(move || nic.grant(buffer, access).map_err(rdma_heap::Error::from)).await??)
}

/// The heap would drain and give memory back by itself. `trim` only spares us the wait.
fn shrink(store: &mut Store, keep: usize) -> Reply {
    let mapped = || {
        rdma_heap::trim();
        rdma_heap::stats().committed.current as u64
    };
    let full = mapped();
    store.evict(keep);
    let sparse = mapped();
    store.compact();
    Reply::Shrunk([full, sparse, mapped()])
}
