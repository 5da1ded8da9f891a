//! Copying to and from bytes that a peer or another process may change at any moment.
//!
//! Through a shared borrow, every access is an atomic one to a whole aligned word, so that no two can race with
//! different sizes. A load is relaxed, which makes it sound on a read-only mapping too.

use std::ops::{Range, RangeBounds};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use crate::device::within;
use crate::error::{Error, ErrorKind};

const WORD: usize = size_of::<u64>();

pub(crate) struct Words<'a> {
    words: &'a [AtomicU64],
    /// In bytes.
    len: usize,
}

impl<'a> Words<'a> {
    /// # Safety
    /// `start` is aligned to a word. For `'a`, all the words that `len` bytes touch are mapped and initialised,
    /// and this process has only atomic access to them. If they are read-only, they are only copied out.
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> Self {
        // SAFETY: the words are aligned, mapped and initialised for `'a`, and atomics may change under a shared
        // borrow.
        Self { words: unsafe { std::slice::from_raw_parts(start.cast(), len.div_ceil(WORD)) }, len }
    }

    /// The range, if it is inside the bytes.
    pub(crate) fn checked(&self, range: impl RangeBounds<usize>) -> Result<Range<usize>, Error> {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        within(bounds, self.len).ok_or_else(|| {
            let shown =
                within(bounds, usize::MAX).map_or(format!("{bounds:?}"), |range| format!("{range:?}"));
            Error::new(
                ErrorKind::InvalidInput,
                format_args!("bytes {shown} are not inside a buffer of {}.", self.len),
            )
        })
    }

    pub(crate) fn clear(&self) {
        self.words.iter().for_each(|word| word.store(0, Relaxed));
    }

    /// # Safety
    /// The words are writable, and no other thread of this process uses them meanwhile.
    pub(crate) unsafe fn copy_in(&self, offset: usize, data: &[u8]) -> Result<(), Error> {
        let range = self.checked(offset..offset.saturating_add(data.len()))?;
        let (head, rest) = data.split_at((offset.next_multiple_of(WORD) - offset).min(data.len()));
        let (whole, tail) = rest.as_chunks::<WORD>();
        for (word, bytes) in self.words[offset.div_ceil(WORD)..].iter().zip(whole) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        let start = self.words.as_ptr().cast::<u8>().cast_mut();
        for (at, &byte) in (offset..).zip(head).chain((range.end - tail.len()..).zip(tail)) {
            // SAFETY: the byte is in the checked range, and the caller keeps accesses of another size away.
            unsafe { AtomicU8::from_ptr(start.add(at)) }.store(byte, Relaxed);
        }
        Ok(())
    }

    pub(crate) fn copy_out(&self, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        self.checked(offset..offset.saturating_add(out.len()))?;
        let mut words = self.words[offset / WORD..].iter().map(|word| word.load(Relaxed).to_ne_bytes());
        let skip = offset % WORD;
        let (head, rest) = out.split_at_mut((WORD - skip).min(out.len()));
        head.copy_from_slice(&words.next().unwrap_or_default()[skip..][..head.len()]);
        let (whole, tail) = rest.as_chunks_mut::<WORD>();
        for (bytes, word) in whole.iter_mut().zip(&mut words) {
            *bytes = word;
        }
        tail.copy_from_slice(&words.next().unwrap_or_default()[..tail.len()]);
        Ok(())
    }

    pub(crate) fn atomic_u64(&self, offset: usize) -> Result<&'a AtomicU64, Error> {
        self.checked(offset..offset.saturating_add(WORD))?;
        if !offset.is_multiple_of(WORD) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format_args!("a word's offset must be a multiple of 8, not {offset}."),
            ));
        }
        Ok(&self.words[offset / WORD])
    }
}
