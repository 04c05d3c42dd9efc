! Every collective on three ranks, as a call that is started. The test takes `pending` out for the calls that block.
program groups
    use, intrinsic :: iso_c_binding
    use, intrinsic :: iso_fortran_env
    use checks
    use tensorlane
    implicit none

    type(tl_world) :: world
    type(tl_group) :: group
    type(tl_pending) :: pending
    type(tl_tensor) :: tensor
    integer :: rank, stat

    call tl_join(world)
    rank = tl_rank(world)
    call tl_group_new(world, "all", group)
    call membership()
    call reductions()
    call movements()
    call uneven_movements()
    call failures()
    call tl_group_free(group)
    call tl_close(world)
    print "(a)", "passed"

contains

    subroutine finish()
        type(tl_envelope) :: envelope
        if (.not. c_associated(pending%handle)) return
        call tl_wait(pending, envelope)
        tensor = envelope%tensor
    end subroutine

    subroutine membership()
        type(tl_group) :: part
        call check(tl_group_size(group) == 3 .and. tl_group_index(group) == rank, "the group of all")
        call tl_group_split(group, merge(-1, 0, rank == 1), -rank, part)
        call check(c_associated(part%handle) .eqv. rank /= 1, "a negative color gets no group")
        if (rank /= 1) then
            call check(tl_group_size(part) == 2 .and. tl_group_index(part) == 1 - rank / 2, "a split")
            call check(tl_group_rank(part, 0) == 2, "a member's rank")
        end if
        call tl_group_free(part)
        call check(.not. c_associated(part%handle), "a freed group")
        call tl_group_new(world, "nobody", part, iota(0), stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "tl_group_new")
    end subroutine

    subroutine reductions()
        integer, target, asynchronous :: ours(2, 6), got(3, 6)
        integer(int64), target, asynchronous :: found_at(2), places(2)
        real(real64), target, asynchronous :: x
        logical(c_bool), target, asynchronous :: flags(2)
        ours(1, :) = iota(6) * (rank + 1)
        ours(2, :) = -1
        got = 0

        call tl_group_barrier(group, pending)
        call finish()
        call tl_all_reduce(group, ours(1, :), got(2, 6:1:-1), TL_SUM, pending)
        call finish()
        call check(all(got(2, 6:1:-1) == 6 * iota(6)) .and. all(got(::2, :) == 0), "all_reduce")
        got(1, :) = rank + 2
        call tl_all_reduce(group, got(1, :), got(1, :), TL_PRODUCT, pending)
        call finish()
        call check(all(got(1, :) == 24), "all_reduce of a section in place")
        x = 2 * rank + 1
        call tl_all_reduce(group, x, x, TL_MEAN, pending)
        call finish()
        call check(nint(x) == 3, "all_reduce of a scalar in place")
        flags = [rank == 1, .false.]
        call tl_all_reduce(group, flags, flags, TL_MAX, pending)
        call finish()
        call check(all(flags .eqv. [.true., .false.]), "all_reduce of bools")
        call tl_all_reduce(group, ours(1, :0), got(1, :0), TL_SUM, pending)
        call finish()
        call check(all(got(1, :) == 24), "all_reduce of nothing")

        if (rank == 1) call tl_reduce(group, ours(1, :), got(3, :), TL_MAX, 1, pending)
        if (rank /= 1) call tl_reduce(group, ours(1, :), op=TL_MAX, root=1, pending=pending)
        call finish()
        call check(all(got(3, :) == merge(3, 0, rank == 1) * iota(6)), "reduce")
        call tl_scan(group, ours(1, :), got(3, :), TL_SUM, pending)
        call finish()
        call check(all(got(3, :) == sum(iota(rank + 1)) * iota(6)), "scan")
        call tl_exclusive_scan(group, ours(1, :), got(3, :), TL_SUM, pending)
        call finish()
        call check(all(got(3, :) == sum(iota(rank)) * iota(6)), "exclusive_scan")
        call tl_reduce_scatter(group, ours, got(::2, :2), TL_SUM, pending)
        call finish()
        call check(all(got(1, :2) == 6 * (2 * rank + [1, 2])) .and. all(got(3, :2) == -3), "reduce_scatter")

        ours(:, 1) = [rank, -rank]
        call tl_all_reduce_loc(group, ours(:, 1), got(1, :2), found_at, TL_MAX, pending=pending)
        call finish()
        call check(all(got(1, :2) == [2, 0] .and. found_at == [2, 0]), "all_reduce_loc")
        places = 10 * rank + [1, 2]
        call tl_all_reduce_loc(group, ours(:, 1), got(1, :2), found_at, TL_MIN, places, pending)
        call finish()
        call check(all(got(1, :2) == [0, -2] .and. found_at == [1, 22]), "all_reduce_loc with locations")
    end subroutine

    subroutine movements()
        integer, target, asynchronous :: ours(6), got(4, 3), flat(6)
        character(4), target, asynchronous :: word(1)
        ours = iota(6) + 10 * rank
        got = rank
        call tl_broadcast(group, got(2, :), 2, pending)
        call finish()
        call check(all(got(2, :) == 2) .and. all(got(3, :) == rank), "broadcast")
        word = merge("root", "rest", rank == 0)
        call tl_broadcast(group, word, 0, pending)
        call finish()
        call check(word(1) == "root", "broadcast of characters")

        call tl_all_gather(group, ours(:2), got(::2, :), pending)
        call finish()
        call check(all([got(::2, :)] == [1, 2, 11, 12, 21, 22]), "all_gather under a new last dimension")
        call tl_all_gather(group, ours(2::4), flat, pending)
        call finish()
        call check(all(flat == [2, 6, 12, 16, 22, 26]), "all_gather into a vector")
        got = 0
        if (rank == 2) call tl_gather(group, ours(1), got(4, :), 2, pending)
        if (rank /= 2) call tl_gather(group, ours(1), root=2, pending=pending)
        call finish()
        call check(all(got(4, :) == merge([1, 11, 21], 0, rank == 2)), "gather")
        if (rank == 1) call tl_scatter(group, ours, got(1, :2), 1, pending)
        if (rank /= 1) call tl_scatter(group, output=got(1, :2), root=1, pending=pending)
        call finish()
        call check(all(got(1, :2) == 2 * rank + [11, 12]), "scatter")
        call tl_all_to_all(group, ours(::2), got(2, :), pending)
        call finish()
        call check(all(got(2, :) == 2 * rank + [1, 11, 21]), "all_to_all")
    end subroutine

    subroutine uneven_movements()
        integer, target, asynchronous :: ours(6), got(3)
        integer(int64), target, asynchronous :: received(3)
        integer(int64) :: counts(5)
        integer :: before
        ours = iota(6) + 10 * rank
        counts = [1, -1, 2, -1, 3]
        before = sum(iota(rank))
        received = -1
        call tl_all_gatherv(group, ours(:rank), tensor, received, pending)
        call finish()
        call check_tensor(tensor, [11, 21, 22], "all_gatherv")
        call check(all(received == [0, 1, 2]), "the counts of all_gatherv")
        call tl_gatherv(group, ours(:2 - rank), 1, tensor, pending=pending)
        call finish()
        call check(c_associated(tensor%handle) .eqv. rank == 1, "only the root of gatherv gets a tensor")
        if (rank == 1) call check_tensor(tensor, [1, 2, 11], "gatherv")

        if (rank == 0) call tl_scatterv(group, ours, counts(::2), got(:1), 0, pending)
        if (rank /= 0) call tl_scatterv(group, output=got(:rank + 1), root=0, pending=pending)
        call finish()
        call check(all(got(:rank + 1) == before + iota(rank + 1)), "scatterv")
        call tl_reduce_scatterv(group, ours, counts(::2), got(:rank + 1), TL_MAX, pending)
        call finish()
        call check(all(got(:rank + 1) == 20 + before + iota(rank + 1)), "reduce_scatterv")
        call tl_all_to_allv(group, ours, counts(::2), tensor, received, pending)
        call finish()
        call check_tensor(tensor, before + [iota(rank + 1), 10 + iota(rank + 1), 20 + iota(rank + 1)], "all_to_allv")
        call check(all(received == rank + 1), "the counts of all_to_allv")
    end subroutine

    subroutine failures()
        type(tl_group) :: failing(4), limited
        integer(int64) :: counts(5)
        integer :: ours(3), i
        logical :: truth
        do i = 1, size(failing)
            call tl_group_new(world, "failing " // achar(iachar("0") + i), failing(i))
        end do
        counts = 1
        ours = 0
        call tl_all_to_allv(failing(1), ours, counts(:merge(2, 3, rank == 0)), tensor, stat=stat)
        if (rank == 0) call check_failure(stat, TL_INVALID_ARGUMENT, "counts must have 3 elements, but has 2")
        call check(stat /= TL_OK, "one member's wrong list fails the others")
        call tl_all_gatherv(failing(2), ours, tensor, counts(::2), stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "received must be contiguous")
        truth = .true.
        call tl_all_reduce(failing(3), truth, truth, TL_MAX, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "record")
        call tl_group_with_timeout(failing(4), 0.01_real64, limited)
        if (rank == 0) then
            call tl_group_barrier(limited, stat=stat)
            call check_failure(stat, TL_DEADLINE_EXCEEDED, "tl_group_barrier")
        end if
        call tl_barrier(world)
        call tl_group_free(limited)
        do i = 1, size(failing)
            call tl_group_free(failing(i))
        end do
    end subroutine

end program
