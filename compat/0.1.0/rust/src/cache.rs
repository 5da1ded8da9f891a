//! The registration cache.

mod adopt_error {
    use crate::prelude::*;

    fn fields<B>(it: AdoptError<B>) {
        let _: Error = it.error;
        let _: B = it.buffer;
    }

    implements!([B] AdoptError<B>: Send, where B: Send);
    implements!([B] AdoptError<B>: Sync, where B: Sync);
    implements!([B] AdoptError<B>: Unpin, where B: Unpin);
    implements!([B] AdoptError<B>: UnwindSafe, where B: UnwindSafe);
    implements!([B] AdoptError<B>: RefUnwindSafe, where B: RefUnwindSafe);
    implements!([B] Error: From<AdoptError<B>>);
    implements!([B] AdoptError<B>: Debug + Display + std::error::Error);
}

mod adopted {
    use crate::prelude::*;

    fn default_parameter<B>(it: Adopted<B>) -> Adopted<B, Verbs> {
        it
    }

    fn methods<B, D: Device>() {
        let _: fn(Adopted<B, D>) -> B = Adopted::<B, D>::give_back;
    }

    implements!([B, D: Device] Adopted<B, D>: Send, where B: Send);
    implements!([B, D: Device] Adopted<B, D>: Sync, where B: Sync);
    implements!([B, D: Device] Adopted<B, D>: Unpin, where B: Unpin, D::Key: Unpin);
    implements!([B: Adoptable, D: Device] Adopted<B, D>: Deref<Target = [B::Element]>);
    implements!([B: Adoptable + DerefMut, D: Device] Adopted<B, D>: DerefMut);
    implements!([B, D: Device] Adopted<B, D>: Debug);
}

mod cache_builder {
    use crate::prelude::*;

    fn methods() {
        let _: fn(CacheBuilder, usize) -> CacheBuilder = CacheBuilder::max_entries;
        let _: fn(CacheBuilder, usize) -> CacheBuilder = CacheBuilder::max_bytes;
        let _: fn(CacheBuilder, bool) -> CacheBuilder = CacheBuilder::watch;
        let _: unsafe fn(CacheBuilder) -> CacheBuilder = CacheBuilder::keep_remote;
    }

    fn build<D: Device>() {
        let _: fn(CacheBuilder, &Attachment<D>) -> Result<RegistrationCache<D>, Error> =
            CacheBuilder::build::<D>;
    }

    implements!([] CacheBuilder: Clone + Debug + RefUnwindSafe + Send + Sync + Unpin);
    implements!([] CacheBuilder: UnwindSafe);
}

mod cache_mode {
    use crate::prelude::*;

    fn variants() {
        let _: CacheMode = CacheMode::Watching;
        let _: fn(Unwatchable) -> CacheMode = CacheMode::Unwatched;
    }

    implements!([] CacheMode: Clone + Copy + Debug + Default + Display + Eq);
    implements!([] CacheMode: PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe);
    implements!([] CacheMode: serde::Serialize);
}

mod cache_stats {
    use crate::prelude::*;

    fn fields(it: CacheStats) {
        let _: CacheMode = it.mode;
        let _: u64 = it.hits;
        let _: u64 = it.misses;
        let _: u64 = it.evictions;
        let _: u64 = it.invalidations;
        let _: u64 = it.unwatchable;
        let _: Option<Unwatchable> = it.last_unwatchable;
        let _: usize = it.entries;
        let _: usize = it.held;
        let _: usize = it.bytes;
        let _: usize = it.max_entries;
        let _: usize = it.max_bytes;
    }

    implements!([] CacheStats: Clone + Debug + Default + Eq + PartialEq + RefUnwindSafe);
    implements!([] CacheStats: Send + Sync + Unpin + UnwindSafe + serde::Serialize);
}

mod raw_guard {
    use crate::prelude::*;

    fn default_parameter<'a>(it: RawGuard<'a>) -> RawGuard<'a, Verbs> {
        it
    }

    fn methods<'i, D: Device>() {
        let _: fn(&RawGuard<'i, D>) -> D::Key = RawGuard::<'i, D>::key;
        let _: for<'s> fn(&'s RawGuard<'i, D>) -> Source<'s, D::Key> = RawGuard::<'i, D>::source;
        let _: for<'s> fn(&'s mut RawGuard<'i, D>) -> Sink<'s, D::Key> = RawGuard::<'i, D>::sink;
        let _: fn(RawGuard<'i, D>) -> RawGuard<'static, D> = RawGuard::<'i, D>::into_owned;
        let _: fn(RawGuard<'i, D>) -> Result<(), Error> = RawGuard::<'i, D>::release;
    }

    implements!(['a, D: Device] RawGuard<'a, D>: Send + Sync);
    implements!(['a, D: Device] RawGuard<'a, D>: Unpin, where D::Key: Unpin);
    implements!(['a, D: Device] RawGuard<'a, D>: Debug);
}

mod registration_cache {
    use crate::prelude::*;

    fn default_parameter(it: RegistrationCache) -> RegistrationCache<Verbs> {
        it
    }

    fn adopt<D: Device, B: Adoptable>() {
        let _: fn(&RegistrationCache<D>, B) -> Result<Adopted<B, D>, AdoptError<B>> =
            RegistrationCache::<D>::adopt::<B>;
    }

    fn adopt_mut<D: Device, B: Adoptable + DerefMut>() {
        let _: fn(&RegistrationCache<D>, B) -> Result<Adopted<B, D>, AdoptError<B>> =
            RegistrationCache::<D>::adopt_mut::<B>;
    }

    fn methods() {
        let _: fn() -> CacheBuilder = RegistrationCache::builder;
    }

    fn methods_2<D: Device>() {
        let _: fn(&Attachment<D>) -> Result<RegistrationCache<D>, Error> = RegistrationCache::<D>::new;
        let _: unsafe fn(&RegistrationCache<D>, *const u8, usize, Access) -> Result<RawGuard<'_, D>, Error> =
            RegistrationCache::<D>::register_raw;
        let _: fn(&RegistrationCache<D>, *const u8, usize) = RegistrationCache::<D>::invalidate;
        let _: fn(&RegistrationCache<D>) = RegistrationCache::<D>::flush;
        let _: fn(&RegistrationCache<D>) -> CacheStats = RegistrationCache::<D>::stats;
        let _: fn(&RegistrationCache<D>) -> &Attachment<D> = RegistrationCache::<D>::attachment;
    }

    fn register<D: Device, T: Copy>() {
        let _: for<'a> fn(&'a RegistrationCache<D>, &'a [T]) -> Result<SourceGuard<'a, D>, Error> =
            RegistrationCache::<D>::register::<T>;
    }

    fn register_mut<D: Device, T: Copy>() {
        let _: for<'a> fn(&'a RegistrationCache<D>, &'a mut [T]) -> Result<SinkGuard<'a, D>, Error> =
            RegistrationCache::<D>::register_mut::<T>;
    }

    fn expose<D: Device, T: Copy>() {
        let _: for<'a> fn(&'a RegistrationCache<D>, &'a [T]) -> Result<SourceGuard<'a, D>, Error> =
            RegistrationCache::<D>::expose::<T>;
    }

    fn expose_mut<D: Device, T: Copy>() {
        let _: for<'a> unsafe fn(
            &'a RegistrationCache<D>,
            &'a mut [T],
            Access,
        ) -> Result<SinkGuard<'a, D>, Error> = RegistrationCache::<D>::expose_mut::<T>;
    }

    implements!([D: Device] RegistrationCache<D>: Send + Sync + Unpin);
    implements!([D: Device] RegistrationCache<D>: Clone + Debug);
}

mod sink_guard {
    use crate::prelude::*;

    fn default_parameter<'a>(it: SinkGuard<'a>) -> SinkGuard<'a, Verbs> {
        it
    }

    fn methods<'i, D: Device>() {
        let _: for<'s> fn(&'s mut SinkGuard<'i, D>) -> Sink<'s, D::Key> = SinkGuard::<'i, D>::sink;
        let _: for<'s> fn(&'s SinkGuard<'i, D>) -> Source<'s, D::Key> = SinkGuard::<'i, D>::source;
    }

    fn methods_2<'i, D: Device>() {
        let _: fn(SinkGuard<'i, D>) -> Result<(), Error> = SinkGuard::<'i, D>::release;
    }

    implements!(['a, D: Device] SinkGuard<'a, D>: Send + Sync);
    implements!(['a, D: Device] SinkGuard<'a, D>: Unpin, where D::Key: Unpin);
    implements!(['a, D: Device] SinkGuard<'a, D>: Debug);
}

mod source_guard {
    use crate::prelude::*;

    fn default_parameter<'a>(it: SourceGuard<'a>) -> SourceGuard<'a, Verbs> {
        it
    }

    fn methods<'i, D: Device>() {
        let _: for<'s> fn(&'s SourceGuard<'i, D>) -> Source<'s, D::Key> = SourceGuard::<'i, D>::source;
    }

    fn methods_2<'i, D: Device>() {
        let _: fn(SourceGuard<'i, D>) -> Result<(), Error> = SourceGuard::<'i, D>::release;
    }

    implements!(['a, D: Device] SourceGuard<'a, D>: Send + Sync);
    implements!(['a, D: Device] SourceGuard<'a, D>: Unpin, where D::Key: Unpin);
    implements!(['a, D: Device] SourceGuard<'a, D>: Debug);
}

mod unwatchable {
    use crate::prelude::*;

    fn variants() {
        let _: Unwatchable = Unwatchable::Disabled;
        let _: Unwatchable = Unwatchable::UnkeyedDevice;
        let _: Unwatchable = Unwatchable::Forbidden;
        let _: Unwatchable = Unwatchable::OldKernel;
        let _: Unwatchable = Unwatchable::NoResources;
        let _: Unwatchable = Unwatchable::Closed;
        let _: Unwatchable = Unwatchable::Forked;
        let _: Unwatchable = Unwatchable::UnknownMapping;
        let _: Unwatchable = Unwatchable::SharedMapping;
        let _: Unwatchable = Unwatchable::FileMapping;
        let _: Unwatchable = Unwatchable::DeviceMemory;
        let _: Unwatchable = Unwatchable::WatchedByAnother;
        let _: Unwatchable = Unwatchable::Unsupported;
    }

    implements!([] Unwatchable: Clone + Copy + Debug + Display + Eq + Hash);
    implements!([] Unwatchable: PartialEq + RefUnwindSafe + Send + Sync + Unpin + UnwindSafe);
    implements!([] Unwatchable: serde::Serialize);
}
