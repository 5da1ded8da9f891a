//! What the cache's tests share.

mod pins;
mod process;

pub use pins::Pins;
pub use process::{Setup, alone, alone_in, extend_deadline};
use rdma_heap::testing::TestDevice;
use rdma_heap::{CacheBuilder, CacheMode, RegistrationCache};
pub use rdma_heap_test_support::{
    MIB, Pages, Random, eventually, fail_on_this_thread, mappings, page, run_forked,
};

/// Settings that watch on any kernel that can.
pub fn watching() -> CacheBuilder {
    RegistrationCache::builder().watch(true)
}

/// A watching cache on a pretend device, which has one registration already: the heap's.
pub fn cache() -> (RegistrationCache<TestDevice>, TestDevice) {
    let (cache, device) = cache_with(watching(), TestDevice::new());
    assert_eq!(cache.stats().mode, CacheMode::Watching, "these tests need userfaultfd");
    (cache, device)
}

pub fn cache_with(builder: CacheBuilder, device: TestDevice) -> (RegistrationCache<TestDevice>, TestDevice) {
    // So that the same key means the same registration.
    let device = device.with_unique_keys();
    (builder.build(&rdma_heap::attach(device.clone()).unwrap()).unwrap(), device)
}

/// Whether registering `data` for reading is a hit. Its key must work either way.
#[track_caller]
pub fn is_hit(cache: &RegistrationCache<TestDevice>, data: &[u8]) -> bool {
    let device = cache.attachment().device();
    let before = device.registrations();
    device.check_source(&cache.register(data).unwrap().source()).unwrap();
    device.registrations() == before
}

/// Whether the kernel lists `flag` among the `VmFlags` of the mapping at `address`.
pub fn has_flag(address: *const u8, flag: &str) -> bool {
    let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let end = |line: &str| usize::from_str_radix(line.split(['-', ' ']).nth(1)?, 16).ok();
    let mut lines = smaps.lines().skip_while(|line| end(line).is_none_or(|end| end <= address.addr()));
    lines.find_map(|line| line.strip_prefix("VmFlags:")).unwrap().split(' ').any(|listed| listed == flag)
}

pub fn is_watched(address: *const u8) -> bool {
    has_flag(address, "uw")
}

pub fn watched_mappings() -> usize {
    let smaps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let flags = smaps.lines().filter_map(|line| line.strip_prefix("VmFlags:"));
    flags.filter(|flags| flags.split(' ').any(|flag| flag == "uw")).count()
}

/// The descriptors of this process that are userfaultfds.
pub fn userfaultfds() -> Vec<i32> {
    let links = std::fs::read_dir("/proc/self/fd").unwrap().map(Result::unwrap);
    let is_one = |link: &std::fs::DirEntry| {
        link.path().read_link().is_ok_and(|to| to.ends_with("anon_inode:[userfaultfd]"))
    };
    links.filter(is_one).map(|link| link.file_name().to_str().unwrap().parse().unwrap()).collect()
}
