//! Attachments, keys, segments and `Verbs`.

mod attachment {
    use crate::prelude::*;

    fn default_parameter(it: Attachment) -> Attachment<Verbs> {
        it
    }

    fn methods<D: Device>() {
        let _: fn(&Attachment<D>) -> &D = Attachment::<D>::device;
        let _: fn(&Attachment<D>, usize) -> Result<(), Error> = Attachment::<D>::reserve;
        let _: fn(Attachment<D>) -> Result<(), Error> = Attachment::<D>::detach;
    }

    fn locate<D: Device, T: Copy>() {
        let _: for<'a> fn(&'a Attachment<D>, &'a [T]) -> Result<Source<'a, D::Key>, Error> =
            Attachment::<D>::locate::<T>;
    }

    fn locate_mut<D: Device, T: Copy>() {
        let _: for<'a> fn(&'a Attachment<D>, &'a mut [T]) -> Result<Sink<'a, D::Key>, Error> =
            Attachment::<D>::locate_mut::<T>;
    }

    fn try_locate<D: Device, T: Copy>() {
        let _: for<'a> fn(&'a Attachment<D>, &'a [T]) -> Result<Source<'a, D::Key>, Error> =
            Attachment::<D>::try_locate::<T>;
    }

    fn try_locate_mut<D: Device, T: Copy>() {
        let _: for<'a> fn(&'a Attachment<D>, &'a mut [T]) -> Result<Sink<'a, D::Key>, Error> =
            Attachment::<D>::try_locate_mut::<T>;
    }

    implements!([D: Device] Attachment<D>: Unpin);
    implements!([D: Device] Attachment<D>: Clone + Debug + Send + Sync);
}

mod verbs {
    use crate::prelude::*;

    fn methods() {
        let _: fn() -> Result<Verbs, Error> = Verbs::open_default;
        let _: fn(&str) -> Result<Verbs, Error> = Verbs::open;
        let _: fn(Verbs) -> Result<Verbs, Error> = Verbs::with_relaxed_ordering;
        let _: fn(Verbs) -> Result<Verbs, Error> = Verbs::with_on_demand_paging;
        let _: fn(&Verbs) -> *mut c_void = Verbs::raw_pd;
        let _: fn(&Verbs) -> *mut c_void = Verbs::raw_context;
    }

    unsafe fn from_raw_pd(pd: *mut c_void, owner: impl Send + 'static) -> Result<Verbs, Error> {
        unsafe { Verbs::from_raw_pd(pd, owner) }
    }

    implements!([] Verbs: Clone + Debug + RefUnwindSafe + Send + Sync + Unpin);
    implements!([] Verbs: UnwindSafe);
}

mod access {
    use crate::prelude::*;

    fn methods() {
        const _: Access = Access::LOCAL_READ;
        const _: Access = Access::LOCAL_WRITE;
        const _: Access = Access::REMOTE_WRITE;
        const _: Access = Access::REMOTE_READ;
        const _: Access = Access::REMOTE_ATOMIC;
        let _: fn(Access, Access) -> bool = Access::contains;
        let _: fn(Access) -> bool = Access::is_remote;
        let _: fn(Access, Access) -> Access = Access::union;
    }

    const fn contains(this: Access, other: Access) -> bool {
        Access::contains(this, other)
    }

    const fn is_remote(this: Access) -> bool {
        Access::is_remote(this)
    }

    const fn union(this: Access, other: Access) -> Access {
        Access::union(this, other)
    }

    implements!([] Access: Clone + Copy + Debug + Eq + Hash + PartialEq);
    implements!([] Access: RefUnwindSafe + Send + Sync + Unpin + UnwindSafe + std::ops::BitOr<Output = Access>);
}

mod descriptor {
    use crate::prelude::*;

    fn literal<Rkey>(address: u64, length: u64, rkey: Rkey) -> Descriptor<Rkey> {
        Descriptor { address, length, rkey }
    }

    fn fields<Rkey>(it: Descriptor<Rkey>) {
        let _: u64 = it.address;
        let _: u64 = it.length;
        let _: Rkey = it.rkey;
    }

    fn default_parameter(it: Descriptor) -> Descriptor<u32> {
        it
    }

    fn methods<Rkey: Copy>() {
        let _: fn(&Descriptor<Rkey>, u64, u64) -> Option<Descriptor<Rkey>> = Descriptor::<Rkey>::slice;
    }

    implements!([Rkey] Descriptor<Rkey>: Send, where Rkey: Send);
    implements!([Rkey] Descriptor<Rkey>: Sync, where Rkey: Sync);
    implements!([Rkey] Descriptor<Rkey>: Unpin, where Rkey: Unpin);
    implements!([Rkey] Descriptor<Rkey>: UnwindSafe, where Rkey: UnwindSafe);
    implements!([Rkey] Descriptor<Rkey>: RefUnwindSafe, where Rkey: RefUnwindSafe);
    implements!([Rkey] Descriptor<Rkey>: serde::Serialize, where Rkey: serde::Serialize);
    implements!(['de, Rkey] Descriptor<Rkey>: serde::Deserialize<'de>, where Rkey: serde::Deserialize<'de>);
    implements!([Rkey: Clone] Descriptor<Rkey>: Clone);
    implements!([Rkey: Copy] Descriptor<Rkey>: Copy);
    implements!([Rkey: Debug] Descriptor<Rkey>: Debug);
    implements!([Rkey: Default] Descriptor<Rkey>: Default);
    implements!([Rkey: PartialEq] Descriptor<Rkey>: PartialEq);
    implements!([Rkey: Eq] Descriptor<Rkey>: Eq);
    implements!([Rkey: Hash] Descriptor<Rkey>: Hash);
}

mod keys {
    use crate::prelude::*;

    fn literal(lkey: u32, rkey: u32) -> Keys {
        Keys { lkey, rkey }
    }

    fn fields(it: Keys) {
        let _: u32 = it.lkey;
        let _: u32 = it.rkey;
    }

    implements!([] Keys: Clone + Copy + Debug + Default + Eq + Hash);
    implements!([] Keys: PartialEq + RefUnwindSafe + RemoteKey<Rkey = u32> + Send + Sync + Unpin);
    implements!([] Keys: UnwindSafe);
}

mod limits {
    use crate::prelude::*;

    fn fields(it: Limits) {
        let _: usize = it.max_len;
        let _: usize = it.max_registrations;
        let _: bool = it.pins;
        let _: bool = it.keyed;
    }

    fn methods() {
        let _: fn() -> Limits = Limits::new;
    }

    const fn new() -> Limits {
        Limits::new()
    }

    implements!([] Limits: Clone + Copy + Debug + Default + Eq + PartialEq);
    implements!([] Limits: RefUnwindSafe + Send + Sync + Unpin + UnwindSafe);
}

mod sink {
    use crate::prelude::*;

    fn default_parameter<'a>(it: Sink<'a>) -> Sink<'a, Keys> {
        it
    }

    fn methods<'i, K: Copy>() {
        let _: fn(&Sink<'i, K>) -> u64 = Sink::<'i, K>::addr;
        let _: fn(&Sink<'i, K>) -> usize = Sink::<'i, K>::len;
        let _: fn(&Sink<'i, K>) -> bool = Sink::<'i, K>::is_empty;
        let _: fn(&Sink<'i, K>) -> K = Sink::<'i, K>::key;
    }

    fn descriptor<'i, K: Copy + RemoteKey>() {
        let _: fn(&Sink<'i, K>) -> Descriptor<K::Rkey> = Sink::<'i, K>::descriptor;
    }

    fn methods_2<'i>() {
        let _: fn(&Sink<'i, Keys>) -> u32 = Sink::<'i, Keys>::lkey;
    }

    fn methods_3<'i, K: Copy>() {
        let _: fn(&Sink<'i, K>) -> *mut u8 = Sink::<'i, K>::as_mut_ptr;
    }

    implements!(['a, K] Sink<'a, K>: Send, where K: Send);
    implements!(['a, K] Sink<'a, K>: Sync, where K: Sync);
    implements!(['a, K] Sink<'a, K>: Unpin, where K: Unpin);
    implements!(['a, K] Sink<'a, K>: RefUnwindSafe, where K: RefUnwindSafe);
    implements!(['a, K: Debug] Sink<'a, K>: Debug);
}

mod source {
    use crate::prelude::*;

    fn default_parameter<'a>(it: Source<'a>) -> Source<'a, Keys> {
        it
    }

    fn methods<'i, K: Copy>() {
        let _: fn(&Source<'i, K>) -> u64 = Source::<'i, K>::addr;
        let _: fn(&Source<'i, K>) -> usize = Source::<'i, K>::len;
        let _: fn(&Source<'i, K>) -> bool = Source::<'i, K>::is_empty;
        let _: fn(&Source<'i, K>) -> K = Source::<'i, K>::key;
    }

    fn descriptor<'i, K: Copy + RemoteKey>() {
        let _: fn(&Source<'i, K>) -> Descriptor<K::Rkey> = Source::<'i, K>::descriptor;
    }

    fn methods_2<'i>() {
        let _: fn(&Source<'i, Keys>) -> u32 = Source::<'i, Keys>::lkey;
    }

    fn methods_3<'i, K: Copy>() {
        let _: fn(&Source<'i, K>) -> *const u8 = Source::<'i, K>::as_ptr;
    }

    implements!(['a, K] Source<'a, K>: Send, where K: Send);
    implements!(['a, K] Source<'a, K>: Sync, where K: Sync);
    implements!(['a, K] Source<'a, K>: Unpin, where K: Unpin);
    implements!(['a, K] Source<'a, K>: UnwindSafe, where K: UnwindSafe);
    implements!(['a, K] Source<'a, K>: RefUnwindSafe, where K: RefUnwindSafe);
    implements!(['a, K: Clone] Source<'a, K>: Clone);
    implements!(['a, K: Copy] Source<'a, K>: Copy);
    implements!(['a, K: Debug] Source<'a, K>: Debug);
}
