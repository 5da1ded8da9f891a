//! The traits: implemented from outside with only what they required, and used for all that they promised.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::prelude::*;

/// A device from outside the crate, which counts its live registrations.
#[derive(Default)]
pub struct Outside(pub Arc<AtomicUsize>);

/// The range that was registered. It has only the traits that a key needs.
#[derive(Clone, Copy, Default)]
pub struct Range {
    pub start: u64,
    pub end: u64,
}

/// Is `Send`, and neither `Sync` nor `Clone`.
pub struct Registration(std::marker::PhantomData<std::cell::Cell<()>>);

impl Device for Outside {
    type Key = Range;
    type Registration = Registration;

    fn name(&self) -> &str {
        "outside"
    }

    unsafe fn register(&self, memory: NonNull<[u8]>, _: Access) -> io::Result<(Range, Registration)> {
        self.0.fetch_add(1, SeqCst);
        let start = memory.addr().get() as u64;
        Ok((Range { start, end: start + memory.len() as u64 }, Registration(Default::default())))
    }

    unsafe fn deregister(&self, _: Registration) -> io::Result<()> {
        self.0.fetch_sub(1, SeqCst);
        Ok(())
    }
}

impl RemoteKey for Range {
    type Rkey = Self;

    fn describe(&self, address: u64, length: u64) -> Descriptor<Self> {
        Descriptor { address, length, rkey: *self }
    }
}

struct Owner(Vec<u16>);

impl Deref for Owner {
    type Target = [u16];

    fn deref(&self) -> &[u16] {
        &self.0
    }
}

// SAFETY: the vector is never resized, so its pages stay until it is dropped.
unsafe impl Adoptable for Owner {
    type Element = u16;
}

fn methods<D: Device, K: RemoteKey>() {
    let _: fn(&D) -> &str = D::name;
    let _: fn(&D) -> Limits = D::limits;
    let _: fn(&D) -> Option<u128> = D::identity;
    let _: unsafe fn(&D, NonNull<[u8]>, Access) -> io::Result<(D::Key, D::Registration)> = D::register;
    let _: unsafe fn(&D, D::Registration) -> io::Result<()> = D::deregister;
    let _: fn(&K, u64, u64) -> Descriptor<K::Rkey> = K::describe;
}

fn as_objects(_: &dyn Device<Key = Keys, Registration = Keys>, _: &dyn RemoteKey<Rkey = u32>) {}

fn alias(it: ExposedArena) -> Arena<ExposedBuffer> {
    it
}

fn waiting_can_be_spawned<B: BufferKind>(arena: &Arena<B>) -> impl Future<Output = Result<B, Error>> + Send {
    arena.alloc_async(1)
}

fn segments_are_covariant<'a>(source: Source<'static>, sink: Sink<'static>) -> (Source<'a>, Sink<'a>) {
    (source, sink)
}

implements!([D: Device] D: Send + Sync + 'static);
implements!([D: Device] D::Key: Copy + Default + Send + Sync + 'static);
implements!([D: Device] D::Registration: Send + 'static);
implements!([K: RemoteKey] K::Rkey: Copy);
implements!([B: BufferKind] B: Send + Sync + 'static);
implements!([B: Adoptable] B: Deref<Target = [B::Element]> + 'static);
implements!([B: Adoptable] B::Element: Copy);
implements!([] Verbs: Device<Key = Keys>);
implements!([] memmap2::Mmap: Adoptable<Element = u8>);
implements!([] memmap2::MmapMut: Adoptable<Element = u8>);
implements!([T: Copy + 'static] Vec<T>: Adoptable<Element = T>);
implements!([T: Copy + 'static] Box<[T]>: Adoptable<Element = T>);
