// What the C++ header lets a program compile. These are checked in C++17 and in C++20.

#include <deque>
#include <list>
#include <string_view>

#include <tensorlane.hpp>

using namespace tensorlane;

// Whether a value can be read by a call, read after it has returned, and written.
template <class T> constexpr bool allows(bool read, bool read_later, bool write) {
    return std::is_convertible_v<T, Array> == read && std::is_convertible_v<T, LastingArray> == read_later &&
           std::is_convertible_v<T, MutableArray> == write;
}

template <class T> constexpr bool owns_elements() {
    return allows<T &>(true, true, true) && allows<const T &>(true, true, false) && allows<T>(true, false, false) &&
           allows<const T>(true, false, false);
}

template <class T> constexpr bool is_refused() {
    return allows<T &>(false, false, false) && allows<T>(false, false, false);
}

struct Particle {
    double mass;
    int cell;
};

enum class Phase : short { Solid, Liquid };

static_assert(owns_elements<double>() && owns_elements<Particle>() && owns_elements<Phase>());
static_assert(owns_elements<std::complex<float>>() && owns_elements<Tensor>() && owns_elements<std::string>());
static_assert(owns_elements<std::vector<int>>() && owns_elements<std::vector<Particle>>());
static_assert(owns_elements<std::array<float, 3>>() && owns_elements<std::vector<std::array<float, 3>>>());
static_assert(allows<int (&)[2][3]>(true, true, true) && allows<const int (&)[2][3]>(true, true, false));
static_assert(allows<std::string_view>(true, true, false));
static_assert(allows<decltype(strided(std::declval<int *>(), 1, 1))>(true, true, true));
static_assert(allows<decltype(matrix(std::declval<const int *>(), 1, 1))>(true, true, false));
static_assert(allows<Array &>(true, false, false) && allows<tl_array>(true, true, true));

static_assert(is_refused<double *>() && is_refused<long double>() && is_refused<std::nullptr_t>());
static_assert(is_refused<std::vector<bool>>() && is_refused<std::list<int>>() && is_refused<std::deque<int>>());
static_assert(is_refused<std::vector<int *>>() && is_refused<std::vector<std::string>>());
static_assert(is_refused<std::vector<std::string_view>>() && is_refused<std::vector<std::vector<int>>>());

#if __cplusplus >= 202002L
static_assert(allows<std::span<int>>(true, true, true) && allows<const std::span<int, 3> &>(true, true, true));
static_assert(allows<std::span<const int> &>(true, true, false) && allows<std::span<const int>>(true, true, false));
static_assert(is_refused<std::vector<std::span<int>>>());
#endif

static_assert(dtype_of<bool> == TL_BOOL && dtype_of<char> == TL_UINT8 && dtype_of<std::byte> == TL_UINT8);
static_assert(dtype_of<signed char> == TL_INT8 && dtype_of<Phase> == TL_INT16 && dtype_of<unsigned> == TL_UINT32);
static_assert(dtype_of<long long> == TL_INT64 && dtype_of<std::uint64_t> == TL_UINT64);
static_assert(dtype_of<std::uint16_t> == TL_UINT16 && dtype_of<int> == TL_INT32 && dtype_of<float> == TL_FLOAT32);
static_assert(dtype_of<std::complex<double>> == TL_COMPLEX128 && dtype_of<Particle> == TL_RECORD);

template <class... Handles> constexpr bool are_move_only() {
    return ((!std::is_copy_constructible_v<Handles> && !std::is_copy_assignable_v<Handles> &&
             std::is_nothrow_move_constructible_v<Handles> && std::is_nothrow_move_assignable_v<Handles> &&
             std::is_nothrow_destructible_v<Handles>) &&
            ...);
}

static_assert(are_move_only<World, Group, Tensor, Pending, PublishedSet, Registration, Cancel>());

// These templates are compiled only where they are used.
void instantiate(std::vector<Pending> &pendings, std::vector<Particle> &particles) {
    World world = World::join_with_all_gather(0, 1, [](const void *, void *, std::size_t) {});
    world = World::join_with_broadcast(0, 1, [](void *, std::size_t) {});
    world.send(0, "x", world.zeros<Particle>({2}).data<Particle>()[0]);
    world.start_recv(0, "x", particles).on_completion([](const Error *, Completion) {});
    pendings[wait_any(pendings)].wait();
    wait_all(pendings);
}
