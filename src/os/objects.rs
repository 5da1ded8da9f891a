//! Finding the program or library that has an address, without any lock of the loader's.
//!
//! `dl_iterate_phdr` and `dladdr` take one, whose holder may be waiting for the thread that asks.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use super::{Errno, memory};

/// An object's first bytes have its ELF headers and its build ID, so they tell one build from another.
pub(crate) const HEAD: usize = 1024;

/// Every page's size is a multiple of this.
pub(crate) const SMALLEST_PAGE: usize = 4096;

type FindObject = unsafe extern "C" fn(address: usize, found: *mut Found) -> c_int;

static FIND_OBJECT: OnceLock<FindObject> = OnceLock::new();

/// `struct dl_find_object` of <dlfcn.h>, as it is on x86-64 and aarch64.
#[repr(C)]
struct Found {
    flags: u64,
    start: usize,
    end: usize,
    link_map: *const LinkMap,
    eh_frame_hdr: usize,
    rest: [u64; 7],
}

/// The first fields of `struct link_map` of <link.h>.
#[repr(C)]
struct LinkMap {
    bias: usize,
    name: *const c_char,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Object {
    pub(crate) start: usize,
    pub(crate) end: usize,
    /// The address of its `.eh_frame_hdr`, or 0.
    pub(crate) unwind_index: usize,
    /// A hash of the loader's name for it, or 0 if the loader was not asked.
    pub(crate) name: u64,
}

impl Object {
    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start..self.end
    }

    /// For a library, these are the first bytes of its file.
    ///
    /// # Safety
    /// The object's first page is readable.
    pub(crate) unsafe fn head(&self) -> &[u8; HEAD] {
        // SAFETY: rounded down, they lie in that page, which has the headers and which nothing writes.
        unsafe { &*memory::pointer(self.start / HEAD * HEAD).cast() }
    }

    /// The object whose ELF header is at `start`, if there is one.
    ///
    /// # Safety
    /// What is mapped there stays so during the call.
    pub(crate) unsafe fn with_header_at(start: usize) -> Option<Self> {
        if !start.is_multiple_of(SMALLEST_PAGE) || !is_readable(start) {
            return None;
        }
        // SAFETY: the page is readable, and the header is all integers.
        let elf = unsafe { memory::pointer(start).cast::<libc::Elf64_Ehdr>().read() };
        let (offset, count) = (elf.e_phoff as usize, usize::from(elf.e_phnum));
        let end = offset.checked_add(count * size_of::<libc::Elf64_Phdr>())?;
        if !elf.e_ident.starts_with(b"\x7fELF") || end > SMALLEST_PAGE || !offset.is_multiple_of(8) {
            return None;
        }
        // SAFETY: they are aligned, and in the same page.
        let headers: &[libc::Elf64_Phdr] =
            unsafe { slice::from_raw_parts(memory::pointer(start + offset).cast(), count) };
        let first = headers.iter().find(|header| header.p_type == libc::PT_LOAD)?;
        Self::of(headers, start.wrapping_sub(first.p_vaddr.wrapping_sub(first.p_offset) as usize))
    }

    /// The program itself, which is never unloaded.
    pub(crate) fn program() -> Option<Self> {
        // SAFETY: the calls take no pointer.
        let [address, count] =
            [libc::AT_PHDR, libc::AT_PHNUM].map(|it| unsafe { libc::getauxval(it) } as usize);
        // SAFETY: the kernel says that this many headers are there, and they stay.
        let headers: &[libc::Elf64_Phdr] =
            unsafe { slice::from_raw_parts(memory::pointer(address).cast(), count) };
        match headers.iter().find(|header| header.p_type == libc::PT_PHDR) {
            Some(own) => Self::of(headers, address.wrapping_sub(own.p_vaddr as usize)),
            // SAFETY: a static program has these headers in its first page, which stays.
            None => unsafe { Self::with_header_at(address / SMALLEST_PAGE * SMALLEST_PAGE) },
        }
    }

    fn of(headers: &[libc::Elf64_Phdr], bias: usize) -> Option<Self> {
        let loaded = |address: u64| bias.wrapping_add(address as usize);
        // ELF has the segments in the order of their addresses.
        let mut segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let first = segments.next()?;
        let last = segments.next_back().unwrap_or(first);
        let index = headers.iter().find(|header| header.p_type == libc::PT_GNU_EH_FRAME);
        Some(Self {
            start: loaded(first.p_vaddr),
            end: loaded(last.p_vaddr.wrapping_add(last.p_memsz)),
            unwind_index: index.map_or(0, |header| loaded(header.p_vaddr)),
            name: 0,
        })
    }
}

/// glibc's `_dl_find_object`, which takes no lock.
#[derive(Clone, Copy)]
pub(crate) struct Loader(FindObject);

impl Loader {
    /// `None` before glibc 2.35, and before [`prepare`].
    pub(crate) fn get() -> Option<Self> {
        FIND_OBJECT.get().copied().map(Self)
    }

    /// # Safety
    /// The object at `address`, if any, stays loaded during the call.
    pub(crate) unsafe fn object_at(self, address: usize) -> Option<Object> {
        let mut found =
            Found { flags: 0, start: 0, end: 0, link_map: ptr::null(), eh_frame_hdr: 0, rest: [0; _] };
        // SAFETY: it takes any address, and `found` is as large as the struct that it fills.
        if unsafe { self.0(address, &raw mut found) } != 0 {
            return None;
        }
        let mut name = DefaultHasher::new();
        // SAFETY: a loaded object has a link map, with a terminated name, until it is unloaded.
        unsafe { CStr::from_ptr((*found.link_map).name) }.hash(&mut name);
        Some(Object {
            start: found.start,
            end: found.end,
            unwind_index: found.eh_frame_hdr,
            name: name.finish(),
        })
    }
}

/// Looks for `_dl_find_object`. Linking to it, even weakly, would keep our libraries from loading on an older
/// glibc. Call it with no lock held; it may allocate.
pub(crate) fn prepare() {
    if let Some(symbol) = symbol(c"_dl_find_object") {
        // SAFETY: <dlfcn.h> gives the function this type.
        _ = FIND_OBJECT.set(unsafe { mem::transmute::<*mut c_void, FindObject>(symbol) });
    }
}

/// The process's symbol of that name. This does take the loader's lock, and may allocate.
pub(crate) fn symbol(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: `RTLD_DEFAULT` is always valid, and the name is terminated.
    let symbol = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if symbol.is_null() {
        // SAFETY: takes nothing. This keeps our failure from the program's next `dlerror`.
        unsafe { libc::dlerror() };
    }
    Some(symbol).filter(|symbol| !symbol.is_null())
}

/// Whether this is the code of the dynamic loader.
pub(crate) fn is_in_loader(address: usize) -> bool {
    // SAFETY: the first call takes no pointer, and the loader is never unloaded.
    let loader = unsafe { Object::with_header_at(libc::getauxval(libc::AT_BASE) as usize) };
    loader.is_some_and(|loader| loader.addresses().contains(&address))
}

/// Whether the page of this address can be read. It leaves `errno` as it was.
///
/// A futex wait has the kernel read a word, and every seccomp filter allows it. This one has no time to wait.
pub(crate) fn is_readable(address: usize) -> bool {
    const UNLIKELY: u32 = 0x9E37_79B9;
    let (wait, no_time) =
        (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    let Errno(before) = Errno::last();
    // SAFETY: the kernel checks the address, and only reads it and the timeout.
    let status = unsafe { libc::syscall(libc::SYS_futex, address & !3, wait, UNLIKELY, &raw const no_time) };
    let outcome = Errno::check(status);
    // SAFETY: it is this thread's own `errno`.
    unsafe { *libc::__errno_location() = before };
    matches!(outcome, Ok(()) | Err(Errno(libc::EAGAIN | libc::ETIMEDOUT | libc::EINTR)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_say_what_the_loader_does() {
        prepare();
        let (in_libc, on_stack) = (symbol(c"getppid").unwrap().addr(), 0);
        // SAFETY: neither the program nor libc is ever unloaded.
        let at = |address| unsafe { Loader::get().unwrap().object_at(address) };
        let library = at(in_libc).unwrap();
        // SAFETY: libc stays.
        assert_eq!(unsafe { Object::with_header_at(library.start) }, Some(Object { name: 0, ..library }));
        let program = at((prepare as *const ()).addr()).unwrap();
        assert_eq!(Object::program().unwrap().unwind_index, program.unwind_index);
        assert_eq!(at((&raw const on_stack).addr()), None);
        assert!(is_readable((&raw const on_stack).addr()) && !is_readable(8) && !is_readable(usize::MAX));
    }
}
