/* The benchmarks of `tensorlane bench` on MPI. Usage: mpi FOLDER, on two ranks or, for collectives, four.
 * `play` lists the ways. */
#include "harness.h"
#include <mpi.h>

static int rank;
static int size;
/* The source has room to rotate through. Both are kept for as long as the turns have one size. */
static void *source;
static void *destination;

static void send_one(size_t len, bool touch, uint64_t stamp, char *from) {
    if (touch) write_stamp(from, len, stamp);
    MPI_Send(from, len, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD);
}

static void receive_one(size_t len, bool touch, uint64_t stamp) {
    MPI_Recv(destination, len, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (touch) check_stamp(destination, len, stamp);
}

/* The tensors rotate through `room` bytes of the source. */
static double latency(size_t len, size_t samples, bool touch, size_t room) {
    size_t at = 0;
    write_stamp(source, len, 7 + rank);
    Timing timing = start_timing(samples, 2 * batch(len));
    for (size_t round = 1; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t stamp = round * 64; stamp < round * 64 + batch(len); stamp++) {
            if (rank == 1) receive_one(len, touch, stamp);
            at = rotate(at, len, room);
            send_one(len, touch, stamp, (char *)source + at);
            if (rank == 0) receive_one(len, touch, stamp);
        }
    }
    if (!touch) check_stamp(destination, len, 8 - rank);
    return finish_timing(&timing);
}

/* As in the OSU benchmarks, a whole window shares one buffer at each end. */
static double bandwidth(size_t len, size_t samples) {
    MPI_Request requests[64];
    int window = len <= 1 << 20 ? 64 : 1;
    write_stamp(source, len, 7 + rank);
    Timing timing = start_timing(samples, window);
    for (size_t round = 1; round <= timing.rounds; round++) {
        for (int i = 0; i < window; i++) {
            if (rank == 0) MPI_Isend(source, len, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
            else MPI_Irecv(destination, len, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        }
        MPI_Status statuses[64];
        MPI_Waitall(window, requests, statuses);
        if (rank == 1) MPI_Send(NULL, 0, MPI_BYTE, 0, 1, MPI_COMM_WORLD);
        else {
            read_clock(&timing, round);
            MPI_Recv(NULL, 0, MPI_BYTE, 1, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
    }
    if (rank == 1) check_stamp(destination, len, 7);
    return finish_timing(&timing);
}

static double get(size_t len, size_t samples) {
    MPI_Win window;
    void *published;
    /* MPICH 4.0 misplaces windows that are not whole pages. */
    MPI_Win_allocate(round_up(len, 4096), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &published, &window);
    write_stamp(published, len, 7 + rank);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, window);
    Timing timing = start_timing(samples, batch(len));
    for (size_t round = 1; rank == 0 && round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t i = 0; i < timing.operations; i++) {
            MPI_Get(destination, len, MPI_BYTE, 1, 0, len, MPI_BYTE, window);
            MPI_Win_flush(1, window);
        }
    }
    if (rank == 0) check_stamp(destination, len, 8);
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    return finish_timing(&timing);
}

/* A call takes the root and the others different times, so a sample has each rank as the root equally often. */
static double broadcast(size_t len, size_t samples) {
    write_stamp(source, len, 7 + rank);
    Timing timing = start_timing(samples, round_up(batch(len), size));
    for (size_t round = 1; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t i = 0; i < timing.operations; i++) MPI_Bcast(source, len, MPI_BYTE, i % size, MPI_COMM_WORLD);
    }
    check_stamp(source, len, 7);
    return finish_timing(&timing);
}

static float sum_of_ranks(void) { return size * (size - 1) / 2; }

/* Each call multiplies the last one's sums by the number of ranks, so they are written anew before they overflow. */
static double all_reduce_in_place(size_t len, size_t samples) {
    float growth = 0;
    Timing timing = start_timing(samples, batch(len));
    for (size_t round = 1; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t i = 0; i < timing.operations; i++) {
            growth *= size;
            if (growth == 0 || growth >= 0x1p100f) {
                write_ramp(source, len / 4, 0, rank, 1);
                growth = 1;
            }
            MPI_Allreduce(MPI_IN_PLACE, source, len / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        }
    }
    check_ramp(source, len / 4, 0, sum_of_ranks() * growth, size * growth);
    return finish_timing(&timing);
}

static void all_reduce(size_t count) {
    MPI_Allreduce(source, destination, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void all_gather(size_t part) {
    MPI_Allgather(source, part, MPI_FLOAT, destination, part, MPI_FLOAT, MPI_COMM_WORLD);
}

static void reduce_scatter(size_t part) {
    MPI_Reduce_scatter_block(source, destination, part, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

/* Open MPI has other algorithms for this form than for the one above. */
static void reduce_scatter_by_counts(size_t part) {
    int counts[size];
    for (int i = 0; i < size; i++) counts[i] = part;
    MPI_Reduce_scatter(source, destination, counts, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void all_to_all(size_t part) {
    MPI_Alltoall(source, part, MPI_FLOAT, destination, part, MPI_FLOAT, MPI_COMM_WORLD);
}

/* Times `call(count)`, from the source to the destination. */
static double repeat(const Turn *turn, void (*call)(size_t), size_t count) {
    write_ramp(source, round_up(turn->len / 4, size), 0, rank, 1);
    Timing timing = start_timing(turn->samples, batch(turn->len));
    for (size_t round = 1; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t i = 0; i < timing.operations; i++) call(count);
    }
    return finish_timing(&timing);
}

static double play(const Turn *turn) {
    size_t len = turn->len;
    if (is_way(turn, "latency")) return latency(len, turn->samples, false, len);
    if (is_way(turn, "touch")) return latency(len, turn->samples, true, len);
    if (is_way(turn, "rotate")) return latency(len, turn->samples, true, len + ROTATION);
    if (is_way(turn, "bandwidth")) return bandwidth(len, turn->samples);
    if (is_way(turn, "get")) return get(len, turn->samples);
    if (is_way(turn, "broadcast")) return broadcast(len, turn->samples);
    if (is_way(turn, "inplace")) return all_reduce_in_place(len, turn->samples);

    size_t part = round_up(len / 4, size) / size;
    bool gathers = is_way(turn, "allgather");
    bool has_counts = is_way(turn, "counts");
    double micros;
    if (is_way(turn, "allreduce")) {
        micros = repeat(turn, all_reduce, len / 4);
        check_ramp(destination, len / 4, 0, sum_of_ranks(), size);
    } else if (has_counts || is_way(turn, "reducescatter")) {
        micros = repeat(turn, has_counts ? reduce_scatter_by_counts : reduce_scatter, part);
        check_ramp(destination, part, part * rank, sum_of_ranks(), size);
    } else {
        require(gathers || is_way(turn, "alltoall"), "the way is known");
        micros = repeat(turn, gathers ? all_gather : all_to_all, part);
        for (int from = 0; from < size; from++)
            check_ramp((float *)destination + part * from, part, gathers ? 0 : part * rank, from, 1);
    }
    return micros;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(argc == 2, "usage: mpi FOLDER");
    pin(rank % 2);
    FILE *turns = open_turns(argv[1], rank);
    MPI_Barrier(MPI_COMM_WORLD);
    say_ready(rank);
    size_t allocated = 0;
    for (Turn turn; next_turn(turns, &turn);) {
        size_t len = round_up(turn.len, 4 * size);
        if (len != allocated) {
            free(source);
            free(destination);
            source = allocate(len + ROTATION);
            destination = allocate(len);
            allocated = len;
        }
        /* The last turn's result must not pass for this one's. */
        memset(destination, 0, len);
        MPI_Barrier(MPI_COMM_WORLD);
        double micros = play(&turn);
        MPI_Barrier(MPI_COMM_WORLD);
        end_turn(rank, micros);
    }
    return MPI_Finalize();
}
