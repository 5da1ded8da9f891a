//! How the two ends find each other: over TCP at an address that the user gave, or for a loopback over
//! a socket pair, which nothing else can reach.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use rdma_heap_cli::bw::Options;

use crate::channel::Channel;
use crate::error::Result;
use crate::link::Port;

fn timeout(options: &Options) -> Duration {
    Duration::from_secs(options.timeout)
}

fn over_tcp(stream: TcpStream, peer: String, options: &Options) -> Result<Channel> {
    stream.set_nodelay(true)?;
    Ok(Channel::new(stream.into(), peer, timeout(options)))
}

/// Waits for one client, for as long as that takes.
pub(crate) fn accept(address: &str, options: &Options) -> Result<Channel> {
    let listener = TcpListener::bind(address).map_err(|error| {
        format!(
            "cannot listen on {address}: {error}. Give one of this machine's own addresses, and a free port"
        )
    })?;
    eprintln!("waiting for: rdma-heap bw --connect {}", listener.local_addr()?);
    let (stream, client) = listener.accept()?;
    over_tcp(stream, format!("the client at {}", client.ip()), options)
}

/// Keeps trying until the timeout, since a job script starts both ends at once.
pub(crate) fn connect(address: &str, options: &Options) -> Result<Channel> {
    let found = address.to_socket_addrs().map_err(|error| format!("cannot find {address}: {error}"))?;
    let (candidates, deadline) = (found.collect::<Vec<_>>(), Instant::now() + timeout(options));
    let mut last = io::Error::from(ErrorKind::TimedOut);
    for candidate in candidates.iter().cycle() {
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            break;
        }
        // One address that swallows packets must leave time for the others.
        match TcpStream::connect_timeout(candidate, left.min(timeout(options) / candidates.len() as u32)) {
            Ok(stream) => return over_tcp(stream, format!("the server at {address}"), options),
            Err(error) => last = error,
        }
        thread::sleep(left.min(Duration::from_millis(100)));
    }
    let fix =
        "Start it there with `rdma-heap bw --listen ADDRESS`, and let its TCP port through any firewall";
    Err(format!("no server answered at {address} in {} s: {last}. {fix}", options.timeout).into())
}

/// The second process of a loopback. It has a heap of its own, as a real peer would.
pub(crate) struct FarEnd(Child);

pub(crate) fn start_far_end(near: &Port, options: &Options) -> Result<(Channel, FarEnd)> {
    let (ours, theirs) = UnixStream::pair()?;
    let mut command = Command::new(env::current_exe()?);
    command.arg("--internal-far-end").arg(format!("--timeout={}", options.timeout));
    match &options.peer_device {
        Some(device) => command.arg(format!("--device={device}")),
        None => command
            .arg(format!("--device={}", near.route.nic.name))
            .arg(format!("--gid-index={}", near.route.gid.index))
            .args(options.pkey_index.map(|index| format!("--pkey-index={index}"))),
    };
    command.args(options.relaxed_ordering.then_some("--relaxed-ordering"));
    let child = command
        .stdin(OwnedFd::from(theirs))
        .spawn()
        .map_err(|error| format!("cannot start the far end: {error}"))?;
    Ok((Channel::new(ours.into(), "the far end".into(), timeout(options)), FarEnd(child)))
}

impl Drop for FarEnd {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// In the far end, the socket to the near one.
pub(crate) fn inherited(options: &Options) -> Result<Channel> {
    Ok(Channel::new(io::stdin().as_fd().try_clone_to_owned()?, "the near end".into(), timeout(options)))
}
