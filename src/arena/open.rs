//! Making an arena's store with its reserve, and keeping it open while any handle is left.
//!
//! Buffers do not count references. The list of arenas holds one for them all, and lets go once the last handle
//! has gone and the pool is empty.

use std::alloc::Layout;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::growth::Effort;
use super::list;
use super::plan::Plan;
use super::resting::Resting;
use super::store::{Revocation, Store};
use super::waiters::Waiters;
use crate::error::Error;
use crate::gauge::Gauge;
use crate::global::Global;
use crate::os::fork::{NoFork, Process};
use crate::os::memory::{self, Advice};
use crate::os::{Lock, RelaxedUsize, numa, pages};
use crate::pool::{
    Fit, Growth, Kind, LARGE_SLAB, Owner, Placing, Policy, Pool, Purpose, Shards, Shares, UNIT, User, Want,
    Zone,
};
use crate::registrar::refusal;
use crate::settings::Pages;
use crate::space::{self, Failure, GRAIN, PageSource, SharedFile};
use crate::watch::Quarantine;
use crate::{attach, prefault};

/// A reference that keeps the arena open.
pub(super) struct OpenStore(Arc<Store>);

impl OpenStore {
    pub(super) fn new(
        global: &'static Global,
        plan: Plan,
        progress: &dyn Fn(usize, usize),
    ) -> Result<Self, Error> {
        let (tables, purpose) = (global.tables, plan.purpose());
        let host = if plan.is_plain() { choose_host(global)? } else { None };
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
            host,
            span: file.as_ref().map_or_else(OnceLock::new, |it| (it.backing.start..it.backing.end).into()),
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
        if store.plan.fixed.is_some() || store.plan.block_size.is_some() || store.plan.is_hidden {
            // With no caches, an offset depends on the calls and not on their threads, and a child finds no block.
            std::mem::forget(store.waiters.press());
        }
        list::insert(store.clone());
        let store = Self(store);
        store.take_reserve(progress)?;
        store.reserved.set(store.pool().shares().held());
        store.held.set(store.reserved.get());
        progress(store.plan.reserve, store.plan.reserve);
        Ok(store)
    }

    /// Takes and registers the reserve. It is a loan from the host if it can share a registration there, and else the
    /// permanent grains of the arena's own zone.
    fn take_reserve(&self, progress: &dyn Fn(usize, usize)) -> Result<(), Error> {
        let (plan, fit) = (&self.plan, Fit { units: self.plan.reserve.div_ceil(UNIT), align: 1 });
        let for_slabs = || Fit { align: (LARGE_SLAB / UNIT).min(1 << fit.units.ilog2()), ..fit };
        if fit.units == 0 || self.host.is_some() && (self.borrow(for_slabs())? || self.borrow(fit)?) {
            return Ok(());
        }
        let (own, devices) = (self.own_zone()?, attach::listings(|listing| listing.limits));
        // With no device, some transport is about to pin it, on one thread.
        let will_be_pinned = devices.is_empty() || devices.iter().any(|device| device.pins);
        let is_hugetlb = own.lock().policy.source.pages.hugetlb_size().is_some();
        let touches =
            plan.is_stable() && (is_hugetlb || will_be_pinned && plan.purpose() != Purpose::ExposedLazily);
        if touches && !is_hugetlb {
            prefault::check_room(plan.reserve)?;
        }
        let (range, pages) = self.map_reserve(own, fit)?;
        let nodes = if plan.is_stable() { self.settle_in(range.clone())? } else { Vec::new() };
        // A registration that is going to fail should not first make all of it resident. A GPU's pins have no limit.
        if devices.iter().any(|device| device.pins && !device.arenas_only)
            && refusal::over_memlock(range.len()).is_some()
        {
            attach::make_reserve_ready(own, &plan.audience)?;
        }
        if touches {
            let report = |done| _ = (done < plan.reserve).then(|| progress(done, plan.reserve));
            let touched = prefault::touch(range.clone(), pages, &nodes, &report);
            touched.map_err(|errno| Failure::of_mapping(errno, range.len(), pages))?;
        }
        attach::make_reserve_ready(own, &plan.audience)
    }

    /// Tries to borrow the reserve from the host, and returns whether it could.
    fn borrow(&self, fit: Fit) -> Result<bool, Error> {
        // Outside the first region, a large one would keep a registration that the host's other blocks have left.
        let want = Want { kind: Kind::Loan, permanent: fit.bytes() > GRAIN, ..Want::new(fit, Placing::Tidy) };
        while !self.pool().borrow(&want) {
            match self.prepare(&want, Effort::Register) {
                Ok(true) => {}
                Err(error) if !error.is_shortage() => return Err(error),
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    fn map_reserve(&self, own: &Zone, fit: Fit) -> Result<(Range<usize>, Pages), Error> {
        let _no_fork = NoFork::new();
        let growth = Growth { fit, wanted: fit.bytes(), offset: self.plan.fixed.map(|(offset, _)| offset) };
        let mut pages = own.grow_permanent(growth).map_err(Error::from);
        if pages.as_ref().is_err_and(Error::is_shortage) {
            self.release_idle(Layout::new::<u8>(), true, Effort::Register);
            pages = own.grow_permanent(growth).map_err(Error::from);
        }
        let (pages, state) = (pages?, own.lock());
        Ok((state.addresses(state.permanent_grains()), pages))
    }

    /// Tells the kernel what a stable arena's range is to be like, before it has pages. Returns their NUMA nodes.
    fn settle_in(&self, range: Range<usize>) -> Result<Vec<u32>, Failure> {
        self.span.get_or_init(|| range.clone());
        if self.plan.is_hidden {
            let hidden = memory::advise(range.clone(), Advice::HideFromChild);
            hidden.map_err(|errno| Failure::Commit { wanted: range.len(), errno })?;
        }
        let mut nodes = self.plan.nodes.to_vec();
        if nodes.is_empty() {
            nodes.extend(self.global.settings.numa_node);
        }
        if nodes.is_empty() && pages::has_several_nodes() && numa::is_policy_open() {
            let is_named = |serial| self.plan.audience.rights_of(serial).is_some();
            let near = attach::listings(|listing| (is_named(listing.serial), listing.numa_node));
            let has_named = near.iter().any(|&(is_named, node)| is_named && node.is_some());
            nodes.extend(near.iter().filter(|device| device.0 == has_named).filter_map(|device| device.1));
        }
        nodes.sort_unstable();
        nodes.dedup();
        space::prefer_nodes(range, &nodes);
        Ok(nodes)
    }
}

/// The zone for a new guest. The heap's own has a registration to share. But a program that has only arenas should not
/// pin the first region for them, and a GPU must pin no block of the heap's. Guests then have a zone to themselves.
fn choose_host(global: &'static Global) -> Result<Option<&'static Zone>, Failure> {
    static COMMON: OnceLock<&'static Zone> = OnceLock::new();
    let (settings, may_get_a_gpu) = (&global.settings, cfg!(feature = "cuda"));
    // A GPU unpins only in a call of the program's. With no host, dropping the arena is such a call.
    if attach::has_a_gpu() {
        return Ok(None);
    }
    // A first region that the program has sized is meant for arenas too, and one under a limit may take all of that.
    if settings.initial.or(settings.limit).is_some() || global.is_wanted() && !may_get_a_gpu {
        return Ok(Some(global.main.zone));
    }
    if COMMON.get().is_none() {
        let _no_fork = NoFork::new();
        let source = PageSource { pages: settings.pages, numa_node: settings.numa_node, is_limited: true };
        let zone = global.zones.create(Policy::new(User::Arena, Purpose::Placed, source))?;
        if settings.pages.hugetlb_size().is_none() {
            // One grain stays once it has been registered, so that a message after a quiet spell waits for no device.
            zone.grow_permanent(Growth { fit: Fit { units: 1, align: 1 }, wanted: GRAIN, offset: None })?;
        }
        // If two threads make one, the loser's stays empty.
        _ = COMMON.set(zone);
    }
    Ok(COMMON.get().copied())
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
    let len = plan.reserve.div_ceil(UNIT).max(plan.limit / UNIT).saturating_mul(UNIT);
    let (offset, pages) = (plan.fixed.map(|(offset, _)| offset), plan.policy(&global.settings).source.pages);
    Ok(Some(SharedFile::create(global.space(), &plan.name, len, offset, pages)?))
}
