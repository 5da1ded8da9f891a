//! The heap, its settings, statistics and errors.

mod functions {
    use crate::prelude::*;

    fn types() {
        let _: fn(usize) -> Option<NonNull<u8>> = rdma_heap::at_offset;
        let _: fn() -> *mut u8 = rdma_heap::base;
        let _: fn() -> Result<(), Error> = rdma_heap::check_settings;
        let _: fn() -> Stats = rdma_heap::measure_stats;
        let _: fn() -> usize = rdma_heap::size;
        let _: fn() -> Stats = rdma_heap::stats;
        let _: fn() = rdma_heap::trim;
    }

    fn attach<D: Device>() {
        let _: fn(D) -> Result<Attachment<D>, Error> = rdma_heap::attach::<D>;
    }

    fn attach_exposed<D: Device>() {
        let _: unsafe fn(D, Access) -> Result<Attachment<D>, Error> = rdma_heap::attach_exposed::<D>;
    }

    fn offset_of<T: ?Sized>() {
        let _: fn(*const T) -> Option<usize> = rdma_heap::offset_of::<T>;
    }
}

mod error {
    use crate::prelude::*;

    fn methods() {
        let _: fn(&Error) -> ErrorKind = Error::kind;
        let _: fn(&Error) -> Option<i32> = Error::raw_os_error;
    }

    implements!([] Error: Clone + Debug + Display + RefUnwindSafe + Send + Sync);
    implements!([] Error: Unpin + UnwindSafe + std::error::Error);
    implements!([] std::io::Error: From<Error>);
    implements!([B] Error: From<AdoptError<B>>);
}

mod error_kind {
    use crate::prelude::*;

    fn variants() {
        let _: ErrorKind = ErrorKind::InvalidInput;
        let _: ErrorKind = ErrorKind::OutOfMemory;
        let _: ErrorKind = ErrorKind::ArenaFull;
        let _: ErrorKind = ErrorKind::TimedOut;
        let _: ErrorKind = ErrorKind::NotInHeap;
        let _: ErrorKind = ErrorKind::NotRegistered;
        let _: ErrorKind = ErrorKind::Memlock;
        let _: ErrorKind = ErrorKind::NoLibrary;
        let _: ErrorKind = ErrorKind::NoProvider;
        let _: ErrorKind = ErrorKind::NoDevice;
        let _: ErrorKind = ErrorKind::PermissionDenied;
        let _: ErrorKind = ErrorKind::PortDown;
        let _: ErrorKind = ErrorKind::Unsupported;
        let _: ErrorKind = ErrorKind::Device;
        let _: ErrorKind = ErrorKind::Forked;
    }

    implements!([] ErrorKind: Clone + Copy + Debug + Eq + Hash + PartialEq);
    implements!([] ErrorKind: RefUnwindSafe + Send + Sync + Unpin + UnwindSafe);
}

mod usage {
    use crate::prelude::*;

    fn fields(it: Usage) {
        let _: usize = it.current;
        let _: usize = it.peak;
    }

    implements!([] Usage: Clone + Copy + Debug + Default + Eq + PartialEq);
    implements!([] Usage: RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize);
}

mod allocator {
    use crate::prelude::*;

    fn methods() {
        let _: fn() -> RdmaHeap = RdmaHeap::new;
        let _: fn(Settings) -> RdmaHeap = RdmaHeap::with;
    }

    const fn new() -> RdmaHeap {
        RdmaHeap::new()
    }

    const fn with(settings: Settings) -> RdmaHeap {
        RdmaHeap::with(settings)
    }

    implements!([] RdmaHeap: Debug + Default + RefUnwindSafe + Send + Sync + Unpin);
    implements!([] RdmaHeap: UnwindSafe + std::alloc::GlobalAlloc);
}

mod pages {
    use crate::prelude::*;

    fn variants() {
        let _: Pages = Pages::Auto;
        let _: Pages = Pages::Transparent;
        let _: Pages = Pages::Huge2M;
        let _: Pages = Pages::Huge1G;
        let _: Pages = Pages::Base;
    }

    implements!([] Pages: Clone + Copy + Debug + Default + Display + Eq);
    implements!([] Pages: Hash + PartialEq + RefUnwindSafe + Send + Sync + Unpin);
    implements!([] Pages: UnwindSafe + serde::Serialize);
}

mod settings {
    use crate::prelude::*;

    fn methods() {
        let _: fn() -> Settings = Settings::new;
        let _: fn(Settings, usize) -> Settings = Settings::initial;
        let _: fn(Settings, usize) -> Settings = Settings::limit;
        let _: fn(Settings, usize) -> Settings = Settings::largest_region;
        let _: fn(Settings, Pages) -> Settings = Settings::pages;
        let _: fn(Settings, usize) -> Settings = Settings::base;
        let _: fn(Settings, u32) -> Settings = Settings::numa_node;
        let _: fn(Settings, bool) -> Settings = Settings::upkeep;
    }

    const fn new() -> Settings {
        Settings::new()
    }

    const fn initial(this: Settings, bytes: usize) -> Settings {
        Settings::initial(this, bytes)
    }

    const fn limit(this: Settings, bytes: usize) -> Settings {
        Settings::limit(this, bytes)
    }

    const fn largest_region(this: Settings, bytes: usize) -> Settings {
        Settings::largest_region(this, bytes)
    }

    const fn pages(this: Settings, pages: Pages) -> Settings {
        Settings::pages(this, pages)
    }

    const fn base(this: Settings, address: usize) -> Settings {
        Settings::base(this, address)
    }

    const fn numa_node(this: Settings, node: u32) -> Settings {
        Settings::numa_node(this, node)
    }

    const fn upkeep(this: Settings, on: bool) -> Settings {
        Settings::upkeep(this, on)
    }

    implements!([] Settings: Clone + Copy + Debug + Default + Eq + PartialEq);
    implements!([] Settings: RefUnwindSafe + Send + Sync + Unpin + UnwindSafe);
}

mod device_stats {
    use crate::prelude::*;

    fn fields(it: DeviceStats) {
        let _: String = it.name;
        let _: Usage = it.registered;
        let _: usize = it.registrations;
        let _: u64 = it.registrations_made;
    }

    implements!([] DeviceStats: Clone + Debug + Eq + PartialEq + RefUnwindSafe + Send);
    implements!([] DeviceStats: Sync + Unpin + UnwindSafe + serde::Serialize);
}

mod stats {
    use crate::prelude::*;

    fn fields(it: Stats) {
        let _: Usage = it.in_use;
        let _: Usage = it.committed;
        let _: Option<Usage> = it.huge;
        let _: Usage = it.registered;
        let _: Option<usize> = it.limit;
        let _: Option<Pages> = it.pages;
        let _: usize = it.regions;
        let _: usize = it.registrations;
        let _: u64 = it.registrations_made;
        let _: Vec<DeviceStats> = it.devices;
        let _: Vec<ArenaStats> = it.arenas;
        let _: Vec<String> = it.notices;
    }

    implements!([] Stats: Clone + Debug + Default + Display + Eq + PartialEq);
    implements!([] Stats: RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + serde::Serialize);
}
