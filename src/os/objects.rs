//! Asking the dynamic loader which program or library has an address.
//!
//! It asks through `_dl_find_object`, which takes no lock, once [`prepare`] has found that. Otherwise it asks through
//! `dl_iterate_phdr`, which takes one of the loader's, as the unwinder itself does before glibc 2.35.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use super::fork::NoFork;
use super::memory;

/// An object's first bytes have its ELF headers and its build ID, so they tell one build from another.
pub(crate) const HEAD: usize = 1024;

type FindObject = unsafe extern "C" fn(address: usize, found: *mut Found) -> c_int;

static FIND_OBJECT: OnceLock<FindObject> = OnceLock::new();

/// `struct dl_find_object` of <dlfcn.h>, as it is on x86-64 and aarch64.
#[repr(C)]
struct Found {
    flags: u64,
    start: usize,
    end: usize,
    link_map: *const LinkMap,
    rest: [u64; 8],
}

/// The first fields of `struct link_map` of <link.h>.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Object<'a> {
    addresses: Range<usize>,
    /// The path by which it was loaded, which is empty for the program.
    pub(crate) name: &'a CStr,
}

impl Object<'_> {
    pub(crate) fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    /// For a library, these are the first bytes of its file.
    pub(crate) fn head(&self) -> &[u8; HEAD] {
        // SAFETY: rounded down, they lie in the first page of an object that is loaded while `self` lives. That
        // page has the headers, which the loader reads too and which nothing writes.
        unsafe { &*memory::pointer(self.addresses.start / HEAD * HEAD).cast() }
    }
}

/// Looks for `_dl_find_object`. Linking to it, even weakly, would keep our libraries from loading on an older
/// glibc. Call it with no lock held; it may allocate.
pub(crate) fn prepare() {
    // SAFETY: `RTLD_DEFAULT` is always valid, and the name is terminated.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"_dl_find_object".as_ptr()) };
    if symbol.is_null() {
        // SAFETY: takes nothing. This keeps our failure from the program's next `dlerror`.
        unsafe { libc::dlerror() };
    } else {
        // SAFETY: <dlfcn.h> gives the function this type.
        _ = FIND_OBJECT.set(unsafe { mem::transmute::<*mut c_void, FindObject>(symbol) });
    }
}

/// The object that has this address. Call it with no lock held, and with no `fork` under way, since a child would
/// find the loader's lock taken.
///
/// # Safety
/// If there is one, it stays loaded for `'a`.
pub(crate) unsafe fn at<'a>(address: usize, _: &NoFork) -> Option<Object<'a>> {
    // SAFETY: both need only that the object stays loaded, which the caller sees to.
    unsafe {
        match FIND_OBJECT.get() {
            Some(&find_object) => look_up(find_object, address),
            None => search(address),
        }
    }
}

/// # Safety
/// The object at `address`, if any, stays loaded for `'a`.
unsafe fn look_up<'a>(find_object: FindObject, address: usize) -> Option<Object<'a>> {
    let mut found = Found { flags: 0, start: 0, end: 0, link_map: ptr::null(), rest: [0; _] };
    // SAFETY: it takes any address, and `found` is as large as the struct that it fills.
    if unsafe { find_object(address, &raw mut found) } != 0 {
        return None;
    }
    // SAFETY: a loaded object has a link map, with a terminated name, until it is unloaded.
    let name = unsafe { CStr::from_ptr((*found.link_map).name) };
    Some(Object { addresses: found.start..found.end, name })
}

/// # Safety
/// The object at `address`, if any, stays loaded for `'a`.
unsafe fn search<'a>(address: usize) -> Option<Object<'a>> {
    struct Search<'a> {
        address: usize,
        found: Option<Object<'a>>,
    }

    /// Returns 0 to go on.
    unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the loader passes an object's description, and the search that we lent it.
        let (info, search) = unsafe { (&*info, &mut *search.cast::<Search<'_>>()) };
        // SAFETY: the loader gives this many headers.
        let headers = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        // ELF has the segments in the order of their addresses.
        let mut segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let Some(first) = segments.next() else { return 0 };
        let last = segments.next_back().unwrap_or(first);
        let loaded = |address: u64| info.dlpi_addr.wrapping_add(address) as usize;
        let addresses = loaded(first.p_vaddr)..loaded(last.p_vaddr.wrapping_add(last.p_memsz));
        if addresses.contains(&search.address) {
            // SAFETY: the name is terminated, and lasts until the object is unloaded.
            search.found = Some(Object { addresses, name: unsafe { CStr::from_ptr(info.dlpi_name) } });
        }
        search.found.is_some().into()
    }

    let mut search = Search { address, found: None };
    // SAFETY: the callback gets the search that it expects, which outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_asking_find_the_program_a_library_and_nothing_for_the_stack() {
        prepare();
        let (on_stack, no_fork) = (0, NoFork::new());
        // SAFETY: the name is terminated.
        let in_libc = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"getppid".as_ptr()) }.addr();
        // SAFETY: neither the program nor libc is ever unloaded.
        let both = |address| unsafe { [at(address, &no_fork), search(address)] };

        let [library, searched] = both(in_libc).map(Option::unwrap);
        assert_eq!(library, searched);
        assert!(library.addresses.contains(&in_libc));
        assert!(std::fs::read(library.name.to_str().unwrap()).unwrap().starts_with(library.head()));
        assert_eq!(both((prepare as *const ()).addr()).map(|program| program.unwrap().name), [c"", c""]);
        assert_eq!(both((&raw const on_stack).addr()), [None, None]);
    }
}
