/* The exchange of examples/c/halo.c. Usage: halo_ours FOLDER, on two ranks. A way is "rows" or "columns", and then
 * "-ordinary" if the cells are not in registered memory as they are in the example. */
#include "halo.h"

#define main example_main
#include "../../examples/c/halo.c"
#undef main

static tl_world *ours;
static struct block our_block;

static void exchange_edges(const Plate *plate, double *cells) { exchange(ours, &our_block, cells); }

int main(int argc, char **argv) {
    CHECK(tl_join(&ours));
    require(argc == 2, "usage: halo_ours FOLDER");
    int rank = tl_rank(ours);
    FILE *turns = open_turns(argv[1], rank);
    CHECK(tl_barrier(ours));
    say_ready(rank);
    tl_tensor *registered = NULL;
    double *ordinary = NULL;
    size_t allocated = 0;
    for (Turn turn; next_turn(turns, &turn);) {
        bool is_strided = strstr(turn.way, "columns");
        Plate plate = plate_of(turn.len, is_strided);
        int beside = is_strided ? 1 - rank : -1;
        int above = is_strided ? -1 : 1 - rank;
        our_block = (struct block){plate.rows, plate.columns, {above, above, beside, beside}};
        if (turn.len != allocated) {
            int64_t count = plate_bytes(&plate) / 8;
            CHECK(tl_tensor_free(registered));
            CHECK(tl_zeros(ours, TL_FLOAT64, 1, &count, &registered));
            free(ordinary);
            ordinary = allocate(plate_bytes(&plate));
            allocated = turn.len;
        }
        double *cells = strstr(turn.way, "-ordinary") ? ordinary : tl_tensor_data(registered);
        CHECK(tl_barrier(ours));
        double micros = time_exchanges(&turn, &plate, cells, rank, exchange_edges);
        CHECK(tl_barrier(ours));
        end_turn(rank, micros);
    }
    CHECK(tl_close(ours));
    return 0;
}
