//! The three ABIs of MPI, and telling which one a library has.
//!
//! `tests/abi.rs` holds each constant against the real headers.

use std::ffi::{CStr, c_int};

/// A predefined handle.
#[derive(Clone, Copy)]
pub(crate) enum Constant {
    Number(usize),
    /// The address of the global variable of this name.
    Address(&'static CStr),
}

use Constant::{Address, Number};

pub(crate) struct Abi {
    /// The bits of a register that a handle fills.
    pub(crate) handle_mask: usize,
    pub(crate) comm_world: Constant,
    pub(crate) comm_self: Constant,
    pub(crate) info_null: Constant,
    pub(crate) byte: Constant,
    pub(crate) errors_are_fatal: Constant,
    pub(crate) bitwise_and: Constant,
    /// `MPI_WIN_CREATE_FLAVOR` in C, and in Fortran.
    pub(crate) flavor_keys: [c_int; 2],
    pub(crate) flavor_allocate: c_int,
    pub(crate) err_arg: c_int,
    pub(crate) err_base: c_int,
    pub(crate) err_info_value: c_int,
    pub(crate) err_no_mem: c_int,
}

/// Also that of Intel MPI, MVAPICH and Cray MPICH.
pub(crate) const MPICH: Abi = Abi {
    handle_mask: u32::MAX as usize,
    comm_world: Number(0x4400_0000),
    comm_self: Number(0x4400_0001),
    info_null: Number(0x1c00_0000),
    byte: Number(0x4c00_010d),
    errors_are_fatal: Number(0x5400_0000),
    bitwise_and: Number(0x5800_0006),
    flavor_keys: [0x6600_0007, 0x6600_0008],
    flavor_allocate: 2,
    err_arg: 12,
    err_base: 46,
    err_info_value: 30,
    err_no_mem: 34,
};

pub(crate) const OPEN_MPI: Abi = Abi {
    handle_mask: usize::MAX,
    comm_world: Address(c"ompi_mpi_comm_world"),
    comm_self: Address(c"ompi_mpi_comm_self"),
    info_null: Address(c"ompi_mpi_info_null"),
    byte: Address(c"ompi_mpi_byte"),
    errors_are_fatal: Address(c"ompi_mpi_errors_are_fatal"),
    bitwise_and: Address(c"ompi_mpi_op_band"),
    flavor_keys: [10, 10],
    flavor_allocate: 2,
    err_arg: 13,
    err_base: 24,
    err_info_value: 33,
    err_no_mem: 39,
};

/// Chapter 20 of MPI 5.0.
pub(crate) const STANDARD: Abi = Abi {
    handle_mask: usize::MAX,
    comm_world: Number(0x101),
    comm_self: Number(0x102),
    info_null: Number(0x130),
    byte: Number(0x247),
    errors_are_fatal: Number(0x141),
    bitwise_and: Number(0x28),
    flavor_keys: [604, 604],
    flavor_allocate: 312,
    err_arg: 13,
    err_base: 24,
    err_info_value: 33,
    err_no_mem: 39,
};

impl Abi {
    /// The ABI of a library, if it is one that we know.
    ///
    /// It goes by symbols that each header makes programs bind to, so a vendor cannot rename them as it does its
    /// version string. `standard_version` is what `MPI_Abi_get_version` says, if it exists. That comes first, since
    /// both of Open MPI 6's libraries have its symbols. Its own ABI answers -1.
    pub(crate) fn recognise(
        standard_version: Option<c_int>,
        defines: impl Fn(&CStr) -> bool,
    ) -> Option<&'static Self> {
        match standard_version {
            Some(1) => Some(&STANDARD),
            Some(2..) => None,
            _ if defines(c"ompi_mpi_comm_self") => Some(&OPEN_MPI),
            _ if defines(c"MPIR_Dup_fn") => Some(&MPICH),
            _ => None,
        }
    }
}
