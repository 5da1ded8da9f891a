//! The buffers that a grant can own.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::arena::{Buffer, ExposedBuffer, Lease, SharedBuffer};

/// An owner of bytes, which [`grant`](crate::Attachment::grant) can take.
///
/// | Peers may | Owners |
/// |---|---|
/// | Read and write | `Vec` and `Box<[_]>` of integers or floats, [`Buffer`], [`ExposedBuffer`], `TypedBuffer`, `BytesMut`, `MmapMut` |
/// | Only read | `Bytes`, [`SharedBuffer`], [`Lease`], `String`, `Mmap`, `Arc<[_]>`, and an `Arc` of any of these |
///
/// # Safety
/// Both methods give the same initialised bytes. Until the value is dropped or borrowed mutably again, and however
/// it is moved, they keep their address and their pages, and are used for nothing else. If `memory_mut` gives them,
/// nothing else in this process can reach them, and the value is valid whatever is written there.
pub unsafe trait Grantable: Send + 'static {
    /// The bytes, for peers to read.
    fn memory(&self) -> NonNull<[u8]>;

    /// The bytes, for peers to write, or `None` if they may only read.
    fn memory_mut(&mut self) -> Option<NonNull<[u8]>> {
        None
    }
}

fn bytes_of<T>(values: NonNull<[T]>) -> NonNull<[u8]> {
    NonNull::slice_from_raw_parts(values.cast(), values.len() * size_of::<T>())
}

macro_rules! unique_owners {
    ($([$($generics:tt)*] $owner:ty),*) => {$(
        // SAFETY: it alone owns its values, which lie outside it, have no padding, and are valid with any bits.
        unsafe impl<$($generics)*> Grantable for $owner {
            fn memory(&self) -> NonNull<[u8]> {
                bytes_of(NonNull::from(&self[..]))
            }

            fn memory_mut(&mut self) -> Option<NonNull<[u8]>> {
                Some(bytes_of(NonNull::from(&mut self[..])))
            }
        }
    )*};
}

macro_rules! read_only_owners {
    ($($owner:ty),*) => {$(
        // SAFETY: it keeps its values, which lie outside it and have no padding, and they are only read.
        unsafe impl Grantable for $owner {
            fn memory(&self) -> NonNull<[u8]> {
                bytes_of(NonNull::from(&self[..]))
            }
        }
    )*};
}

macro_rules! owners_of_numbers {
    ($($number:ty),*) => {$(
        unique_owners!([] Vec<$number>, [] Box<[$number]>);
        read_only_owners!(Arc<[$number]>);
    )*};
}

owners_of_numbers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize, f32, f64);
unique_owners!([] Buffer, [] memmap2::MmapMut);
read_only_owners!(SharedBuffer, memmap2::Mmap);

#[cfg(feature = "bytemuck")]
unique_owners!([T: bytemuck::Pod + Send] crate::arena::TypedBuffer<T>);
#[cfg(feature = "bytes")]
unique_owners!([] bytes::BytesMut);
#[cfg(feature = "bytes")]
read_only_owners!(bytes::Bytes);

// SAFETY: it keeps its bytes, which lie outside it. They must stay UTF-8, so they are only read.
unsafe impl Grantable for String {
    fn memory(&self) -> NonNull<[u8]> {
        self.as_bytes().into()
    }
}

// SAFETY: it alone owns its block, whose bytes are initialised and which peers may write in any case.
unsafe impl Grantable for ExposedBuffer {
    fn memory(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(NonNull::new(self.as_ptr()).expect("a block is not at 0"), self.len())
    }

    fn memory_mut(&mut self) -> Option<NonNull<[u8]>> {
        Some(self.memory())
    }
}

// SAFETY: while this lease lives, no other can drop the buffer or borrow it mutably.
unsafe impl Grantable for Lease {
    fn memory(&self) -> NonNull<[u8]> {
        ExposedBuffer::memory(self)
    }
}

// SAFETY: while this `Arc` lives, no other can drop the owner or borrow it mutably.
unsafe impl<B: Grantable + Sync> Grantable for Arc<B> {
    fn memory(&self) -> NonNull<[u8]> {
        B::memory(self)
    }
}
