//! The process's MPI library, whichever it is, and the few calls that we make to it.
//!
//! Every call is to a `PMPI_` function of the library itself, so that a profiler sees none of them.

mod abi;
mod windows;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::loader::{self, Library};
use abi::{Abi, Constant};
pub(crate) use windows::{Unit, Window, WindowCalls};

/// A handle of any kind and any ABI, as it is passed in a register. An `int` has junk above it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct MpiHandle(usize);

/// `MPI_SUCCESS`
pub(crate) const SUCCESS: c_int = 0;
/// Not zero, and so an error in every ABI.
pub(crate) const FAILED: c_int = 1;

/// A function that every MPI defines, and no profiler.
pub(crate) const DEFINED_BY_EVERY_MPI: &CStr = c"PMPI_Comm_call_errhandler";

/// The errors that we raise.
#[derive(Clone, Copy)]
pub(crate) enum ErrorClass {
    Arg,
    Base,
    InfoValue,
    NoMem,
}

type Query = unsafe extern "C-unwind" fn(*mut c_int) -> c_int;
type VersionQuery = unsafe extern "C-unwind" fn(*mut c_int, *mut c_int) -> c_int;
type CommQuery = unsafe extern "C-unwind" fn(MpiHandle, *mut c_int) -> c_int;
type Gather = unsafe extern "C-unwind" fn(
    *const c_void,
    c_int,
    MpiHandle,
    *mut c_void,
    c_int,
    MpiHandle,
    c_int,
    MpiHandle,
) -> c_int;

pub(crate) struct Mpi {
    abi: &'static Abi,
    /// `None` if it lacks any of them.
    pub(crate) windows: Option<WindowCalls>,
    /// Under either of its ABIs.
    pub(crate) is_open_mpi: bool,
    comm_world: MpiHandle,
    comm_self: MpiHandle,
    info_null: MpiHandle,
    byte: MpiHandle,
    errors_are_fatal: MpiHandle,
    /// MPI 4 moved the errors that belong to no object from `MPI_COMM_WORLD` to `MPI_COMM_SELF`.
    raises_on_self: bool,
    initialized: Query,
    finalized: Query,
    comm_rank: CommQuery,
    comm_size: CommQuery,
    gather: Gather,
    info_get: unsafe extern "C-unwind" fn(MpiHandle, *const c_char, c_int, *mut c_char, *mut c_int) -> c_int,
    get_errhandler: unsafe extern "C-unwind" fn(MpiHandle, *mut c_void) -> c_int,
    free_errhandler: unsafe extern "C-unwind" fn(*mut c_void) -> c_int,
    call_errhandler: unsafe extern "C-unwind" fn(MpiHandle, c_int) -> c_int,
}

impl Mpi {
    /// The process's MPI. `None` for one that we do not know, which is said once.
    #[inline]
    pub(crate) fn get() -> Option<&'static Self> {
        static MPI: OnceLock<Option<Mpi>> = OnceLock::new();
        let recognise = || {
            let mpi = Library::next_with(DEFINED_BY_EVERY_MPI).and_then(Self::load);
            if mpi.is_none() {
                say_once!(
                    "this MPI has none of the ABIs of MPICH, Open MPI and MPI 5, so every call passes through \
                     and the heap is not used."
                );
            }
            mpi
        };
        MPI.get_or_init(recognise).as_ref()
    }

    /// Tells which ABI the library has, and finds its handles and functions.
    fn load(library: Library) -> Option<Self> {
        let major = |name| {
            let (mut major, mut minor) = (0, 0);
            // SAFETY: both version queries have this type, and may be called at any time.
            (unsafe { library.function::<VersionQuery>(name)?(&mut major, &mut minor) } == SUCCESS)
                .then_some(major)
        };
        // Open MPI 6 keeps its variables in libopen_mpi.so, which its MPI libraries depend on. But an MPI that wraps
        // another inherits that one's variables too, and has handles of its own.
        let stands_alone = Library::all_with(DEFINED_BY_EVERY_MPI).nth(1).is_none();
        let find =
            |name: &CStr| if stands_alone { library.symbol_or_inherited(name) } else { library.symbol(name) };
        let abi = Abi::recognise(major(c"PMPI_Abi_get_version"), |name| find(name).is_some())?;
        let handle = |constant| match constant {
            Constant::Number(number) => Some(MpiHandle(number)),
            // The program may have its own copy of the variable, which the library then uses too.
            Constant::Address(name) => {
                loader::global(name).or_else(|| find(name)).map(|it| MpiHandle(it.expose_provenance().get()))
            }
        };
        // Open MPI 5 has the new rule, and a switch for the old one, but calls itself MPI 3.1.
        let raises_on_self = major(c"PMPI_Get_version")? >= 4 || find(c"ompi_mpi_compat_mpi3").is_some();
        // SAFETY: each field has the type that the standard gives the function of that name.
        unsafe {
            Some(Self {
                abi,
                windows: WindowCalls::load(library, abi, handle),
                is_open_mpi: find(c"ompi_mpi_comm_self").is_some(),
                comm_world: handle(abi.comm_world)?,
                comm_self: handle(abi.comm_self)?,
                info_null: handle(abi.info_null)?,
                byte: handle(abi.byte)?,
                errors_are_fatal: handle(abi.errors_are_fatal)?,
                raises_on_self,
                initialized: library.function(c"PMPI_Initialized")?,
                finalized: library.function(c"PMPI_Finalized")?,
                comm_rank: library.function(c"PMPI_Comm_rank")?,
                comm_size: library.function(c"PMPI_Comm_size")?,
                gather: library.function(c"PMPI_Gather")?,
                info_get: library.function(c"PMPI_Info_get")?,
                get_errhandler: library.function(c"PMPI_Comm_get_errhandler")?,
                free_errhandler: library.function(c"PMPI_Errhandler_free")?,
                call_errhandler: library.function(c"PMPI_Comm_call_errhandler")?,
            })
        }
    }

    /// Whether two handles are equal in the bits that this ABI uses.
    fn same(&self, one: MpiHandle, other: MpiHandle) -> bool {
        (one.0 ^ other.0) & self.abi.handle_mask == 0
    }

    /// Whether the predefined communicators exist. In a program that uses only sessions they never do.
    pub(crate) fn has_world(&self) -> bool {
        let (mut initialized, mut finalized) = (0, 0);
        // SAFETY: both may be called at any time, and each writes one integer.
        unsafe {
            (self.initialized)(&mut initialized);
            (self.finalized)(&mut finalized);
        }
        initialized != 0 && finalized == 0
    }

    /// The value of a key, cut to 255 bytes. For an `Err`, MPI has called the error handler already.
    ///
    /// # Safety
    /// `info` is what the program passed as an `MPI_Info`.
    pub(crate) unsafe fn info_value(&self, info: MpiHandle, key: &CStr) -> Result<Option<String>, c_int> {
        if self.same(info, self.info_null) {
            return Ok(None);
        }
        let (mut value, mut found) = ([0u8; 256], 0);
        // SAFETY: MPI checks the program's handle as it would have for the program. `value` has room for 255 bytes
        // and a terminator.
        match unsafe { (self.info_get)(info, key.as_ptr(), 255, value.as_mut_ptr().cast(), &mut found) } {
            SUCCESS if found == 0 => Ok(None),
            SUCCESS => {
                Ok(Some(CStr::from_bytes_until_nul(&value).unwrap_or_default().to_string_lossy().into()))
            }
            code => Err(code),
        }
    }

    fn code(&self, class: ErrorClass) -> c_int {
        match class {
            ErrorClass::Arg => self.abi.err_arg,
            ErrorClass::Base => self.abi.err_base,
            ErrorClass::InfoValue => self.abi.err_info_value,
            ErrorClass::NoMem => self.abi.err_no_mem,
        }
    }

    /// Calls a communicator's error handler, and returns the error's code.
    ///
    /// # Safety
    /// The communicator exists.
    #[cold]
    pub(crate) unsafe fn raise_on(&self, comm: MpiHandle, class: ErrorClass) -> c_int {
        // SAFETY: the caller knows that the communicator exists.
        unsafe { (self.call_errhandler)(comm, self.code(class)) };
        self.code(class)
    }

    /// Calls the error handler for an error that belongs to no object, and returns the error's code.
    #[cold]
    pub(crate) fn raise(&self, class: ErrorClass) -> c_int {
        let code = self.code(class);
        if self.has_world() {
            // As MPICH does, honour a program that was written for MPI 3 and has set only the old one.
            let on_self = self.raises_on_self && !self.self_has_default_handler();
            // SAFETY: the communicator exists.
            unsafe { (self.call_errhandler)(if on_self { self.comm_self } else { self.comm_world }, code) };
        }
        code
    }

    /// Reads a handle from memory, where it may be an `int` or a pointer.
    ///
    /// # Safety
    /// `place` holds a handle of this ABI.
    pub(crate) unsafe fn read_handle(&self, place: *const c_void) -> MpiHandle {
        // SAFETY: it is read at the size that the ABI gives a handle.
        MpiHandle(unsafe {
            if self.abi.handle_mask == usize::MAX {
                place.cast::<usize>().read_unaligned()
            } else {
                place.cast::<u32>().read_unaligned() as usize
            }
        })
    }

    fn self_has_default_handler(&self) -> bool {
        let mut room = 0usize;
        let place = (&raw mut room).cast::<c_void>();
        // SAFETY: the communicator exists, `place` has room for a handle, and the handle is ours to free.
        unsafe {
            if (self.get_errhandler)(self.comm_self, place) != SUCCESS {
                return true;
            }
            let handler = self.read_handle(place);
            (self.free_errhandler)(place);
            self.same(handler, self.errors_are_fatal)
        }
    }

    /// Asks for the rank or the size of `MPI_COMM_WORLD`, if that exists.
    fn ask_world(&self, query: CommQuery) -> Option<usize> {
        let mut answer = 0;
        // SAFETY: the communicator exists.
        (self.has_world() && unsafe { query(self.comm_world, &mut answer) } == SUCCESS)
            .then_some(answer as usize)
    }

    pub(crate) fn rank(&self) -> Option<usize> {
        self.ask_world(self.comm_rank)
    }

    /// Every rank's value, on rank 0 alone. Every rank must call it.
    ///
    /// # Safety
    /// `T` is made of integers alone, with no padding.
    pub(crate) unsafe fn gather<T: Copy>(&self, ours: T) -> Option<Vec<T>> {
        let is_root = self.rank()? == 0;
        let mut all = vec![ours; if is_root { self.ask_world(self.comm_size)? } else { 0 }];
        let (from, to, len) = ((&raw const ours).cast(), all.as_mut_ptr().cast(), size_of::<T>() as c_int);
        // SAFETY: the root has room for every rank's bytes, any of which make a `T`. The others' `to` is not used.
        let code = unsafe { (self.gather)(from, len, self.byte, to, len, self.byte, 0, self.comm_world) };
        (is_root && code == SUCCESS).then_some(all)
    }
}
