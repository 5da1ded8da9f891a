//! Asking the dynamic loader which program or library has an address.
//!
//! It asks as the unwinder does, and so takes no lock that taking a stack has not already taken: through
//! `_dl_find_object`, which has none, or before glibc 2.35 through `dl_iterate_phdr`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::{ptr, slice};

use super::fork::NoFork;

// Stable Rust has no weak symbols. The pointer is weak too, since a program may have two versions of this crate.
std::arch::global_asm!(
    ".pushsection .data.rel.ro.rdma_heap_find_object, \"aw\"",
    ".balign 8",
    ".weak rdma_heap_find_object",
    ".hidden rdma_heap_find_object",
    ".weak _dl_find_object",
    "rdma_heap_find_object:",
    ".quad _dl_find_object",
    ".popsection",
);

type FindObject = unsafe extern "C" fn(address: usize, found: *mut Found) -> c_int;

unsafe extern "C" {
    safe static rdma_heap_find_object: Option<FindObject>;
}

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
    pub(crate) addresses: Range<usize>,
    /// The path by which it was loaded, which is empty for the program.
    pub(crate) name: &'a CStr,
}

/// The object that has this address. Call it with no lock held.
///
/// # Safety
/// If there is one, it stays loaded for `'a`.
pub(crate) unsafe fn at<'a>(address: usize) -> Option<Object<'a>> {
    // SAFETY: both need only that the object stays loaded, which the caller sees to.
    unsafe {
        match rdma_heap_find_object {
            Some(find_object) => look_up(find_object, address),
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

    // A forked child would find the loader's lock taken.
    let _no_fork = NoFork::try_new()?;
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
        let on_stack = 0;
        // SAFETY: neither the program nor libc is ever unloaded, and the name is terminated.
        unsafe {
            let in_libc = libc::dlsym(libc::RTLD_DEFAULT, c"getppid".as_ptr()).addr();
            let library = at(in_libc).unwrap();
            assert!(
                library.addresses.contains(&in_libc) && library.name.to_str().unwrap().contains("libc.so")
            );
            assert_eq!(search(in_libc), Some(library));
            for ask in [at, search] {
                assert_eq!(ask((at as *const ()).addr()).unwrap().name, c"");
                assert_eq!(ask((&raw const on_stack).addr()), None);
            }
        }
    }
}
