//! The lock under which a zone maps and unmaps.

use std::cell::Cell;

use super::state::Zone;
use crate::os::Guard;

thread_local! {
    static IS_RESHAPING: Cell<bool> = const { Cell::new(false) };
}

/// While it lives, no other thread has free memory out of the zone, or is adding any.
pub(crate) struct Reshaping<'a>(Option<Guard<'a, ()>>);

impl Reshaping<'_> {
    /// Whether this thread has one. A call to the allocator is then from another library's hook.
    pub(crate) fn is_held() -> bool {
        IS_RESHAPING.get()
    }
}

impl Drop for Reshaping<'_> {
    fn drop(&mut self) {
        if self.0.is_some() {
            IS_RESHAPING.set(false);
        }
    }
}

impl Zone {
    /// Takes the lock for mapping and unmapping, unless this thread holds such a lock already.
    ///
    /// The lock is held across `mmap` and `munmap`, whose hooks may allocate. Such a call goes on without
    /// it, which is safe, and at worst makes the zone grow when it need not.
    pub(crate) fn reshape(&self) -> Reshaping<'_> {
        if IS_RESHAPING.get() {
            return Reshaping(None);
        }
        IS_RESHAPING.set(true);
        Reshaping(Some(self.reshaping.lock()))
    }

    /// Like [`reshape`](Self::reshape), for a free, which never waits.
    pub(super) fn try_reshape(&self) -> Option<Reshaping<'_>> {
        if IS_RESHAPING.get() {
            return None;
        }
        let guard = self.reshaping.try_lock()?;
        IS_RESHAPING.set(true);
        Some(Reshaping(Some(guard)))
    }
}
