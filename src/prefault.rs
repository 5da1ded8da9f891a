//! Readying pages before a device pins them, after which they cannot be improved, and knowing first that they will fit.
//!
//! The kernel does not refuse a page that it cannot find: it kills a process. So a large range is measured against the
//! machine and the cgroup before any of it is touched.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Error, ErrorKind};
use crate::os::memory::{self, Advice};
use crate::os::{Errno, file, limits, numa, pages};
use crate::settings::Pages;
use crate::size::{MIB, Size};
use crate::space::GRAIN;
use crate::watch::usage;

/// What one thread faults in at a time. A range of fewer than four is not worth a second thread.
const SHARE: usize = 64 * MIB;

/// About as many as it takes to use up two sockets' bandwidth in zeroing pages.
const MOST_THREADS: usize = 32;

/// Page tables, and a device's list of pages, each take 8 bytes for a page of 4 KiB.
const BYTES_PER_BYTE_OF_TABLES: usize = 256;

/// Refuses to touch more than the machine and this process's cgroups have left.
pub(crate) fn check_room(bytes: usize) -> Result<(), Error> {
    let needed = bytes.saturating_add(bytes / BYTES_PER_BYTE_OF_TABLES);
    let available = file::find_line(c"/proc/meminfo", |line| file::kilobytes(line, "MemAvailable:"));
    let shortage = match (available, usage::tightest_group()) {
        (Some(available), _) if available < needed => format!(
            "the machine has {} available, of {}. Ask for less, or stop what else uses its memory.",
            Size(available),
            Size(limits::ram())
        ),
        (_, Some(group)) if group.room < needed => format!(
            "this process's cgroup has {} left of its limit of {}. Ask for less, or raise its memory.max (the \
             container's or the job's memory limit).",
            Size(group.room),
            Size(group.limit)
        ),
        _ => return Ok(()),
    };
    Err(Error::new(
        ErrorKind::OutOfMemory,
        format_args!("an arena needs {} of memory, but {shortage}", Size(bytes)),
    ))
}

/// As [`check_room`], for those pages of a mapped range that are not there yet.
pub(crate) fn check_room_for(range: Range<usize>) -> Result<(), Error> {
    check_room(range.len()).or_else(|_| check_room(range.len().saturating_sub(pages::present_bytes(range))))
}

/// Faults a range of the heap in, for a device that is about to pin it. Failures are left for the device to meet, and
/// for the count of huge bytes to show.
pub(crate) fn prepare(range: Range<usize>, pages: Pages) {
    _ = touch(range, pages, &[], &|_| ());
}

/// Faults a range of the heap in, on several threads if it is large. They run on `nodes`, if there are any. Only the
/// calling thread tells `progress` how many bytes are done.
pub(crate) fn touch(
    range: Range<usize>,
    pages: Pages,
    nodes: &[u32],
    progress: &dyn Fn(usize),
) -> Result<(), Errno> {
    // Relaxed: the counters only deal out shares and add them up.
    let (next, done, failure) = (AtomicUsize::new(range.start), AtomicUsize::new(0), OnceLock::new());
    let work = |progress: &dyn Fn(usize)| {
        let starts = std::iter::repeat_with(|| next.fetch_add(SHARE, Relaxed));
        for start in starts.take_while(|&start| start < range.end && failure.get().is_none()) {
            let end = range.end.min(start + SHARE);
            // The kernel holds up every `mmap` for the length of one call, and with it the heap's growth.
            match (start..end).step_by(GRAIN).try_for_each(|at| touch_grain(at..end.min(at + GRAIN), pages)) {
                Ok(()) => progress(done.fetch_add(end - start, Relaxed) + end - start),
                Err(errno) => _ = failure.set(errno),
            }
        }
    };
    std::thread::scope(|scope| {
        let mut nodes = nodes.iter().copied().cycle();
        for _ in 1..(range.len() / SHARE / 2).min(limits::cpus()).min(MOST_THREADS) {
            let node = nodes.next();
            // The threads that do start share out the work of any that do not.
            _ = std::thread::Builder::new().name("rdma-heap-fault".into()).spawn_scoped(scope, move || {
                node.into_iter().for_each(numa::run_on);
                work(&|_| ());
            });
        }
        let _stop = StopOnDrop(&next, range.end);
        work(progress);
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Deals out no more shares, so that a report of progress can call the work off by unwinding.
struct StopOnDrop<'a>(&'a AtomicUsize, usize);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(self.1, Relaxed);
    }
}

/// Makes huge what the kernel would give as base pages: it picks one page size for a registration, so a single small
/// page would slow all of it. Collapsing needs one page to be there, and copies as many as are.
fn touch_grain(grain: Range<usize>, pages: Pages) -> Result<(), Errno> {
    if pages == Pages::Transparent {
        memory::populate(grain.start..grain.start + 1)?;
        _ = memory::advise(grain.clone(), Advice::Collapse);
    }
    memory::populate(grain)
}
