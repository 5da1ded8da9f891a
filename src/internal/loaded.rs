//! Walking the program and the libraries that are loaded. That takes the loader's lock, and allocates nothing.

use std::ffi::{CStr, c_int, c_void};

use libc::Elf64_Phdr;

/// The program or a library.
#[derive(Clone, Copy)]
pub struct Loaded<'a> {
    /// It is empty for the program.
    pub path: &'a CStr,
    /// What the loader has added to its addresses.
    pub bias: usize,
    /// No two objects have these at the same address.
    pub segments: &'a [Elf64_Phdr],
}

impl<'a> Loaded<'a> {
    /// The loaded segment that has `address`.
    pub fn segment_at(&self, address: usize) -> Option<&'a Elf64_Phdr> {
        let offset = address.wrapping_sub(self.bias) as u64;
        self.segments
            .iter()
            .find(|it| it.p_type == libc::PT_LOAD && offset.wrapping_sub(it.p_vaddr) < it.p_memsz)
    }

    /// Whether its code or data is at `address`.
    pub fn holds(&self, address: usize) -> bool {
        self.segment_at(address).is_some()
    }
}

/// Calls `each` with every object, in the order of loading, until it returns `Some`.
pub fn find<T>(mut each: impl FnMut(Loaded<'_>) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(Loaded<'_>) -> bool;
    unsafe extern "C" fn trampoline(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes an object's name and this many headers, and the pointer that we gave it.
        unsafe {
            let info = &*info;
            let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let object =
                Loaded { path: CStr::from_ptr(info.dlpi_name), bias: info.dlpi_addr as usize, segments };
            (*visit.cast::<Visit<'_>>())(object).into()
        }
    }
    let mut found = None;
    let mut visit: Visit<'_> = &mut |object| {
        found = each(object);
        found.is_some()
    };
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(trampoline), (&raw mut visit).cast()) };
    found
}
