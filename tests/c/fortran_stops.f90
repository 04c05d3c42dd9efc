! Makes the wrong call that its argument names, with no `stat`.
program stops
    use tensorlane
    implicit none
    type(tl_world) :: world, none
    type(tl_tensor) :: tensor
    integer, pointer :: elements(:)
    character(20) :: mistake

    call get_command_argument(1, mistake)
    call tl_join(world)
    select case (mistake)
    case ("send")
        call tl_send(world, 7, "x", 1)
    case ("barrier")
        call tl_barrier(none)
    case ("size")
        print *, tl_size(none)
    case ("pointer")
        call tl_tensor_pointer(tensor, elements)
    end select
    print "(a)", "went on"
end program
