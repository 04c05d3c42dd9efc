// Wrong arguments, in a world of one. Each is refused with a message that names it.

#include <math.h>
#include <pthread.h>

#include "job.h"

// Arguments that are right, and places for results.
static int values[4];
static int results[4];
static int64_t places[4];
static const int64_t four[] = {4};
static const char *const names[] = {"x"};
static tl_array in;
static tl_array out;
static tl_array at;
static tl_world *handle;
static tl_tensor *tensor;
static tl_pending *pending;
static tl_registration *registration;
static tl_set *set;
static tl_group *part;
static tl_envelope envelope;
static const char *text;
static uint64_t total;
static size_t count;
static bool flag;

// A wrong argument fails its group for good, so each call gets a new one.
static tl_group *fresh(void) {
    static tl_group *group;
    static int made;
    char name[16];
    snprintf(name, sizeof name, "%d", made++);
    OK(tl_group_free(group));
    OK(tl_group_new(world, name, NULL, 0, &group));
    return group;
}

#define BOTH_REFUSE(function, group, words, ...)                                                                       \
    REFUSED(tl_##function(group, __VA_ARGS__), words);                                                                 \
    REFUSED(tl_start_##function(group, __VA_ARGS__, &pending), words)

// The same for a collective that makes a tensor.
#define BOTH_REFUSE_V(function, group, words, ...)                                                                     \
    REFUSED(tl_##function(group, __VA_ARGS__, &tensor), words);                                                        \
    REFUSED(tl_start_##function(group, __VA_ARGS__, &pending), words)

// For a function that returns a value, and `failed` if it fails.
#define REFUSED_WITH(call, failed, words)                                                                              \
    expect_failure((call) == (failed) ? TL_INVALID_ARGUMENT : TL_OK, TL_INVALID_ARGUMENT, words, #call, __FILE__,     \
                   __LINE__)

static void never_called(tl_status status, const tl_envelope *result, void *context) {
    (void)status;
    (void)result;
    (void)context;
    EXPECT(false);
}

static int copy(const void *ours, void *all, size_t size, void *context) {
    (void)context;
    memcpy(all, ours, size);
    return 0;
}

static int keep(void *bytes, size_t size, void *context) {
    (void)bytes;
    (void)size;
    (void)context;
    return 0;
}

static tl_set *published(void) {
    tl_set *opened;
    OK(tl_withdraw(world, "set", NULL));
    OK(tl_publish(world, "set", 1, 1, names, &in));
    OK(tl_open(world, 0, "set", &opened));
    return opened;
}

// Every call that takes a world and a name.
static void refuse_named(tl_world *given, const char *name, const char *words) {
    REFUSED(tl_counter(given, name, &total), words);
    REFUSED(tl_send(given, 0, name, &in), words);
    REFUSED(tl_start_send(given, 0, name, &in, &pending), words);
    REFUSED(tl_start_send_in_place(given, 0, name, &in, &pending), words);
    REFUSED(tl_recv(given, 0, name, &out), words);
    REFUSED(tl_recv_prefix(given, 0, name, &out, NULL), words);
    REFUSED(tl_recv_tensor(given, 0, name, &tensor), words);
    REFUSED(tl_recv_any(given, NULL, name, &out, NULL), words);
    REFUSED(tl_recv_any_prefix(given, NULL, name, &out, NULL), words);
    REFUSED(tl_recv_any_tensor(given, NULL, name, &tensor, NULL), words);
    REFUSED(tl_start_recv(given, 0, name, &out, &pending), words);
    REFUSED(tl_start_recv_prefix(given, 0, name, &out, &pending), words);
    REFUSED(tl_start_recv_tensor(given, 0, name, &pending), words);
    REFUSED(tl_start_recv_any(given, NULL, name, &out, &pending), words);
    REFUSED(tl_start_recv_any_prefix(given, NULL, name, &out, &pending), words);
    REFUSED(tl_start_recv_any_tensor(given, NULL, name, &pending), words);
    REFUSED(tl_probe(given, 0, name, &flag, NULL), words);
    REFUSED(tl_probe_any(given, NULL, name, &flag, NULL), words);
    REFUSED(tl_wait_probe(given, 0, name, NULL), words);
    REFUSED(tl_wait_probe_any(given, NULL, name, NULL), words);
    REFUSED(tl_publish(given, name, 1, 1, names, &in), words);
    REFUSED(tl_publish_in_place(given, name, 1, 1, names, &in), words);
    REFUSED(tl_withdraw(given, name, NULL), words);
    REFUSED(tl_open(given, 0, name, &set), words);
    REFUSED(tl_open_version(given, 0, name, 1, &set), words);
    REFUSED(tl_open_at_least(given, 0, name, 1, &set), words);
    REFUSED(tl_group_new(given, name, NULL, 0, &part), words);
}

static void refuse_world(void *wrong, const char *words) {
    tl_cancel *cancel;
    OK(tl_cancel_new(&cancel));
    refuse_named(wrong, "x", words);
    REFUSED(tl_duplicate(wrong, &handle), words);
    REFUSED(tl_close(wrong), words);
    REFUSED_WITH(tl_rank(wrong), -1, words);
    REFUSED_WITH(tl_size(wrong), -1, words);
    REFUSED(tl_with_timeout(wrong, 1, &handle), words);
    REFUSED(tl_with_cancel(wrong, cancel, &handle), words);
    REFUSED(tl_barrier(wrong), words);
    REFUSED(tl_alive(wrong, results, 4, &count), words);
    REFUSED(tl_abort(wrong, "why"), words);
    REFUSED(tl_transport(wrong, 0, &text), words);
    REFUSED(tl_empty(wrong, TL_INT32, 1, four, &tensor), words);
    REFUSED(tl_zeros(wrong, TL_INT32, 1, four, &tensor), words);
    REFUSED(tl_register(wrong, &in, &registration), words);
    OK(tl_cancel_free(cancel));
}

static void refuse_cancel(void *wrong, const char *words) {
    REFUSED(tl_with_cancel(world, wrong, &handle), words);
    REFUSED(tl_cancel_trigger(wrong), words);
}

static void refuse_tensor(void *wrong, const char *words) {
    tl_array array;
    REFUSED_WITH(tl_tensor_data(wrong), NULL, words);
    REFUSED(tl_tensor_array(wrong, &array), words);
}

static void refuse_pending(void *wrong, const char *words) {
    tl_pending *given = wrong;
    REFUSED(tl_wait(&given, &envelope), words);
    REFUSED(tl_is_ready(given, &flag), words);
    REFUSED(tl_on_completion(&given, never_called, NULL), words);
    if (wrong) {
        tl_pending *list[] = {NULL, wrong};
        REFUSED(tl_wait_any(2, list, &count), "pendings[1]");
        REFUSED(tl_wait_any_timeout(2, list, 1, &count), "pendings[1]");
        REFUSED(tl_wait_all(2, list, NULL), "pendings[1]");
    }
}

static void refuse_set(void *wrong, const char *words) {
    REFUSED(tl_set_info(wrong, &total, &count), words);
    REFUSED(tl_set_entry(wrong, 0, &text, &envelope), words);
    REFUSED(tl_fetch(wrong, "x", NULL, &out), words);
    REFUSED(tl_fetch_tensor(wrong, "x", NULL, &tensor), words);
    REFUSED(tl_fetch_all(wrong, 1, names, &out), words);
}

static void refuse_group(void *wrong, const char *words) {
    REFUSED(tl_group_split(wrong, 0, 0, &part), words);
    REFUSED(tl_group_with_timeout(wrong, 1, &part), words);
    REFUSED_WITH(tl_group_index(wrong), -1, words);
    REFUSED_WITH(tl_group_size(wrong), -1, words);
    REFUSED_WITH(tl_group_rank(wrong, 0), -1, words);
    REFUSED(tl_group_barrier(wrong), words);
    REFUSED(tl_start_group_barrier(wrong, &pending), words);
    BOTH_REFUSE(all_reduce, wrong, words, &in, &out, TL_SUM);
    BOTH_REFUSE(reduce, wrong, words, &in, &out, TL_SUM, 0);
    BOTH_REFUSE(scan, wrong, words, &in, &out, TL_SUM);
    BOTH_REFUSE(exclusive_scan, wrong, words, &in, &out, TL_SUM);
    BOTH_REFUSE(all_reduce_loc, wrong, words, &in, NULL, &out, &at, TL_MIN);
    BOTH_REFUSE(broadcast, wrong, words, &out, 0);
    BOTH_REFUSE(all_gather, wrong, words, &in, &out);
    BOTH_REFUSE(gather, wrong, words, &in, &out, 0);
    BOTH_REFUSE(scatter, wrong, words, &in, &out, 0);
    BOTH_REFUSE(reduce_scatter, wrong, words, &in, &out, TL_SUM);
    BOTH_REFUSE(all_to_all, wrong, words, &in, &out);
    BOTH_REFUSE(scatterv, wrong, words, &in, four, &out, 0);
    BOTH_REFUSE(reduce_scatterv, wrong, words, &in, four, &out, TL_SUM);
    BOTH_REFUSE_V(all_gatherv, wrong, words, &in, NULL);
    BOTH_REFUSE_V(gatherv, wrong, words, &in, 0, NULL);
    BOTH_REFUSE_V(all_to_allv, wrong, words, &in, four, NULL);
}

// Gives `refuse` and `release` each kind of wrong handle. `make` makes a right one in `made`. The freed handle's
// place has been taken by a live one, which must come to no harm.
#define TRY_HANDLES(type, argument, make, release, refuse, of_another_type)                                            \
    do {                                                                                                               \
        type *made;                                                                                                    \
        make;                                                                                                          \
        type *freed = made;                                                                                            \
        OK(release(freed));                                                                                            \
        make;                                                                                                          \
        refuse(NULL, argument " is NULL");                                                                             \
        OK(release(NULL));                                                                                             \
        refuse(freed, argument " has been freed");                                                                     \
        REFUSED(release(freed), argument " has been freed");                                                           \
        void *const others[] = {of_another_type, values, (void *)1, (void *)-1, (void *)((uintptr_t)made | 0xfffffff)};\
        for (size_t index = 0; index < LENGTH(others); index++) {                                                      \
            refuse(others[index], argument " is not a handle");                                                        \
            REFUSED(release(others[index]), argument " is not a handle");                                              \
        }                                                                                                              \
        OK(release(made));                                                                                             \
    } while (0)

static void no_other_calls(void *wrong, const char *words) {
    (void)wrong;
    (void)words;
}

static void wrong_handles(void) {
    TRY_HANDLES(tl_world, "world", made = impatient(), tl_world_free, refuse_world, fresh());
    TRY_HANDLES(tl_cancel, "cancel", OK(tl_cancel_new(&made)), tl_cancel_free, refuse_cancel, world);
    TRY_HANDLES(tl_tensor, "tensor", OK(tl_zeros(world, TL_INT32, 1, four, &made)), tl_tensor_free, refuse_tensor,
                world);
    TRY_HANDLES(tl_pending, "pending", OK(tl_start_recv(world, 0, "x", &out, &made)), tl_pending_free, refuse_pending,
                world);
    TRY_HANDLES(tl_set, "set", made = published(), tl_set_free, refuse_set, world);
    TRY_HANDLES(tl_group, "group", OK(tl_group_split(fresh(), 0, 0, &made)), tl_group_free, refuse_group, world);
    TRY_HANDLES(tl_registration, "registration", OK(tl_register(world, &out, &made)), tl_deregister, no_other_calls,
                world);
}

static void wrong_names(void) {
    refuse_named(world, NULL, "name is NULL");
    refuse_named(world, "\xff", "name is not UTF-8");
    REFUSED(tl_abort(world, NULL), "why is NULL");
    FAILS(tl_counter(world, "nonsense", &total), TL_NOT_FOUND, "'nonsense'");

    tl_set *opened = published();
    REFUSED(tl_fetch(opened, NULL, NULL, &out), "name is NULL");
    REFUSED(tl_fetch_tensor(opened, NULL, NULL, &tensor), "name is NULL");
    REFUSED(tl_fetch_all(opened, 1, NULL, &out), "names is NULL");
    REFUSED(tl_fetch_all(opened, 1, (const char *[]){NULL}, &out), "entry 0: its name is NULL");
    OK(tl_set_free(opened));
    REFUSED(tl_publish(world, "s", 1, 1, NULL, &in), "names is NULL");
    REFUSED(tl_publish_in_place(world, "s", 1, 1, NULL, &in), "names is NULL");
    REFUSED(tl_publish(world, "s", 1, 1, (const char *[]){NULL}, &in), "entry 0: its name is NULL");
    REFUSED(tl_publish(world, "s", 1, (size_t)-1, names, &in), "names has");

    char longest[1026] = "";
    memset(longest, 'n', 1024);
    send_int(0, longest, 5);
    EXPECT(recv_int(0, longest) == 5);
    longest[1024] = 'n';
    REFUSED(tl_send(world, 0, longest, &in), "name");
    REFUSED(tl_recv(world, 0, longest, &out), "name");
}

static void null_results(void) {
    REFUSED(tl_join(NULL), "world is NULL");
    REFUSED(tl_join_with_all_gather(0, 1, copy, NULL, NULL), "world is NULL");
    REFUSED(tl_join_with_all_gather(0, 1, NULL, NULL, &handle), "all_gather is NULL");
    REFUSED(tl_join_with_broadcast(0, 1, keep, NULL, NULL), "world is NULL");
    REFUSED(tl_join_with_broadcast(0, 1, NULL, NULL, &handle), "broadcast is NULL");
    REFUSED(tl_duplicate(world, NULL), "duplicate is NULL");
    REFUSED(tl_with_timeout(world, 1, NULL), "handle is NULL");
    REFUSED(tl_cancel_new(NULL), "cancel is NULL");
    tl_cancel *cancel;
    OK(tl_cancel_new(&cancel));
    REFUSED(tl_with_cancel(world, cancel, NULL), "handle is NULL");
    OK(tl_cancel_free(cancel));
    REFUSED(tl_alive(world, NULL, 4, &count), "ranks is NULL");
    REFUSED(tl_alive(world, results, 4, NULL), "count is NULL");
    REFUSED(tl_transport(world, 0, NULL), "name is NULL");
    REFUSED(tl_counter(world, "bytes_sent", NULL), "total is NULL");
    REFUSED(tl_empty(world, TL_INT32, 1, four, NULL), "tensor is NULL");
    REFUSED(tl_zeros(world, TL_INT32, 1, four, NULL), "tensor is NULL");
    OK(tl_zeros(world, TL_INT32, 1, four, &tensor));
    REFUSED(tl_tensor_array(tensor, NULL), "array is NULL");
    OK(tl_tensor_free(tensor));
    REFUSED(tl_register(world, &out, NULL), "registration is NULL");

    REFUSED(tl_start_send(world, 0, "x", &in, NULL), "pending is NULL");
    REFUSED(tl_start_send_in_place(world, 0, "x", &in, NULL), "pending is NULL");
    REFUSED(tl_recv_tensor(world, 0, "x", NULL), "tensor is NULL");
    REFUSED(tl_recv_any_tensor(world, NULL, "x", NULL, NULL), "tensor is NULL");
    REFUSED(tl_start_recv(world, 0, "x", &out, NULL), "pending is NULL");
    REFUSED(tl_start_recv_prefix(world, 0, "x", &out, NULL), "pending is NULL");
    REFUSED(tl_start_recv_tensor(world, 0, "x", NULL), "pending is NULL");
    REFUSED(tl_start_recv_any(world, NULL, "x", &out, NULL), "pending is NULL");
    REFUSED(tl_start_recv_any_prefix(world, NULL, "x", &out, NULL), "pending is NULL");
    REFUSED(tl_start_recv_any_tensor(world, NULL, "x", NULL), "pending is NULL");
    REFUSED(tl_probe(world, 0, "x", NULL, NULL), "found is NULL");
    REFUSED(tl_probe_any(world, NULL, "x", NULL, NULL), "found is NULL");
    OK(tl_probe(world, 0, "x", &flag, NULL));
    EXPECT(!flag);

    OK(tl_start_recv_tensor(world, 0, "x", &pending));
    REFUSED(tl_wait(NULL, &envelope), "pending is NULL");
    REFUSED(tl_wait(&pending, NULL), "envelope cannot be NULL");
    REFUSED(tl_is_ready(pending, NULL), "ready is NULL");
    REFUSED(tl_wait_any(1, NULL, &count), "pendings is NULL");
    REFUSED(tl_wait_any(1, &pending, NULL), "index is NULL");
    REFUSED(tl_wait_any(0, NULL, &count), "pendings");
    REFUSED(tl_wait_any(1, (tl_pending *[]){NULL}, &count), "pendings has only NULL");
    REFUSED(tl_wait_any_timeout(1, NULL, 1, &count), "pendings is NULL");
    REFUSED(tl_wait_any_timeout(1, &pending, 1, NULL), "index is NULL");
    REFUSED(tl_wait_all(1, NULL, &envelope), "pendings is NULL");
    REFUSED(tl_wait_all(1, &pending, NULL), "cannot be NULL");
    REFUSED(tl_on_completion(NULL, never_called, NULL), "pending is NULL");
    REFUSED(tl_on_completion(&pending, NULL, NULL), "callback is NULL");
    send_int(0, "x", 8);
    OK(tl_wait(&pending, &envelope));
    EXPECT_INTS(tl_tensor_data(envelope.tensor), 8);
    OK(tl_tensor_free(envelope.tensor));

    tl_set *opened = published();
    REFUSED(tl_open(world, 0, "set", NULL), "set is NULL");
    REFUSED(tl_open_version(world, 0, "set", 1, NULL), "set is NULL");
    REFUSED(tl_open_at_least(world, 0, "set", 1, NULL), "set is NULL");
    REFUSED(tl_fetch_tensor(opened, "x", NULL, NULL), "tensor is NULL");
    OK(tl_set_info(opened, NULL, NULL));
    OK(tl_set_entry(opened, 0, NULL, NULL));
    OK(tl_set_free(opened));

    REFUSED(tl_group_new(world, "g", NULL, 0, NULL), "group is NULL");
    REFUSED(tl_group_split(fresh(), 0, 0, NULL), "part is NULL");
    REFUSED(tl_group_with_timeout(fresh(), 1, NULL), "handle is NULL");
    REFUSED(tl_all_gatherv(fresh(), &in, NULL, NULL), "tensor is NULL");
    REFUSED(tl_gatherv(fresh(), &in, 0, NULL, NULL), "tensor is NULL");
    REFUSED(tl_all_to_allv(fresh(), &in, four, NULL, NULL), "tensor is NULL");
    REFUSED(tl_start_group_barrier(fresh(), NULL), "pending is NULL");
    REFUSED(tl_start_all_reduce(fresh(), &in, &out, TL_SUM, NULL), "pending is NULL");
    REFUSED(tl_start_reduce(fresh(), &in, &out, TL_SUM, 0, NULL), "pending is NULL");
    REFUSED(tl_start_scan(fresh(), &in, &out, TL_SUM, NULL), "pending is NULL");
    REFUSED(tl_start_exclusive_scan(fresh(), &in, &out, TL_SUM, NULL), "pending is NULL");
    REFUSED(tl_start_all_reduce_loc(fresh(), &in, NULL, &out, &at, TL_MIN, NULL), "pending is NULL");
    REFUSED(tl_start_broadcast(fresh(), &out, 0, NULL), "pending is NULL");
    REFUSED(tl_start_all_gather(fresh(), &in, &out, NULL), "pending is NULL");
    REFUSED(tl_start_gather(fresh(), &in, &out, 0, NULL), "pending is NULL");
    REFUSED(tl_start_scatter(fresh(), &in, &out, 0, NULL), "pending is NULL");
    REFUSED(tl_start_reduce_scatter(fresh(), &in, &out, TL_SUM, NULL), "pending is NULL");
    REFUSED(tl_start_all_to_all(fresh(), &in, &out, NULL), "pending is NULL");
    REFUSED(tl_start_all_gatherv(fresh(), &in, NULL, NULL), "pending is NULL");
    REFUSED(tl_start_gatherv(fresh(), &in, 0, NULL, NULL), "pending is NULL");
    REFUSED(tl_start_scatterv(fresh(), &in, four, &out, 0, NULL), "pending is NULL");
    REFUSED(tl_start_reduce_scatterv(fresh(), &in, four, &out, TL_SUM, NULL), "pending is NULL");
    REFUSED(tl_start_all_to_allv(fresh(), &in, four, NULL, NULL), "pending is NULL");

    // A call that fails leaves no stale handle behind.
    handle = world;
    REFUSED(tl_with_timeout(NULL, 1, &handle), "world is NULL");
    EXPECT(handle == NULL);
}

// What a message says of an argument: its name, and then what is wrong with it.
static const char *about(const char *argument, const char *fault) {
    static char words[200];
    snprintf(words, sizeof words, "%s%s", argument, fault);
    return words;
}

static void refuse_destination(const tl_array *wrong, const char *fault) {
    const char *words = about("into", fault);
    REFUSED(tl_recv(world, 0, "x", wrong), words);
    REFUSED(tl_recv_prefix(world, 0, "x", wrong, NULL), words);
    REFUSED(tl_recv_any(world, NULL, "x", wrong, NULL), words);
    REFUSED(tl_recv_any_prefix(world, NULL, "x", wrong, NULL), words);
    REFUSED(tl_start_recv(world, 0, "x", wrong, &pending), words);
    REFUSED(tl_start_recv_prefix(world, 0, "x", wrong, &pending), words);
    REFUSED(tl_start_recv_any(world, NULL, "x", wrong, &pending), words);
    REFUSED(tl_start_recv_any_prefix(world, NULL, "x", wrong, &pending), words);
    tl_set *opened = published();
    REFUSED(tl_fetch(opened, "x", NULL, wrong), words);
    REFUSED(tl_fetch_all(opened, 1, names, wrong), wrong ? "entry 0" : "arrays is NULL");
    OK(tl_set_free(opened));

    words = about("output", fault);
    BOTH_REFUSE(all_reduce, fresh(), words, &in, wrong, TL_SUM);
    BOTH_REFUSE(reduce, fresh(), words, &in, wrong, TL_SUM, 0);
    BOTH_REFUSE(scan, fresh(), words, &in, wrong, TL_SUM);
    BOTH_REFUSE(exclusive_scan, fresh(), words, &in, wrong, TL_SUM);
    BOTH_REFUSE(all_reduce_loc, fresh(), words, &in, NULL, wrong, &at, TL_MIN);
    BOTH_REFUSE(all_gather, fresh(), words, &in, wrong);
    BOTH_REFUSE(gather, fresh(), words, &in, wrong, 0);
    BOTH_REFUSE(scatter, fresh(), words, &in, wrong, 0);
    BOTH_REFUSE(reduce_scatter, fresh(), words, &in, wrong, TL_SUM);
    BOTH_REFUSE(all_to_all, fresh(), words, &in, wrong);
    BOTH_REFUSE(scatterv, fresh(), words, &in, four, wrong, 0);
    BOTH_REFUSE(reduce_scatterv, fresh(), words, &in, four, wrong, TL_SUM);
    BOTH_REFUSE(all_reduce_loc, fresh(), about("found_at", fault), &in, NULL, &out, wrong, TL_MIN);
}

static void refuse_array(const tl_array *wrong, const char *fault) {
    const char *words = about("array", fault);
    REFUSED(tl_register(world, wrong, &registration), words);
    REFUSED(tl_send(world, 0, "x", wrong), words);
    REFUSED(tl_start_send(world, 0, "x", wrong, &pending), words);
    REFUSED(tl_start_send_in_place(world, 0, "x", wrong, &pending), words);
    REFUSED(tl_publish(world, "s", 1, 1, names, wrong), wrong ? words : "arrays is NULL");
    REFUSED(tl_publish_in_place(world, "s", 1, 1, names, wrong), wrong ? words : "arrays is NULL");
    BOTH_REFUSE(broadcast, fresh(), words, wrong, 0);

    words = about("input", fault);
    BOTH_REFUSE(all_reduce, fresh(), words, wrong, &out, TL_SUM);
    BOTH_REFUSE(reduce, fresh(), words, wrong, &out, TL_SUM, 0);
    BOTH_REFUSE(scan, fresh(), words, wrong, &out, TL_SUM);
    BOTH_REFUSE(exclusive_scan, fresh(), words, wrong, &out, TL_SUM);
    BOTH_REFUSE(all_reduce_loc, fresh(), words, wrong, NULL, &out, &at, TL_MIN);
    BOTH_REFUSE(all_gather, fresh(), words, wrong, &out);
    BOTH_REFUSE(gather, fresh(), words, wrong, &out, 0);
    BOTH_REFUSE(scatter, fresh(), words, wrong, &out, 0);
    BOTH_REFUSE(reduce_scatter, fresh(), words, wrong, &out, TL_SUM);
    BOTH_REFUSE(all_to_all, fresh(), words, wrong, &out);
    BOTH_REFUSE(scatterv, fresh(), words, wrong, four, &out, 0);
    BOTH_REFUSE(reduce_scatterv, fresh(), words, wrong, four, &out, TL_SUM);
    BOTH_REFUSE_V(all_gatherv, fresh(), words, wrong, NULL);
    BOTH_REFUSE_V(gatherv, fresh(), words, wrong, 0, NULL);
    BOTH_REFUSE_V(all_to_allv, fresh(), words, wrong, four, NULL);
    if (wrong) {
        BOTH_REFUSE(all_reduce_loc, fresh(), about("locations", fault), &in, wrong, &out, &at, TL_MIN);
    }
    refuse_destination(wrong, fault);
}

static void wrong_arrays(void) {
    refuse_array(NULL, " is NULL");
    refuse_array(INTS(NULL, 4), ": data is NULL");
    refuse_array(INTS(values, -4), ": the shape cannot be [-4]");
    refuse_array(REF(tl_vector(values, 0, 4)), ": the dtype 0");
    refuse_array(REF(tl_vector(values, -1, 4)), ": the dtype -1");
    refuse_array(REF(tl_vector(values, 256 + TL_INT32, 4)), ": the dtype 259");
    refuse_array(REF(tl_vector(values, TL_STRING, 4)), ": the dtype 7");
    refuse_array(&(tl_array){.data = values, .dtype = TL_INT32, .ndim = -1}, ": ndim");
    refuse_array(&(tl_array){.data = values, .dtype = TL_INT32, .ndim = TL_MAX_DIMS + 1}, ": ndim");
}

static void arrays_larger_than_memory(void) {
    refuse_array(INTS(values, INT64_MAX), ": ");
    refuse_array(REF(tl_matrix(values, TL_INT32, 1LL << 40, 1LL << 40, 1LL << 40)), ": ");
}

static void strides_larger_than_memory(void) {
    const int64_t steps[] = {INT64_MAX, INT64_MIN};
    for (size_t index = 0; index < LENGTH(steps); index++) {
        const tl_array *wrong = REF(tl_strided(values, TL_INT32, 4, steps[index]));
        REFUSED(tl_send(world, 0, "x", wrong), "array: ");
        refuse_destination(wrong, ": ");
    }
}

static void destinations_that_overlap_themselves(void) {
    const tl_array *overlapping_rows = REF(tl_matrix(results, TL_INT32, 2, 2, 1));
    OK(tl_send(world, 0, "x", REF(tl_matrix(values, TL_INT32, 2, 2, 2))));
    REFUSED(tl_recv(world, 0, "x", overlapping_rows), "");
    OK(tl_recv(world, 0, "x", REF(tl_matrix(results, TL_INT32, 2, 2, 0))));
    EXPECT(memcmp(results, values, 4 * sizeof(int32_t)) == 0);
}

static void wrong_shapes(void) {
    REFUSED(tl_zeros(world, 99, 1, four, &tensor), "dtype 99");
    REFUSED(tl_empty(world, TL_STRING, 1, four, &tensor), "dtype 7");
    REFUSED(tl_zeros(world, TL_INT32, -1, four, &tensor), "ndim cannot be -1");
    REFUSED(tl_empty(world, TL_INT32, 1 << 20, four, &tensor), "ndim is 1048576");
    REFUSED(tl_zeros(world, TL_INT32, 1, NULL, &tensor), "shape is NULL");
    REFUSED(tl_empty(world, TL_INT32, 1, NULL, &tensor), "shape is NULL");
    REFUSED(tl_zeros(world, TL_INT32, 2, (int64_t[]){2, -3}, &tensor), "shape[1] cannot be -3");
    REFUSED(tl_zeros(world, TL_INT32, 2, (int64_t[]){INT64_MAX, 4}, &tensor), "shape");
    FAILS(tl_empty(world, TL_INT32, 1, (int64_t[]){1LL << 50}, &tensor), TL_RESOURCE_EXHAUSTED, "ARENA_LIMIT");
    REFUSED(tl_register(world, REF(tl_strided(values, TL_INT32, 2, 2)), &registration), "contiguous");

    OK(tl_send(world, 0, "x", &in));
    REFUSED(tl_recv(world, 0, "x", INTS(results, 3)), "int32[4]");
    REFUSED(tl_recv(world, 0, "x", REF(tl_matrix(results, TL_INT32, 2, 2, 2))), "int32[4]");
    REFUSED(tl_recv(world, 0, "x", REF(tl_vector(results, TL_FLOAT32, 4))), "float32");
    REFUSED(tl_recv_any(world, NULL, "x", INTS(results, 3), NULL), "int32[4]");
    REFUSED(tl_recv_prefix(world, 0, "x", INTS(results, 3), NULL), "int32[4]");
    REFUSED(tl_recv_prefix(world, 0, "x", &at, NULL), "int64");
    OK(tl_recv(world, 0, "x", &out));

    tl_set *opened = published();
    REFUSED(tl_set_entry(opened, 1, &text, NULL), "index is 1");
    REFUSED(tl_fetch(opened, "x", NULL, INTS(results, 3)), "shape [4]");
    REFUSED(tl_fetch(opened, "x", &(tl_part){.axis = -1}, &out), "part->axis cannot be -1");
    REFUSED(tl_fetch(opened, "x", &(tl_part){.axis = 1}, &out), "axis");
    REFUSED(tl_fetch(opened, "x", &(tl_part){.start = -1}, &out), "part->start cannot be -1");
    REFUSED(tl_fetch(opened, "x", &(tl_part){.stop = -1}, &out), "part->stop cannot be -1");
    REFUSED(tl_fetch_tensor(opened, "x", &(tl_part){.stop = 5}, &tensor), "past its axis 0");
    REFUSED(tl_fetch_tensor(opened, "x", &(tl_part){.start = 3, .stop = 2}, &tensor), "ends before it starts");
    REFUSED(tl_fetch_tensor(opened, "x", &(tl_part){.count = 1}, &tensor), "part->indexes is NULL");
    REFUSED(tl_fetch_tensor(opened, "x", &(tl_part){.indexes = four, .count = 1}, &tensor), "4");
    OK(tl_set_free(opened));

    REFUSED(tl_all_reduce(fresh(), &in, INTS(results, 3), TL_SUM), "int32[3]");
    REFUSED(tl_all_reduce(fresh(), &in, &at, TL_SUM), "int64");
    REFUSED(tl_all_gather(fresh(), &in, INTS(results, 3)), "int32[3]");
    BOTH_REFUSE(all_reduce_loc, fresh(), "found_at must be int64[4]", &in, NULL, &out, &in, TL_MIN);
    BOTH_REFUSE(scatterv, fresh(), "counts is NULL", &in, NULL, &out, 0);
    BOTH_REFUSE(reduce_scatterv, fresh(), "counts is NULL", &in, NULL, &out, TL_SUM);
    BOTH_REFUSE_V(all_to_allv, fresh(), "counts is NULL", &in, NULL, NULL);
    BOTH_REFUSE_V(all_to_allv, fresh(), "counts[0] cannot be -1", &in, (int64_t[]){-1}, NULL);
    REFUSED(tl_all_to_allv(fresh(), &in, (int64_t[]){5}, NULL, &tensor), "counts");
}

static void refuse_sources(const tl_sources *wrong, const char *words) {
    REFUSED(tl_recv_any(world, wrong, "x", &out, NULL), words);
    REFUSED(tl_recv_any_prefix(world, wrong, "x", &out, NULL), words);
    REFUSED(tl_recv_any_tensor(world, wrong, "x", &tensor, NULL), words);
    REFUSED(tl_start_recv_any(world, wrong, "x", &out, &pending), words);
    REFUSED(tl_start_recv_any_prefix(world, wrong, "x", &out, &pending), words);
    REFUSED(tl_start_recv_any_tensor(world, wrong, "x", &pending), words);
    REFUSED(tl_probe_any(world, wrong, "x", &flag, NULL), words);
    REFUSED(tl_wait_probe_any(world, wrong, "x", NULL), words);
}

static void wrong_ranks(void) {
    const int wrongs[] = {-1, 1, INT32_MIN, INT32_MAX};
    for (size_t index = 0; index < LENGTH(wrongs); index++) {
        int wrong = wrongs[index];
        REFUSED(tl_send(world, wrong, "x", &in), ": to ");
        REFUSED(tl_start_send(world, wrong, "x", &in, &pending), ": to ");
        REFUSED(tl_start_send_in_place(world, wrong, "x", &in, &pending), ": to ");
        REFUSED(tl_recv(world, wrong, "x", &out), "source");
        REFUSED(tl_recv_prefix(world, wrong, "x", &out, NULL), "source");
        REFUSED(tl_recv_tensor(world, wrong, "x", &tensor), "source");
        REFUSED(tl_start_recv(world, wrong, "x", &out, &pending), "source");
        REFUSED(tl_start_recv_prefix(world, wrong, "x", &out, &pending), "source");
        REFUSED(tl_start_recv_tensor(world, wrong, "x", &pending), "source");
        REFUSED(tl_probe(world, wrong, "x", &flag, NULL), "source");
        REFUSED(tl_wait_probe(world, wrong, "x", NULL), "source");
        refuse_sources(&(tl_sources){.ranks = &wrong, .count = 1}, "sources->ranks");
        REFUSED(tl_open(world, wrong, "set", &set), "source");
        REFUSED(tl_open_version(world, wrong, "set", 1, &set), "source");
        REFUSED(tl_open_at_least(world, wrong, "set", 1, &set), "source");
        REFUSED(tl_transport(world, wrong, &text), "peer");
        REFUSED(tl_group_new(world, "g", &wrong, 1, &part), "ranks");
        REFUSED_WITH(tl_group_rank(fresh(), wrong), -1, "index");
        BOTH_REFUSE(reduce, fresh(), "root", &in, &out, TL_SUM, wrong);
        BOTH_REFUSE(broadcast, fresh(), "root", &out, wrong);
        BOTH_REFUSE(gather, fresh(), "root", &in, &out, wrong);
        BOTH_REFUSE(scatter, fresh(), "root", &in, &out, wrong);
        BOTH_REFUSE(scatterv, fresh(), "root", &in, four, &out, wrong);
        BOTH_REFUSE_V(gatherv, fresh(), "root", &in, wrong, NULL);
        REFUSED(tl_join_with_all_gather(wrong, 1, copy, NULL, &handle), "rank");
        REFUSED(tl_join_with_broadcast(wrong, 1, keep, NULL, &handle), "rank");
    }
    REFUSED(tl_recv(world, -1, "x", &out), "tl_recv_any");
    refuse_sources(&(tl_sources){.count = 1}, "sources->ranks is NULL");
    REFUSED(tl_recv_any(world, &(tl_sources){.ranks = &rank, .count = 0}, "x", &out, NULL), "sources is empty");
    REFUSED(tl_group_new(world, "g", NULL, 1, &part), "ranks is NULL");
    REFUSED(tl_group_new(world, "g", (int[]){0, 0}, 2, &part), "rank");
    REFUSED(tl_group_new(world, "g", &rank, 0, &part), "rank");
    REFUSED(tl_alive(world, NULL, 0, &count), "capacity is 0");
    EXPECT(count == 1);
}

static void wrong_sizes(void) {
    const int wrongs[] = {-1, 0, INT32_MAX};
    for (size_t index = 0; index < LENGTH(wrongs); index++) {
        REFUSED(tl_join_with_all_gather(0, wrongs[index], copy, NULL, &handle), "size");
        REFUSED(tl_join_with_broadcast(0, wrongs[index], keep, NULL, &handle), "size");
    }
}

static void wrong_ops(void) {
    const tl_op wrongs[] = {0, -1, TL_BXOR + 1};
    for (size_t index = 0; index < LENGTH(wrongs); index++) {
        BOTH_REFUSE(all_reduce, fresh(), "op is", &in, &out, wrongs[index]);
        BOTH_REFUSE(reduce, fresh(), "op is", &in, &out, wrongs[index], 0);
        BOTH_REFUSE(scan, fresh(), "op is", &in, &out, wrongs[index]);
        BOTH_REFUSE(exclusive_scan, fresh(), "op is", &in, &out, wrongs[index]);
        BOTH_REFUSE(all_reduce_loc, fresh(), "op is", &in, NULL, &out, &at, wrongs[index]);
        BOTH_REFUSE(reduce_scatter, fresh(), "op is", &in, &out, wrongs[index]);
        BOTH_REFUSE(reduce_scatterv, fresh(), "op is", &in, four, &out, wrongs[index]);
    }
    const tl_array *floats = REF(tl_vector(results, TL_FLOAT32, 4));
    const tl_array *records = REF(tl_records(results, 2, 8));
    REFUSED(tl_all_reduce(fresh(), &in, &out, TL_MEAN), "int32");
    REFUSED(tl_all_reduce(fresh(), floats, floats, TL_BXOR), "float32");
    REFUSED(tl_all_reduce(fresh(), records, records, TL_SUM), "record");
    REFUSED(tl_all_reduce_loc(fresh(), &in, NULL, &out, &at, TL_SUM), "Sum");
}

static void wrong_timeouts(void) {
    const double wrongs[] = {-1, NAN, -INFINITY};
    OK(tl_start_send(world, 0, "x", &in, &pending));
    for (size_t index = 0; index < LENGTH(wrongs); index++) {
        REFUSED(tl_with_timeout(world, wrongs[index], &handle), "seconds");
        REFUSED(tl_group_with_timeout(fresh(), wrongs[index], &part), "seconds");
        REFUSED(tl_wait_any_timeout(1, &pending, wrongs[index], &count), "seconds");
    }
    OK(tl_wait_any_timeout(1, &pending, INFINITY, &count));
    OK(tl_wait(&pending, NULL));
    OK(tl_with_timeout(world, INFINITY, &handle));
    OK(tl_recv(handle, 0, "x", &out));
    OK(tl_world_free(handle));
}

static void *fail_on_this_thread(void *unused) {
    EXPECT(strcmp(tl_error_message(), "") == 0 && tl_error_rank() == -1);
    REFUSED(tl_barrier(NULL), "world is NULL");
    return unused;
}

static void errors_are_kept_by_thread(void) {
    EXPECT(tl_refuse("ours") == TL_INVALID_ARGUMENT);
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, fail_on_this_thread, NULL) == 0 && pthread_join(thread, NULL) == 0);
    OK(tl_barrier(world));
    EXPECT(strcmp(tl_error_message(), "ours") == 0 && tl_error_rank() == -1);

    EXPECT(tl_refuse(tl_error_message()) == TL_INVALID_ARGUMENT && strcmp(tl_error_message(), "ours") == 0);
    EXPECT(tl_refuse(NULL) == TL_INVALID_ARGUMENT && strstr(tl_error_message(), "message is NULL"));
    char huge[10000] = "";
    memset(huge, 'm', sizeof huge - 1);
    EXPECT(tl_refuse(huge) == TL_INVALID_ARGUMENT && strspn(tl_error_message(), "m") > 200);

    EXPECT(strcmp(tl_status_name(TL_OK), "TL_OK") == 0);
    EXPECT(strcmp(tl_status_name(TL_DATA_LOSS), "TL_DATA_LOSS") == 0);
    EXPECT(strstr(tl_status_name(-1), "unknown") && strstr(tl_status_name(2), "unknown"));
    EXPECT(strcmp(tl_version(), VERSION) == 0);
}

static const struct scenario SCENARIOS[] = {
    SCENARIO(wrong_handles),
    SCENARIO(wrong_names),
    SCENARIO(null_results),
    SCENARIO(wrong_arrays),
    SCENARIO(arrays_larger_than_memory),
    SCENARIO(strides_larger_than_memory),
    SCENARIO(destinations_that_overlap_themselves),
    SCENARIO(wrong_shapes),
    SCENARIO(wrong_ranks),
    SCENARIO(wrong_sizes),
    SCENARIO(wrong_ops),
    SCENARIO(wrong_timeouts),
    SCENARIO(errors_are_kept_by_thread),
};

int main(int argc, char **argv) {
    in = tl_vector(values, TL_INT32, 4);
    out = tl_vector(results, TL_INT32, 4);
    at = tl_vector(places, TL_INT64, 4);
    join(1);
    RUN_SCENARIO(SCENARIOS, argc, argv);
    leave();
}
