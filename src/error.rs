//! The crate's one error type.
//!
//! The errors that mean a lack of memory keep their figures, and are put into words only when printed. So making one
//! allocates nothing.

use std::sync::Arc;
use std::{fmt, io};

use crate::size::Size;
use crate::space::Failure;

/// What went wrong, with the numbers and the fix in its message.
///
/// Match on [`kind`](Self::kind); the wording may change. Running out of memory is reported without
/// allocating.
///
/// ```
/// use rdma_heap::{ErrorKind, testing::TestDevice};
///
/// let nic = rdma_heap::attach(TestDevice::new())?;
/// let on_the_stack = [0u8; 64];
/// let error = nic.locate(&on_the_stack[..]).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::NotInHeap);
/// assert!(error.to_string().contains("RegistrationCache")); // the fix
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    errno: Option<i32>,
    message: Message,
}

#[derive(Clone)]
enum Message {
    Text(Arc<str>),
    Fixed(&'static str),
    Space(Failure),
    ArenaFull { name: Arc<str>, figures: Fullness },
    NotInHeap { address: usize, len: usize, begins_inside: bool },
}

/// How an arena stood when it refused `wanted` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Fullness {
    pub(crate) wanted: usize,
    pub(crate) in_use: usize,
    /// In slabs and large blocks.
    pub(crate) taken: usize,
    /// Taken from the heap, in use or not.
    pub(crate) held: usize,
    pub(crate) limit: usize,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting cannot be honoured.
    InvalidInput,
    /// The kernel gave no memory, or the heap is at its limit.
    OutOfMemory,
    /// The arena is at its limit. Freeing a buffer makes room.
    ArenaFull,
    /// The arena was still at its limit when the time ran out.
    TimedOut,
    /// The memory is not the heap's.
    NotInHeap,
    /// The memory is the heap's, but this call may not register it with this device.
    NotRegistered,
    /// The limit on pinned memory (`ulimit -l`) is too low.
    Memlock,
    /// The device's library is not installed.
    NoLibrary,
    /// The kernel has a device, but the library has no provider for it.
    NoProvider,
    /// There is no device, or none of that name.
    NoDevice,
    /// This user may not open the device.
    PermissionDenied,
    /// No port of the device is up.
    PortDown,
    /// The device or the kernel cannot do what was asked.
    Unsupported,
    /// The device refused for a reason of its own.
    Device,
    /// The handle was made by the parent of this forked process.
    Forked,
    /// Peers' access to this memory has been ended for good.
    Revoked,
}

impl Error {
    /// An error of your own, for a [`Device`](crate::Device) that has more to say than an `errno`. Returned from
    /// [`register`](crate::Device::register), it reaches the caller as it is. The heap takes `OutOfMemory` and
    /// `Memlock` as the cue to release idle registrations and try again.
    ///
    /// ```
    /// use rdma_heap::{Error, ErrorKind};
    ///
    /// let error = Error::new(ErrorKind::PortDown, "fpga0 has no link. Check its cable.").with_raw_os_error(100);
    /// assert_eq!(error.raw_os_error(), Some(100));
    ///
    /// // `Device::register` returns it as an `io::Error`.
    /// assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::NetworkDown);
    /// ```
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let _essential = crate::os::Essential::begin();
        Self { kind, errno: None, message: Message::Text(message.to_string().into()) }
    }

    /// An error that costs no allocation, for outcomes that callers meet in a loop.
    pub(crate) const fn fixed(kind: ErrorKind, message: &'static str) -> Self {
        Self { kind, errno: None, message: Message::Fixed(message) }
    }

    /// For a range that is not all in the heap. `begins_inside` means that only its end is out of place.
    pub(crate) fn not_in_heap(address: usize, len: usize, begins_inside: bool) -> Self {
        Self {
            kind: ErrorKind::NotInHeap,
            errno: None,
            message: Message::NotInHeap { address, len, begins_inside },
        }
    }

    pub(crate) fn arena_full(kind: ErrorKind, name: Arc<str>, figures: Fullness) -> Self {
        Self { kind, errno: None, message: Message::ArenaFull { name, figures } }
    }

    /// Sets what [`raw_os_error`](Self::raw_os_error) gives.
    #[must_use]
    pub fn with_raw_os_error(self, errno: i32) -> Self {
        self.with_errno(Some(errno))
    }

    pub(crate) fn with_errno(self, errno: Option<i32>) -> Self {
        Self { errno, ..self }
    }

    /// Whether releasing idle memory might let the same call succeed.
    pub(crate) fn is_shortage(&self) -> bool {
        matches!(self.kind, ErrorKind::OutOfMemory | ErrorKind::Memlock) || self.errno == Some(libc::ENOMEM)
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The `errno` that the kernel or the device gave, if either was asked.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.errno
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.message {
            Message::Text(text) => f.write_str(text),
            Message::Fixed(text) => f.write_str(text),
            Message::Space(failure) => failure.fmt(f),
            Message::ArenaFull { name, figures: Fullness { wanted, in_use, taken, held, limit } } => {
                let verb = if self.kind == ErrorKind::TimedOut { "timed out with" } else { "has" };
                write!(
                    f,
                    "arena {name:?} {verb} no room for {}: its buffers take {} of its limit of {}",
                    Size(*wanted),
                    Size(*taken),
                    Size(*limit)
                )?;
                if *in_use < taken / 2 {
                    write!(f, " (they are only {}, but each small size takes a slab)", Size(*in_use))?;
                }
                if in_use.saturating_add(*wanted) <= limit / 4 * 3 {
                    write!(
                        f,
                        ". It is fragmented, and holds {} for {} in use: copy the buffers that `should_move` names",
                        Size(*held),
                        Size(*in_use)
                    )?;
                }
                f.write_str(". Free a buffer, use a call that waits for one, or raise the limit.")
            }
            Message::NotInHeap { address, len, begins_inside: true } => write!(
                f,
                "the {} at {address:#x} run past the end of their block. Check the length.",
                Size(*len)
            ),
            Message::NotInHeap { address, len, begins_inside: false } => write!(
                f,
                "the {} at {address:#x} are not in the heap. Make `RdmaHeap` the #[global_allocator] or use an \
                 `Arena`; for stack, static and foreign memory, use a `RegistrationCache`.",
                Size(*len)
            ),
        }
    }
}

/// Shows the message, since this is what `unwrap` and a failed `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let kind = match failure {
            Failure::Occupied { .. } => ErrorKind::InvalidInput,
            Failure::NoTransparent(_) | Failure::NoHugetlb { .. } => ErrorKind::Unsupported,
            _ => ErrorKind::OutOfMemory,
        };
        Self { kind, errno: None, message: Message::Space(failure) }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind {
            ErrorKind::InvalidInput | ErrorKind::NotInHeap => io::ErrorKind::InvalidInput,
            ErrorKind::OutOfMemory | ErrorKind::ArenaFull | ErrorKind::Memlock => io::ErrorKind::OutOfMemory,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::NoLibrary | ErrorKind::NoProvider | ErrorKind::NoDevice => io::ErrorKind::NotFound,
            ErrorKind::PermissionDenied | ErrorKind::Revoked => io::ErrorKind::PermissionDenied,
            ErrorKind::PortDown => io::ErrorKind::NetworkDown,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::NotRegistered | ErrorKind::Device | ErrorKind::Forked => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
