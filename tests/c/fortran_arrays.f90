! Every kind of array argument. Each rank sends to the next, and all send the same values.
program arrays
    use, intrinsic :: iso_c_binding
    use, intrinsic :: iso_fortran_env
    use checks
    use tensorlane
    implicit none

    ! Its size is no multiple of `spin`'s.
    type :: particle
        integer :: id = 0
        real(real64) :: mass = 0
        integer(int64) :: tag = 0
        complex(real64) :: spin = 0
    end type

    type :: field
        integer, allocatable :: cells(:, :)
        integer :: fixed(4) = 0
    end type

    type, extends(field) :: named_field
        character(20) :: name = ""
    end type

    type(tl_world) :: world
    type(named_field), target, asynchronous :: fields(2)
    integer :: next, last, stat

    call tl_join(world)
    next = modulo(tl_rank(world) + 1, tl_size(world))
    last = modulo(tl_rank(world) - 1, tl_size(world))
    call each_type()
    call sections()
    call empty_arrays()
    call components()
    call arrays_in_objects(fields(2))
    call records()
    call strings()
    call started_sections(5)
    call started_sections(300)
    call tensors()
    call registration()
    call unusable_arrays(iota(3), iota(3))
    call tl_close(world)
    print "(a)", "passed"

contains

    ! A tensor for the 3 by 2 elements that were sent as "typed".
    type(tl_tensor) function typed(dtype, bits) result(tensor)
        integer, intent(in) :: dtype, bits
        call tl_recv_tensor(world, last, "typed", tensor)
        call check(tl_tensor_dtype(tensor) == dtype .and. tl_dtype_size(dtype) * 8 == bits, "a type's dtype")
        call check_shape(tl_shape(tensor), [3, 2], "a typed tensor's shape")
    end function

    subroutine each_type()
        integer, parameter :: whole(5, 2) = reshape([1, 2, 3, 4, 5, -6, -7, -8, -9, -10], [5, 2])
        integer, parameter :: part(3, 2) = whole(5:1:-2, :)
        type(tl_tensor) :: tensor(9)
        real(real32), pointer :: f32(:, :)
        real(real64), pointer :: f64(:, :)
        integer(int8), pointer :: i8(:, :)
        integer(int16), pointer :: i16(:, :)
        integer(int32), pointer :: i32(:, :)
        integer(int64), pointer :: i64(:, :)
        complex(real32), pointer :: c64(:, :)
        complex(real64), pointer :: c128(:, :)
        logical(c_bool), pointer :: flags(:, :)
        integer :: i

        associate (a => real(whole, real32), b => real(whole, real64), c => int(whole, int8), d => int(whole, int16), &
                e => int(whole, int32), f => int(whole, int64), g => cmplx(whole, 2 * whole, real32), &
                h => cmplx(whole, 2 * whole, real64), l => logical(whole > 2, c_bool))
            call tl_send(world, next, "typed", a(5:1:-2, :))
            call tl_send(world, next, "typed", b(5:1:-2, :))
            call tl_send(world, next, "typed", c(5:1:-2, :))
            call tl_send(world, next, "typed", d(5:1:-2, :))
            call tl_send(world, next, "typed", e(5:1:-2, :))
            call tl_send(world, next, "typed", f(5:1:-2, :))
            call tl_send(world, next, "typed", g(5:1:-2, :))
            call tl_send(world, next, "typed", h(5:1:-2, :))
            call tl_send(world, next, "typed", l(5:1:-2, :))
        end associate
        tensor(1) = typed(TL_FLOAT32, 32)
        tensor(2) = typed(TL_FLOAT64, 64)
        tensor(3) = typed(TL_INT8, 8)
        tensor(4) = typed(TL_INT16, 16)
        tensor(5) = typed(TL_INT32, 32)
        tensor(6) = typed(TL_INT64, 64)
        tensor(7) = typed(TL_COMPLEX64, 64)
        tensor(8) = typed(TL_COMPLEX128, 128)
        tensor(9) = typed(TL_BOOL, 8)
        call tl_tensor_pointer(tensor(1), f32)
        call tl_tensor_pointer(tensor(2), f64)
        call tl_tensor_pointer(tensor(3), i8)
        call tl_tensor_pointer(tensor(4), i16)
        call tl_tensor_pointer(tensor(5), i32)
        call tl_tensor_pointer(tensor(6), i64)
        call tl_tensor_pointer(tensor(7), c64)
        call tl_tensor_pointer(tensor(8), c128)
        call tl_tensor_pointer(tensor(9), flags)
        call check(all(nint(f32) == part .and. nint(f64) == part), "reals")
        call check(all(i8 == part .and. i16 == part .and. i32 == part .and. i64 == part), "integers")
        call check(all(nint(real(c64)) == part .and. nint(aimag(c64)) == 2 * part), "complex64")
        call check(all(nint(real(c128)) == part .and. nint(aimag(c128)) == 2 * part), "complex128")
        call check(all(flags .eqv. part > 2), "bools")
        do i = 1, size(tensor)
            call tl_tensor_free(tensor(i))
        end do
    end subroutine

    subroutine sections()
        integer :: u(0:6, -1:4), v(0:6, -1:4), expected(0:6, -1:4), scalar, flat(6)
        integer :: deep(3, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1, 1, 1, 1, 2)
        integer :: deep_copy(2, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1, 1, 1, 1, 2)
        type(tl_envelope) :: envelope
        u = reshape(iota(size(u)), shape(u))
        v = 0
        expected = 0

        call tl_send(world, next, "scalar", 42)
        call tl_recv(world, last, "scalar", scalar)
        call check(scalar == 42, "a scalar")

        call tl_send(world, next, "row", u(1, 1:4))
        call tl_recv(world, last, "row", v(6, 3:0:-1))
        expected(6, 3:0:-1) = u(1, 1:4)
        call tl_send(world, next, "block", u(6:2:-2, ::3))
        call tl_recv(world, last, "block", v(0:4:2, 1:2))
        expected(0:4:2, 1:2) = u(6:2:-2, ::3)
        call tl_send(world, next, "transposed", transpose(u(1:2, 1:3)) + 100)
        call tl_recv(world, last, "transposed", v(1:3, 3:4))
        expected(1:3, 3:4) = transpose(u(1:2, 1:3)) + 100
        call check(all(v == expected), "sections, and the elements between them")

        call tl_send(world, next, "order", u(1:3, 1:2))
        call tl_recv(world, last, "order", v(1:2, 1:3), stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "[2, 3]")
        call tl_recv(world, last, "order", flat, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "[6]")
        call tl_recv_prefix(world, last, "order", flat, envelope)
        call check(all(flat == [u(1:3, 1:2)]), "elements travel in Fortran's order")
        call check_shape(tl_shape(envelope), [3, 2], "an envelope's shape is in Fortran's order")

        deep = reshape(iota(size(deep)), shape(deep))
        call tl_send(world, next, "deep", deep(::2, :, :, :, :, :, :, :, :, :, :, :, :, :, 2:1:-1))
        call tl_recv(world, last, "deep", deep_copy)
        call check(all([deep_copy] == [7, 9, 10, 12, 1, 3, 4, 6]), "an array of rank 15")
    end subroutine

    subroutine empty_arrays()
        integer, volatile :: one
        integer :: u(4, 4)
        integer, allocatable :: none(:, :)
        integer, pointer :: nothing(:, :)
        type(tl_tensor) :: tensor
        one = 1
        u = 7
        allocate (none(0, 4))
        call tl_send(world, next, "empty", none)
        call tl_recv(world, last, "empty", u(3:one, :))
        call tl_send(world, next, "empty", u(:, 4:one))
        call tl_recv(world, last, "empty", u(:, 2:one))
        call check(all(u == 7), "an empty section is not written")
        call tl_send(world, next, "empty", u(2:one, ::2))
        call tl_recv_tensor(world, last, "empty", tensor)
        call tl_tensor_pointer(tensor, nothing)
        call check(associated(nothing) .and. all(shape(nothing) == [0, 2]), "an empty tensor")
        call tl_tensor_free(tensor)
    end subroutine

    ! Were a temporary passed in place of any of these, a started receive would fill that instead.
    subroutine components()
        type(particle), target, asynchronous :: p(4), q(4)
        complex(real64), target, asynchronous :: z(4)
        integer(int64), pointer, asynchronous :: tags(:)
        type(tl_pending) :: pendings(4)
        integer :: i
        p = [(particle(i, 10 * i, 100 * i, cmplx(i, -i, real64)), i = 1, 4)]
        z = 0
        tags => q%tag
        call tl_recv(world, last, "mass", q(4:1:-1)%mass, pendings(1))
        call tl_recv(world, last, "spin", q%spin, pendings(2))
        call tl_recv(world, last, "tag", tags, pendings(3))
        call tl_recv(world, last, "mass", z%im, pendings(4))
        call tl_barrier(world)
        call tl_send(world, next, "mass", p%mass)
        call tl_send(world, next, "spin", p%spin)
        call tl_send(world, next, "tag", p%tag)
        call tl_send(world, next, "mass", p%mass)
        call tl_wait_all(pendings)
        call check(all(nint(q%mass) == [40, 30, 20, 10]), "a component, reversed")
        call check(all(nint(real(q%spin)) == iota(4) .and. nint(aimag(q%spin)) == -iota(4)), "a complex component")
        call check(all(q%tag == 100 * iota(4)), "a pointer to a component")
        call check(all(q%id == 0), "the other components")
        call check(all(nint(real(z)) == 0 .and. nint(aimag(z)) == 10 * iota(4)), "imaginary parts")
    end subroutine

    subroutine arrays_in_objects(this)
        class(field), intent(inout), target, asynchronous :: this
        integer, pointer, asynchronous :: row(:)
        type(tl_pending) :: pendings(3)
        allocate (this%cells(3, 4), source=0)
        this%cells(1, :) = iota(4)
        row => this%cells(3, :)
        call tl_recv(world, last, "object", this%cells(2, 4:1:-1), pendings(1))
        call tl_recv(world, last, "object", this%fixed(2::2), pendings(2))
        call tl_recv(world, last, "object", row(2::2), pendings(3))
        call tl_barrier(world)
        call tl_send(world, next, "object", this%cells(1, :))
        call tl_send(world, next, "object", this%cells(1, 3:))
        associate (cells => this%cells(1, :))
            call tl_send(world, next, "object", cells(2:3))
        end associate
        call tl_wait_all(pendings)
        call check(all(this%cells(2, :) == [4, 3, 2, 1]), "a section of an allocatable component")
        call check(all(this%fixed == [0, 3, 0, 4]), "a section of a component of fixed size")
        call check(all(this%cells(3, :) == [0, 2, 0, 3]), "sections of a pointer and of an associate name")
    end subroutine

    subroutine records()
        type(particle) :: p(5), q(4)
        type(particle), pointer :: made(:)
        type(tl_envelope) :: envelope
        type(tl_tensor) :: tensor
        logical :: truths(5)
        integer :: i
        p = [(particle(i, 10 * i, 100 * i, 0), i = 1, 5)]
        call tl_send(world, next, "records", p(5:1:-2))
        call tl_recv_prefix(world, last, "records", q, envelope)
        call check(all(q%id == [5, 3, 1, 0] .and. q%tag == [500, 300, 100, 0]), "records")
        call check(envelope%dtype == TL_RECORD .and. envelope%count == 3, "the envelope of records")
        call check_shape(tl_shape(envelope), [3], "the shape of records")

        call tl_send(world, next, "records", p(2))
        call tl_recv(world, last, "records", q(4))
        call check(q(4)%tag == 200, "one record")

        call tl_send(world, next, "records", p(1:2))
        call tl_zeros(world, TL_RECORD, [storage_size(p) / 8, 3], tensor)
        call c_f_pointer(tl_tensor_data(tensor), made, tl_shape(tensor))
        call tl_recv(world, last, "records", made(::2))
        call check(size(made) == 3 .and. all(made%id == [1, 0, 2]), "a tensor of records")
        call tl_tensor_free(tensor)

        truths = .true.
        call tl_send(world, next, "logicals", [.false., .true., .false.])
        call tl_recv(world, last, "logicals", i, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "record")
        call tl_recv(world, last, "logicals", truths(::2))
        call check(all(truths .eqv. [.false., .true., .true., .true., .false.]), "default logicals")
    end subroutine

    subroutine strings()
        character(5), target, asynchronous :: word
        character(3) :: words(1)
        type(tl_pending) :: pendings(2)
        word = "hello"
        call tl_send(world, next, "word", [word(2:4)])
        call tl_recv(world, last, "word", words)
        call check(words(1) == "ell", "an array of one string")
        call tl_recv(world, last, "word", word(3:), pendings(1))
        call tl_send(world, next, "word", "ron", pendings(2))
        call tl_wait_all(pendings)
        call check(word == "heron", "a substring, in a started call")

        ! The length of each of these would be wrong.
        call tl_send(world, next, "word", "hello", stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "cannot take a scalar string")
        call tl_send(world, next, "word", trim(word), stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "cannot take a scalar string")
        call tl_send(world, next, "word", word // "s", stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "cannot take a scalar string")
        call tl_recv(world, last, "word", word(3:), stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "cannot take a scalar string")
    end subroutine

    ! The receives are posted before anything is sent, and an optimiser must not keep the zeros that it has stored.
    subroutine started_sections(n)
        integer, intent(in) :: n
        integer, allocatable, target, asynchronous :: u(:, :), v(:, :)
        integer, target, asynchronous :: scalar
        integer, allocatable :: expected(:, :)
        type(tl_pending) :: pendings(5)
        u = reshape(iota(n * n), [n, n])
        allocate (v(n, n), expected(n, n), source=0)
        scalar = 0
        call tl_recv(world, last, "edge", v(1, n:1:-1), pendings(1))
        call tl_recv(world, last, "rows", v(2:n:2, :), pendings(2))
        call tl_recv(world, last, "scalar", scalar, pendings(3))
        call tl_barrier(world)
        call tl_send(world, next, "edge", u(n, :), pendings(4))
        call tl_send_in_place(world, next, "rows", u(1:n - 1:2, n:1:-1), pendings(5))
        call tl_send(world, next, "scalar", n)
        call tl_wait_all(pendings)
        expected(1, n:1:-1) = u(n, :)
        expected(2:n:2, :) = u(1:n - 1:2, n:1:-1)
        call check(all(v == expected) .and. scalar == n, "started calls on sections")
    end subroutine

    subroutine tensors()
        type(tl_tensor) :: tensor
        type(tl_pending) :: pending
        integer, pointer, asynchronous :: u(:, :)
        integer, pointer :: flat(:), scalar
        real(real32), pointer :: reals(:, :)
        integer :: copy(2000)
        call tl_zeros(world, TL_INT32, [2000, 3], tensor)
        call tl_tensor_pointer(tensor, u, lower=[0, -1])
        call check(all(lbound(u) == [0, -1] .and. ubound(u) == [1999, 1]) .and. all(u == 0), "bounds and zeros")
        call check(c_associated(c_loc(u(0, -1)), tl_tensor_data(tensor)) .and. is_contiguous(u), "a tensor's address")
        u(:, 0) = iota(2000)
        call tl_send_in_place(world, next, "column", u(:, 0), pending)
        call tl_recv(world, last, "column", copy)
        call tl_wait(pending)
        call check(all(copy == iota(2000)), "a send in place")

        call tl_tensor_pointer(tensor, flat, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "dtype 3 and rank 1, but the tensor has dtype 3 and rank 2")
        call check(.not. associated(flat), "a pointer after a failure")
        call tl_tensor_pointer(tensor, reals, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "array has dtype 1")
        call tl_tensor_pointer(tensor, u, [0], stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "lower must have 2 elements, but has 1")
        call tl_tensor_free(tensor)
        call tl_tensor_pointer(tensor, u, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "tensor is NULL")
        call check(size(tl_shape(tensor, stat)) == 0, "the shape of no tensor")
        call check_failure(stat, TL_INVALID_ARGUMENT, "tensor is NULL")

        call tl_empty(world, TL_INT32, [integer ::], tensor)
        call tl_tensor_pointer(tensor, scalar)
        call check(c_associated(c_loc(scalar), tl_tensor_data(tensor)), "a scalar tensor")
        call tl_tensor_free(tensor)
        call tl_empty(world, TL_INT32, [2, -1], tensor, stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "cannot be -1")
    end subroutine

    subroutine registration()
        integer, allocatable, target, asynchronous :: u(:, :)
        type(tl_registration) :: held
        type(tl_pending) :: pending
        allocate (u(5000, 2), source=0)
        u(:, 1) = iota(5000)
        call tl_register(world, u(::2, :), held, stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "contiguous")
        call tl_register(world, u, held)
        call check(c_associated(held%handle), "a registration")
        call tl_send_in_place(world, next, "registered", u(:, 1), pending)
        call tl_recv(world, last, "registered", u(:, 2))
        call tl_wait(pending)
        call tl_deregister(held)
        call check(all(u(:, 2) == iota(5000)) .and. .not. c_associated(held%handle), "a registered array")
    end subroutine

    subroutine unusable_arrays(sizeless, unknown)
        integer :: sizeless(*)
        class(*), intent(in) :: unknown(:)
        type(tl_registration) :: held
        integer :: copy(3)
        call tl_register(world, sizeless, held, stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "an assumed-size array needs bounds")
        call tl_send(world, next, "unusable", sizeless, stat=stat)
        call check_failure(stat, TL_INVALID_ARGUMENT, "an assumed-size array needs bounds")
        call tl_send(world, next, "unusable", unknown, stat=stat)
        ! gfortran does not pass on the dynamic type. A compiler that does must deliver the elements.
        if (stat == TL_OK) then
            call tl_recv(world, last, "unusable", copy)
            call check(all(copy == iota(3)), "a polymorphic array")
        else
            call check_failure(stat, TL_INVALID_ARGUMENT, "a polymorphic array cannot be used")
        end if
        call tl_send(world, -1, "unusable", sizeless(:3), stat=stat)
        call check(stat == TL_INVALID_ARGUMENT .and. index(tl_error_message(), "polymorphic") == 0, "a later message")
    end subroutine

end program
