//! What the kernel will let this process have.
//!
//! `rustix` takes it that `getrlimit` and `sysinfo` cannot fail, but a sandbox may refuse them.

use std::mem::MaybeUninit;

use rustix::thread::{CapabilitySet, capabilities};

use super::file;

/// A resource limit in bytes. `usize::MAX` is unlimited.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit {
    pub(crate) soft: usize,
    pub(crate) hard: usize,
}

fn limit(resource: i32) -> Limit {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: writes one `rlimit`.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    Limit { soft: limit.rlim_cur as usize, hard: limit.rlim_max as usize }
}

/// Lets a test that pins nothing have the same heap whoever runs it. Set it before the heap starts.
#[cfg(test)]
pub(crate) static IGNORES_MEMLOCK: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

/// The limit on pinned memory, if one binds this process.
pub(crate) fn memlock() -> Option<Limit> {
    #[cfg(test)]
    if IGNORES_MEMLOCK.load(std::sync::atomic::Ordering::Relaxed) {
        return None;
    }
    Some(limit(libc::RLIMIT_MEMLOCK as i32))
        .filter(|limit| limit.soft != usize::MAX && !may_lock_any_amount())
}

/// The largest file that this process may make. Asking for more would raise `SIGXFSZ`.
pub(crate) fn file_size() -> usize {
    limit(libc::RLIMIT_FSIZE as i32).soft
}

/// The most addresses that this process may have.
pub(crate) fn addresses() -> usize {
    limit(libc::RLIMIT_AS as i32).soft
}

/// Whether this process has `CAP_IPC_LOCK` in the first user namespace, which alone lifts the memlock limit.
fn may_lock_any_amount() -> bool {
    const FIRST_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
    let namespace =
        || rustix::fs::stat(c"/proc/self/ns/user").map_or(FIRST_USER_NAMESPACE, |link| link.st_ino);
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && namespace() == FIRST_USER_NAMESPACE
}

/// The kernel's count of this process's pinned bytes.
pub(crate) fn pinned() -> Option<usize> {
    file::find_line(c"/proc/self/status", |line| file::kilobytes(line, "VmPin:"))
}

/// The machine's memory, in bytes.
pub(crate) fn ram() -> usize {
    let mut info = MaybeUninit::<libc::sysinfo>::zeroed();
    // SAFETY: writes one `sysinfo`, which is integers, and so is valid even if left zero.
    let info = unsafe {
        libc::sysinfo(info.as_mut_ptr());
        info.assume_init()
    };
    (info.totalram as usize).saturating_mul(info.mem_unit as usize)
}

/// The CPUs that this thread may run on.
pub(crate) fn cpus() -> usize {
    super::numa::Binding::current().cpus().max(1)
}
