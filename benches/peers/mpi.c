/* The benchmarks of `tensorlane bench` on MPI, with buffers on huge pages unless PLAIN_MEMORY is defined.
 * Usage: mpi BENCH BYTES, on two ranks or, for collectives, any number. */
#include "harness.h"
#include <mpi.h>

static int rank, size;
static void *source, *destination;

static void *allocate(size_t len) {
#ifdef PLAIN_MEMORY
    void *bytes = malloc(len);
#else
    len = round_up(len, HUGE_PAGE);
    void *bytes = aligned_alloc(HUGE_PAGE, len);
    if (bytes) madvise(bytes, len, MADV_HUGEPAGE);
#endif
    require(bytes, "there is memory");
    return memset(bytes, 0, len);
}

static void send_one(const Timing *timing, uint64_t stamp, char *source) {
    if (timing->touch) write_stamp(source, timing->len, stamp);
    MPI_Send(source, timing->len, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD);
}

static void receive_one(const Timing *timing, uint64_t stamp) {
    MPI_Recv(destination, timing->len, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (timing->touch) check_stamp(destination, timing->len, stamp);
}

/* The source has `room` bytes, through which the tensors rotate. */
static void latency(size_t len, bool touch, char *source, size_t room) {
    size_t at = 0;
    Timing timing = start_timing(len, touch, 2 * batch(len));
    for (size_t round = 1; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t stamp = round * 64; stamp < round * 64 + batch(len); stamp++) {
            if (rank == 1) receive_one(&timing, stamp);
            at = rotate(at, len, room);
            send_one(&timing, stamp, source + at);
            if (rank == 0) receive_one(&timing, stamp);
        }
    }
    if (!touch) check_stamp(destination, len, 8 - rank);
    finish_timing(&timing, "latency", rank);
}

/* As in the OSU benchmarks, a whole window shares one buffer at each end. */
static void bandwidth(size_t len) {
    MPI_Request requests[64];
    int window = len <= 1 << 20 ? 64 : 1;
    Timing timing = start_timing(len, false, window);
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
    finish_timing(&timing, "bandwidth", rank);
}

static void get(size_t len) {
    MPI_Win window;
    void *published;
    /* MPICH 4.0 misplaces windows that are not whole pages. */
    MPI_Win_allocate(round_up(len, 4096), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &published, &window);
    write_stamp(published, len, 7 + rank);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock_all(0, window);
    Timing timing = start_timing(len, false, batch(len));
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
    finish_timing(&timing, "get", rank);
}

static void all_reduce(size_t len) {
    float *values = source, *sums = destination;
    for (size_t i = 0; i < len / 4; i++) values[i] = i % 128 + rank % 2;
    Timing timing = start_timing(len, false, batch(len));
    for (size_t round = 1; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t i = 0; i < timing.operations; i++)
            MPI_Allreduce(values, sums, len / 4, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    for (size_t i = 0; i < len / 4; i++) require(sums[i] == i % 128 * size + size / 2, "the sum is right");
    finish_timing(&timing, "allreduce", rank);
}

static void broadcast(size_t len) {
    Timing timing = start_timing(len, false, batch(len));
    for (size_t round = 1, call = 0; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t i = 0; i < timing.operations; i++)
            MPI_Bcast(source, len, MPI_BYTE, call++ % size, MPI_COMM_WORLD);
    }
    check_stamp(source, len, 7);
    finish_timing(&timing, "broadcast", rank);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(argc == 3, "usage: mpi latency|bandwidth|get|allreduce|broadcast BYTES");
    pin(rank % 2);
    size_t len = strtoull(argv[2], NULL, 10);
    source = allocate(len);
    destination = allocate(len);
    write_stamp(source, len, 7 + rank);
    if (strcmp(argv[1], "latency") == 0) {
        latency(len, false, source, len);
        latency(len, true, source, len);
#ifndef PLAIN_MEMORY
        if (len < ROTATION) latency(len, true, allocate(len + ROTATION), len + ROTATION);
#endif
    } else if (strcmp(argv[1], "bandwidth") == 0) {
        bandwidth(len);
    } else if (strcmp(argv[1], "allreduce") == 0) {
        all_reduce(len);
    } else if (strcmp(argv[1], "broadcast") == 0) {
        broadcast(len);
    } else {
        get(len);
    }
    return MPI_Finalize();
}
