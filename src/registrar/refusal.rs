//! Turning a device's refusal into the cause, the numbers and the fix.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use super::counters::{Counters, TOTALS};
use crate::device::{Access, Limits};
use crate::error::{Error, ErrorKind};
use crate::os::limits::{self, Limit};
use crate::pool::Purpose;
use crate::size::Size;
use crate::space::GRAIN;

/// Refuses a registration of `len` bytes that the device has said it cannot take.
pub(super) fn check_limits(
    name: &str,
    limits: Limits,
    counters: &Counters,
    len: usize,
    in_heap: bool,
) -> Result<(), Error> {
    if len > limits.max_len {
        let fix = match in_heap {
            true => "Keep arenas' buffers within that. Locate a larger block a slice at a time.",
            false => "Register the buffer in parts.",
        };
        let (size, most) = (Size(len), limits.max_len);
        let text = format_args!(
            "{name} cannot register {size} ({len} bytes): it takes at most {} ({most} bytes) at once. {fix}",
            Size(most)
        );
        return Err(Error::new(ErrorKind::Unsupported, text));
    }
    if counters.live.load(Relaxed) >= limits.max_registrations {
        let text = format_args!(
            "{name} cannot register {}: it already has its most registrations, {}. Raise RDMA_HEAP_INITIAL, so \
             that the heap has fewer regions, or hold fewer foreign buffers.",
            Size(len),
            limits.max_registrations
        );
        return Err(Error::new(ErrorKind::Device, text).with_errno(Some(libc::ENOMEM)));
    }
    Ok(())
}

/// Refuses a registration to which the device would add rights for peers.
pub(crate) fn check_rights(name: &str, limits: Limits, access: Access) -> Result<(), Error> {
    let added = limits.added_rights;
    if !added.is_remote() || access.contains(added) {
        return Ok(());
    }
    let text = format_args!(
        "{name} gives peers {added:?} on all that it registers, and this memory is meant for {access:?} only. Attach \
         it lazily, and put what it needs in an arena that is exposed with those rights."
    );
    Err(Error::new(ErrorKind::Unsupported, text))
}

/// Refuses memory that ordinary blocks may share, on a device that takes only arenas'.
pub(crate) fn check_purpose(limits: Limits, purpose: Purpose) -> Result<(), Error> {
    const SHARED: &str = "a GPU pins only arenas' own memory, since pinning changes when other code's copies happen. \
        Take the buffer from an arena, or hold it in a `RegistrationCache` (`register_owned`, `adopt`). With \
        RDMA_HEAP_INITIAL or RDMA_HEAP_LIMIT set, a local arena must be built after the GPU was attached.";
    if limits.arenas_only && purpose == Purpose::Local {
        return Err(Error::fixed(ErrorKind::NotRegistered, SHARED));
    }
    Ok(())
}

/// The bytes that the process has pinned.
///
/// The kernel's count has other libraries' pins too, but misses those of a process that may pin any amount.
pub(crate) fn pinned() -> usize {
    limits::pinned().unwrap_or(0).max(TOTALS.bytes.now())
}

/// The memlock limit and the bytes pinned, if pinning `len` more would pass that limit.
pub(crate) fn over_memlock(len: usize) -> Option<(Limit, usize)> {
    let limit = limits::memlock()?;
    let pinned = limits::pinned().unwrap_or_else(|| TOTALS.bytes.now());
    // A range that is not aligned takes a page more at each end.
    let slack = if len.is_multiple_of(GRAIN) { 0 } else { 2 * crate::os::pages::base_size() };
    (pinned.saturating_add(len).saturating_add(slack) > limit.soft).then_some((limit, pinned))
}

/// The error for a device's refusal to register `len` bytes.
pub(super) fn explain(
    name: &str,
    limits: Limits,
    counters: &Counters,
    len: usize,
    error: &io::Error,
) -> Error {
    let (errno, size) = (error.raw_os_error(), Size(len));
    // A device may already have said it all.
    if let Some(ours) = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>()) {
        return ours.clone();
    }
    if matches!(errno, Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN))
        && limits.pins
        && let Some((limit, pinned)) = over_memlock(len)
    {
        let elsewhere = TOTALS.bytes.now().saturating_sub(counters.bytes.now());
        return memlock(name, len, pinned, limit, elsewhere).with_errno(errno);
    }
    let advice = match errno {
        Some(libc::ENOMEM) if limits::memlock().is_some() => {
            " The device or the machine is out of memory, or this user's other processes have used up `ulimit -l`."
        }
        Some(libc::ENOMEM) => {
            " The device or the machine is out of memory, or a cgroup's rdma.max is reached."
        }
        Some(libc::EFAULT) => " The memory must be mapped, and writable if the device is to write it.",
        Some(libc::EOPNOTSUPP | libc::EINVAL) => {
            " The device may not support these rights or options on this memory."
        }
        _ => "",
    };
    let kind = if errno == Some(libc::EOPNOTSUPP) { ErrorKind::Unsupported } else { ErrorKind::Device };
    Error::new(kind, format_args!("{name} refused to register {size}: {error}.{advice}")).with_errno(errno)
}

fn memlock(name: &str, len: usize, pinned: usize, limit: Limit, elsewhere: usize) -> Error {
    let hard = if limit.hard == usize::MAX { "unlimited".into() } else { Size(limit.hard).to_string() };
    let mut text = format!(
        "{name} cannot pin {}: {} pinned already, and the memlock limit is {} (hard limit: {hard}).",
        Size(len),
        Size(pinned),
        Size(limit.soft)
    );
    if elsewhere != 0 {
        text += &format!(
            " Each device counts the same memory again, and other devices hold {}.",
            Size(elsewhere)
        );
    }
    if limit.hard >= pinned.saturating_add(len) {
        text += "\n  shell:    ulimit -l hard   (needs no root)";
    } else {
        if limit.hard >= GRAIN {
            text += "\n  no root:  use less: smaller buffers, RDMA_HEAP_INITIAL and arenas' reserves. Or send \
                     through a `RegistrationCache` (in C, rdma_heap_register), which pins one value at a time";
        } else if len >= GRAIN {
            text += " No setting helps, since the heap pins 2 MiB at least.";
        }
        text += "\n  shell:    ulimit -l unlimited, after `* - memlock unlimited` in /etc/security/limits.conf and a new login";
    }
    text += "\n  systemd:  LimitMEMLOCK=infinity in the unit\
             \n  Docker:   --ulimit memlock=-1\
             \n  Slurm:    LimitMEMLOCK=infinity for slurmd, and PropagateResourceLimitsExcept=MEMLOCK in slurm.conf";
    Error::new(ErrorKind::Memlock, text)
}

pub(super) fn cannot_deregister(name: &str, len: usize, error: &io::Error) -> Error {
    let text = format_args!(
        "{name} refused to deregister {}: {error}. That memory stays pinned and is never released. End whatever \
         still uses it, such as a memory window, before freeing it.",
        Size(len)
    );
    Error::new(ErrorKind::Device, text).with_errno(error.raw_os_error())
}
