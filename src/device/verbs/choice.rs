//! Which device a program gets when it names none.
//!
//! `RDMA_HEAP_DEVICE` decides if it is set. Otherwise the devices are put in order from what `/sys` says,
//! and opened only until one has a port up, since a node may have dozens.

use std::cmp::Reverse;

use super::context::Context;
use super::gid::Gid;
use super::list::List;
use super::{numa, survey, sysfs};
use crate::Error;
use crate::os::notice;

/// The variable that overrides every choice of ours.
pub const DEVICE_VARIABLE: &str = "RDMA_HEAP_DEVICE";

/// The firmware's distance from a NUMA node to itself. A device on no node counts as that near.
const LOCAL: u32 = 10;

/// The device that `Verbs::open_best` takes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Choice {
    /// As `ibv_devices` gives it.
    pub name: String,
    /// Why, as a clause that follows "since".
    pub reason: String,
}

/// The device that `RDMA_HEAP_DEVICE` names. An empty value names none, and nor does "off" or "auto".
pub fn named_device() -> Option<String> {
    crate::settings::name_in(DEVICE_VARIABLE)
}

fn open_named(list: &List, name: &str) -> Result<Context, Error> {
    list.open_active(name).map_err(|error| {
        let text = format_args!("{DEVICE_VARIABLE} is {name:?}, but {error}");
        Error::new(error.kind(), text).with_errno(error.raw_os_error())
    })
}

/// Opens the best device that has a port up.
pub(super) fn open_best(list: &List) -> Result<Context, Error> {
    if let Some(name) = named_device() {
        return open_named(list, &name);
    }
    let ranked = ranked(list)?;
    let mut context = list.open_first_active(ranked.iter().map(|candidate| candidate.name.as_str()))?;
    let software = sysfs::is_software(&context.name);
    if is_anothers(&context) {
        // A container may see all of its host's NICs, and have an interface on only one.
        let alike = ranked.iter().filter(|candidate| candidate.software == software);
        let mut others = alike.filter_map(|candidate| list.open_active(&candidate.name).ok());
        context = others.find(|other| !is_anothers(other)).unwrap_or(context);
    }
    if software && !ranked[0].software {
        notice::once!(
            Other,
            "no hardware RDMA device can be used, so the software device {} is. `rdma-heap doctor` says why",
            context.name
        );
    }
    Ok(context)
}

/// Whether the first port that is up has GIDs, but only those of other network namespaces.
fn is_anothers(context: &Context) -> bool {
    let port = survey::describe(context).ok().and_then(|nic| nic.ports.into_iter().find(|port| port.active));
    port.is_some_and(|port| Gid::pick(&port.gids, None).is_ok_and(|gid| gid.foreign))
}

/// The device that `Verbs::open_best` takes on this thread, and what sets it before the next best.
///
/// # Errors
/// Those of `Verbs::open`.
pub fn best() -> Result<Choice, Error> {
    let list = List::new()?;
    let name = open_best(&list)?.name.clone();
    if named_device().is_some() {
        return Ok(Choice { name, reason: format!("{DEVICE_VARIABLE} names it") });
    }
    let ranked = ranked(&list)?;
    let ours = ranked.iter().position(|candidate| candidate.name == name);
    let rival = ranked.iter().position(|other| other.name != name && list.open_active(&other.name).is_ok());
    let reason = match ours.zip(rival) {
        Some((ours, rival)) if ours < rival => ranked[ours].advantage_over(&ranked[rival]),
        Some((_, rival)) => format!("{} has no GID in this network namespace", ranked[rival].name),
        None => "no other can be used".into(),
    };
    Ok(Choice { name, reason })
}

/// The best first, and equals in order of name. Never empty.
fn ranked(list: &List) -> Result<Vec<Candidate>, Error> {
    let distances = numa::distances();
    let describe = |name: String| Candidate {
        software: sysfs::is_software(&name),
        distance: sysfs::numa_node(&name).and_then(|node| distances.get(&node).copied()).unwrap_or(LOCAL),
        rate: sysfs::rate(&name).unwrap_or(0),
        name,
    };
    let mut candidates: Vec<_> = list.data_devices()?.into_iter().map(describe).collect();
    candidates.sort_by_key(Candidate::rank);
    Ok(candidates)
}

struct Candidate {
    name: String,
    software: bool,
    /// From the calling thread to the device's NUMA node.
    distance: u32,
    /// In Mb/s.
    rate: u32,
}

impl Candidate {
    /// Lower is better.
    fn rank(&self) -> (bool, u32, Reverse<u32>) {
        (self.software, self.distance, Reverse(self.rate))
    }

    fn advantage_over(&self, next: &Self) -> String {
        let other = &next.name;
        if self.software != next.software {
            format!("it is hardware, and {other} is software")
        } else if self.distance != next.distance {
            format!("it is nearer than {other}: NUMA distance {} against {}", self.distance, next.distance)
        } else if self.rate != next.rate {
            let [ours, theirs] = [self.rate, next.rate].map(|rate| f64::from(rate) / 1000.0);
            format!("it is faster than {other}: {ours} Gb/s against {theirs}")
        } else {
            format!("it is as near and as fast as {other}, and first by name")
        }
    }
}
