/* The halo exchange on MPI. Usage: halo_mpi FOLDER, on two ranks. A way is "rows" or "columns", then "-typed" or
 * "-packed" for columns, and then "-posted" if the receives come first or "-blocking" if they come after the sends. */
#include "halo.h"
#include <mpi.h>

static int rank;
static MPI_Datatype edge;
static bool is_packed;
static bool is_posted;
static double *packed;

static void copy_line(size_t count, double *to, size_t to_step, const double *from, size_t from_step) {
    for (size_t i = 0; i < count; i++) to[i * to_step] = from[i * from_step];
}

static void exchange_edges(const Plate *plate, double *cells) {
    double *edges[] = {line_of(plate, cells, 1), line_of(plate, cells, DEPTH)};
    double *halos[] = {line_of(plate, cells, DEPTH + 1), line_of(plate, cells, 0)};
    MPI_Request requests[4];
    MPI_Status statuses[4];
    for (int side = 0; side < 2 && is_posted; side++) {
        double *into = is_packed ? packed + (2 + side) * plate->count : halos[side];
        MPI_Irecv(into, 1, edge, 1 - rank, side, MPI_COMM_WORLD, &requests[2 + side]);
    }
    for (int side = 0; side < 2; side++) {
        double *from = is_packed ? packed + side * plate->count : edges[side];
        if (is_packed) copy_line(plate->count, from, 1, edges[side], plate->along);
        MPI_Isend(from, 1, edge, 1 - rank, side, MPI_COMM_WORLD, &requests[side]);
    }
    for (int side = 0; side < 2; side++) {
        double *into = is_packed ? packed + (2 + side) * plate->count : halos[side];
        if (is_posted) MPI_Wait(&requests[2 + side], statuses);
        else MPI_Recv(into, 1, edge, 1 - rank, side, MPI_COMM_WORLD, statuses);
        if (is_packed) copy_line(plate->count, halos[side], plate->along, into, 1);
    }
    MPI_Waitall(2, requests, statuses);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    require(argc == 2, "usage: halo_mpi FOLDER");
    pin(rank);
    FILE *turns = open_turns(argv[1], rank);
    MPI_Barrier(MPI_COMM_WORLD);
    say_ready(rank);
    double *cells = NULL;
    size_t allocated = 0;
    for (Turn turn; next_turn(turns, &turn);) {
        Plate plate = plate_of(turn.len, strstr(turn.way, "columns"));
        is_packed = strstr(turn.way, "-packed");
        is_posted = strstr(turn.way, "-posted");
        if (turn.len != allocated) {
            free(cells);
            free(packed);
            cells = allocate(plate_bytes(&plate));
            packed = allocate(4 * turn.len);
            allocated = turn.len;
        }
        if (strstr(turn.way, "-typed")) MPI_Type_vector(plate.count, 1, plate.along, MPI_DOUBLE, &edge);
        else MPI_Type_contiguous(plate.count, MPI_DOUBLE, &edge);
        MPI_Type_commit(&edge);
        MPI_Barrier(MPI_COMM_WORLD);
        double micros = time_exchanges(&turn, &plate, cells, rank, exchange_edges);
        MPI_Barrier(MPI_COMM_WORLD);
        MPI_Type_free(&edge);
        end_turn(rank, micros);
    }
    return MPI_Finalize();
}
