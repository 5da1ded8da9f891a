//! The packets that this machine's RDMA ports have moved, for any process.

use std::fs;
use std::path::Path;

/// Sent and received: on InfiniBand and most RoCE, on Soft-RoCE, on EFA, and on Intel's iWARP.
const COUNTERS: [[&str; 2]; 4] = [
    ["counters/port_xmit_packets", "counters/port_rcv_packets"],
    ["hw_counters/sent_pkts", "hw_counters/rcvd_pkts"],
    ["hw_counters/tx_pkts", "hw_counters/rx_pkts"],
    ["hw_counters/ip4OutPkts", "hw_counters/ip4InPkts"],
];

/// The packets sent and received on all ports. `None` if there is no port with counters.
pub(super) fn packets() -> Option<u64> {
    let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let ports = list(Path::new("/sys/class/infiniband")).flat_map(|device| list(&device.join("ports")));
    ports.filter_map(|port| of_port(&port)).reduce(u64::wrapping_add)
}

fn of_port(port: &Path) -> Option<u64> {
    let read = |name| fs::read_to_string(port.join(name)).ok()?.trim().parse::<u64>().ok();
    COUNTERS.iter().find_map(|&[sent, received]| Some(read(sent)?.wrapping_add(read(received)?)))
}
