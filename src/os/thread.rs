//! Threads: starting ours, telling them apart, and hearing of their exit.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::{Errno, Essential};

/// A function that runs as each thread that armed it exits, after Rust's thread-local destructors.
pub(crate) struct ExitHook(libc::pthread_key_t);

impl ExitHook {
    pub(crate) fn new(hook: unsafe extern "C" fn(*mut c_void)) -> Result<Self, Errno> {
        let mut key = 0;
        // SAFETY: writes one key.
        match unsafe { libc::pthread_key_create(&mut key, Some(hook)) } {
            0 => Ok(Self(key)),
            errno => Err(Errno(errno)),
        }
    }

    /// Has the hook run when this thread exits. Returns `false` if libc has no memory for that.
    ///
    /// # Safety
    /// The hook may be called with `argument`, on this thread, as it exits.
    pub(crate) unsafe fn arm(&self, argument: *const c_void) -> bool {
        // SAFETY: the key is never deleted.
        unsafe { libc::pthread_setspecific(self.0, argument) == 0 }
    }
}

/// The kernel's name for a thread, with its process's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Id(pub(crate) u64);

impl Id {
    pub(crate) fn current() -> Self {
        Self(u64::from(std::process::id()) << 32 | rustix::thread::gettid().as_raw_pid() as u64)
    }

    /// Whether it was a thread of this process, and is certainly gone.
    pub(crate) fn has_exited(self) -> bool {
        let (process, thread) = ((self.0 >> 32) as u32, self.0 as u32);
        // SAFETY: signal 0 is not sent, and the call takes no pointer.
        let probe = || Errno::check(unsafe { libc::syscall(libc::SYS_tgkill, process, thread, 0) });
        process == std::process::id() && probe() == Err(Errno(libc::ESRCH))
    }
}

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

/// Whether [`spawn`] started this thread.
pub(crate) fn is_ours() -> bool {
    IS_OURS.get()
}

/// Makes `dlclose` leave this code in place, since exit hooks and our threads will still run it.
pub(crate) fn stay_loaded() {
    let object_at = |address: *const c_void| {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` fills `info` when it returns non-zero.
        unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
    };
    // SAFETY: takes no pointer.
    let program = unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void;
    if let Some(ours) = object_at(stay_loaded as *const c_void)
        && object_at(program).is_none_or(|program| program.dli_fbase != ours.dli_fbase)
    {
        // SAFETY: the name is the loader's own, and `RTLD_NOLOAD` runs no code.
        unsafe { libc::dlopen(ours.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE) };
    }
}

/// Starts a detached thread that takes none of the program's signals.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    let _essential = Essential::begin();
    let work = move || {
        IS_OURS.set(true);
        // All that our own threads allocate may pass the heap's limit.
        std::mem::forget(Essential::begin());
        work();
    };
    without_signals(|| std::thread::Builder::new().name(name.into()).spawn(work)).map(drop)
}

/// Runs `start` with every signal blocked, so that a thread which it starts takes none of the program's.
pub(crate) fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each call fills the set that it is given to write.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let started = start();
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    started
}
