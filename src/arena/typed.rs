//! Buffers of plain values other than bytes.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::buffer::Buffer;
use super::buffer::sealed::FromBlock;
use super::handle::Arena;
use crate::error::Error;

/// A [`Buffer`] seen as a slice of `T`.
///
/// ```
/// let arena = rdma_heap::Arena::builder().build()?;
/// let mut halo = arena.alloc_typed::<f64>(512)?;
/// halo[0] = 1.5;
/// assert_eq!(halo.into_buffer().len(), 4096);
/// # Ok::<(), rdma_heap::Error>(())
/// ```
pub struct TypedBuffer<T> {
    buffer: Buffer,
    values: PhantomData<T>,
}

impl Arena {
    /// A buffer of `count` zeroed values, aligned for their type.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    pub fn alloc_typed<T: Pod>(&self, count: usize) -> Result<TypedBuffer<T>, Error> {
        const { assert!(size_of::<T>() != 0, "a typed buffer's values need a size") };
        let mut buffer = self.alloc_aligned(count.saturating_mul(size_of::<T>()), align_of::<T>())?;
        buffer.fill(None);
        Ok(TypedBuffer { buffer, values: PhantomData })
    }
}

impl<T> TypedBuffer<T> {
    /// The same memory as bytes.
    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }
}

/// Gives the buffer back if its address or length does not suit `T`.
impl<T: Pod> TryFrom<Buffer> for TypedBuffer<T> {
    type Error = Buffer;

    fn try_from(buffer: Buffer) -> Result<Self, Buffer> {
        if bytemuck::try_cast_slice::<u8, T>(&buffer).is_ok() {
            Ok(Self { buffer, values: PhantomData })
        } else {
            Err(buffer)
        }
    }
}

impl<T: Pod> Deref for TypedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.buffer)
    }
}

impl<T: Pod> DerefMut for TypedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.buffer)
    }
}

impl<T: Pod + PartialEq> PartialEq for TypedBuffer<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Pod + PartialEq> PartialEq<[T]> for TypedBuffer<T> {
    fn eq(&self, other: &[T]) -> bool {
        **self == *other
    }
}

impl<T: Pod + Eq> Eq for TypedBuffer<T> {}

impl<T: Pod + Hash> Hash for TypedBuffer<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl<T> fmt::Debug for TypedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TypedBuffer").field(&self.buffer).finish()
    }
}
