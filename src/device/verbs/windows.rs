//! Memory windows of type 1, whose keys work from every queue pair of their domain.
//!
//! A key is a window's number and 8 bits that each bind adds one to, so the keys of one window repeat after 256
//! binds. Opening and closing are a bind each. So a window is *spent* after 128 uses, and is never bound again.
//! It then stays allocated for a million more requests, so that the driver cannot hand its number out again.
//!
//! ```text
//! (new) -> open <-> idle
//!           `-> spent -> (freed)
//! ```

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, mem};

use super::context::{check, check_pointer};
use super::domain::{Domain, MemoryRegion};
use super::loopback::Loopback;
use super::{ffi, is_unsupported, refused, request, without_windows};
use crate::device::{Access, Keys};
use crate::error::Error;

/// How often a window is opened before it is spent.
const USES: u32 = 128;
/// For how many requests a spent window stays allocated.
const QUARANTINE: u64 = 1 << 20;

/// The windows of one domain. Only the process that made the domain may call its methods.
pub(super) struct Windows {
    domain: Arc<Domain>,
    calls: Calls,
    queue_access: Access,
    /// The regions that windows may be bound to, by `lkey`. Apart, so that registering waits for no bind.
    regions: Mutex<HashMap<u32, Region>>,
    state: Mutex<State>,
}

/// They are inline in the header, and so are reached through the context.
struct Calls {
    alloc: unsafe extern "C" fn(*mut ffi::Pd, std::ffi::c_int) -> *mut ffi::Mw,
    bind: unsafe extern "C" fn(*mut ffi::Qp, *mut ffi::Mw, *mut ffi::MwBind) -> std::ffi::c_int,
    dealloc: unsafe extern "C" fn(*mut ffi::Mw) -> std::ffi::c_int,
}

#[derive(Default)]
struct State {
    /// `None` after a failure, until the next bind makes another.
    queue: Option<Loopback>,
    pool: WindowPool<Mw>,
}

#[derive(Clone, Copy, Debug)]
struct Region(*mut ffi::Mr);

#[derive(Debug)]
struct Mw(*mut ffi::Mw);

// SAFETY: it is only passed to libibverbs, which lets any thread bind to a region.
unsafe impl Send for Region {}
// SAFETY: libibverbs lets any thread bind or free a window, and `State`'s lock lets only one at a time.
unsafe impl Send for Mw {}

/// A window that peers can use.
#[derive(Debug)]
pub(super) struct OpenWindow {
    window: Mw,
    /// How often it has been opened, this time included.
    uses: u32,
    region: Region,
}

impl Windows {
    /// Finds the device's calls, and makes the queue pair.
    ///
    /// `queue_access` is what the private queue pair lets requests do. Only the self-test sends it any.
    pub(super) fn new(domain: Arc<Domain>, queue_access: Access) -> Result<Self, Error> {
        let context = domain.context.raw;
        // SAFETY: the context is open.
        let calls = unsafe { ((*context).alloc_mw, (*context).bind_mw, (*context).dealloc_mw) };
        let name = &domain.context.name;
        let has_none = || without_windows(name, "has no memory windows of type 1");
        let (Some(alloc), Some(bind), Some(dealloc)) = calls else { return Err(has_none()) };
        // For a provider that has none, libibverbs fills in calls that always fail. So only trying tells. The drivers
        // that have only type 2 answer EINVAL.
        // SAFETY: the domain is alive.
        match check_pointer(unsafe { alloc(domain.raw, ffi::IBV_MW_TYPE_1) }) {
            // SAFETY: the window has just been made, and is unbound.
            Ok(window) => _ = unsafe { dealloc(window) },
            Err(error) if is_unsupported(&error) || error.raw_os_error() == Some(libc::EINVAL) => {
                return Err(has_none());
            }
            Err(error) => return Err(refused(name, "make a memory window", &error)),
        }
        let queue = Some(Loopback::new(&domain, queue_access)?);
        let (calls, state) =
            (Calls { alloc, bind, dealloc }, State { queue, pool: WindowPool::default() }.into());
        Ok(Self { domain, calls, queue_access, regions: Mutex::default(), state })
    }

    /// Notes a region that was registered with `MW_BIND`.
    pub(super) fn add_region(&self, keys: Keys, region: &MemoryRegion) {
        lock(&self.regions).insert(keys.lkey, Region(region.0));
    }

    pub(super) fn remove_region(&self, keys: Keys) {
        lock(&self.regions).remove(&keys.lkey);
    }

    /// Opens a window on `memory`, and returns its rkey.
    ///
    /// # Safety
    /// `keys` are of a region that covers `memory`, and that lasts until the window is closed. The caller may grant
    /// `access` to `memory`.
    pub(super) unsafe fn open(
        &self,
        keys: Keys,
        memory: NonNull<[u8]>,
        access: Access,
    ) -> io::Result<(u32, OpenWindow)> {
        let region = *lock(&self.regions).get(&keys.lkey).ok_or(io::ErrorKind::Unsupported)?;
        let mut state = lock(&self.state);
        if let Some(window) = state.pool.count_request() {
            _ = self.free(window);
        }
        let (window, uses) = match state.pool.take() {
            Some(idle) => idle,
            None => {
                // SAFETY: the domain is alive, since `self` has a share in it.
                let window =
                    check_pointer(unsafe { (self.calls.alloc)(self.domain.raw, ffi::IBV_MW_TYPE_1) })?;
                (Mw(window), 0)
            }
        };
        let rights = access.ibv_bits() & !Access::LOCAL_WRITE.ibv_bits();
        let bytes = (memory.addr().get() as u64, memory.len() as u64);
        // SAFETY: the caller keeps the region, and may give these rights to these bytes.
        match unsafe { self.bind(&mut state, &window, region, bytes, rights) } {
            Ok(()) => {
                // SAFETY: the window is alive, and the bind has left its new key there.
                Ok((unsafe { (*window.0).rkey }, OpenWindow { window, uses: uses + 1, region }))
            }
            Err(BindFailure::NotPosted(error)) => {
                state.pool.put_back(window, uses);
                Err(error)
            }
            Err(BindFailure::Unknown(error)) => {
                _ = self.free(window);
                Err(error)
            }
        }
    }

    /// Closes a window. After `Ok`, its key opens nothing.
    pub(super) fn close(&self, OpenWindow { window, uses, region }: OpenWindow) -> io::Result<()> {
        let mut state = lock(&self.state);
        // A bind to no bytes needs no region, but Soft-RoCE's provider reads it all the same.
        // SAFETY: the region outlasts the open window, and this opens nothing.
        if unsafe { self.bind(&mut state, &window, region, (0, 0), 0) }.is_err() {
            // Its number may then be reused early, which is better than leaving it open.
            return self.free(window);
        }
        state.pool.put_back(window, uses);
        Ok(())
    }

    /// Binds a window to some bytes, which gives it a new key, and waits for the completion.
    ///
    /// # Safety
    /// The region is alive, and the caller may give `rights` to its `length` bytes at `addr`.
    unsafe fn bind(
        &self,
        state: &mut State,
        window: &Mw,
        Region(mr): Region,
        (addr, length): (u64, u64),
        rights: u32,
    ) -> Result<(), BindFailure> {
        let queue = self.queue(state).map_err(BindFailure::NotPosted)?;
        let send_flags = request::IBV_SEND_SIGNALED;
        let mut bind = ffi::MwBind { wr_id: 0, send_flags, mr, addr, length, mw_access_flags: rights };
        // SAFETY: the queue pair, the window and the region are alive, and are all of our domain.
        check(unsafe { (self.calls.bind)(queue.pair, window.0, &mut bind) })
            .map_err(BindFailure::NotPosted)?;
        let error = match queue.wait() {
            Ok(ffi::IBV_WC_SUCCESS) => return Ok(()),
            Ok(status) => io::Error::other(format!("the bind completed with ibv_wc_status {status}")),
            Err(error) => error,
        };
        // This also cancels a bind that has not completed.
        state.queue = None;
        Err(BindFailure::Unknown(error))
    }

    /// The queue pair, which is made afresh if the last one failed.
    fn queue<'a>(&self, state: &'a mut State) -> io::Result<&'a mut Loopback> {
        let queue = match state.queue.take() {
            Some(queue) => queue,
            None => Loopback::new(&self.domain, self.queue_access).map_err(io::Error::other)?,
        };
        Ok(state.queue.insert(queue))
    }

    /// Posts an RDMA read or write on the private queue pair, and returns whether it succeeded.
    ///
    /// # Safety
    /// Whatever memory the keys of `request` reach is alive, and nothing else is using it.
    pub(super) unsafe fn transfer(&self, request: &mut request::SendWr) -> io::Result<bool> {
        let mut state = lock(&self.state);
        let queue = self.queue(&mut state)?;
        // SAFETY: the context is open.
        let post = unsafe { (*self.domain.context.raw).post_send }.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue pair is alive, and the transfer is over or cancelled before we return.
        check(unsafe {
            post(queue.pair.cast(), std::ptr::from_mut(request).cast(), &mut std::ptr::null_mut())
        })?;
        let status = queue.wait();
        let has_succeeded = matches!(status, Ok(ffi::IBV_WC_SUCCESS));
        if !has_succeeded {
            state.queue = None;
        }
        status.map(|_| has_succeeded)
    }

    /// Gives a window back to the driver. This closes it too, if it is open.
    fn free(&self, window: Mw) -> io::Result<()> {
        // SAFETY: the window is alive, and we consume it.
        check(unsafe { (self.calls.dealloc)(window.0) })
    }
}

enum BindFailure {
    /// The window is as it was.
    NotPosted(io::Error),
    /// The window may or may not have been bound.
    Unknown(io::Error),
}

impl Drop for Windows {
    fn drop(&mut self) {
        let state = mem::take(self.state.get_mut().unwrap_or_else(PoisonError::into_inner));
        if self.domain.check_process().is_err() {
            return mem::forget(state);
        }
        let WindowPool { idle, spent, .. } = state.pool;
        let windows = idle.into_iter().map(|it| it.0).chain(spent.into_iter().map(|it| it.0));
        for window in windows {
            _ = self.free(window);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The windows that are not open, and the rule for when each may be used or freed.
struct WindowPool<W> {
    /// With their uses so far.
    idle: Vec<(W, u32)>,
    /// Oldest first, with the count of requests at which each was spent.
    spent: VecDeque<(W, u64)>,
    requests: u64,
}

impl<W> Default for WindowPool<W> {
    fn default() -> Self {
        Self { idle: Vec::new(), spent: VecDeque::new(), requests: 0 }
    }
}

impl<W> WindowPool<W> {
    /// Returns a spent window that may now be freed. Requests that get no window count too, or a device that
    /// had run out would never have one again.
    fn count_request(&mut self) -> Option<W> {
        self.requests += 1;
        let requests = self.requests;
        self.spent.pop_front_if(|(_, since)| requests - *since > QUARANTINE).map(|(window, _)| window)
    }

    fn take(&mut self) -> Option<(W, u32)> {
        self.idle.pop()
    }

    fn put_back(&mut self, window: W, uses: u32) {
        debug_assert!(uses <= USES);
        if uses < USES {
            self.idle.push((window, uses));
        } else {
            self.spent.push_back((window, self.requests));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The worst driver: it reuses a freed number at once, and starts its low bits from the same value.
    #[test]
    fn no_key_returns_within_the_quarantine_and_spent_windows_do_not_pile_up() {
        const OPEN_AT_ONCE: usize = 5;
        let (mut pool, mut open) = (WindowPool::<u32>::default(), VecDeque::new());
        let (mut freed, mut numbers, mut last_issued) = (Vec::new(), 0, Vec::new());
        let bind = |key: u32| key & !0xff | (key + 1) & 0xff;
        let mut repeats = 0;
        for request in 1..=QUARANTINE + QUARANTINE / 4 {
            freed.extend(pool.count_request().map(|key| key & !0xff));
            let (key, uses) = pool.take().or_else(|| freed.pop().map(|key| (key, 0))).unwrap_or_else(|| {
                numbers += 1;
                last_issued.resize(numbers << 8, 0);
                ((numbers as u32 - 1) << 8, 0)
            });
            let before = mem::replace(&mut last_issued[bind(key) as usize], request);
            assert!(before == 0 || request - before > QUARANTINE, "a key of request {before} at {request}");
            repeats += u32::from(before != 0);
            open.push_back((bind(key), uses + 1));
            if open.len() == OPEN_AT_ONCE {
                let (key, uses) = open.pop_front().unwrap();
                pool.put_back(bind(key), uses);
            }
        }
        assert!(repeats > 0, "no number was ever reused, so nothing was tested");
        assert!(numbers <= QUARANTINE as usize / USES as usize + 3 * OPEN_AT_ONCE, "{numbers} windows");
    }
}
