//! Arenas and their buffers.

mod typed_buffer {
    use crate::prelude::*;

    fn methods<T>() {
        let _: fn(TypedBuffer<T>) -> Buffer = TypedBuffer::<T>::into_buffer;
    }

    implements!([T] TypedBuffer<T>: Send, where T: Send);
    implements!([T] TypedBuffer<T>: Sync, where T: Sync);
    implements!([T] TypedBuffer<T>: Unpin, where T: Unpin);
    implements!([T: bytemuck::Pod] TypedBuffer<T>: Deref<Target = [T]> + DerefMut + TryFrom<Buffer, Error = Buffer>);
    implements!([T] TypedBuffer<T>: Debug);
}

mod handle {
    use crate::prelude::*;

    fn default_parameter(it: Arena) -> Arena<Buffer> {
        it
    }

    fn descriptor<D>()
    where
        D: Device<Key: RemoteKey>,
    {
        let _: fn(
            &Arena<ExposedBuffer>,
            &Attachment<D>,
        ) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error> = Arena::<ExposedBuffer>::descriptor::<D>;
    }

    fn alloc_typed<T: bytemuck::Pod>() {
        let _: fn(&Arena, usize) -> Result<TypedBuffer<T>, Error> = Arena::alloc_typed::<T>;
    }

    fn methods() {
        let _: fn() -> ArenaBuilder = Arena::builder;
    }

    fn methods_2<B: BufferKind>() {
        let _: fn(&Arena<B>, usize) -> Result<B, Error> = Arena::<B>::alloc;
        let _: fn(&Arena<B>, usize, usize) -> Result<B, Error> = Arena::<B>::alloc_aligned;
        let _: fn(&Arena<B>, usize) -> Result<B, Error> = Arena::<B>::alloc_zeroed;
        let _: fn(&Arena<B>, &[u8]) -> Result<B, Error> = Arena::<B>::alloc_copy;
        let _: fn(&Arena<B>, usize, Duration) -> Result<B, Error> = Arena::<B>::alloc_timeout;
    }

    async fn alloc_async<B: BufferKind>(this: &Arena<B>, bytes: usize) -> Result<B, Error> {
        Arena::<B>::alloc_async(this, bytes).await
    }

    fn methods_3<B>() {
        let _: fn(&Arena<B>) -> &str = Arena::<B>::name;
        let _: fn(&Arena<B>) -> ArenaStats = Arena::<B>::stats;
    }

    implements!([B] Arena<B>: Clone + Debug + Send + Sync + Unpin);
    implements!([] Arena: allocator_api2::alloc::Allocator);
}

mod arena_builder {
    use crate::prelude::*;

    fn default_parameter(it: ArenaBuilder) -> ArenaBuilder<Buffer> {
        it
    }

    fn methods<B>() {
        let _: fn(ArenaBuilder<B>, usize) -> ArenaBuilder<B> = ArenaBuilder::<B>::reserve;
        let _: fn(ArenaBuilder<B>, usize) -> ArenaBuilder<B> = ArenaBuilder::<B>::limit;
        let _: fn(ArenaBuilder<B>, u32) -> ArenaBuilder<B> = ArenaBuilder::<B>::numa_node;
        let _: fn(ArenaBuilder<B>, Pages) -> ArenaBuilder<B> = ArenaBuilder::<B>::pages;
        let _: fn(ArenaBuilder<B>, usize, usize) -> ArenaBuilder<B> = ArenaBuilder::<B>::fixed;
    }

    fn name<B>(this: ArenaBuilder<B>, name: impl AsRef<str>) -> ArenaBuilder<B> {
        ArenaBuilder::<B>::name(this, name)
    }

    fn expose<B, D: Device>() {
        let _: fn(ArenaBuilder<B>, &Attachment<D>, Access) -> ArenaBuilder<ExposedBuffer> =
            ArenaBuilder::<B>::expose::<D>;
    }

    fn methods_2<B>() {
        let _: fn(ArenaBuilder<B>) -> Result<Arena<B>, Error> = ArenaBuilder::<B>::build;
    }

    implements!([B] ArenaBuilder<B>: Clone + Debug + RefUnwindSafe + Send + Sync + Unpin);
    implements!([B] ArenaBuilder<B>: UnwindSafe);
}

mod arena_stats {
    use crate::prelude::*;

    fn fields(it: ArenaStats) {
        let _: String = it.name;
        let _: Usage = it.in_use;
        let _: Usage = it.held;
        let _: Option<usize> = it.limit;
        let _: u64 = it.refusals;
    }

    implements!([] ArenaStats: Clone + Debug + Eq + PartialEq + RefUnwindSafe + Send);
    implements!([] ArenaStats: Sync + Unpin + UnwindSafe + serde::Serialize);
}

mod buffer {
    use crate::prelude::*;

    fn methods() {
        let _: fn(&Buffer) -> usize = Buffer::len;
        let _: fn(&Buffer) -> bool = Buffer::is_empty;
        let _: fn(&Buffer) -> usize = Buffer::capacity;
        let _: fn(&Buffer) -> *const u8 = Buffer::as_ptr;
        let _: fn(&mut Buffer) -> *mut u8 = Buffer::as_mut_ptr;
        let _: fn(&mut Buffer) -> &mut [MaybeUninit<u8>] = Buffer::spare_capacity_mut;
        let _: unsafe fn(&mut Buffer, usize) = Buffer::set_len;
        let _: fn(&mut Buffer, usize) = Buffer::truncate;
        let _: fn(&mut Buffer) = Buffer::clear;
        let _: fn(&mut Buffer, &[u8]) -> Result<(), Error> = Buffer::extend_from_slice;
        let _: fn(&mut Buffer, usize, u8) -> Result<(), Error> = Buffer::resize;
        let _: fn(Buffer) -> SharedBuffer = Buffer::share;
        let _: fn(Buffer) -> u64 = Buffer::into_wr_id;
        let _: unsafe fn(u64) -> Buffer = Buffer::from_wr_id;
    }

    implements!([] Buffer: AsMut<[u8]> + AsRef<[u8]> + BufferKind + Debug + Deref<Target = [u8]> + DerefMut);
    implements!([] Buffer: Send + Sync + Unpin + bytes::BufMut + std::io::Write);
    implements!([] bytes::Bytes: From<Buffer>);
    implements!([T: bytemuck::Pod] TypedBuffer<T>: TryFrom<Buffer, Error = Buffer>);
}

mod exposed_buffer {
    use crate::prelude::*;

    fn methods() {
        let _: fn(&ExposedBuffer) -> usize = ExposedBuffer::len;
        let _: fn(&ExposedBuffer) -> bool = ExposedBuffer::is_empty;
        let _: fn(&ExposedBuffer) -> *mut u8 = ExposedBuffer::as_ptr;
        let _: fn(&mut ExposedBuffer, usize, &[u8]) -> Result<(), Error> = ExposedBuffer::copy_in;
        let _: fn(&ExposedBuffer, usize, &mut [u8]) -> Result<(), Error> = ExposedBuffer::copy_out;
        let _: fn(&ExposedBuffer, usize) -> Result<&std::sync::atomic::AtomicU64, Error> =
            ExposedBuffer::atomic_u64;
        let _: unsafe fn(&ExposedBuffer) -> &[u8] = ExposedBuffer::as_slice;
        let _: unsafe fn(&mut ExposedBuffer) -> &mut [u8] = ExposedBuffer::as_mut_slice;
        let _: fn(ExposedBuffer) -> u64 = ExposedBuffer::into_wr_id;
        let _: unsafe fn(u64) -> ExposedBuffer = ExposedBuffer::from_wr_id;
    }

    fn descriptor<D>()
    where
        D: Device<Key: RemoteKey>,
    {
        let _: fn(&ExposedBuffer, &Attachment<D>) -> Result<Descriptor<<D::Key as RemoteKey>::Rkey>, Error> =
            ExposedBuffer::descriptor::<D>;
    }

    fn source<'a, D: Device>(
        this: &'a ExposedBuffer,
        on: &'a Attachment<D>,
        range: impl std::ops::RangeBounds<usize>,
    ) -> Result<Source<'a, D::Key>, Error> {
        ExposedBuffer::source::<D>(this, on, range)
    }

    fn sink<'a, D: Device>(
        this: &'a mut ExposedBuffer,
        on: &'a Attachment<D>,
        range: impl std::ops::RangeBounds<usize>,
    ) -> Result<Sink<'a, D::Key>, Error> {
        ExposedBuffer::sink::<D>(this, on, range)
    }

    implements!([] ExposedBuffer: BufferKind + Debug + Send + Sync + Unpin);
}

mod shared_buffer {
    use crate::prelude::*;

    fn methods() {
        let _: fn(&SharedBuffer, usize) -> Option<(SharedBuffer, SharedBuffer)> = SharedBuffer::split_at;
        let _: fn(SharedBuffer) -> Result<Buffer, SharedBuffer> = SharedBuffer::into_buffer;
        let _: fn(SharedBuffer) -> u64 = SharedBuffer::into_wr_id;
        let _: unsafe fn(u64) -> SharedBuffer = SharedBuffer::from_wr_id;
    }

    fn slice(this: &SharedBuffer, range: impl std::ops::RangeBounds<usize>) -> Option<SharedBuffer> {
        SharedBuffer::slice(this, range)
    }

    implements!([] SharedBuffer: AsRef<[u8]> + Clone + Debug + Deref<Target = [u8]> + Send + Sync);
    implements!([] SharedBuffer: Unpin);
    implements!([] bytes::Bytes: From<SharedBuffer>);
}
