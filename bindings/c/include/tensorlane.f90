! tensorlane's Fortran API. docs/c.md is its guide, and tensorlane.h has the contract of each call.
!
! Compile this file and tensorlane_fortran.c with the program, since a .mod file belongs to one compiler.
!
! - An array argument is a scalar, an array or a section. a(m, n) is the row-major array of shape [n, m], so what
!   tensorlane.h says of the first axis is true of the last dimension. Elements of a type that has no dtype,
!   such as a derived type, a character or a default logical, are records, which cannot be reduced.
! - A call that is given `pending` is only started. Its arrays must be variables that are `target, asynchronous`.
! - `stat` gets TL_OK or the failure's status. Without it, a failure stops the program with its message.
! - Ranks, roots and places in a group count from 0. Indexes into arrays and sets count from 1.
!
! gfortran passes some sections wrongly, and no procedure can tell. docs/c.md lists them. Above all, for an allocatable
! or pointer array, write p(:)%x and not p%x in a started call, tl_register or tl_array_of.
!
! Procedures are `recursive` because any thread may call them, and gfortran does not yet make that the default.
module tensorlane
    use, intrinsic :: iso_c_binding
    implicit none
    private

    public :: tl_array_of, tl_shape, tl_tensor_pointer, tl_callback, tl_all_gather_fn, tl_broadcast_fn, tl_register, &
        tl_send, tl_send_in_place, tl_recv, tl_recv_prefix, tl_recv_any, tl_recv_any_prefix, tl_recv_any_tensor, &
        tl_wait_probe_any, tl_fetch, tl_group_new, tl_all_reduce, tl_reduce, tl_scan, tl_exclusive_scan, &
        tl_all_reduce_loc, tl_broadcast, tl_all_gather, tl_gather, tl_scatter, tl_reduce_scatter, tl_all_to_all, &
        tl_all_gatherv, tl_gatherv, tl_scatterv, tl_reduce_scatterv, tl_all_to_allv, tl_error_message, tl_error_rank, &
        tl_status_name, tl_refuse, tl_version, tl_dtype_size, tl_join, tl_join_with_all_gather, &
        tl_join_with_broadcast, tl_duplicate, tl_close, tl_world_free, tl_rank, tl_size, tl_with_timeout, &
        tl_with_cancel, tl_cancel_new, tl_cancel_trigger, tl_cancel_free, tl_barrier, tl_alive, tl_abort, &
        tl_transport, tl_counter, tl_empty, tl_zeros, tl_tensor_dtype, tl_tensor_data, tl_tensor_free, tl_deregister, &
        tl_recv_tensor, tl_probe, tl_probe_any, tl_wait_probe, tl_wait, tl_is_ready, tl_wait_any, tl_wait_all, &
        tl_on_completion, tl_pending_free, tl_publish, tl_withdraw, tl_open, tl_set_info, tl_set_entry, &
        tl_fetch_tensor, tl_fetch_all, tl_set_free, tl_group_split, tl_group_with_timeout, tl_group_index, &
        tl_group_size, tl_group_rank, tl_group_free, tl_group_barrier

    integer(c_int), parameter, public :: TL_MAX_DIMS = 16

    integer(c_int), parameter, public :: TL_OK = 0, TL_CANCELLED = 1, TL_INVALID_ARGUMENT = 3, &
        TL_DEADLINE_EXCEEDED = 4, TL_NOT_FOUND = 5, TL_ALREADY_EXISTS = 6, TL_PERMISSION_DENIED = 7, &
        TL_RESOURCE_EXHAUSTED = 8, TL_FAILED_PRECONDITION = 9, TL_ABORTED = 10, TL_OUT_OF_RANGE = 11, &
        TL_UNIMPLEMENTED = 12, TL_INTERNAL = 13, TL_UNAVAILABLE = 14, TL_DATA_LOSS = 15

    integer(c_int), parameter, public :: TL_FLOAT32 = 1, TL_FLOAT64 = 2, TL_INT32 = 3, TL_UINT8 = 4, TL_INT16 = 5, &
        TL_INT8 = 6, TL_STRING = 7, TL_COMPLEX64 = 8, TL_INT64 = 9, TL_BOOL = 10, TL_BFLOAT16 = 14, TL_UINT16 = 17, &
        TL_COMPLEX128 = 18, TL_FLOAT16 = 19, TL_UINT32 = 22, TL_UINT64 = 23, TL_FLOAT8_E5M2 = 24, &
        TL_FLOAT8_E4M3FN = 25, TL_FLOAT8_E4M3FNUZ = 26, TL_FLOAT8_E4M3B11FNUZ = 27, TL_FLOAT8_E5M2FNUZ = 28, &
        TL_FLOAT8_E4M3 = 64, TL_FLOAT8_E3M4 = 65, TL_FLOAT8_E8M0FNU = 66, TL_RECORD = 80

    integer(c_int), parameter, public :: TL_SUM = 1, TL_PRODUCT = 2, TL_MIN = 3, TL_MAX = 4, TL_MEAN = 5, &
        TL_BAND = 6, TL_BOR = 7, TL_BXOR = 8

    ! Each `handle` is C's pointer. It is null until the handle is made, and after it is freed.
    type, bind(C), public :: tl_world
        type(c_ptr) :: handle = c_null_ptr
    end type

    type, bind(C), public :: tl_cancel
        type(c_ptr) :: handle = c_null_ptr
    end type

    type, bind(C), public :: tl_tensor
        type(c_ptr) :: handle = c_null_ptr
    end type

    type, bind(C), public :: tl_registration
        type(c_ptr) :: handle = c_null_ptr
    end type

    type, bind(C), public :: tl_pending
        type(c_ptr) :: handle = c_null_ptr
    end type

    type, bind(C), public :: tl_set
        type(c_ptr) :: handle = c_null_ptr
    end type

    type, bind(C), public :: tl_group
        type(c_ptr) :: handle = c_null_ptr
    end type

    ! What tl_array_of gives, for the calls that take a list of arrays.
    type, bind(C), public :: tl_array
        private
        type(c_ptr) :: data
        integer(c_int) :: dtype
        integer(c_int) :: ndim
        integer(c_int64_t) :: shape(TL_MAX_DIMS)
        integer(c_int64_t) :: strides(TL_MAX_DIMS)
    end type

    ! What was received, or is waiting. tl_shape gives its shape in Fortran's order.
    type, bind(C), public :: tl_envelope
        integer(c_int) :: source = -1
        integer(c_int) :: dtype = 0
        integer(c_int), private :: ndim = 0
        integer(c_int64_t), private :: shape(TL_MAX_DIMS) = 0
        integer(c_int64_t) :: count = 0
        type(tl_tensor) :: tensor
    end type

    abstract interface
        subroutine tl_callback(stat, envelope, context) bind(C)
            import
            integer(c_int), value :: stat
            type(tl_envelope), intent(in) :: envelope
            type(c_ptr), value :: context
        end subroutine
        integer(c_int) function tl_all_gather_fn(ours, all, size, context) bind(C)
            import
            integer(c_int8_t), intent(in) :: ours(*)
            integer(c_int8_t), intent(out) :: all(*)
            integer(c_size_t), value :: size
            type(c_ptr), value :: context
        end function
        integer(c_int) function tl_broadcast_fn(bytes, size, context) bind(C)
            import
            integer(c_int8_t), intent(inout) :: bytes(*)
            integer(c_size_t), value :: size
            type(c_ptr), value :: context
        end function
    end interface

    ! The extents of an envelope or a tensor, in Fortran's order and without the size of a record.
    interface tl_shape
        module procedure envelope_shape, tensor_shape
    end interface

    ! Points `array`, which has the tensor's type and rank, at its elements. The lower bounds are `lower`, or else 1.
    interface tl_tensor_pointer
        module procedure pointer_float32, pointer_float64, pointer_int8, pointer_int16, pointer_int32, pointer_int64, &
            pointer_complex64, pointer_complex128, pointer_bool
    end interface

    ! A call that blocks is a Fortran procedure, so that the compiler may copy a section that it would describe wrongly
    ! to C. A started call goes straight to C, since such a copy would be gone before the transfer.
    interface tl_send
        procedure blocking_send, start_send
    end interface
    interface tl_recv
        procedure blocking_recv, start_recv
    end interface
    interface tl_recv_prefix
        procedure blocking_recv_prefix, start_recv_prefix
    end interface
    interface tl_recv_any
        procedure blocking_recv_any, start_recv_any
    end interface
    interface tl_recv_any_prefix
        procedure blocking_recv_any_prefix, start_recv_any_prefix
    end interface
    interface tl_all_reduce
        procedure blocking_all_reduce, start_all_reduce
    end interface
    interface tl_reduce
        procedure blocking_reduce, start_reduce
    end interface
    interface tl_scan
        procedure blocking_scan, start_scan
    end interface
    interface tl_exclusive_scan
        procedure blocking_exclusive_scan, start_exclusive_scan
    end interface
    interface tl_all_reduce_loc
        procedure blocking_all_reduce_loc, start_all_reduce_loc
    end interface
    interface tl_broadcast
        procedure blocking_broadcast, start_broadcast
    end interface
    interface tl_all_gather
        procedure blocking_all_gather, start_all_gather
    end interface
    interface tl_gather
        procedure blocking_gather, start_gather
    end interface
    interface tl_scatter
        procedure blocking_scatter, start_scatter
    end interface
    interface tl_reduce_scatter
        procedure blocking_reduce_scatter, start_reduce_scatter
    end interface
    interface tl_all_to_all
        procedure blocking_all_to_all, start_all_to_all
    end interface
    interface tl_all_gatherv
        procedure blocking_all_gatherv, start_all_gatherv
    end interface
    interface tl_gatherv
        procedure blocking_gatherv, start_gatherv
    end interface
    interface tl_scatterv
        procedure blocking_scatterv, start_scatterv
    end interface
    interface tl_reduce_scatterv
        procedure blocking_reduce_scatterv, start_reduce_scatterv
    end interface
    interface tl_all_to_allv
        procedure blocking_all_to_allv, start_all_to_allv
    end interface

    ! The blocking calls pass this as `pending`. The C side knows its address, and then waits for the transfer.
    type(tl_pending), bind(C, name="tl_fortran_no_pending") :: no_pending

    ! In tensorlane_fortran.c. Where one array may be both `input` and `output`, `input` has no intent. A started call
    ! gives its source, envelope and tensor in the envelope of its wait.
    interface
        subroutine c_pointer_float32(tensor, array, lower, stat) bind(C, name="tl_fortran_pointer_float32")
            import
            type(tl_tensor), intent(in) :: tensor
            real(c_float), pointer, intent(out) :: array(..)
            integer(c_int), intent(in), optional :: lower(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_pointer_float64(tensor, array, lower, stat) bind(C, name="tl_fortran_pointer_float64")
            import
            type(tl_tensor), intent(in) :: tensor
            real(c_double), pointer, intent(out) :: array(..)
            integer(c_int), intent(in), optional :: lower(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_pointer_int8(tensor, array, lower, stat) bind(C, name="tl_fortran_pointer_int8")
            import
            type(tl_tensor), intent(in) :: tensor
            integer(c_int8_t), pointer, intent(out) :: array(..)
            integer(c_int), intent(in), optional :: lower(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_pointer_int16(tensor, array, lower, stat) bind(C, name="tl_fortran_pointer_int16")
            import
            type(tl_tensor), intent(in) :: tensor
            integer(c_int16_t), pointer, intent(out) :: array(..)
            integer(c_int), intent(in), optional :: lower(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_pointer_int32(tensor, array, lower, stat) bind(C, name="tl_fortran_pointer_int32")
            import
            type(tl_tensor), intent(in) :: tensor
            integer(c_int32_t), pointer, intent(out) :: array(..)
            integer(c_int), intent(in), optional :: lower(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_pointer_int64(tensor, array, lower, stat) bind(C, name="tl_fortran_pointer_int64")
            import
            type(tl_tensor), intent(in) :: tensor
            integer(c_int64_t), pointer, intent(out) :: array(..)
            integer(c_int), intent(in), optional :: lower(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_pointer_complex64(tensor, array, lower, stat) bind(C, name="tl_fortran_pointer_complex64")
            import
            type(tl_tensor), intent(in) :: tensor
            complex(c_float_complex), pointer, intent(out) :: array(..)
            integer(c_int), intent(in), optional :: lower(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_pointer_complex128(tensor, array, lower, stat) bind(C, name="tl_fortran_pointer_complex128")
            import
            type(tl_tensor), intent(in) :: tensor
            complex(c_double_complex), pointer, intent(out) :: array(..)
            integer(c_int), intent(in), optional :: lower(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_pointer_bool(tensor, array, lower, stat) bind(C, name="tl_fortran_pointer_bool")
            import
            type(tl_tensor), intent(in) :: tensor
            logical(c_bool), pointer, intent(out) :: array(..)
            integer(c_int), intent(in), optional :: lower(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine tl_register(world, array, registration, stat) bind(C, name="tl_fortran_register")
            import
            type(tl_world), intent(in) :: world
            type(*), intent(inout), target, asynchronous :: array(..)
            type(tl_registration), intent(out) :: registration
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_send(world, to, name, array, pending, stat) bind(C, name="tl_fortran_send")
            import
            type(tl_world), intent(in) :: world
            integer(c_int), value :: to
            character(*, c_char), intent(in) :: name
            type(*), intent(in), target, asynchronous :: array(..)
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine tl_send_in_place(world, to, name, array, pending, stat) bind(C, name="tl_fortran_send_in_place")
            import
            type(tl_world), intent(in) :: world
            integer(c_int), value :: to
            character(*, c_char), intent(in) :: name
            type(*), intent(in), target, asynchronous :: array(..)
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_recv(world, source, name, into, pending, stat) bind(C, name="tl_fortran_recv")
            import
            type(tl_world), intent(in) :: world
            integer(c_int), value :: source
            character(*, c_char), intent(in) :: name
            type(*), intent(inout), target, asynchronous :: into(..)
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_recv_prefix(world, source, name, into, envelope, pending, stat) &
                bind(C, name="tl_fortran_recv_prefix")
            import
            type(tl_world), intent(in) :: world
            integer(c_int), value :: source
            character(*, c_char), intent(in) :: name
            type(*), intent(inout), target, asynchronous :: into(..)
            type(tl_envelope), intent(out), optional :: envelope
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_recv_any(world, name, into, source, sources, fail_on_loss, pending, stat) &
                bind(C, name="tl_fortran_recv_any")
            import
            type(tl_world), intent(in) :: world
            character(*, c_char), intent(in) :: name
            type(*), intent(inout), target, asynchronous :: into(..)
            integer(c_int), intent(out), optional :: source
            integer(c_int), intent(in), optional :: sources(:)
            logical(c_bool), intent(in), optional :: fail_on_loss
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_recv_any_prefix(world, name, into, envelope, sources, fail_on_loss, pending, stat) &
                bind(C, name="tl_fortran_recv_any_prefix")
            import
            type(tl_world), intent(in) :: world
            character(*, c_char), intent(in) :: name
            type(*), intent(inout), target, asynchronous :: into(..)
            type(tl_envelope), intent(out), optional :: envelope
            integer(c_int), intent(in), optional :: sources(:)
            logical(c_bool), intent(in), optional :: fail_on_loss
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_recv_any_tensor(world, name, tensor, source, sources, fail_on_loss, pending, stat) &
                bind(C, name="tl_fortran_recv_any_tensor")
            import
            type(tl_world), intent(in) :: world
            character(*, c_char), intent(in) :: name
            type(tl_tensor), intent(out), optional :: tensor
            integer(c_int), intent(out), optional :: source
            integer(c_int), intent(in), optional :: sources(:)
            logical(c_bool), intent(in), optional :: fail_on_loss
            type(tl_pending), intent(out), optional :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_wait_probe_any(world, name, envelope, sources, fail_on_loss, stat) &
                bind(C, name="tl_fortran_wait_probe_any")
            import
            type(tl_world), intent(in) :: world
            character(*, c_char), intent(in) :: name
            type(tl_envelope), intent(out), optional :: envelope
            integer(c_int), intent(in), optional :: sources(:)
            logical(c_bool), intent(in), optional :: fail_on_loss
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_fetch_array(set, name, into, dim, first, indexes, stat) bind(C, name="tl_fortran_fetch")
            import
            type(tl_set), intent(in) :: set
            character(*, c_char), intent(in) :: name
            type(*), intent(inout), target, asynchronous :: into(..)
            integer(c_int), intent(in), optional :: dim, first, indexes(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine c_group_new(world, name, group, ranks, stat) bind(C, name="tl_fortran_group_new")
            import
            type(tl_world), intent(in) :: world
            character(*, c_char), intent(in) :: name
            type(tl_group), intent(out) :: group
            integer(c_int), intent(in), optional :: ranks(:)
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_all_reduce(group, input, output, op, pending, stat) bind(C, name="tl_fortran_all_reduce")
            import
            type(tl_group), intent(in) :: group
            type(*), target, asynchronous :: input(..)
            type(*), intent(inout), target, asynchronous :: output(..)
            integer(c_int), value :: op
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_reduce(group, input, output, op, root, pending, stat) bind(C, name="tl_fortran_reduce")
            import
            type(tl_group), intent(in) :: group
            type(*), target, asynchronous :: input(..)
            type(*), intent(inout), target, asynchronous, optional :: output(..)
            integer(c_int), value :: op, root
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_scan(group, input, output, op, pending, stat) bind(C, name="tl_fortran_scan")
            import
            type(tl_group), intent(in) :: group
            type(*), target, asynchronous :: input(..)
            type(*), intent(inout), target, asynchronous :: output(..)
            integer(c_int), value :: op
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_exclusive_scan(group, input, output, op, pending, stat) &
                bind(C, name="tl_fortran_exclusive_scan")
            import
            type(tl_group), intent(in) :: group
            type(*), target, asynchronous :: input(..)
            type(*), intent(inout), target, asynchronous :: output(..)
            integer(c_int), value :: op
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_all_reduce_loc(group, input, output, found_at, op, locations, pending, stat) &
                bind(C, name="tl_fortran_all_reduce_loc")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous :: input(..)
            type(*), intent(inout), target, asynchronous :: output(..), found_at(..)
            integer(c_int), value :: op
            type(*), intent(in), target, asynchronous, optional :: locations(..)
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_broadcast(group, array, root, pending, stat) bind(C, name="tl_fortran_broadcast")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(inout), target, asynchronous :: array(..)
            integer(c_int), value :: root
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_all_gather(group, input, output, pending, stat) bind(C, name="tl_fortran_all_gather")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous :: input(..)
            type(*), intent(inout), target, asynchronous :: output(..)
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_gather(group, input, output, root, pending, stat) bind(C, name="tl_fortran_gather")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous :: input(..)
            type(*), intent(inout), target, asynchronous, optional :: output(..)
            integer(c_int), value :: root
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_scatter(group, input, output, root, pending, stat) bind(C, name="tl_fortran_scatter")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous, optional :: input(..)
            type(*), intent(inout), target, asynchronous :: output(..)
            integer(c_int), value :: root
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_reduce_scatter(group, input, output, op, pending, stat) &
                bind(C, name="tl_fortran_reduce_scatter")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous :: input(..)
            type(*), intent(inout), target, asynchronous :: output(..)
            integer(c_int), value :: op
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_all_to_all(group, input, output, pending, stat) bind(C, name="tl_fortran_all_to_all")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous :: input(..)
            type(*), intent(inout), target, asynchronous :: output(..)
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_all_gatherv(group, input, tensor, received, pending, stat) &
                bind(C, name="tl_fortran_all_gatherv")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous :: input(..)
            type(tl_tensor), intent(out), optional :: tensor
            integer(c_int64_t), intent(inout), target, asynchronous, optional :: received(:)
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_gatherv(group, input, root, tensor, received, pending, stat) bind(C, name="tl_fortran_gatherv")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous :: input(..)
            integer(c_int), value :: root
            type(tl_tensor), intent(out), optional :: tensor
            integer(c_int64_t), intent(inout), target, asynchronous, optional :: received(:)
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_scatterv(group, input, counts, output, root, pending, stat) bind(C, name="tl_fortran_scatterv")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous, optional :: input(..)
            integer(c_int64_t), intent(in), optional :: counts(:)
            type(*), intent(inout), target, asynchronous :: output(..)
            integer(c_int), value :: root
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_reduce_scatterv(group, input, counts, output, op, pending, stat) &
                bind(C, name="tl_fortran_reduce_scatterv")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous :: input(..)
            integer(c_int64_t), intent(in) :: counts(:)
            type(*), intent(inout), target, asynchronous :: output(..)
            integer(c_int), value :: op
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine start_all_to_allv(group, input, counts, tensor, received, pending, stat) &
                bind(C, name="tl_fortran_all_to_allv")
            import
            type(tl_group), intent(in) :: group
            type(*), intent(in), target, asynchronous :: input(..)
            integer(c_int64_t), intent(in) :: counts(:)
            type(tl_tensor), intent(out), optional :: tensor
            integer(c_int64_t), intent(inout), target, asynchronous, optional :: received(:)
            type(tl_pending), intent(out) :: pending
            integer(c_int), intent(out), optional :: stat
        end subroutine
        subroutine probe_any(world, name, found, envelope, sources, fail_on_loss, stat) &
                bind(C, name="tl_fortran_probe_any")
            import
            type(tl_world), intent(in) :: world
            character(*, c_char), intent(in) :: name
            logical(c_bool), intent(inout) :: found
            type(tl_envelope), intent(out), optional :: envelope
            integer(c_int), intent(in), optional :: sources(:)
            logical(c_bool), intent(in), optional :: fail_on_loss
            integer(c_int), intent(out), optional :: stat
        end subroutine
        ! The description outlasts this call only if the array is a target.
        type(tl_array) function tl_array_of(array) bind(C, name="tl_fortran_array")
            import
            type(*), target, asynchronous, optional :: array(..)
        end function
    end interface

    ! In the library. Each has its own body, since gfortran 12 loses `value` from a `procedure(shared), bind(C)`.
    interface
        type(c_ptr) function c_error_message() bind(C, name="tl_error_message")
            import
        end function
        integer(c_int) function c_error_rank() bind(C, name="tl_error_rank")
            import
        end function
        type(c_ptr) function c_status_name(status) bind(C, name="tl_status_name")
            import
            integer(c_int), value :: status
        end function
        integer(c_int) function c_refuse(message) bind(C, name="tl_refuse")
            import
            character(kind=c_char), intent(in) :: message(*)
        end function
        type(c_ptr) function c_version() bind(C, name="tl_version")
            import
        end function
        integer(c_size_t) function c_dtype_size(dtype) bind(C, name="tl_dtype_size")
            import
            integer(c_int), value :: dtype
        end function
        integer(c_int) function c_join(handle) bind(C, name="tl_join")
            import
            type(c_ptr) :: handle
        end function
        integer(c_int) function c_join_with_all_gather(rank, ranks, collective, context, world) &
                bind(C, name="tl_join_with_all_gather")
            import
            integer(c_int), value :: rank, ranks
            type(c_funptr), value :: collective
            type(c_ptr), value :: context
            type(c_ptr) :: world
        end function
        integer(c_int) function c_join_with_broadcast(rank, ranks, collective, context, world) &
                bind(C, name="tl_join_with_broadcast")
            import
            integer(c_int), value :: rank, ranks
            type(c_funptr), value :: collective
            type(c_ptr), value :: context
            type(c_ptr) :: world
        end function
        integer(c_int) function c_duplicate(handle, made) bind(C, name="tl_duplicate")
            import
            type(c_ptr), value :: handle
            type(c_ptr) :: made
        end function
        integer(c_int) function c_close(handle) bind(C, name="tl_close")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_world_free(handle) bind(C, name="tl_world_free")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_rank(handle) bind(C, name="tl_rank")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_size(handle) bind(C, name="tl_size")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_with_timeout(handle, seconds, made) bind(C, name="tl_with_timeout")
            import
            type(c_ptr), value :: handle
            real(c_double), value :: seconds
            type(c_ptr) :: made
        end function
        integer(c_int) function c_with_cancel(world, cancel, made) bind(C, name="tl_with_cancel")
            import
            type(c_ptr), value :: world, cancel
            type(c_ptr) :: made
        end function
        integer(c_int) function c_cancel_new(handle) bind(C, name="tl_cancel_new")
            import
            type(c_ptr) :: handle
        end function
        integer(c_int) function c_cancel_trigger(handle) bind(C, name="tl_cancel_trigger")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_cancel_free(handle) bind(C, name="tl_cancel_free")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_barrier(handle) bind(C, name="tl_barrier")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_alive(world, ranks, capacity, count) bind(C, name="tl_alive")
            import
            type(c_ptr), value :: world
            integer(c_int) :: ranks(*)
            integer(c_size_t), value :: capacity
            integer(c_size_t) :: count
        end function
        integer(c_int) function c_abort(world, why) bind(C, name="tl_abort")
            import
            type(c_ptr), value :: world
            character(kind=c_char), intent(in) :: why(*)
        end function
        integer(c_int) function c_transport(world, peer, name) bind(C, name="tl_transport")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: peer
            type(c_ptr) :: name
        end function
        integer(c_int) function c_counter(world, name, total) bind(C, name="tl_counter")
            import
            type(c_ptr), value :: world
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t) :: total
        end function
        integer(c_int) function c_empty(world, dtype, ndim, extents, tensor) bind(C, name="tl_empty")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: dtype, ndim
            integer(c_int64_t), intent(in) :: extents(*)
            type(c_ptr) :: tensor
        end function
        integer(c_int) function c_zeros(world, dtype, ndim, extents, tensor) bind(C, name="tl_zeros")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: dtype, ndim
            integer(c_int64_t), intent(in) :: extents(*)
            type(c_ptr) :: tensor
        end function
        integer(c_int) function c_tensor_array(tensor, array) bind(C, name="tl_tensor_array")
            import
            type(c_ptr), value :: tensor
            type(tl_array) :: array
        end function
        integer(c_int) function c_tensor_free(handle) bind(C, name="tl_tensor_free")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_deregister(handle) bind(C, name="tl_deregister")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_recv_tensor(world, source, name, tensor) bind(C, name="tl_recv_tensor")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: source
            character(kind=c_char), intent(in) :: name(*)
            type(tl_tensor), optional :: tensor
        end function
        integer(c_int) function c_start_recv_tensor(world, source, name, made) bind(C, name="tl_start_recv_tensor")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: source
            character(kind=c_char), intent(in) :: name(*)
            type(c_ptr) :: made
        end function
        integer(c_int) function c_probe(world, source, name, found, envelope) bind(C, name="tl_probe")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: source
            character(kind=c_char), intent(in) :: name(*)
            logical(c_bool) :: found
            type(tl_envelope), optional :: envelope
        end function
        integer(c_int) function c_wait_probe(world, source, name, envelope) bind(C, name="tl_wait_probe")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: source
            character(kind=c_char), intent(in) :: name(*)
            type(tl_envelope), optional :: envelope
        end function
        integer(c_int) function c_wait(pending, envelope) bind(C, name="tl_wait")
            import
            type(tl_pending) :: pending
            type(tl_envelope), optional :: envelope
        end function
        integer(c_int) function c_is_ready(pending, ready) bind(C, name="tl_is_ready")
            import
            type(c_ptr), value :: pending
            logical(c_bool) :: ready
        end function
        integer(c_int) function c_wait_any(count, pendings, index) bind(C, name="tl_wait_any")
            import
            integer(c_size_t), value :: count
            type(tl_pending), intent(in) :: pendings(*)
            integer(c_size_t) :: index
        end function
        integer(c_int) function c_wait_any_timeout(count, pendings, seconds, index) bind(C, name="tl_wait_any_timeout")
            import
            integer(c_size_t), value :: count
            type(tl_pending), intent(in) :: pendings(*)
            real(c_double), value :: seconds
            integer(c_size_t) :: index
        end function
        integer(c_int) function c_wait_all(count, pendings, envelopes) bind(C, name="tl_wait_all")
            import
            integer(c_size_t), value :: count
            type(tl_pending) :: pendings(*)
            type(tl_envelope), optional :: envelopes(*)
        end function
        integer(c_int) function c_on_completion(pending, callback, context) bind(C, name="tl_on_completion")
            import
            type(tl_pending) :: pending
            type(c_funptr), value :: callback
            type(c_ptr), value :: context
        end function
        integer(c_int) function c_pending_free(handle) bind(C, name="tl_pending_free")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_publish(world, name, version, count, names, arrays) bind(C, name="tl_publish")
            import
            type(c_ptr), value :: world
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t), value :: version
            integer(c_size_t), value :: count
            type(c_ptr), intent(in) :: names(*)
            type(tl_array), intent(in) :: arrays(*)
        end function
        integer(c_int) function c_publish_in_place(world, name, version, count, names, arrays) &
                bind(C, name="tl_publish_in_place")
            import
            type(c_ptr), value :: world
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t), value :: version
            integer(c_size_t), value :: count
            type(c_ptr), intent(in) :: names(*)
            type(tl_array), intent(in) :: arrays(*)
        end function
        integer(c_int) function c_withdraw(world, name, was_published) bind(C, name="tl_withdraw")
            import
            type(c_ptr), value :: world
            character(kind=c_char), intent(in) :: name(*)
            logical(c_bool) :: was_published
        end function
        integer(c_int) function c_open(world, source, name, made) bind(C, name="tl_open")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: source
            character(kind=c_char), intent(in) :: name(*)
            type(c_ptr) :: made
        end function
        integer(c_int) function c_open_version(world, source, name, version, set) bind(C, name="tl_open_version")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: source
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t), value :: version
            type(c_ptr) :: set
        end function
        integer(c_int) function c_open_at_least(world, source, name, version, set) bind(C, name="tl_open_at_least")
            import
            type(c_ptr), value :: world
            integer(c_int), value :: source
            character(kind=c_char), intent(in) :: name(*)
            integer(c_int64_t), value :: version
            type(c_ptr) :: set
        end function
        integer(c_int) function c_set_info(set, version, count) bind(C, name="tl_set_info")
            import
            type(c_ptr), value :: set
            integer(c_int64_t) :: version
            integer(c_size_t) :: count
        end function
        integer(c_int) function c_set_entry(set, index, name, envelope) bind(C, name="tl_set_entry")
            import
            type(c_ptr), value :: set
            integer(c_size_t), value :: index
            type(c_ptr) :: name
            type(tl_envelope), optional :: envelope
        end function
        integer(c_int) function c_fetch_tensor(set, name, part, tensor) bind(C, name="tl_fetch_tensor")
            import
            type(c_ptr), value :: set, part
            character(kind=c_char), intent(in) :: name(*)
            type(c_ptr) :: tensor
        end function
        integer(c_int) function c_fetch_all(set, count, names, arrays) bind(C, name="tl_fetch_all")
            import
            type(c_ptr), value :: set
            integer(c_size_t), value :: count
            type(c_ptr), intent(in) :: names(*)
            type(tl_array), intent(in) :: arrays(*)
        end function
        integer(c_int) function c_set_free(handle) bind(C, name="tl_set_free")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_group_split(group, color, key, part) bind(C, name="tl_group_split")
            import
            type(c_ptr), value :: group
            integer(c_int), value :: color, key
            type(c_ptr) :: part
        end function
        integer(c_int) function c_group_with_timeout(handle, seconds, made) bind(C, name="tl_group_with_timeout")
            import
            type(c_ptr), value :: handle
            real(c_double), value :: seconds
            type(c_ptr) :: made
        end function
        integer(c_int) function c_group_index(handle) bind(C, name="tl_group_index")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_group_size(handle) bind(C, name="tl_group_size")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_group_rank(group, index) bind(C, name="tl_group_rank")
            import
            type(c_ptr), value :: group
            integer(c_int), value :: index
        end function
        integer(c_int) function c_group_free(handle) bind(C, name="tl_group_free")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_group_barrier(handle) bind(C, name="tl_group_barrier")
            import
            type(c_ptr), value :: handle
        end function
        integer(c_int) function c_start_group_barrier(handle, made) bind(C, name="tl_start_group_barrier")
            import
            type(c_ptr), value :: handle
            type(c_ptr) :: made
        end function
        integer(c_size_t) function c_strlen(text) bind(C, name="strlen")
            import
            type(c_ptr), value :: text
        end function
    end interface

contains

    ! Errors and strings

    recursive subroutine report(status, stat) bind(C, name="tl_fortran_report")
        integer(c_int), value :: status
        integer(c_int), intent(out), optional :: stat
        character(:), allocatable :: message
        if (present(stat)) then
            stat = status
        else if (status /= TL_OK) then
            call copy_text(c_error_message(), message)
            error stop message
        end if
    end subroutine

    ! For the functions that give -1 when they fail.
    recursive integer function reported(number, stat)
        integer(c_int), intent(in) :: number
        integer(c_int), intent(out), optional :: stat
        reported = number
        call report(merge(TL_INVALID_ARGUMENT, TL_OK, number < 0), stat)
    end function

    recursive function c_text(text)
        character(*), intent(in) :: text
        character(len_trim(text) + 1, c_char) :: c_text
        c_text = text
        c_text(len(c_text):) = c_null_char
    end function

    ! C's list of strings. It points into `texts`.
    recursive subroutine c_texts(names, texts, list)
        character(*), intent(in) :: names(:)
        character(kind=c_char), allocatable, target, intent(out) :: texts(:, :)
        type(c_ptr), allocatable, intent(out) :: list(:)
        integer :: i
        allocate (texts(len(names) + 1, size(names)), list(size(names)))
        do i = 1, size(names)
            texts(:len_trim(names(i)) + 1, i) = transfer(c_text(names(i)), [c_null_char])
            list(i) = c_loc(texts(1, i))
        end do
    end subroutine

    recursive subroutine copy_text(address, text)
        type(c_ptr), intent(in) :: address
        character(:), allocatable, intent(out) :: text
        character(kind=c_char), pointer :: letters(:)
        integer :: i
        if (.not. c_associated(address)) then
            text = ""
            return
        end if
        call c_f_pointer(address, letters, [c_strlen(address)])
        allocate (character(size(letters)) :: text)
        do i = 1, size(letters)
            text(i:i) = letters(i)
        end do
    end subroutine

    recursive function decimal(number)
        integer, intent(in) :: number
        character(11) :: decimal
        write (decimal, "(i0)") number
    end function

    ! Refuses a list that C would read or write past the end of.
    recursive integer(c_int) function check_size(argument, actual, expected)
        character(*), intent(in) :: argument
        integer, intent(in) :: actual, expected
        check_size = TL_OK
        if (actual == expected) return
        check_size = c_refuse(argument // " must have " // trim(decimal(expected)) // " elements, but has " &
                // c_text(decimal(actual)))
    end function

    recursive function tl_error_message() result(message)
        character(:), allocatable :: message
        call copy_text(c_error_message(), message)
    end function

    recursive integer function tl_error_rank()
        tl_error_rank = c_error_rank()
    end function

    recursive function tl_status_name(status) result(name)
        integer(c_int), intent(in) :: status
        character(:), allocatable :: name
        call copy_text(c_status_name(status), name)
    end function

    recursive subroutine tl_refuse(message, stat)
        character(*), intent(in) :: message
        integer(c_int), intent(out), optional :: stat
        call report(c_refuse(c_text(message)), stat)
    end subroutine

    recursive function tl_version() result(version)
        character(:), allocatable :: version
        call copy_text(c_version(), version)
    end function

    recursive integer function tl_dtype_size(dtype)
        integer(c_int), intent(in) :: dtype
        tl_dtype_size = int(c_dtype_size(dtype))
    end function

    ! Worlds

    ! With another compiler's ISO_Fortran_binding.h, tensorlane_fortran.c would link, and then misread every array.
    recursive integer(c_int) function check_descriptors()
        real(c_double), target :: sample(4, 3)
        type(tl_array) :: array
        sample = 0
        array = tl_array_of(sample(::2, :))
        check_descriptors = TL_OK
        if (array%dtype == TL_FLOAT64 .and. array%ndim == 2) then
            if (all(array%shape(:2) == [3, 2]) .and. all(array%strides(:2) == [32, 16])) return
        end if
        check_descriptors = c_refuse(c_text("tensorlane_fortran.c misreads this compiler's arrays; " &
                // "compile it with the Fortran compiler's own ISO_Fortran_binding.h"))
    end function

    recursive subroutine tl_join(world, stat)
        type(tl_world), intent(out) :: world
        integer(c_int), intent(out), optional :: stat
        integer(c_int) :: status
        status = check_descriptors()
        if (status == TL_OK) status = c_join(world%handle)
        call report(status, stat)
    end subroutine

    recursive subroutine tl_join_with_all_gather(rank, size, all_gather, context, world, stat)
        integer(c_int), intent(in) :: rank, size
        procedure(tl_all_gather_fn) :: all_gather
        type(c_ptr), intent(in) :: context
        type(tl_world), intent(out) :: world
        integer(c_int), intent(out), optional :: stat
        integer(c_int) :: status
        status = check_descriptors()
        if (status == TL_OK) status = c_join_with_all_gather(rank, size, c_funloc(all_gather), context, world%handle)
        call report(status, stat)
    end subroutine

    recursive subroutine tl_join_with_broadcast(rank, size, broadcast, context, world, stat)
        integer(c_int), intent(in) :: rank, size
        procedure(tl_broadcast_fn) :: broadcast
        type(c_ptr), intent(in) :: context
        type(tl_world), intent(out) :: world
        integer(c_int), intent(out), optional :: stat
        integer(c_int) :: status
        status = check_descriptors()
        if (status == TL_OK) status = c_join_with_broadcast(rank, size, c_funloc(broadcast), context, world%handle)
        call report(status, stat)
    end subroutine

    recursive subroutine tl_duplicate(world, duplicate, stat)
        type(tl_world), intent(in) :: world
        type(tl_world), intent(out) :: duplicate
        integer(c_int), intent(out), optional :: stat
        call report(c_duplicate(world%handle, duplicate%handle), stat)
    end subroutine

    recursive subroutine tl_close(world, stat)
        type(tl_world), intent(inout) :: world
        integer(c_int), intent(out), optional :: stat
        call report(c_close(world%handle), stat)
        world = tl_world()
    end subroutine

    recursive subroutine tl_world_free(world, stat)
        type(tl_world), intent(inout) :: world
        integer(c_int), intent(out), optional :: stat
        call report(c_world_free(world%handle), stat)
        world = tl_world()
    end subroutine

    recursive integer function tl_rank(world, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(out), optional :: stat
        tl_rank = reported(c_rank(world%handle), stat)
    end function

    recursive integer function tl_size(world, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(out), optional :: stat
        tl_size = reported(c_size(world%handle), stat)
    end function

    recursive subroutine tl_with_timeout(world, seconds, handle, stat)
        type(tl_world), intent(in) :: world
        real(c_double), intent(in) :: seconds
        type(tl_world), intent(out) :: handle
        integer(c_int), intent(out), optional :: stat
        call report(c_with_timeout(world%handle, seconds, handle%handle), stat)
    end subroutine

    recursive subroutine tl_with_cancel(world, cancel, handle, stat)
        type(tl_world), intent(in) :: world
        type(tl_cancel), intent(in) :: cancel
        type(tl_world), intent(out) :: handle
        integer(c_int), intent(out), optional :: stat
        call report(c_with_cancel(world%handle, cancel%handle, handle%handle), stat)
    end subroutine

    recursive subroutine tl_cancel_new(cancel, stat)
        type(tl_cancel), intent(out) :: cancel
        integer(c_int), intent(out), optional :: stat
        call report(c_cancel_new(cancel%handle), stat)
    end subroutine

    recursive subroutine tl_cancel_trigger(cancel, stat)
        type(tl_cancel), intent(in) :: cancel
        integer(c_int), intent(out), optional :: stat
        call report(c_cancel_trigger(cancel%handle), stat)
    end subroutine

    recursive subroutine tl_cancel_free(cancel, stat)
        type(tl_cancel), intent(inout) :: cancel
        integer(c_int), intent(out), optional :: stat
        call report(c_cancel_free(cancel%handle), stat)
        cancel = tl_cancel()
    end subroutine

    recursive subroutine tl_barrier(world, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(out), optional :: stat
        call report(c_barrier(world%handle), stat)
    end subroutine

    recursive subroutine tl_alive(world, ranks, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), allocatable, intent(out) :: ranks(:)
        integer(c_int), intent(out), optional :: stat
        integer(c_int), allocatable :: room(:)
        integer(c_size_t) :: count
        count = 0
        allocate (room(max(c_size(world%handle), 0)))
        call report(c_alive(world%handle, room, size(room, kind=c_size_t), count), stat)
        ranks = room(:count)
    end subroutine

    recursive subroutine tl_abort(world, why, stat)
        type(tl_world), intent(in) :: world
        character(*), intent(in) :: why
        integer(c_int), intent(out), optional :: stat
        call report(c_abort(world%handle, c_text(why)), stat)
    end subroutine

    recursive subroutine tl_transport(world, peer, name, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: peer
        character(:), allocatable, intent(out) :: name
        integer(c_int), intent(out), optional :: stat
        type(c_ptr) :: text
        text = c_null_ptr
        call report(c_transport(world%handle, peer, text), stat)
        call copy_text(text, name)
    end subroutine

    recursive subroutine tl_counter(world, name, total, stat)
        type(tl_world), intent(in) :: world
        character(*, c_char), intent(in) :: name
        integer(c_int64_t), intent(out) :: total
        integer(c_int), intent(out), optional :: stat
        total = 0
        call report(c_counter(world%handle, c_text(name), total), stat)
    end subroutine

    ! Registered memory

    ! `shape` is in Fortran's order. For TL_RECORD, it begins with the size of one in bytes.
    recursive subroutine tl_empty(world, dtype, shape, tensor, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: dtype, shape(:)
        type(tl_tensor), intent(out) :: tensor
        integer(c_int), intent(out), optional :: stat
        call report(c_empty(world%handle, dtype, size(shape), row_major(shape), tensor%handle), stat)
    end subroutine

    recursive subroutine tl_zeros(world, dtype, shape, tensor, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: dtype, shape(:)
        type(tl_tensor), intent(out) :: tensor
        integer(c_int), intent(out), optional :: stat
        call report(c_zeros(world%handle, dtype, size(shape), row_major(shape), tensor%handle), stat)
    end subroutine

    recursive function row_major(extents)
        integer(c_int), intent(in) :: extents(:)
        integer(c_int64_t) :: row_major(size(extents))
        row_major = extents(size(extents):1:-1)
    end function

    ! A record's bytes are an axis to C, and not a dimension to Fortran.
    recursive integer function dimensions(dtype, ndim)
        integer(c_int), intent(in) :: dtype, ndim
        dimensions = ndim - merge(1, 0, dtype == TL_RECORD)
    end function

    recursive function envelope_shape(envelope) result(extents)
        type(tl_envelope), intent(in) :: envelope
        integer(c_int64_t), allocatable :: extents(:)
        extents = envelope%shape(dimensions(envelope%dtype, envelope%ndim):1:-1)
    end function

    recursive type(tl_array) function described(tensor, stat)
        type(tl_tensor), intent(in) :: tensor
        integer(c_int), intent(out), optional :: stat
        described = tl_array(c_null_ptr, 0, 0, 0, 0)
        call report(c_tensor_array(tensor%handle, described), stat)
    end function

    recursive function tensor_shape(tensor, stat) result(extents)
        type(tl_tensor), intent(in) :: tensor
        integer(c_int), intent(out), optional :: stat
        integer(c_int64_t), allocatable :: extents(:)
        type(tl_array) :: array
        array = described(tensor, stat)
        extents = array%shape(dimensions(array%dtype, array%ndim):1:-1)
    end function

    recursive integer function tl_tensor_dtype(tensor, stat)
        type(tl_tensor), intent(in) :: tensor
        integer(c_int), intent(out), optional :: stat
        type(tl_array) :: array
        array = described(tensor, stat)
        tl_tensor_dtype = array%dtype
    end function

    ! For c_f_pointer, where tl_tensor_pointer does not know the type.
    recursive type(c_ptr) function tl_tensor_data(tensor, stat)
        type(tl_tensor), intent(in) :: tensor
        integer(c_int), intent(out), optional :: stat
        type(tl_array) :: array
        array = described(tensor, stat)
        tl_tensor_data = array%data
    end function

    recursive subroutine tl_tensor_free(tensor, stat)
        type(tl_tensor), intent(inout) :: tensor
        integer(c_int), intent(out), optional :: stat
        call report(c_tensor_free(tensor%handle), stat)
        tensor = tl_tensor()
    end subroutine

    recursive subroutine tl_deregister(registration, stat)
        type(tl_registration), intent(inout) :: registration
        integer(c_int), intent(out), optional :: stat
        integer(c_int) :: status
        status = c_deregister(registration%handle)
        if (status == TL_OK) registration = tl_registration()
        call report(status, stat)
    end subroutine

    ! Receives and probes

    recursive subroutine tl_recv_tensor(world, source, name, tensor, pending, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: source
        character(*, c_char), intent(in) :: name
        type(tl_tensor), intent(out), optional :: tensor
        type(tl_pending), intent(out), optional :: pending
        integer(c_int), intent(out), optional :: stat
        if (present(pending)) then
            call report(c_start_recv_tensor(world%handle, source, c_text(name), pending%handle), stat)
        else
            call report(c_recv_tensor(world%handle, source, c_text(name), tensor), stat)
        end if
    end subroutine

    recursive subroutine tl_probe(world, source, name, found, envelope, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: source
        character(*, c_char), intent(in) :: name
        logical, intent(out) :: found
        type(tl_envelope), intent(out), optional :: envelope
        integer(c_int), intent(out), optional :: stat
        logical(c_bool) :: flag
        flag = .false.
        call report(c_probe(world%handle, source, c_text(name), flag, envelope), stat)
        found = flag
    end subroutine

    recursive subroutine tl_probe_any(world, name, found, envelope, sources, fail_on_loss, stat)
        type(tl_world), intent(in) :: world
        character(*, c_char), intent(in) :: name
        logical, intent(out) :: found
        type(tl_envelope), intent(out), optional :: envelope
        integer(c_int), intent(in), optional :: sources(:)
        logical(c_bool), intent(in), optional :: fail_on_loss
        integer(c_int), intent(out), optional :: stat
        logical(c_bool) :: flag
        flag = .false.
        call probe_any(world, name, flag, envelope, sources, fail_on_loss, stat)
        found = flag
    end subroutine

    recursive subroutine tl_wait_probe(world, source, name, envelope, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: source
        character(*, c_char), intent(in) :: name
        type(tl_envelope), intent(out), optional :: envelope
        integer(c_int), intent(out), optional :: stat
        call report(c_wait_probe(world%handle, source, c_text(name), envelope), stat)
    end subroutine

    ! Pending calls

    recursive subroutine tl_wait(pending, envelope, stat)
        type(tl_pending), intent(inout) :: pending
        type(tl_envelope), intent(out), optional :: envelope
        integer(c_int), intent(out), optional :: stat
        call report(c_wait(pending, envelope), stat)
    end subroutine

    recursive subroutine tl_is_ready(pending, ready, stat)
        type(tl_pending), intent(in) :: pending
        logical, intent(out) :: ready
        integer(c_int), intent(out), optional :: stat
        logical(c_bool) :: flag
        flag = .false.
        call report(c_is_ready(pending%handle, flag), stat)
        ready = flag
    end subroutine

    ! `index` counts from 1, whatever the bounds of `pendings` are. It is 0 if the call fails.
    recursive subroutine tl_wait_any(pendings, index, seconds, stat)
        type(tl_pending), intent(in), contiguous :: pendings(:)
        integer, intent(out) :: index
        real(c_double), intent(in), optional :: seconds
        integer(c_int), intent(out), optional :: stat
        integer(c_size_t) :: offset
        integer(c_int) :: status
        if (present(seconds)) then
            status = c_wait_any_timeout(size(pendings, kind=c_size_t), pendings, seconds, offset)
        else
            status = c_wait_any(size(pendings, kind=c_size_t), pendings, offset)
        end if
        index = 0
        if (status == TL_OK) index = int(offset) + 1
        call report(status, stat)
    end subroutine

    recursive subroutine tl_wait_all(pendings, envelopes, stat)
        type(tl_pending), intent(inout), contiguous :: pendings(:)
        type(tl_envelope), intent(out), contiguous, optional :: envelopes(:)
        integer(c_int), intent(out), optional :: stat
        integer(c_int) :: status
        if (present(envelopes)) then
            status = check_size("tl_wait_all: envelopes", size(envelopes), size(pendings))
            if (status == TL_OK) status = c_wait_all(size(pendings, kind=c_size_t), pendings, envelopes)
        else
            status = c_wait_all(size(pendings, kind=c_size_t), pendings)
        end if
        call report(status, stat)
    end subroutine

    ! `callback` runs on another thread.
    recursive subroutine tl_on_completion(pending, callback, context, stat)
        type(tl_pending), intent(inout) :: pending
        procedure(tl_callback) :: callback
        type(c_ptr), intent(in), optional :: context
        integer(c_int), intent(out), optional :: stat
        type(c_ptr) :: address
        address = c_null_ptr
        if (present(context)) address = context
        call report(c_on_completion(pending, c_funloc(callback), address), stat)
    end subroutine

    recursive subroutine tl_pending_free(pending, stat)
        type(tl_pending), intent(inout) :: pending
        integer(c_int), intent(out), optional :: stat
        call report(c_pending_free(pending%handle), stat)
        pending = tl_pending()
    end subroutine

    ! Publishing

    recursive subroutine tl_publish(world, name, version, names, arrays, in_place, stat)
        type(tl_world), intent(in) :: world
        character(*, c_char), intent(in) :: name
        integer(c_int64_t), intent(in) :: version
        character(*), intent(in) :: names(:)
        type(tl_array), intent(in) :: arrays(:)
        logical, intent(in), optional :: in_place
        integer(c_int), intent(out), optional :: stat
        character(kind=c_char), allocatable, target :: texts(:, :)
        type(c_ptr), allocatable :: list(:)
        logical :: is_in_place
        integer(c_int) :: status
        is_in_place = .false.
        if (present(in_place)) is_in_place = in_place
        call c_texts(names, texts, list)
        status = check_size("tl_publish: arrays", size(arrays), size(names))
        if (status == TL_OK .and. version < 0) status = c_refuse(c_text("tl_publish: version cannot be negative"))
        if (status == TL_OK .and. is_in_place) then
            status = c_publish_in_place(world%handle, c_text(name), version, size(list, kind=c_size_t), list, arrays)
        else if (status == TL_OK) then
            status = c_publish(world%handle, c_text(name), version, size(list, kind=c_size_t), list, arrays)
        end if
        call report(status, stat)
    end subroutine

    recursive subroutine tl_withdraw(world, name, was_published, stat)
        type(tl_world), intent(in) :: world
        character(*, c_char), intent(in) :: name
        logical, intent(out), optional :: was_published
        integer(c_int), intent(out), optional :: stat
        logical(c_bool) :: flag
        flag = .false.
        call report(c_withdraw(world%handle, c_text(name), flag), stat)
        if (present(was_published)) was_published = flag
    end subroutine

    ! With `version` this is tl_open_version, and with `at_least` it is tl_open_at_least.
    recursive subroutine tl_open(world, source, name, set, version, at_least, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: source
        character(*, c_char), intent(in) :: name
        type(tl_set), intent(out) :: set
        integer(c_int64_t), intent(in), optional :: version, at_least
        integer(c_int), intent(out), optional :: stat
        if (present(version) .and. present(at_least)) then
            call tl_refuse("tl_open: give version or at_least, not both", stat)
        else if (present(version)) then
            call report(c_open_version(world%handle, source, c_text(name), version, set%handle), stat)
        else if (present(at_least)) then
            call report(c_open_at_least(world%handle, source, c_text(name), max(at_least, 0_c_int64_t), &
                    set%handle), stat)
        else
            call report(c_open(world%handle, source, c_text(name), set%handle), stat)
        end if
    end subroutine

    recursive subroutine tl_set_info(set, version, count, stat)
        type(tl_set), intent(in) :: set
        integer(c_int64_t), intent(out), optional :: version
        integer, intent(out), optional :: count
        integer(c_int), intent(out), optional :: stat
        integer(c_int64_t) :: its_version
        integer(c_size_t) :: its_count
        its_version = 0
        its_count = 0
        call report(c_set_info(set%handle, its_version, its_count), stat)
        if (present(version)) version = its_version
        if (present(count)) count = int(its_count)
    end subroutine

    recursive subroutine tl_set_entry(set, index, name, envelope, stat)
        type(tl_set), intent(in) :: set
        integer, intent(in) :: index
        character(:), allocatable, intent(out) :: name
        type(tl_envelope), intent(out), optional :: envelope
        integer(c_int), intent(out), optional :: stat
        type(c_ptr) :: text
        integer :: count
        integer(c_int) :: status
        text = c_null_ptr
        call tl_set_info(set, count=count, stat=status)
        if (status == TL_OK .and. (index < 1 .or. index > count)) then
            status = c_refuse("tl_set_entry: index must be from 1 to " // trim(decimal(count)) // ", but is " &
                    // c_text(decimal(index)))
        end if
        if (status == TL_OK) status = c_set_entry(set%handle, int(index - 1, c_size_t), text, envelope)
        call copy_text(text, name)
        call report(status, stat)
    end subroutine

    recursive subroutine tl_fetch_tensor(set, name, tensor, stat)
        type(tl_set), intent(in) :: set
        character(*, c_char), intent(in) :: name
        type(tl_tensor), intent(out) :: tensor
        integer(c_int), intent(out), optional :: stat
        call report(c_fetch_tensor(set%handle, c_text(name), c_null_ptr, tensor%handle), stat)
    end subroutine

    recursive subroutine tl_fetch_all(set, names, arrays, stat)
        type(tl_set), intent(in) :: set
        character(*), intent(in) :: names(:)
        type(tl_array), intent(in) :: arrays(:)
        integer(c_int), intent(out), optional :: stat
        character(kind=c_char), allocatable, target :: texts(:, :)
        type(c_ptr), allocatable :: list(:)
        integer(c_int) :: status
        call c_texts(names, texts, list)
        status = check_size("tl_fetch_all: arrays", size(arrays), size(names))
        if (status == TL_OK) status = c_fetch_all(set%handle, size(list, kind=c_size_t), list, arrays)
        call report(status, stat)
    end subroutine

    recursive subroutine tl_set_free(set, stat)
        type(tl_set), intent(inout) :: set
        integer(c_int), intent(out), optional :: stat
        call report(c_set_free(set%handle), stat)
        set = tl_set()
    end subroutine

    ! Groups

    recursive subroutine tl_group_split(group, color, key, part, stat)
        type(tl_group), intent(in) :: group
        integer(c_int), intent(in) :: color, key
        type(tl_group), intent(out) :: part
        integer(c_int), intent(out), optional :: stat
        call report(c_group_split(group%handle, color, key, part%handle), stat)
    end subroutine

    recursive subroutine tl_group_with_timeout(group, seconds, handle, stat)
        type(tl_group), intent(in) :: group
        real(c_double), intent(in) :: seconds
        type(tl_group), intent(out) :: handle
        integer(c_int), intent(out), optional :: stat
        call report(c_group_with_timeout(group%handle, seconds, handle%handle), stat)
    end subroutine

    recursive integer function tl_group_index(group, stat)
        type(tl_group), intent(in) :: group
        integer(c_int), intent(out), optional :: stat
        tl_group_index = reported(c_group_index(group%handle), stat)
    end function

    recursive integer function tl_group_size(group, stat)
        type(tl_group), intent(in) :: group
        integer(c_int), intent(out), optional :: stat
        tl_group_size = reported(c_group_size(group%handle), stat)
    end function

    recursive integer function tl_group_rank(group, index, stat)
        type(tl_group), intent(in) :: group
        integer(c_int), intent(in) :: index
        integer(c_int), intent(out), optional :: stat
        tl_group_rank = reported(c_group_rank(group%handle, index), stat)
    end function

    recursive subroutine tl_group_free(group, stat)
        type(tl_group), intent(inout) :: group
        integer(c_int), intent(out), optional :: stat
        call report(c_group_free(group%handle), stat)
        group = tl_group()
    end subroutine

    recursive subroutine tl_group_barrier(group, pending, stat)
        type(tl_group), intent(in) :: group
        type(tl_pending), intent(out), optional :: pending
        integer(c_int), intent(out), optional :: stat
        if (present(pending)) then
            call report(c_start_group_barrier(group%handle, pending%handle), stat)
        else
            call report(c_group_barrier(group%handle), stat)
        end if
    end subroutine

    ! Calls that take arrays, and are done with them when they return

    recursive subroutine blocking_send(world, to, name, array, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: to
        character(*), intent(in) :: name
        type(*), intent(in) :: array(..)
        integer(c_int), intent(out), optional :: stat
        call start_send(world, to, name, array, no_pending, stat)
    end subroutine

    recursive subroutine blocking_recv(world, source, name, into, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: source
        character(*), intent(in) :: name
        type(*), intent(inout) :: into(..)
        integer(c_int), intent(out), optional :: stat
        call start_recv(world, source, name, into, no_pending, stat)
    end subroutine

    recursive subroutine blocking_recv_prefix(world, source, name, into, envelope, stat)
        type(tl_world), intent(in) :: world
        integer(c_int), intent(in) :: source
        character(*), intent(in) :: name
        type(*), intent(inout) :: into(..)
        type(tl_envelope), intent(out), optional :: envelope
        integer(c_int), intent(out), optional :: stat
        call start_recv_prefix(world, source, name, into, envelope, no_pending, stat)
    end subroutine

    recursive subroutine blocking_recv_any(world, name, into, source, sources, fail_on_loss, stat)
        type(tl_world), intent(in) :: world
        character(*), intent(in) :: name
        type(*), intent(inout) :: into(..)
        integer(c_int), intent(out), optional :: source
        integer(c_int), intent(in), optional :: sources(:)
        logical(c_bool), intent(in), optional :: fail_on_loss
        integer(c_int), intent(out), optional :: stat
        call start_recv_any(world, name, into, source, sources, fail_on_loss, no_pending, stat)
    end subroutine

    recursive subroutine blocking_recv_any_prefix(world, name, into, envelope, sources, fail_on_loss, stat)
        type(tl_world), intent(in) :: world
        character(*), intent(in) :: name
        type(*), intent(inout) :: into(..)
        type(tl_envelope), intent(out), optional :: envelope
        integer(c_int), intent(in), optional :: sources(:)
        logical(c_bool), intent(in), optional :: fail_on_loss
        integer(c_int), intent(out), optional :: stat
        call start_recv_any_prefix(world, name, into, envelope, sources, fail_on_loss, no_pending, stat)
    end subroutine

    recursive subroutine tl_recv_any_tensor(world, name, tensor, source, sources, fail_on_loss, pending, stat)
        type(tl_world), intent(in) :: world
        character(*), intent(in) :: name
        type(tl_tensor), intent(out), optional :: tensor
        integer(c_int), intent(out), optional :: source
        integer(c_int), intent(in), optional :: sources(:)
        logical(c_bool), intent(in), optional :: fail_on_loss
        type(tl_pending), intent(out), optional :: pending
        integer(c_int), intent(out), optional :: stat
        call c_recv_any_tensor(world, name, tensor, source, sources, fail_on_loss, pending, stat)
    end subroutine

    recursive subroutine tl_wait_probe_any(world, name, envelope, sources, fail_on_loss, stat)
        type(tl_world), intent(in) :: world
        character(*), intent(in) :: name
        type(tl_envelope), intent(out), optional :: envelope
        integer(c_int), intent(in), optional :: sources(:)
        logical(c_bool), intent(in), optional :: fail_on_loss
        integer(c_int), intent(out), optional :: stat
        call c_wait_probe_any(world, name, envelope, sources, fail_on_loss, stat)
    end subroutine

    ! To read a part, give `indexes` along dimension `dim`, or the `first` of as many as `into` has room for.
    ! `dim` is the last dimension unless it is given.
    recursive subroutine tl_fetch(set, name, into, dim, first, indexes, stat)
        type(tl_set), intent(in) :: set
        character(*), intent(in) :: name
        type(*), intent(inout) :: into(..)
        integer(c_int), intent(in), optional :: dim, first, indexes(:)
        integer(c_int), intent(out), optional :: stat
        call c_fetch_array(set, name, into, dim, first, indexes, stat)
    end subroutine

    ! The group is of every rank unless `ranks` is given.
    recursive subroutine tl_group_new(world, name, group, ranks, stat)
        type(tl_world), intent(in) :: world
        character(*), intent(in) :: name
        type(tl_group), intent(out) :: group
        integer(c_int), intent(in), optional :: ranks(:)
        integer(c_int), intent(out), optional :: stat
        call c_group_new(world, name, group, ranks, stat)
    end subroutine

    recursive subroutine blocking_all_reduce(group, input, output, op, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(*), intent(inout) :: output(..)
        integer(c_int), intent(in) :: op
        integer(c_int), intent(out), optional :: stat
        call start_all_reduce(group, input, output, op, no_pending, stat)
    end subroutine

    recursive subroutine blocking_reduce(group, input, output, op, root, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(*), intent(inout), optional :: output(..)
        integer(c_int), intent(in) :: op, root
        integer(c_int), intent(out), optional :: stat
        call start_reduce(group, input, output, op, root, no_pending, stat)
    end subroutine

    recursive subroutine blocking_scan(group, input, output, op, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(*), intent(inout) :: output(..)
        integer(c_int), intent(in) :: op
        integer(c_int), intent(out), optional :: stat
        call start_scan(group, input, output, op, no_pending, stat)
    end subroutine

    recursive subroutine blocking_exclusive_scan(group, input, output, op, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(*), intent(inout) :: output(..)
        integer(c_int), intent(in) :: op
        integer(c_int), intent(out), optional :: stat
        call start_exclusive_scan(group, input, output, op, no_pending, stat)
    end subroutine

    recursive subroutine blocking_all_reduce_loc(group, input, output, found_at, op, locations, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(*), intent(inout) :: output(..), found_at(..)
        integer(c_int), intent(in) :: op
        type(*), intent(in), optional :: locations(..)
        integer(c_int), intent(out), optional :: stat
        call start_all_reduce_loc(group, input, output, found_at, op, locations, no_pending, stat)
    end subroutine

    recursive subroutine blocking_broadcast(group, array, root, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(inout) :: array(..)
        integer(c_int), intent(in) :: root
        integer(c_int), intent(out), optional :: stat
        call start_broadcast(group, array, root, no_pending, stat)
    end subroutine

    recursive subroutine blocking_all_gather(group, input, output, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(*), intent(inout) :: output(..)
        integer(c_int), intent(out), optional :: stat
        call start_all_gather(group, input, output, no_pending, stat)
    end subroutine

    recursive subroutine blocking_gather(group, input, output, root, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(*), intent(inout), optional :: output(..)
        integer(c_int), intent(in) :: root
        integer(c_int), intent(out), optional :: stat
        call start_gather(group, input, output, root, no_pending, stat)
    end subroutine

    recursive subroutine blocking_scatter(group, input, output, root, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in), optional :: input(..)
        type(*), intent(inout) :: output(..)
        integer(c_int), intent(in) :: root
        integer(c_int), intent(out), optional :: stat
        call start_scatter(group, input, output, root, no_pending, stat)
    end subroutine

    recursive subroutine blocking_reduce_scatter(group, input, output, op, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(*), intent(inout) :: output(..)
        integer(c_int), intent(in) :: op
        integer(c_int), intent(out), optional :: stat
        call start_reduce_scatter(group, input, output, op, no_pending, stat)
    end subroutine

    recursive subroutine blocking_all_to_all(group, input, output, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(*), intent(inout) :: output(..)
        integer(c_int), intent(out), optional :: stat
        call start_all_to_all(group, input, output, no_pending, stat)
    end subroutine

    recursive subroutine blocking_all_gatherv(group, input, tensor, received, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        type(tl_tensor), intent(out), optional :: tensor
        integer(c_int64_t), intent(inout), optional :: received(:)
        integer(c_int), intent(out), optional :: stat
        call start_all_gatherv(group, input, tensor, received, no_pending, stat)
    end subroutine

    recursive subroutine blocking_gatherv(group, input, root, tensor, received, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        integer(c_int), intent(in) :: root
        type(tl_tensor), intent(out), optional :: tensor
        integer(c_int64_t), intent(inout), optional :: received(:)
        integer(c_int), intent(out), optional :: stat
        call start_gatherv(group, input, root, tensor, received, no_pending, stat)
    end subroutine

    recursive subroutine blocking_scatterv(group, input, counts, output, root, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in), optional :: input(..)
        integer(c_int64_t), intent(in), optional :: counts(:)
        type(*), intent(inout) :: output(..)
        integer(c_int), intent(in) :: root
        integer(c_int), intent(out), optional :: stat
        call start_scatterv(group, input, counts, output, root, no_pending, stat)
    end subroutine

    recursive subroutine blocking_reduce_scatterv(group, input, counts, output, op, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        integer(c_int64_t), intent(in) :: counts(:)
        type(*), intent(inout) :: output(..)
        integer(c_int), intent(in) :: op
        integer(c_int), intent(out), optional :: stat
        call start_reduce_scatterv(group, input, counts, output, op, no_pending, stat)
    end subroutine

    recursive subroutine blocking_all_to_allv(group, input, counts, tensor, received, stat)
        type(tl_group), intent(in) :: group
        type(*), intent(in) :: input(..)
        integer(c_int64_t), intent(in) :: counts(:)
        type(tl_tensor), intent(out), optional :: tensor
        integer(c_int64_t), intent(inout), optional :: received(:)
        integer(c_int), intent(out), optional :: stat
        call start_all_to_allv(group, input, counts, tensor, received, no_pending, stat)
    end subroutine

    recursive subroutine pointer_float32(tensor, array, lower, stat)
        type(tl_tensor), intent(in) :: tensor
        real(c_float), pointer, intent(out) :: array(..)
        integer(c_int), intent(in), optional :: lower(:)
        integer(c_int), intent(out), optional :: stat
        call c_pointer_float32(tensor, array, lower, stat)
    end subroutine

    recursive subroutine pointer_float64(tensor, array, lower, stat)
        type(tl_tensor), intent(in) :: tensor
        real(c_double), pointer, intent(out) :: array(..)
        integer(c_int), intent(in), optional :: lower(:)
        integer(c_int), intent(out), optional :: stat
        call c_pointer_float64(tensor, array, lower, stat)
    end subroutine

    recursive subroutine pointer_int8(tensor, array, lower, stat)
        type(tl_tensor), intent(in) :: tensor
        integer(c_int8_t), pointer, intent(out) :: array(..)
        integer(c_int), intent(in), optional :: lower(:)
        integer(c_int), intent(out), optional :: stat
        call c_pointer_int8(tensor, array, lower, stat)
    end subroutine

    recursive subroutine pointer_int16(tensor, array, lower, stat)
        type(tl_tensor), intent(in) :: tensor
        integer(c_int16_t), pointer, intent(out) :: array(..)
        integer(c_int), intent(in), optional :: lower(:)
        integer(c_int), intent(out), optional :: stat
        call c_pointer_int16(tensor, array, lower, stat)
    end subroutine

    recursive subroutine pointer_int32(tensor, array, lower, stat)
        type(tl_tensor), intent(in) :: tensor
        integer(c_int32_t), pointer, intent(out) :: array(..)
        integer(c_int), intent(in), optional :: lower(:)
        integer(c_int), intent(out), optional :: stat
        call c_pointer_int32(tensor, array, lower, stat)
    end subroutine

    recursive subroutine pointer_int64(tensor, array, lower, stat)
        type(tl_tensor), intent(in) :: tensor
        integer(c_int64_t), pointer, intent(out) :: array(..)
        integer(c_int), intent(in), optional :: lower(:)
        integer(c_int), intent(out), optional :: stat
        call c_pointer_int64(tensor, array, lower, stat)
    end subroutine

    recursive subroutine pointer_complex64(tensor, array, lower, stat)
        type(tl_tensor), intent(in) :: tensor
        complex(c_float_complex), pointer, intent(out) :: array(..)
        integer(c_int), intent(in), optional :: lower(:)
        integer(c_int), intent(out), optional :: stat
        call c_pointer_complex64(tensor, array, lower, stat)
    end subroutine

    recursive subroutine pointer_complex128(tensor, array, lower, stat)
        type(tl_tensor), intent(in) :: tensor
        complex(c_double_complex), pointer, intent(out) :: array(..)
        integer(c_int), intent(in), optional :: lower(:)
        integer(c_int), intent(out), optional :: stat
        call c_pointer_complex128(tensor, array, lower, stat)
    end subroutine

    recursive subroutine pointer_bool(tensor, array, lower, stat)
        type(tl_tensor), intent(in) :: tensor
        logical(c_bool), pointer, intent(out) :: array(..)
        integer(c_int), intent(in), optional :: lower(:)
        integer(c_int), intent(out), optional :: stat
        call c_pointer_bool(tensor, array, lower, stat)
    end subroutine

end module
