! Heat spreads over a square plate whose top edge is hot. Each rank has a block of the plate, and before every
! Jacobi step it exchanges the edges of that with its four neighbours. This MPI program solves the problem twice, with
! MPI's exchange and with tensorlane's, and fails unless the results have the same bits.
!
!   cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
!   mpirun -n 4 build/halo [SIDE [STEPS]]
program halo
    use, intrinsic :: iso_fortran_env, only: int64, real64
    use mpi_f08
    use tensorlane
    use tensorlane_mpi
    implicit none

    type(MPI_Comm) :: grid
    type(tl_world) :: world
    type(tl_group) :: everyone
    type(tl_tensor) :: tensor
    ! The last index picks this step's cells or the next step's. Row and column 0, nx + 1 and ny + 1 are the halo.
    real(real64), allocatable :: by_mpi(:, :, :)
    real(real64), pointer :: by_tensorlane(:, :, :) => null()
    real(real64) :: mpi_residual, residual
    integer :: ranks, side, steps, blocks(2), place(2), nx, ny, north, south, west, east

    call MPI_Init()
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    side = argument(1, 300)
    steps = argument(2, 500)
    if (side < ranks .or. steps < 1) then
        error stop "usage: halo [SIDE [STEPS]], with a SIDE of at least the number of ranks"
    end if

    blocks = 0
    call MPI_Dims_create(ranks, 2, blocks)
    call MPI_Cart_create(MPI_COMM_WORLD, 2, blocks, [.false., .false.], .false., grid)
    call MPI_Cart_shift(grid, 0, 1, north, south)
    call MPI_Cart_shift(grid, 1, 1, west, east)

    ! The world has the communicator's ranks, so the neighbours are the same.
    call tl_join_mpi(grid, world)
    call tl_group_new(world, "everyone", everyone)

    call MPI_Cart_coords(grid, tl_rank(world), 2, place)
    ny = side * (place(1) + 1) / blocks(1) - side * place(1) / blocks(1)
    nx = side * (place(2) + 1) / blocks(2) - side * place(2) / blocks(2)

    allocate (by_mpi(0:nx + 1, 0:ny + 1, 0:1))
    call solve(by_mpi, mpi_residual, use_mpi=.true.)

    ! Any array would do. In registered memory, a neighbour can read a contiguous edge where it is.
    call tl_empty(world, TL_FLOAT64, [nx + 2, ny + 2, 2], tensor)
    call tl_tensor_pointer(tensor, by_tensorlane, lower=[0, 0, 0])
    call solve(by_tensorlane, residual, use_mpi=.false.)

    if (any(bits(by_tensorlane) /= bits(by_mpi))) error stop "the cells differ from MPI's"
    if (bits(residual) /= bits(mpi_residual)) error stop "the residual differs from MPI's"
    if (tl_rank(world) == 0) print "(a, i0, a, es0.16e3)", "residual after ", steps, " steps: ", residual

    call tl_tensor_free(tensor)
    call tl_group_free(everyone)
    call tl_close(world)
    call MPI_Comm_free(grid)
    call MPI_Finalize()

contains

    subroutine solve(u, largest, use_mpi)
        real(real64), intent(out), target :: u(0:, 0:, 0:)
        real(real64), intent(out) :: largest
        logical, intent(in) :: use_mpi
        real(real64) :: ours
        integer :: step, now
        u = 0
        if (north == MPI_PROC_NULL) u(:, 0, :) = 1
        do step = 0, steps - 1
            now = mod(step, 2)
            if (use_mpi) then
                call exchange_with_mpi(u(:, :, now))
                call relax(u(:, :, now), u(:, :, 1 - now), ours)
                call MPI_Allreduce(ours, largest, 1, MPI_DOUBLE_PRECISION, MPI_MAX, grid)
            else
                call exchange_with_tensorlane(u(:, :, now))
                call relax(u(:, :, now), u(:, :, 1 - now), ours)
                call tl_all_reduce(everyone, ours, largest, TL_MAX)
            end if
        end do
    end subroutine

    subroutine exchange_with_mpi(u)
        real(real64), intent(inout) :: u(0:, 0:)
        call shift(u(1:nx, 1), north, u(1:nx, ny + 1), south)
        call shift(u(1:nx, ny), south, u(1:nx, 0), north)
        call shift(u(1, 1:ny), west, u(nx + 1, 1:ny), east)
        call shift(u(nx, 1:ny), east, u(0, 1:ny), west)
    end subroutine

    subroutine shift(edge, to, into, source)
        real(real64), intent(in), contiguous :: edge(:)
        real(real64), intent(inout), contiguous :: into(:)
        integer, intent(in) :: to, source
        call MPI_Sendrecv(edge, size(edge), MPI_DOUBLE_PRECISION, to, 0, &
                into, size(into), MPI_DOUBLE_PRECISION, source, 0, grid, MPI_STATUS_IGNORE)
    end subroutine

    ! An edge is sent under the direction in which it travels. No send waits for its receiver, so the order cannot
    ! deadlock.
    subroutine exchange_with_tensorlane(u)
        real(real64), intent(inout), target, asynchronous :: u(0:, 0:)
        type(tl_pending) :: sends(2)
        if (north /= MPI_PROC_NULL) call tl_send_in_place(world, north, "north", u(1:nx, 1), sends(1))
        if (south /= MPI_PROC_NULL) call tl_send_in_place(world, south, "south", u(1:nx, ny), sends(2))
        if (west /= MPI_PROC_NULL) call tl_send(world, west, "west", u(1, 1:ny))
        if (east /= MPI_PROC_NULL) call tl_send(world, east, "east", u(nx, 1:ny))
        if (south /= MPI_PROC_NULL) call tl_recv(world, south, "north", u(1:nx, ny + 1))
        if (north /= MPI_PROC_NULL) call tl_recv(world, north, "south", u(1:nx, 0))
        if (east /= MPI_PROC_NULL) call tl_recv(world, east, "west", u(nx + 1, 1:ny))
        if (west /= MPI_PROC_NULL) call tl_recv(world, west, "east", u(0, 1:ny))
        call tl_wait_all(sends)
    end subroutine

    ! One Jacobi step, and the largest change of a cell.
    subroutine relax(u, next, largest)
        real(real64), intent(in) :: u(0:, 0:)
        real(real64), intent(inout) :: next(0:, 0:)
        real(real64), intent(out) :: largest
        next(1:nx, 1:ny) = 0.25_real64 * ((u(1:nx, :ny - 1) + u(1:nx, 2:)) + (u(:nx - 1, 1:ny) + u(2:, 1:ny)))
        largest = maxval(abs(next(1:nx, 1:ny) - u(1:nx, 1:ny)))
    end subroutine

    elemental integer(int64) function bits(x)
        real(real64), intent(in) :: x
        bits = transfer(x, bits)
    end function

    ! One that is not a number gives 0.
    integer function argument(position, default)
        integer, intent(in) :: position, default
        character(20) :: text
        integer :: error
        argument = default
        if (command_argument_count() < position) return
        call get_command_argument(position, text)
        read (text, *, iostat=error) argument
        if (error /= 0) argument = 0
    end function

end program
