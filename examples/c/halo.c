// Heat spreads over a square plate whose top edge is hot. Each rank has a block of the plate, and before every
// Jacobi step it exchanges the edges of that with its four neighbours.
//
//   cc -O2 halo.c $(pkg-config --cflags --libs tensorlane) -o halo
//   tensorlane launch -n 4 -- ./halo [SIDE [STEPS]]
//
// The residual is the same for any number of ranks.

#include <stdio.h>
#include <stdlib.h>

#include <tensorlane.h>

#define CHECK(call)                                                                                            \
    do {                                                                                                       \
        if ((call) != TL_OK) {                                                                                 \
            fprintf(stderr, "halo: %s\n", tl_error_message());                                                 \
            exit(1);                                                                                           \
        }                                                                                                      \
    } while (0)

// A side's opposite differs from it in the lowest bit.
enum { NORTH, SOUTH, WEST, EAST, SIDES };

enum { LONG_ROW = 8192 };

// An edge is sent under the direction in which it travels.
static const char *const TOWARDS[SIDES] = {"north", "south", "west", "east"};

// Its cells are a row-major matrix, with one more row or column on each side for the halo.
struct block {
    int64_t rows;
    int64_t columns;
    int neighbours[SIDES]; // -1 at the edge of the plate
};

// The block's own row or column on one side if `depth` is 1, and the halo beyond that if it is 0.
static tl_array line(const struct block *block, double *cells, int side, int64_t depth) {
    int64_t width = block->columns + 2;
    if (side == NORTH || side == SOUTH) {
        int64_t row = side == NORTH ? depth : block->rows + 1 - depth;
        return tl_vector(&cells[row * width + 1], TL_FLOAT64, block->columns);
    }
    int64_t column = side == WEST ? depth : block->columns + 1 - depth;
    return tl_strided(&cells[width + column], TL_FLOAT64, block->rows, width);
}

// No send waits for its receiver, so the order cannot deadlock. The cells are in registered memory, so a neighbour
// can read a row where it is. For a long one, that saves more than the wait for the neighbour costs.
static void exchange(tl_world *world, const struct block *block, double *cells) {
    tl_pending *sends[SIDES] = {NULL};
    for (int side = 0; side < SIDES; side++) {
        int to = block->neighbours[side];
        if (to < 0) {
            continue;
        }
        tl_array edge = line(block, cells, side, 1);
        if (side <= SOUTH && block->columns >= LONG_ROW) {
            CHECK(tl_start_send_in_place(world, to, TOWARDS[side], &edge, &sends[side]));
        } else {
            CHECK(tl_send(world, to, TOWARDS[side], &edge));
        }
    }
    for (int side = 0; side < SIDES; side++) {
        if (block->neighbours[side ^ 1] >= 0) {
            tl_array halo = line(block, cells, side ^ 1, 0);
            CHECK(tl_recv(world, block->neighbours[side ^ 1], TOWARDS[side], &halo));
        }
    }
    CHECK(tl_wait_all(SIDES, sends, NULL));
}

// One Jacobi step. Gives the largest change of a cell.
static double relax(const struct block *block, const double *cells, double *next) {
    int64_t width = block->columns + 2;
    double largest = 0;
    for (int64_t row = 1; row <= block->rows; row++) {
        for (int64_t at = row * width + 1; at <= row * width + block->columns; at++) {
            next[at] = 0.25 * ((cells[at - width] + cells[at + width]) + (cells[at - 1] + cells[at + 1]));
            double change = next[at] > cells[at] ? next[at] - cells[at] : cells[at] - next[at];
            largest = change > largest ? change : largest;
        }
    }
    return largest;
}

// Cuts the plate into as square a grid of blocks as the number of ranks allows.
static struct block block_of(int rank, int size, int64_t side) {
    int across = 1;
    for (int factor = 1; factor * factor <= size; factor++) {
        across = size % factor == 0 ? factor : across;
    }
    int down = size / across;
    int y = rank / across;
    int x = rank % across;
    struct block block;
    block.rows = side * (y + 1) / down - side * y / down;
    block.columns = side * (x + 1) / across - side * x / across;
    block.neighbours[NORTH] = y > 0 ? rank - across : -1;
    block.neighbours[SOUTH] = y < down - 1 ? rank + across : -1;
    block.neighbours[WEST] = x > 0 ? rank - 1 : -1;
    block.neighbours[EAST] = x < across - 1 ? rank + 1 : -1;
    return block;
}

int main(int argc, char **argv) {
    tl_world *world;
    CHECK(tl_join(&world));
    int64_t side = argc > 1 ? atoi(argv[1]) : 300;
    int steps = argc > 2 ? atoi(argv[2]) : 500;
    if (side < tl_size(world) || steps < 1) {
        fprintf(stderr, "usage: halo [SIDE [STEPS]], with a SIDE of at least the number of ranks\n");
        return 2;
    }
    tl_group *all;
    CHECK(tl_group_new(world, "all", NULL, 0, &all));

    struct block block = block_of(tl_rank(world), tl_size(world), side);
    int64_t shape[] = {block.rows + 2, block.columns + 2};
    tl_tensor *grids[2];
    for (int grid = 0; grid < 2; grid++) {
        CHECK(tl_zeros(world, TL_FLOAT64, 2, shape, &grids[grid]));
        double *top = tl_tensor_data(grids[grid]);
        for (int64_t column = 0; column < shape[1] && block.neighbours[NORTH] < 0; column++) {
            top[column] = 1;
        }
    }

    double residual = 0;
    for (int step = 0; step < steps; step++) {
        double *cells = tl_tensor_data(grids[step % 2]);
        exchange(world, &block, cells);
        residual = relax(&block, cells, tl_tensor_data(grids[1 - step % 2]));
        tl_array largest = tl_scalar(&residual, TL_FLOAT64);
        CHECK(tl_all_reduce(all, &largest, &largest, TL_MAX));
    }
    if (tl_rank(world) == 0) {
        printf("residual after %d steps: %.17g\n", steps, residual);
    }

    CHECK(tl_tensor_free(grids[0]));
    CHECK(tl_tensor_free(grids[1]));
    CHECK(tl_group_free(all));
    CHECK(tl_close(world));
    return 0;
}
