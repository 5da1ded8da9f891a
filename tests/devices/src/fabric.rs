//! Two libfabric domains in one process, and transfers between them. The guest's tests use this too.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, LazyLock};

use rdma_heap::libfabric::{Domain, Key};
use rdma_heap::{Descriptor, Error, Sink, Source};
use rdma_heap_test_support::Native;

// The declarations are private to the crate, so they are compiled again here.
#[path = "../../../src/device/libfabric/ffi.rs"]
#[allow(
    missing_docs,
    reason = "the crate's own declarations, for tests to check and to edit an fi_info with"
)]
pub mod ffi;

static C: LazyLock<Native> =
    LazyLock::new(|| Native::compile("fabric", include_str!("fabric.c"), &["-lfabric"]));

static PROVIDERS: LazyLock<Native> =
    LazyLock::new(|| Native::compile("providers", include_str!("providers.c"), &["-lfabric"]));

/// A provider that `providers.c` imitates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StandIn {
    /// With `FI_CXI_PROV_KEY_CACHE=0`.
    Cxi,
    /// As cxi is by default.
    CxiCachingKeys,
    /// With one link.
    Lnx,
}

/// The start of `struct side`.
#[repr(C)]
struct Raw {
    domain: *mut c_void,
    info: *mut ffi::Info,
}

#[repr(C)]
struct Segment(u64, usize, u64);

enum Operation {
    Send,
    Write,
    Read,
}

/// An open domain.
pub struct Side(*mut Raw);

// SAFETY: it was opened with FI_THREAD_SAFE, and only one test uses it.
unsafe impl Send for Side {}
// SAFETY: it was opened with FI_THREAD_SAFE, so the provider takes its own locks.
unsafe impl Sync for Side {}

impl Side {
    /// Opens `provider` at one of this machine's addresses, in exactly this `mr_mode` if it needs no more.
    pub fn open(provider: &str, address: &str, mr_mode: c_int) -> Arc<Self> {
        let [provider, address] = [provider, address].map(|text| CString::new(text).unwrap());
        // SAFETY: that is its type, and the strings are terminated.
        Arc::new(Self(unsafe {
            let open: unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> _ = C.symbol(c"side_open");
            open(provider.as_ptr(), address.as_ptr(), mr_mode)
        }))
    }

    /// Makes the domain keep another provider's rules, and take its name.
    pub fn imitating(self: Arc<Self>, provider: StandIn) -> Arc<Self> {
        // SAFETY: that is its type, and the side owns both.
        unsafe {
            let imitate: unsafe extern "C" fn(*mut c_void, *mut ffi::Info, c_int) =
                PROVIDERS.symbol(c"imitate");
            imitate((*self.0).domain, (*self.0).info, provider as c_int);
        }
        self.rename(if provider == StandIn::Lnx { "lnx" } else { "cxi" }, "cxi0");
        self
    }

    /// The regions that are open on a side that is [`imitating`](Self::imitating).
    pub fn open_regions(&self) -> c_int {
        // SAFETY: that is its type, and the domain is open.
        unsafe {
            PROVIDERS.symbol::<unsafe extern "C" fn(*mut c_void) -> c_int>(c"open_regions")((*self.0).domain)
        }
    }

    /// Changes the names in the `fi_info`.
    pub fn rename(&self, provider: &str, domain: &str) {
        let [provider, domain] = [provider, domain].map(|text| CString::new(text).unwrap());
        // SAFETY: that is its type, and the strings are terminated.
        unsafe {
            let rename: unsafe extern "C" fn(*mut Raw, *const c_char, *const c_char) =
                C.symbol(c"side_rename");
            rename(self.0, provider.as_ptr(), domain.as_ptr());
        }
    }

    /// Gives a device of this side's the endpoint that its transfers use from now on.
    pub fn with_endpoint(self: &Arc<Self>, device: Domain) -> Result<Domain, Error> {
        // SAFETY: that is its type, and the endpoint stays open as long as the side.
        unsafe {
            let endpoint: unsafe extern "C" fn(*mut Raw) -> *mut c_void = C.symbol(c"side_endpoint");
            device.with_endpoint(endpoint(self.0), self.clone())
        }
    }

    /// The `fid_domain`, its `fi_info` and a `fid_ep`, which all live as long as the side.
    pub fn raw(&self) -> [*mut c_void; 3] {
        // SAFETY: the side is open, and that is the function's type.
        unsafe {
            let endpoint: unsafe extern "C" fn(*mut Raw) -> *mut c_void = C.symbol(c"side_endpoint");
            [(*self.0).domain, (*self.0).info as *mut c_void, endpoint(self.0)]
        }
    }

    /// Our device for this domain.
    pub fn device(self: &Arc<Self>) -> Result<Domain, Error> {
        self.device_described(|_| ())
    }

    /// The same, after an edit to what the `fi_info` says of the domain.
    pub fn device_described(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut ffi::DomainAttr),
    ) -> Result<Domain, Error> {
        // SAFETY: the side owns both, and the device keeps the side.
        unsafe {
            let Raw { domain, info } = *self.0;
            edit(&mut *(*info).domain_attr.cast_mut());
            Domain::from_raw(domain, info.cast(), self.clone())
        }
    }

    /// `fi_send` into `fi_recv`. Says whether it worked.
    pub fn send(&self, source: Source<'_, Key>, far: &Self, sink: Sink<'_, Key>) -> bool {
        let [source, sink] =
            [local(source.addr(), source.len(), source.key()), local(sink.addr(), sink.len(), sink.key())];
        self.transfer(far, Operation::Send, source, sink)
    }

    /// `fi_write`. Says whether it worked.
    pub fn write(&self, source: Source<'_, Key>, far: &Self, to: Descriptor<u64>) -> bool {
        self.transfer(far, Operation::Write, local(source.addr(), source.len(), source.key()), remote(to))
    }

    /// `fi_read`. Says whether it worked.
    pub fn read(&self, sink: Sink<'_, Key>, far: &Self, from: Descriptor<u64>) -> bool {
        self.transfer(far, Operation::Read, local(sink.addr(), sink.len(), sink.key()), remote(from))
    }

    fn transfer(&self, far: &Self, operation: Operation, here: Segment, there: Segment) -> bool {
        // SAFETY: that is its type. The segments are bytes, and stay borrowed until it returns.
        unsafe {
            let transfer: unsafe extern "C" fn(*mut Raw, *mut Raw, c_int, Segment, Segment) -> c_int =
                C.symbol(c"transfer");
            transfer(self.0, far.0, operation as c_int, here, there) != 0
        }
    }
}

fn local(address: u64, len: usize, key: Key) -> Segment {
    Segment(address, len, key.desc().expose_provenance() as u64)
}

fn remote(descriptor: Descriptor<u64>) -> Segment {
    Segment(descriptor.address, descriptor.length as usize, descriptor.rkey)
}

impl Drop for Side {
    fn drop(&mut self) {
        // SAFETY: that is its type, and every device has gone.
        unsafe { C.symbol::<unsafe extern "C" fn(*mut Raw)>(c"side_close")(self.0) };
    }
}
