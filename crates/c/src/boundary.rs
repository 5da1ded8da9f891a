//! Crossing between C and Rust: errors and panics on the way out, pointers and structs on the way in.

use std::ffi::{c_char, c_int, c_void};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};

use rdma_heap::{Error, ErrorKind};

use crate::last_error;

/// Why this thread's last failed call failed, with the numbers and the fix. Never NULL: it is empty
/// before the first failure. The next failure on this thread overwrites it.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_heap_last_error() -> *const c_char {
    last_error::get()
}

/// An `errno`, whose message has become the thread's last error.
pub struct Failure(c_int);

impl Failure {
    /// Makes `message` the thread's last error.
    #[cold]
    pub(crate) fn new(errno: c_int, message: impl fmt::Display) -> Self {
        last_error::set(&message);
        Self(errno)
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(libc::EINVAL, message)
    }

    fn null(name: &str) -> Self {
        Self::invalid(format_args!("`{name}` is NULL."))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let errno = match error.kind() {
            ErrorKind::InvalidInput => libc::EINVAL,
            ErrorKind::OutOfMemory | ErrorKind::Memlock => libc::ENOMEM,
            ErrorKind::ArenaFull => libc::EAGAIN,
            ErrorKind::TimedOut => libc::ETIMEDOUT,
            ErrorKind::NotInHeap => libc::EFAULT,
            ErrorKind::NotRegistered | ErrorKind::PermissionDenied => libc::EACCES,
            ErrorKind::NoLibrary | ErrorKind::NoProvider => libc::ELIBACC,
            ErrorKind::NoDevice => libc::ENODEV,
            ErrorKind::PortDown => libc::ENETDOWN,
            ErrorKind::Unsupported => libc::EOPNOTSUPP,
            ErrorKind::Forked => libc::EPERM,
            ErrorKind::Revoked => libc::EKEYREVOKED,
            _ => error.raw_os_error().filter(|&errno| errno > 0).unwrap_or(libc::EIO),
        };
        Self::new(errno, error)
    }
}

/// Runs `call`, and turns a panic into an error.
#[inline]
pub fn guarded<T>(call: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    const PANICKED: &str = "rdma-heap has a bug, described on standard error. Please report it.";
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err(Failure::new(libc::ENOTRECOVERABLE, PANICKED)))
}

/// Runs the body of a C function that returns 0 or an `errno`.
#[inline]
pub(crate) fn status(call: impl FnOnce() -> Result<(), Failure>) -> c_int {
    guarded(call).map_or_else(|Failure(errno)| errno, |()| 0)
}

/// Runs the body of a C function that returns a block, or null with `errno` set.
#[inline]
pub(crate) fn block(call: impl FnOnce() -> Result<NonNull<u8>, Failure>) -> *mut c_void {
    match guarded(call) {
        Ok(block) => block.as_ptr().cast(),
        Err(Failure(errno)) => {
            set_errno(errno);
            ptr::null_mut()
        }
    }
}

/// Runs the body of a C function that cleans up, and so must leave the `errno` of whatever failed before it.
#[inline]
pub(crate) fn keeping_errno(call: impl FnOnce()) {
    let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or_default();
    _ = guarded(|| {
        call();
        Ok(())
    });
    set_errno(errno);
}

/// Sets this thread's `errno`.
#[inline]
pub fn set_errno(errno: c_int) {
    // SAFETY: `__errno_location` gives this thread's own `errno`, which is always there to write.
    unsafe { libc::__errno_location().write(errno) };
}

/// Borrows what an argument points to, or fails with its `name` if it is null.
///
/// # Safety
/// `pointer` is null, or points to a `T` that outlives the result.
pub(crate) unsafe fn required<'a, T>(pointer: *const T, name: &str) -> Result<&'a T, Failure> {
    // SAFETY: `as_ref` tests for null, and any other pointer is to a `T` that outlives the reference.
    unsafe { pointer.as_ref() }.ok_or_else(|| Failure::null(name))
}

/// A place for a result. It is cleared first, so that it is safe to clean up after a failure.
///
/// # Safety
/// `pointer` is null, or has room for a `T` while the result lives.
pub(crate) unsafe fn output<'a, T: Default>(pointer: *mut T, name: &str) -> Result<&'a mut T, Failure> {
    let mut place = NonNull::new(pointer).ok_or_else(|| Failure::null(name))?;
    // SAFETY: `place` is not null, so it has room for a `T`, and the write makes it a valid one before it is
    // borrowed.
    unsafe {
        place.write(T::default());
        Ok(place.as_mut())
    }
}

/// Fails unless `size` could be that of some version of a struct. They grow by whole 64-bit fields.
fn check_size(size: usize, least: usize, name: &str) -> Result<(), Failure> {
    if (least..=4096).contains(&size) && size.is_multiple_of(8) {
        return Ok(());
    }
    Err(Failure::invalid(format_args!("{size} is not the size of `{name}`. Pass `sizeof *{name}`.")))
}

/// Fills a struct of which the caller may have an older or a newer version. What we lack is zero.
///
/// # Safety
/// `to` is null, or has room for `size` bytes.
pub(crate) unsafe fn write_sized<T>(value: &T, to: *mut T, size: usize, name: &str) -> Result<(), Failure> {
    let to = NonNull::new(to).ok_or_else(|| Failure::null(name))?.cast::<u8>();
    check_size(size, 1, name)?;
    // SAFETY: `to` is not null, so it has room for `size` bytes. No more are written, and no more are read than
    // `value` has.
    unsafe {
        to.write_bytes(0, size);
        to.copy_from_nonoverlapping(NonNull::from(value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// Reads a struct of which the caller may have an older or a newer version. What the caller lacks
/// keeps its default, and what we lack must be zero.
///
/// # Safety
/// `from` has `size` bytes, and any bytes are a `T`.
pub(crate) unsafe fn read_sized<T: Default>(from: *const T, size: usize, name: &str) -> Result<T, Failure> {
    // The size of a pointer is the usual slip, and would silently drop every option but the first.
    check_size(size, size_of::<*const T>() + 1, name)?;
    let (mut value, known) = (T::default(), size.min(size_of::<T>()));
    // SAFETY: `from` has `size` bytes, of which the first `known` fit in `value`. Any bytes are a valid `T`.
    let unknown = unsafe {
        ptr::copy_nonoverlapping(from.cast::<u8>(), (&raw mut value).cast(), known);
        std::slice::from_raw_parts(from.cast::<u8>().add(known), size - known)
    };
    if unknown.iter().any(|&byte| byte != 0) {
        let message =
            format_args!("`{name}` sets a field that this librdma_heap is too old for. Upgrade it.");
        return Err(Failure::new(libc::E2BIG, message));
    }
    Ok(value)
}
