//! Arenas. Their blocks are freed like any other, and keep the arena's memory alive until then.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::time::Duration;

use rdma_heap::raw;
use rdma_heap::{Arena, ArenaBuilder, ArenaStats, ExposedArena, Pages};

use crate::blocks::layout;
use crate::boundary::{self, Failure, keeping_errno, output, read_sized, required, status};
use crate::nic::{checked_rights, either, rdma_heap_nic};

/// For an arena's `pages`: transparent huge pages, or else base pages.
pub const RDMA_HEAP_PAGES_AUTO: c_uint = 1;
/// Transparent huge pages, or failure.
pub const RDMA_HEAP_PAGES_TRANSPARENT: c_uint = 2;
/// 2 MiB pages from the hugetlb pool, or failure.
pub const RDMA_HEAP_PAGES_2M: c_uint = 3;
/// 1 GiB pages from the hugetlb pool, or failure.
pub const RDMA_HEAP_PAGES_1G: c_uint = 4;
/// The kernel's base pages.
pub const RDMA_HEAP_PAGES_BASE: c_uint = 5;

/// For an arena's `flags`: its `numa_node` is set.
pub const RDMA_HEAP_ARENA_NUMA_NODE: c_uint = 1;
/// For an arena's `flags`: it is in a file that other processes can map. See `rdma_heap_arena_open_file`.
/// It needs a `limit` or a `fixed_size`. A forked child cannot allocate from it, and gets `EPERM`.
pub const RDMA_HEAP_ARENA_SHARED: c_uint = 2;
/// For a stable arena's `flags`: it is left out of forked children, which would otherwise get a copy of
/// every pinned page. A child that touches it gets `SIGSEGV`, and one that allocates gets `EPERM`.
pub const RDMA_HEAP_ARENA_HIDDEN: c_uint = 4;

/// Hears that `done` of a stable arena's `total` bytes have been touched, on the thread that is creating
/// it. The two are equal only in the last call.
pub type rdma_heap_progress_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, done: usize, total: usize)>;

/// A pool of blocks with a limit, whose memory goes back after a burst.
pub struct rdma_heap_arena(pub(crate) AnyArena);

pub(crate) enum AnyArena {
    Local(Arena),
    Exposed(ExposedArena),
}

/// The most NUMA nodes that Linux can have.
const MOST_NODES: usize = 1024;

/// Describes an arena. Zero is the default for every field. Later versions may add fields at the end.
#[derive(Default)]
#[repr(C)]
pub struct rdma_heap_arena_options {
    /// Names it in errors and statistics. It is copied.
    pub name: *const c_char,
    /// The bytes to take and register at once, and to keep for its life. If that equals `limit`, and is
    /// 2 MiB or more, the arena is stable: see `rdma_heap_arena_ranges`.
    pub reserve: usize,
    /// The most bytes that its blocks may take.
    pub limit: usize,
    /// With `fixed_size`, makes it a stable arena at this offset from
    /// `rdma_heap_base`. The same calls then give the same offsets in every process.
    pub fixed_offset: usize,
    /// See `fixed_offset`. Both are multiples of 2 MiB.
    pub fixed_size: usize,
    /// The devices whose peers get `access` to it. The others have local access only.
    /// An rkey reaches the other blocks too, and outlives its own, until `rdma_heap_arena_revoke`.
    pub expose: *const *mut rdma_heap_nic,
    /// How many there are in `expose`.
    pub expose_count: usize,
    /// The peers' rights: `RDMA_HEAP_REMOTE_` flags.
    pub access: c_uint,
    /// One of `RDMA_HEAP_PAGES_`, which gives it memory of its own.
    pub pages: c_uint,
    /// Gives it memory of its own on this node, if `flags` has `RDMA_HEAP_ARENA_NUMA_NODE`.
    pub numa_node: c_uint,
    /// `RDMA_HEAP_ARENA_` flags.
    pub flags: c_uint,
    /// Cuts a stable arena into equal blocks, each on a boundary of 4 KiB. Every allocation takes one.
    pub block_size: usize,
    /// In place of `numa_node`, the nodes over which a stable arena's pages are spread. With neither, they
    /// go near its devices.
    pub numa_nodes: *const c_uint,
    /// How many there are in `numa_nodes`.
    pub numa_node_count: usize,
    /// Is called while a stable arena's pages are touched.
    pub progress: rdma_heap_progress_fn,
    /// Is passed to `progress`.
    pub progress_context: *mut c_void,
}

impl rdma_heap_arena_options {
    /// A builder with every option but the devices and the file.
    ///
    /// # Safety
    /// `name` is null or a string, `numa_nodes` is null or has its count, and `progress` may be called with its
    /// context while the builder lives.
    pub(crate) unsafe fn builder(&self) -> Result<ArenaBuilder, Failure> {
        let mut builder = Arena::builder().reserve(self.reserve);
        if !self.name.is_null() {
            // SAFETY: `name` is not null, so it is a terminated string. It is copied at once.
            builder = builder.name(unsafe { CStr::from_ptr(self.name) }.to_string_lossy());
        }
        if self.limit != 0 {
            builder = builder.limit(self.limit);
        }
        if (self.fixed_offset, self.fixed_size) != (0, 0) {
            builder = builder.fixed(self.fixed_offset, self.fixed_size);
        }
        builder = match self.pages {
            0 => builder,
            RDMA_HEAP_PAGES_AUTO => builder.pages(Pages::Auto),
            RDMA_HEAP_PAGES_TRANSPARENT => builder.pages(Pages::Transparent),
            RDMA_HEAP_PAGES_2M => builder.pages(Pages::Huge2M),
            RDMA_HEAP_PAGES_1G => builder.pages(Pages::Huge1G),
            RDMA_HEAP_PAGES_BASE => builder.pages(Pages::Base),
            pages => {
                return Err(Failure::invalid(format_args!(
                    "`pages` is {pages}, not one of RDMA_HEAP_PAGES_*."
                )));
            }
        };
        if self.block_size != 0 {
            builder = builder.block_size(self.block_size);
        }
        if self.flags & RDMA_HEAP_ARENA_HIDDEN != 0 {
            builder = builder.hide_from_children();
        }
        if let Some(progress) = self.progress {
            let context = self.progress_context.expose_provenance();
            // SAFETY: the caller gave the function for this context, and `build` calls it on the caller's thread.
            let report = move |done, total| unsafe {
                progress(std::ptr::with_exposed_provenance_mut(context), done, total)
            };
            builder = builder.on_progress(report);
        }
        match (self.flags & !(RDMA_HEAP_ARENA_SHARED | RDMA_HEAP_ARENA_HIDDEN), self.numa_node) {
            (0, 0) if self.numa_node_count == 0 => Ok(builder),
            (0, 0) if self.numa_node_count <= MOST_NODES && !self.numa_nodes.is_null() => {
                // SAFETY: `numa_nodes` is not null, so it has this many. They are copied at once.
                Ok(builder
                    .numa_nodes(unsafe { std::slice::from_raw_parts(self.numa_nodes, self.numa_node_count) }))
            }
            _ if self.numa_node_count != 0 => Err(Failure::invalid(
                "`numa_nodes` must point to `numa_node_count` nodes, at most 1024, and `numa_node` must not be set too.",
            )),
            (0, _) => Err(Failure::invalid("`numa_node` needs RDMA_HEAP_ARENA_NUMA_NODE in `flags`.")),
            (RDMA_HEAP_ARENA_NUMA_NODE, node) => Ok(builder.numa_node(node)),
            _ => Err(Failure::invalid(format_args!(
                "`flags` is {:#x}, not made of RDMA_HEAP_ARENA_*.",
                self.flags
            ))),
        }
    }

    /// Makes the arena.
    ///
    /// # Safety
    /// `name` is null or a string. `expose` is null or has `expose_count` pointers, each null or an attached device.
    unsafe fn build(&self) -> Result<AnyArena, Failure> {
        // SAFETY: the header asks as much of the caller as `builder` needs.
        let builder = unsafe { self.builder() }?;
        let access = checked_rights(self.access)?;
        let is_shared = self.flags & RDMA_HEAP_ARENA_SHARED != 0;
        match (self.expose_count, access.is_remote()) {
            (0, false) if is_shared => return Ok(AnyArena::Exposed(builder.shared().build()?)),
            (0, false) => return Ok(AnyArena::Local(builder.build()?)),
            (0, true) => return Err(Failure::invalid("remote `access` needs a device in `expose`.")),
            // SAFETY: `expose` is null, which is refused, or has at least one pointer, since the count is not zero.
            _ => _ = unsafe { required(self.expose, "expose") }?,
        }
        // SAFETY: `expose` is not null, and each index is below its count. Each pointer there is null, which is
        // refused, or an attached device.
        let nic = |index| unsafe { required(self.expose.add(index).read(), "expose[]") };
        let mut exposed = either!(&nic(0)?.0, nic => builder.expose(&nic.attachment, access));
        for index in 1..self.expose_count {
            exposed = either!(&nic(index)?.0, nic => exposed.expose(&nic.attachment, access));
        }
        Ok(AnyArena::Exposed(if is_shared { exposed.shared() } else { exposed }.build()?))
    }
}

impl rdma_heap_arena {
    /// The arena, if it is exposed or shared. For a local one it fails with the message `otherwise`.
    pub(crate) fn exposed(&self, otherwise: &str) -> Result<&ExposedArena, Failure> {
        match &self.0 {
            AnyArena::Local(_) => Err(Failure::invalid(otherwise)),
            AnyArena::Exposed(arena) => Ok(arena),
        }
    }

    pub(crate) fn stats(&self) -> ArenaStats {
        match &self.0 {
            AnyArena::Local(arena) => arena.stats(),
            AnyArena::Exposed(arena) => arena.stats(),
        }
    }
}

/// Makes an arena. `size` is `sizeof *options`. NULL options give the defaults.
///
/// Fails with `E2BIG` if the options set a field that this version of the library does not have.
///
/// # Safety
/// The devices in `expose` are attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_arena_create(
    options: *const rdma_heap_arena_options,
    size: usize,
    arena: *mut *mut rdma_heap_arena,
) -> c_int {
    status(|| {
        // SAFETY: `arena` is null, which is refused, or has room for a pointer.
        let arena = unsafe { output(arena, "arena") }?;
        let options = if options.is_null() {
            rdma_heap_arena_options::default()
        } else {
            // SAFETY: `options` has `size` bytes, and any bytes are valid in its numbers and raw pointers.
            unsafe { read_sized(options, size, "options") }?
        };
        // SAFETY: the header has the caller give a string for `name`, and attached devices in `expose`.
        let built = unsafe { options.build() }?;
        *arena = Box::into_raw(Box::new(rdma_heap_arena(built)));
        Ok(())
    })
}

/// Like `rdma_heap_alloc`, from an arena. Free the block with `rdma_heap_free`.
///
/// At the arena's limit it fails at once with `EAGAIN`, or with `EINVAL` if the block could never fit.
///
/// # Safety
/// `arena` has not been destroyed.
#[unsafe(no_mangle)]
#[unsafe(link_section = "rdma_heap_calls")]
pub unsafe extern "C" fn rdma_heap_arena_alloc(
    arena: *mut rdma_heap_arena,
    size: usize,
    align: usize,
) -> *mut c_void {
    // SAFETY: `arena` is null or has not been destroyed, which is all that `alloc` needs.
    unsafe { alloc(arena, size, align, None) }
}

/// Like `rdma_heap_arena_alloc`, but at the limit it waits for a block to be freed, and fails with
/// `ETIMEDOUT` after `milliseconds`.
///
/// # Safety
/// `arena` has not been destroyed.
#[unsafe(no_mangle)]
#[unsafe(link_section = "rdma_heap_calls")]
pub unsafe extern "C" fn rdma_heap_arena_alloc_timeout(
    arena: *mut rdma_heap_arena,
    size: usize,
    align: usize,
    milliseconds: u64,
) -> *mut c_void {
    // SAFETY: `arena` is null or has not been destroyed, which is all that `alloc` needs.
    unsafe { alloc(arena, size, align, Some(Duration::from_millis(milliseconds))) }
}

/// Allocates from an arena of either kind. With no `timeout` it does not wait.
///
/// # Safety
/// `arena` is null or alive.
#[inline]
unsafe fn alloc(
    arena: *const rdma_heap_arena,
    size: usize,
    align: usize,
    timeout: Option<Duration>,
) -> *mut c_void {
    boundary::block(|| {
        // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
        Ok(match &unsafe { required(arena, "arena") }?.0 {
            AnyArena::Local(arena) => raw::alloc_in(arena, layout(size, align)?, timeout),
            AnyArena::Exposed(arena) => raw::alloc_in(arena, layout(size, align)?, timeout),
        }?)
    })
}

/// Ends every rkey of an exposed arena now. Its blocks keep their bytes, and allocating from it fails
/// with `EKEYREVOKED` from then on.
///
/// The local keys end too. `rdma_heap_register` gives new ones, with no right for peers. If this fails, a
/// device refused to let go, and its peers keep their access.
///
/// # Safety
/// `arena` has not been destroyed, and no transfer of ours is using its keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_arena_revoke(arena: *mut rdma_heap_arena) -> c_int {
    status(|| {
        // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
        let arena = unsafe { required(arena, "arena") }?;
        Ok(arena.exposed("this arena is local, and has no rkeys to revoke.")?.revoke()?)
    })
}

/// Frees `arena`. Its live blocks stay valid, and its memory goes with the last. NULL is ignored.
///
/// # Safety
/// No other call is using `arena`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_arena_destroy(arena: *mut rdma_heap_arena) {
    if !arena.is_null() {
        // SAFETY: it came from the box in `rdma_heap_arena_create`, and no other call is using it or will.
        keeping_errno(|| drop(unsafe { Box::from_raw(arena) }));
    }
}
