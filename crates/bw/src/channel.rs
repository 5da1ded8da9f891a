//! The socket between the two ends: one [`Message`] to a line, as JSON.
//!
//! Nothing that the peer sends or withholds can make us hold more than one short line, or make any call
//! here but [`Channel::wait_while_busy`] outlast the timeout.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::message::{Message, Text};

const LONGEST_LINE: usize = 16 << 10;
/// How often a busy end says so. Well within the shortest timeout that the other can have.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// Waits for the one message that may come next, and gives what its pattern binds.
macro_rules! wait_for {
    ($channel:expr, $pattern:pat => $value:expr) => {
        match $channel.receive()? {
            $pattern => $value,
            other => return Err($channel.out_of_turn(&other)),
        }
    };
}
pub(crate) use wait_for;

pub(crate) struct Channel {
    socket: File,
    /// Such as "the server at 192.0.2.1:18517".
    pub(crate) peer: String,
    pub(crate) timeout: Duration,
    unread: Vec<u8>,
    /// A message that has come, and has not been asked for yet.
    pending: Option<Message>,
    last_sent: Instant,
}

impl Channel {
    pub(crate) fn new(socket: OwnedFd, peer: String, timeout: Duration) -> Self {
        Self {
            socket: socket.into(),
            peer,
            timeout,
            unread: Vec::new(),
            pending: None,
            last_sent: Instant::now(),
        }
    }

    /// Runs one end's whole part. If that fails, the peer is told why.
    pub(crate) fn run_or_abort<T>(mut self, part: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let result = part(&mut self);
        if let Err(error) = &result {
            self.timeout = Duration::ZERO;
            _ = self.send(&Message::Abort(error.to_string().lines().map(Text::from).collect()));
        }
        result
    }

    pub(crate) fn send(&mut self, message: &Message) -> Result {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        if !self.is_ready(libc::POLLOUT, self.timeout)? {
            return Err(self.silent());
        }
        if let Err(error) = self.socket.write_all(&line) {
            // It may have said why before it went.
            self.pending = None;
            self.check()?;
            return Err(self.gone(error));
        }
        self.last_sent = Instant::now();
        Ok(())
    }

    /// Tells the peer that we are at work, if it is time to, and says whether it was.
    #[inline]
    pub(crate) fn send_heartbeat_if_due(&mut self, now: Instant) -> Result<bool> {
        if now.duration_since(self.last_sent) < HEARTBEAT {
            return Ok(false);
        }
        self.send(&Message::Busy)?;
        Ok(true)
    }

    /// The next message, which must come within the timeout however busy the peer says that it is.
    pub(crate) fn receive(&mut self) -> Result<Message> {
        let deadline = Instant::now() + self.timeout;
        loop {
            if let Some(message) = self.pending.take() {
                return Ok(message);
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or_else(|| self.silent())?;
            self.listen(left)?;
        }
    }

    /// Waits until there is a message to receive, for as long as the peer keeps saying that it is busy.
    pub(crate) fn wait_while_busy(&mut self) -> Result {
        while self.pending.is_none() {
            self.listen(self.timeout)?;
        }
        Ok(())
    }

    /// Waits for one message, and keeps it as pending unless it is a heartbeat.
    fn listen(&mut self, timeout: Duration) -> Result {
        let message = self.next(timeout)?.ok_or_else(|| self.silent())?;
        self.pending = Some(message).filter(|message| !matches!(message, Message::Busy));
        Ok(())
    }

    /// Fails if the peer has gone or given up. Does not wait.
    pub(crate) fn check(&mut self) -> Result {
        // The bound keeps a flood from holding us here.
        for _ in 0..64 {
            match self.next(Duration::ZERO)? {
                None => break,
                Some(Message::Busy) => {}
                Some(message) if self.pending.is_some() => return Err(self.out_of_turn(&message)),
                message => self.pending = message,
            }
        }
        Ok(())
    }

    /// Reads one message, or gives `None` after `timeout`. The peer's `Abort` becomes an error.
    fn next(&mut self, timeout: Duration) -> Result<Option<Message>> {
        let deadline = Instant::now() + timeout;
        let end = loop {
            match self.unread.iter().position(|&byte| byte == b'\n') {
                Some(end) => break end,
                // Another program's greeting need not end in a newline.
                None if self.unread.len() > LONGEST_LINE
                    || self.unread.first().is_some_and(|it| !b"{\"".contains(it)) =>
                {
                    return Err(self.nonsense(&self.unread));
                }
                None => {}
            }
            if !self.is_ready(libc::POLLIN, deadline.saturating_duration_since(Instant::now()))? {
                return Ok(None);
            }
            let mut chunk = [0; 4096];
            match self.socket.read(&mut chunk) {
                Ok(0) => return Err(self.gone("it closed the connection")),
                Ok(len) => self.unread.extend(&chunk[..len]),
                Err(error) => return Err(self.gone(error)),
            }
        };
        let line: Vec<u8> = self.unread.drain(..=end).collect();
        match serde_json::from_slice(&line).map_err(|_| self.nonsense(&line))? {
            Message::Abort(lines) => {
                let lines: Vec<_> = lines.iter().map(Text::to_string).collect();
                Err(format!("{} gave up: {}", self.peer, lines.join("\n")).into())
            }
            message => Ok(Some(message)),
        }
    }

    fn is_ready(&self, events: i16, timeout: Duration) -> io::Result<bool> {
        let mut watched = libc::pollfd { fd: self.socket.as_raw_fd(), events, revents: 0 };
        // We handle no signal, so nothing interrupts it.
        // SAFETY: the pointer is to one `pollfd`, which outlives the call, and the count says one.
        match unsafe { libc::poll(&mut watched, 1, timeout.as_millis() as i32) } {
            -1 => Err(io::Error::last_os_error()),
            ready => Ok(ready != 0),
        }
    }

    fn silent(&self) -> Box<dyn std::error::Error> {
        let (peer, seconds) = (&self.peer, self.timeout.as_secs());
        format!("{peer} has been silent for {seconds} s. If it is only slow, raise --timeout").into()
    }

    fn gone(&self, how: impl std::fmt::Display) -> Box<dyn std::error::Error> {
        format!("{} has gone: {how}", self.peer).into()
    }

    fn nonsense(&self, bytes: &[u8]) -> Box<dyn std::error::Error> {
        let start = bytes[..bytes.len().min(40)].trim_ascii_end().escape_ascii();
        let fix = "Check the address and port, and that both ends are the same release of rdma-heap bw";
        format!("{} sent nonsense, starting \"{start}\". {fix}", self.peer).into()
    }

    pub(crate) fn out_of_turn(&self, message: &Message) -> Box<dyn std::error::Error> {
        self.nonsense(&serde_json::to_vec(message).unwrap_or_default())
    }
}
