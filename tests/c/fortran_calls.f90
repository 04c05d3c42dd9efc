! Worlds, receives, probes, pending calls and publishing, on three ranks.
module callbacks
    use, intrinsic :: iso_c_binding
    use tensorlane
    implicit none
    type(tl_world) :: world

contains

    ! Tells the main thread, through the library, what it was told and what `context` points to.
    subroutine on_received(stat, envelope, context) bind(C)
        integer(c_int), value :: stat
        type(tl_envelope), intent(in) :: envelope
        type(c_ptr), value :: context
        integer, pointer :: received
        call c_f_pointer(context, received)
        call tl_send(world, tl_rank(world), "called", [stat, envelope%source, received])
    end subroutine

    ! `context` points to a group.
    integer(c_int) function broadcast(bytes, size, context) bind(C)
        integer(c_int8_t), intent(inout) :: bytes(*)
        integer(c_size_t), value :: size
        type(c_ptr), value :: context
        type(tl_group), pointer :: group
        call c_f_pointer(context, group)
        call tl_broadcast(group, bytes(:size), 0, stat=broadcast)
    end function

    integer(c_int) function all_gather(ours, all, size, context) bind(C)
        integer(c_int8_t), intent(in) :: ours(*)
        integer(c_int8_t), intent(out) :: all(*)
        integer(c_size_t), value :: size
        type(c_ptr), value :: context
        type(tl_group), pointer :: group
        call c_f_pointer(context, group)
        call tl_all_gather(group, ours(:size), all(:size * tl_group_size(group)), stat=all_gather)
    end function

end module

program calls
    use, intrinsic :: iso_fortran_env
    use callbacks
    use checks
    implicit none

    integer :: rank, next, last, stat

    call check(tl_error_message() == "", "the message before any failure")
    call tl_join(world, stat)
    call check(stat == TL_OK .and. tl_size(world) == 3, "joining")
    rank = tl_rank(world)
    next = modulo(rank + 1, 3)
    last = modulo(rank - 1, 3)
    call errors()
    call names()
    call receives()
    call any_source()
    call probes()
    call pending_calls()
    call limited_waits()
    call publishing()
    call other_worlds()
    call tl_close(world)
    call check(.not. c_associated(world%handle), "a closed world's handle")
    print "(2a)", "passed with ", tl_version()

contains

    subroutine errors()
        type(tl_world) :: none
        integer :: x
        call tl_recv(world, -1, "x", x, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "recv_any")
        call check(tl_error_rank() == -1 .and. tl_status_name(stat) == "TL_INVALID_ARGUMENT", "an error's parts")
        call check(tl_rank(none, stat) == -1, "the rank in no world")
        call check_failure(stat, TL_INVALID_ARGUMENT, "tl_rank: world is NULL")
        call tl_refuse("not today  ", stat)
        call check(stat == TL_INVALID_ARGUMENT .and. tl_error_message() // "." == "not today.", "a refusal")
        call tl_barrier(world, stat)
        call check(stat == TL_OK, "stat after a success")
    end subroutine

    subroutine names()
        character(5000) :: padded
        character(:), allocatable :: transport
        integer(int64) :: before, after
        integer :: x
        call tl_counter(world, "bytes_sent  ", before)
        padded = " a name"
        call tl_send(world, next, padded, 1)
        call tl_send(world, next, "a name", 2)
        call tl_recv(world, last, "a name ", x)
        call check(x == 2, "leading blanks count")
        call tl_recv(world, last, " a name", x)
        call check(x == 1, "trailing blanks do not")
        call tl_send(world, next, repeat("n", 1024), 3)
        call tl_recv(world, last, repeat("n", 1024), x)
        call check(x == 3, "the longest name")
        call tl_send(world, next, repeat("n", 5000), 4, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "1024")
        call tl_barrier(world)
        call tl_counter(world, "bytes_sent", after)
        call check(after > before, "a counter")
        call tl_transport(world, next, transport)
        call check(transport == "shm", "the transport")
        call tl_transport(world, 3, transport, stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "peer")
    end subroutine

    subroutine receives()
        integer, target, asynchronous :: room(4)
        type(tl_pending) :: pending
        type(tl_envelope) :: envelope
        room = 0
        call tl_send(world, next, "short", [rank, 7])
        call tl_recv_prefix(world, last, "short", room(:1), stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "tl_recv_prefix")
        call tl_recv_prefix(world, last, "short", room, pending=pending)
        call tl_wait(pending, envelope)
        call check(all(room == [last, 7, 0, 0]) .and. envelope%count == 2 .and. envelope%source == last, "a prefix")
        call check(.not. c_associated(pending%handle), "a wait frees its handle")

        call tl_send(world, next, "new", [rank, 8])
        call tl_recv_tensor(world, last, "new", stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "tensor is NULL")
        call tl_recv_tensor(world, last, "new", pending=pending)
        call tl_wait(pending, envelope)
        call check_tensor(envelope%tensor, [last, 8], "a started receive of a tensor")
    end subroutine

    subroutine any_source()
        integer, target, asynchronous :: room(3)
        integer :: round, source, ranks(3)
        type(tl_pending) :: pending
        type(tl_envelope) :: envelope
        type(tl_tensor) :: tensor
        do round = 1, 4
            call tl_send(world, next, "any", [rank, round])
            call tl_send(world, last, "any", [rank, round])
        end do
        ranks = [next, last, rank]
        room = 0
        call tl_recv_any(world, "any", room(:2), source, sources=ranks(::2))
        call check(source == next .and. all(room == [next, 1, 0]), "from some ranks")
        call tl_recv_any(world, "any", room(:2), sources=[next], pending=pending)
        call tl_wait(pending, envelope)
        call check(envelope%source == next .and. all(room == [next, 2, 0]), "from some ranks, started")
        call tl_recv_any_prefix(world, "any", room, envelope, [next])
        call check(envelope%source == next .and. all(room == [next, 3, 0]), "a prefix from some ranks")
        call tl_recv_any_tensor(world, "any", tensor, source, [next])
        call check(source == next, "the source of a tensor")
        call check_tensor(tensor, [next, 4], "a tensor from some ranks")

        call tl_recv_any(world, "any", room(:2), source, sources=iota(0), stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "sources")
        call check(source == -1, "the source after a failure")
        call tl_recv_any(world, "any", room(:2), source)
        call check(source == last .and. all(room == [last, 1, 0]), "from any rank")
        call tl_recv_any_prefix(world, "any", room, pending=pending)
        call tl_wait(pending, envelope)
        call check(envelope%count == 2 .and. all(room == [last, 2, 0]), "a prefix from any rank, started")
        call tl_recv_any_tensor(world, "any", pending=pending)
        call tl_wait(pending, envelope)
        call check_tensor(envelope%tensor, [last, 3], "a tensor from any rank, started")
        call tl_recv_any_tensor(world, "any", tensor)
        call check_tensor(tensor, [last, 4], "a tensor from any rank")
    end subroutine

    subroutine probes()
        real(real32) :: x(4, 3)
        type(tl_envelope) :: envelope
        logical :: found
        call tl_probe(world, last, "probed", found)
        call check(.not. found, "a probe of nothing")
        call tl_probe_any(world, "probed", found)
        call check(.not. found, "a probe of nothing from any rank")
        call tl_barrier(world)
        x = 1
        call tl_send(world, next, "probed", x)
        call tl_wait_probe(world, last, "probed", envelope)
        call check(envelope%source == last .and. envelope%dtype == TL_FLOAT32 .and. envelope%count == 12, "a probe")
        call check_shape(tl_shape(envelope), [4, 3], "a probe's shape")
        call tl_wait_probe_any(world, "probed", envelope)
        call check(envelope%source == last, "a probe that waits for any rank")
        call tl_probe(world, last, "probed", found, envelope)
        call check(found .and. envelope%count == 12, "a probe that finds")
        call tl_probe_any(world, "probed", found, envelope)
        call check(found .and. envelope%source == last, "a probe of any rank that finds")
        call tl_probe_any(world, "probed", found, sources=[next])
        call check(.not. found, "a probe of other ranks")
        call tl_recv(world, last, "probed", x)
    end subroutine

    subroutine pending_calls()
        integer, target, asynchronous :: x(3)
        type(tl_pending) :: pendings(0:3)
        type(tl_envelope) :: envelopes(4)
        integer :: which, told(3)
        logical :: ready
        x = 0
        call tl_recv(world, last, "late", x(1), pendings(0))
        call tl_recv(world, last, "early", x(2), pendings(2))
        call tl_recv(world, last, "freed", x(3), pendings(3))
        call tl_is_ready(pendings(2), ready)
        call check(.not. ready, "a call that has not ended")
        call tl_wait_any(pendings, which, 0.01_real64, stat)
        call check(stat == TL_DEADLINE_EXCEEDED .and. which == 0, "a wait for any that runs out")
        call tl_pending_free(pendings(3))
        call tl_barrier(world)

        call tl_send(world, next, "freed", 3)
        call tl_send(world, next, "early", 2)
        call tl_wait_any(pendings, which)
        call tl_is_ready(pendings(2), ready)
        call check(which == 3 .and. ready, "an index counts from 1")
        call tl_wait_any(pendings(::2), which, 1000.0_real64)
        call check(which == 2, "an index into a section")
        call tl_barrier(world)
        call tl_send(world, next, "late", 1)
        call tl_wait_all(pendings, envelopes(:3), stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "envelopes must have 4 elements, but has 3")
        call tl_wait_all(pendings, envelopes)
        call check(all(x == [1, 2, 0]) .and. all(envelopes%source == [last, -1, last, -1]), "a wait for all")
        call check(.not. (c_associated(pendings(0)%handle) .or. c_associated(pendings(2)%handle)), "handles after it")

        call tl_recv(world, last, "freed", x(3), pendings(0))
        call tl_on_completion(pendings(0), on_received, c_loc(x(3)))
        call tl_recv(world, rank, "called", told)
        call check(all(told == [TL_OK, last, 3]), "a callback")
    end subroutine

    subroutine limited_waits()
        type(tl_world) :: limited
        type(tl_cancel) :: cancel
        integer :: x
        call tl_with_timeout(world, 0.01_real64, limited)
        call tl_recv(limited, last, "never", x, stat=stat)
        call check_failure(stat, TL_DEADLINE_EXCEEDED, "tl_recv")
        call tl_world_free(limited)
        call tl_cancel_new(cancel)
        call tl_with_cancel(world, cancel, limited)
        call tl_cancel_trigger(cancel)
        call tl_cancel_free(cancel)
        call tl_recv(limited, last, "never", x, stat=stat)
        call check_failure(stat, TL_CANCELLED, "tl_recv")
        call tl_world_free(limited)
        call check(.not. (c_associated(limited%handle) .or. c_associated(cancel%handle)), "freed handles")
        call tl_barrier(world)
    end subroutine

    subroutine publishing()
        character(*), parameter :: entries(2) = [character(7) :: "weights", "step"]
        integer, target :: ours(8, 3), step, theirs(4, 3), part(4, 3)
        integer, pointer :: kept(:)
        integer :: expected(4, 3), count
        integer(int64) :: version
        character(:), allocatable :: name
        type(tl_set) :: set
        type(tl_envelope) :: envelope
        type(tl_tensor) :: tensor, fetched
        logical :: was_published
        ours = reshape(iota(24), [8, 3]) + 100 * rank
        expected = ours(::2, :) + 100 * (next - rank)
        step = 50 + rank
        call tl_publish(world, "model", 5_int64, entries, [tl_array_of(step)], stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "arrays must have 2 elements, but has 1")
        call tl_publish(world, "model", -1_int64, entries(:1), [tl_array_of(step)], stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "version cannot be negative")
        call tl_publish(world, "model", 5_int64, entries, [tl_array_of(ours(::2, :)), tl_array_of(step)])

        call tl_open(world, next, "model", set, at_least=4_int64)
        call tl_set_info(set, version, count)
        call check(version == 5 .and. count == 2, "a set's figures")
        call tl_set_entry(set, 1, name, envelope)
        call check(name == "weights" .and. envelope%dtype == TL_INT32, "the first entry")
        call check_shape(tl_shape(envelope), [4, 3], "its shape")
        call tl_set_entry(set, 2, name)
        call check(name // "." == "step.", "the last entry")
        call tl_set_entry(set, 0, name, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "index must be from 1 to 2, but is 0")

        call tl_fetch(set, "weights", theirs(4:1:-1, :))
        call check(all(theirs == expected(4:1:-1, :)), "a fetch")
        call tl_fetch(set, "weights", part(:, :2), first=2)
        call check(all(part(:, :2) == expected(:, 2:)), "a range of the last dimension")
        call tl_fetch(set, "weights", part(:2, :), dim=1, first=3)
        call check(all(part(:2, :) == expected(3:, :)), "a range of the first")
        call tl_fetch(set, "weights", part(:3, :), dim=1, indexes=[4, 1, 2])
        call check(all(part(:3, :) == expected([4, 1, 2], :)), "indexes")
        call tl_fetch(set, "weights", part, dim=3, first=1, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "dim is 3, but into has 2 dimensions")
        call tl_fetch(set, "weights", part, dim=1, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "a part needs first or indexes")
        call tl_fetch_all(set, entries, [tl_array_of(theirs), tl_array_of(step)])
        call check(all(theirs == expected) .and. step == 50 + next, "a fetch of all")
        call tl_set_free(set)
        call check(.not. c_associated(set%handle), "a freed set")

        call tl_open(world, next, "model", set, version=4_int64, stat=stat)
        call check_failure(stat, TL_NOT_FOUND, "model")
        call tl_open(world, next, "model", set, 5_int64, 5_int64, stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "not both")
        call tl_empty(world, TL_INT32, [3000], tensor)
        call tl_tensor_pointer(tensor, kept)
        kept = iota(3000) + rank
        call tl_publish(world, "kept", 1_int64, ["x"], [tl_array_of(kept)], in_place=.true.)
        call tl_barrier(world)
        call tl_open(world, next, "kept", set, version=1_int64)
        call tl_fetch_tensor(set, "x", fetched)
        call check_tensor(fetched, iota(3000) + next, "a set that is read in place")
        call tl_set_free(set)
        call tl_open(world, last, "model", set)
        call tl_fetch(set, "step", step)
        call check(step == 50 + last, "the present version")
        call tl_set_free(set)
        call tl_barrier(world)

        call tl_withdraw(world, "kept", was_published)
        call check(was_published, "a withdrawal")
        call tl_withdraw(world, "kept", was_published)
        call check(.not. was_published, "a second withdrawal")
        call tl_tensor_free(tensor)
    end subroutine

    subroutine other_worlds()
        type(tl_group), target :: group
        type(tl_world) :: other
        integer, allocatable :: alive(:)
        integer :: x
        call tl_group_new(world, "reversed", group, [2, 1, 0])
        call tl_join_with_broadcast(tl_group_index(group), 3, broadcast, c_loc(group), other)
        call check(tl_rank(other) == 2 - rank .and. tl_size(other) == 3, "joining with a broadcast")
        call tl_close(other)

        call tl_join_with_all_gather(tl_group_index(group), 3, all_gather, c_loc(group), other)
        call check(tl_rank(other) == 2 - rank, "joining with an all-gather")
        call tl_group_free(group)
        call tl_alive(other, alive)
        call check(size(alive) == 3 .and. all(alive == [0, 1, 2]), "the ranks that are alive")
        call tl_barrier(world)
        if (rank == 0) then
            call tl_close(other)
        else
            call tl_recv_any(other, "never", x, fail_on_loss=.true._c_bool, stat=stat)
            call check(stat == TL_UNAVAILABLE .and. tl_error_rank() == 2, "a receive that fails on a loss")
        end if
        call tl_barrier(world)
        if (rank /= 0) call tl_close(other)

        call tl_duplicate(world, other)
        call tl_barrier(world)
        if (rank == 1) call tl_abort(other, "out of ideas  ")
        call tl_recv(other, last, "never", x, stat=stat)
        call check_failure(stat, TL_ABORTED, "out of ideas")
        call tl_barrier(world)
        call tl_world_free(other)
    end subroutine

end program
