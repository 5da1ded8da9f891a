! Two images allocate a growing coarray 16 times, and each writes a new array into the other's.
program images
  implicit none
  real(8), allocatable :: field(:)[:], values(:)
  real(8) :: total
  integer :: step, length

  total = 0
  do step = 1, 16
    length = 16384 + 2048 * step
    allocate (field(length)[*], values(length))
    values = step + this_image()
    field(:)[3 - this_image()] = values
    sync all
    total = total + sum(field)
    deallocate (field, values)
  end do
  if (this_image() == 1) print '(a, f0.1)', 'result ', total
end program
