//! The calls to MPI that serving a window takes.

use std::ffi::{c_int, c_void};

use super::abi::{Abi, Constant};
use super::{Mpi, MpiHandle, SUCCESS};
use crate::loader::Library;

type Create<U> =
    unsafe extern "C-unwind" fn(*mut c_void, isize, U, MpiHandle, MpiHandle, *mut c_void) -> c_int;

pub(crate) struct WindowCalls {
    bitwise_and: MpiHandle,
    create: Create<c_int>,
    /// New in MPI 4, as is the call that needs it.
    create_large: Option<Create<isize>>,
    /// `None` where a handle is the same number in Fortran.
    to_fortran: Option<unsafe extern "C-unwind" fn(MpiHandle) -> c_int>,
    allreduce:
        unsafe extern "C-unwind" fn(*const u8, *mut u8, c_int, MpiHandle, MpiHandle, MpiHandle) -> c_int,
}

/// A window's unit of displacement, in the type that the program passed it in.
#[derive(Clone, Copy)]
pub(crate) enum Unit {
    Int(c_int),
    Large(isize),
}

/// A window's handle in each language.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Window {
    pub(crate) c: usize,
    pub(crate) fortran: c_int,
}

impl WindowCalls {
    pub(super) fn load(
        library: Library,
        abi: &Abi,
        handle: impl Fn(Constant) -> Option<MpiHandle>,
    ) -> Option<Self> {
        // SAFETY: each field has the type that the standard gives the function of that name.
        unsafe {
            let to_fortran =
                || library.function(c"PMPI_Win_c2f").or_else(|| library.function(c"PMPI_Win_toint"));
            Some(Self {
                bitwise_and: handle(abi.bitwise_and)?,
                create: library.function(c"PMPI_Win_create")?,
                create_large: library.function(c"PMPI_Win_create_c"),
                to_fortran: if abi.handle_mask == usize::MAX { Some(to_fortran()?) } else { None },
                allreduce: library.function(c"PMPI_Allreduce")?,
            })
        }
    }

    /// Whether a window can be created with this unit.
    pub(crate) fn accepts(&self, unit: Unit) -> bool {
        match unit {
            Unit::Int(unit) => unit > 0,
            Unit::Large(unit) => unit > 0 && self.create_large.is_some(),
        }
    }

    /// `MPI_Win_create`, for a unit that it [`accepts`](Self::accepts).
    ///
    /// # Safety
    /// `base` has `size` bytes that outlive the window, `info` and `comm` are handles, and `win` has room for one.
    /// Every rank of `comm` makes this call.
    pub(crate) unsafe fn create(
        &self,
        (base, size, unit): (*mut c_void, isize, Unit),
        info: MpiHandle,
        comm: MpiHandle,
        win: *mut c_void,
    ) -> c_int {
        // SAFETY: these are the arguments that `MPI_Win_create` requires, with the unit in the type that each form
        // takes.
        unsafe {
            match (unit, self.create_large) {
                (Unit::Int(unit), _) => (self.create)(base, size, unit, info, comm, win),
                (Unit::Large(unit), Some(create)) => create(base, size, unit, info, comm, win),
                (Unit::Large(_), None) => super::FAILED,
            }
        }
    }

    /// The bits that every rank has set. For an `Err`, MPI has called the error handler already.
    ///
    /// # Safety
    /// `comm` is what the program passed as a communicator, and all its ranks make this call.
    pub(crate) unsafe fn common_bits<const N: usize>(
        &self,
        mpi: &Mpi,
        comm: MpiHandle,
        ours: [u64; N],
    ) -> Result<[u64; N], c_int> {
        let (mut all, len) = ([0; N], size_of_val(&ours) as c_int);
        let (from, to) = (ours.as_ptr().cast(), all.as_mut_ptr().cast());
        // SAFETY: both arrays are that long, and MPI checks the communicator as it would have for the program.
        match unsafe { (self.allreduce)(from, to, len, mpi.byte, self.bitwise_and, comm) } {
            SUCCESS => Ok(all),
            code => Err(code),
        }
    }

    /// A window's handles in both languages, from the one in C.
    ///
    /// # Safety
    /// The window exists.
    pub(crate) unsafe fn window(&self, mpi: &Mpi, win: MpiHandle) -> Window {
        // SAFETY: the caller knows that the window exists.
        let fortran = self.to_fortran.map_or(win.0 as c_int, |convert| unsafe { convert(win) });
        Window { c: mpi.bits(win), fortran }
    }
}

impl Mpi {
    /// A handle with no junk above it.
    pub(crate) fn bits(&self, handle: MpiHandle) -> usize {
        handle.0 & self.abi.handle_mask
    }

    /// `MPI_WIN_CREATE_FLAVOR` in C and in Fortran, and `MPI_WIN_FLAVOR_ALLOCATE`.
    pub(crate) fn flavor_constants(&self) -> ([c_int; 2], &'static c_int) {
        (self.abi.flavor_keys, &self.abi.flavor_allocate)
    }
}
