//! The functions of libibverbs that we call, and what its release and the kernel's mean for `fork`.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::ffi::{self, Context, Device, DeviceAttr, GidEntry, Mr, Pd, PortAttr, Qp, QpAttr, QpInitAttr};
use crate::device::loader::Loader;
use crate::error::Error;
use crate::os::{kernel, mappings};

const FILE: &CStr = c"libibverbs.so.1";

pub(crate) struct Library {
    pub(super) get_device_list: unsafe extern "C" fn(*mut c_int) -> *mut *mut Device,
    pub(super) free_device_list: unsafe extern "C" fn(*mut *mut Device),
    pub(super) open_device: unsafe extern "C" fn(*mut Device) -> *mut Context,
    pub(super) close_device: unsafe extern "C" fn(*mut Context) -> c_int,
    pub(super) query_device: unsafe extern "C" fn(*mut Context, *mut DeviceAttr) -> c_int,
    pub(super) query_port: unsafe extern "C" fn(*mut Context, u8, *mut PortAttr) -> c_int,
    pub(super) alloc_pd: unsafe extern "C" fn(*mut Context) -> *mut Pd,
    pub(super) dealloc_pd: unsafe extern "C" fn(*mut Pd) -> c_int,
    pub(super) reg_mr: unsafe extern "C" fn(*mut Pd, *mut c_void, usize, c_uint) -> *mut Mr,
    pub(super) dereg_mr: unsafe extern "C" fn(*mut Mr) -> c_int,
    // Older releases lack the rest.
    pub(super) reg_mr_iova2:
        Option<unsafe extern "C" fn(*mut Pd, *mut c_void, usize, u64, c_uint) -> *mut Mr>,
    pub(super) reg_dmabuf_mr:
        Option<unsafe extern "C" fn(*mut Pd, u64, usize, u64, c_int, c_uint) -> *mut Mr>,
    pub(super) query_gid_table:
        Option<unsafe extern "C" fn(*mut Context, *mut GidEntry, usize, u32, usize) -> isize>,
    pub(super) query_pkey: Option<unsafe extern "C" fn(*mut Context, u8, c_int, *mut u16) -> c_int>,
    is_fork_initialized: Option<extern "C" fn() -> c_int>,
    /// What each registration calls first, and each deregistration last.
    hide_and_show: Option<(RangeCall, RangeCall)>,
    /// Only memory windows need these, so their lack is an error only then.
    pub(super) queues: Result<QueueCalls, Error>,
}

type RangeCall = unsafe extern "C" fn(*mut c_void, usize) -> c_int;

pub(super) struct QueueCalls {
    pub(super) create_cq:
        unsafe extern "C" fn(*mut Context, c_int, *mut c_void, *mut c_void, c_int) -> *mut c_void,
    pub(super) destroy_cq: unsafe extern "C" fn(*mut c_void) -> c_int,
    pub(super) create_qp: unsafe extern "C" fn(*mut Pd, *mut QpInitAttr) -> *mut Qp,
    pub(super) modify_qp: unsafe extern "C" fn(*mut Qp, *mut QpAttr, c_int) -> c_int,
    pub(super) destroy_qp: unsafe extern "C" fn(*mut Qp) -> c_int,
}

impl QueueCalls {
    fn load(loader: &Loader) -> Result<Self, Error> {
        // SAFETY: each field has the type that verbs.h gives the function of that name.
        unsafe {
            Ok(Self {
                create_cq: loader.function(c"ibv_create_cq")?,
                destroy_cq: loader.function(c"ibv_destroy_cq")?,
                create_qp: loader.function(c"ibv_create_qp")?,
                modify_qp: loader.function(c"ibv_modify_qp")?,
                destroy_qp: loader.function(c"ibv_destroy_qp")?,
            })
        }
    }
}

impl Library {
    /// The library, which the first call loads. A failure is not remembered: the library may be installed while the
    /// program runs.
    pub(crate) fn get() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        match LOADED.get() {
            Some(library) => Ok(library),
            None => {
                let library = Self::load()?;
                Ok(LOADED.get_or_init(|| library))
            }
        }
    }

    /// Whether anything in the process has loaded it.
    pub(crate) fn is_loaded() -> bool {
        Loader::is_loaded(FILE)
    }

    fn load() -> Result<Self, Error> {
        let install = "Install it: `apt install libibverbs1 ibverbs-providers` or `dnf install libibverbs`";
        let loader = Loader::open(FILE, "libibverbs", install)?;
        // SAFETY: each field has the type that verbs.h gives the function of that name.
        unsafe {
            Ok(Self {
                get_device_list: loader.function(c"ibv_get_device_list")?,
                free_device_list: loader.function(c"ibv_free_device_list")?,
                open_device: loader.function(c"ibv_open_device")?,
                close_device: loader.function(c"ibv_close_device")?,
                query_device: loader.function(c"ibv_query_device")?,
                query_port: loader.function(c"ibv_query_port")?,
                alloc_pd: loader.function(c"ibv_alloc_pd")?,
                dealloc_pd: loader.function(c"ibv_dealloc_pd")?,
                reg_mr: loader.function(c"ibv_reg_mr")?,
                dereg_mr: loader.function(c"ibv_dereg_mr")?,
                reg_mr_iova2: loader.function(c"ibv_reg_mr_iova2").ok(),
                reg_dmabuf_mr: loader.function(c"ibv_reg_dmabuf_mr").ok(),
                query_gid_table: loader.function(c"_ibv_query_gid_table").ok(),
                is_fork_initialized: loader.function(c"ibv_is_fork_initialized").ok(),
                query_pkey: loader.function(c"ibv_query_pkey").ok(),
                hide_and_show: (loader.function(c"ibv_dontfork_range").ok())
                    .zip(loader.function(c"ibv_dofork_range").ok()),
                queues: QueueCalls::load(&loader),
            })
        }
    }

    /// The file that the loader chose.
    pub(super) fn path(&self) -> Option<String> {
        let mut found = std::mem::MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: on success, which is not zero, `found` is filled in and names a loaded file.
        unsafe {
            (libc::dladdr(self.reg_mr as *const c_void, found.as_mut_ptr()) != 0)
                .then(|| CStr::from_ptr(found.assume_init().dli_fname).to_string_lossy().into_owned())
        }
    }

    /// Whether `ibv_fork_init` is in force. The library will not say so on a kernel that has no need of it, so this
    /// tries it on a page. Like a registration, that makes any later `ibv_fork_init` fail.
    pub(crate) fn hides_from_children(&self) -> bool {
        let (Some((hide, show)), Ok(mut page)) = (self.hide_and_show, memmap2::MmapMut::map_anon(1)) else {
            return false;
        };
        let (start, mut hides) = (page.as_mut_ptr(), false);
        // SAFETY: they change no byte, and the second undoes the first while the page is still ours.
        unsafe {
            if hide(start.cast(), 1) == 0 {
                mappings::for_each_part(&(start.addr()..start.addr() + 1), |_, is_hidden| hides = is_hidden);
                show(start.cast(), 1);
            }
        }
        hides
    }
}

/// Whether a forked child gets its own copy of pinned pages at once. If not, the parent's next write gets the copy, and
/// the device keeps the child's page.
///
/// Linux has copied pinned pages since 5.9, and pinned hugetlb pages since 5.12. An older release may have had that
/// backported, as RHEL 8's 4.18 has, and libibverbs asks the kernel.
pub(crate) fn kernel_copies_on_fork() -> bool {
    static ANSWER: OnceLock<bool> = OnceLock::new();
    let ask = || Library::get().ok()?.is_fork_initialized.map(|status| status());
    *ANSWER.get_or_init(|| kernel::at_least(5, 12) || ask() == Some(ffi::IBV_FORK_UNNEEDED))
}
