//! What RDMA this machine has, as plain data. The public module `survey` gives most of it to users.

use std::fmt;

pub use super::choice::{Choice, DEVICE_VARIABLE, best, named_device};
use super::context::{self, Context};
pub use super::gid::{Gid, GidKind};
use super::interfaces::Interfaces;
use super::list::List;
pub use super::list::is_management;
pub use super::sysfs::{driver, is_software};
use super::{choice, ffi, sysfs};
use crate::{Error, Limits};

/// The libibverbs that this process gets.
#[derive(Clone, Debug)]
pub struct Library {
    /// The file that the loader chose.
    pub path: Option<String>,
    /// Whether `fork` is safe with memory registered.
    pub kernel_copies_on_fork: bool,
}

/// A device that could be opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Nic {
    /// As `ibv_devices` gives it.
    pub name: String,
    /// Whether it is iWARP, whose queue pairs connect only through librdmacm.
    pub iwarp: bool,
    /// The NUMA node that it hangs off, if the kernel knows.
    pub numa_node: Option<u32>,
    /// What it can register.
    pub limits: Limits,
    /// Whether it can register without pinning.
    pub on_demand_paging: bool,
    /// Its ports, up or not.
    pub ports: Vec<Port>,
}

/// A port of a [`Nic`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Counted from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub active: bool,
    /// `active`, `armed`, `initializing` or `down`.
    pub state: &'static str,
    /// `Ethernet` or `InfiniBand`.
    pub link_layer: &'static str,
    /// The MTU in force, in bytes.
    pub mtu: usize,
    /// The most bytes in one message.
    pub max_message: usize,
    /// Its InfiniBand address, or 0.
    pub lid: u16,
    /// The first place in its partition table where it is a full member, for a queue pair's `pkey_index`. Two
    /// limited members cannot talk, and index 0 is often one. `None` if it is only ever a limited member.
    pub pkey_index: Option<u16>,
    /// The entries in use in its GID table.
    pub gids: Vec<Gid>,
}

/// Where a queue pair should start from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// The device.
    pub nic: Nic,
    /// Its first port that is up.
    pub port: Port,
    /// The source address.
    pub gid: Gid,
}

/// Loads libibverbs.
///
/// # Errors
/// If it is not installed.
pub fn library() -> Result<Library, Error> {
    let library = super::library::Library::get()?;
    Ok(Library { path: library.path(), kernel_copies_on_fork: super::library::kernel_copies_on_fork() })
}

/// The name of every device that the kernel has, usable or not.
///
/// # Errors
/// If there is no library, or no device.
pub fn names() -> Result<Vec<String>, Error> {
    List::new()?.names()
}

/// Describes one device, even if its ports are down.
///
/// # Errors
/// Why it cannot be opened.
pub fn nic(name: &str) -> Result<Nic, Error> {
    describe(&List::new()?.open(name)?)
}

/// Chooses a device, a port and a source address, wherever it is given `None`.
///
/// The default device is that of [`Verbs::open_best`](crate::Verbs::open_best). The default GID is one of
/// this network namespace before any other, RoCE v2 before v1, an address that leaves the link before one that
/// does not, and IPv4 before IPv6.
///
/// # Errors
/// Those of [`Verbs::open`](crate::Verbs::open), or that the port has no such GID. The message lists those it has.
pub fn route(name: Option<&str>, gid_index: Option<u32>) -> Result<Route, Error> {
    let list = List::new()?;
    let context = name.map_or_else(|| choice::open_best(&list), |name| list.open_active(name))?;
    let (nic, number) = (describe(&context)?, context.active_port()?);
    let port = nic.ports[usize::from(number) - 1].clone();
    let gid = Gid::pick(&port.gids, gid_index)
        .map_err(|error| Error::new(error.kind(), format_args!("{} port {number}: {error}", nic.name)))?;
    Ok(Route { nic, port, gid })
}

pub(super) fn describe(context: &Context) -> Result<Nic, Error> {
    let ports = context.ports()?;
    let gids = context.gids(ports.iter().map(|(_, port)| port.gid_tbl_len.max(0) as usize).sum())?;
    let interfaces = Interfaces::list();
    let gid = |entry| Gid::new(entry, interfaces.as_ref());
    let port = |(number, port): (u8, ffi::PortAttr)| Port {
        number,
        active: context::is_active(&port),
        state: context::state(&port),
        link_layer: if port.link_layer == ffi::IBV_LINK_LAYER_ETHERNET { "Ethernet" } else { "InfiniBand" },
        mtu: 128 << port.active_mtu.clamp(1, 5),
        max_message: port.max_msg_sz as usize,
        lid: port.lid,
        pkey_index: context.full_membership(number, &port),
        gids: gids.iter().filter(|entry| entry.port_num == number.into()).map(gid).collect(),
    };
    Ok(Nic {
        name: context.name.clone(),
        iwarp: context.is_iwarp(),
        numa_node: sysfs::numa_node(&context.name),
        limits: context.limits()?,
        on_demand_paging: context.pages_on_demand(),
        ports: ports.into_iter().map(port).collect(),
    })
}

/// Prints as `rxe0 port 1 (Ethernet, MTU 4096), GID 1 (RoCE v2, 192.0.2.1)`.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { nic, port, gid } = self;
        write!(f, "{} port {} ({}, MTU {}), GID {gid}", nic.name, port.number, port.link_layer, port.mtu)
    }
}
