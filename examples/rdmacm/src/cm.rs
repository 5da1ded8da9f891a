//! As much of librdmacm as the example needs. Nothing here knows of the heap.

use std::ffi::{c_int, c_void};
use std::net::SocketAddrV4;
use std::{io, ptr};

use ibverbs_sys::{ibv_context, ibv_pd, ibv_qp, ibv_qp_init_attr};

const ADDRESS_RESOLVED: c_int = 0;
const ROUTE_RESOLVED: c_int = 2;
const CONNECT_REQUEST: c_int = 4;
pub const ESTABLISHED: c_int = 9;
const RDMA_PS_TCP: c_int = 0x106;
const TIMEOUT_MS: c_int = 60_000;

/// The start of `rdma_cm_id`.
#[repr(C)]
pub struct RawId {
    verbs: *mut ibv_context,
    _channel: *mut c_int,
    _context: *mut c_void,
    qp: *mut ibv_qp,
}

/// The start of `rdma_cm_event`.
#[derive(Clone, Copy)]
#[repr(C)]
struct RawEvent {
    id: *mut RawId,
    _listen_id: *mut RawId,
    event: c_int,
    status: c_int,
}

// A channel is a struct of one descriptor.
#[link(name = "rdmacm")]
unsafe extern "C" {
    safe fn rdma_create_event_channel() -> *mut c_int;
    fn rdma_destroy_event_channel(channel: *mut c_int);
    fn rdma_get_cm_event(channel: *mut c_int, event: *mut *mut RawEvent) -> c_int;
    fn rdma_ack_cm_event(event: *mut RawEvent) -> c_int;
    fn rdma_create_id(channel: *mut c_int, id: *mut *mut RawId, context: *mut c_void, space: c_int) -> c_int;
    fn rdma_destroy_id(id: *mut RawId) -> c_int;
    fn rdma_bind_addr(id: *mut RawId, address: *const libc::sockaddr_in) -> c_int;
    fn rdma_listen(id: *mut RawId, backlog: c_int) -> c_int;
    fn rdma_get_src_port(id: *mut RawId) -> u16;
    fn rdma_resolve_addr(
        id: *mut RawId,
        from: *const libc::sockaddr_in,
        to: *const libc::sockaddr_in,
        ms: c_int,
    ) -> c_int;
    fn rdma_resolve_route(id: *mut RawId, ms: c_int) -> c_int;
    fn rdma_create_qp(id: *mut RawId, pd: *mut ibv_pd, attributes: *mut ibv_qp_init_attr) -> c_int;
    fn rdma_destroy_qp(id: *mut RawId);
    fn rdma_connect(id: *mut RawId, parameters: *mut c_void) -> c_int;
    fn rdma_accept(id: *mut RawId, parameters: *mut c_void) -> c_int;
    fn rdma_disconnect(id: *mut RawId) -> c_int;
}

/// Names the call in the error of one that failed and set `errno`.
pub fn check(call: &str, worked: bool) -> io::Result<()> {
    let error = io::Error::last_os_error();
    if worked { Ok(()) } else { Err(io::Error::new(error.kind(), format!("{call}: {error}"))) }
}

fn c_address(address: SocketAddrV4) -> libc::sockaddr_in {
    libc::sockaddr_in {
        sin_family: libc::AF_INET as _,
        sin_port: address.port().to_be(),
        sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
        sin_zero: [0; _],
    }
}

/// Where the events of some [`Id`]s arrive.
pub struct Channel(*mut c_int);

pub enum Event<'c> {
    /// A client wants to connect, with this new identifier.
    Request(Id<'c>),
    /// Something else has happened to an identifier that we have.
    Other { kind: c_int, status: c_int, id: *mut RawId },
}

impl Channel {
    pub fn new() -> io::Result<Self> {
        let raw = rdma_create_event_channel();
        check("rdma_create_event_channel (is the rdma_ucm module loaded?)", !raw.is_null())
            .map(|()| Self(raw))
    }

    /// The next event, if one comes within this many milliseconds.
    pub fn next(&self, ms: c_int) -> io::Result<Option<Event<'_>>> {
        let mut event = ptr::null_mut();
        // SAFETY: the channel is open, and the event is copied before it is given back.
        let RawEvent { id, event: kind, status, .. } = unsafe {
            if libc::poll(&mut libc::pollfd { fd: *self.0, events: libc::POLLIN, revents: 0 }, 1, ms) < 1 {
                return Ok(None);
            }
            check("rdma_get_cm_event", rdma_get_cm_event(self.0, &mut event) == 0)?;
            let copy = *event;
            rdma_ack_cm_event(event);
            copy
        };
        Ok(Some(match kind {
            CONNECT_REQUEST => Event::Request(Id { raw: id, channel: self }),
            _ => Event::Other { kind, status, id },
        }))
    }

    fn expect(&self, wanted: c_int) -> io::Result<()> {
        match self.next(TIMEOUT_MS)? {
            Some(Event::Other { kind, .. }) if kind == wanted => Ok(()),
            Some(Event::Other { kind, status, .. }) => Err(io::Error::other(format!(
                "connecting gave event {kind} with status {status}, not {wanted}"
            ))),
            _ => Err(io::Error::new(io::ErrorKind::TimedOut, "the server did not answer")),
        }
    }

    fn id(&self) -> io::Result<Id<'_>> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is open.
        let status = unsafe { rdma_create_id(self.0, &mut raw, ptr::null_mut(), RDMA_PS_TCP) };
        check("rdma_create_id", status == 0)?;
        Ok(Id { raw, channel: self })
    }

    /// Listens at `address`, and gives the port that it got.
    pub fn listen(&self, address: SocketAddrV4) -> io::Result<(Id<'_>, u16)> {
        let id = self.id()?;
        // SAFETY: the identifier is alive.
        let port = unsafe {
            check("rdma_bind_addr", rdma_bind_addr(id.raw, &c_address(address)) == 0)?;
            check("rdma_listen", rdma_listen(id.raw, 128) == 0)?;
            rdma_get_src_port(id.raw)
        };
        Ok((id, u16::from_be(port)))
    }

    /// Finds the way to a server on this machine.
    pub fn resolve(&self, server: SocketAddrV4) -> io::Result<Id<'_>> {
        let (id, from) = (self.id()?, c_address(SocketAddrV4::new(*server.ip(), 0)));
        // SAFETY: the identifier is alive.
        let status = unsafe { rdma_resolve_addr(id.raw, &from, &c_address(server), TIMEOUT_MS) };
        check("rdma_resolve_addr", status == 0)?;
        self.expect(ADDRESS_RESOLVED)?;
        // SAFETY: the identifier is alive, and its address has been resolved.
        check("rdma_resolve_route", unsafe { rdma_resolve_route(id.raw, TIMEOUT_MS) } == 0)?;
        self.expect(ROUTE_RESOLVED).map(|()| id)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its identifiers borrow it, so they have gone.
        unsafe { rdma_destroy_event_channel(self.0) };
    }
}

/// A listener, or one end of a connection with its queue pair.
pub struct Id<'c> {
    pub raw: *mut RawId,
    channel: &'c Channel,
}

impl Id<'_> {
    /// The device that librdmacm chose from the address, or null. The library keeps it open.
    pub fn device(&self) -> *mut ibv_context {
        // SAFETY: the identifier is alive.
        unsafe { (*self.raw).verbs }
    }

    /// Null until [`create_qp`](Self::create_qp).
    pub fn qp(&self) -> *mut ibv_qp {
        // SAFETY: the identifier is alive.
        unsafe { (*self.raw).qp }
    }

    /// # Safety
    /// The domain and the queues in `attributes` outlive this.
    pub unsafe fn create_qp(&self, pd: *mut ibv_pd, mut attributes: ibv_qp_init_attr) -> io::Result<()> {
        // SAFETY: the identifier is alive, and the domain and the queues outlive its queue pair, as this requires.
        check("rdma_create_qp", unsafe { rdma_create_qp(self.raw, pd, &mut attributes) } == 0)
    }

    pub fn accept(&self) -> io::Result<()> {
        // SAFETY: the identifier is alive, and null asks for the default parameters.
        check("rdma_accept", unsafe { rdma_accept(self.raw, ptr::null_mut()) } == 0)
    }

    pub fn connect(&self) -> io::Result<()> {
        // SAFETY: the identifier is alive, and null asks for the default parameters.
        check("rdma_connect", unsafe { rdma_connect(self.raw, ptr::null_mut()) } == 0)?;
        self.channel.expect(ESTABLISHED)
    }
}

impl Drop for Id<'_> {
    fn drop(&mut self) {
        // SAFETY: this is its last use, and each of its events has been acknowledged.
        unsafe {
            if !self.qp().is_null() {
                rdma_disconnect(self.raw);
                rdma_destroy_qp(self.raw);
            }
            rdma_destroy_id(self.raw);
        }
    }
}
