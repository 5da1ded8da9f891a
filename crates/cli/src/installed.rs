//! Finding the project's other files from where this executable is: in a build tree they are beside
//! it, and under a prefix they are in `bin` and `lib`.

use std::env;
use std::path::PathBuf;

pub(crate) fn mpi_library() -> Result<PathBuf, String> {
    let fix = "Build it with `cargo build --release -p rdma-heap-mpi`, or install it with scripts/install";
    find("librdma_heap_mpi.so", &["lib", "lib64"], fix)
}

pub(crate) fn malloc_library() -> Result<PathBuf, String> {
    let fix = "Build it with `cargo build --release -p rdma-heap-malloc`, or install it with scripts/install";
    find("librdma_heap_malloc.so", &["lib", "lib64"], fix)
}

pub(crate) fn bw() -> Result<PathBuf, String> {
    let fix = "Wheels and tarballs leave it out, since it needs cmake, libclang and the verbs headers to build. \
               In a checkout, run `scripts/setup ibverbs && scripts/install --only bw --prefix PREFIX`";
    find("rdma-heap-bw", &[], fix)
}

/// Looks for `file` in this executable's folder, and then in these folders beside it. An error ends with `fix`.
fn find(file: &str, siblings: &[&str], fix: &str) -> Result<PathBuf, String> {
    let program =
        env::current_exe().map_err(|error| format!("cannot look for {file}: /proc/self/exe: {error}"))?;
    let own = program.with_file_name("");
    let folders = || [own.clone()].into_iter().chain(siblings.iter().map(|name| own.with_file_name(name)));
    folders().map(|folder| folder.join(file)).find(|path| path.is_file()).ok_or_else(|| {
        let tried: Vec<_> = folders().map(|folder| format!("{:?}", folder.components().as_path())).collect();
        format!("{file} is not in {}. {fix}", tried.join(" or "))
    })
}
