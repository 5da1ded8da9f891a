//! The order in which the two ends speak, and the handshake.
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

use std::fmt;

use rdma_heap::Descriptor;
use rdma_heap_cli::bw::{DEEPEST, LARGEST};
use serde::Deserialize;

use crate::channel::{Channel, wait_for};
use crate::error::Result;
use crate::message::{End, Message, Round};

const VERSION: u32 = 1;

fn require(holds: bool, channel: &Channel, otherwise: fmt::Arguments<'_>) -> Result {
    if holds { Ok(()) } else { Err(format!("{} {otherwise}", channel.peer).into()) }
}

/// Exchanges `Hello`s. Gives the peer's place, if packets can pass between it and ours.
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

/// Asks the server for `bytes` of memory, and gives its descriptor.
pub(crate) fn reserve(channel: &mut Channel, bytes: usize) -> Result<Descriptor> {
    channel.send(&Message::Reserve { bytes })?;
    let memory = wait_for!(channel, Message::Reserved(memory) => memory);
    let fits = memory.length >= bytes as u64 && memory.address.checked_add(memory.length).is_some();
    require(fits, channel, format_args!("sent nonsense: {bytes} bytes do not fit in {memory:?}"))?;
    Ok(memory)
}

/// Waits for the client to ask for memory, and gives how many bytes it wants.
pub(crate) fn reservation(channel: &mut Channel) -> Result<usize> {
    let bytes = wait_for!(channel, Message::Reserve { bytes } => bytes);
    require((1..=LARGEST).contains(&bytes), channel, format_args!("sent nonsense: it wants {bytes} bytes"))?;
    Ok(bytes)
}

/// Sends the number of our queue pair, and gives that of the peer's.
pub(crate) fn pair(channel: &mut Channel, number: u32) -> Result<u32> {
    channel.send(&Message::Pair { number })?;
    let number = wait_for!(channel, Message::Pair { number } => number);
    // The first two are the fabric's management queue pairs, and the last is multicast.
    require((2..0xFF_FFFF).contains(&number), channel, format_args!("sent nonsense: queue pair {number}"))?;
    Ok(number)
}

/// Waits for the client's next round, which fits in `reserved` bytes. Gives `None` at the end.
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
