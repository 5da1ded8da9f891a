//! Making an arena's store, and keeping it open while any handle is left.
//!
//! Buffers do not count references. The list of arenas holds one for them all, and lets go once the last handle
//! has gone and the pool is empty.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::plan::Plan;
use super::resting::Resting;
use super::store::{Revocation, Store};
use super::waiters::Waiters;
use super::{fork, list};
use crate::error::Error;
use crate::gauge::Gauge;
use crate::global::Global;
use crate::os::fork::Process;
use crate::os::{Lock, RelaxedUsize};
use crate::pool::{Owner, Pool, Purpose, Shards, Shares, UNIT};
use crate::space::{Failure, SharedFile};
use crate::watch::Quarantine;

/// A reference that keeps the arena open.
pub(super) struct OpenStore(Arc<Store>);

impl OpenStore {
    pub(super) fn new(global: &'static Global, plan: Plan) -> Result<Self, Error> {
        let (tables, purpose) = (global.tables, plan.purpose());
        let host = (purpose == Purpose::Local).then_some(global.main.zone);
        let shares = Shares::new(tables, plan.limit, host, purpose != Purpose::ExposedLazily);
        let file = create_file(global, &plan)?;
        // The pool names the store as the owner of its blocks, so the store's address is needed first.
        let mut place = Arc::<Store>::new_uninit();
        let owner = Owner::Arena(NonNull::new(Arc::as_ptr(&place).cast_mut()).expect("an `Arc`").cast());
        Arc::get_mut(&mut place).expect("a new `Arc` is unique").write(Store {
            shards: Shards::new(Pool::with_shares(tables, owner, shares), global.shard_list)
                .map_err(Failure::SideTables)?,
            // MPI's memory is exempt: every rank of the job may reach all of it anyway.
            resting: (purpose == Purpose::Exposed || plan.is_shared).then(Resting::new),
            waiters: Waiters::default(),
            own: OnceLock::new(),
            swept_drains: RelaxedUsize::default(),
            reserved: RelaxedUsize::default(),
            plan,
            global,
            background: Lock::default(),
            changes: AtomicU64::new(0),
            held: Gauge::new(),
            refusals: AtomicU64::new(0),
            revocation: Revocation::default(),
            file,
            process: Process::current(),
            quarantine: Quarantine::default(),
            handles: AtomicUsize::new(1),
        });
        // SAFETY: the whole store was written by the statement above.
        let store = unsafe { place.assume_init() };
        if store.plan.fixed.is_some() {
            // With no caches, an offset depends on the sequence of calls and not on their threads.
            std::mem::forget(store.waiters.press());
        }
        fork::watch_forks();
        list::insert(store.clone());
        Ok(Self(store))
    }
}

impl std::ops::Deref for OpenStore {
    type Target = Arc<Store>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Store> {
        &self.0
    }
}

impl Clone for OpenStore {
    fn clone(&self) -> Self {
        // Relaxed: this handle keeps the count above zero meanwhile.
        self.handles.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for OpenStore {
    fn drop(&mut self) {
        // AcqRel: the last to go sees every block that the others took.
        if self.handles.fetch_sub(1, AcqRel) == 1 {
            // From now on every free reaches the pool, and the last of them finds it empty.
            std::mem::forget(self.press());
            self.finish_if_unused();
        }
    }
}

/// The file of a shared arena, or `None` for any other.
fn create_file(global: &'static Global, plan: &Plan) -> Result<Option<SharedFile>, Error> {
    if !plan.is_shared {
        return Ok(None);
    }
    let len = plan.fixed.map_or(plan.limit / UNIT * UNIT, |fixed| fixed.size);
    let (offset, pages) = (plan.fixed.map(|fixed| fixed.offset), plan.policy(&global.settings).source.pages);
    Ok(Some(SharedFile::create(global.space(), &plan.name, len, offset, pages)?))
}
