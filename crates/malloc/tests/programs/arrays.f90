! Allocatable arrays that grow, on several threads, and one that cannot be had. It is linked with the library.
program arrays
    use iso_c_binding
    implicit none
    interface
        integer(c_size_t) function rdma_heap_usable_size(block) bind(c)
            import
            type(c_ptr), value :: block
        end function
    end interface
    integer(8), allocatable, target :: numbers(:)
    integer(8) :: total = 0
    integer :: round, status, i

    !$omp parallel do private(numbers, i) reduction(+:total) num_threads(4)
    do round = 1, 16
        numbers = [1_8]
        do i = 1, round
            numbers = [numbers, numbers]
        end do
        if (rdma_heap_usable_size(c_loc(numbers)) < 8 * size(numbers)) error stop 'not in the heap'
        total = total + sum(numbers)
        deallocate (numbers)
    end do
    allocate (numbers(2_8**55), stat=status)
    if (total /= 2**17 - 2 .or. status == 0) error stop 'wrong'
end program
