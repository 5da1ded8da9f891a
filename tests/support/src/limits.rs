//! Taking resources and rights from this process. These make only system calls, so they suit
//! [`Fresh::before`](crate::Fresh::before).

use crate::MIB;

/// The ID of an ordinary user, and of its group.
pub const NOBODY: u32 = 65534;

/// As under `ulimit -v`.
pub fn limit_addresses(bytes: usize) {
    set_limit(libc::RLIMIT_AS as _, bytes);
}

/// As under `ulimit -v 524288`.
pub fn with_512_mib_of_addresses() {
    limit_addresses(512 * MIB);
}

pub(crate) fn forbid_core_files() {
    set_limit(libc::RLIMIT_CORE as _, 0);
}

/// As under `ulimit -l`. Root is exempt from it.
pub(crate) fn limit_memlock(bytes: usize) {
    set_limit(libc::RLIMIT_MEMLOCK as _, bytes);
}

/// Ends root's exemption from the memlock limit at the next `exec`. For any other user it does nothing.
pub(crate) fn drop_memlock_exemption() {
    const CAP_IPC_LOCK: usize = 14;
    // SAFETY: takes no pointer.
    unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK) };
}

/// Turns root into an ordinary user.
pub(crate) fn become_nobody() {
    // SAFETY: the list of groups is empty, so it is not read. The other calls take no pointer.
    let status =
        unsafe { libc::setgroups(0, std::ptr::null()) | libc::setgid(NOBODY) | libc::setuid(NOBODY) };
    assert_eq!(status, 0);
}

fn set_limit(resource: libc::c_int, bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as u64, rlim_max: bytes as u64 };
    // SAFETY: reads one `rlimit`.
    assert_eq!(unsafe { libc::setrlimit(resource as _, &limit) }, 0);
}
