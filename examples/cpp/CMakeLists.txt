cmake_minimum_required(VERSION 3.16)
project(halo LANGUAGES CXX)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
find_package(tensorlane 0.1 REQUIRED)

add_executable(halo halo.cc)
target_compile_features(halo PRIVATE cxx_std_20)
target_link_libraries(halo PRIVATE MPI::MPI_CXX tensorlane::tensorlane)
