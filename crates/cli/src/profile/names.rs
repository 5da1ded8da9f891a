//! Names as people read them: demangled, safe to print, and told apart from the allocator's own.

use std::ffi::OsStr;
use std::path::Path;

use cpp_demangle::DemangleOptions;

/// What the kernel puts after the path of a mapped file that was removed or replaced.
pub(super) const DELETED: &str = " (deleted)";

/// What a compiler adds to the name of a function's copy, as in `fill.constprop.0`.
const COPIES: [&str; 6] = [".cold", ".constprop.", ".isra.", ".llvm.", ".lto_priv.", ".part."];

/// C's functions that only hand out memory, and the wrappers of those in MPI libraries and language runtimes.
/// Leading underscores are left off.
const ALLOCATORS: [&str; 31] = [
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "memalign",
    "aligned_alloc",
    "posix_memalign",
    "valloc",
    "pvalloc",
    "strdup",
    "strndup",
    "xmalloc",
    "xcalloc",
    "xrealloc",
    "MPI_Alloc_mem",
    "PMPI_Alloc_mem",
    "MPL_malloc",
    "MPL_calloc",
    "MPL_realloc",
    "MPL_aligned_alloc",
    "ucs_malloc",
    "ucs_calloc",
    "ucs_realloc",
    "ucs_posix_memalign",
    "PyMem_Malloc",
    "PyMem_Calloc",
    "PyMem_Realloc",
    "PyMem_RawMalloc",
    "PyMem_RawCalloc",
    "PyMem_RawRealloc",
    "PyObject_Malloc",
];

/// Text with its control characters, and others that do not show, written as escapes such as `\u{1b}`.
pub(super) fn printable(text: impl AsRef<OsStr>) -> String {
    let mut shown = String::new();
    for character in text.as_ref().to_string_lossy().chars() {
        match character {
            '"' | '\'' | '\\' => shown.push(character),
            _ => shown.extend(character.escape_debug()),
        }
    }
    shown
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().map_or("unknown".into(), |name| printable(name).trim_end_matches(DELETED).into())
}

/// The function's name in its source, without parameters, and printable.
pub(super) fn demangled(symbol: &str) -> String {
    // A version may follow, as in `fopen@@GLIBC_2.2.5`.
    let end = COPIES.iter().chain(&["@"]).filter_map(|suffix| symbol.find(suffix)).min();
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        return printable(format!("{rust:#}"));
    }
    let symbol = &symbol[..end.filter(|&end| end > 0).unwrap_or(symbol.len())];
    // Without the prefix, a C function called `f` would be read as the type `float`.
    if symbol.starts_with("_Z")
        && let Ok(parsed) = cpp_demangle::Symbol::new(symbol)
        && let Ok(name) = parsed.demangle_with_options(&DemangleOptions::new().no_params().no_return_type())
    {
        return printable(name);
    }
    printable(symbol)
}

/// Whether this is a part of the allocator, and so is everything that was inlined into it.
pub(super) fn is_allocator(function: &str, library: &str) -> bool {
    let name = function.trim_start_matches(['<', '&', '_']).trim_start_matches("rustc::__");
    // The last is UCX's pools, which grow for whoever takes an element.
    let starts = ["rdma_heap::", "rdma_heap_", "operator new", "ucs_mpool_"];
    let shims = ["rust_alloc", "rust_alloc_zeroed", "rust_realloc"];
    let is_users_crate = name.starts_with("rdma_heap_") && name.contains("::");
    library.starts_with("librdma_heap")
        || ALLOCATORS.contains(&name)
        || shims.contains(&name)
        || starts.iter().any(|start| name.starts_with(start)) && !is_users_crate
}

/// Whether this is the standard library of Rust or C++, whose containers allocate for their caller. Small debug
/// information names an inlined function without its namespace, so the source file counts too.
pub(super) fn is_standard(function: &str, source: Option<&str>) -> bool {
    let spaces = ["alloc::", "core::", "std::", "hashbrown::", "allocator_api2::", "__gnu_cxx::"];
    let folders =
        ["/library/alloc/src/", "/library/core/src/", "/library/std/src/", "/include/c++/", "/hashbrown-"];
    let mut name = function.trim_start_matches(['<', '&']);
    // `<T as alloc::Trait>::method` is the trait's code, but `<own::Type as core::Trait>::method` is not.
    if let Some((implementer, owner)) = name.split_once(" as ")
        && function.starts_with('<')
        && !implementer.contains("::")
    {
        name = owner;
    }
    spaces.iter().any(|space| name.starts_with(space))
        || source.is_some_and(|source| folders.iter().any(|folder| source.contains(folder)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_of_each_language_read_as_in_the_source() {
        for (symbol, name) in [
            ("f", "f"),
            ("fill.constprop.0.isra.0", "fill"),
            ("fopen@@GLIBC_2.2.5", "fopen"),
            ("main._omp_fn.0", "main._omp_fn.0"),
            ("_ZN4mesh4Grid6refineEi.cold", "mesh::Grid::refine"),
            ("_Znwm", "operator new"),
            ("_ZN6solver4load17h0123456789abcdefE.llvm.42", "solver::load"),
            ("_RNvCs1234_6solver4load", "solver::load"),
            ("_Zbroken", "_Zbroken"),
        ] {
            assert_eq!(demangled(symbol), name);
        }
    }

    #[test]
    fn only_the_allocator_and_the_standard_libraries_are_passed_over() {
        let is_passed = |name| is_allocator(name, "solver") || is_standard(name, None);
        for name in [
            "__strdup",
            "operator new[]",
            "__rustc::__rust_alloc",
            "rdma_heap_alloc",
            "<rdma_heap::RdmaHeap as core::alloc::global::GlobalAlloc>::alloc",
            "<u8 as alloc::vec::spec_from_elem::SpecFromElem>::from_elem",
            "std::vector<int, std::allocator<int> >::reserve",
        ] {
            assert!(is_passed(name), "{name}");
        }
        for name in
            ["malloc_grid", "allocate", "rdma_heap_demo::main", "<solver::Grid as core::clone::Clone>::clone"]
        {
            assert!(!is_passed(name), "{name}");
        }
    }
}
