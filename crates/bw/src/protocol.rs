//! What the two ends say to each other, and the handshake.
//!
//! ```text
//! both     Hello                 who and where we are
//! client   Reserve               the server makes that much memory, and answers Reserved
//! both     Pair                  queue pairs connect
//! client   Round                 the server prepares, and answers Ready    } for each
//! client   Sent                  the server checks, and answers Intact     } measurement
//! client   Bye                   the server answers Totals
//! ```
//!
//! Nothing here touches a device, and whatever the peer sends is checked here before it is used.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;

use rdma_heap::Descriptor;
use rdma_heap::survey::Route;
use rdma_heap_cli::bw::{DEEPEST, LARGEST, Operation};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::channel::{Channel, wait_for};
use crate::counters::Change;

const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Message {
    /// The end is read only once the versions are known to agree.
    Hello {
        rdma_heap_bw: u32,
        end: serde_json::Value,
    },
    Reserve {
        bytes: usize,
    },
    Reserved(Descriptor),
    Pair {
        number: u32,
    },
    Round(Round),
    Ready,
    Sent,
    Intact,
    Bye,
    Totals(Totals),
    /// At any time.
    Busy,
    /// At any time: the lines of an error.
    Abort(Vec<Text>),
}

/// Text that is safe to print, whoever wrote it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String")]
pub(crate) struct Text(String);

impl<T: AsRef<str>> From<T> for Text {
    fn from(text: T) -> Self {
        Self(text.as_ref().replace(|c| !(' '..='~').contains(&c), "?"))
    }
}

impl Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// One end's place on the fabric.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct End {
    pub(crate) host: Text,
    pub(crate) device: Text,
    pub(crate) software: bool,
    pub(crate) gid_index: u32,
    pub(crate) gid_kind: Text,
    pub(crate) gid: Ipv6Addr,
    pub(crate) lid: u16,
    pub(crate) mtu: usize,
}

impl From<&Route> for End {
    fn from(Route { nic, port, gid, .. }: &Route) -> Self {
        Self {
            host: rdma_heap_cli::host().into(),
            device: Text::from(&nic.name),
            software: rdma_heap::internal::system::is_software(&nic.name),
            gid_index: gid.index,
            gid_kind: gid.kind.to_string().into(),
            gid: gid.address,
            lid: port.lid,
            mtu: port.mtu,
        }
    }
}

impl Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, device, gid_index, gid_kind, gid, mtu, .. } = self;
        write!(f, "{device} on {host}, GID {gid_index} ({gid_kind}, {}), MTU {mtu}", gid.to_canonical())
    }
}

/// One stream of messages. The `n`th uses slot `n % slots` of the memory at each end.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Round {
    pub(crate) operation: Operation,
    pub(crate) size: usize,
    pub(crate) slots: usize,
    pub(crate) messages: u64,
    pub(crate) seed: u64,
}

impl Round {
    /// The bytes in all the slots.
    pub(crate) fn span(&self) -> usize {
        self.size * self.slots
    }

    pub(crate) fn slot(&self, message: u64) -> std::ops::Range<usize> {
        let start = (message % self.slots as u64) as usize * self.size;
        start..start + self.size
    }
}

/// What one end did in the whole run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) registrations: u64,
    pub(crate) counters: Vec<Change>,
}

fn require(holds: bool, channel: &Channel, otherwise: fmt::Arguments<'_>) -> Result {
    if holds { Ok(()) } else { Err(format!("{} {otherwise}", channel.peer).into()) }
}

/// Both ends. Gives the peer's place, if packets can pass between it and ours.
pub(crate) fn greet(channel: &mut Channel, ours: &End) -> Result<End> {
    channel.send(&Message::Hello { rdma_heap_bw: VERSION, end: serde_json::to_value(ours)? })?;
    let (version, end) = wait_for!(channel, Message::Hello { rdma_heap_bw, end } => (rdma_heap_bw, end));
    let stale =
        format_args!("speaks version {version}, and we speak {VERSION}. Use one release at both ends");
    require(version == VERSION, channel, stale)?;
    let theirs = End::deserialize(end).ok().filter(|end| [256, 512, 1024, 2048, 4096].contains(&end.mtu));
    let theirs = theirs.ok_or_else(|| format!("{} sent nonsense for its address", channel.peer))?;

    let protocol = |end: &End| (end.gid_kind.clone(), end.gid.to_ipv4_mapped().is_some());
    let fix = "`rdma-heap doctor` lists the GIDs; choose two of a kind with --device and --gid-index";
    require(
        protocol(ours) == protocol(&theirs),
        channel,
        format_args!("is {theirs}, which cannot reach {ours}. {fix}"),
    )?;
    Ok(theirs)
}

/// The client. Gives the server's memory.
pub(crate) fn reserve(channel: &mut Channel, bytes: usize) -> Result<Descriptor> {
    channel.send(&Message::Reserve { bytes })?;
    let memory = wait_for!(channel, Message::Reserved(memory) => memory);
    let fits = memory.length >= bytes as u64 && memory.address.checked_add(memory.length).is_some();
    require(fits, channel, format_args!("sent nonsense: {bytes} bytes do not fit in {memory:?}"))?;
    Ok(memory)
}

/// The server. Gives the bytes that the client wants.
pub(crate) fn reservation(channel: &mut Channel) -> Result<usize> {
    let bytes = wait_for!(channel, Message::Reserve { bytes } => bytes);
    require((1..=LARGEST).contains(&bytes), channel, format_args!("sent nonsense: it wants {bytes} bytes"))?;
    Ok(bytes)
}

/// Both ends. Gives the number of the peer's queue pair.
pub(crate) fn pair(channel: &mut Channel, number: u32) -> Result<u32> {
    channel.send(&Message::Pair { number })?;
    let number = wait_for!(channel, Message::Pair { number } => number);
    // The first two are the fabric's management queue pairs, and the last is multicast.
    require((2..0xFF_FFFF).contains(&number), channel, format_args!("sent nonsense: queue pair {number}"))?;
    Ok(number)
}

/// The server. Gives the next round, which fits in `reserved` bytes, or `None` at the end.
pub(crate) fn next_round(channel: &mut Channel, reserved: usize) -> Result<Option<Round>> {
    let round = match channel.receive()? {
        Message::Round(round) => round,
        Message::Bye => return Ok(None),
        other => return Err(channel.out_of_turn(&other)),
    };
    let fits = round.size.checked_mul(round.slots).is_some_and(|span| (1..=reserved).contains(&span));
    let fills = round.slots <= DEEPEST as usize && round.messages >= round.slots as u64;
    require(fits && fills, channel, format_args!("sent nonsense: {round:?} in {reserved} bytes"))?;
    Ok(Some(round))
}
