// Sends, receives and probes among three ranks. Rank 0 receives.

#include "job.h"

// Sizes that travel inside the offer, in one read, and in chunks.
static const int64_t COUNTS[] = {3, 5000, 1 << 20};

static void world_describes_itself(void) {
    int ranks[4];
    size_t count;
    OK(tl_alive(world, ranks, LENGTH(ranks), &count));
    EXPECT(count == 3);
    EXPECT_INTS(ranks, 0, 1, 2);

    const char *transport;
    OK(tl_transport(world, (rank + 1) % 3, &transport));
    EXPECT(strcmp(transport, getenv("TENSORLANE_TRANSPORT")) == 0);

    uint64_t before;
    uint64_t after;
    OK(tl_counter(world, "bytes_sent", &before));
    send_int((rank + 1) % 3, "ring", rank);
    EXPECT(recv_int((rank + 2) % 3, "ring") == (rank + 2) % 3);
    OK(tl_counter(world, "bytes_sent", &after));
    EXPECT(after == before + sizeof(int));
}

static void every_dtype(void) {
    static const struct {
        tl_dtype dtype;
        size_t size;
    } dtypes[] = {
        {TL_BOOL, 1},          {TL_INT8, 1},            {TL_UINT8, 1},              {TL_INT16, 2},
        {TL_UINT16, 2},        {TL_INT32, 4},           {TL_UINT32, 4},             {TL_INT64, 8},
        {TL_UINT64, 8},        {TL_FLOAT16, 2},         {TL_BFLOAT16, 2},           {TL_FLOAT32, 4},
        {TL_FLOAT64, 8},       {TL_COMPLEX64, 8},       {TL_COMPLEX128, 16},        {TL_FLOAT8_E5M2, 1},
        {TL_FLOAT8_E4M3FN, 1}, {TL_FLOAT8_E4M3FNUZ, 1}, {TL_FLOAT8_E4M3B11FNUZ, 1}, {TL_FLOAT8_E5M2FNUZ, 1},
        {TL_FLOAT8_E4M3, 1},   {TL_FLOAT8_E3M4, 1},     {TL_FLOAT8_E8M0FNU, 1},     {TL_RECORD, 1},
    };
    EXPECT(tl_dtype_size(TL_STRING) == 0 && tl_dtype_size(0) == 0 && tl_dtype_size(-1) == 0);
    for (size_t index = 0; index < LENGTH(dtypes); index++) {
        tl_dtype dtype = dtypes[index].dtype;
        size_t bytes = 3 * dtypes[index].size;
        EXPECT(tl_dtype_size(dtype) == dtypes[index].size);
        char *values = memset(malloc(bytes), rank, bytes);
        if (rank == 1) {
            OK(tl_send(world, 0, "x", REF(tl_vector(values, dtype, 3))));
        } else if (rank == 0) {
            tl_envelope envelope;
            OK(tl_wait_probe(world, 1, "x", &envelope));
            EXPECT(envelope.dtype == dtype && envelope.ndim == 1 && envelope.shape[0] == 3);
            OK(tl_recv(world, 1, "x", REF(tl_vector(values, dtype, 3))));
            EXPECT(memchr(values, 0, bytes) == NULL);
        }
        free(values);
    }
}

static void tensors_and_odd_shapes(void) {
    tl_array most_axes = {.data = &rank, .dtype = TL_INT32, .ndim = TL_MAX_DIMS};
    for (int axis = 0; axis < TL_MAX_DIMS; axis++) {
        most_axes.shape[axis] = 1;
    }
    tl_tensor *tensor;
    tl_array array;
    if (rank == 1) {
        OK(tl_zeros(world, TL_INT32, 2, (int64_t[]){2, 3}, &tensor));
        OK(tl_tensor_array(tensor, &array));
        ((int *)tl_tensor_data(tensor))[4] = 7;
        OK(tl_send(world, 0, "x", &array));
        OK(tl_tensor_free(tensor));
        OK(tl_empty(world, TL_INT32, 0, NULL, &tensor));
        *(int *)tl_tensor_data(tensor) = 9;
        OK(tl_tensor_array(tensor, &array));
        OK(tl_send(world, 0, "x", &array));
        OK(tl_tensor_free(tensor));
        OK(tl_send(world, 0, "x", INTS(NULL, 0)));
        OK(tl_send(world, 0, "x", &most_axes));
    } else if (rank == 0) {
        OK(tl_recv_tensor(world, 1, "x", &tensor));
        OK(tl_tensor_array(tensor, &array));
        EXPECT(array.dtype == TL_INT32 && array.ndim == 2 && array.shape[0] == 2 && array.shape[1] == 3);
        EXPECT(array.data == tl_tensor_data(tensor));
        EXPECT_INTS(array.data, 0, 0, 0, 0, 7, 0);
        OK(tl_tensor_free(tensor));
        EXPECT(recv_int(1, "x") == 9);
        OK(tl_recv(world, 1, "x", INTS(NULL, 0)));
        int value = 0;
        most_axes.data = &value;
        OK(tl_recv(world, 1, "x", &most_axes));
        EXPECT(value == 1);
    }
}

// `count` ints that are `step` apart in `cells`, from its end if that is negative.
static tl_array spaced(int *cells, int64_t count, int64_t step) {
    return tl_strided(step > 0 ? cells : cells + (count - 1) * -step, TL_INT32, count, step);
}

static void pass_strided(int64_t count, int64_t from_step, int64_t to_step, bool is_started) {
    int64_t step = rank == 0 ? to_step : from_step;
    int64_t length = (count - 1) * llabs(step) + 1;
    int *cells = memset(malloc(length * sizeof(int)), 0xff, length * sizeof(int));
    tl_array array = spaced(cells, count, step);
    int *first = array.data;
    if (rank == 1) {
        for (int64_t index = 0; index < count; index++) {
            first[index * step] = (int)index;
        }
        OK(tl_send(world, 0, "x", &array));
    } else if (rank == 0) {
        tl_pending *pending;
        OK(is_started ? tl_start_recv(world, 1, "x", &array, &pending) : tl_recv(world, 1, "x", &array));
        OK(is_started ? tl_wait(&pending, NULL) : TL_OK);
        int64_t wrong = 0;
        for (int64_t index = 0; index < count; index++) {
            wrong += first[index * step] != index;
            first[index * step] = -1;
        }
        EXPECT(wrong == 0 && cells[0] == -1 && memcmp(cells, cells + 1, (length - 1) * sizeof(int)) == 0);
    }
    free(cells);
}

static void strides(void) {
    const int64_t steps[][2] = {{1, 1}, {2, 1}, {1, 2}, {-1, 1}, {1, -2}, {-2, 3}};
    for (size_t size = 0; size < LENGTH(COUNTS) && rank < 2; size++) {
        for (size_t index = 0; index < LENGTH(steps); index++) {
            pass_strided(COUNTS[size], steps[index][0], steps[index][1], false);
            pass_strided(COUNTS[size], steps[index][0], steps[index][1], true);
        }
    }
}

static void blocks_of_matrices(void) {
    int *cells = counting(12, 0);
    if (rank == 1) {
        OK(tl_send(world, 0, "x", REF(tl_matrix(cells + 5, TL_INT32, 2, 2, 4))));
        OK(tl_send(world, 0, "x", &(tl_array){cells, TL_INT32, 2, {3, 2}, {4, 12}}));
        OK(tl_send(world, 0, "x", &(tl_array){cells + 1, TL_INT32, 2, {3, 2}, {0, 4}}));
    } else if (rank == 0) {
        OK(tl_recv(world, 1, "x", REF(tl_matrix(cells + 4, TL_INT32, 2, 2, -3))));
        EXPECT_INTS(cells, 0, 9, 10, 3, 5, 6, 6);
        OK(tl_recv(world, 1, "x", REF(tl_matrix(cells, TL_INT32, 3, 2, 2))));
        EXPECT_INTS(cells, 0, 3, 1, 4, 2, 5);
        OK(tl_recv(world, 1, "x", REF(tl_matrix(cells, TL_INT32, 3, 2, 2))));
        EXPECT_INTS(cells, 1, 2, 1, 2, 1, 2);
    }
    free(cells);
}

static void prefixes(void) {
    for (size_t size = 0; size < LENGTH(COUNTS); size++) {
        int64_t count = COUNTS[size];
        for (int form = 0; form < 4 && rank < 2; form++) {
            int *values = counting(2 * count + 2, rank == 1 ? 100 : 0);
            const tl_array *room = INTS(values, 2 * count + 2);
            tl_envelope envelope;
            tl_pending *pending = NULL;
            if (rank == 1) {
                OK(tl_send(world, 0, "x", REF(tl_matrix(values, TL_INT32, 2, count, count))));
            } else {
                OK(form == 0   ? tl_recv_prefix(world, 1, "x", room, &envelope)
                   : form == 1 ? tl_recv_any_prefix(world, NULL, "x", room, &envelope)
                   : form == 2 ? tl_start_recv_prefix(world, 1, "x", room, &pending)
                               : tl_start_recv_any_prefix(world, NULL, "x", room, &pending));
                OK(pending ? tl_wait(&pending, &envelope) : TL_OK);
                EXPECT(envelope.source == 1 && envelope.dtype == TL_INT32 && envelope.count == 2 * count);
                EXPECT(envelope.ndim == 2 && envelope.shape[0] == 2 && envelope.shape[1] == count && !envelope.tensor);
                EXPECT(counts_from(values, 2 * count, 100) && counts_from(values + 2 * count, 2, 2 * (int)count));
            }
            free(values);
        }
    }
}

static void prefix_of_a_strided_array(void) {
    int values[] = {1, 2, 3, 4, 5, 6};
    if (rank == 1) {
        OK(tl_send(world, 0, "x", INTS(values + 4, 2)));
        OK(tl_send(world, 0, "x", INTS(NULL, 0)));
    } else if (rank == 0) {
        tl_envelope envelope;
        OK(tl_recv_prefix(world, 1, "x", REF(tl_strided(values, TL_INT32, 3, 2)), NULL));
        OK(tl_recv_prefix(world, 1, "x", INTS(values, 6), &envelope));
        EXPECT(envelope.count == 0);
        EXPECT_INTS(values, 5, 2, 6, 4, 5, 6);
    }
}

static void records(void) {
    struct particle {
        double mass;
        int cell;
        int owner;
    } particles[3] = {{0.5, 1, rank}, {1.5, 2, rank}, {2.5, 3, rank}};
    if (rank == 1) {
        OK(tl_send(world, 0, "x", REF(tl_records(particles + 1, 2, sizeof *particles))));
    } else if (rank == 0) {
        tl_envelope envelope;
        REFUSED(tl_recv_prefix(world, 1, "x", REF(tl_records(particles, 4, 12)), &envelope), "record");
        OK(tl_recv_prefix(world, 1, "x", REF(tl_records(particles, 3, sizeof *particles)), &envelope));
        EXPECT(envelope.dtype == TL_RECORD && envelope.count == 2 && envelope.shape[1] == sizeof *particles);
        EXPECT(particles[0].mass == 1.5 && particles[1].cell == 3 && particles[1].owner == 1);
        EXPECT(particles[2].owner == 0);
    }
}

// Receives an int from any of `sources` with one of the four calls that can, and gives its sender.
static int recv_any_by(int form, const tl_sources *sources, int *value) {
    tl_envelope envelope = {.source = -1};
    tl_pending *pending = NULL;
    OK(form == 0   ? tl_recv_any(world, sources, "x", INT(value), &envelope.source)
       : form == 1 ? tl_recv_any_tensor(world, sources, "x", &envelope.tensor, &envelope.source)
       : form == 2 ? tl_start_recv_any(world, sources, "x", INT(value), &pending)
                   : tl_start_recv_any_tensor(world, sources, "x", &pending));
    OK(pending ? tl_wait(&pending, &envelope) : TL_OK);
    if (form % 2) {
        *value = *(int *)tl_tensor_data(envelope.tensor);
        OK(tl_tensor_free(envelope.tensor));
    }
    return envelope.source;
}

static void any_source_is_fair_and_ordered(void) {
    enum { EACH = 40 };
    if (rank != 0) {
        for (int index = 0; index < EACH; index++) {
            send_int(0, "x", 100 * rank + index);
        }
        send_int(0, "sent", 0);
        return;
    }
    recv_int(1, "sent");
    recv_int(2, "sent");
    int taken[3] = {0};
    for (int index = 0; index < 2 * EACH; index++) {
        int value = 0;
        int source = recv_any_by(index / 2 % 4, index % 3 ? NULL : &(tl_sources){0}, &value);
        EXPECT((source == 1 || source == 2) && value == 100 * source + taken[source]++);
        EXPECT(abs(taken[1] - taken[2]) <= 1);
    }
}

static void any_source_keeps_to_its_list(void) {
    for (int index = 0; index < 4; index++) {
        send_int(0, "x", 100 * rank + index);
    }
    for (int source = 2; source >= 0 && rank == 0; source--) {
        for (int form = 0; form < 4; form++) {
            int value = 0;
            EXPECT(recv_any_by(form, &(tl_sources){.ranks = &source, .count = 1}, &value) == source);
            EXPECT(value == 100 * source + form);
        }
    }
}

static void probes(void) {
    int *values = counting(6000, rank);
    const tl_array *array = REF(tl_matrix(values, TL_INT32, 3, 2000, 2000));
    if (rank == 2) {
        recv_int(0, "go");
        OK(tl_send(world, 0, "x", array));
    } else if (rank == 0) {
        bool found = true;
        tl_envelope seen[4];
        OK(tl_probe(world, 2, "x", &found, &seen[0]));
        EXPECT(!found && seen[0].source == -1);
        OK(tl_probe_any(world, NULL, "x", &found, NULL));
        EXPECT(!found);
        tl_world *hurried = impatient();
        FAILS(tl_wait_probe(hurried, 2, "x", NULL), TL_DEADLINE_EXCEEDED, "'x'");
        FAILS(tl_wait_probe_any(hurried, NULL, "x", NULL), TL_DEADLINE_EXCEEDED, "'x'");
        OK(tl_world_free(hurried));

        send_int(2, "go", 0);
        OK(tl_wait_probe_any(world, NULL, "x", &seen[0]));
        OK(tl_wait_probe(world, 2, "x", &seen[1]));
        OK(tl_probe(world, 2, "x", &found, &seen[2]));
        EXPECT(found);
        OK(tl_probe_any(world, NULL, "x", &found, &seen[3]));
        EXPECT(found);
        for (size_t index = 0; index < LENGTH(seen); index++) {
            EXPECT(seen[index].source == 2 && seen[index].dtype == TL_INT32 && seen[index].count == 6000);
            EXPECT(seen[index].ndim == 2 && seen[index].shape[1] == 2000 && !seen[index].tensor);
        }
        OK(tl_probe_any(world, &(tl_sources){.ranks = (int[]){1}, .count = 1}, "x", &found, NULL));
        EXPECT(!found);
        OK(tl_recv(world, 2, "x", array));
        EXPECT(counts_from(values, 6000, 2));
        OK(tl_probe(world, 2, "x", &found, NULL));
        EXPECT(!found);
    }
    free(values);
}

static void sends_copy_unless_in_place(void) {
    enum { COUNT = 100000 };
    int *values = counting(COUNT, rank);
    const tl_array *array = INTS(values, COUNT);
    tl_registration *registration;
    OK(tl_register(world, array, &registration));
    if (rank == 1) {
        tl_pending *sends[3];
        OK(tl_start_send(world, 0, "x", array, &sends[0]));
        values[0] = -1;
        OK(tl_start_send_in_place(world, 0, "x", INTS(values + 1, COUNT - 1), &sends[1]));
        tl_tensor *tensor;
        OK(tl_empty(world, TL_INT32, 1, (int64_t[]){COUNT - 1}, &tensor));
        memcpy(tl_tensor_data(tensor), values + 1, (COUNT - 1) * sizeof(int));
        OK(tl_start_send_in_place(world, 0, "x", INTS(tl_tensor_data(tensor), COUNT - 1), &sends[2]));
        OK(tl_tensor_free(tensor));

        bool ready;
        OK(tl_is_ready(sends[0], &ready));
        EXPECT(!ready);
        send_int(0, "go", 0);
        OK(tl_wait_all(3, sends, NULL));
    } else if (rank == 0) {
        recv_int(1, "go");
        OK(tl_recv(world, 1, "x", array));
        EXPECT(counts_from(values, COUNT, 1));
        for (int send = 0; send < 2; send++) {
            memset(values, 0, COUNT * sizeof(int));
            OK(tl_recv(world, 1, "x", INTS(values, COUNT - 1)));
            EXPECT(counts_from(values, COUNT - 1, 2));
        }
    }
    OK(tl_deregister(registration));
    free(values);
}

static void duplicates_share_nothing(void) {
    tl_world *other;
    OK(tl_duplicate(world, &other));
    EXPECT(tl_rank(other) == rank && tl_size(other) == 3);
    int value = 1;
    OK(tl_send(other, (rank + 1) % 3, "x", INT(&value)));
    send_int((rank + 1) % 3, "x", 2);
    EXPECT(recv_int((rank + 2) % 3, "x") == 2);
    value = 0;
    OK(tl_recv(other, (rank + 2) % 3, "x", INT(&value)));
    EXPECT(value == 1);

    OK(tl_barrier(world));
    if (rank == 2) {
        OK(tl_abort(other, "the mesh is torn"));
    } else {
        FAILS(tl_recv(other, 2, "x", INT(&value)), TL_ABORTED, "the mesh is torn");
        EXPECT(tl_error_rank() == 2);
    }
    OK(tl_barrier(world));
    OK(tl_close(other));
}

static const struct scenario SCENARIOS[] = {
    SCENARIO(world_describes_itself),
    SCENARIO(every_dtype),
    SCENARIO(tensors_and_odd_shapes),
    SCENARIO(strides),
    SCENARIO(blocks_of_matrices),
    SCENARIO(prefixes),
    SCENARIO(prefix_of_a_strided_array),
    SCENARIO(records),
    SCENARIO(any_source_is_fair_and_ordered),
    SCENARIO(any_source_keeps_to_its_list),
    SCENARIO(probes),
    SCENARIO(sends_copy_unless_in_place),
    SCENARIO(duplicates_share_nothing),
};

int main(int argc, char **argv) {
    join(3);
    RUN_SCENARIO(SCENARIOS, argc, argv);
    leave();
}
