//! Making libc's own names for the allocator lead to ours.
//!
//! A library that is opened with `RTLD_DEEPBIND` looks in libc before it looks in the preloads, and so does `dlsym` on
//! libc's handle. Either would give glibc's `free` a block of ours. So the entries of libc's symbol table are changed,
//! in this process's private copy of their pages. No code is patched, and `dlopen` keeps its meaning.

use std::ffi::CStr;
use std::io;

use crate::next;
use crate::objects::Object;

const NAMES: [&CStr; 16] = [
    c"malloc",
    c"calloc",
    c"realloc",
    c"free",
    c"cfree",
    c"free_sized",
    c"free_aligned_sized",
    c"memalign",
    c"aligned_alloc",
    c"posix_memalign",
    c"valloc",
    c"pvalloc",
    c"malloc_usable_size",
    c"malloc_trim",
    c"mallopt",
    c"reallocarray",
];

/// Has look-ups in `libc` find the functions of `ours`, and tells [`next`] where libc's own are.
///
/// # Errors
/// If a security policy forbids the change.
///
/// # Safety
/// These are libc and this library, and no other thread is looking a symbol up.
pub(crate) unsafe fn libc_to(libc: &Object, ours: &Object) -> io::Result<()> {
    let pairs = NAMES.map(|name| Some((name, libc.definition(name)?.cast_mut(), ours.definition(name)?)));
    let addresses = || pairs.iter().flatten().map(|(_, theirs, _)| theirs.addr());
    let (Some(first), Some(last)) = (addresses().min(), addresses().max()) else { return Ok(()) };
    let flags = libc.segment_at(first).ok_or(io::ErrorKind::NotFound)?.p_flags;
    let rights =
        [(libc::PF_R, libc::PROT_READ), (libc::PF_W, libc::PROT_WRITE), (libc::PF_X, libc::PROT_EXEC)];
    let usual =
        rights.into_iter().filter(|(flag, _)| flags & flag != 0).fold(0, |all, (_, right)| all | right);
    let start = first / crate::linking::page_size() * crate::linking::page_size();
    let protect = |rights| {
        let len = last + size_of::<libc::Elf64_Sym>() - start;
        // SAFETY: the pages are of one segment, and keep every right that it has.
        match unsafe { libc::mprotect(std::ptr::with_exposed_provenance_mut(start), len, rights) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    protect(usual | libc::PROT_WRITE)?;
    for (name, theirs, our_own) in pairs.into_iter().flatten() {
        // SAFETY: both are entries of symbol tables, libc's is writable now, and nobody is reading it.
        unsafe {
            next::set(name, libc.bias.wrapping_add((*theirs).st_value as usize));
            (*theirs).st_value = (*our_own).st_value.wrapping_add(ours.bias.wrapping_sub(libc.bias) as u64);
        }
    }
    protect(usual)
}
