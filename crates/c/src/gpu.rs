//! Arenas on a GPU, frees that wait for a stream, and PyTorch's pluggable allocator.
//!
//! A GPU's block is not in the heap's tables, so each that C holds is kept here by its address.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdma_heap::cuda::Gpu;
use rdma_heap::internal::{torch, views};
use rdma_heap::{ArenaBuilder, DeviceMemory, Error, ErrorKind, GpuArena, GpuBuffer};

use crate::arena::{RDMA_HEAP_ARENA_SHARED, rdma_heap_arena_options};
use crate::blocks::{layout, rdma_heap_free};
use crate::boundary::{self, Failure, keeping_errno, output, read_sized, required, status, write_sized};
use crate::nic::{checked_rights, either};
use crate::stats::rdma_heap_arena_stats;

/// An arena over one range of a GPU's memory, which the CPU cannot touch.
pub struct rdma_heap_gpu_arena(GpuArena);

/// Sets `len` bytes of a GPU's memory to zero, and returns 0 once that is done, or else an errno. It may run
/// on any thread that allocates.
pub type rdma_heap_clear_fn =
    Option<unsafe extern "C" fn(context: *mut c_void, addr: *mut c_void, len: usize) -> c_int>;

fn blocks() -> MutexGuard<'static, BTreeMap<usize, GpuBuffer>> {
    static BLOCKS: Mutex<BTreeMap<usize, GpuBuffer>> = Mutex::new(BTreeMap::new());
    BLOCKS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open(gpu: c_int) -> Result<Gpu, Failure> {
    let ordinal = gpu.try_into().map_err(|_| Failure::invalid(format_args!("`gpu` is {gpu}, below 0.")))?;
    Ok(Gpu::open(ordinal)?)
}

/// Where an arena's memory comes from.
enum Origin {
    Cuda(Gpu),
    Callers(DeviceMemory),
}

impl Origin {
    fn build<B>(self, builder: ArenaBuilder<B>) -> Result<GpuArena, Error> {
        match self {
            Self::Cuda(gpu) => builder.build_on(&gpu),
            Self::Callers(memory) => builder.build_over(memory),
        }
    }
}

/// Makes an arena of the memory that `origin` gives for its reserve.
///
/// # Safety
/// As for `rdma_heap_gpu_arena_create`.
unsafe fn create(
    options: *const rdma_heap_arena_options,
    size: usize,
    arena: *mut *mut rdma_heap_gpu_arena,
    origin: impl FnOnce(usize) -> Result<Origin, Failure>,
) -> c_int {
    // SAFETY: each pointer is null, which is refused, or is what the header asks for. Any bytes are valid options.
    status(|| unsafe {
        let arena = output(arena, "arena")?;
        required(options.cast::<u8>(), "options")?;
        let options = read_sized(options, size, "options")?;
        let (builder, access) = (options.builder()?, checked_rights(options.access)?);
        if options.flags & RDMA_HEAP_ARENA_SHARED != 0 {
            return Err(Failure::invalid("RDMA_HEAP_ARENA_SHARED is for the host's memory."));
        }
        let nic = |index| {
            required(options.expose, "expose").and_then(|_| required(*options.expose.add(index), "expose[]"))
        };
        let built = match options.expose_count {
            0 if access.is_remote() => {
                return Err(Failure::invalid("remote `access` needs a device in `expose`."));
            }
            0 => origin(options.reserve)?.build(builder),
            count => {
                let mut exposed = either!(&nic(0)?.0, nic => builder.expose(&nic.attachment, access));
                for index in 1..count {
                    exposed = either!(&nic(index)?.0, nic => exposed.expose(&nic.attachment, access));
                }
                origin(options.reserve)?.build(exposed)
            }
        };
        *arena = Box::into_raw(Box::new(rdma_heap_gpu_arena(built?)));
        Ok(())
    })
}

/// Makes an arena in the memory of the GPU that CUDA numbers `gpu`. `size` is `sizeof *options`.
///
/// Its size is `reserve`, rounded up to 2 MiB. It also takes `name`, `block_size`, `expose` and `access`.
/// `rdma_heap_register` with local access gives its one key on a NIC, and `rdma_heap_grant_create` takes
/// its blocks. Fails with `EOPNOTSUPP` if a NIC in `expose` cannot reach the GPU.
///
/// # Safety
/// The devices in `expose` are attached.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_gpu_arena_create(
    options: *const rdma_heap_arena_options,
    size: usize,
    gpu: c_int,
    arena: *mut *mut rdma_heap_gpu_arena,
) -> c_int {
    // SAFETY: the caller's promises are passed on.
    unsafe { create(options, size, arena, |_| open(gpu).map(Origin::Cuda)) }
}

/// Like `rdma_heap_gpu_arena_create`, over the `reserve` bytes at `addr` that you have from any vendor.
///
/// They begin `offset` bytes into the dma-buf `dma_buf_fd`, which you may close afterwards. With -1 for
/// that, a NIC needs a peer memory module. All three numbers are multiples of the page size.
///
/// With remote `access`, `clear` must be given, so that no block shows peers what its last owner left.
///
/// # Safety
/// The memory and `context` are not freed until the arena is destroyed and each of its blocks is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_gpu_arena_create_over(
    options: *const rdma_heap_arena_options,
    size: usize,
    addr: *mut c_void,
    dma_buf_fd: c_int,
    offset: u64,
    clear: rdma_heap_clear_fn,
    context: *mut c_void,
    arena: *mut *mut rdma_heap_gpu_arena,
) -> c_int {
    let describe = |len| {
        let dma_buf = if dma_buf_fd == -1 { None } else { Some((duplicate(dma_buf_fd)?, offset)) };
        // SAFETY: the caller has these from a vendor's driver, and keeps the memory for as long as the arena.
        let memory = unsafe { DeviceMemory::new(addr.addr(), len, dma_buf, ()) }?;
        let (Some(clear), context) = (clear, context.expose_provenance()) else {
            return Ok(Origin::Callers(memory));
        };
        Ok(Origin::Callers(memory.cleared_by(move |address, len| {
            let (context, start) =
                (ptr::with_exposed_provenance_mut(context), ptr::without_provenance_mut(address as usize));
            // SAFETY: the caller keeps the function and its context usable for as long as the memory.
            let errno = unsafe { clear(context, start, len) }.saturating_abs();
            let text = format_args!("`clear` failed with errno {errno} for {len} bytes at {start:p}.");
            if errno == 0 {
                Ok(())
            } else {
                Err(Error::new(ErrorKind::Device, text).with_raw_os_error(errno))
            }
        })))
    };
    // SAFETY: the caller's promises are passed on.
    unsafe { create(options, size, arena, describe) }
}

fn duplicate(fd: c_int) -> Result<OwnedFd, Failure> {
    // SAFETY: it takes no pointer.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
    if copy < 0 {
        let error = std::io::Error::last_os_error();
        let errno = error.raw_os_error().unwrap_or(libc::EBADF);
        return Err(Failure::new(errno, format_args!("`dma_buf_fd`, {fd}, cannot be used: {error}.")));
    }
    // SAFETY: it has just been opened, for us.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Gives the arena's one range, for a transport that registers ranges itself.
///
/// # Safety
/// `arena` has not been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_gpu_arena_range(
    arena: *const rdma_heap_gpu_arena,
    addr: *mut *mut c_void,
    len: *mut usize,
) -> c_int {
    status(|| {
        // SAFETY: each is null, which is refused, or points to what its type says.
        let (addr, len, arena) =
            unsafe { (output(addr, "addr")?, output(len, "len")?, required(arena, "arena")?) };
        (*addr, *len) = (ptr::without_provenance_mut(arena.0.address() as usize), arena.0.size());
        Ok(())
    })
}

/// Like `rdma_heap_get_arena_stats`, for an arena on a GPU.
///
/// # Safety
/// `arena` has not been destroyed, and `stats` has `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_get_gpu_arena_stats(
    arena: *const rdma_heap_gpu_arena,
    stats: *mut rdma_heap_arena_stats,
    size: usize,
) -> c_int {
    // SAFETY: each is null, which is refused, or is what the header asks for.
    status(|| unsafe { write_sized(&required(arena, "arena")?.0.stats().into(), stats, size, "stats") })
}

/// Frees `arena`. Its live blocks stay valid, and its memory goes with the last. NULL is ignored.
///
/// # Safety
/// No other call is using `arena`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_gpu_arena_destroy(arena: *mut rdma_heap_gpu_arena) {
    if !arena.is_null() {
        // SAFETY: it came from the box in `create`, and no other call is using it or will.
        keeping_errno(|| drop(unsafe { Box::from_raw(arena) }));
    }
}

/// A block of an arena on a GPU, on a boundary of 4 KiB at least. Free it with `rdma_heap_gpu_free` or
/// `rdma_heap_free_after`. If peers can reach the arena, it has been cleared.
///
/// With no room it waits up to `milliseconds`, and fails with `ETIMEDOUT`, or for 0 with `EAGAIN`.
///
/// # Safety
/// `arena` has not been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_gpu_alloc(
    arena: *mut rdma_heap_gpu_arena,
    size: usize,
    align: usize,
    milliseconds: u64,
) -> *mut c_void {
    boundary::block(|| {
        // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
        let (arena, align) = (&unsafe { required(arena, "arena") }?.0, layout(size, align)?.align());
        let buffer = match milliseconds {
            0 => arena.alloc_aligned(size, align),
            _ => arena.alloc_aligned_timeout(size, align, Duration::from_millis(milliseconds)),
        }?;
        let address = buffer.address() as usize;
        blocks().insert(address, buffer);
        Ok(NonNull::without_provenance(address.try_into().expect("a GPU's memory is not at address 0")))
    })
}

/// Like `rdma_heap_free`, for a block of `rdma_heap_gpu_alloc`.
///
/// # Safety
/// No stream and no posted transfer uses the block any more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_gpu_free(block: *mut c_void) {
    keeping_errno(|| {
        let buffer = blocks().remove(&block.addr());
        if buffer.is_none() && !block.is_null() {
            let message =
                format_args!("rdma_heap_gpu_free: {block:p} is not a live block. Nothing was freed.");
            views::notice(message);
            Failure::invalid(message);
        }
    });
}

/// A block of the host's that is freed when this is dropped.
struct HostBlock(*mut c_void);

// SAFETY: any thread may free a block.
unsafe impl Send for HostBlock {}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: its owner has given it up, and the stream is done with it.
        unsafe { rdma_heap_free(self.0) };
    }
}

/// Frees a block once the work that is now in a `cudaStream_t` has finished, and returns at once. The
/// block is a GPU's, an arena's or the heap's. `gpu` says whose default stream is meant. NULL is ignored.
///
/// Fails with `EINVAL` if the stream is being captured. After a failure the block is still yours.
///
/// # Safety
/// `stream` has not been destroyed, and nothing but its work uses the block afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_free_after(block: *mut c_void, gpu: c_int, stream: *mut c_void) -> c_int {
    status(|| {
        if block.is_null() {
            return Ok(());
        }
        let gpu = open(gpu)?;
        let buffer = blocks().remove(&block.addr());
        let Some(buffer) = buffer else {
            let refuse = |misuse| Failure::invalid(format_args!("{block:p} {misuse}. Nothing was freed."));
            rdma_heap::raw::usable_size(block.cast()).map_err(refuse)?;
            // SAFETY: the stream is live.
            return unsafe { gpu.free_after(HostBlock(block), stream) }.map_err(|refused| {
                std::mem::forget(refused.buffer);
                refused.error.into()
            });
        };
        // SAFETY: the stream is live.
        unsafe { gpu.free_after(buffer, stream) }.map_err(|refused| {
            blocks().insert(block.addr(), refused.buffer);
            refused.error.into()
        })
    })
}

/// Has `rdma_heap_torch_alloc` take from `arena` for its GPU, from now on. That keeps the arena until
/// another takes its place. It must be from `rdma_heap_gpu_arena_create`.
///
/// # Safety
/// `arena` has not been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_torch_serve(arena: *const rdma_heap_gpu_arena) -> c_int {
    // SAFETY: `arena` is null, which is refused, or has not been destroyed, so it lasts for this call.
    status(|| Ok(torch::serve(&unsafe { required(arena, "arena") }?.0, || ())?))
}

/// The first function of PyTorch's `CUDAPluggableAllocator`. With no room, it waits for the frees that
/// wait for streams. A failure is printed, and gives NULL.
#[unsafe(no_mangle)]
pub extern "C" fn rdma_heap_torch_alloc(size: usize, device: c_int, stream: *mut c_void) -> *mut c_void {
    _ = stream;
    boundary::guarded(|| Ok(torch::alloc(size, device))).unwrap_or_default()
}

/// The second function of PyTorch's `CUDAPluggableAllocator`. The block is reused once the work that is
/// now in `stream` has finished.
///
/// # Safety
/// As for `rdma_heap_free_after`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rdma_heap_torch_free(
    block: *mut c_void,
    size: usize,
    device: c_int,
    stream: *mut c_void,
) {
    _ = size;
    // SAFETY: the stream is live.
    keeping_errno(|| unsafe { torch::free(block, device, stream) });
}
