//! A port's addresses, and which of them a peer is most likely to reach.
//!
//! No index is assumed: a table has holes once addresses have come and gone, and in a container its
//! only entries may be far from the start. They may also stand beside the host's.

use std::fmt;
use std::net::Ipv6Addr;

use super::ffi;
use super::interfaces::Interfaces;
use crate::{Error, ErrorKind};

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the table.
    pub index: u32,
    /// The protocol that it speaks.
    pub kind: GidKind,
    /// The GID itself. RoCE maps an IPv4 address into it.
    pub address: Ipv6Addr,
    /// Whether its interface is in another network namespace, as the host's is from a container.
    pub foreign: bool,
}

/// The protocol of a GID, the most routable first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum GidKind {
    /// Over UDP, so it crosses routers.
    RoceV2,
    /// Over bare Ethernet.
    RoceV1,
    /// InfiniBand, and what iWARP reports.
    InfiniBand,
}

impl Gid {
    pub(super) fn new(entry: &ffi::GidEntry, interfaces: Option<&Interfaces>) -> Self {
        let kind = match entry.gid_type {
            ffi::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
            ffi::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
            _ => GidKind::InfiniBand,
        };
        let address = entry.gid.into();
        // Only RoCE makes its GIDs from an interface's addresses.
        let has_interface = kind != GidKind::InfiniBand && entry.ndev_ifindex != 0;
        let foreign = has_interface && interfaces.is_some_and(|ours| !ours.own(entry.ndev_ifindex, address));
        Self { index: entry.gid_index, kind, address, foreign }
    }

    /// Takes the entry at `index`, or with `None` the best, in the order that [`super::survey::route`] states.
    ///
    /// # Errors
    /// If the table is empty, or has nothing at `index`. The message lists what it has.
    pub(super) fn pick(table: &[Self], index: Option<u32>) -> Result<Self, Error> {
        let rank = |gid: &&Self| {
            let v4 = gid.address.to_ipv4_mapped();
            let link_local = v4.map_or(gid.address.is_unicast_link_local(), |v4| v4.is_link_local());
            (gid.foreign, gid.kind, link_local, v4.is_none(), gid.index)
        };
        let best = table.iter().min_by_key(rank).ok_or(Error::fixed(
            ErrorKind::PortDown,
            "the port has no GID. Give its network interface an address: `ip address add ADDRESS dev NAME`",
        ))?;
        let Some(index) = index else { return Ok(*best) };
        table.iter().find(|gid| gid.index == index).copied().ok_or_else(|| {
            let good: Vec<_> = table.iter().map(Self::to_string).collect();
            let message = format_args!("the port has no GID at index {index}; it has {}", good.join(", "));
            Error::new(ErrorKind::InvalidInput, message)
        })
    }
}

/// Prints as `3 (RoCE v2, 192.0.2.1)`.
impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whose = if self.foreign { ", of another network namespace" } else { "" };
        write!(f, "{} ({}, {}{whose})", self.index, self.kind, self.address.to_canonical())
    }
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::RoceV2 => "RoCE v2",
            Self::RoceV1 => "RoCE v1",
            Self::InfiniBand => "InfiniBand",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::GidKind::{InfiniBand, RoceV1, RoceV2};
    use super::*;

    fn table(entries: &[(u32, GidKind, &str)]) -> Vec<Gid> {
        let gid = |&(index, kind, address): &(_, _, &str)| Gid {
            index,
            kind,
            address: address.parse().unwrap(),
            foreign: false,
        };
        entries.iter().map(gid).collect()
    }

    fn best(entries: &[(u32, GidKind, &str)]) -> u32 {
        Gid::pick(&table(entries), None).unwrap().index
    }

    #[test]
    fn the_routable_entry_wins_wherever_it_sits() {
        let (v4, link) = ("::ffff:192.0.2.1", "fe80::1");
        assert_eq!(best(&[(0, RoceV1, link), (1, RoceV2, link), (2, RoceV1, v4), (3, RoceV2, v4)]), 3);
        assert_eq!(best(&[(4, RoceV1, v4), (5, RoceV2, v4)]), 5);
        assert_eq!(best(&[(1, RoceV2, link), (3, RoceV2, "2001:db8::1"), (9, RoceV2, v4)]), 9);
        assert_eq!(best(&[(1, RoceV2, link), (2, RoceV1, "2001:db8::1"), (7, RoceV2, "2001:db8::1")]), 7);
        assert_eq!(best(&[(1, RoceV2, "::ffff:169.254.0.1"), (3, RoceV2, "fd00::1")]), 3);
        assert_eq!(best(&[(0, InfiniBand, link)]), 0);
    }

    #[test]
    fn a_bad_index_lists_the_good_ones() {
        let table = table(&[(4, RoceV1, "::ffff:192.0.2.1"), (5, RoceV2, "2001:db8::1")]);
        assert_eq!(Gid::pick(&table, Some(4)).unwrap(), table[0]);
        assert_eq!(
            Gid::pick(&table, Some(3)).unwrap_err().to_string(),
            "the port has no GID at index 3; it has 4 (RoCE v1, 192.0.2.1), 5 (RoCE v2, 2001:db8::1)"
        );
        assert_eq!(Gid::pick(&[], None).unwrap_err().kind(), ErrorKind::PortDown);
    }
}
