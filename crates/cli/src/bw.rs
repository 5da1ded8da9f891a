//! The flags of `rdma-heap bw`. They are here so that `rdma-heap` can explain, check and complete them
//! on a machine where `rdma-heap-bw` would not start.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use clap::{Parser, ValueEnum, value_parser};
use serde::{Deserialize, Serialize};

use crate::flags;

/// The largest message.
pub const LARGEST: usize = 1 << 30;
/// The most messages in flight.
pub const DEEPEST: u32 = 128;
const PORT: u16 = 18517;

const EXAMPLES: &str = "\
Examples:
  rdma-heap bw                                 loopback, on the best device
  rdma-heap bw -d mlx5_0 --peer-device mlx5_1  between two devices of this machine
  rdma-heap bw --listen 192.0.2.1              on one machine, and on the other:
  rdma-heap bw --connect 192.0.2.1 --compare --size 4K..4M

TCP carries only the handshake. Data goes by RDMA or not at all.

JSON fields:
  ok              whether the exit status is 0. A failure has only this and error
  client, server  host, device, software, gid_index, gid_kind, gid, lid, mtu, registrations,
                  counters[] (name, before, after)
  results[]       from the client only: operation, size, method, messages, depth, bytes_per_second,
                  messages_per_second, median_latency_seconds, p99_latency_seconds, registrations

Exit status: 0 if all the data arrived intact, 1 if not or if it could not be sent,
2 for a bad flag, 127 if rdma-heap-bw is not installed.";

/// Move checked data by RDMA, and measure its bandwidth and latency
#[derive(Debug, Parser)]
#[command(name = "rdma-heap-bw", version, after_help = EXAMPLES)]
pub struct Options {
    /// Be the server: wait at this address for one client [default port: 18517]
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = address, conflicts_with_all = ["connect", "Plan"])]
    pub listen: Option<String>,

    /// Be the client of the server at this address
    #[arg(long, value_name = "HOST[:PORT]", value_parser = address)]
    pub connect: Option<String>,

    /// The device [default: RDMA_HEAP_DEVICE, or the best with a port up]
    #[arg(short, long, value_name = "NAME")]
    pub device: Option<String>,

    /// The GID to send from [default: the most routable]
    #[arg(long, value_name = "INDEX")]
    pub gid_index: Option<u32>,

    /// The InfiniBand partition [default: the first of which the port is a full member]
    #[arg(long, value_name = "INDEX")]
    pub pkey_index: Option<u16>,

    /// Register with relaxed ordering, which the newest mlx5 devices insist on
    #[arg(long)]
    pub relaxed_ordering: bool,

    /// In loopback, the device of the far end [default: the same]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["listen", "connect"])]
    pub peer_device: Option<String>,

    /// Give up on a peer that is silent for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = value_parser!(u64).range(1..=86_400))]
    pub timeout: u64,

    /// Print one JSON object instead of a table
    #[arg(long)]
    pub json: bool,

    /// Be the far end of a loopback, whose socket is standard input
    #[arg(long, hide = true, conflicts_with_all = ["listen", "connect"])]
    pub internal_far_end: bool,

    /// What to measure.
    #[command(flatten)]
    pub plan: Plan,
}

/// What the client measures.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "What to measure (not for a server)", about = None)]
pub struct Plan {
    /// The operations
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', default_value = "send,write,read")]
    pub operation: Vec<Operation>,

    /// A message size, or a range that goes up fourfold. May be repeated
    #[arg(short, long, value_name = "SIZE|FROM..TO", default_value = "64..1M")]
    #[arg(value_parser = sizes, allow_hyphen_values = true)]
    pub size: Vec<Sizes>,

    /// Messages for each bandwidth [default: 256 MiB of them, from 16 to 5000]
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = value_parser!(u32).range(1..))]
    pub messages: Option<u32>,

    /// The most messages in flight
    #[arg(long, value_name = "COUNT", default_value_t = 64, value_parser = value_parser!(u32).range(1..=DEEPEST.into()))]
    pub depth: u32,

    /// Also measure registering for each message, and copying through a bounce buffer
    #[arg(long)]
    pub compare: bool,
}

/// What the client asks of its NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "the help would list each on a line of its own")]
pub enum Operation {
    Send,
    Write,
    Read,
}

impl Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["send", "write", "read"][*self as usize])
    }
}

/// The sizes of one `--size`, smallest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(pub Vec<usize>);

/// Reads a size or a range. A comma does not make a list, or `1,5G` would be one byte and five gibibytes.
fn sizes(text: &str) -> Result<Sizes, String> {
    let (from, to) = text.split_once("..").unwrap_or((text, text));
    let (from, to) = (flags::size(from)?, flags::size(to)?);
    if from > to {
        return Err("the range must go up, as 4K..1M does".into());
    }
    if to > LARGEST {
        return Err("a message is at most 1G".into());
    }
    let steps = std::iter::successors(Some(from), |size| Some(size * 4));
    Ok(Sizes(steps.take_while(|&size| size < to).chain([to]).collect()))
}

/// Adds the default port where there is none.
fn address(text: &str) -> Result<String, &'static str> {
    if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
        return Ok(SocketAddr::new(ip, PORT).to_string());
    }
    let (host, port) = text.rsplit_once(':').map_or((text, Ok(PORT)), |(host, port)| (host, port.parse()));
    // The resolver would take a bare number as an address, and 0 as every address.
    let is_host = !host.bytes().all(|byte| byte.is_ascii_digit()) && !host.contains(char::is_control);
    match port {
        Ok(port) if is_host => Ok(format!("{host}:{port}")),
        _ => Err("write it like node1, 192.0.2.1, 192.0.2.1:18517 or [2001:db8::1]:18517"),
    }
}

impl Options {
    /// Says why the run failed, to a script as well if it asked for JSON.
    pub fn fail(&self, error: impl Display, status: u8) -> ExitCode {
        if self.json {
            crate::print(serde_json::json!({ "ok": false, "error": error.to_string() }));
        }
        crate::complain(error);
        status.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_keeps_both_of_its_ends() {
        assert_eq!(sizes("1K..20K"), Ok(Sizes(vec![1 << 10, 4 << 10, 16 << 10, 20 << 10])));
        assert_eq!(sizes("1.5K"), Ok(Sizes(vec![1536])));
        for text in ["0", "0..4", "4K..1K", "1..2G", "..", "1..", "1..2..3"] {
            assert!(sizes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_port_alone_never_means_every_address() {
        assert_eq!(address("node1").unwrap(), "node1:18517");
        assert_eq!(address("::1").unwrap(), "[::1]:18517");
        assert_eq!(address("[::1]:9").unwrap(), "[::1]:9");
        for text in ["", "0", "18517", ":18517", "node1:", "node1:65536"] {
            assert!(address(text).is_err(), "{text}");
        }
    }
}
