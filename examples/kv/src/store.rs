//! The values. Each is a plain `Vec`, in an `Arc` so that a lease can keep it after it is evicted or replaced.

use std::collections::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub struct Store {
    entries: HashMap<u64, Entry>,
    clock: u64,
}

struct Entry {
    value: Arc<Vec<u8>>,
    used: u64,
}

impl Store {
    pub fn get(&mut self, key: u64) -> Option<Arc<Vec<u8>>> {
        let entry = self.entries.get_mut(&key)?;
        self.clock += 1;
        entry.used = self.clock;
        Some(entry.value.clone())
    }

    pub fn put(&mut self, key: u64, value: Vec<u8>) {
        self.clock += 1;
        self.entries.insert(key, Entry { value: Arc::new(value), used: self.clock });
    }

    /// Keeps the values that were used last.
    pub fn evict(&mut self, keep: usize) {
        let mut times: Vec<_> = self.entries.values().map(|entry| entry.used).collect();
        times.sort_unstable_by(|one, other| other.cmp(one));
        if let Some(&newest_to_go) = times.get(keep) {
            self.entries.retain(|_, entry| entry.used > newest_to_go);
        }
    }

    /// Copies whatever keeps sparse memory alive. A lease on the old copy goes on working.
    pub fn compact(&mut self) {
        for Entry { value, .. } in self.entries.values_mut() {
            // The `Arc` has a small block of its own, which can keep memory just as well.
            if rdma_heap::should_move(&value[..]) || rdma_heap::should_move(Arc::as_ptr(value)) {
                *value = Arc::new(value.to_vec());
            }
        }
        // The table is a block too.
        self.entries = self.entries.drain().collect();
    }
}
