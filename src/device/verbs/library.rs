//! The functions of libibverbs that we call, and what its release and the kernel's mean for `fork`.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::ffi::{self, Context, Device, DeviceAttr, GidEntry, Mr, Pd, PortAttr, Qp, QpAttr, QpInitAttr};
use crate::device::loader::Loader;
use crate::error::Error;

pub(super) struct Library {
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
    pub(super) query_gid_table:
        Option<unsafe extern "C" fn(*mut Context, *mut GidEntry, usize, u32, usize) -> isize>,
    is_fork_initialized: Option<extern "C" fn() -> c_int>,
    /// Only memory windows need these, so their lack is an error only then.
    pub(super) queues: Result<QueueCalls, Error>,
}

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
    pub(super) fn get() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Library> = OnceLock::new();
        match LOADED.get() {
            Some(library) => Ok(library),
            None => {
                let library = Self::load()?;
                Ok(LOADED.get_or_init(|| library))
            }
        }
    }

    fn load() -> Result<Self, Error> {
        let install = "Install it: `apt install libibverbs1 ibverbs-providers` or `dnf install libibverbs`";
        let loader = Loader::open(c"libibverbs.so.1", "libibverbs", install)?;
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
                query_gid_table: loader.function(c"_ibv_query_gid_table").ok(),
                is_fork_initialized: loader.function(c"ibv_is_fork_initialized").ok(),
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

    /// Whether a child gets its own copy of pinned pages at once, which leaves the parent's pages
    /// under the parent's registrations.
    pub(super) fn kernel_copies_on_fork(&self) -> bool {
        // The library knows of backports. The release covers a library too old to ask: Linux has copied
        // pinned pages since 5.9, and pinned hugetlb pages since 5.12.
        self.is_fork_initialized.is_some_and(|status| status() == ffi::IBV_FORK_UNNEEDED)
            || crate::os::kernel::copies_pinned_pages_on_fork()
    }
}
