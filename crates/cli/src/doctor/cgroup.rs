//! The limits of this process's control groups, of either version. An ancestor's limit binds too.

use std::fs;
use std::path::{Path, PathBuf};

use rdma_heap::Size;

use super::finding::{Finding, Status};

/// Version 1 writes "no limit" as the largest count of pages that fits.
const UNLIMITED: usize = 1 << 62;

/// The lowest limit of its kind, and the file that sets it.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Limit {
    pub(super) bytes: usize,
    pub(super) file: PathBuf,
}

pub(super) struct Groups {
    root: PathBuf,
    /// As in `/proc/self/cgroup`.
    membership: String,
}

impl Groups {
    pub(super) fn own() -> Self {
        Self {
            root: "/sys/fs/cgroup".into(),
            membership: fs::read_to_string("/proc/self/cgroup").unwrap_or_default(),
        }
    }

    /// The contents of a controller's file in our group and in each above it. A container may see
    /// its own group at the root and nothing at the path that the kernel names, which this covers.
    fn read(&self, controller: &str, file: impl Fn(bool) -> String) -> Vec<(PathBuf, String)> {
        let mut found = Vec::new();
        for line in self.membership.lines() {
            let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            if controllers.is_empty() || controllers.split(',').any(|name| name == controller) {
                let (mount, file) = (self.root.join(controllers), file(controllers.is_empty()));
                let paths =
                    Path::new(group.trim_start_matches('/')).ancestors().map(|it| mount.join(it).join(&file));
                found
                    .extend(paths.filter_map(|path| fs::read_to_string(&path).ok().map(|text| (path, text))));
            }
        }
        found
    }

    /// `resource` is `memory`, or `hugetlb.2MB` and the like.
    pub(super) fn limit(&self, resource: &str) -> Option<Limit> {
        let controller = resource.split('.').next()?;
        let file = |unified| format!("{resource}.{}", if unified { "max" } else { "limit_in_bytes" });
        let limits = self.read(controller, file).into_iter();
        limits
            .filter_map(|(file, text)| Some(Limit { bytes: text.trim().parse().ok()?, file }))
            .filter(|limit| limit.bytes < UNLIMITED)
            .min_by_key(|limit| limit.bytes)
    }
}

pub(super) fn check() -> Finding {
    let groups = Groups::own();
    let mut limits = Vec::new();
    for resource in ["memory", "hugetlb.2MB", "hugetlb.1GB"] {
        limits.extend(groups.limit(resource).map(|it| format!("{}: {}", it.file.display(), Size(it.bytes))));
    }
    for (file, text) in groups.read("rdma", |_| "rdma.max".into()) {
        let limited = text.lines().filter(|line| !line.trim_end().ends_with("hca_handle=max hca_object=max"));
        limits.extend(limited.map(|line| format!("{}: {}", file.display(), line.trim_end())));
    }
    let summary = if limits.is_empty() {
        "no limit on memory, huge pages or RDMA objects"
    } else {
        "these limits apply:"
    };
    limits.into_iter().fold(Finding::new("cgroup", Status::Ok, summary), Finding::detail)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory_limit(membership: &str, files: &[(&str, &str)]) -> Option<usize> {
        let root = temp_dir::TempDir::new().unwrap();
        for (file, text) in files {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), text).unwrap();
        }
        Groups { root: root.path().into(), membership: membership.into() }.limit("memory").map(|it| it.bytes)
    }

    #[test]
    fn the_lowest_limit_above_us_binds_in_either_version() {
        let job = [("job/memory.max", "100\n"), ("job/a:b/memory.max", "200\n"), ("job/c/memory.max", "1\n")];
        assert_eq!(memory_limit("0::/job/a:b\n", &job), Some(100));
        assert_eq!(memory_limit("0::/job\n", &[("job/memory.max", "max\n")]), None);
        let container =
            |text| memory_limit("5:cpu:/x\n4:memory:/docker/1\n", &[("memory/memory.limit_in_bytes", text)]);
        assert_eq!(container("300\n"), Some(300));
        assert_eq!(container("9223372036854771712\n"), None);
    }
}
