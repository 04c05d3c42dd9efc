/* The timing and checking that the peers' programs share. It follows `tensorlane bench`: the same
 * warm-up, one clock reading a round, the median, and the same work under "touch".
 *
 * A program stays running, so that contestants can take turns every few milliseconds. Each rank sleeps
 * on the pipe FOLDER/RANK, from which it reads lines of "WAY BYTES SAMPLES" until the pipe is closed.
 * Rank 0 prints "ready" once, and then "median MICROSECONDS" for each line. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define HUGE_PAGE ((size_t)2 << 20)
/* How much more than one tensor a sender has if it writes each to a new place, as tensorlane's arena does. */
#define ROTATION ((size_t)2 << 20)

static inline void require(bool ok, const char *what) {
    if (!ok) {
        fprintf(stderr, "failed: %s\n", what);
        exit(1);
    }
}

static inline size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }

/* Zeros, on huge pages unless PLAIN_MEMORY is defined. */
static inline void *allocate(size_t len) {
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

/* Moves to the rank-th core that this process may use. */
static inline void pin(int rank) {
    cpu_set_t allowed, only;
    require(sched_getaffinity(0, sizeof allowed, &allowed) == 0, "sched_getaffinity");
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (CPU_ISSET(core, &allowed) && rank-- == 0) {
            CPU_ZERO(&only);
            CPU_SET(core, &only);
            require(sched_setaffinity(0, sizeof only, &only) == 0, "sched_setaffinity");
        }
    }
}

static inline void write_stamp(void *bytes, size_t len, uint64_t stamp) {
    uint64_t *words = (uint64_t *)bytes;
    for (size_t i = 0; i < len / 8; i++) words[i] = stamp;
    __asm__ volatile("" : : "r"(bytes) : "memory");
}

static inline void check_stamp(const void *bytes, size_t len, uint64_t stamp) {
    const uint64_t *words = (const uint64_t *)bytes;
    uint64_t differences = 0;
    __asm__ volatile("" : : "r"(bytes) : "memory");
#pragma GCC unroll 4
    for (size_t i = 0; i < len / 8; i++) differences |= words[i] ^ stamp;
    require(differences == 0, "the data arrived whole");
}

/* Where the tensor after the one `at` goes, in a buffer of `room` bytes. */
static inline size_t rotate(size_t at, size_t len, size_t room) {
    at += round_up(len, 64);
    return at + len <= room ? at : 0;
}

/* How many round trips or reads make a sample. */
static inline size_t batch(size_t len) { return len <= 4096 ? 16 : 1; }

typedef struct {
    char way[32];
    size_t len;
    size_t samples;
} Turn;

static inline FILE *open_turns(const char *folder, int rank) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d", folder, rank);
    FILE *turns = fopen(path, "r");
    require(turns, "the folder has a pipe for this rank");
    return turns;
}

/* Call this once every rank has opened its pipe. */
static inline void say_ready(int rank) {
    if (rank == 0) puts("ready");
    fflush(stdout);
}

static inline bool next_turn(FILE *turns, Turn *turn) {
    return fscanf(turns, "%31s %zu %zu", turn->way, &turn->len, &turn->samples) == 3;
}

static inline bool is_way(const Turn *turn, const char *way) { return strcmp(turn->way, way) == 0; }

/* Call this once every rank has finished the turn. */
static inline void end_turn(int rank, double micros) {
    if (rank == 0) printf("median %.4f\n", micros);
    fflush(stdout);
}

typedef struct {
    size_t operations;
    size_t samples;
    size_t rounds;
    double *clock;
} Timing;

static inline Timing start_timing(size_t samples, size_t operations) {
    Timing timing = {operations, samples, samples + samples / 10 + 3, NULL};
    timing.clock = (double *)malloc((timing.rounds + 1) * sizeof(double));
    require(timing.clock, "malloc");
    memset(timing.clock, 1, (timing.rounds + 1) * sizeof(double));
    return timing;
}

static inline double now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

/* Rounds count from 1. */
static inline void read_clock(Timing *timing, size_t round) { timing->clock[round] = now_us(); }

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Gives the median microseconds of one operation. */
static inline double finish_timing(Timing *timing) {
    double *times = timing->clock + timing->rounds - timing->samples;
    for (size_t i = 0; i < timing->samples; i++) times[i] = times[i + 1] - times[i];
    qsort(times, timing->samples, sizeof *times, ascending);
    double micros = times[timing->samples / 2] / timing->operations;
    free(timing->clock);
    return micros;
}

/* Floats for the collectives: element i is `first + slope * ((start + i) % PERIOD)`. */
enum { PERIOD = 251 };

static inline void write_ramp(float *values, size_t count, size_t start, float first, float slope) {
    for (size_t i = 0; i < count && i < PERIOD; i++) values[i] = first + slope * ((start + i) % PERIOD);
    for (size_t at = PERIOD; at < count; at += PERIOD)
        memcpy(values + at, values, (count - at < PERIOD ? count - at : (size_t)PERIOD) * sizeof(float));
}

/* The check is exact, so repeated sums pass it only on a power of two of ranks. */
static inline void check_ramp(const float *values, size_t count, size_t start, float first, float slope) {
    float wanted[PERIOD];
    write_ramp(wanted, PERIOD, start, first, slope);
    for (size_t at = 0; at < count; at += PERIOD) {
        size_t len = (count - at < PERIOD ? count - at : (size_t)PERIOD) * sizeof(float);
        require(memcmp(values + at, wanted, len) == 0, "the result is right");
    }
}
