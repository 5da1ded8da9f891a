//! Segments: a range of memory with the key that covers it.
//!
//! A segment borrows its memory and its registration, so neither can end while it exists. It is the local side of
//! a transfer, and so has no descriptor: those come only from what has remote rights.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

use super::Keys;

/// Memory that a device may read: the local side of a send or an RDMA write.
///
/// It borrows the memory and the registration. A posted transfer outlives that borrow, which is why
/// posting is `unsafe`: keep both alive until the completion.
///
/// ```
/// use rdma_heap::{Arena, testing::TestDevice};
///
/// let nic = rdma_heap::attach(TestDevice::new())?;
/// let message = Arena::builder().build()?.alloc_zeroed(4096)?;
/// let source = nic.locate(&message)?;
///
/// // The three fields of an `ibv_sge`.
/// let (addr, length, lkey) = (source.addr(), source.len(), source.lkey());
/// assert_eq!((addr, length), (message.as_ptr().addr() as u64, 4096));
/// assert!(nic.device().check_local(addr, length, lkey, rdma_heap::Access::LOCAL_READ).is_ok());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Source<'a, K = Keys> {
    address: usize,
    len: usize,
    key: K,
    borrow: PhantomData<&'a [u8]>,
}

/// Memory that a device may write: the local side of a receive or an RDMA read.
///
/// It borrows the memory uniquely, and the registration. Whoever posts it keeps both alive and
/// untouched until the completion, and answers for the bytes that arrive being valid for their type.
///
/// ```
/// use rdma_heap::{Arena, testing::TestDevice};
///
/// let nic = rdma_heap::attach(TestDevice::new())?;
/// let mut inbox = Arena::builder().build()?.alloc_zeroed(4096)?;
/// let (header, body) = nic.locate_mut(&mut inbox[..])?.split_at(64).unwrap();
/// assert_eq!((header.len(), body.len()), (64, 4032));
/// assert!(nic.device().check_sink(&body).is_ok());
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct Sink<'a, K = Keys> {
    address: usize,
    len: usize,
    key: K,
    borrow: PhantomData<&'a mut [u8]>,
}

macro_rules! segment {
    ($segment:ident) => {
        impl<K: Copy> $segment<'_, K> {
            /// Makes a segment. The caller ties its lifetime to the memory and to the registration behind `key`.
            #[inline]
            pub(crate) fn new(address: usize, len: usize, key: K) -> Self {
                Self { address, len, key, borrow: PhantomData }
            }

            /// Some of its bytes, if `range` is inside. The caller keeps the parts of a sink from overlapping.
            #[inline]
            fn part(&self, range: impl RangeBounds<usize>) -> Option<Self> {
                let range = within(range, self.len)?;
                Some(Self { address: self.address + range.start, len: range.len(), ..*self })
            }

            /// The bytes before and from `middle`, with the same key, or `None` if that is past the end.
            #[inline]
            pub fn split_at(self, middle: usize) -> Option<(Self, Self)> {
                self.part(..middle).zip(self.part(middle..))
            }

            /// The address of the first byte, as a work request takes it.
            #[inline]
            pub fn addr(&self) -> u64 {
                self.address as u64
            }

            /// The length in bytes.
            #[inline]
            pub fn len(&self) -> usize {
                self.len
            }

            /// An empty segment may have the default key. Post it as no scatter entry at all: some NICs
            /// take a length of zero to mean 2 GiB.
            #[inline]
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }

            /// The device's key for this memory.
            #[inline]
            pub fn key(&self) -> K {
                self.key
            }
        }

        impl<K: fmt::Debug> fmt::Debug for $segment<'_, K> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($segment))
                    .field("address", &self.address)
                    .field("len", &self.len)
                    .field("key", &self.key)
                    .finish()
            }
        }

        impl $segment<'_, Keys> {
            /// The local key, for an `ibv_sge`.
            #[inline]
            pub fn lkey(&self) -> u32 {
                self.key.lkey
            }
        }
    };
}

segment!(Source);
segment!(Sink);

impl<K: Copy> Source<'_, K> {
    /// The first byte.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        crate::os::memory::pointer(self.address)
    }

    /// Some of its bytes, with the same key, or `None` if `range` is not inside it.
    ///
    /// ```
    /// # let nic = rdma_heap::attach(rdma_heap::testing::TestDevice::new())?;
    /// # let message = rdma_heap::Arena::builder().build()?.alloc_zeroed(4096)?;
    /// let body = nic.locate(&message)?.slice(64..).unwrap();
    /// assert_eq!((body.as_ptr(), body.len()), (message[64..].as_ptr(), 4032));
    /// # Ok::<(), rdma_heap::Error>(())
    /// ```
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Option<Self> {
        self.part(range)
    }
}

impl<K: Copy> Sink<'_, K> {
    /// The first byte.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        crate::os::memory::pointer(self.address)
    }

    /// Some of its bytes, with the same key, or `None` if `range` is not inside it.
    #[inline]
    pub fn slice(&mut self, range: impl RangeBounds<usize>) -> Option<Sink<'_, K>> {
        self.part(range)
    }
}

/// The part of `0..len` that `range` names, if it is inside.
#[inline]
pub(crate) fn within(range: impl RangeBounds<usize>, len: usize) -> Option<Range<usize>> {
    use std::ops::Bound::{Excluded, Included, Unbounded};
    let start = match range.start_bound() {
        Included(&start) => start,
        Excluded(&start) => start.checked_add(1)?,
        Unbounded => 0,
    };
    let end = match range.end_bound() {
        Included(&end) => end.checked_add(1)?,
        Excluded(&end) => end,
        Unbounded => len,
    };
    (start <= end && end <= len).then_some(start..end)
}
