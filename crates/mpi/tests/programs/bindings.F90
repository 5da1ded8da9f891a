! Allocates twice and frees once, and has a window, through the binding that F08, MODULE or neither selects.
program bindings
  use, intrinsic :: iso_c_binding
#if defined(F08)
  use mpi_f08
  implicit none
  type(MPI_Info) :: info
  type(MPI_Win) :: window
  type(c_ptr) :: base
#else
#if defined(MODULE)
  use mpi
  implicit none
#else
  implicit none
  include 'mpif.h'
#endif
  integer :: info, window
  integer(MPI_ADDRESS_KIND) :: base
#endif
  integer(MPI_ADDRESS_KIND), parameter :: bytes = 1048576
  real(c_double), pointer :: field(:)
  integer(MPI_ADDRESS_KIND) :: value
  integer :: error
  logical :: found

  call MPI_Init(error)
  call MPI_Alloc_mem(bytes, MPI_INFO_NULL, base, error)
  call MPI_Info_create(info, error)
  call MPI_Info_set(info, 'mpi_minimum_memory_alignment', '16777216', error)
  call MPI_Alloc_mem(2 * bytes, info, base, error)
  if (error /= MPI_SUCCESS .or. mod(transfer(base, bytes), 16 * bytes) /= 0) error stop 'not aligned'
  call c_f_pointer(transfer(base, c_null_ptr), field, [2 * bytes / 8])
  field = 1
  call MPI_Free_mem(field, error)
  if (error /= MPI_SUCCESS) error stop 'not freed'

  call MPI_Win_allocate(bytes, 8, MPI_INFO_NULL, MPI_COMM_WORLD, base, window, error)
  call MPI_Win_get_attr(window, MPI_WIN_CREATE_FLAVOR, value, found, error)
  if (.not. found .or. value /= MPI_WIN_FLAVOR_ALLOCATE) error stop 'wrong flavor'
  call MPI_Win_get_attr(window, MPI_WIN_BASE, value, found, error)
  if (.not. found .or. value /= transfer(base, bytes)) error stop 'wrong base'
  call MPI_Win_free(window, error)
  call MPI_Info_free(info, error)
  call MPI_Finalize(error)
end program
