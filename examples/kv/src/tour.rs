//! What the client process does: each thing that can happen to a lease, with the outcome checked.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use sideway::ibverbs::completion::WorkCompletionStatus;

use crate::channel::{Reply, Request};
use crate::client::{Client, LEASE};
use crate::link::{Device, Failed};
use crate::{Result, ensure};

/// The server starts with this many values, of 32 KiB each. That is large beside the 16 MiB which the heap may leave open
/// however sparse it is, and which compaction therefore does not give back.
pub const VALUES: u64 = 4096;

pub fn value_of(key: u64) -> Vec<u8> {
    (!key).to_le_bytes().repeat(4096)
}

pub async fn run(server: SocketAddr) -> Result {
    let device = Device::open(|verbs| verbs)?;
    let mut client = Client::connect(&device, server).await?;
    put_and_get(&mut client).await?;
    cancel_a_request(&mut client).await?;
    outstay_a_lease(Client::connect(&device, server).await?).await?;
    evict_and_compact(&mut client, Client::connect(&device, server).await?).await?;

    // The server is to stop with this lease still open.
    let mut last = Client::connect(&device, server).await?;
    last.lease(0, LEASE).await?.ok_or("value 0 has gone")?;
    client.command(Request::Stop).await?;
    ensure(last.next_reply().await.is_err(), "the server did not hang up")
}

async fn check(client: &mut Client, key: u64) -> Result {
    ensure(client.get(key).await? == Some(value_of(key)), "a value arrived damaged, or not at all")
}

async fn put_and_get(client: &mut Client) -> Result {
    for len in [0, 1, 100_000] {
        let value: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        client.put(VALUES, value.clone()).await?;
        ensure(client.get(VALUES).await? == Some(value), "a value came back changed")?;
    }
    ensure(client.get(VALUES + 1).await?.is_none(), "a key that was never put has a value")?;
    println!("client: put 3 values by RDMA write, and got them back by RDMA read");
    Ok(())
}

/// Drops a GET at one `await` after another, until that has happened with its read posted.
async fn cancel_a_request(client: &mut Client) -> Result {
    for polls in (1..=4).cycle().take(100) {
        give_up_after(polls, client.get(1)).await;
        let was_posted = client.link.is_busy();
        check(client, 2).await?;
        if was_posted {
            println!("client: cancelled a GET with its read posted, and the connection still works");
            return Ok(());
        }
    }
    Err("no GET was cancelled with its read posted".into())
}

async fn give_up_after(mut polls: usize, future: impl Future) {
    let mut future = pin!(future);
    poll_fn(|context| {
        polls -= 1;
        if future.as_mut().poll(context).is_ready() || polls == 0 { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

async fn outstay_a_lease(mut client: Client) -> Result {
    let remote = client.lease(3, Duration::from_millis(20)).await?.ok_or("value 3 is missing")?;
    ensure(client.next_reply().await? == Reply::Expired, "the lease did not expire")?;
    let error = client.link.read(remote).await.err().ok_or("an expired lease still let us read")?;
    if !matches!(error.downcast_ref(), Some(Failed(WorkCompletionStatus::RemoteAccessError))) {
        return Err(error);
    }
    println!("client: read under an expired lease, and {error}");
    Ok(())
}

/// The survivors are spread evenly, which is the worst case: each keeps some memory alive by itself.
async fn evict_and_compact(client: &mut Client, mut slow: Client) -> Result {
    let evicted = slow.lease(1, LEASE).await?.ok_or("value 1 is missing")?;
    let survivors = (0..VALUES).step_by(64);
    for key in survivors.clone() {
        check(client, key).await?;
    }
    let keep = survivors.clone().count() as u64;
    let Reply::Shrunk(sizes) = client.ask(Request::Shrink { keep }).await? else {
        return Err("the server did not shrink".into());
    };
    let [full, sparse, compact] = sizes.map(|bytes| bytes >> 20);
    println!(
        "client: the server had {full} MiB, {sparse} MiB after evicting, and {compact} MiB after compacting"
    );
    ensure(compact <= full / 4, "compaction did not give the memory back")?;
    for key in survivors {
        check(client, key).await?;
    }
    ensure(client.get(1).await?.is_none(), "value 1 was not evicted")?;
    ensure(slow.link.read(evicted).await? == value_of(1), "eviction changed a value under its lease")?;
    println!("client: the survivors are intact, and so is an evicted value that was under a lease");
    slow.command(Request::Done).await
}
