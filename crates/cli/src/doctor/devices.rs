//! libibverbs, each device, and the address that a program would use on it.

use rdma_heap::Size;
use rdma_heap::internal::system;
use rdma_heap::survey::{self, Gid, Nic, Route};
use rdma_heap::{Error, ErrorKind};
use serde::Serialize;

use super::Options;
use super::finding::{Finding, Status};

const INSTALL_WITHOUT_ROOT: &str =
    "With no root: `conda install -c conda-forge rdma-core`, and add its lib folder to LD_LIBRARY_PATH";

/// A device that is to be used, as a job script would pass it on.
#[derive(Serialize)]
pub(super) struct Chosen {
    pub(super) device: String,
    port: u8,
    gid_index: u32,
    pub(super) numa_node: Option<u32>,
}

/// Checks libibverbs and every device. Also returns the devices that are wanted and usable.
pub(super) fn check(options: &Options) -> (Vec<Finding>, Vec<Chosen>) {
    let mut findings = match system::library() {
        Ok(library) => vec![Finding::new("libibverbs", Status::Ok, library.path.unwrap_or("loaded".into()))],
        Err(error) => {
            return (vec![Finding::from_error("libibverbs", &error).first_fix(INSTALL_WITHOUT_ROOT)], vec![]);
        }
    };
    let present = match survey::names() {
        Ok(names) => names,
        Err(error) => {
            let elsewhere = "With no root: run this on a node that has a NIC. A login node often has none";
            findings.push(Finding::from_error("device", &error).first_fix(elsewhere));
            return (findings, vec![]);
        }
    };
    let for_data: Vec<_> = present.iter().filter(|name| !system::is_management(name)).cloned().collect();
    let best = survey::best().ok();
    let is_up = |name: &&String| survey::nic(name).is_ok_and(|nic| nic.ports.iter().any(|port| port.active));
    let working = best.as_ref().map(|best| &best.name).or_else(|| for_data.iter().find(is_up));
    let named = system::named_device();
    // If none is up, the trouble with each of them is a problem.
    let wanted = match named.as_ref().or(working) {
        _ if !options.device.is_empty() => options.device.clone(),
        Some(name) => vec![name.clone()],
        None if for_data.is_empty() => present.clone(),
        None => for_data.clone(),
    };
    let unknown = wanted.iter().filter(|name| !present.contains(name));
    let mut chosen = Vec::new();
    for name in present.iter().chain(unknown) {
        let is_wanted = wanted.contains(name);
        findings.push(match survey::route(Some(name), options.gid_index.filter(|_| is_wanted)) {
            Ok(route) if is_wanted => {
                let finding = usable(&route, options.gid_index.is_some());
                let Route { nic, port, gid, .. } = route;
                chosen.push(Chosen {
                    device: nic.name,
                    port: port.number,
                    gid_index: gid.index,
                    numa_node: nic.numa_node,
                });
                finding
            }
            Ok(route) => Finding::new("device", Status::Ok, format_args!("{route}; not tried")),
            Err(error) if is_wanted => {
                let finding = unusable(&error, working.filter(|other| *other != name));
                match named.as_ref() == Some(name) {
                    true => finding.detail(format_args!("{} names it", system::DEVICE_VARIABLE)),
                    false => finding,
                }
            }
            Err(error) => Finding::from_message("device", Status::Note, &error.to_string()),
        });
    }
    findings.extend(best.map(|survey::Choice { name, reason, .. }| {
        Finding::new("choice", Status::Ok, format_args!("the best device is {name}, since {reason}"))
    }));
    (findings, chosen)
}

/// Describes a device that works, and warns of a GID that peers may not reach.
fn usable(route: &Route, gid_was_named: bool) -> Finding {
    let Route { nic, port, gid, .. } = route;
    let mut finding = Finding::new("device", Status::Ok, route);
    if system::is_software(&nic.name) {
        finding = finding.detail("a software device: real verbs, at the speed of the CPU");
    }
    if port.gids.len() > 1 {
        let gids: Vec<_> = port.gids.iter().map(Gid::to_string).collect();
        finding = finding.detail(format_args!("GIDs: {}", gids.join(", ")));
    }
    for other in nic.ports.iter().filter(|other| other.number != port.number) {
        finding =
            finding.detail(format_args!("port {} ({}) is {}", other.number, other.link_layer, other.state));
    }
    match port.pkey_index {
        Some(0) => {}
        Some(index) => {
            finding = finding.detail(format_args!("its first full partition is at pkey_index {index}"))
        }
        None => {
            finding = finding
                .at_least(Status::Warning)
                .detail("it is a full member of no partition, so it reaches neither itself nor another limited member")
                .fix("Have the subnet manager make the port a full member");
        }
    }
    finding = finding.detail(abilities(nic));

    let best = survey::route(Some(&nic.name), None).map_or(*gid, |best| best.gid);
    if gid.foreign {
        finding = finding
            .at_least(Status::Warning)
            .detail(
                "no interface here has this GID's address, so peers would see another's, such as the host's",
            )
            .fix(match best.foreign {
                false => format!("Use GID {best}"),
                true => {
                    "Give the container an interface on this NIC, such as a macvlan, or the host's network"
                        .into()
                }
            });
    }
    let stays_on_link =
        |gid: &Gid| gid.kind == survey::GidKind::RoceV1 || gid.address.is_unicast_link_local();
    if port.link_layer != "Ethernet" || nic.iwarp || !stays_on_link(gid) {
        return finding;
    }
    finding.at_least(Status::Warning).detail("this GID reaches no peer beyond a router").fix(
        if gid_was_named && !stays_on_link(&best) {
            format!("Use GID {best}")
        } else {
            "For a RoCE v2 GID that does, give the interface an address: `ip address add ADDRESS dev NAME`"
                .into()
        },
    )
}

fn abilities(nic: &Nic) -> String {
    let node = nic.numa_node.map_or("no NUMA node".into(), |node| format!("NUMA node {node}"));
    let len =
        if nic.limits.max_len >= 1 << 48 { "any size".into() } else { Size(nic.limits.max_len).to_string() };
    let count = match nic.limits.max_registrations {
        usize::MAX => "any number of".into(),
        most => format!("up to {most}"),
    };
    let paging = if nic.on_demand_paging { "" } else { "no " };
    format!(
        "{node}; {count} registrations of {len}; {paging}on-demand paging{}",
        if nic.iwarp { "; iWARP" } else { "" }
    )
}

/// Describes a wanted device that does not work. `working` is another that does.
fn unusable(error: &Error, working: Option<&String>) -> Finding {
    let finding = Finding::from_error("device", error);
    match (error.kind(), working) {
        (ErrorKind::InvalidInput, _) => finding.fix("Choose one of those, or leave out --gid-index"),
        (_, Some(other)) => finding.first_fix(format_args!("Use {other}, which is up")),
        (ErrorKind::NoProvider, _) => finding.first_fix(INSTALL_WITHOUT_ROOT),
        _ => finding,
    }
}
