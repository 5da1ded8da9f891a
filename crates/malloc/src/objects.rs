//! The loaded objects and their dynamic symbols, read from memory. `dlsym` cannot be called from inside `malloc`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;

use libc::{Elf64_Phdr, Elf64_Sym};

const DT_HASH: i64 = 4;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_GNU_HASH: i64 = 0x6fff_fef5;

/// An object that was loaded with the program, and so is never unloaded.
#[derive(Clone, Copy)]
pub(crate) struct Object {
    pub(crate) path: &'static CStr,
    /// What the loader has added to its addresses.
    pub(crate) bias: usize,
    segments: &'static [Elf64_Phdr],
}

impl Object {
    /// The first object, in the order in which symbols are looked up, for which `is_it` holds.
    ///
    /// # Safety
    /// The program has not yet opened a library itself.
    pub(crate) unsafe fn find(mut is_it: impl FnMut(&Self) -> bool) -> Option<Self> {
        type Visit<'a> = &'a mut dyn FnMut(Object) -> bool;
        unsafe extern "C" fn trampoline(
            info: *mut libc::dl_phdr_info,
            _: usize,
            visit: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes an object's name and this many headers, and the pointer that we gave it.
            unsafe {
                let info = &*info;
                let segments = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
                let object =
                    Object { path: CStr::from_ptr(info.dlpi_name), bias: info.dlpi_addr as usize, segments };
                (*visit.cast::<Visit<'_>>())(object).into()
            }
        }
        let mut found = None;
        let mut visit: Visit<'_> = &mut |object| {
            found = Some(object).filter(&mut is_it);
            found.is_some()
        };
        // SAFETY: `visit` outlives the call, which does not allocate.
        unsafe { libc::dl_iterate_phdr(Some(trampoline), (&raw mut visit).cast()) };
        found
    }

    /// The loaded segment that has `address`.
    pub(crate) fn segment_at(&self, address: usize) -> Option<&Elf64_Phdr> {
        let offset = address.wrapping_sub(self.bias) as u64;
        self.segments
            .iter()
            .find(|it| it.p_type == libc::PT_LOAD && offset.wrapping_sub(it.p_vaddr) < it.p_memsz)
    }

    /// The table that the dynamic section lists under `tag`.
    fn table<T>(&self, tag: i64) -> Option<*const T> {
        let dynamic = self.segments.iter().find(|it| it.p_type == libc::PT_DYNAMIC)?;
        let first =
            std::ptr::with_exposed_provenance::<[i64; 2]>(self.bias.wrapping_add(dynamic.p_vaddr as usize));
        // SAFETY: the section is pairs of a tag and a value, up to a tag of zero.
        let entries = (0..).map(|index| unsafe { first.add(index).read() });
        let value = entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag)?[1] as usize;
        // The loader has added the bias only where the section is writable.
        let address = if self.segment_at(value).is_some() { value } else { self.bias.wrapping_add(value) };
        Some(std::ptr::with_exposed_provenance(address))
    }

    /// The indexes of the symbols among which `name` must be.
    fn candidates(&self, name: &CStr) -> Option<Range<usize>> {
        let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
            // SAFETY: the second word of the older table is the number of symbols.
            return Some(0..unsafe { self.table::<u32>(DT_HASH)?.add(1).read() } as usize);
        };
        let hash = name
            .to_bytes()
            .iter()
            .fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        // SAFETY: the table is four words, a filter of double words, the buckets, and a word for each hashed symbol.
        // The lowest bit of that word ends a bucket's run.
        unsafe {
            let [buckets, first_hashed, filter, _] =
                table.cast::<[u32; 4]>().read().map(|word| word as usize);
            let heads = table.add(4 + 2 * filter);
            let start = heads.add((hash as usize).checked_rem(buckets)?).read() as usize;
            let words = heads.add(buckets + start.checked_sub(first_hashed).filter(|_| start != 0)?);
            let last = (0..usize::MAX).find(|&index| words.add(index).read() & 1 != 0)?;
            Some(start..start + last + 1)
        }
    }

    /// The entry of its symbol table in which it defines `name`.
    pub(crate) fn definition(&self, name: &CStr) -> Option<*const Elf64_Sym> {
        let (symbols, names) = (self.table::<Elf64_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        // SAFETY: the hash table gives indexes of symbols, and a symbol gives the offset of its name.
        self.candidates(name)?.map(|index| unsafe { symbols.add(index) }).find(|&symbol| unsafe {
            (*symbol).st_shndx != 0 && CStr::from_ptr(names.add((*symbol).st_name as usize)) == name
        })
    }
}
