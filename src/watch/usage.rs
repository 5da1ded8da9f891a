//! The kernel's figures for this process's memory, and its room under its cgroup's limit. Nothing here allocates.

use std::path::Path;

use crate::os::file;
use crate::os::notice::Line;

/// Version 1 of cgroups writes "no limit" as the largest count of pages that fits.
const UNLIMITED: usize = 1 << 62;

#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) resident: usize,
    pub(super) most_resident: usize,
    pub(super) pinned: usize,
    /// With the first, even if it has exited. 0 if /proc cannot be read.
    pub(super) threads: usize,
    /// Of the groups that this process is in, the one with the least room.
    pub(super) group: Option<Group>,
}

#[derive(Clone, Copy)]
pub(crate) struct Group {
    pub(crate) limit: usize,
    /// What its processes together may still take. Cached files count as room, since the kernel drops them first.
    pub(crate) room: usize,
}

impl Usage {
    pub(super) fn read() -> Self {
        let mut this = Self { group: tightest_group(), ..Self::default() };
        // Not /proc/self, which has no figures once the first thread has exited.
        let threads = file::find_line(c"/proc/thread-self/status", |line| {
            for (label, figure) in [
                ("VmPin:", &mut this.pinned),
                ("VmHWM:", &mut this.most_resident),
                ("VmRSS:", &mut this.resident),
            ] {
                *figure = file::kilobytes(line, label).unwrap_or(*figure);
            }
            line.strip_prefix("Threads:")?.trim().parse().ok()
        });
        Self { threads: threads.unwrap_or(0), ..this }
    }
}

pub(super) fn has_first_thread_exited() -> bool {
    let is_zombie = |line: &str| Some(line.strip_prefix("State:")?.trim().starts_with('Z'));
    file::find_line(c"/proc/self/status", is_zombie) == Some(true)
}

/// An ancestor's limit binds too. A container may see its own group at the root, and nothing at the kernel's path.
pub(crate) fn tightest_group() -> Option<Group> {
    let mut tightest = None;
    file::find_line::<()>(c"/proc/thread-self/cgroup", |line| {
        let (controllers, own) = line.split_once(':')?.1.split_once(':')?;
        let (limit, used, cached) = match controllers {
            "" => ("max", "current", ["active_file", "inactive_file"]),
            "memory" => ("limit_in_bytes", "usage_in_bytes", ["total_active_file", "total_inactive_file"]),
            _ => return None,
        };
        let groups = Path::new(own).ancestors().filter_map(|group| {
            let path = |name| {
                Line::new(format_args!("/sys/fs/cgroup/{controllers}{}/memory.{name}", group.display()))
            };
            let limit = file::number(path(limit).as_c_str()).filter(|&limit| limit < UNLIMITED)?;
            let mut used = file::number(path(used).as_c_str())?;
            file::find_line::<()>(path("stat").as_c_str(), |line| {
                let (_, bytes) = line.split_once(' ').filter(|(name, _)| cached.contains(name))?;
                used = used.saturating_sub(bytes.parse().ok()?);
                None
            });
            Some(Group { limit, room: limit.saturating_sub(used) })
        });
        tightest = groups.chain(tightest).min_by_key(|group| group.room);
        None
    });
    tightest
}
