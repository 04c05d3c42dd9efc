// Every collective among three ranks, as a call that waits and as one that is started.

#include "job.h"

static tl_group *all;
static bool is_started;
static tl_pending *pending;

#define CALL(function, ...)                                                                                            \
    do {                                                                                                               \
        OK(is_started ? tl_start_##function(all, __VA_ARGS__, &pending) : tl_##function(all, __VA_ARGS__));            \
        OK(is_started ? tl_wait(&pending, NULL) : TL_OK);                                                              \
    } while (0)

// The same for one that makes `tensor`.
#define MAKE(tensor, function, ...)                                                                                    \
    do {                                                                                                               \
        tl_envelope made = {0};                                                                                        \
        OK(is_started ? tl_start_##function(all, __VA_ARGS__, &pending)                                                \
                      : tl_##function(all, __VA_ARGS__, &made.tensor));                                                \
        OK(is_started ? tl_wait(&pending, &made) : TL_OK);                                                             \
        tensor = made.tensor;                                                                                          \
    } while (0)

// Runs `calls` in each form, and then with the members differing in which they use.
static void in_each_form(void (*calls)(void)) {
    for (int form = 0; form < 3; form++) {
        is_started = form == 2 ? rank == 1 : form;
        calls();
    }
}

static void reduce_in_every_way(void) {
    const int ours = (int[]){7, 3, 14}[rank];
    const int expected[][2] = {{TL_SUM, 24}, {TL_PRODUCT, 294}, {TL_MIN, 3},  {TL_MAX, 14},
                               {TL_BAND, 2}, {TL_BOR, 15},      {TL_BXOR, 10}};
    int result = 0;
    for (size_t index = 0; index < LENGTH(expected); index++) {
        CALL(all_reduce, INT(&ours), INT(&result), expected[index][0]);
        EXPECT(result == expected[index][1]);
    }
    double mean = ours;
    CALL(all_reduce, REF(tl_scalar(&mean, TL_FLOAT64)), REF(tl_scalar(&mean, TL_FLOAT64)), TL_MEAN);
    EXPECT(mean == 8);

    result = -1;
    CALL(reduce, INT(&ours), rank == 1 ? INT(&result) : NULL, TL_SUM, 1);
    EXPECT(result == (rank == 1 ? 24 : -1));
    result = ours;
    CALL(reduce, INT(&result), INT(&result), TL_SUM, 2);
    EXPECT(result == (rank == 2 ? 24 : ours));
    CALL(scan, INT(&ours), INT(&result), TL_SUM);
    EXPECT(result == ((int[]){7, 10, 24})[rank]);
    CALL(exclusive_scan, INT(&ours), INT(&result), TL_SUM);
    EXPECT(result == ((int[]){0, 7, 10})[rank]);

    int64_t place = 0;
    int64_t label = 50 + rank;
    const tl_array *found_at = REF(tl_scalar(&place, TL_INT64));
    CALL(all_reduce_loc, INT(&ours), NULL, INT(&result), found_at, TL_MIN);
    EXPECT(result == 3 && place == 1);
    CALL(all_reduce_loc, INT(&ours), REF(tl_scalar(&label, TL_INT64)), INT(&result), found_at, TL_MAX);
    EXPECT(result == 14 && place == 52);

    int rows[] = {rank, 10, 20};
    int results[2] = {-1, -1};
    CALL(reduce_scatter, INTS(rows, 3), INTS(results, 1), TL_SUM);
    EXPECT_INTS(results, rank == 0 ? 3 : 30 * rank, -1);
    const int64_t counts[] = {1, 0, 2};
    results[0] = -1;
    CALL(reduce_scatterv, INTS(rows, 3), counts, INTS(results, counts[rank]), TL_SUM);
    EXPECT_INTS(results, ((int[]){3, -1, 30})[rank], rank == 2 ? 60 : -1);
}

static void reductions(void) {
    in_each_form(reduce_in_every_way);
}

static void move_in_every_way(void) {
    OK(is_started ? tl_start_group_barrier(all, &pending) : tl_group_barrier(all));
    OK(is_started ? tl_wait(&pending, NULL) : TL_OK);

    const int ours[] = {10 * rank, 10 * rank + 1, 10 * rank + 2};
    int got[6] = {rank, rank};
    CALL(broadcast, INTS(got, 2), 2);
    EXPECT_INTS(got, 2, 2, 0);
    CALL(all_gather, INTS(ours, 2), INTS(got, 6));
    EXPECT_INTS(got, 0, 1, 10, 11, 20, 21);
    CALL(all_gather, INT(ours + 2), REF(tl_strided(got, TL_INT32, 3, 2)));
    EXPECT_INTS(got, 2, 1, 12, 11, 22, 21);
    CALL(gather, INTS(ours + 1, 2), rank == 1 ? REF(tl_matrix(got, TL_INT32, 3, 2, 2)) : NULL, 1);
    if (rank == 1) {
        EXPECT_INTS(got, 1, 2, 11, 12, 21, 22);
    }
    CALL(scatter, rank == 1 ? INTS(ours, 3) : NULL, INTS(got, 1), 1);
    EXPECT(got[0] == 10 + rank);
    CALL(all_to_all, INTS(ours, 3), INTS(got, 3));
    EXPECT_INTS(got, rank, 10 + rank, 20 + rank);

    const int64_t counts[] = {1, 0, 2};
    got[0] = got[1] = -1;
    CALL(scatterv, rank == 2 ? INTS(ours, 3) : NULL, rank == 2 ? counts : NULL, INTS(got, counts[rank]), 2);
    EXPECT_INTS(got, ((int[]){20, -1, 21})[rank], rank == 2 ? 22 : -1);

    tl_tensor *tensor;
    int64_t received[3] = {0};
    MAKE(tensor, all_gatherv, INTS(ours, counts[rank]), received);
    EXPECT_INTS(tl_tensor_data(tensor), 0, 20, 21);
    EXPECT(memcmp(received, counts, sizeof counts) == 0);
    OK(tl_tensor_free(tensor));
    MAKE(tensor, gatherv, INTS(ours, rank), 0, received);
    EXPECT((tensor != NULL) == (rank == 0));
    if (tensor) {
        EXPECT_INTS(tl_tensor_data(tensor), 10, 20, 21);
        EXPECT(received[0] == 0 && received[1] == 1 && received[2] == 2);
    }
    OK(tl_tensor_free(tensor));
    MAKE(tensor, all_to_allv, INTS(ours, 3), counts, received);
    EXPECT(received[0] == counts[rank] && received[1] == counts[rank] && received[2] == counts[rank]);
    if (rank == 2) {
        EXPECT_INTS(tl_tensor_data(tensor), 1, 2, 11, 12, 21, 22);
    }
    OK(tl_tensor_free(tensor));
    MAKE(tensor, all_to_allv, INTS(ours, 3), (int64_t[]){1, 1, 1}, NULL);
    EXPECT_INTS(tl_tensor_data(tensor), rank, 10 + rank, 20 + rank);
    OK(tl_tensor_free(tensor));
}

static void moves(void) {
    in_each_form(move_in_every_way);
}

static void gather_into_a_flat_array(void) {
    const int ours[] = {10 * rank, 10 * rank + 1};
    int got[6] = {0};
    OK(tl_gather(all, INTS(ours, 2), INTS(got, 6), 0));
    if (rank == 0) {
        EXPECT_INTS(got, 0, 1, 10, 11, 20, 21);
    }
}

static void all_gather_in_place(void) {
    int values[] = {-1, -1, -1};
    values[rank] = 10 + rank;
    OK(tl_all_gather(all, INT(values + rank), INTS(values, 3)));
    EXPECT_INTS(values, 10, 11, 12);
}

static void reduce_large_strided_arrays(void) {
    enum { COUNT = 600000 };
    int *input = counting(2 * COUNT, rank);
    int *output = counting(COUNT, 0);
    CALL(all_reduce, REF(tl_strided(input, TL_INT32, COUNT, 2)),
         REF(tl_strided(output + COUNT - 1, TL_INT32, COUNT, -1)), TL_SUM);
    const tl_array *odd = REF(tl_strided(input + 1, TL_INT32, COUNT, 2));
    CALL(all_reduce, odd, odd, TL_MAX);
    int wrong = 0;
    for (int index = 0; index < COUNT; index++) {
        wrong += output[COUNT - 1 - index] != 6 * index + 3;
        wrong += input[2 * index] != 2 * index + rank || input[2 * index + 1] != 2 * index + 3;
    }
    EXPECT(wrong == 0);
    free(input);
    free(output);
}

static void large_strided_arrays(void) {
    in_each_form(reduce_large_strided_arrays);
}

static void a_collective_that_is_freed_still_ends(void) {
    int sum = rank;
    OK(tl_start_all_reduce(all, INT(&sum), INT(&sum), TL_SUM, &pending));
    OK(rank == 0 ? tl_pending_free(pending) : tl_wait(&pending, NULL));
    EXPECT(rank == 0 || sum == 3);
    OK(tl_group_barrier(all));
}

static void smaller_groups(void) {
    EXPECT(tl_group_index(all) == rank && tl_group_size(all) == 3 && tl_group_rank(all, 2) == 2);
    tl_group *groups[2] = {all, NULL};
    OK(tl_group_split(all, rank == 1 ? -1 : 7, -rank, &groups[0]));
    if (rank == 1) {
        EXPECT(groups[0] == NULL);
        return;
    }
    OK(tl_group_new(world, "ends", (int[]){2, 0}, 2, &groups[1]));
    for (int index = 0; index < 2; index++) {
        tl_group *ends = groups[index];
        EXPECT(tl_group_size(ends) == 2 && tl_group_index(ends) == (rank == 0) && tl_group_rank(ends, 0) == 2);
        int value = rank;
        OK(tl_broadcast(ends, INT(&value), 0));
        EXPECT(value == 2);
        OK(tl_group_free(ends));
    }
}

static void one_wrong_argument_fails_every_member(void) {
    int value = 0;
    REFUSED(tl_all_reduce(all, rank == 1 ? NULL : INT(&value), INT(&value), TL_SUM), "input is NULL");
    REFUSED(tl_group_barrier(all), "input is NULL");
}

static void a_wrapper_s_refusal_fails_every_member(void) {
    if (rank == 1) {
        EXPECT(tl_group_refuse(NULL, "no group") == TL_INVALID_ARGUMENT);
        EXPECT(tl_group_refuse(all, "counts is too short") == TL_INVALID_ARGUMENT);
    }
    REFUSED(tl_group_barrier(all), "counts is too short");
}

static void a_timeout_names_who_had_not_come(void) {
    if (rank == 0) {
        tl_group *pair;
        tl_group *hurried;
        OK(tl_group_new(world, "pair", (int[]){0, 2}, 2, &pair));
        OK(tl_group_with_timeout(pair, 0.02, &hurried));
        FAILS(tl_group_barrier(hurried), TL_DEADLINE_EXCEEDED, "rank 2");
        OK(tl_group_free(hurried));
        OK(tl_group_free(pair));
    }
    OK(tl_group_barrier(all));
}

static const struct scenario SCENARIOS[] = {
    SCENARIO(reductions),
    SCENARIO(moves),
    SCENARIO(gather_into_a_flat_array),
    SCENARIO(all_gather_in_place),
    SCENARIO(large_strided_arrays),
    SCENARIO(a_collective_that_is_freed_still_ends),
    SCENARIO(smaller_groups),
    SCENARIO(one_wrong_argument_fails_every_member),
    SCENARIO(a_wrapper_s_refusal_fails_every_member),
    SCENARIO(a_timeout_names_who_had_not_come),
};

int main(int argc, char **argv) {
    join(3);
    OK(tl_group_new(world, "all", NULL, 0, &all));
    RUN_SCENARIO(SCENARIOS, argc, argv);
    OK(tl_group_free(all));
    leave();
}
