//! The key behind a grant: a window on the heap's registration, or else a registration of its own.
//!
//! Either way it opens exactly the granted bytes, and ending it disturbs no other key.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use crate::attach::{Asker, Attachment};
use crate::device::{Access, Device};
use crate::error::{Error, ErrorKind};
use crate::global::Global;
use crate::os::fork::NoFork;
use crate::os::{Essential, notice};
use crate::pool::Purpose;
use crate::registrar::{Registration, exact};
use crate::size::Size;

/// How often a registration is tried again because something idle went, while other threads take the room.
const RETRIES: usize = 3;

/// What lets peers in. Its owner [closes](Self::close) it.
pub(super) enum Opening<D: Device> {
    Closed,
    Window(D::Key, D::Registration),
    Registration(Registration<D>),
    /// The device has refused to close a window that was not wanted, so the memory is open for good.
    Stuck(Error),
}

// SAFETY: a device's registration, the only part that may not be `Sync`, is reached only through `&mut self`.
unsafe impl<D: Device> Sync for Opening<D> {}

impl<D: Device> Opening<D> {
    /// Gives peers `access` to the memory: by a window if it can, and else by a registration.
    ///
    /// # Safety
    /// The memory keeps its pages, and if it is the heap's its block, until `close` succeeds. The caller keeps
    /// `nic` as long, and may give `access` to the memory.
    pub(super) unsafe fn new(
        nic: &Attachment<D>,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> Result<(D::Key, Self), Error> {
        let start = memory.addr().get();
        let range = start..start + memory.len();
        if range.is_empty() {
            return Ok((D::Key::default(), Self::Closed));
        }
        if nic.registrar().limits.has_windows
            && has_lasting_keys(start)
            // SAFETY: the caller keeps the block and the attachment, and may give the rights.
            && let Some((key, window)) = unsafe { open_window(nic, memory, access) }
        {
            let mut opening = Self::Window(key, window);
            if !nic.registrar().was_revoked(&key) {
                return Ok((key, opening));
            }
            if let Err(refusal) = opening.close(nic, range.len()) {
                return Ok((key, Self::Stuck(refusal)));
            }
        }
        // SAFETY: the range is not empty, and the caller keeps it mapped until `close` and may give the rights.
        let registration = exact::register(&range, access, || unsafe { register(nic, &range, access) })?;
        Ok((registration.key, Self::Registration(registration)))
    }

    /// Ends the key. After an error, peers may still have access. In a forked child it leaves the
    /// parent's key alone.
    pub(super) fn close(&mut self, nic: &Attachment<D>, len: usize) -> Result<(), Error> {
        let (key, window) = match std::mem::replace(self, Self::Closed) {
            Self::Closed => return Ok(()),
            Self::Registration(mut registration) => return registration.end(),
            Self::Stuck(refusal) => return Err(refusal),
            Self::Window(key, window) => (key, window),
        };
        let _essential = Essential::begin();
        let _no_fork = NoFork::new();
        let registrar = nic.registrar();
        if registrar.check_process().is_err() {
            std::mem::forget(window);
            return Ok(());
        }
        registrar.revoke_window_key(&key);
        // SAFETY: the window came from this device, and `self` no longer has it, so it is closed only once.
        if let Err(error) = unsafe { registrar.device().deregister(window) } {
            let text =
                format_args!("{} refused to close a window on {}: {error}.", registrar.name, Size(len));
            let error = Error::new(ErrorKind::Device, text).with_errno(error.raw_os_error());
            _ = registrar.left_open.set(error.clone());
            return Err(error);
        }
        registrar.open_to_peers.fetch_sub(1, Relaxed);
        Ok(())
    }
}

/// Whether the address is the heap's, and its registration lasts as long as its block. An exposed arena's may be
/// ended sooner, which an open window would prevent.
fn has_lasting_keys(address: usize) -> bool {
    let zone = Global::get().and_then(|global| global.tables.lock_zone_at(address));
    zone.is_some_and(|zone| matches!(zone.policy.purpose, Purpose::Local | Purpose::Placed))
}

/// Opens a window on the heap's registration of the memory, if there can be both.
///
/// # Safety
/// As for [`Opening::new`].
unsafe fn open_window<D: Device>(
    nic: &Attachment<D>,
    memory: NonNull<[u8]>,
    access: Access,
) -> Option<(D::Key, D::Registration)> {
    let _essential = Essential::begin();
    let _no_fork = NoFork::new();
    let registrar = nic.registrar();
    // Like the cache, we can register just these bytes instead, so a tight memlock limit is left room for that.
    // SAFETY: the memory is a slice, so it does not wrap, and its block stays live until the window is closed.
    let key = unsafe { nic.key(memory.addr().get(), memory.len(), Asker::Cache) }.ok()?;
    // SAFETY: the heap's key covers the bytes for as long as the block and the attachment live.
    match unsafe { registrar.device().open_window(key, memory, access) } {
        Ok(opened) => {
            registrar.open_to_peers.fetch_add(1, Relaxed);
            Some(opened)
        }
        Err(error) => {
            let (name, size) = (&registrar.name, Size(memory.len()));
            notice::once!(
                Other,
                "{name} gave no memory window on {size} ({error}), so that grant is registered"
            );
            None
        }
    }
}

/// Registers exactly this range, and ends idle registrations if the device is short of room.
///
/// # Safety
/// As for [`Device::register`].
unsafe fn register<D: Device>(
    nic: &Attachment<D>,
    range: &Range<usize>,
    access: Access,
) -> Result<Registration<D>, Error> {
    let mut retries = RETRIES;
    loop {
        // SAFETY: the range is mapped and not empty, and the caller may give the rights.
        match unsafe { nic.registrar().register(range.clone(), access) } {
            Err(error) if error.is_shortage() && retries > 0 && nic.make_room() => retries -= 1,
            result => return result,
        }
    }
}
