//! The network interfaces of this thread's namespace, to tell its GIDs from those of other namespaces.
//!
//! A RoCE port has GIDs for the interfaces of every namespace that shares the NIC. An entry has its
//! interface's index, but each namespace counts those from 1, so the address must agree as well.

use std::ffi::c_int;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::{iter, ptr};

enum Address {
    Ip(Ipv6Addr),
    Mac([u8; 6]),
}

/// Each address that an interface has, with the interface's index.
pub(super) struct Interfaces(Vec<(u32, Address)>);

impl Interfaces {
    /// Asks the kernel. `None` if it will not say, as in a sandbox without netlink.
    pub(super) fn list() -> Option<Self> {
        let mut first = ptr::null_mut();
        // SAFETY: it writes one pointer.
        if unsafe { libc::getifaddrs(&mut first) } != 0 {
            return None;
        }
        // SAFETY: each link is null or points into the list, which is freed only after the last use.
        let entries = iter::successors(unsafe { first.as_ref() }, |entry| unsafe { entry.ifa_next.as_ref() });
        let addresses = entries.filter_map(|entry| {
            // SAFETY: the entry is one that `getifaddrs` made, so its name is a string too.
            unsafe { Some((libc::if_nametoindex(entry.ifa_name), address_of(entry)?)) }
        });
        let interfaces = Self(addresses.collect());
        // SAFETY: the list is ours, and the addresses were copied out of it.
        unsafe { libc::freeifaddrs(first) };
        Some(interfaces)
    }

    /// Whether the interface that has this index here is the one that the GID was made from.
    pub(super) fn own(&self, index: u32, gid: Ipv6Addr) -> bool {
        self.0.iter().filter(|(ours, _)| *ours == index).any(|(_, address)| match address {
            Address::Ip(ip) => *ip == gid,
            // Even with no address, an interface has a link-local GID that ends as its MAC does.
            Address::Mac(mac) => gid.is_unicast_link_local() && gid.octets().ends_with(&mac[3..]),
        })
    }
}

/// An entry's address, if it is an IP or a MAC address.
///
/// # Safety
/// `ifa_addr` is null, or points to the whole struct of its family.
unsafe fn address_of(entry: &libc::ifaddrs) -> Option<Address> {
    let socket = entry.ifa_addr;
    // SAFETY: each cast is to the struct that the family names.
    unsafe {
        match c_int::from(socket.as_ref()?.sa_family) {
            libc::AF_INET => {
                let bytes = (*socket.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes();
                Some(Address::Ip(Ipv4Addr::from(bytes).to_ipv6_mapped()))
            }
            libc::AF_INET6 => {
                Some(Address::Ip((*socket.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into()))
            }
            libc::AF_PACKET => {
                (*socket.cast::<libc::sockaddr_ll>()).sll_addr.first_chunk().copied().map(Address::Mac)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_that_two_namespaces_share_does_not_make_a_gid_ours() {
        let ip = |text: &str| text.parse::<Ipv6Addr>().unwrap();
        let ours =
            Interfaces(vec![(2, Address::Mac([2, 0, 0, 0xa, 0xb, 0xc])), (2, Address::Ip(ip("fd00::2")))]);
        assert!(ours.own(2, ip("fd00::2")) && ours.own(2, ip("fe80::ff:fe0a:b0c")));
        assert!(
            !ours.own(2, ip("fd00::1"))
                && !ours.own(2, ip("fe80::ff:fe01:203"))
                && !ours.own(3, ip("fd00::2"))
        );
    }
}
