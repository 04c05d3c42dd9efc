! tl_join_mpi on three ranks, with both kinds of communicator.
subroutine join_with_an_integer(world)
    use mpi
    use tensorlane
    use tensorlane_mpi
    use checks
    implicit none
    type(tl_world), intent(out) :: world
    integer :: stat
    call tl_join_mpi(MPI_COMM_NULL, world, stat)
    call check_failure(stat, TL_INVALID_ARGUMENT, "comm is MPI_COMM_NULL")
    call tl_join_mpi(MPI_COMM_WORLD, world)
end subroutine

program joins
    use mpi_f08
    use tensorlane
    use tensorlane_mpi
    use checks
    implicit none

    interface
        subroutine join_with_an_integer(world)
            import
            type(tl_world), intent(out) :: world
        end subroutine
    end interface

    type(tl_world) :: world, half, refused
    type(MPI_Comm) :: split, inter
    integer :: rank, stat, other

    call tl_join_mpi(MPI_COMM_WORLD, refused, stat)
    call check_failure(stat, TL_INVALID_ARGUMENT, "call MPI_Init first")
    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call tl_join_mpi(MPI_COMM_NULL, refused, stat)
    call check_failure(stat, TL_INVALID_ARGUMENT, "comm is MPI_COMM_NULL")

    call join_with_an_integer(world)
    call check(tl_rank(world) == rank .and. tl_size(world) == 3, "the world of an integer communicator")

    ! Ranks 2 and 0, in that order, and rank 1 alone.
    call MPI_Comm_split(MPI_COMM_WORLD, mod(rank, 2), -rank, split)
    call tl_join_mpi(split, half, stat)
    call check(stat == TL_OK .and. tl_size(half) == 2 - mod(rank, 2), "the size of a split communicator")
    call check(tl_rank(half) == merge(1, 0, rank == 0), "the rank in a split communicator")

    call MPI_Intercomm_create(split, 0, MPI_COMM_WORLD, 1 + mod(rank, 2), 0, inter)
    call tl_join_mpi(inter, refused, stat)
    call check_failure(stat, TL_INVALID_ARGUMENT, "comm is an intercommunicator")
    call MPI_Comm_free(inter)
    call MPI_Comm_free(split)
    call MPI_Finalize()
    call tl_join_mpi(MPI_COMM_WORLD, refused, stat)
    call check_failure(stat, TL_INVALID_ARGUMENT, "join before MPI_Finalize")

    ! The worlds outlive MPI, and share no names.
    call tl_send(world, modulo(rank + 1, 3), "x", rank)
    call tl_send(half, tl_size(half) - 1 - tl_rank(half), "x", 10 + rank)
    call tl_recv(half, tl_size(half) - 1 - tl_rank(half), "x", other)
    call check(other == 12 - rank, "a send in the split world")
    call tl_recv(world, modulo(rank - 1, 3), "x", other)
    call check(other == modulo(rank - 1, 3), "a send in the whole world")
    call tl_close(half)
    call tl_close(world)
    print "(a)", "passed"
end program
