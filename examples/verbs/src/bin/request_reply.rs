//! Request and reply between two processes, each with one arena to send from and another to receive into.
//!
//! It shows two things that an RPC system must get right:
//! - Sends that use up their arena are refused at once, and take no memory from receives.
//! - A transfer owns its buffer until it completes, so the future that waits for it is safe to cancel.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::process::ExitCode;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rdma_heap::ibverbs::QueuePairExt;
use rdma_heap::{Arena, Attachment, Buffer, ErrorKind};
use verbs_examples::{Failed, Link, Peer, Port, Result, TIMEOUT, is_pattern, pattern};

const REQUESTS: u64 = 100;
const LEN: usize = 64 << 10;

fn main() -> ExitCode {
    verbs_examples::run(|| {
        let port = Port::open_best()?;
        let mut peer = Peer::start()?;
        let channel = Channel {
            link: port.connect(&mut peer)?,
            nic: rdma_heap::attach(port.verbs()?)?,
            sends: Arena::builder().name("send").limit(2 << 20).build()?,
            receives: Arena::builder().name("receive").limit(16 << 20).build()?,
            posted: Cell::new(0),
            arrived: RefCell::default(),
        };
        if peer.rank() == 0 { client(&channel, &mut peer) } else { server(&channel, &mut peer) }?;
        let first = peer.rank() == 0;
        peer.finish()?;
        if first {
            println!("verified {REQUESTS} replies");
        }
        Ok(())
    })
}

fn client(channel: &Channel, peer: &mut Peer) -> Result {
    // Give up on a receive, as a timeout would. The NIC still has its buffer, and so does the arena.
    let cancelled = block_on(Duration::from_millis(10), channel.receive());
    assert!(cancelled.is_none(), "the server has not been asked anything yet");
    println!("a receive was cancelled, and its transfer still owns the buffer");

    // The server is not listening yet, so no send completes, and these use up the arena.
    let mut sent = 0;
    let refusal = loop {
        match channel.sends.alloc_copy(&pattern(sent, LEN)) {
            Ok(request) => channel.send(request)?,
            Err(error) if error.kind() == ErrorKind::ArenaFull => break error,
            Err(error) => return Err(error.into()),
        }
        sent += 1;
    };
    println!("request {sent} was refused at once: {refusal}");
    drop(channel.receives.alloc(LEN)?);
    peer.barrier()?;

    for number in 0..REQUESTS {
        // The first reply lands in the buffer of the receive that was cancelled, and is not lost.
        let reply = block_on(TIMEOUT, channel.receive()).ok_or("no reply")??;
        if reply.len() != LEN || !is_pattern(!number, &reply) {
            return Err(format!("reply {number} is wrong").into());
        }
        if sent < REQUESTS {
            block_on(TIMEOUT, channel.send_when_there_is_room(&pattern(sent, LEN))).ok_or("no room")??;
            sent += 1;
        }
    }
    Ok(())
}

fn server(channel: &Channel, peer: &mut Peer) -> Result {
    peer.barrier()?;
    let serve = async {
        for number in 0..REQUESTS {
            let request = channel.receive().await?;
            if request.len() != LEN || !is_pattern(number, &request) {
                return Err(format!("request {number} is wrong").into());
            }
            channel.send_when_there_is_room(&pattern(!number, LEN)).await?;
        }
        Ok(())
    };
    block_on(TIMEOUT, serve).ok_or("the client went quiet")?
}

/// A connection whose work requests own their buffers: each travels as the `wr_id`, and comes back
/// with the completion. The queue pair is dropped first, which ends its transfers.
struct Channel {
    link: Link,
    nic: Attachment,
    sends: Arena,
    receives: Arena,
    /// Receives that the NIC has.
    posted: Cell<usize>,
    /// Messages that nobody has taken yet.
    arrived: RefCell<VecDeque<Buffer>>,
}

impl Channel {
    fn send(&self, buffer: Buffer) -> Result {
        let (contents, wr_id) = (&raw const buffer[..], buffer.into_wr_id());
        // SAFETY: the work request owns the buffer, which stays where it is, until its completion.
        Ok(unsafe { self.link.send(self.nic.locate(&*contents)?, wr_id) }?)
    }

    async fn send_when_there_is_room(&self, message: &[u8]) -> Result {
        let mut room = pin!(self.sends.alloc_async(message.len()));
        let mut buffer = poll_fn(|context| {
            self.progress();
            room.as_mut().poll(context)
        })
        .await?;
        buffer.extend_from_slice(message)?;
        self.send(buffer)
    }

    /// Dropping this future loses nothing, since it holds no buffer: the next call takes its message.
    async fn receive(&self) -> Result<Buffer> {
        if self.posted.get() == 0 && self.arrived.borrow().is_empty() {
            let mut buffer = self.receives.alloc(LEN)?;
            let (room, wr_id) = (&raw mut *buffer.spare_capacity_mut(), buffer.into_wr_id());
            // SAFETY: the work request owns the buffer until its completion, so nothing else uses or frees the room.
            unsafe { self.link.receive(self.nic.locate_mut(&mut *room)?, wr_id)? };
            self.posted.set(1);
        }
        poll_fn(|_| {
            self.progress();
            self.arrived.borrow_mut().pop_front().map_or(Poll::Pending, |buffer| Poll::Ready(Ok(buffer)))
        })
        .await
    }

    /// Takes back the buffers of the transfers that are over.
    fn progress(&self) {
        while let Some(completion) = self.link.poll() {
            // SAFETY: each work request carried a buffer, and completes once.
            let mut buffer = unsafe { Buffer::from_wr_id(completion.wr_id()) };
            let completion = verbs_examples::or_exit(|| Ok(Failed::check(completion)?));
            if completion.opcode() == ibverbs::ibv_wc_opcode::IBV_WC_RECV {
                // SAFETY: the NIC has written this many bytes.
                unsafe { buffer.set_len(completion.len()) };
                self.posted.set(self.posted.get() - 1);
                self.arrived.borrow_mut().push_back(buffer);
            }
        }
    }
}

/// The least that an executor can be. When the time is up it drops the future, which cancels it.
fn block_on<T>(timeout: Duration, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, start) = (pin!(future), Instant::now());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => return Some(output),
            Poll::Pending if start.elapsed() > timeout => return None,
            Poll::Pending => std::thread::sleep(Duration::from_micros(50)),
        }
    }
}
