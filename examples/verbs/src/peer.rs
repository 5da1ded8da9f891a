//! A second copy of this program, and a socket to it for whatever must be agreed before RDMA can start.

use std::env;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use crate::{Result, TIMEOUT};

const SECOND: &str = "EXAMPLE_IS_SECOND_PROCESS";

/// The other one of two processes.
pub struct Peer {
    socket: UnixStream,
    child: Option<Child>,
}

impl Peer {
    /// Runs this program again, with the same arguments. In that copy, finds the first one.
    pub fn start() -> Result<Self> {
        let (socket, child) = if env::var_os(SECOND).is_some() {
            (io::stdin().as_fd().try_clone_to_owned()?.into(), None)
        } else {
            let (ours, theirs) = UnixStream::pair()?;
            let mut again = Command::new(env::current_exe()?);
            again.args(env::args_os().skip(1)).env(SECOND, "1").stdin(OwnedFd::from(theirs));
            (ours, Some(again.spawn()?))
        };
        socket.set_read_timeout(Some(TIMEOUT))?;
        Ok(Self { socket, child })
    }

    /// 0 in the process that the user started, and 1 in the other.
    pub fn rank(&self) -> u64 {
        self.child.is_none().into()
    }

    /// Gives the peer these numbers and takes its own. Neither returns until both have called.
    pub fn exchange<const N: usize>(&mut self, ours: [u64; N]) -> Result<[u64; N]> {
        let mut words = ours.map(u64::to_le_bytes);
        let sent = self.socket.write_all(words.as_flattened());
        sent.and_then(|()| self.socket.read_exact(words.as_flattened_mut()))
            .map_err(|error| format!("the other process did not answer: {error}"))?;
        Ok(words.map(u64::from_le_bytes))
    }

    /// Waits until the peer has come this far too.
    pub fn barrier(&mut self) -> Result {
        self.exchange([0]).map(drop)
    }

    /// Waits until the peer is done too, and in the first process until it has exited well.
    pub fn finish(mut self) -> Result {
        self.barrier()?;
        match self.child.take().map(|mut child| child.wait()).transpose()? {
            Some(status) if !status.success() => Err(format!("the other process failed: {status}").into()),
            _ => Ok(()),
        }
    }
}

/// After an error, the second process must not be left waiting for us.
impl Drop for Peer {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            _ = child.kill();
            _ = child.wait();
        }
    }
}
