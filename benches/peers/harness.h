/* The timing and checking that the peers' programs share. It follows `tensorlane bench`: the same
 * number of rounds, one clock reading a round, the median, and the same work under "touch".
 *
 * Each program prints one line for each result: BENCH TOUCH BYTES MEDIAN_US. */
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
    size_t len, operations, samples, rounds;
    bool touch;
    double *clock;
} Timing;

static inline Timing start_timing(size_t len, bool touch, size_t operations) {
    size_t samples = ((size_t)1 << 30) / ((len > 8192 ? len : 8192) * operations);
    samples = samples < 10 ? 10 : samples;
    Timing timing = {len, operations, samples, samples + samples / 10 + 3, touch, NULL};
    timing.clock = (double *)malloc((timing.rounds + 1) * sizeof(double));
    require(timing.clock, "malloc");
    memset(timing.clock, 1, (timing.rounds + 1) * sizeof(double));
    return timing;
}

/* Rounds count from 1. */
static inline void read_clock(Timing *timing, size_t round) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    timing->clock[round] = now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static inline void finish_timing(Timing *timing, const char *bench, int rank) {
    double *times = timing->clock + timing->rounds - timing->samples;
    for (size_t i = 0; i < timing->samples; i++) times[i] = times[i + 1] - times[i];
    qsort(times, timing->samples, sizeof *times, ascending);
    double median = times[timing->samples / 2] / timing->operations;
    if (rank == 0) printf("%s %d %zu %.4f\n", bench, timing->touch, timing->len, median);
    free(timing->clock);
}
