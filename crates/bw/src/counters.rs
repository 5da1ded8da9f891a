//! The device's own counters: evidence, which no bug of ours can fake, that the data went through it.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fs, thread};

use rdma_heap::survey::Route;

use crate::message::{Change, Text};

/// As many as fit in one message. A healthy device moves about a dozen.
const MOST_CHANGES: usize = 100;

pub(crate) struct Counters(BTreeMap<Text, u64>);

impl Counters {
    pub(crate) fn read(route: &Route) -> Self {
        // The kernel answers from a cache for `lifespan`, which is 10 ms unless someone has changed it.
        thread::sleep(Duration::from_millis(15));
        let port = format!("/sys/class/infiniband/{}/ports/{}", route.nic.name, route.port.number);
        let folders = ["counters", "hw_counters"].map(|folder| fs::read_dir(format!("{port}/{folder}")));
        let counter = |file: fs::DirEntry| {
            Some((
                file.file_name().to_str()?.into(),
                fs::read_to_string(file.path()).ok()?.trim().parse().ok()?,
            ))
        };
        Self(folders.into_iter().flatten().flatten().flatten().filter_map(counter).collect())
    }

    /// Those that have moved since.
    pub(crate) fn changes(self, route: &Route) -> Vec<Change> {
        let now = Self::read(route).0;
        let change = |(name, before)| Some(Change { after: *now.get(&name)?, name, before });
        self.0.into_iter().filter_map(change).filter(|it| it.before != it.after).take(MOST_CHANGES).collect()
    }
}
