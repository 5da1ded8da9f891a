//! PyTorch's pluggable allocator, whose two calls have a GPU's number in place of an arena.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::views::notice;
use crate::device::cuda::Gpu;
use crate::device::cuda::driver::Driver;
use crate::error::{Error, ErrorKind};
use crate::gpu::{GpuArena, GpuBuffer};

type MakeRoom = Arc<dyn Fn() + Send + Sync>;

struct Served {
    /// By the GPU's number.
    arenas: BTreeMap<usize, (GpuArena, MakeRoom)>,
    /// By address.
    buffers: BTreeMap<usize, (GpuBuffer, Gpu)>,
}

/// Fails in a forked child, where the lock may belong to a thread that is gone.
fn served() -> Result<MutexGuard<'static, Served>, Error> {
    static SERVED: Mutex<Served> = Mutex::new(Served { arenas: BTreeMap::new(), buffers: BTreeMap::new() });
    Driver::get()?;
    Ok(SERVED.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Has `arena` serve its GPU from now on, in place of any other. When it is full, `make_room` is to free the buffers
/// that the caller has set aside.
///
/// # Errors
/// If it was not made by `build_on`.
pub fn serve(arena: &GpuArena, make_room: impl Fn() + Send + Sync + 'static) -> Result<(), Error> {
    const FOREIGN: &str =
        "PyTorch can be served only by an arena that was built on a CUDA GPU, by its number.";
    let gpu = arena.gpu().ok_or(Error::fixed(ErrorKind::InvalidInput, FOREIGN))?;
    let earlier = served()?.arenas.insert(gpu.ordinal(), (arena.clone(), Arc::new(make_room)));
    drop(earlier);
    Ok(())
}

/// A buffer on a GPU. PyTorch takes no error, so a failure is printed, and gives null.
pub fn alloc(size: usize, device: c_int) -> *mut c_void {
    let address = if size == 0 { Ok(0) } else { try_alloc(size, device) };
    let address = address.inspect_err(|error| notice(format_args!("PyTorch gets no memory: {error}")));
    ptr::without_provenance_mut(address.unwrap_or(0))
}

fn try_alloc(size: usize, device: c_int) -> Result<usize, Error> {
    let (arena, make_room) = served()?.arenas.get(&(device as usize)).cloned().ok_or_else(|| {
        let text =
            format_args!("no arena serves cuda:{device}. Build one on that GPU first, and have it serve.");
        Error::new(ErrorKind::InvalidInput, text)
    })?;
    let gpu = arena.gpu().expect("`serve` has checked").clone();
    let mut outcome = arena.alloc(size);
    // The host runs ahead of the GPU, so the room may only be waiting for a stream.
    let mut may_come = true;
    while may_come && outcome.as_ref().is_err_and(|it| it.kind() != ErrorKind::InvalidInput) {
        make_room();
        may_come = gpu.pending_frees() != 0;
        outcome = arena.alloc_timeout(size, Duration::from_millis(if may_come { 100 } else { 0 }));
    }
    let buffer = outcome?;
    let address = buffer.address() as usize;
    served()?.buffers.insert(address, (buffer, gpu));
    Ok(address)
}

/// Frees what [`alloc`] gave, once the work now in `stream` is over. Under a capture it is never freed, since the
/// graph may run at any time.
///
/// # Safety
/// As for [`Gpu::free_after`].
pub unsafe fn free(block: *mut c_void, _device: c_int, stream: *mut c_void) {
    let (false, Ok(mut served)) = (block.is_null(), served()) else { return };
    let found = served.buffers.remove(&block.addr());
    drop(served);
    let Some((buffer, gpu)) = found else {
        return notice(format_args!(
            "PyTorch frees {block:p}, which it does not have from us. Nothing was freed."
        ));
    };
    // SAFETY: the caller's promise is passed on.
    if let Err(refused) = unsafe { gpu.free_after(buffer, stream) } {
        std::mem::forget(refused.buffer);
        crate::os::notice::once!(Other, "a buffer of PyTorch's is never freed: {}", refused.error);
    }
}
