//! What the two ends can say to each other. `protocol` has the order in which they say it.
//!
//! The names of these variants and fields are on the wire, so changing one needs a new version of the protocol.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;

use rdma_heap::Descriptor;
use rdma_heap::survey::Route;
use rdma_heap_cli::bw::Operation;
use serde::{Deserialize, Serialize};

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

/// One of a device's counters that moved during the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Change {
    pub(crate) name: Text,
    pub(crate) before: u64,
    pub(crate) after: u64,
}
