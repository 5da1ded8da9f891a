//! The `os` layer's names, on loom.

use std::cell::OnceCell;

pub mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering, fence};

    pub fn back_off(_: &mut u32) {
        loom::thread::yield_now();
    }
}

/// The kernel makes a fence of the light half whenever it matters.
pub mod barrier {
    use loom::sync::atomic::{Ordering::SeqCst, fence};

    pub fn light() {
        fence(SeqCst);
    }

    pub fn heavy() {
        fence(SeqCst);
    }
}

pub mod fork {
    #[derive(Clone, Copy)]
    pub struct Phase;

    impl Phase {
        pub fn hold<T>(self, lock: &super::Lock<T>) {
            drop(lock.lock());
        }

        pub fn hold_and<T>(self, lock: &super::Lock<T>, inside: impl FnOnce(&mut T)) {
            inside(&mut lock.lock());
        }

        pub fn is_child(self) -> bool {
            false
        }
    }
}

/// # Safety
/// All-zero bytes are a valid value.
pub unsafe trait Zeroable {}

/// Loom's objects cannot be zeroed, so each is made on first use. A test touches them all before it
/// starts a thread. Loom runs one thread at a time, so the plain cell is safe.
type Lazy<T> = OnceCell<Box<T>>;

macro_rules! relaxed {
    ($($name:ident($atomic:ident, $int:ty);)*) => {$(
        #[derive(Default)]
        pub struct $name(Lazy<loom::sync::atomic::$atomic>);

        impl $name {
            pub fn get(&self) -> $int {
                self.0.get_or_init(Box::default).load(sync::Ordering::Relaxed)
            }

            pub fn set(&self, value: $int) {
                self.0.get_or_init(Box::default).store(value, sync::Ordering::Relaxed);
            }

            pub fn publish(&self, value: $int) {
                self.0.get_or_init(Box::default).store(value, sync::Ordering::Release);
            }

            pub fn observe(&self) -> $int {
                self.0.get_or_init(Box::default).load(sync::Ordering::Acquire)
            }
        }
    )*};
}

relaxed! {
    Relaxed8(AtomicU8, u8);
    Relaxed32(AtomicU32, u32);
    RelaxedUsize(AtomicUsize, usize);
}

impl RelaxedUsize {
    pub unsafe fn read<T>(values: &[Self], look: impl FnOnce(&[usize]) -> T) -> T {
        look(&Vec::from_iter(values.iter().map(Self::get)))
    }

    pub unsafe fn edit<T>(values: &[Self], change: impl FnOnce(&mut [usize]) -> T) -> T {
        let mut plain = Vec::from_iter(values.iter().map(Self::get));
        let result = change(&mut plain);
        values.iter().zip(plain).for_each(|(value, new)| value.set(new));
        result
    }
}

#[derive(Default)]
pub struct Lock<T>(Lazy<loom::sync::Mutex<()>>, std::cell::RefCell<T>);
pub type SpinLock<T> = Lock<T>;
pub type SpinGuard<'a, T> = Guard<'a, T>;

pub struct Guard<'a, T>(std::cell::RefMut<'a, T>, loom::sync::MutexGuard<'a, ()>);

impl<T> Lock<T> {
    pub fn lock(&self) -> Guard<'_, T> {
        let held = self.0.get_or_init(Box::default).lock().unwrap();
        Guard(self.1.borrow_mut(), held)
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let held = self.0.get_or_init(Box::default).try_lock().ok()?;
        Some(Guard(self.1.borrow_mut(), held))
    }
}

pub fn if_unlocked<T, R>(lock: &Lock<T>, work: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
    work(&mut *lock.try_lock()?)
}

pub fn lock_soon<T>(lock: &Lock<T>) -> Option<Guard<'_, T>> {
    lock.try_lock()
}

impl<T> std::ops::Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> std::ops::DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

/// No protocol follows these.
pub struct Links<T>(std::marker::PhantomData<T>);
