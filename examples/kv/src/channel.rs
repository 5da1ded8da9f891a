//! The messages, which travel over TCP. Values never do.

use std::io;

use rdma_heap::Descriptor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::link::Endpoint;

/// Each is answered by one reply. Any request ends the lease that its connection has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// Asks for a lease in which to read a value.
    Get {
        key: u64,
        lease_ms: u64,
    },
    /// Asks for a lease in which to write a new one.
    Put {
        key: u64,
        len: u64,
        lease_ms: u64,
    },
    /// The transfer is over. A value that was written now replaces the old one.
    Done,
    /// Evicts all but this many of the values, keeping those used last.
    Shrink {
        keep: u64,
    },
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply {
    Lease(Descriptor),
    Ok,
    NotFound,
    TooLarge,
    /// Sent unasked when a lease runs out, and to a `Done` that comes after that.
    Expired,
    /// The bytes that the heap had mapped: at first, after evicting, and after compacting.
    Shrunk([u64; 3]),
}

/// A message is a few words.
type Words = [u64; 4];

pub trait Message: Sized {
    fn encode(self) -> Words;
    fn decode(words: Words) -> Option<Self>;
}

impl Message for Request {
    fn encode(self) -> Words {
        match self {
            Self::Get { key, lease_ms } => [1, key, 0, lease_ms],
            Self::Put { key, len, lease_ms } => [2, key, len, lease_ms],
            Self::Done => [3, 0, 0, 0],
            Self::Shrink { keep } => [4, keep, 0, 0],
            Self::Stop => [5, 0, 0, 0],
        }
    }

    fn decode(words: Words) -> Option<Self> {
        match words {
            [1, key, 0, lease_ms] => Some(Self::Get { key, lease_ms }),
            [2, key, len, lease_ms] => Some(Self::Put { key, len, lease_ms }),
            [3, 0, 0, 0] => Some(Self::Done),
            [4, keep, 0, 0] => Some(Self::Shrink { keep }),
            [5, 0, 0, 0] => Some(Self::Stop),
            _ => None,
        }
    }
}

impl Message for Reply {
    fn encode(self) -> Words {
        match self {
            Self::Lease(Descriptor { address, length, rkey }) => [1, address, length, rkey.into()],
            Self::Ok => [2, 0, 0, 0],
            Self::NotFound => [3, 0, 0, 0],
            Self::TooLarge => [4, 0, 0, 0],
            Self::Expired => [5, 0, 0, 0],
            Self::Shrunk([full, sparse, compact]) => [6, full, sparse, compact],
        }
    }

    fn decode(words: Words) -> Option<Self> {
        match words {
            [1, address, length, rkey] => {
                Some(Self::Lease(Descriptor { address, length, rkey: rkey.try_into().ok()? }))
            }
            [2, 0, 0, 0] => Some(Self::Ok),
            [3, 0, 0, 0] => Some(Self::NotFound),
            [4, 0, 0, 0] => Some(Self::TooLarge),
            [5, 0, 0, 0] => Some(Self::Expired),
            [6, sizes @ ..] => Some(Self::Shrunk(sizes)),
            _ => None,
        }
    }
}

impl Message for Endpoint {
    fn encode(self) -> Words {
        let gid = self.gid.to_bits();
        [self.number.into(), self.lid.into(), (gid >> 64) as u64, gid as u64]
    }

    fn decode([number, lid, high, low]: Words) -> Option<Self> {
        let gid = (u128::from(high) << 64 | u128::from(low)).into();
        Some(Self { number: number.try_into().ok()?, lid: lid.try_into().ok()?, gid })
    }
}

/// On the wire, the number of the request comes first.
const FRAME: usize = 8 + size_of::<Words>();

/// Sending and receiving may be cancelled: the bytes of half a message wait here for the next call.
pub struct Channel {
    stream: TcpStream,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
}

impl Channel {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, incoming: Vec::new(), outgoing: Vec::new() })
    }

    pub async fn send(&mut self, number: u64, message: impl Message) -> io::Result<()> {
        self.outgoing.extend([number].into_iter().chain(message.encode()).flat_map(u64::to_be_bytes));
        while !self.outgoing.is_empty() {
            let sent = self.stream.write(&self.outgoing).await?;
            self.outgoing.drain(..sent);
        }
        Ok(())
    }

    /// Gives `UnexpectedEof` once the other end has gone.
    pub async fn receive<M: Message>(&mut self) -> io::Result<(u64, M)> {
        while self.incoming.len() < FRAME {
            if self.stream.read_buf(&mut self.incoming).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let (words, _) = self.incoming.as_chunks();
        let [number, rest @ ..]: [u64; FRAME / 8] = std::array::from_fn(|at| u64::from_be_bytes(words[at]));
        self.incoming.drain(..FRAME);
        let message =
            M::decode(rest).ok_or_else(|| io::Error::other("the peer does not speak this protocol"))?;
        Ok((number, message))
    }
}
