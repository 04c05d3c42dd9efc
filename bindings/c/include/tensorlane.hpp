// tensorlane's C++ API, for C++17 and later. It adds ownership, exceptions and typed arrays to tensorlane.h, which
// has each call's contract.
//
// A call that fails throws an Error. No destructor throws. Each handle is move-only, is false when it is empty, and
// gives its C handle with get() and release().

#ifndef TENSORLANE_HPP
#define TENSORLANE_HPP

#include <array>
#include <chrono>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <iterator>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#if __cplusplus >= 202002L
#include <span>
#endif

#include "tensorlane.h"

namespace tensorlane {

class Tensor;

using Seconds = std::chrono::duration<double>;
using Shape = std::vector<std::int64_t>;
// A number of rows for each member of a group.
using Counts = std::vector<std::int64_t>;

class Error : public std::runtime_error {
public:
    Error(tl_status status, const std::string &what, int rank = -1)
        : std::runtime_error(what), status_(status), rank_(rank) {}

    tl_status status() const noexcept { return status_; }
    // The rank whose death, silence or failure was the cause, or -1.
    int rank() const noexcept { return rank_; }

private:
    tl_status status_;
    int rank_;
};

// Throws if a call of the C API has failed.
inline void check(tl_status status) {
    if (status != TL_OK) {
        throw Error(status, tl_error_message(), tl_error_rank());
    }
}

// The dtype of an element type, or 0 if it has none. Specialise it for a type of your own, such as a 16-bit float.
template <class T>
inline constexpr tl_dtype dtype_of = [] {
    if constexpr (std::is_enum_v<T>) {
        return dtype_of<std::underlying_type_t<T>>;
    } else if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) {
        constexpr tl_dtype with_sign[] = {TL_INT8, TL_INT16, TL_INT32, 0, TL_INT64};
        constexpr tl_dtype without_sign[] = {TL_UINT8, TL_UINT16, TL_UINT32, 0, TL_UINT64};
        return (std::is_signed_v<T> ? with_sign : without_sign)[sizeof(T) / 2];
    } else {
        return std::is_class_v<T> && std::is_trivially_copyable_v<T> ? TL_RECORD : 0;
    }
}();
template <> inline constexpr tl_dtype dtype_of<bool> = TL_BOOL;
// Its sign depends on the platform, and its dtype must not.
template <> inline constexpr tl_dtype dtype_of<char> = TL_UINT8;
template <> inline constexpr tl_dtype dtype_of<float> = TL_FLOAT32;
template <> inline constexpr tl_dtype dtype_of<double> = TL_FLOAT64;
template <> inline constexpr tl_dtype dtype_of<std::complex<float>> = TL_COMPLEX64;
template <> inline constexpr tl_dtype dtype_of<std::complex<double>> = TL_COMPLEX128;

namespace detail {

template <class T, class = void> inline constexpr bool is_range = false;
template <class T> inline constexpr bool is_range<T, std::void_t<decltype(std::begin(std::declval<T &>()))>> = true;

template <class T> using DataOf = decltype(std::data(std::declval<T &>()));

#if __cplusplus >= 202002L
template <class T>
inline constexpr bool is_contiguous = requires(T &range) {
    { std::begin(range) } -> std::contiguous_iterator;
    std::data(range);
    std::size(range);
};
#else
template <class T, class = void> inline constexpr bool is_contiguous = false;
template <class T>
inline constexpr bool is_contiguous<T, std::void_t<DataOf<T>, decltype(std::size(std::declval<T &>()))>> = is_range<T>;
#endif

// Whether a range's elements are elsewhere, as a span's are. Its own constness then does not reach them.
template <class T, class = void> inline constexpr bool is_view = false;
template <class T>
inline constexpr bool is_view<T, std::void_t<DataOf<const T>>> = std::is_same_v<DataOf<T>, DataOf<const T>>;

inline void add_axis(tl_array &array, std::size_t length, std::int64_t stride) {
    // The library refuses an array with too many axes.
    if (array.ndim < TL_MAX_DIMS) {
        array.shape[array.ndim] = static_cast<std::int64_t>(length);
        array.strides[array.ndim] = stride;
    }
    array.ndim++;
}

// An element's dtype, and the axes within it. A range is no record, since its bytes may be only pointers.
template <class T> struct Element {
    static constexpr tl_dtype dtype = is_range<T> ? 0 : dtype_of<T>;
    static void add_axes(tl_array &array) {
        if (dtype == TL_RECORD) {
            add_axis(array, sizeof(T), 1);
        }
    }
};
template <class T, std::size_t N> struct Element<T[N]> {
    static constexpr tl_dtype dtype = Element<std::remove_cv_t<T>>::dtype;
    static void add_axes(tl_array &array) {
        add_axis(array, N, sizeof(T));
        Element<std::remove_cv_t<T>>::add_axes(array);
    }
};
template <class T, std::size_t N> struct Element<std::array<T, N>> : Element<T[N]> {};

// Each of `axes` is a length and a step in elements.
template <class T> tl_array describe(T *data, std::initializer_list<std::array<std::int64_t, 2>> axes) {
    using Of = Element<std::remove_cv_t<T>>;
    static_assert(Of::dtype != 0, "an element must be a number, a trivially copyable struct or an array of those");
    tl_array array{};
    array.data = const_cast<void *>(static_cast<const void *>(data));
    array.dtype = Of::dtype;
    for (auto [length, step] : axes) {
        add_axis(array, static_cast<std::size_t>(length), step * static_cast<std::int64_t>(sizeof(T)));
    }
    Of::add_axes(array);
    return array;
}

// What a call may do with some elements. Each allows what those before it do.
enum class Access { None, ReadNow, ReadLater, Write };

template <Access> class ArrayWith;
template <class T> inline constexpr Access access_of_array = Access::None;
template <Access A> inline constexpr Access access_of_array<ArrayWith<A>> = A;
template <> inline constexpr Access access_of_array<tl_array> = Access::Write;

template <class T> constexpr Access access_to(bool lasts) {
    return !lasts ? Access::ReadNow : std::is_const_v<T> ? Access::ReadLater : Access::Write;
}

// `Given` is as a forwarding reference deduces it.
template <class Given> constexpr Access access_of() {
    using T = std::remove_reference_t<Given>;
    using Plain = std::remove_cv_t<T>;
    constexpr bool is_lvalue = std::is_lvalue_reference_v<Given>;
    if constexpr (access_of_array<Plain> != Access::None) {
        return access_of_array<Plain>;
    } else if constexpr (std::is_same_v<Plain, Tensor>) {
        return access_to<T>(is_lvalue);
    } else if constexpr (is_contiguous<T>) {
        using Item = std::remove_pointer_t<DataOf<T>>;
        return Element<std::remove_cv_t<Item>>::dtype ? access_to<Item>(is_lvalue || is_view<Plain>) : Access::None;
    } else {
        return Element<Plain>::dtype ? access_to<T>(is_lvalue) : Access::None;
    }
}

template <Access A> class ArrayWith {
public:
    // No array, for an argument that this member of a group need not give.
    ArrayWith() = default;

    template <class Given, std::enable_if_t<(access_of<Given>() >= A), int> = 0>
    ArrayWith(Given &&given) : array_(described(given)) {}

    const tl_array *get() const noexcept { return array_ ? &*array_ : nullptr; }

private:
    template <Access> friend class ArrayWith;

    template <class T> static std::optional<tl_array> described(T &given) {
        using Plain = std::remove_cv_t<T>;
        if constexpr (std::is_same_v<Plain, tl_array>) {
            return given;
        } else if constexpr (access_of_array<Plain> != Access::None) {
            return given.array_;
        } else if constexpr (std::is_same_v<Plain, Tensor>) {
            return given.array();
        } else if constexpr (is_contiguous<T>) {
            return describe(std::data(given), {{static_cast<std::int64_t>(std::size(given)), 1}});
        } else {
            return describe(std::addressof(given), {});
        }
    }

    std::optional<tl_array> array_;
};

template <class T, tl_status (*Free)(T *)> class Handle {
public:
    Handle() = default;
    // Takes ownership of a C handle.
    explicit Handle(T *handle) noexcept : handle_(handle) {}
    Handle(Handle &&other) noexcept : handle_(other.release()) {}
    Handle &operator=(Handle &&other) noexcept {
        Handle old(std::exchange(handle_, other.release()));
        return *this;
    }
    ~Handle() {
        if (handle_) {
            Free(handle_);
        }
    }

    T *get() const noexcept { return handle_; }
    T *release() noexcept { return std::exchange(handle_, nullptr); }
    explicit operator bool() const noexcept { return handle_ != nullptr; }

    using Raw = T;

protected:
    T *handle_ = nullptr;
};

// Calls a C function whose last argument is the place for its result.
template <class T, class Function, class... Arguments> T result_of(Function function, Arguments... arguments) {
    T result{};
    check(function(arguments..., &result));
    return result;
}

// The same for one that makes a handle.
template <class H, class Function, class... Arguments> H make(Function function, Arguments... arguments) {
    return H(result_of<typename H::Raw *>(function, arguments...));
}

inline int natural(int number) {
    check(number < 0 ? TL_INVALID_ARGUMENT : TL_OK);
    return number;
}

// An empty vector's data may be NULL, which to the C API means "all".
template <class T> const T *first_of(const std::vector<T> &list) {
    static const T none{};
    return list.empty() ? &none : list.data();
}

// A destructor cannot throw, and the program may be about to free memory that is still being read.
inline tl_status deregister_or_warn(tl_registration *registration) {
    tl_status status = tl_deregister(registration);
    if (status != TL_OK) {
        std::fprintf(stderr, "tensorlane: warning: %s\n", tl_error_message());
    }
    return status;
}

}  // namespace detail

// Describes elements that a call reads before it returns. It converts from a number, a trivially copyable struct, a
// contiguous range of those, a Tensor or a tl_array. An element that is a C array or a std::array adds an axis.
using Array = detail::ArrayWith<detail::Access::ReadNow>;
// The same for elements that are read after the call returns, so they cannot be a temporary's.
using LastingArray = detail::ArrayWith<detail::Access::ReadLater>;
// The same for a destination, whose elements cannot be const either.
using MutableArray = detail::ArrayWith<detail::Access::Write>;

template <class T> using ArrayOf = std::conditional_t<std::is_const_v<T>, LastingArray, MutableArray>;

// `count` elements that are `step` apart, such as a column of a matrix. A `step` of 0 counts as 1.
template <class T> ArrayOf<T> strided(T *first, std::int64_t count, std::int64_t step = 1) {
    return detail::describe(first, {{count, step ? step : 1}});
}

// A row-major matrix, or a block of one whose rows start `leading` elements apart. 0 stands for `columns`.
template <class T> ArrayOf<T> matrix(T *first, std::int64_t rows, std::int64_t columns, std::int64_t leading = 0) {
    return detail::describe(first, {{rows, leading ? leading : columns}, {columns, 1}});
}

// A string that is borrowed for one call.
class Name {
public:
    Name(const char *text) noexcept : text_(text) {}
    Name(const std::string &text) : text_(text.c_str()) {
        if (text.find('\0') != std::string::npos) {
            throw Error(TL_INVALID_ARGUMENT, "name has a NUL character");
        }
    }

    const char *get() const noexcept { return text_; }

private:
    const char *text_;
};

// An array in registered memory.
class Tensor : public detail::Handle<tl_tensor, tl_tensor_free> {
public:
    using Handle::Handle;

    tl_array array() const { return detail::result_of<tl_array>(tl_tensor_array, get()); }
    tl_dtype dtype() const { return array().dtype; }
    Shape shape() const {
        tl_array whole = array();
        return Shape(whole.shape, whole.shape + whole.ndim);
    }
    std::size_t nbytes() const {
        tl_array whole = array();
        std::size_t bytes = tl_dtype_size(whole.dtype);
        for (int axis = 0; axis < whole.ndim; axis++) {
            bytes *= static_cast<std::size_t>(whole.shape[axis]);
        }
        return bytes;
    }

    // The elements, in row-major order. It throws unless they are of this type.
    template <class T> T *data() { return static_cast<T *>(elements<T>()); }
    template <class T> const T *data() const { return static_cast<const T *>(elements<T>()); }

#if __cplusplus >= 202002L
    template <class T> std::span<T> span() & { return {data<T>(), nbytes() / sizeof(T)}; }
    template <class T> std::span<const T> span() const & { return {data<T>(), nbytes() / sizeof(T)}; }
    template <class T> void span() && = delete;
#endif

private:
    template <class T> void *elements() const {
        tl_array whole = array();
        tl_array one = detail::describe(static_cast<T *>(nullptr), {});
        if (whole.dtype != one.dtype) {
            throw Error(TL_INVALID_ARGUMENT, "the tensor has the dtype " + std::to_string(whole.dtype) +
                                                 ", but T has " + std::to_string(one.dtype));
        }
        for (int axis = 1; axis <= one.ndim; axis++) {
            if (axis > whole.ndim || whole.shape[whole.ndim - axis] != one.shape[one.ndim - axis]) {
                throw Error(TL_INVALID_ARGUMENT, "the tensor's last axes do not have the size of T");
            }
        }
        return whole.data;
    }
};

// What was received, or is waiting.
class Envelope {
public:
    explicit Envelope(const tl_envelope &envelope) noexcept : envelope_(envelope) {}

    // The sender, or -1 if the call was not a receive or a probe.
    int source() const noexcept { return envelope_.source; }
    tl_dtype dtype() const noexcept { return envelope_.dtype; }
    Shape shape() const { return Shape(envelope_.shape, envelope_.shape + envelope_.ndim); }
    // The number of elements, or of records.
    std::size_t count() const noexcept { return static_cast<std::size_t>(envelope_.count); }

private:
    tl_envelope envelope_;
};

// The result of a pending call.
struct Completion : Envelope {
    explicit Completion(const tl_envelope &envelope) noexcept : Envelope(envelope), tensor(envelope.tensor) {}

    // Empty unless the call makes one.
    Tensor tensor;
};

// A call that goes on while the program does something else. Its destructor cancels a receive and lets a send go on.
// It waits for a collective, which until then uses the caller's arrays.
class [[nodiscard]] Pending : public detail::Handle<tl_pending, tl_pending_free> {
public:
    using Handle::Handle;

    bool is_ready() const { return detail::result_of<bool>(tl_is_ready, get()); }

    // Leaves this empty, whether the call succeeded or not.
    Completion wait() { return Completion(detail::result_of<tl_envelope>(tl_wait, &handle_)); }

    // Has `callback(const Error *error, Completion completion)` run on the world's thread for callbacks, and leaves
    // this empty. `error` is null if the call succeeded. An exception is printed, and ends only that callback.
    template <class Callback> void on_completion(Callback callback) {
        auto owned = std::make_unique<Callback>(std::move(callback));
        check(tl_on_completion(&handle_, call_back<Callback>, owned.get()));
        owned.release();
    }

private:
    template <class Pendings> friend std::vector<Completion> wait_all(Pendings &);

    template <class Callback> static void call_back(tl_status status, const tl_envelope *envelope, void *context) {
        std::unique_ptr<Callback> callback(static_cast<Callback *>(context));
        try {
            if (status == TL_OK) {
                (*callback)(static_cast<const Error *>(nullptr), Completion(*envelope));
            } else {
                const Error error(status, tl_error_message(), tl_error_rank());
                (*callback)(&error, Completion(*envelope));
            }
        } catch (const std::exception &thrown) {
            std::fprintf(stderr, "tensorlane: a callback threw: %s\n", thrown.what());
        } catch (...) {
            std::fputs("tensorlane: a callback threw\n", stderr);
        }
    }
};

namespace detail {

template <class Pendings> std::vector<tl_pending *> handles_of(const Pendings &pendings) {
    std::vector<tl_pending *> handles;
    handles.reserve(std::size(pendings));
    for (const Pending &pending : pendings) {
        handles.push_back(pending.get());
    }
    return handles;
}

}  // namespace detail

// Sleeps until one of a range of calls has ended, and gives its index. Empty ones are skipped.
template <class Pendings> std::size_t wait_any(const Pendings &pendings) {
    std::vector<tl_pending *> handles = detail::handles_of(pendings);
    return detail::result_of<std::size_t>(tl_wait_any, handles.size(), handles.data());
}

// As wait_any. It gives nothing if this timeout ends first, which takes the place of their handles'.
template <class Pendings> std::optional<std::size_t> wait_any_timeout(const Pendings &pendings, Seconds timeout) {
    std::vector<tl_pending *> handles = detail::handles_of(pendings);
    std::size_t index = 0;
    tl_status status = tl_wait_any_timeout(handles.size(), handles.data(), timeout.count(), &index);
    if (status == TL_DEADLINE_EXCEEDED) {
        return std::nullopt;
    }
    check(status);
    return index;
}

// Sleeps until all of a range of calls have ended, and gives their results in order. It throws as soon as one fails.
// Those that are not then empty go on.
template <class Pendings> std::vector<Completion> wait_all(Pendings &pendings) {
    std::vector<tl_pending *> handles = detail::handles_of(pendings);
    std::vector<tl_envelope> envelopes(handles.size());
    std::vector<Completion> completions;
    completions.reserve(handles.size());
    tl_status status = tl_wait_all(handles.size(), handles.data(), envelopes.data());
    for (Pending &pending : pendings) {
        pending.handle_ = handles[completions.size()];
        completions.emplace_back(envelopes[completions.size()]);
    }
    check(status);
    return completions;
}

// A switch that ends waits, from any thread.
class Cancel : public detail::Handle<tl_cancel, tl_cancel_free> {
public:
    using Handle::Handle;
    Cancel() : Handle(detail::result_of<tl_cancel *>(tl_cancel_new)) {}

    void cancel() const { check(tl_cancel_trigger(get())); }
};

// Keeps an array in registered memory. Declare it after the array, so that it is destroyed first.
class [[nodiscard]] Registration : public detail::Handle<tl_registration, detail::deregister_or_warn> {
public:
    using Handle::Handle;

    // If it throws, the array is still being read. Keep that, and call again.
    void close() {
        check(tl_deregister(get()));
        release();
    }
};

// Some indexes along one axis of a published array. The default is all of the array.
class Part {
public:
    static Part slice(int axis, std::int64_t start, std::int64_t stop) {
        Part part;
        part.part_ = tl_part{axis, start, stop, nullptr, 0};
        return part;
    }
    static Part blocks(int axis, std::vector<std::int64_t> indexes) {
        Part part;
        part.indexes_ = std::make_shared<const std::vector<std::int64_t>>(std::move(indexes));
        part.part_ = tl_part{axis, 0, 0, detail::first_of(*part.indexes_), part.indexes_->size()};
        return part;
    }

    const tl_part *get() const noexcept { return part_ ? &*part_ : nullptr; }

private:
    std::optional<tl_part> part_;
    std::shared_ptr<const std::vector<std::int64_t>> indexes_;
};

// One array of a set.
template <class A> struct Named {
    std::string name;
    A array;
};

namespace detail {

// Calls a C function whose last arguments are a count, that many names and that many arrays.
template <class A, class Function, class... Arguments>
void call_with_named(const std::vector<Named<A>> &entries, Function function, Arguments... arguments) {
    std::vector<const char *> names;
    std::vector<tl_array> arrays;
    for (const Named<A> &entry : entries) {
        if (!entry.array.get()) {
            throw Error(TL_INVALID_ARGUMENT, "the entry '" + entry.name + "' has no array");
        }
        names.push_back(Name(entry.name).get());
        arrays.push_back(*entry.array.get());
    }
    check(function(arguments..., entries.size(), names.data(), arrays.data()));
}

}  // namespace detail

// A hold on one version of a published set.
class PublishedSet : public detail::Handle<tl_set, tl_set_free> {
public:
    using Handle::Handle;

    std::uint64_t version() const {
        std::uint64_t version = 0;
        check(tl_set_info(get(), &version, nullptr));
        return version;
    }
    // Its arrays, in the order in which they were published.
    std::vector<std::pair<std::string, Envelope>> list() const {
        std::vector<std::pair<std::string, Envelope>> entries;
        std::size_t count = detail::result_of<std::size_t>(tl_set_info, get(), nullptr);
        for (std::size_t index = 0; index < count; index++) {
            const char *name = nullptr;
            Envelope envelope(detail::result_of<tl_envelope>(tl_set_entry, get(), index, &name));
            entries.emplace_back(name, envelope);
        }
        return entries;
    }

    Tensor fetch(Name name, const Part &part = {}) const {
        return detail::make<Tensor>(tl_fetch_tensor, get(), name.get(), part.get());
    }
    void fetch(Name name, const MutableArray &into, const Part &part = {}) const {
        check(tl_fetch(get(), name.get(), part.get(), into.get()));
    }
    void fetch_all(const std::vector<Named<MutableArray>> &into) const {
        detail::call_with_named(into, tl_fetch_all, get());
    }
};

enum class Reduce : tl_op {
    Sum = TL_SUM,
    Product = TL_PRODUCT,
    Min = TL_MIN,
    Max = TL_MAX,
    Mean = TL_MEAN,
    BitAnd = TL_BAND,
    BitOr = TL_BOR,
    BitXor = TL_BXOR,
};

// Ranks that make the same collective calls in the same order. A member gives {} for an argument that only the root
// needs. The arrays of a started call, and its `received`, must last until it has been waited for.
class Group : public detail::Handle<tl_group, tl_group_free> {
    using In = const Array &;
    using Kept = const LastingArray &;
    using Out = const MutableArray &;

    static tl_op raw(Reduce op) { return static_cast<tl_op>(op); }

    std::int64_t *room_in(Counts *received) const {
        if (!received) {
            return nullptr;
        }
        received->assign(static_cast<std::size_t>(size()), 0);
        return received->data();
    }

    // Counts of the wrong length go to the library as NULL, so that it fails the other members too.
    template <class Call> auto with_counts(const Counts &counts, Call call) const {
        if (counts.size() == static_cast<std::size_t>(size())) {
            return call(counts.data());
        }
        try {
            return call(nullptr);
        } catch (const Error &error) {
            if (counts.empty() || error.status() != TL_INVALID_ARGUMENT) {
                throw;
            }
            throw Error(TL_INVALID_ARGUMENT, "counts has " + std::to_string(counts.size()) +
                                                 " elements, but the group has " + std::to_string(size()) + " members");
        }
    }

    template <class Function, class... Arguments> Pending start(Function function, Arguments... arguments) const {
        return detail::make<Pending>(function, get(), arguments...);
    }

public:
    using Handle::Handle;

    int index() const { return detail::natural(tl_group_index(get())); }
    int size() const { return detail::natural(tl_group_size(get())); }
    std::vector<int> ranks() const {
        std::vector<int> ranks;
        for (int index = 0; index < size(); index++) {
            ranks.push_back(detail::natural(tl_group_rank(get(), index)));
        }
        return ranks;
    }
    Group with_timeout(Seconds timeout) const {
        return detail::make<Group>(tl_group_with_timeout, get(), timeout.count());
    }
    // A member that gives a negative color gets an empty group.
    Group split(int color, int key = 0) const { return detail::make<Group>(tl_group_split, get(), color, key); }

    void barrier() const { check(tl_group_barrier(get())); }
    void all_reduce(In input, Out output, Reduce op) const {
        check(tl_all_reduce(get(), input.get(), output.get(), raw(op)));
    }
    void all_reduce(Out array, Reduce op) const { check(tl_all_reduce(get(), array.get(), array.get(), raw(op))); }
    void reduce(In input, Out output, Reduce op, int root) const {
        check(tl_reduce(get(), input.get(), output.get(), raw(op), root));
    }
    void scan(In input, Out output, Reduce op) const { check(tl_scan(get(), input.get(), output.get(), raw(op))); }
    void exclusive_scan(In input, Out output, Reduce op) const {
        check(tl_exclusive_scan(get(), input.get(), output.get(), raw(op)));
    }
    void all_reduce_loc(In input, Out output, Out found_at, Reduce op, In locations = {}) const {
        check(tl_all_reduce_loc(get(), input.get(), locations.get(), output.get(), found_at.get(), raw(op)));
    }
    void broadcast(Out array, int root) const { check(tl_broadcast(get(), array.get(), root)); }
    void all_gather(In input, Out output) const { check(tl_all_gather(get(), input.get(), output.get())); }
    void gather(In input, Out output, int root) const { check(tl_gather(get(), input.get(), output.get(), root)); }
    void scatter(In input, Out output, int root) const { check(tl_scatter(get(), input.get(), output.get(), root)); }
    void reduce_scatter(In input, Out output, Reduce op) const {
        check(tl_reduce_scatter(get(), input.get(), output.get(), raw(op)));
    }
    void all_to_all(In input, Out output) const { check(tl_all_to_all(get(), input.get(), output.get())); }
    Tensor all_gatherv(In input, Counts *received = nullptr) const {
        return detail::make<Tensor>(tl_all_gatherv, get(), input.get(), room_in(received));
    }
    Tensor gatherv(In input, int root, Counts *received = nullptr) const {
        return detail::make<Tensor>(tl_gatherv, get(), input.get(), root, room_in(received));
    }
    void scatterv(In input, const Counts &counts, Out output, int root) const {
        with_counts(counts, [&](auto rows) { check(tl_scatterv(get(), input.get(), rows, output.get(), root)); });
    }
    void reduce_scatterv(In input, const Counts &counts, Out output, Reduce op) const {
        with_counts(counts, [&](auto rows) {
            check(tl_reduce_scatterv(get(), input.get(), rows, output.get(), raw(op)));
        });
    }
    Tensor all_to_allv(In input, const Counts &counts, Counts *received = nullptr) const {
        return with_counts(counts, [&](auto rows) {
            return detail::make<Tensor>(tl_all_to_allv, get(), input.get(), rows, room_in(received));
        });
    }

    Pending start_barrier() const { return start(tl_start_group_barrier); }
    Pending start_all_reduce(Kept input, Out output, Reduce op) const {
        return start(tl_start_all_reduce, input.get(), output.get(), raw(op));
    }
    Pending start_all_reduce(Out array, Reduce op) const {
        return start(tl_start_all_reduce, array.get(), array.get(), raw(op));
    }
    Pending start_reduce(Kept input, Out output, Reduce op, int root) const {
        return start(tl_start_reduce, input.get(), output.get(), raw(op), root);
    }
    Pending start_scan(Kept input, Out output, Reduce op) const {
        return start(tl_start_scan, input.get(), output.get(), raw(op));
    }
    Pending start_exclusive_scan(Kept input, Out output, Reduce op) const {
        return start(tl_start_exclusive_scan, input.get(), output.get(), raw(op));
    }
    Pending start_all_reduce_loc(Kept input, Out output, Out found_at, Reduce op, Kept locations = {}) const {
        return start(tl_start_all_reduce_loc, input.get(), locations.get(), output.get(), found_at.get(), raw(op));
    }
    Pending start_broadcast(Out array, int root) const { return start(tl_start_broadcast, array.get(), root); }
    Pending start_all_gather(Kept input, Out output) const {
        return start(tl_start_all_gather, input.get(), output.get());
    }
    Pending start_gather(Kept input, Out output, int root) const {
        return start(tl_start_gather, input.get(), output.get(), root);
    }
    Pending start_scatter(Kept input, Out output, int root) const {
        return start(tl_start_scatter, input.get(), output.get(), root);
    }
    Pending start_reduce_scatter(Kept input, Out output, Reduce op) const {
        return start(tl_start_reduce_scatter, input.get(), output.get(), raw(op));
    }
    Pending start_all_to_all(Kept input, Out output) const {
        return start(tl_start_all_to_all, input.get(), output.get());
    }
    Pending start_all_gatherv(Kept input, Counts *received = nullptr) const {
        return start(tl_start_all_gatherv, input.get(), room_in(received));
    }
    Pending start_gatherv(Kept input, int root, Counts *received = nullptr) const {
        return start(tl_start_gatherv, input.get(), root, room_in(received));
    }
    Pending start_scatterv(Kept input, const Counts &counts, Out output, int root) const {
        return with_counts(counts, [&](auto rows) {
            return start(tl_start_scatterv, input.get(), rows, output.get(), root);
        });
    }
    Pending start_reduce_scatterv(Kept input, const Counts &counts, Out output, Reduce op) const {
        return with_counts(counts, [&](auto rows) {
            return start(tl_start_reduce_scatterv, input.get(), rows, output.get(), raw(op));
        });
    }
    Pending start_all_to_allv(Kept input, const Counts &counts, Counts *received = nullptr) const {
        return with_counts(counts, [&](auto rows) {
            return start(tl_start_all_to_allv, input.get(), rows, room_in(received));
        });
    }
};

// The ranks that a call from any rank accepts. The default is all of them.
class Sources {
public:
    static Sources among(std::vector<int> ranks) {
        Sources sources;
        sources.ranks_ = std::make_shared<const std::vector<int>>(std::move(ranks));
        sources.sources_ = tl_sources{detail::first_of(*sources.ranks_), sources.ranks_->size(), false};
        return sources;
    }
    // The same ranks, of which any one that has gone fails a call that finds nothing waiting.
    [[nodiscard]] Sources fail_on_loss() const {
        Sources sources = *this;
        sources.sources_.fail_on_loss = true;
        return sources;
    }

    const tl_sources *get() const noexcept { return &sources_; }

private:
    tl_sources sources_{};
    std::shared_ptr<const std::vector<int>> ranks_;
};

// This process's place in a job.
//
// End with close(), which waits until what was sent has been received, and reports what was not. The destructor does
// not wait for other ranks, so an exception unwinds past it. The last handle's leaves the job in the background. An
// exit with status 0 then waits for that, and becomes 1 if something was not delivered.
class World : public detail::Handle<tl_world, tl_world_free> {
    // Runs a program's function for the library, and keeps its exception from unwinding through C.
    template <class Function> struct Guarded {
        Function &function;
        std::exception_ptr thrown;

        template <class... Arguments> static int call(void *context, Arguments... arguments) noexcept {
            Guarded &self = *static_cast<Guarded *>(context);
            static_assert(std::is_void_v<decltype(self.function(arguments...))>,
                          "the function must return nothing, and throw if it fails");
            try {
                self.function(arguments...);
                return 0;
            } catch (...) {
                self.thrown = std::current_exception();
                return 1;
            }
        }

        template <class Join, class Adapter> World run(Join join_with, int rank, int size, Adapter adapter) {
            World world;
            tl_status status = join_with(rank, size, adapter, this, &world.handle_);
            if (thrown) {
                std::rethrow_exception(thrown);
            }
            check(status);
            return world;
        }
    };

    template <class T> Tensor allocate(decltype(tl_empty) *function, Shape shape) const {
        tl_array one = detail::describe(static_cast<T *>(nullptr), {});
        shape.insert(shape.end(), one.shape, one.shape + one.ndim);
        return detail::make<Tensor>(function, get(), one.dtype, static_cast<int>(shape.size()), shape.data());
    }

    template <class Probe, class From> std::optional<Envelope> probe_with(Probe function, From from, Name name) const {
        bool found = false;
        Envelope envelope(detail::result_of<tl_envelope>(function, get(), from, name.get(), &found));
        return found ? std::optional(envelope) : std::nullopt;
    }

    std::vector<int> list_ranks(decltype(tl_alive) *function, int most) const {
        std::vector<int> ranks(static_cast<std::size_t>(most));
        ranks.resize(detail::result_of<std::size_t>(function, get(), ranks.data(), ranks.size()));
        return ranks;
    }

public:
    using Handle::Handle;

    static World join() { return detail::make<World>(tl_join); }
    static World attach(Name ticket) { return detail::make<World>(tl_attach, ticket.get()); }
    // Joins through an MPI_Comm. The program must include tensorlane_mpi.h, before or after this header.
    template <class Communicator> static World join(Communicator comm) {
        World world;
        check(tl_join_mpi(comm, &world.handle_));
        return world;
    }
    // `all_gather(const void *ours, void *all, std::size_t size)` throws if it fails, and this then throws the same.
    template <class AllGather> static World join_with_all_gather(int rank, int size, AllGather &&all_gather) {
        tl_all_gather_fn adapter = [](const void *ours, void *all, std::size_t bytes, void *context) {
            return Guarded<AllGather>::call(context, ours, all, bytes);
        };
        return Guarded<AllGather>{all_gather, nullptr}.run(tl_join_with_all_gather, rank, size, adapter);
    }
    // The same with `broadcast(void *bytes, std::size_t size)`, whose root is rank 0.
    template <class Broadcast> static World join_with_broadcast(int rank, int size, Broadcast &&broadcast) {
        tl_broadcast_fn adapter = [](void *data, std::size_t bytes, void *context) {
            return Guarded<Broadcast>::call(context, data, bytes);
        };
        return Guarded<Broadcast>{broadcast, nullptr}.run(tl_join_with_broadcast, rank, size, adapter);
    }
    World duplicate() const { return detail::make<World>(tl_duplicate, get()); }
    // Leaves this empty, even if it throws. To end other threads' calls, close a handle that they are not using, as in
    // `world.with_timeout(5s).close()`.
    void close() {
        if (handle_) {
            check(tl_close(release()));
        }
    }

    int rank() const { return detail::natural(tl_rank(get())); }
    int size() const { return detail::natural(tl_size(get())); }
    World with_timeout(Seconds timeout) const { return detail::make<World>(tl_with_timeout, get(), timeout.count()); }
    World with_cancel(const Cancel &cancel) const { return detail::make<World>(tl_with_cancel, get(), cancel.get()); }
    void barrier() const { check(tl_barrier(get())); }
    void abort(Name why) const { check(tl_abort(get(), why.get())); }
    std::vector<int> alive() const { return list_ranks(tl_alive, size()); }

    std::string invite(const tl_invitation &terms = {}) const {
        char ticket[TL_TICKET_SIZE];
        check(tl_invite(get(), &terms, ticket, sizeof ticket));
        return ticket;
    }
    void revoke(Name ticket) const { check(tl_revoke(get(), ticket.get())); }
    void detach(int rank) const { check(tl_detach(get(), rank)); }
    std::vector<int> attached() const { return list_ranks(tl_attached, TL_MAX_ATTACHED); }
    int next_arrival() const { return detail::result_of<int>(tl_next_arrival, get()); }
    int next_departure() const { return detail::result_of<int>(tl_next_departure, get()); }
    bool accept(int rank) const { return detail::result_of<bool>(tl_accept, get(), rank); }
    std::vector<int> restarted() const { return list_ranks(tl_restarted, size()); }
    int restarts() const { return detail::natural(tl_restarts(get())); }

    std::string transport(int peer) const { return detail::result_of<const char *>(tl_transport, get(), peer); }
    std::uint64_t counter(Name name) const { return detail::result_of<std::uint64_t>(tl_counter, get(), name.get()); }

    template <class T> Tensor empty(Shape shape) const { return allocate<T>(tl_empty, std::move(shape)); }
    template <class T> Tensor zeros(Shape shape) const { return allocate<T>(tl_zeros, std::move(shape)); }
    Registration register_array(const MutableArray &array) const {
        return detail::make<Registration>(tl_register, get(), array.get());
    }

    void send(int to, Name name, const Array &array) const { check(tl_send(get(), to, name.get(), array.get())); }
    Pending start_send(int to, Name name, const Array &array) const {
        return detail::make<Pending>(tl_start_send, get(), to, name.get(), array.get());
    }
    Pending start_send_in_place(int to, Name name, const Array &array) const {
        return detail::make<Pending>(tl_start_send_in_place, get(), to, name.get(), array.get());
    }

    Tensor recv(int source, Name name) const { return detail::make<Tensor>(tl_recv_tensor, get(), source, name.get()); }
    void recv(int source, Name name, const MutableArray &into) const {
        check(tl_recv(get(), source, name.get(), into.get()));
    }
    Envelope recv_prefix(int source, Name name, const MutableArray &into) const {
        return Envelope(detail::result_of<tl_envelope>(tl_recv_prefix, get(), source, name.get(), into.get()));
    }
    // Gives the sender and its tensor.
    std::pair<int, Tensor> recv_any(Name name, const Sources &sources = {}) const {
        tl_tensor *tensor = nullptr;
        int source = detail::result_of<int>(tl_recv_any_tensor, get(), sources.get(), name.get(), &tensor);
        return {source, Tensor(tensor)};
    }
    // Gives the sender.
    int recv_any(Name name, const MutableArray &into, const Sources &sources = {}) const {
        return detail::result_of<int>(tl_recv_any, get(), sources.get(), name.get(), into.get());
    }
    Envelope recv_any_prefix(Name name, const MutableArray &into, const Sources &sources = {}) const {
        return Envelope(
            detail::result_of<tl_envelope>(tl_recv_any_prefix, get(), sources.get(), name.get(), into.get()));
    }

    Pending start_recv(int source, Name name) const {
        return detail::make<Pending>(tl_start_recv_tensor, get(), source, name.get());
    }
    Pending start_recv(int source, Name name, const MutableArray &into) const {
        return detail::make<Pending>(tl_start_recv, get(), source, name.get(), into.get());
    }
    Pending start_recv_prefix(int source, Name name, const MutableArray &into) const {
        return detail::make<Pending>(tl_start_recv_prefix, get(), source, name.get(), into.get());
    }
    Pending start_recv_any(Name name, const Sources &sources = {}) const {
        return detail::make<Pending>(tl_start_recv_any_tensor, get(), sources.get(), name.get());
    }
    Pending start_recv_any(Name name, const MutableArray &into, const Sources &sources = {}) const {
        return detail::make<Pending>(tl_start_recv_any, get(), sources.get(), name.get(), into.get());
    }
    Pending start_recv_any_prefix(Name name, const MutableArray &into, const Sources &sources = {}) const {
        return detail::make<Pending>(tl_start_recv_any_prefix, get(), sources.get(), name.get(), into.get());
    }

    std::optional<Envelope> probe(int source, Name name) const { return probe_with(tl_probe, source, name); }
    std::optional<Envelope> probe_any(Name name, const Sources &sources = {}) const {
        return probe_with(tl_probe_any, sources.get(), name);
    }
    Envelope wait_probe(int source, Name name) const {
        return Envelope(detail::result_of<tl_envelope>(tl_wait_probe, get(), source, name.get()));
    }
    Envelope wait_probe_any(Name name, const Sources &sources = {}) const {
        return Envelope(detail::result_of<tl_envelope>(tl_wait_probe_any, get(), sources.get(), name.get()));
    }

    void publish(Name name, std::uint64_t version, const std::vector<Named<Array>> &arrays) const {
        detail::call_with_named(arrays, tl_publish, get(), name.get(), version);
    }
    void publish_in_place(Name name, std::uint64_t version, const std::vector<Named<Array>> &arrays) const {
        detail::call_with_named(arrays, tl_publish_in_place, get(), name.get(), version);
    }
    // Says whether it was published.
    bool withdraw(Name name) const { return detail::result_of<bool>(tl_withdraw, get(), name.get()); }
    PublishedSet open(int source, Name name) const {
        return detail::make<PublishedSet>(tl_open, get(), source, name.get());
    }
    PublishedSet open_version(int source, Name name, std::uint64_t version) const {
        return detail::make<PublishedSet>(tl_open_version, get(), source, name.get(), version);
    }
    PublishedSet open_at_least(int source, Name name, std::uint64_t version) const {
        return detail::make<PublishedSet>(tl_open_at_least, get(), source, name.get(), version);
    }

    // The group of all ranks.
    Group group(Name name) const {
        return detail::make<Group>(tl_group_new, get(), name.get(), nullptr, std::size_t{0});
    }
    Group group(Name name, const std::vector<int> &ranks) const {
        return detail::make<Group>(tl_group_new, get(), name.get(), detail::first_of(ranks), ranks.size());
    }
};

}  // namespace tensorlane

#endif  // TENSORLANE_HPP
