! Joins a world through an MPI communicator. The library links no MPI, so compile this with the program's own.
module tensorlane_mpi
    use, intrinsic :: iso_c_binding
    use mpi_f08
    use tensorlane
    implicit none
    private

    ! Every rank of `comm` must call it, and the world has that communicator's ranks and size. `comm` is mpi_f08's
    ! type(MPI_Comm), or the integer of `use mpi` and mpif.h.
    public :: tl_join_mpi
    interface tl_join_mpi
        module procedure join, join_with_integer
    end interface

contains

    recursive subroutine join(comm, world, stat)
        type(MPI_Comm), intent(in) :: comm
        type(tl_world), intent(out) :: world
        integer(c_int), intent(out), optional :: stat
        integer, target :: handle
        integer :: rank, size, error
        logical :: is_initialized, is_finalized, is_inter
        call MPI_Initialized(is_initialized)
        call MPI_Finalized(is_finalized)
        if (.not. is_initialized) then
            call tl_refuse("tl_join_mpi: MPI is not initialised; call MPI_Init first", stat)
            return
        else if (is_finalized) then
            call tl_refuse("tl_join_mpi: MPI has been finalised; join before MPI_Finalize", stat)
            return
        else if (comm == MPI_COMM_NULL) then
            call tl_refuse("tl_join_mpi: comm is MPI_COMM_NULL", stat)
            return
        end if
        call MPI_Comm_test_inter(comm, is_inter, error)
        if (error /= MPI_SUCCESS) then
            call tl_refuse("tl_join_mpi: comm is not a valid communicator", stat)
        else if (is_inter) then
            call tl_refuse("tl_join_mpi: comm is an intercommunicator; merge it with MPI_Intercomm_merge first", stat)
        else
            call MPI_Comm_rank(comm, rank)
            call MPI_Comm_size(comm, size)
            handle = comm%MPI_VAL
            call tl_join_with_all_gather(rank, size, all_gather, c_loc(handle), world, stat)
        end if
    end subroutine

    recursive subroutine join_with_integer(comm, world, stat)
        integer, intent(in) :: comm
        type(tl_world), intent(out) :: world
        integer(c_int), intent(out), optional :: stat
        call join(MPI_Comm(comm), world, stat)
    end subroutine

    recursive integer(c_int) function all_gather(ours, all, size, context) bind(C, name="")
        integer(c_int8_t), intent(in) :: ours(*)
        integer(c_int8_t), intent(out) :: all(*)
        integer(c_size_t), value :: size
        type(c_ptr), value :: context
        integer, pointer :: handle
        integer :: error
        call c_f_pointer(context, handle)
        call MPI_Allgather(ours(:size), int(size), MPI_BYTE, all(1), int(size), MPI_BYTE, MPI_Comm(handle), error)
        all_gather = error
    end function

end module
