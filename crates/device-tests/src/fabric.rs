//! Two libfabric domains in one process, and transfers between them. The guest's tests use this too.

use std::ffi::{CString, c_char, c_int, c_void};
use std::sync::{Arc, LazyLock};

use rdma_heap::libfabric::{Domain, Key};
use rdma_heap::{Descriptor, Error, Sink, Source};

use super::native::Native;

#[path = "../../../src/device/libfabric/ffi.rs"]
#[allow(
    missing_docs,
    reason = "the crate's own declarations, for tests to check and to edit an fi_info with"
)]
pub mod ffi;

static C: LazyLock<Native> =
    LazyLock::new(|| Native::compile("fabric", include_str!("fabric.c"), &["-lfabric"]));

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
// SAFETY: as above.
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
