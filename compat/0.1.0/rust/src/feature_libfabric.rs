//! The module `libfabric`.

mod domain {
    use crate::prelude::*;

    fn methods() {
        let _: unsafe fn(libfabric::Domain) -> libfabric::Domain = libfabric::Domain::with_implied_rights;
        let _: fn(&libfabric::Domain) -> *mut c_void = libfabric::Domain::as_raw;
    }

    unsafe fn from_raw(
        domain: *mut c_void,
        info: *const c_void,
        owner: impl Send + 'static,
    ) -> Result<libfabric::Domain, Error> {
        unsafe { libfabric::Domain::from_raw(domain, info, owner) }
    }

    implements!([] libfabric::Domain: Debug + Device<Key = libfabric::Key, Registration = libfabric::MemoryRegion> + Send + Sync + Unpin);
}

mod key {
    use crate::prelude::*;

    fn methods() {
        let _: fn(&libfabric::Key) -> *mut c_void = libfabric::Key::desc;
        let _: fn(&libfabric::Key) -> u64 = libfabric::Key::rkey;
    }

    implements!([] libfabric::Key: Clone + Copy + Debug + Default + Eq + PartialEq);
    implements!([] libfabric::Key: RefUnwindSafe + RemoteKey<Rkey = u64> + Send + Sync + Unpin + UnwindSafe);
}

mod memory_region {
    use crate::prelude::*;

    implements!([] libfabric::MemoryRegion: Debug + RefUnwindSafe + Send + Unpin + UnwindSafe);
}
