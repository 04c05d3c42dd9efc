! Sections that gfortran passes wrongly to a C function, but rightly to a Fortran procedure such as a blocking call.
program components
    use, intrinsic :: iso_fortran_env
    use checks
    use tensorlane
    implicit none

    type :: particle
        integer :: id = 0
        integer :: cell = 0
        integer :: owner = 0
    end type

    type, extends(particle) :: ion
        integer :: charge = 0
    end type

    type :: mesh
        type(particle), allocatable :: particles(:)
        integer, pointer :: cells(:) => null()
    end type

    type(tl_world) :: world
    type(tl_group) :: group
    type(ion) :: ions(4)

    call tl_join(world)
    call tl_group_new(world, "all", group)
    call of_an_allocatable_component()
    call of_an_allocatable_array()
    call of_a_pointer()
    call of_an_associate_name()
    call of_a_polymorphic_array(ions)
    call as_lists()
    call started_with_a_subscript()
    call tl_group_free(group)
    call tl_close(world)
    print "(a)", "passed"

contains

    ! Their ids count from 1, and their cells from 11.
    function numbered(count)
        integer, intent(in) :: count
        type(particle) :: numbered(count)
        integer :: i
        numbered = [(particle(i, 10 + i, -1), i = 1, count)]
    end function

    subroutine check_sent(expected, what)
        integer, intent(in) :: expected(:)
        character(*), intent(in) :: what
        type(tl_tensor) :: tensor
        call tl_recv_tensor(world, 0, "x", tensor)
        call check_tensor(tensor, expected, what)
    end subroutine

    ! Only the cells may have changed.
    subroutine check_cells(particles, cells, what)
        type(particle), intent(in) :: particles(:)
        integer, intent(in) :: cells(:)
        character(*), intent(in) :: what
        call check(all(particles%cell == cells), what)
        call check(all(particles%id == iota(size(cells)) .and. particles%owner == -1), what // ": other components")
    end subroutine

    subroutine of_an_allocatable_component()
        type(mesh) :: m
        type(tl_set) :: set
        type(tl_tensor) :: tensor
        integer, target :: published(4)
        m%particles = numbered(4)
        call tl_send(world, 0, "x", m%particles%cell)
        call check_sent(10 + iota(4), "a send")
        call tl_send(world, 0, "x", 20 + iota(4))
        call tl_recv(world, 0, "x", m%particles%cell)
        call check_cells(m%particles, 20 + iota(4), "a receive")
        call tl_send(world, 0, "x", [7, 8])
        call tl_recv_any_prefix(world, "x", m%particles%cell)
        call check_cells(m%particles, [7, 8, 23, 24], "a prefix")

        call tl_all_reduce(group, m%particles%id, m%particles%cell, TL_SUM)
        call check_cells(m%particles, iota(4), "an all-reduce")
        call tl_all_gatherv(group, m%particles%cell, tensor)
        call check_tensor(tensor, iota(4), "an all-gather")
        ! The first member's result is the operation's identity, which the input's copy must not overwrite.
        call tl_exclusive_scan(group, m%particles%cell, m%particles%cell, TL_SUM)
        call check_cells(m%particles, [0, 0, 0, 0], "a scan in place")

        published = 30 + iota(4)
        call tl_publish(world, "set", 1_int64, ["cells"], [tl_array_of(published)])
        call tl_open(world, 0, "set", set)
        call tl_fetch(set, "cells", m%particles%cell)
        call check_cells(m%particles, published, "a fetch")
        call tl_set_free(set)
    end subroutine

    ! Given to a C function, each of these would move the array's own address to the component.
    subroutine of_an_allocatable_array()
        type(particle), allocatable :: p(:)
        p = numbered(4)
        call tl_send(world, 0, "x", p%id)
        call tl_recv(world, 0, "x", p%cell)
        call tl_all_reduce(group, p%cell, p%cell, TL_SUM)
        call check_cells(p, iota(4), "an allocatable array")
        deallocate (p)
    end subroutine

    ! gfortran gets these right only where it has seen the pointer's assignment.
    subroutine of_a_pointer()
        type(particle), target :: p(4)
        type(mesh) :: m
        integer, pointer :: cells(:)
        p = numbered(4)
        cells => p%cell
        m%cells => p%cell
        call tl_send(world, 0, "x", cells(2:))
        call check_sent([12, 13, 14], "a send from a pointer")
        call tl_send(world, 0, "x", [5, 6])
        call tl_recv(world, 0, "x", m%cells(3:))
        call check_cells(p, [11, 12, 5, 6], "a receive into a pointer component")
    end subroutine

    subroutine of_an_associate_name()
        type(particle), target :: p(4)
        p = numbered(4)
        associate (cells => p%cell)
            call tl_send(world, 0, "x", cells(3:))
            call tl_recv(world, 0, "x", cells(2:3))
        end associate
        call check_cells(p, [11, 13, 14, 14], "an associate name")
    end subroutine

    subroutine of_a_polymorphic_array(a)
        class(particle), intent(inout) :: a(:)
        type(particle) :: plain(4)
        a%id = iota(4)
        a%cell = 10 + iota(4)
        a%owner = -1
        call tl_send(world, 0, "x", a(3:)%cell)
        call tl_recv(world, 0, "x", a(:2)%cell)
        call tl_send(world, 0, "x", a%cell)
        call check_sent([13, 14, 13, 14], "a component of a polymorphic array")
        select type (a)
        type is (ion)
            call tl_send(world, 0, "x", -iota(4))
            call tl_recv(world, 0, "x", a%charge)
            call check(all([a(1)%charge, a(4)%charge] == [-1, -4]), "a component within select type")
        end select
        call tl_send(world, 0, "x", a)
        call tl_recv(world, 0, "x", plain)
        call check_cells(plain, [13, 14, 13, 14], "a polymorphic array travels as its declared type")
    end subroutine

    subroutine as_lists()
        type(mesh) :: m
        type(tl_group) :: listed
        type(tl_tensor) :: tensor
        integer, pointer :: u(:)
        integer :: source, got
        m%particles = [particle(9, 5, 0)]
        call tl_group_new(world, "listed", listed, m%particles%owner)
        call check(tl_group_rank(listed, 0) == 0, "a group's ranks")
        call tl_group_free(listed)
        call tl_send(world, 0, "x", 3)
        call tl_wait_probe_any(world, "x", sources=m%particles%owner)
        call tl_recv_any(world, "x", got, source, m%particles%owner)
        call check(got == 3 .and. source == 0, "a receive's sources")
        call tl_zeros(world, TL_INT32, [2], tensor)
        call tl_tensor_pointer(tensor, u, m%particles%cell)
        call check(lbound(u, 1) == 5, "lower bounds")
        call tl_tensor_free(tensor)
    end subroutine

    ! The forms that docs/c.md gives for a started call.
    subroutine started_with_a_subscript()
        type(mesh), target, asynchronous :: m
        type(particle), allocatable, target, asynchronous :: p(:)
        complex, allocatable, target, asynchronous :: z(:)
        type(tl_pending) :: pendings(3)
        m%particles = numbered(4)
        p = numbered(4)
        z = cmplx(iota(4), 0)
        call tl_recv(world, 0, "x", m%particles(:)%cell, pendings(1))
        call tl_recv(world, 0, "x", p(:)%cell, pendings(2))
        call tl_recv(world, 0, "x", z(:)%im, pendings(3))
        call tl_send(world, 0, "x", -iota(4))
        call tl_send(world, 0, "x", 2 * iota(4))
        call tl_send(world, 0, "x", real(3 * iota(4)))
        call tl_wait_all(pendings)
        call check_cells(m%particles, -iota(4), "a started receive into an allocatable component")
        call check_cells(p, 2 * iota(4), "a started receive into an allocatable array")
        call check(all(nint(real(z)) == iota(4) .and. nint(aimag(z)) == 3 * iota(4)), "imaginary parts")
    end subroutine

end program
