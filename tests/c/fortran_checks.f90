! Assertions for the Fortran test programs. Each stops the program with `what` if it does not hold.
module checks
    use, intrinsic :: iso_fortran_env, only: int64
    use tensorlane
    implicit none

contains

    subroutine check(holds, what)
        logical, intent(in) :: holds
        character(*), intent(in) :: what
        if (.not. holds) error stop "failed: " // what
    end subroutine

    ! The last call must have failed with `expected`, and with `words` in its message.
    subroutine check_failure(stat, expected, words)
        integer, intent(in) :: stat, expected
        character(*), intent(in) :: words
        call check(stat == expected .and. index(tl_error_message(), words) > 0, &
                "expected '" // words // "', but got " // tl_status_name(stat) // ": " // tl_error_message())
    end subroutine

    subroutine check_shape(actual, expected, what)
        integer(int64), intent(in) :: actual(:)
        integer, intent(in) :: expected(:)
        character(*), intent(in) :: what
        call check(size(actual) == size(expected), what)
        call check(all(actual == expected), what)
    end subroutine

    ! The numbers from 1 to `count`.
    pure function iota(count)
        integer, intent(in) :: count
        integer :: iota(count), i
        iota = [(i, i = 1, count)]
    end function

    ! Frees a tensor of integers, which must hold `expected`.
    subroutine check_tensor(tensor, expected, what)
        type(tl_tensor), intent(inout) :: tensor
        integer, intent(in) :: expected(:)
        character(*), intent(in) :: what
        integer, pointer :: elements(:)
        call check_shape(tl_shape(tensor), shape(expected), what)
        call tl_tensor_pointer(tensor, elements)
        call check(all(elements == expected), what)
        call tl_tensor_free(tensor)
    end subroutine

end module
