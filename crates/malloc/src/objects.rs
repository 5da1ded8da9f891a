//! The loaded objects and their dynamic symbols, read from memory. `dlsym` cannot be called from inside `malloc`.

use std::ffi::{CStr, c_char};
use std::ops::{Deref, Range};

use libc::Elf64_Sym;
use rdma_heap::internal::loaded::{self, Loaded};

const DT_HASH: i64 = 4;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_GNU_HASH: i64 = 0x6fff_fef5;

/// An object that was loaded with the program, and so is never unloaded.
#[derive(Clone, Copy)]
pub(crate) struct Object(Loaded<'static>);

impl Deref for Object {
    type Target = Loaded<'static>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Object {
    /// The first object, in the order in which symbols are looked up, for which `is_it` holds.
    ///
    /// # Safety
    /// The program has not yet opened a library itself.
    pub(crate) unsafe fn find(mut is_it: impl FnMut(&Self) -> bool) -> Option<Self> {
        loaded::find(|object| {
            // SAFETY: what was loaded with the program stays, and so do its name and its headers.
            Some(Self(unsafe { std::mem::transmute::<Loaded<'_>, Loaded<'static>>(object) }))
                .filter(&mut is_it)
        })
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
        let address = if self.holds(value) { value } else { self.bias.wrapping_add(value) };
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
