/* The calls of benches/calls.rs, in C. Usage: calls FOLDER. */
#include "harness.h"
#include <tensorlane.h>

static tl_world *world;
static tl_group *group;
static int rank;
static int other;

static void check(tl_status status) { require(status == TL_OK, status == TL_OK ? "" : tl_error_message()); }

static void send_one(uint64_t stamp) {
    tl_array array = tl_vector(&stamp, TL_UINT64, 1);
    check(tl_send(world, other, "ping", &array));
}

static void receive_one(uint64_t stamp) {
    uint64_t got = 0;
    tl_array array = tl_vector(&got, TL_UINT64, 1);
    check(tl_recv(world, other, "ping", &array));
    require(got == stamp, "the data arrived whole");
}

static void exchange(uint64_t stamp) {
    if (rank == 1) receive_one(stamp);
    send_one(stamp);
    if (rank == 0) receive_one(stamp);
}

static void all_reduce(uint64_t stamp) {
    uint64_t largest = stamp + rank;
    tl_array array = tl_vector(&largest, TL_UINT64, 1);
    check(tl_all_reduce(group, &array, &array, TL_MAX));
    require(largest == stamp + (rank > other ? rank : other), "the result is right");
}

static void probe(uint64_t stamp) {
    bool found;
    check(tl_probe(world, other, "nothing", &found, NULL));
    require(!found, "nothing is waiting");
}

int main(int argc, char **argv) {
    check(tl_join(&world));
    require(argc == 2, "usage: calls FOLDER");
    check(tl_group_new(world, "all", NULL, 0, &group));
    rank = tl_rank(world);
    other = tl_size(world) - 1 - rank;
    FILE *turns = open_turns(argv[1], rank);
    check(tl_barrier(world));
    say_ready(rank);
    for (Turn turn; next_turn(turns, &turn);) {
        void (*call)(uint64_t) = is_way(&turn, "exchange") ? exchange : is_way(&turn, "probe") ? probe : all_reduce;
        Timing timing = start_timing(turn.samples, batch(turn.len));
        for (size_t round = 1; round <= timing.rounds; round++) {
            read_clock(&timing, round);
            for (size_t i = 0; i < timing.operations; i++) call(round * 64 + i);
        }
        check(tl_barrier(world));
        end_turn(rank, finish_timing(&timing));
    }
    check(tl_close(world));
    return 0;
}
