cmake_minimum_required(VERSION 3.16)
project(halo LANGUAGES Fortran)

# MPI comes first, so that tensorlane's package can offer its MPI module.
find_package(MPI REQUIRED COMPONENTS Fortran)
find_package(tensorlane REQUIRED)

add_executable(halo halo.f90)
target_link_libraries(halo PRIVATE MPI::MPI_Fortran tensorlane::fortran tensorlane::fortran_mpi)
