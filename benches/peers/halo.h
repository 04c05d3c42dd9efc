/* What the two halo programs share. Two ranks are each other's neighbours on two opposite sides, so an exchange
 * moves two edges each way. As in a stencil, the edges are written before each exchange and the halos are read after
 * it, and that is timed too. */
#pragma once
#include "harness.h"

/* The cells across a block, between its two edges. */
enum { DEPTH = 16 };

typedef struct {
    size_t rows;
    size_t columns;
    /* The cells in an edge, and the steps along one and from one line to the next. */
    size_t count;
    size_t along;
    size_t across;
} Plate;

static inline Plate plate_of(size_t len, bool is_strided) {
    size_t count = len / 8;
    if (is_strided) return (Plate){count, DEPTH, count, DEPTH + 2, 1};
    return (Plate){DEPTH, count, count, 1, count + 2};
}

static inline size_t plate_bytes(const Plate *plate) { return (plate->rows + 2) * (plate->columns + 2) * 8; }

/* Lines 0 and DEPTH + 1 are the halos, and 1 and DEPTH are the edges. */
static inline double *line_of(const Plate *plate, double *cells, size_t number) {
    return cells + number * plate->across + plate->along;
}

static inline void write_line(const Plate *plate, double *first, uint64_t stamp) {
    if (plate->along == 1) return write_stamp(first, plate->count * 8, stamp);
    for (size_t i = 0; i < plate->count; i++) ((uint64_t *)first)[i * plate->along] = stamp;
}

static inline void check_line(const Plate *plate, const double *first, uint64_t stamp) {
    if (plate->along == 1) return check_stamp(first, plate->count * 8, stamp);
    uint64_t differences = 0;
    for (size_t i = 0; i < plate->count; i++) differences |= ((const uint64_t *)first)[i * plate->along] ^ stamp;
    require(differences == 0, "the halo arrived whole");
}

static inline double time_exchanges(const Turn *turn, const Plate *plate, double *cells, int rank,
                                    void (*exchange_edges)(const Plate *, double *)) {
    static uint64_t stamp;
    Timing timing = start_timing(turn->samples, batch(turn->len));
    for (size_t round = 1; round <= timing.rounds; round++) {
        read_clock(&timing, round);
        for (size_t i = 0; i < timing.operations; i++) {
            stamp += 4;
            write_line(plate, line_of(plate, cells, 1), stamp + rank);
            write_line(plate, line_of(plate, cells, DEPTH), stamp + 2 + rank);
            exchange_edges(plate, cells);
            check_line(plate, line_of(plate, cells, DEPTH + 1), stamp + 1 - rank);
            check_line(plate, line_of(plate, cells, 0), stamp + 3 - rank);
        }
    }
    return finish_timing(&timing);
}
