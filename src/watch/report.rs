//! What the checked mode says of a fault, before it ends the process. Nothing here allocates.

use std::ffi::CStr;
use std::fmt;
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;

use super::check::Block;
use super::records;
use super::trace::{Addresses, Trace, TraceId};
use crate::os::{memory, notice};

/// Why a free is wrong.
pub(super) enum Fault {
    FreedTwice(Block),
    /// It points into the block that begins here.
    Inside(usize, Block),
    NoBlock,
    /// It was freed as a block with this many bytes.
    WrongSize(Block, usize),
    WrongOwner(Block),
}

/// The offsets of the first and the last byte that changed, and the aligned word that has the first.
pub(super) struct Written {
    pub(super) first: usize,
    pub(super) last: usize,
    pub(super) word: [u8; 8],
}

macro_rules! say {
    ($($text:tt)*) => {{
        notice::HUSHED.store(false, Relaxed);
        notice::post(notice::Topic::Other, format_args!($($text)*))
    }};
}

/// Call it with no lock held.
#[cold]
pub(super) fn stop(address: usize, fault: Fault) -> ! {
    let block = match fault {
        Fault::FreedTwice(block) => {
            say!("double free: the block of {} bytes at {address:#x} was already freed.", block.size);
            Some(block)
        }
        Fault::Inside(start, block) => {
            let (offset, size) = (address - start, block.size);
            say!(
                "invalid free: {address:#x} is {offset} bytes into the block of {size} bytes at {start:#x}."
            );
            Some(block)
        }
        Fault::NoBlock => {
            say!("invalid free: {address:#x} is not a block of this heap, or is one that was already freed.");
            None
        }
        Fault::WrongSize(block, usable) => {
            let size = block.size;
            say!(
                "invalid free: the block of {size} bytes at {address:#x} is freed as one of up to {usable}."
            );
            Some(block)
        }
        Fault::WrongOwner(block) => {
            let size = block.size;
            say!(
                "invalid free: the block of {size} bytes at {address:#x} is an arena's, not the allocator's."
            );
            Some(block)
        }
    };
    show("This call came from", &Trace::here(8, Addresses::AsLoaded));
    finish(block.as_ref())
}

/// Call it with no lock held.
#[cold]
pub(super) fn stop_for_write(address: usize, block: &Block, Written { first, last, word }: Written) -> ! {
    say!(
        "write after free: the block of {} bytes at {address:#x} was written after it was freed, from byte \
         {first} to byte {last}, beginning \"{}\". Was a receive or a read still posted, or did a peer still have \
         its key?",
        block.size,
        word.get(first % 8..(last - first / 8 * 8 + 1).min(8)).unwrap_or_default().escape_ascii()
    );
    finish(Some(block))
}

fn finish(block: Option<&Block>) -> ! {
    let show_kept = |title, id: TraceId| {
        let trace = Trace::of(records().traces.get(id));
        show(title, &trace);
    };
    if let Some(block) = block {
        show_kept("It was allocated by", block.allocated_at);
        show_kept("It was freed by", block.freed_at);
    }
    std::process::abort()
}

fn show(title: &str, trace: &Trace) {
    if !trace.frames().is_empty() {
        say!("  {title}:");
    }
    // The byte before a return address is in the call.
    trace.frames().iter().for_each(|&frame| say!("    {}", Code(frame - 1)));
}

/// An address as `addr2line` takes it, and its function if the loader knows that.
struct Code(usize);

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: `dladdr` takes any address, and zeros are a valid answer where it writes none.
        let info = unsafe {
            libc::dladdr(memory::pointer(self.0).cast(), info.as_mut_ptr());
            info.assume_init()
        };
        // SAFETY: each name is null or one of the loader's strings.
        let text =
            |name: *const libc::c_char| unsafe { name.as_ref().map(|name| CStr::from_ptr(name).to_bytes()) };
        let Some(file) = text(info.dli_fname) else { return write!(f, "{:#x}", self.0) };
        // SAFETY: a loaded object's ELF header is mapped at its base.
        let is_fixed = unsafe { (*info.dli_fbase.cast::<libc::Elf64_Ehdr>()).e_type } == libc::ET_EXEC;
        let offset = if is_fixed { self.0 } else { self.0.wrapping_sub(info.dli_fbase.addr()) };
        write!(f, "{} {offset:#x}", file.escape_ascii())?;
        text(info.dli_sname).map_or(Ok(()), |function| write!(f, " ({})", function.escape_ascii()))
    }
}
