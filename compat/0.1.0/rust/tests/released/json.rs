//! What feature `serde` writes and reads.

use rdma_heap::testing::TestDevice;
use rdma_heap::{Arena, CacheMode, Descriptor, Pages, RegistrationCache, Stats, Unwatchable, attach};
use serde_json::{Value, json};

use crate::{MIB, alone};

/// Every key of `released` is in `now`, with a value of the same type. An array must not be empty.
fn assert_shape(path: &str, now: &Value, released: &Value) {
    match (now, released) {
        (Value::Object(now), Value::Object(released)) => {
            for (key, released) in released {
                let now = now.get(key).unwrap_or_else(|| panic!("{path}.{key} is gone"));
                assert_shape(&format!("{path}.{key}"), now, released);
            }
        }
        (Value::Array(now), Value::Array(released)) if !now.is_empty() => {
            now.iter().for_each(|item| assert_shape(&format!("{path}[]"), item, &released[0]));
        }
        (Value::Number(now), Value::Number(_)) if now.is_u64() => {}
        (Value::String(_), Value::String(_)) | (Value::Null, Value::Null) => {}
        _ => panic!("{path} is {now}, and was like {released}"),
    }
}

#[test]
fn statistics_keep_their_keys() {
    // The bad value makes a notice.
    alone(&[("LIMIT", "64M"), ("UPKEEP", "nonsense")], || {
        let _nic = attach(TestDevice::new()).unwrap();
        let arena = Arena::builder().limit(4 * MIB).build().unwrap();
        let usage = json!({ "current": 0, "peak": 0 });
        let of_arena = json!({ "name": "", "in_use": usage, "held": usage, "limit": 0, "refusals": 0 });
        let released = json!({
            "in_use": usage, "committed": usage, "huge": usage, "registered": usage, "limit": 0, "pages": "",
            "regions": 0, "registrations": 0, "registrations_made": 0, "arenas": [of_arena], "notices": [""],
            "devices": [{ "name": "", "registered": usage, "registrations": 0, "registrations_made": 0 }],
        });
        assert_shape("Stats", &json!(rdma_heap::measure_stats()), &released);
        assert_shape("ArenaStats", &json!(arena.stats()), &of_arena);

        assert_shape(
            "Stats",
            &json!(Stats::default()),
            &json!({ "huge": null, "limit": null, "pages": null }),
        );
        let unlimited = Arena::builder().build().unwrap();
        assert_shape("ArenaStats", &json!(unlimited.stats()), &json!({ "limit": null }));
    });
}

#[test]
fn cache_statistics_keep_their_keys() {
    alone(&[], || {
        let nic = attach(TestDevice::new()).unwrap();
        let mut stats = RegistrationCache::builder().watch(false).build(&nic).unwrap().stats();
        let released = json!({
            "mode": { "unwatched": "" }, "hits": 0, "misses": 0, "evictions": 0, "invalidations": 0,
            "unwatchable": 0, "last_unwatchable": null, "entries": 0, "held": 0, "bytes": 0,
            "max_entries": 0, "max_bytes": 0,
        });
        assert_shape("CacheStats", &json!(stats), &released);
        stats.last_unwatchable = Some(Unwatchable::FileMapping);
        assert_eq!(json!(stats)["last_unwatchable"], "file_mapping");
    });
}

#[test]
fn variants_keep_their_names() {
    use Unwatchable as Why;
    let pages = [Pages::Auto, Pages::Transparent, Pages::Huge2M, Pages::Huge1G, Pages::Base];
    assert_eq!(json!(pages), json!(["auto", "transparent", "2M", "1G", "base"]));
    assert_eq!(json!(CacheMode::Watching), "watching");
    for (why, name) in [
        (Why::Disabled, "disabled"),
        (Why::UnkeyedDevice, "unkeyed_device"),
        (Why::Forbidden, "forbidden"),
        (Why::OldKernel, "old_kernel"),
        (Why::NoResources, "no_resources"),
        (Why::Closed, "closed"),
        (Why::Forked, "forked"),
        (Why::UnknownMapping, "unknown_mapping"),
        (Why::SharedMapping, "shared_mapping"),
        (Why::FileMapping, "file_mapping"),
        (Why::DeviceMemory, "device_memory"),
        (Why::WatchedByAnother, "watched_by_another"),
        (Why::Unsupported, "unsupported"),
    ] {
        assert_eq!(json!(CacheMode::Unwatched(why)), json!({ "unwatched": name }));
    }
}

#[test]
fn a_descriptor_crosses_between_releases() {
    let descriptor: Descriptor = Descriptor { address: 1 << 45, length: 2, rkey: 3 };
    let released = json!({ "address": 1u64 << 45, "length": 2, "rkey": 3 });
    assert_eq!(json!(descriptor), released);
    assert_eq!(serde_json::from_value::<Descriptor>(released).unwrap(), descriptor);
    // Binary formats go by the order of the fields.
    assert_eq!(serde_json::from_value::<Descriptor>(json!([1u64 << 45, 2, 3])).unwrap(), descriptor);
}
