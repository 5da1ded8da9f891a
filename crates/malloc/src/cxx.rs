//! The twenty replaceable forms of C++'s `operator new` and `operator delete`.
//!
//! A program may replace some and not others, and the standard says which form each of the others must then
//! call. So each calls that one as the process has bound it.
//!
//! Rust can neither throw nor catch. When there is no memory, the call goes to the C++ runtime's function of
//! the same name, which tries again, runs the new-handler, and throws through us.

#![allow(non_snake_case, reason = "these are the mangled names")]

use std::ffi::{CStr, c_void};
use std::ptr::{self, NonNull};

use rdma_heap::internal::views;

use crate::family::{aligned_alloc, bound_free, malloc};
use crate::linking::{bound, is_ours};

type Block = *mut c_void;
/// `const std::nothrow_t &`
type Nothrow = *const c_void;

type New = unsafe extern "C-unwind" fn(usize) -> Block;
type NewAligned = unsafe extern "C-unwind" fn(usize, usize) -> Block;
type Delete = unsafe extern "C" fn(Block);
type DeleteAligned = unsafe extern "C" fn(Block, usize);

/// The C++ runtime's function of this name. It is not kept, since only failures and replaced forms need it.
#[cold]
fn runtime(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is terminated.
    let global = NonNull::new(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) });
    global.or_else(|| rdma_heap_mpi::for_malloc::next_definition(name))
}

/// Ends the process, for a `new` that must throw and has no runtime to do it.
#[cold]
fn cannot_throw(size: usize) -> Block {
    views::notice(format_args!(
        "operator new of {size} bytes failed, and no C++ runtime is loaded to throw std::bad_alloc. Link libstdc++."
    ));
    std::process::abort()
}

#[inline(always)]
fn try_new(size: usize) -> Block {
    bound!(malloc: extern "C" fn(usize) -> Block)(size)
}

#[inline(always)]
fn try_new_aligned(size: usize, align: usize) -> Block {
    // Some allocators want a multiple of the alignment.
    let Some(size) = size.max(1).checked_next_multiple_of(align) else { return ptr::null_mut() };
    bound!(aligned_alloc: extern "C" fn(usize, usize) -> Block)(align, size)
}

/// Defines a form of `new` that returns `$attempt`, or leaves the call to the runtime if that is null.
macro_rules! new {
    ($($name:ident $text:literal ($($parameter:ident: $type:ty),+) = $attempt:expr, or $no_runtime:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($parameter: $type),+) -> Block {
            #[cold]
            #[inline(never)]
            unsafe fn leave_to_runtime($($parameter: $type),+) -> Block {
                let Some(found) = runtime($text) else { return $no_runtime };
                type Real = unsafe extern "C-unwind" fn($($type),+) -> Block;
                // SAFETY: the mangled name gives its type, and the program made this very call.
                unsafe { std::mem::transmute::<NonNull<c_void>, Real>(found)($($parameter),+) }
            }
            let block: Block = $attempt;
            // SAFETY: the runtime's function of this name takes these very arguments, which are sizes and a tag.
            if block.is_null() { unsafe { leave_to_runtime($($parameter),+) } } else { block }
        }
    )*};
}

/// Defines a form that only calls another.
macro_rules! forward {
    ($abi:literal -> $result:ty: $($name:ident($($parameter:ident: $type:ty),+) = $to:ident: $to_type:ident($($argument:ident),+);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern $abi fn $name($($parameter: $type),+) -> $result {
            let to = bound!($to: $to_type);
            // SAFETY: the standard defines the program's call as this one.
            unsafe { to($($argument),+) }
        }
    )*};
}

/// Makes the `attempt` if all these forms are ours, and otherwise gives null, which leaves the call to the runtime.
///
/// A `nothrow` form calls the form that throws, and catches. If these are ours, there is nothing to catch.
#[inline(always)]
fn unless_replaced<const N: usize>(forms: [*const (); N], attempt: impl FnOnce() -> Block) -> Block {
    if forms.into_iter().all(is_ours) { attempt() } else { ptr::null_mut() }
}

macro_rules! forms {
    ($type:ty: $($name:ident),+) => { [$(bound!($name: $type) as *const ()),+] };
}

new! {
    _Znwm c"_Znwm" (size: usize) = try_new(size), or cannot_throw(size);
    _ZnwmSt11align_val_t c"_ZnwmSt11align_val_t" (size: usize, align: usize) =
        try_new_aligned(size, align), or cannot_throw(size);

    _ZnwmRKSt9nothrow_t c"_ZnwmRKSt9nothrow_t" (size: usize, tag: Nothrow) =
        unless_replaced(forms!(New: _Znwm), || try_new(size)), or ptr::null_mut();
    _ZnamRKSt9nothrow_t c"_ZnamRKSt9nothrow_t" (size: usize, tag: Nothrow) =
        unless_replaced(forms!(New: _Znam, _Znwm), || try_new(size)), or ptr::null_mut();
    _ZnwmSt11align_val_tRKSt9nothrow_t c"_ZnwmSt11align_val_tRKSt9nothrow_t" (size: usize, align: usize, tag: Nothrow) =
        unless_replaced(forms!(NewAligned: _ZnwmSt11align_val_t), || try_new_aligned(size, align)), or ptr::null_mut();
    _ZnamSt11align_val_tRKSt9nothrow_t c"_ZnamSt11align_val_tRKSt9nothrow_t" (size: usize, align: usize, tag: Nothrow) =
        unless_replaced(forms!(NewAligned: _ZnamSt11align_val_t, _ZnwmSt11align_val_t), || try_new_aligned(size, align)),
        or ptr::null_mut();
}

forward! { "C-unwind" -> Block:
    _Znam(size: usize) = _Znwm: New(size);
    _ZnamSt11align_val_t(size: usize, align: usize) = _ZnwmSt11align_val_t: NewAligned(size, align);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ZdlPv(block: Block) {
    // SAFETY: the program gives the block up.
    unsafe { bound_free(block) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _ZdlPvSt11align_val_t(block: Block, _align: usize) {
    // SAFETY: the program gives the block up.
    unsafe { bound_free(block) }
}

forward! { "C" -> ():
    _ZdlPvm(block: Block, _size: usize) = _ZdlPv: Delete(block);
    _ZdlPvRKSt9nothrow_t(block: Block, _tag: Nothrow) = _ZdlPv: Delete(block);
    _ZdaPv(block: Block) = _ZdlPv: Delete(block);
    _ZdaPvm(block: Block, _size: usize) = _ZdaPv: Delete(block);
    _ZdaPvRKSt9nothrow_t(block: Block, _tag: Nothrow) = _ZdaPv: Delete(block);

    _ZdlPvmSt11align_val_t(block: Block, _size: usize, align: usize) = _ZdlPvSt11align_val_t: DeleteAligned(block, align);
    _ZdlPvSt11align_val_tRKSt9nothrow_t(block: Block, align: usize, _tag: Nothrow) = _ZdlPvSt11align_val_t: DeleteAligned(block, align);
    _ZdaPvSt11align_val_t(block: Block, align: usize) = _ZdlPvSt11align_val_t: DeleteAligned(block, align);
    _ZdaPvmSt11align_val_t(block: Block, _size: usize, align: usize) = _ZdaPvSt11align_val_t: DeleteAligned(block, align);
    _ZdaPvSt11align_val_tRKSt9nothrow_t(block: Block, align: usize, _tag: Nothrow) = _ZdaPvSt11align_val_t: DeleteAligned(block, align);
}
