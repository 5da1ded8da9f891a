//! An open device, and the questions that we ask of it.
//!
//! The kernel's objects behind it are shared with a forked child, so only the process that opened it
//! closes it.

use std::ffi::{CStr, c_int};
use std::mem::offset_of;
use std::{io, ptr};

use super::library::Library;
use super::{ffi, refused};
use crate::device::Limits;
use crate::device::padded::{Padded, SPARE};
use crate::error::{Error, ErrorKind};
use crate::os::fork::Process;

/// Soft-RoCE's `vendor_id`.
const SOFT_ROCE: u32 = 0xff_ffff;
/// Soft-RoCE states no limit. But recent kernels keep 16 bytes for each of a registration's pages in one allocation, which
/// can be at most 4 MiB, and report a longer registration as `ENOMEM`.
const SOFT_ROCE_MAX_LEN: usize = 1 << 30;

pub(super) struct Context {
    pub(super) library: &'static Library,
    pub(super) raw: *mut ffi::Context,
    pub(super) name: String,
    /// `None` if the context is the caller's.
    opened_by: Option<Process>,
}

// SAFETY: libibverbs lets any thread use or close a context.
unsafe impl Send for Context {}
// SAFETY: a shared `Context` only makes calls of libibverbs, which locks for itself.
unsafe impl Sync for Context {}

/// A device's name, such as `mlx5_0`.
///
/// # Safety
/// `device` is alive.
pub(super) unsafe fn name_of(device: *const ffi::Device) -> String {
    // SAFETY: the library terminates the name.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }.to_string_lossy().into_owned()
}

/// Reads the status of a call that returns its `errno`, or in some providers -1 with `errno` set.
pub(crate) fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(status.saturating_abs())),
    }
}

/// Reads the result of a call that returns null with `errno` set.
pub(super) fn check_pointer<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

impl Context {
    /// Opens a device, which is closed when the result is dropped.
    ///
    /// # Safety
    /// `device` is from a list that is still alive.
    pub(super) unsafe fn open(library: &'static Library, device: *mut ffi::Device) -> io::Result<Self> {
        // SAFETY: `ibv_open_device` needs a live device, and its list keeps it so.
        let raw = check_pointer(unsafe { (library.open_device)(device) })?;
        // SAFETY: the context has just been opened, and only the result's `drop` closes it.
        let mut context = unsafe { Self::borrow(library, raw) };
        context.opened_by = Some(Process::current());
        Ok(context)
    }

    /// Uses a context that someone else will close.
    ///
    /// # Safety
    /// `raw` stays open while the result is used.
    pub(super) unsafe fn borrow(library: &'static Library, raw: *mut ffi::Context) -> Self {
        // SAFETY: an open context keeps its device alive.
        Self { library, raw, name: unsafe { name_of((*raw).device) }, opened_by: None }
    }

    /// Opens the same device again. The two contexts share no objects and no events.
    pub(super) fn reopen(&self) -> io::Result<Self> {
        // SAFETY: an open context keeps its device alive, as a list does.
        unsafe { Self::open(self.library, (*self.raw).device) }
    }

    fn attributes(&self) -> Result<ffi::DeviceAttr, Error> {
        let mut attributes = Padded::new(ffi::DeviceAttr::default());
        // SAFETY: the context is open, and the call writes one `ibv_device_attr`.
        check(unsafe { (self.library.query_device)(self.raw, attributes.as_mut_ptr()) })
            .map_err(|error| refused(&self.name, "describe itself", &error))?;
        Ok(attributes.value)
    }

    pub(super) fn limits(&self) -> Result<Limits, Error> {
        let attributes = self.attributes()?;
        // A driver that leaves a limit at zero has not stated one.
        let stated = |limit: usize| if limit == 0 { usize::MAX } else { limit };
        let max_len = stated(attributes.max_mr_size as usize);
        Ok(Limits {
            max_len: if attributes.vendor_id == SOFT_ROCE { max_len.min(SOFT_ROCE_MAX_LEN) } else { max_len },
            max_registrations: stated(attributes.max_mr.max(0) as usize),
            ..Limits::new()
        })
    }

    pub(super) fn is_iwarp(&self) -> bool {
        // SAFETY: an open context keeps its device alive.
        unsafe { (*(*self.raw).device).transport_type == ffi::IBV_TRANSPORT_IWARP }
    }

    /// Whether the device has on-demand paging. It asks as `ibv_query_device_ex` does, which is inline in the header
    /// and so cannot be looked up.
    pub(super) fn pages_on_demand(&self) -> bool {
        // SAFETY: the context is open.
        if unsafe { (*self.raw).abi_compat } != usize::MAX {
            return false;
        }
        let extended = self.raw.wrapping_byte_sub(offset_of!(ffi::ExtendedContext, context));
        let extended = extended.cast::<ffi::ExtendedContext>();
        let mut attributes = Padded::new(ffi::DeviceAttrEx::default());
        // SAFETY: an extended context is preceded by its size, which says how far back its table of
        // functions reaches. The function writes at most its own `ibv_device_attr_ex`, which fits the padding.
        let answered = unsafe {
            (*extended).sz >= size_of::<ffi::ExtendedContext>()
                && (*extended).query_device_ex.is_some_and(|query| {
                    query(self.raw, ptr::null(), attributes.as_mut_ptr(), size_of::<ffi::DeviceAttrEx>()) == 0
                })
        };
        answered && attributes.value.general_caps & ffi::IBV_ODP_SUPPORT != 0
    }

    /// Each port, with its number.
    pub(super) fn ports(&self) -> Result<Vec<(u8, ffi::PortAttr)>, Error> {
        let query = |number| {
            let mut port = Padded::new(ffi::PortAttr::default());
            // SAFETY: the context is open, and the call writes at most one `ibv_port_attr`.
            check(unsafe { (self.library.query_port)(self.raw, number, port.as_mut_ptr()) })
                .map_err(|error| refused(&self.name, "describe a port", &error))?;
            Ok((number, port.value))
        };
        (1..=self.attributes()?.phys_port_cnt).map(query).collect()
    }

    /// The number of the first port that is up.
    pub(super) fn active_port(&self) -> Result<u8, Error> {
        let ports = self.ports()?;
        if let Some((number, _)) = ports.iter().find(|(_, port)| is_active(port)) {
            return Ok(*number);
        }
        let states: Vec<_> =
            ports.iter().map(|(number, port)| format!("port {number} is {}", state(port))).collect();
        let fix = if ports.iter().any(|(_, port)| port.link_layer == ffi::IBV_LINK_LAYER_ETHERNET) {
            "Check the cable, and bring up the interface that `rdma link` shows for it: `ip link set NAME up`"
        } else {
            "Check the cable, and that a subnet manager such as opensm runs on the fabric"
        };
        let message = format_args!("no port of {} is up ({}). {fix}", self.name, states.join(", "));
        Err(Error::new(ErrorKind::PortDown, message))
    }

    /// The first index of a port's partition table at which it is a full member. A port with no table has only 0.
    pub(super) fn full_membership(&self, number: u8, port: &ffi::PortAttr) -> Option<u16> {
        const FULL_MEMBER: u16 = 0x8000;
        let Some(query) = self.library.query_pkey.filter(|_| port.pkey_tbl_len > 1) else { return Some(0) };
        (0..port.pkey_tbl_len).find(|&index| {
            let mut key = 0;
            // SAFETY: the context is open, and the call writes one key.
            let status = unsafe { query(self.raw, number, index.into(), &mut key) };
            // The other bits name the partition, and are zero in a place that is not in use.
            status == 0 && u16::from_be(key) > FULL_MEMBER
        })
    }

    /// The entries in use in every port's GID table, which together have `capacity` places.
    pub(super) fn gids(&self, capacity: usize) -> Result<Vec<ffi::GidEntry>, Error> {
        let query = self.library.query_gid_table.ok_or(Error::fixed(
            ErrorKind::Unsupported,
            "this libibverbs is too old to list GIDs with their types; install rdma-core 32 or later",
        ))?;
        let (capacity, size) = (capacity.max(1), size_of::<ffi::GidEntry>());
        let mut entries = vec![ffi::GidEntry::default(); capacity + SPARE / size];
        // SAFETY: the context is open, and the entries are at least as many and as large as we say.
        let len = unsafe { query(self.raw, entries.as_mut_ptr(), capacity, 0, size) };
        check(len.min(0) as c_int).map_err(|error| refused(&self.name, "list its GIDs", &error))?;
        entries.truncate(len as usize);
        Ok(entries)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.opened_by.is_some_and(Process::is_current) {
            // SAFETY: we opened it, and whatever we made in it has gone.
            unsafe { (self.library.close_device)(self.raw) };
        }
    }
}

/// Whether a port is up. The one state beyond `ACTIVE` is an active port that is riding out a fault.
pub(super) fn is_active(port: &ffi::PortAttr) -> bool {
    port.state >= ffi::IBV_PORT_ACTIVE
}

pub(super) fn state(port: &ffi::PortAttr) -> &'static str {
    match port.state {
        ffi::IBV_PORT_ACTIVE.. => "active",
        ffi::IBV_PORT_ARMED => "armed",
        ffi::IBV_PORT_INIT => "initializing",
        _ => "down",
    }
}
