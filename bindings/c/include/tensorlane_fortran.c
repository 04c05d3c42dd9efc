// The procedures of tensorlane.f90 that take arrays. They are in C because gfortran gives a Fortran procedure a copy
// of a section such as p%x, which a started call cannot use, and gives a C function the section itself.
//
// A descriptor's layout is the Fortran compiler's own, so this file must be compiled with that compiler's
// ISO_Fortran_binding.h. `gfortran -c tensorlane_fortran.c` does so.
//
// Handles come by reference, and an absent argument is NULL.

#include <ISO_Fortran_binding.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorlane.h"

// In tensorlane.f90. It stores `status` in `stat`, or stops the program after a failure if `stat` is NULL.
void tl_fortran_report(tl_status status, int *stat);

// In tensorlane.f90, whose blocking calls give it as `pending`.
extern tl_pending *tl_fortran_no_pending;

static bool starts(tl_pending **pending) {
    return pending != NULL && pending != &tl_fortran_no_pending;
}

typedef const CFI_cdesc_t *descriptor;

// A name is cut short at this, which is still longer than the library accepts.
enum { NAME_ROOM = 4096 };

static tl_status refuse(const char *format, ...) {
    char message[512];
    va_list figures;
    va_start(figures, format);
    vsnprintf(message, sizeof message, format, figures);
    va_end(figures);
    return tl_refuse(message);
}

static void trim(descriptor name, char text[NAME_ROOM]) {
    const char *letters = name->base_addr;
    size_t length = name->elem_len;
    while (length > 0 && letters[length - 1] == ' ') {
        length--;
    }
    length = length < NAME_ROOM ? length : NAME_ROOM - 1;
    if (length > 0) {
        memcpy(text, letters, length);
    }
    text[length] = '\0';
}

// gfortran gives a section such as u(3:1) a negative extent.
static size_t length_of(descriptor list) {
    return list != NULL && list->dim[0].extent > 0 ? (size_t)list->dim[0].extent : 0;
}

static const void *element(descriptor list, size_t index) {
    return (const char *)list->base_addr + (CFI_index_t)index * list->dim[0].sm;
}

// Never NULL, even for no bytes. Like Fortran's own allocations, it stops the program if memory has run out.
static void *allocate(size_t bytes) {
    void *room = malloc(bytes + 1);
    if (room == NULL) {
        perror("tensorlane");
        abort();
    }
    return room;
}

// A contiguous copy for the caller to free, or NULL if the list is absent.
static void *packed(descriptor list) {
    char *copy = list == NULL ? NULL : allocate(length_of(list) * list->elem_len);
    for (size_t index = 0; index < length_of(list); index++) {
        memcpy(copy + index * list->elem_len, element(list, index), list->elem_len);
    }
    return copy;
}

// A switch will not do, since compilers give several of these names one value.
static tl_dtype dtype_of(descriptor array) {
    CFI_type_t type = array->type;
    if (type == CFI_type_double) return TL_FLOAT64;
    if (type == CFI_type_float) return TL_FLOAT32;
    if (type == CFI_type_int32_t || type == CFI_type_int) return TL_INT32;
    if (type == CFI_type_int64_t) return TL_INT64;
    if (type == CFI_type_int16_t || type == CFI_type_short) return TL_INT16;
    if (type == CFI_type_int8_t || type == CFI_type_signed_char) return TL_INT8;
    if (type == CFI_type_double_Complex) return TL_COMPLEX128;
    if (type == CFI_type_float_Complex) return TL_COMPLEX64;
    if (type == CFI_type_Bool && array->elem_len == 1) return TL_BOOL;
    // gfortran gives a polymorphic array one of these, and not the size of its elements.
    return type == CFI_type_other || type == CFI_type_cptr ? 0 : TL_RECORD;
}

// An absent array gets a description that every call refuses.
tl_array tl_fortran_array(descriptor array) {
    tl_array described = {0};
    if (array == NULL || (unsigned)array->rank >= TL_MAX_DIMS) {
        return described;
    }
    described.data = array->base_addr;
    described.dtype = dtype_of(array);
    described.ndim = array->rank;
    for (int axis = 0; axis < array->rank; axis++) {
        const CFI_dim_t *dim = &array->dim[array->rank - 1 - axis];
        // An assumed size is a last extent of -1, which every call refuses. Any other below 0 is gfortran's for none.
        described.shape[axis] = dim->extent >= (axis == 0 ? -1 : 0) ? dim->extent : 0;
        described.strides[axis] = dim->sm;
    }
    if (described.dtype == TL_RECORD) {
        described.shape[described.ndim] = (int64_t)array->elem_len;
        described.strides[described.ndim++] = 1;
    }
    return described;
}

static tl_status associate(const tl_tensor *tensor, CFI_cdesc_t *pointer, descriptor lower) {
    CFI_setpointer(pointer, NULL, NULL);
    tl_array array;
    tl_status status = tl_tensor_array(tensor, &array);
    if (status != TL_OK) {
        return status;
    }
    int rank = pointer->rank;
    if (array.dtype != dtype_of(pointer) || array.ndim != rank) {
        return refuse("tl_tensor_pointer: array has dtype %d and rank %d, but the tensor has dtype %d and rank %d",
                      dtype_of(pointer), rank, array.dtype, array.ndim);
    }
    if (lower != NULL && length_of(lower) != (size_t)rank) {
        return refuse("tl_tensor_pointer: lower must have %d elements, but has %zu", rank, length_of(lower));
    }
    CFI_index_t extents[CFI_MAX_RANK];
    CFI_index_t bounds[CFI_MAX_RANK];
    for (int dim = 0; dim < rank; dim++) {
        extents[dim] = array.shape[rank - 1 - dim];
        bounds[dim] = lower == NULL ? 1 : *(const int *)element(lower, (size_t)dim);
    }
    // An empty tensor may have no address, and a pointer with none is disassociated.
    static double nothing[2];
    void *data = array.data != NULL ? array.data : nothing;
    CFI_CDESC_T(CFI_MAX_RANK) storage;
    CFI_cdesc_t *whole = (CFI_cdesc_t *)&storage;
    if (CFI_establish(whole, data, CFI_attribute_pointer, pointer->type, pointer->elem_len, pointer->rank, extents)
        || CFI_setpointer(pointer, whole, bounds)) {
        return tl_refuse("tl_tensor_pointer: the Fortran runtime could not associate array");
    }
    return TL_OK;
}

// A pointer cannot be of assumed type, so each type has an interface, and each interface needs a symbol.
#define POINTER_TO(type)                                                                                             \
    void tl_fortran_pointer_##type(tl_tensor **tensor, CFI_cdesc_t *array, descriptor lower, int *stat) {            \
        tl_fortran_report(associate(*tensor, array, lower), stat);                                                   \
    }

POINTER_TO(float32)
POINTER_TO(float64)
POINTER_TO(int8)
POINTER_TO(int16)
POINTER_TO(int32)
POINTER_TO(int64)
POINTER_TO(complex64)
POINTER_TO(complex128)
POINTER_TO(bool)

// Why the library will refuse an array of this call's, in Fortran's terms.
static _Thread_local const char *hint;

static tl_array describe_with_hint(descriptor array) {
    tl_array described = tl_fortran_array(array);
    if (array != NULL && described.dtype == 0) {
        hint = "a C pointer or a polymorphic array cannot be used; pass the latter to a dummy of its own type first";
    } else if (described.shape[0] < 0) {
        hint = "an assumed-size array needs bounds, as in a(:n), and an empty section must be written a(i:i - 1)";
    }
    return described;
}

// Through a Fortran procedure, gfortran gives a substring the length of its whole variable, and describes a literal
// as one int8, or as one byte of no known type.
static bool may_be_string(descriptor array) {
    CFI_type_t type = array->type;
    bool is_byte = array->elem_len == 1 && (dtype_of(array) == TL_INT8 || type == CFI_type_other);
    return array->rank == 0 && (type == CFI_type_char || is_byte);
}

// An array of a transfer's. `pending` is as the call was given it, or NULL for one that always blocks.
static tl_array describe(descriptor array, tl_pending **pending) {
    tl_array described = describe_with_hint(array);
    if (array != NULL && !starts(pending) && may_be_string(array)) {
        described.dtype = 0;
        hint = "a call that blocks cannot take a scalar string or int8; give an array of one on every rank";
    }
    return described;
}

static void report(tl_status status, int *stat) {
    if (hint != NULL && status == TL_INVALID_ARGUMENT) {
        refuse("%s (%s)", tl_error_message(), hint);
    }
    hint = NULL;
    tl_fortran_report(status, stat);
}

void tl_fortran_register(tl_world **world, descriptor array, tl_registration **registration, int *stat) {
    tl_array elements = describe_with_hint(array);
    report(tl_register(*world, &elements, registration), stat);
}

void tl_fortran_send(tl_world **world, int to, descriptor name, descriptor array, tl_pending **pending, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    tl_array from = describe(array, pending);
    tl_status status = starts(pending) ? tl_start_send(*world, to, text, &from, pending)
                                       : tl_send(*world, to, text, &from);
    report(status, stat);
}

void tl_fortran_send_in_place(tl_world **world, int to, descriptor name, descriptor array, tl_pending **pending,
                              int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    tl_array from = describe(array, pending);
    report(tl_start_send_in_place(*world, to, text, &from, pending), stat);
}

void tl_fortran_recv(tl_world **world, int source, descriptor name, descriptor into, tl_pending **pending, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    tl_array to = describe(into, pending);
    tl_status status = starts(pending) ? tl_start_recv(*world, source, text, &to, pending)
                                       : tl_recv(*world, source, text, &to);
    report(status, stat);
}

void tl_fortran_recv_prefix(tl_world **world, int source, descriptor name, descriptor into, tl_envelope *envelope,
                            tl_pending **pending, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    tl_array to = describe(into, pending);
    tl_status status = starts(pending) ? tl_start_recv_prefix(*world, source, text, &to, pending)
                                       : tl_recv_prefix(*world, source, text, &to, envelope);
    report(status, stat);
}

// The caller frees its `ranks`.
static tl_sources chosen(descriptor sources, const bool *fail_on_loss) {
    return (tl_sources){packed(sources), length_of(sources), fail_on_loss != NULL && *fail_on_loss};
}

void tl_fortran_recv_any(tl_world **world, descriptor name, descriptor into, int *source, descriptor sources,
                         const bool *fail_on_loss, tl_pending **pending, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    tl_array to = describe(into, pending);
    tl_sources from = chosen(sources, fail_on_loss);
    if (source != NULL) *source = -1;
    tl_status status = starts(pending) ? tl_start_recv_any(*world, &from, text, &to, pending)
                                       : tl_recv_any(*world, &from, text, &to, source);
    free((void *)from.ranks);
    report(status, stat);
}

void tl_fortran_recv_any_prefix(tl_world **world, descriptor name, descriptor into, tl_envelope *envelope,
                                descriptor sources, const bool *fail_on_loss, tl_pending **pending, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    tl_array to = describe(into, pending);
    tl_sources from = chosen(sources, fail_on_loss);
    tl_status status = starts(pending) ? tl_start_recv_any_prefix(*world, &from, text, &to, pending)
                                       : tl_recv_any_prefix(*world, &from, text, &to, envelope);
    free((void *)from.ranks);
    report(status, stat);
}

void tl_fortran_recv_any_tensor(tl_world **world, descriptor name, tl_tensor **tensor, int *source, descriptor sources,
                                const bool *fail_on_loss, tl_pending **pending, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    tl_sources from = chosen(sources, fail_on_loss);
    if (source != NULL) *source = -1;
    tl_status status = starts(pending) ? tl_start_recv_any_tensor(*world, &from, text, pending)
                                       : tl_recv_any_tensor(*world, &from, text, tensor, source);
    free((void *)from.ranks);
    report(status, stat);
}

void tl_fortran_probe_any(tl_world **world, descriptor name, bool *found, tl_envelope *envelope, descriptor sources,
                          const bool *fail_on_loss, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    tl_sources from = chosen(sources, fail_on_loss);
    tl_status status = tl_probe_any(*world, &from, text, found, envelope);
    free((void *)from.ranks);
    report(status, stat);
}

void tl_fortran_wait_probe_any(tl_world **world, descriptor name, tl_envelope *envelope, descriptor sources,
                               const bool *fail_on_loss, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    tl_sources from = chosen(sources, fail_on_loss);
    tl_status status = tl_wait_probe_any(*world, &from, text, envelope);
    free((void *)from.ranks);
    report(status, stat);
}

static tl_status fetch(tl_set *set, const char *name, descriptor into, const int *dim, const int *first,
                       descriptor indexes) {
    tl_array to = describe(into, NULL);
    if (dim == NULL && first == NULL && indexes == NULL) {
        return tl_fetch(set, name, NULL, &to);
    }
    if ((first == NULL) == (indexes == NULL)) {
        return refuse("tl_fetch: a part needs first or indexes, but not both");
    }
    int along = dim != NULL ? *dim : into->rank;
    if (along < 1 || along > into->rank) {
        return refuse("tl_fetch: dim is %d, but into has %d dimensions", along, into->rank);
    }
    tl_part part = {.axis = into->rank - along};
    if (first != NULL) {
        part.start = (int64_t)*first - 1;
        part.stop = part.start + to.shape[part.axis];
        return tl_fetch(set, name, &part, &to);
    }
    part.count = length_of(indexes);
    int64_t *offsets = allocate(part.count * sizeof *offsets);
    for (size_t index = 0; index < part.count; index++) {
        offsets[index] = (int64_t)*(const int *)element(indexes, index) - 1;
    }
    part.indexes = offsets;
    tl_status status = tl_fetch(set, name, &part, &to);
    free(offsets);
    return status;
}

void tl_fortran_fetch(tl_set **set, descriptor name, descriptor into, const int *dim, const int *first,
                      descriptor indexes, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    report(fetch(*set, text, into, dim, first, indexes), stat);
}

void tl_fortran_group_new(tl_world **world, descriptor name, tl_group **group, descriptor ranks, int *stat) {
    char text[NAME_ROOM];
    trim(name, text);
    int *members = packed(ranks);
    tl_status status = tl_group_new(*world, text, members, length_of(ranks), group);
    free(members);
    report(status, stat);
}

// A collective from `input` to `output`, whose one number is its op or its root.
#define COLLECTIVE(call)                                                                                             \
    void tl_fortran_##call(tl_group **group, descriptor input, descriptor output, int number, tl_pending **pending,  \
                           int *stat) {                                                                              \
        tl_array in = describe(input, pending);                                                                      \
        tl_array out = describe(output, pending);                                                                    \
        tl_status status = starts(pending) ? tl_start_##call(*group, &in, &out, number, pending)                     \
                                           : tl_##call(*group, &in, &out, number);                                   \
        report(status, stat);                                                                                        \
    }

COLLECTIVE(all_reduce)
COLLECTIVE(scan)
COLLECTIVE(exclusive_scan)
COLLECTIVE(reduce_scatter)
COLLECTIVE(gather)
COLLECTIVE(scatter)

void tl_fortran_reduce(tl_group **group, descriptor input, descriptor output, tl_op op, int root, tl_pending **pending,
                       int *stat) {
    tl_array in = describe(input, pending);
    tl_array out = describe(output, pending);
    tl_status status = starts(pending) ? tl_start_reduce(*group, &in, &out, op, root, pending)
                                       : tl_reduce(*group, &in, &out, op, root);
    report(status, stat);
}

void tl_fortran_all_reduce_loc(tl_group **group, descriptor input, descriptor output, descriptor found_at, tl_op op,
                               descriptor locations, tl_pending **pending, int *stat) {
    tl_array in = describe(input, pending);
    tl_array out = describe(output, pending);
    tl_array found = describe(found_at, pending);
    tl_array given = describe(locations, pending);
    const tl_array *at = locations != NULL ? &given : NULL;
    tl_status status = starts(pending) ? tl_start_all_reduce_loc(*group, &in, at, &out, &found, op, pending)
                                       : tl_all_reduce_loc(*group, &in, at, &out, &found, op);
    report(status, stat);
}

void tl_fortran_broadcast(tl_group **group, descriptor array, int root, tl_pending **pending, int *stat) {
    tl_array elements = describe(array, pending);
    tl_status status = starts(pending) ? tl_start_broadcast(*group, &elements, root, pending)
                                       : tl_broadcast(*group, &elements, root);
    report(status, stat);
}

void tl_fortran_all_gather(tl_group **group, descriptor input, descriptor output, tl_pending **pending, int *stat) {
    tl_array in = describe(input, pending);
    tl_array out = describe(output, pending);
    tl_status status = starts(pending) ? tl_start_all_gather(*group, &in, &out, pending)
                                       : tl_all_gather(*group, &in, &out);
    report(status, stat);
}

void tl_fortran_all_to_all(tl_group **group, descriptor input, descriptor output, tl_pending **pending, int *stat) {
    tl_array in = describe(input, pending);
    tl_array out = describe(output, pending);
    tl_status status = starts(pending) ? tl_start_all_to_all(*group, &in, &out, pending)
                                       : tl_all_to_all(*group, &in, &out);
    report(status, stat);
}

// Whether a list is absent or has an element for each member, as the library takes on trust. If not, the call has
// failed. The library writes to the list if `is_result`, so that no copy will do.
static bool fits(const char *argument, descriptor list, bool is_result, tl_group *group, int *stat) {
    int size = list != NULL ? tl_group_size(group) : -1;
    bool has_size = length_of(list) == (size_t)size;
    if (size < 0 || (has_size && (!is_result || size == 1 || list->dim[0].sm == sizeof(int64_t)))) {
        return true;
    }
    char message[128];
    if (has_size) {
        snprintf(message, sizeof message, "%s must be contiguous", argument);
    } else {
        snprintf(message, sizeof message, "%s must have %d elements, but has %zu", argument, size, length_of(list));
    }
    report(tl_group_refuse(group, message), stat);
    return false;
}

void tl_fortran_all_gatherv(tl_group **group, descriptor input, tl_tensor **tensor, descriptor received,
                            tl_pending **pending, int *stat) {
    if (!fits("tl_all_gatherv: received", received, true, *group, stat)) return;
    tl_array in = describe(input, pending);
    int64_t *got = received != NULL ? received->base_addr : NULL;
    tl_status status = starts(pending) ? tl_start_all_gatherv(*group, &in, got, pending)
                                       : tl_all_gatherv(*group, &in, got, tensor);
    report(status, stat);
}

void tl_fortran_gatherv(tl_group **group, descriptor input, int root, tl_tensor **tensor, descriptor received,
                        tl_pending **pending, int *stat) {
    if (!fits("tl_gatherv: received", received, true, *group, stat)) return;
    tl_array in = describe(input, pending);
    int64_t *got = received != NULL ? received->base_addr : NULL;
    tl_status status = starts(pending) ? tl_start_gatherv(*group, &in, root, got, pending)
                                       : tl_gatherv(*group, &in, root, got, tensor);
    report(status, stat);
}

void tl_fortran_scatterv(tl_group **group, descriptor input, descriptor counts, descriptor output, int root,
                         tl_pending **pending, int *stat) {
    if (!fits("tl_scatterv: counts", counts, false, *group, stat)) return;
    tl_array in = describe(input, pending);
    tl_array out = describe(output, pending);
    int64_t *rows = packed(counts);
    tl_status status = starts(pending) ? tl_start_scatterv(*group, &in, rows, &out, root, pending)
                                       : tl_scatterv(*group, &in, rows, &out, root);
    free(rows);
    report(status, stat);
}

void tl_fortran_reduce_scatterv(tl_group **group, descriptor input, descriptor counts, descriptor output, tl_op op,
                                tl_pending **pending, int *stat) {
    if (!fits("tl_reduce_scatterv: counts", counts, false, *group, stat)) return;
    tl_array in = describe(input, pending);
    tl_array out = describe(output, pending);
    int64_t *rows = packed(counts);
    tl_status status = starts(pending) ? tl_start_reduce_scatterv(*group, &in, rows, &out, op, pending)
                                       : tl_reduce_scatterv(*group, &in, rows, &out, op);
    free(rows);
    report(status, stat);
}

void tl_fortran_all_to_allv(tl_group **group, descriptor input, descriptor counts, tl_tensor **tensor,
                            descriptor received, tl_pending **pending, int *stat) {
    if (!fits("tl_all_to_allv: counts", counts, false, *group, stat)) return;
    if (!fits("tl_all_to_allv: received", received, true, *group, stat)) return;
    tl_array in = describe(input, pending);
    int64_t *rows = packed(counts);
    int64_t *got = received != NULL ? received->base_addr : NULL;
    tl_status status = starts(pending) ? tl_start_all_to_allv(*group, &in, rows, got, pending)
                                       : tl_all_to_allv(*group, &in, rows, got, tensor);
    free(rows);
    report(status, stat);
}
