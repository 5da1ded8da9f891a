//! Segments: a range of memory with the key that covers it.

use std::marker::PhantomData;

use super::{Descriptor, Keys, RemoteKey};

/// Memory that a device may read: the local side of a send or an RDMA write.
///
/// It borrows the memory and the registration. A posted transfer outlives that borrow, which is why
/// posting is `unsafe`: keep both alive until the completion.
#[derive(Clone, Copy, Debug)]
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
#[derive(Debug)]
pub struct Sink<'a, K = Keys> {
    address: usize,
    len: usize,
    key: K,
    borrow: PhantomData<&'a mut [u8]>,
}

macro_rules! segment {
    ($segment:ident) => {
        impl<K: Copy> $segment<'_, K> {
            /// The caller ties the lifetime to the memory and to the registration behind `key`.
            #[inline]
            pub(crate) fn new(address: usize, len: usize, key: K) -> Self {
                Self { address, len, key, borrow: PhantomData }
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

            /// An empty segment has the default key. Post it as no scatter entry at all: some NICs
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

            /// What a peer needs. It works only if the memory was registered with remote rights.
            pub fn descriptor(&self) -> Descriptor<K::Rkey>
            where
                K: RemoteKey,
            {
                self.key.describe(self.addr(), self.len as u64)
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
}

impl<K: Copy> Sink<'_, K> {
    /// The first byte.
    #[inline]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        crate::os::memory::pointer(self.address)
    }
}
