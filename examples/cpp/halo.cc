// An MPI program whose halo exchange and residual have moved to tensorlane. It solves the problem of ../c/halo.c
// once with each library, and fails unless every bit of the two results is the same.
//
//   cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
//   mpirun -n 4 build/halo [SIDE [STEPS]]

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include <mpi.h>
#include <tensorlane.hpp>
#include <tensorlane_mpi.h>

// A side's opposite differs from it in the lowest bit.
enum { NORTH, SOUTH, WEST, EAST, SIDES };

// A row-major matrix, with one more row or column on each side for the halo.
using Cells = std::vector<double>;

// A row or a column of those.
struct Line {
    double *first;
    int count;
    int step;
};

// This rank's part of the plate.
struct Block {
    int rows;
    int columns;
    std::array<int, SIDES> neighbours; // MPI_PROC_NULL at the edge of the plate

    Block(MPI_Comm grid, int side) {
        int blocks[2];
        int periodic[2];
        int at[2];
        MPI_Cart_get(grid, 2, blocks, periodic, at);
        MPI_Cart_shift(grid, 0, 1, &neighbours[NORTH], &neighbours[SOUTH]);
        MPI_Cart_shift(grid, 1, 1, &neighbours[WEST], &neighbours[EAST]);
        rows = side * (at[0] + 1) / blocks[0] - side * at[0] / blocks[0];
        columns = side * (at[1] + 1) / blocks[1] - side * at[1] / blocks[1];
    }

    int width() const { return columns + 2; }

    // The block's own row or column on one side if `depth` is 1, and the halo beyond that if it is 0.
    Line line(Cells &cells, int side, int depth) const {
        if (side == NORTH || side == SOUTH) {
            int row = side == NORTH ? depth : rows + 1 - depth;
            return {&cells[row * width() + 1], columns, 1};
        }
        int column = side == WEST ? depth : columns + 1 - depth;
        return {&cells[width() + column], rows, width()};
    }
};

// The program as it was.
struct WithMpi {
    MPI_Comm grid;

    void exchange(const Block &block, Cells &cells) const {
        for (int side = 0; side < SIDES; side++) {
            Line edge = block.line(cells, side, 1);
            Line halo = block.line(cells, side ^ 1, 0);
            MPI_Datatype line;
            MPI_Type_vector(edge.count, 1, edge.step, MPI_DOUBLE, &line);
            MPI_Type_commit(&line);
            MPI_Sendrecv(edge.first, 1, line, block.neighbours[side], side, halo.first, 1, line,
                         block.neighbours[side ^ 1], side, grid, MPI_STATUS_IGNORE);
            MPI_Type_free(&line);
        }
    }

    void maximise(double &value) const { MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, grid); }
};

// The same two calls on tensorlane. The world has the ranks of the communicator, and names take the place of tags.
struct WithTensorlane {
    static constexpr const char *TOWARDS[SIDES] = {"north", "south", "west", "east"};

    tensorlane::World world;
    tensorlane::Group all = world.group("all");

    // No send waits for its receiver, so the order cannot deadlock.
    void exchange(const Block &block, Cells &cells) const {
        for (int side = 0; side < SIDES; side++) {
            if (int to = block.neighbours[side]; to != MPI_PROC_NULL) {
                Line edge = block.line(cells, side, 1);
                world.send(to, TOWARDS[side], tensorlane::strided(edge.first, edge.count, edge.step));
            }
        }
        for (int side = 0; side < SIDES; side++) {
            if (int source = block.neighbours[side ^ 1]; source != MPI_PROC_NULL) {
                Line halo = block.line(cells, side ^ 1, 0);
                world.recv(source, TOWARDS[side], tensorlane::strided(halo.first, halo.count, halo.step));
            }
        }
    }

    void maximise(double &value) const { all.all_reduce(value, tensorlane::Reduce::Max); }
};

// One Jacobi step. Gives the largest change of a cell.
static double relax(const Block &block, const Cells &cells, Cells &next) {
    int width = block.width();
    double largest = 0;
    for (int row = 1; row <= block.rows; row++) {
        for (int at = row * width + 1; at <= row * width + block.columns; at++) {
            next[at] = 0.25 * ((cells[at - width] + cells[at + width]) + (cells[at - 1] + cells[at + 1]));
            largest = std::max(largest, std::abs(next[at] - cells[at]));
        }
    }
    return largest;
}

struct Solution {
    Cells cells;
    double residual;
};

static Solution solve(const Block &block, int steps, const auto &library) {
    Cells cells((block.rows + 2) * block.width());
    if (block.neighbours[NORTH] == MPI_PROC_NULL) {
        std::fill_n(cells.begin(), block.width(), 1.0);
    }
    Cells next = cells;
    double residual = 0;
    for (int step = 0; step < steps; step++) {
        library.exchange(block, cells);
        residual = relax(block, cells, next);
        library.maximise(residual);
        cells.swap(next);
    }
    return {cells, residual};
}

static bool is_bitwise_equal(const Solution &first, const Solution &second) {
    return std::memcmp(&first.residual, &second.residual, sizeof(double)) == 0 &&
           std::memcmp(first.cells.data(), second.cells.data(), first.cells.size() * sizeof(double)) == 0;
}

static int compare(MPI_Comm grid, int side, int steps) {
    Block block(grid, side);
    Solution theirs = solve(block, steps, WithMpi{grid});

    WithTensorlane library{tensorlane::World::join(grid)};
    Solution ours = solve(block, steps, library);
    int rank = library.world.rank();
    library.world.close();

    if (!is_bitwise_equal(ours, theirs)) {
        std::fprintf(stderr, "halo: rank %d's results differ from MPI's\n", rank);
        return 1;
    }
    if (rank == 0) {
        std::printf("residual after %d steps: %.17g\n", steps, ours.residual);
    }
    return 0;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    int size;
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int side = argc > 1 ? std::atoi(argv[1]) : 300;
    int steps = argc > 2 ? std::atoi(argv[2]) : 500;
    if (side < size || steps < 1) {
        std::fprintf(stderr, "usage: halo [SIDE [STEPS]], with a SIDE of at least the number of ranks\n");
        MPI_Finalize();
        return 2;
    }

    int blocks[2] = {0, 0};
    int periodic[2] = {0, 0};
    MPI_Comm grid;
    MPI_Dims_create(size, 2, blocks);
    MPI_Cart_create(MPI_COMM_WORLD, 2, blocks, periodic, 1, &grid);

    int status = 0;
    try {
        status = compare(grid, side, steps);
    } catch (const tensorlane::Error &error) {
        std::fprintf(stderr, "halo: %s\n", error.what());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Comm_free(&grid);
    MPI_Finalize();
    return status;
}
